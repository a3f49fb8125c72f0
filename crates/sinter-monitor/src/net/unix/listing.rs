//! What `/proc/net/unix` says of the pod's sockets.

use alloc::vec::Vec;

use super::{UnixDatagram, UnixStream};
use crate::file::Description;
use crate::fs;
use crate::net::transport::local::unix::endpoint::Endpoint;
use crate::net::{Base, Protocol, Socket};

/// A Unix socket's state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It has no peer.
    Unconnected,
    /// It takes connections.
    Listening,
    /// It has a peer.
    Connected,
}

/// One socket.
pub struct Listed {
    /// One of `SOCK_*`.
    pub style: u32,
    /// Its state.
    pub state: State,
    /// Its inode, or 0 if it has not been accepted.
    pub inode: u64,
    /// The inode under which the host lists the socket that holds its name or options.
    pub host_inode: Option<u64>,
    /// What follows the family in its name.
    pub name: Vec<u8>,
}

fn describe(endpoint: &Endpoint, state: State, base: Option<&Base>) -> Listed {
    let host = base.and_then(Base::existing_host).and_then(|host| fs::stat(host.descriptor()).ok());
    let (inode, host_inode) = (base.map_or(0, Base::inode), host.map(|stat| stat.inode));
    Listed { style: endpoint.style, state, inode, host_inode, name: endpoint.name_bytes().to_vec() }
}

/// The file, if it is a Unix socket of the monitor's, and the connections that wait for it to accept them.
pub fn list(file: &Description) -> Vec<Listed> {
    let state = |is_connected| if is_connected { State::Connected } else { State::Unconnected };
    if let Some(Socket { base, protocol }) = file.downcast::<Socket<UnixDatagram>>() {
        return [describe(&protocol.own, state(protocol.is_connected()), Some(base))].into();
    }
    let Some(Socket { base, protocol }) = file.downcast::<Socket<UnixStream>>() else { return Vec::new() };
    let backlog = protocol.own.backlog.lock();
    let waiting: Option<Vec<_>> = backlog.as_ref().map(|it| it.embryos.iter().map(|it| it.server.clone()).collect());
    drop(backlog);
    let own = if waiting.is_some() { State::Listening } else { state(protocol.skips_kernel() || base.is_on_host()) };
    let waiting = waiting.iter().flatten().map(|server| describe(server, State::Connected, None));
    waiting.chain([describe(&protocol.own, own, Some(base))]).collect()
}
