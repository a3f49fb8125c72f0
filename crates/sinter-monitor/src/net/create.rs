//! Where sockets come from.

use alloc::sync::Arc;

use linux_raw_sys::general::{O_NONBLOCK, O_RDWR};
use linux_raw_sys::net::{
    AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, IPPROTO_MPTCP, IPPROTO_TCP, SO_DOMAIN, SO_PROTOCOL, SO_TYPE, SOCK_DGRAM,
    SOCK_RAW, SOCK_SEQPACKET, SOCK_STREAM, SOL_SOCKET,
};
use sinter_machine::HostFd;
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::socket;

use super::netlink::Netlink;
use super::protocol::OnHost;
use super::tcp::Tcp;
use super::udp::Udp;
use super::unix::{UnixDatagram, UnixStream};
use super::{Base, Kind, Socket, bypass, options};
use crate::abi::Result;
use crate::abi::errno::EPROTONOSUPPORT;
use crate::file::OpenFile;
use crate::fs;
use crate::identity::Caller;
use crate::observe::Role;

/// The kind as the socket will report it, if it is one whose protocol the monitor has.
fn known(kind: Kind) -> Option<Kind> {
    let tcp = Kind { protocol: IPPROTO_TCP as u32, ..kind };
    match kind {
        Kind {
            domain: AF_UNIX,
            style: SOCK_STREAM | SOCK_SEQPACKET | SOCK_DGRAM | SOCK_RAW,
            protocol: 0 | AF_UNIX,
        } => Some(Kind { style: if kind.style == SOCK_RAW { SOCK_DGRAM } else { kind.style }, protocol: 0, ..kind }),
        _ if tcp.is_tcp() && (kind.protocol == 0 || kind == tcp) => Some(tcp),
        _ => None,
    }
}

fn new_base(caller: &Caller, kind: Kind) -> Base {
    Base::new(kind, caller, Arc::default())
}

fn on_host(base: Base, descriptor: HostFd, flags: u32) -> OpenFile {
    let host = base.wrap(descriptor);
    host.explain(Role::Client, "only TCP and Unix sockets can skip the kernel");
    let base = base.backed_by(host);
    match bypass::access().filter(|_| base.kind.is_udp()).map(|link| Udp::new(link, &base)) {
        Some(udp) => Socket::open(base, udp, flags),
        None if base.kind.domain == AF_NETLINK => Socket::open(base, Netlink, flags),
        None => Socket::open(base, OnHost, flags),
    }
}

/// `socket`. `flags` may have `O_NONBLOCK`.
pub fn open(caller: &Caller, kind: Kind, flags: u32) -> Result<OpenFile> {
    let flags = O_RDWR | flags;
    if matches!(kind.domain, AF_INET | AF_INET6) && kind.protocol == IPPROTO_MPTCP as u32 {
        // Go asks for it for every listener, and takes plain TCP if it is refused. Only that can skip the kernel.
        return Err(EPROTONOSUPPORT.because("Multipath TCP is not offered"));
    }
    let Some(kind) = known(kind) else {
        let descriptor = fs::as_caller(caller, None, || socket::open(kind.domain, kind.style, kind.protocol))?;
        return Ok(on_host(new_base(caller, kind), descriptor, flags));
    };
    // This fails if the kernel lacks the family.
    options::defaults(kind)?;
    let base = new_base(caller, kind);
    Ok(match (kind.domain, kind.style) {
        (AF_UNIX, SOCK_DGRAM) => UnixDatagram::open(base, flags),
        (AF_UNIX, _) => UnixStream::open(base, flags),
        _ => Socket::open(base, Tcp::default(), flags),
    })
}

/// `socketpair`. `flags` may have `O_NONBLOCK`.
pub fn pair(caller: &Caller, kind: Kind, flags: u32) -> Result<[OpenFile; 2]> {
    let flags = O_RDWR | flags;
    let Some(kind) = known(kind).filter(|kind| kind.is_unix()) else {
        let descriptors = fs::as_caller(caller, None, || socket::pair(kind.domain, kind.style, kind.protocol))?;
        return Ok(descriptors.map(|descriptor| on_host(new_base(caller, kind), descriptor, flags)));
    };
    options::defaults(kind)?;
    let bases = [(); 2].map(|()| new_base(caller, kind));
    Ok(if kind.style == SOCK_DGRAM {
        UnixDatagram::pair(caller, bases, flags)
    } else {
        UnixStream::pair(caller, bases, flags)
    })
}

/// A file for a descriptor of any kind that was inherited, or received from outside the pod.
pub fn adopt(descriptor: HostFd) -> Result<OpenFile> {
    let ask = |name| socket::get_int(&descriptor, SOL_SOCKET, name).map(|value| value as u32);
    let Ok(style) = ask(SO_TYPE) else { return fs::adopt(descriptor) };
    let kind = Kind { domain: ask(SO_DOMAIN)?, style, protocol: ask(SO_PROTOCOL)? };
    let flags = file::control(&descriptor, Control::GetFlags, 0)? as u32;
    let stat = fs::stat(&descriptor)?;
    let base = Base::owned_by(kind, [stat.uid, stat.gid], Arc::default());
    options::inherit_timeouts(&base, &descriptor);
    let host = base.wrap(descriptor);
    host.share(flags & O_NONBLOCK != 0)?;
    host.explain(Role::Client, "the socket came from outside the pod");
    Ok(Socket::open(base.backed_by(host), OnHost, flags))
}
