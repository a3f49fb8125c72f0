//! Handing a connection over to the kernel. A socket goes over to its successor when it is next used.
//!
//! For a local one the kernel's connection has other ports, so each socket keeps the addresses that it had as an alias.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddr};

use linux_raw_sys::net::{AF_INET, IPPROTO_TCP, SHUT_WR, SO_LINGER, SOCK_STREAM, SOL_SOCKET};
use sinter_control::report::Transport;
use sinter_machine::HostFd;
use sinter_machine::sys::socket;
use zerocopy::IntoBytes;

use super::listener::Listener;
use super::{Phase, Tcp};
use crate::abi::Result;
use crate::abi::errno::{EAGAIN, EINPROGRESS, EINVAL};
use crate::net::bypass::Occupant;
use crate::net::handover::{OnLink, send_again};
use crate::net::transport::host::HostSocket;
use crate::net::transport::host::stream::HostStream;
use crate::net::transport::name;
use crate::net::transport::stream::{self, Leaving, Stream, Successor};
use crate::net::{Base, Call, Kind, bypass};
use crate::observe::Role;

/// How often the end of a handshake on loopback is waited for. It is nearly always over when `connect` returns.
const PAUSES: usize = 100;

fn connect(from: SocketAddr, to: SocketAddr, call: &Call) -> Result<HostFd> {
    let domain = name::domain_of(to.ip());
    let client = call.on_host(|| socket::open(domain, SOCK_STREAM, 0))?;
    socket::bind(&client, &name::from_inet(from, domain))?;
    match socket::connect(&client, &name::from_inet(to, domain)) {
        Ok(()) | Err(EINPROGRESS) => await_handshake(call, || socket::peer_name(&client).ok()).map(|_| client),
        Err(errno) => Err(errno),
    }
}

fn await_handshake<T>(call: &Call, mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
    let pause = || crate::sched::park(&call.caller.thread, Some(crate::sched::now() + 1_000_000));
    let found = (0..PAUSES).find_map(|_| attempt().ok_or_else(pause).ok());
    found.ok_or_else(|| EAGAIN.because("the kernel makes no connection on loopback"))
}

fn kernel_pair(call: &Call) -> Result<[HostFd; 2]> {
    let (any, listener) = ((Ipv4Addr::LOCALHOST, 0).into(), call.on_host(|| socket::open(AF_INET, SOCK_STREAM, 0))?);
    socket::bind(&listener, &name::from_inet(any, AF_INET))?;
    socket::listen(&listener, 8)?;
    let client = connect(any, name::to_inet(&socket::own_name(&listener)?, AF_INET).ok_or(EINVAL)?, call)?;
    // Anybody can connect to the listener meanwhile.
    let expected = socket::own_name(&client)?;
    let (server, _) = await_handshake(call, || {
        socket::accept(&listener).ok().filter(|(_, peer)| peer.as_bytes() == expected.as_bytes())
    })?;
    Ok([client, server])
}

/// Makes `socket` carry on for `end`: it sends what `peer` has yet to read.
fn succeed(socket: HostFd, end: &Leaving, peer: &Leaving) -> Result<Option<Successor>> {
    peer.unread.pieces(0).try_for_each(|piece| send_again(&socket, piece, Vec::new()))?;
    if end.is_orphan && peer.was_reset {
        socket::set_option(&socket, SOL_SOCKET, SO_LINGER, [1i32, 0].as_bytes())?;
    } else if end.has_finished {
        // This fails if the other end has just been reset.
        let _ = socket::shutdown(&socket, SHUT_WR);
    }
    let kind = Kind { domain: AF_INET, style: SOCK_STREAM, protocol: IPPROTO_TCP as u32 };
    let host = HostSocket::new(socket, kind, end.queue.clone());
    // The bytes that were just sent are not in the counts by which a channel would begin.
    host.leave_channel();
    host.explain(Role::Client, "another domain has come to hold the connection");
    Ok(Some(host))
}

/// Has a client that waits to be accepted connect to its listener through the kernel.
pub(super) fn reconnect(server: &dyn Stream, call: &Call) -> Result<()> {
    let [to, from] = server.ends().ok_or(EINVAL)?;
    let mut client = Some(connect(SocketAddr::new(from.ip(), 0), to, call)?);
    stream::note_handover();
    server.hand_over(&mut |[own, peer]| {
        Ok([None, succeed(client.take().ok_or(EINVAL)?, &peer, &own)?.filter(|_| !peer.is_orphan)])
    })
}

impl Tcp {
    /// For a listener that has come from another domain, with the connections that were `waiting` for it there.
    pub(in crate::net) fn listening(
        base: &Base,
        host: &Arc<HostSocket>,
        is_on_link: bool,
        waiting: Vec<HostFd>,
    ) -> Result<Self> {
        let listener = Listener::new(base, host, super::listener::backlog_of(host), Occupant::OnlyItself, is_on_link)?;
        let tcp = Self::default();
        waiting.into_iter().for_each(|connection| listener.adopt(base, connection));
        tcp.enter(Phase::Listening(listener.clone()), |_| true);
        listener.open().map(|()| tcp)
    }

    /// For a connection that has.
    pub(in crate::net) fn connected(host: Arc<HostSocket>, alias: Option<[SocketAddr; 2]>) -> Self {
        let tcp = Self::default();
        tcp.enter(Phase::Connected(Arc::new(HostStream { host })), |_| true);
        alias.inspect(|&alias| _ = tcp.alias.get_or_init(|| alias));
        tcp
    }

    /// For one that has stayed on the link.
    pub(in crate::net) fn joined(stream: Arc<dyn Stream>, is_connecting: bool) -> Self {
        let tcp = Self::default();
        tcp.enter(if is_connecting { Phase::Connecting(stream) } else { Phase::Connected(stream) }, |_| true);
        tcp
    }

    pub(super) fn stay_on_link(&self, base: &Base, call: &Call) -> Result<Option<OnLink>> {
        self.follow_handover(base);
        // The host socket keeps a port that was bound from other programs, and it would not go along.
        let has_port = bypass::has_kernel() && self.bound.get().is_some_and(|bound| bound.lock().address.port() != 0);
        Ok(match &self.phase() {
            Phase::Listening(listener) => listener.stay_on_link(call).then_some(OnLink::Port),
            phase @ (Phase::Connecting(stream) | Phase::Connected(stream))
                if stream.transport() == Transport::Bypass && !has_port =>
            {
                let is_connecting = matches!(phase, Phase::Connecting(_));
                Some(OnLink::Connection { ticket: stream.share_on_link()?, is_connecting })
            }
            _ => None,
        })
    }

    pub(super) fn hand_to_kernel(&self, base: &Base, call: &Call) -> Result<()> {
        self.follow_handover(base);
        match self.phase() {
            Phase::Listening(listener) => listener.hand_over(call),
            Phase::Connecting(stream) | Phase::Connected(stream) if stream.transport() == Transport::Local => {
                let mut sockets = Some(kernel_pair(call)?);
                stream::note_handover();
                stream.hand_over(&mut |[own, peer]| {
                    let [near, far] = sockets.take().ok_or(EINVAL)?;
                    Ok([succeed(near, &own, &peer)?, succeed(far, &peer, &own)?.filter(|_| !peer.is_orphan)])
                })?;
                self.follow_handover(base);
            }
            Phase::Connecting(stream) | Phase::Connected(stream)
                if stream.transport() == Transport::Bypass && bypass::has_kernel() =>
            {
                stream.leave_link(base.kind)?;
                self.follow_handover(base);
            }
            _ => {}
        }
        Ok(())
    }

    /// Goes over to its successor, if its connection has been handed over.
    #[inline]
    pub(super) fn follow_handover(&self, base: &Base) {
        if stream::has_handovers() && !base.is_on_host() {
            self.take_successor(base);
        }
    }

    #[cold]
    fn take_successor(&self, base: &Base) {
        let (Phase::Connecting(old) | Phase::Connected(old)) = self.phase() else { return };
        let Some(host) = old.successor().and_then(|it| it.downcast::<HostSocket>().ok()) else { return };
        old.ends().inspect(|&ends| _ = self.alias.get_or_init(|| ends));
        let is_old =
            |phase: &Phase| matches!(phase, Phase::Connecting(it) | Phase::Connected(it) if Arc::ptr_eq(it, &old));
        let left = self.enter(Phase::Connected(Arc::new(HostStream { host: host.clone() })), is_old);
        base.give_way_to(host);
        left.inspect(|phase| phase.end(false));
        base.queue.wake_all();
    }
}
