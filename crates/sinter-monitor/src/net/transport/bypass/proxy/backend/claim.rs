//! A frontend's proof that a port is its own: the kernel's socket that holds the port.
//!
//! The kernel has decided who may bind it. The frontend can still shut the socket down or disconnect it, which frees the port
//! for others. So the backend keeps the socket, and looks at it again when the port has traffic.

use core::net::SocketAddr;

use linux_raw_sys::net::*;
use sinter_machine::sys::socket;
use sinter_machine::{HostFd, clock};
use sinter_nic::Protocol;

use crate::abi::Result;
use crate::abi::errno::{EMFILE, EPERM};
use crate::net::bypass::{Bypass, cookie};
use crate::net::name;
use crate::sched;

/// How long a look at the socket stands.
const TRUST_NS: u64 = 10_000_000;

/// A file that a frontend has sent. Its close may sleep, so only the backend's thread drops it, with no lock held.
pub struct Shown(Option<HostFd>);

impl Shown {
    pub fn new(file: HostFd) -> Self {
        Self(Some(file))
    }

    /// It, and its family, if it is a socket of this protocol in the link's network namespace. The last descriptors
    /// are left to the first domain's own guests.
    pub fn as_socket(&self, bypass: &Bypass, protocol: Protocol) -> Result<(&HostFd, u32)> {
        let socket = self.0.as_ref().filter(|file| !file.is_scarce()).ok_or(EMFILE)?;
        // Unlike a `stat`, this cannot be made to wait by a file that is no socket.
        let ask = |name| socket::get_int(socket, SOL_SOCKET, name).map(|value| value as u32);
        let (domain, style) = (ask(SO_DOMAIN)?, if protocol == Protocol::Tcp { SOCK_STREAM } else { SOCK_DGRAM });
        let is_right = matches!(domain, AF_INET | AF_INET6)
            && (ask(SO_TYPE)?, ask(SO_PROTOCOL)?) == (style, protocol as u32)
            && Some(cookie(socket, SO_NETNS_COOKIE)?) == bypass.namespace;
        is_right.then_some((socket, domain)).ok_or(EPERM)
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        let file = self.0.take();
        sched::host_call(|| drop(file));
    }
}

pub struct Claim {
    socket: Shown,
    domain: u32,
    pub address: SocketAddr,
    pub is_ipv6_only: bool,
    /// The kernel's name for the socket, which no other ever has.
    pub cookie: u64,
    is_listening: bool,
    /// When it was last found to hold.
    checked_at: u64,
}

impl Claim {
    /// `EPERM` unless `shown` has a port on all interfaces, and listens just if it `is_listening`.
    pub fn new(bypass: &Bypass, shown: Shown, protocol: Protocol, is_listening: bool) -> Result<Self> {
        let (socket, domain) = shown.as_socket(bypass, protocol)?;
        let address = name::to_inet(&socket::own_name(socket)?, domain).filter(|it| it.port() != 0).ok_or(EPERM)?;
        // Neither can change while the socket has its port.
        let is_ipv6_only = domain == AF_INET6 && socket::get_int(socket, SOL_IPV6, IPV6_V6ONLY)? != 0;
        let cookie = cookie(socket, SO_COOKIE)?;
        let claim = Self { socket: shown, domain, address, is_ipv6_only, cookie, is_listening, checked_at: 0 };
        claim.is_unchanged(bypass).then_some(claim).ok_or(EPERM)
    }

    /// Whether the socket still has its port.
    #[inline]
    pub fn holds(&mut self, bypass: &Bypass) -> bool {
        let now = clock::rough();
        now < self.checked_at + TRUST_NS || self.is_unchanged(bypass).then(|| self.checked_at = now).is_some()
    }

    fn is_unchanged(&self, bypass: &Bypass) -> bool {
        let Some(socket) = &self.socket.0 else { return false };
        let ask = |name| socket::get_int(socket, SOL_SOCKET, name);
        ask(SO_ACCEPTCONN) == Ok(self.is_listening.into())
            && ask(SO_BINDTOIFINDEX).is_ok_and(|index| [0, bypass.index].contains(&(index as u32)))
            && socket::own_name(socket).is_ok_and(|own| name::to_inet(&own, self.domain) == Some(self.address))
    }
}
