//! Sockets that another domain comes to hold. A connection of the monitor's becomes the kernel's for both its ends, with
//! the bytes that wait in it. What is on the link stays there for a process that moves.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::O_NONBLOCK;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_NOSIGNAL, SO_ACCEPTCONN, SOL_SOCKET};
use serde::{Deserialize, Serialize};
use sinter_control::report::Transport;
use sinter_machine::HostFd;
use sinter_machine::sys::file;
use sinter_machine::sys::socket::{self, Bytes, Control};

use super::protocol::OnHost;
use super::tcp::Tcp;
use super::transport::bypass::proxy::frontend;
use super::transport::host::export;
use super::udp::Udp;
use super::unix::Alias;
use super::{Base, Call, Kind, Origin, Socket, Ticket, bypass, options};
use crate::abi::Result;
use crate::abi::errno::{EBUSY, EINVAL};
use crate::file::OpenFile;
use crate::identity::Caller;
use crate::observe::Role;

/// What a monitor knows of a socket that the kernel does not.
#[derive(Serialize, Deserialize)]
pub struct Exported {
    kind: [u32; 3],
    owner: [u32; 2],
    options: options::Exported,
    timeouts: [u64; 2],
    low_water: u32,
    is_connected_tcp: bool,
    alias: Option<[SocketAddr; 2]>,
    unix_alias: Option<Alias>,
    /// How many descriptors follow its own: connections that wait to be accepted.
    waiting: usize,
    on_link: Option<OnLink>,
}

/// How a new domain gets its share of a socket that is on the link.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum OnLink {
    /// A listener or a UDP socket: by showing its host socket.
    Port,
    /// A connection, which has no descriptor.
    Connection {
        /// What it shows instead.
        ticket: Ticket,
        /// Whether `connect` has yet to tell how it ended.
        is_connecting: bool,
    },
}

/// A host descriptor for the same open file, which is handed over to the kernel if need be.
pub fn host_descriptor(caller: &Caller, origin: &dyn Origin, open: &OpenFile) -> Result<HostFd> {
    let no_timeout = AtomicU64::new(0);
    let mut call = Call::new(caller, 0, &no_timeout);
    call.origin = Some(origin);
    export::hand_over(&call, open)
}

/// The same for a program on plain Linux, which knows only what the kernel does.
pub fn descriptor_for_linux(caller: &Caller, origin: &dyn Origin, open: &OpenFile) -> Result<HostFd> {
    let host = host_descriptor(caller, origin, open)?;
    Socket::of(open).map_or(Ok(()), |socket| options::pass_on_timeouts(&socket.base, &host)).map(|()| host)
}

/// Puts a message that was waiting into the kernel socket that is to have sent it.
pub(super) fn send_again(sender: &HostFd, bytes: &[u8], rights: Vec<&HostFd>) -> Result<()> {
    let control = Vec::from_iter((!rights.is_empty()).then_some(Control::Rights(rights)));
    let sent = socket::send(sender, Bytes::Monitor(bytes), None, &control, MSG_DONTWAIT | MSG_NOSIGNAL);
    if sent == Ok(bytes.len()) { Ok(()) } else { Err(EBUSY.because("a connection holds more than the kernel's would")) }
}

impl Socket {
    /// Describes it for a new domain, and adds the host descriptors that go beside that. `open` is its file.
    pub fn export(
        &self,
        caller: &Caller,
        origin: &dyn Origin,
        open: &OpenFile,
        descriptors: &mut Vec<HostFd>,
    ) -> Result<Exported> {
        let no_timeout = AtomicU64::new(0);
        let share = || self.protocol.share_on_link(&self.base, &Call::new(caller, 0, &no_timeout));
        let on_link = bypass::access().filter(|link| link.reaches_new_domains()).map_or(Ok(None), |_| share())?;
        match on_link {
            None => descriptors.push(host_descriptor(caller, origin, open)?),
            Some(OnLink::Port) => {
                let host = self.base.host(caller)?;
                host.share(open.flags() & O_NONBLOCK != 0)?;
                descriptors.push(file::duplicate(host.descriptor())?);
            }
            Some(OnLink::Connection { .. }) => {}
        }
        let clients = self.protocol.export_waiting(&self.base);
        let waiting = clients.len();
        descriptors.extend(clients);
        let (base, Kind { domain, style, protocol }) = (&self.base, self.base.kind);
        let options = base.options.lock().export();
        Ok(Exported {
            kind: [domain, style, protocol],
            owner: base.owner,
            options,
            timeouts: [&base.receive_timeout, &base.send_timeout].map(|timeout| timeout.load(Relaxed)),
            low_water: base.low_water.load(Relaxed),
            is_connected_tcp: self.protocol.transport() == Some(Transport::Host),
            alias: self.protocol.alias(),
            unix_alias: self.protocol.unix_alias(),
            waiting,
            on_link,
        })
    }
}

/// The socket that another monitor has described. `next` gives its descriptors.
pub fn import(exported: Exported, mut next: impl FnMut() -> Result<HostFd>, flags: u32) -> Result<OpenFile> {
    let Exported {
        kind: [domain, style, protocol],
        owner,
        options,
        timeouts,
        low_water,
        is_connected_tcp,
        alias,
        unix_alias,
        waiting,
        on_link,
    } = exported;
    let mut base = Base::owned_by(Kind { domain, style, protocol }, owner, Arc::default());
    (*base.options.get_mut(), *base.low_water.get_mut()) = (options.into(), low_water);
    [*base.receive_timeout.get_mut(), *base.send_timeout.get_mut()] = timeouts;
    if let Some(OnLink::Connection { ticket, is_connecting }) = on_link {
        let stream = frontend::get().ok_or(EINVAL)?.join(ticket, &base)?;
        return Ok(Socket::open(base, Tcp::joined(stream, is_connecting), flags));
    }
    let descriptor = next()?;
    let is_listening = base.kind.is_tcp() && socket::get_int(&descriptor, SOL_SOCKET, SO_ACCEPTCONN)? != 0;
    let host = base.wrap(descriptor);
    host.share(flags & O_NONBLOCK != 0)?;
    host.explain(Role::Client, "the socket came from another domain");
    let base = base.backed_by(host.clone());
    Ok(if is_listening {
        let tcp =
            Tcp::listening(&base, &host, on_link.is_some(), (0..waiting).map(|_| next()).collect::<Result<_>>()?)?;
        Socket::open(base, tcp, flags)
    } else if let Some(link) = bypass::access().filter(|_| on_link.is_some()) {
        let udp = Udp::joined(link, &base, alias)?;
        Socket::open(base, udp, flags)
    } else if is_connected_tcp {
        Socket::open(base, Tcp::connected(host, alias), flags)
    } else if let Some(alias) = unix_alias {
        Socket::open(base, alias, flags)
    } else {
        Socket::open(base, OnHost, flags)
    })
}
