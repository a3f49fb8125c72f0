//! TCP sockets, over three transports: local, host and bypass.
//!
//! A socket starts with no host socket, and most that connect inside the pod never get one. The kernel still decides
//! what it would decide on Linux: who may bind a port, which ports clients get, and, by a [probe] once a second,
//! whether a connection passes the firewall and where it arrives.

mod backlog;
mod connect;
mod deferred;
mod handover;
mod listener;
mod probe;
mod route;
mod table;
mod verdict;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use linux_raw_sys::general::O_RDWR;
use linux_raw_sys::ioctl::{FIONREAD, TIOCOUTQ};
use linux_raw_sys::net::{
    IP_MTU, IPV6_MTU, MSG_ERRQUEUE, SHUT_WR, SO_ACCEPTCONN, SO_ERROR, SO_ORIGINAL_DST, SOL_IP, SOL_IPV6, SOL_SOCKET,
    SOL_TCP, TCP_CONGESTION, TCP_INFO, TCP_MAXSEG,
};
use listener::Listener;
use sinter_control::report::Transport;
use sinter_machine::sys::socket::{self, Name};
use sinter_machine::{HostFd, Lock, Once};
pub use verdict::{follow_redirects, forget_verdicts};

use super::bypass::proxy::frontend;
use super::bypass::{Access, Occupant};
use super::handover::OnLink;
use super::protocol::OnHost;
use super::transport::local;
pub use super::transport::status::Listed;
use super::transport::status::{State, Status};
use super::transport::stream::{Arrival, Stream};
use super::transport::urgent::SIOCATMARK;
use super::{Base, Call, Incoming, Options, Outgoing, Protocol, Socket, bypass, name, opening};
use crate::abi::errno::{EADDRINUSE, EAGAIN, EINVAL, ENOTCONN};
use crate::abi::{Events, Result, Sink, Source};
use crate::file::OpenFile;

const SIOCOUTQNSD: u32 = 0x894b;
const CONGESTION_NAME_BYTES: usize = 16;

#[derive(Clone, Default)]
enum Phase {
    #[default]
    Idle,
    Listening(Arc<Listener>),
    /// `connect` has not yet told the guest how it ended.
    Connecting(Arc<dyn Stream>),
    Connected(Arc<dyn Stream>),
}

/// What `bind` gave a socket.
#[derive(Clone, Copy)]
struct Bound {
    /// With port 0 under `IP_BIND_ADDRESS_NO_PORT`.
    address: SocketAddr,
    /// Whether the guest named the port.
    is_port_chosen: bool,
}

/// The protocol of a TCP socket.
#[derive(Default)]
pub(super) struct Tcp {
    /// Its first stream. Few sockets ever have another, so this one is reached without the lock.
    first: Once<Arc<dyn Stream>>,
    /// Whether `first` is the stream of `phase`. Written under `phase`.
    is_first_current: AtomicBool,
    phase: Lock<Phase>,
    /// A socket that is bound without a port can be bound again.
    bound: Once<Lock<Bound>>,
    /// Its own address and its peer's, if the kernel has taken its connection over under others.
    alias: Once<[SocketAddr; 2]>,
}

/// What `/proc/net/tcp` and `tcp6` must show beside the host's lines, which have the listeners.
pub fn list() -> Vec<Listed> {
    local::tcp::list().chain(bypass::access().into_iter().flat_map(|link| link.list())).collect()
}

/// For each listener, its inode and how many connections wait for it that the kernel does not know of.
pub fn waiting_clients() -> Vec<(u64, usize)> {
    table::listeners().iter().filter_map(|listener| Some((listener.inode()?, listener.queued()))).collect()
}

impl Tcp {
    fn phase(&self) -> Phase {
        self.phase.lock().clone()
    }

    /// Changes the phase if `may_leave` agrees, and returns the old one.
    fn enter(&self, new: Phase, may_leave: impl FnOnce(&Phase) -> bool) -> Option<Phase> {
        let mut phase = self.phase.lock();
        may_leave(&phase).then(|| {
            let is_first = match &new {
                Phase::Connecting(stream) | Phase::Connected(stream) => {
                    Arc::ptr_eq(self.first.get_or_init(|| stream.clone()), stream)
                }
                _ => false,
            };
            self.is_first_current.store(is_first, Release);
            core::mem::replace(&mut *phase, new)
        })
    }

    /// Calls `visit` with the stream, or with `None` if there is none.
    #[inline]
    fn with_stream<R>(&self, visit: impl FnOnce(Option<&dyn Stream>) -> R) -> R {
        let later;
        visit(match self.first.get() {
            Some(first) if self.is_first_current.load(Acquire) => Some(&**first),
            _ => {
                later = self.phase();
                if let Phase::Connecting(stream) | Phase::Connected(stream) = &later { Some(&**stream) } else { None }
            }
        })
    }

    fn status(&self) -> Option<Status> {
        self.with_stream(|stream| stream?.status())
    }

    fn figures(&self) -> Option<Status> {
        self.with_stream(|stream| stream?.figures())
    }

    fn ends(&self) -> Option<[SocketAddr; 2]> {
        self.with_stream(|stream| stream?.ends())
    }

    fn listener(&self) -> Option<Arc<Listener>> {
        if let Phase::Listening(listener) = self.phase() { Some(listener) } else { None }
    }

    /// Goes back to having no connection and no listener.
    fn leave(&self, reset: bool) {
        self.enter(Phase::Idle, |_| true).inspect(|phase| phase.end(reset));
    }
}

impl Phase {
    fn end(&self, reset: bool) {
        match self {
            Self::Idle => {}
            Self::Listening(listener) => listener.close(),
            Self::Connecting(stream) | Self::Connected(stream) => stream.close(reset),
        }
    }
}

impl Protocol for Tcp {
    fn bind(&self, base: &Base, call: &Call, name: &Name) -> Result<()> {
        if self.skips_kernel() {
            return Err(EINVAL.because("the socket is connected"));
        }
        match OnHost.bind(base, call, name) {
            Err(EADDRINUSE) if verdict::release_idle_ports() => OnHost.bind(base, call, name),
            outcome => outcome,
        }?;
        let is_port_chosen = name::to_inet(name, base.kind.domain).is_some_and(|asked| asked.port() != 0);
        let address = name::to_inet(&OnHost.own_name(base, call)?, base.kind.domain).ok_or(EINVAL)?;
        let bound = Bound { address, is_port_chosen };
        *self.bound.get_or_init(|| Lock::new(bound)).lock() = bound;
        Ok(())
    }

    fn connect(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        self.follow_handover(base);
        self.connect_to(base, call, name)
    }

    fn listen(&self, base: &Base, call: &Call, backlog: i32) -> Result<()> {
        if self.with_stream(|stream| stream.is_some()) {
            return Err(EINVAL.because("the socket is connected"));
        }
        opening::open(call.caller, || {
            // The link takes the port first, since it would reset a client that the kernel had let in.
            let address = self.bound.get().map(|bound| bound.lock().address).filter(|address| address.port() != 0);
            let (host, address) = (base.host(call.caller)?, address.filter(|_| self.listener().is_none()));
            let make = |occupant| Listener::new(base, host, backlog, occupant, false);
            let (mut early, mut _reservation) = (None, None);
            match bypass::access().filter(|link| link.has_kernel()).zip(address) {
                Some((Access::Direct(_), _)) => early = Some(make(Occupant::Nobody)?),
                Some((Access::Proxied(link), address)) if !host.is_shared() => {
                    let options = base.options.lock().clone();
                    _reservation = link.reserve((host.descriptor(), address), backlog, &options);
                }
                _ => {}
            }
            match OnHost.listen(base, call, backlog) {
                Err(EADDRINUSE) if verdict::release_idle_ports() => OnHost.listen(base, call, backlog),
                outcome => outcome,
            }?;
            if let Some(listener) = self.listener() {
                listener.set_backlog(backlog);
                frontend::settle();
                return Ok(());
            }
            let listener = early.map_or_else(|| make(Occupant::OnlyItself), Ok)?;
            base.set_on_host(true);
            if self.enter(Phase::Listening(listener.clone()), |phase| matches!(phase, Phase::Idle)).is_some() {
                listener.open()?;
            }
            Ok(())
        })
    }

    fn accept(&self, base: &Base, call: &mut Call) -> Result<(OpenFile, Name)> {
        let listener = self.listener().ok_or_else(|| EINVAL.because("the socket is not listening"))?;
        let queued = loop {
            let mark = probe::ended();
            match call.wait_in_turn(&base.queue, || listener.take()) {
                // A client that `poll` has told of may be hidden by a probe.
                Err(EAGAIN) if probe::await_overlapping(call.caller, mark) => {}
                Ok(Some(queued)) => break queued,
                Ok(None) => match listener.take_proxied()? {
                    Some(queued) => break queued,
                    None => continue,
                },
                Err(errno) => return Err(errno),
            }
        };
        let backlog::Queued { arrival: Arrival { stream, queue, peer }, host, inheritance } = queued;
        let child = Base::inheriting(base.kind, call.caller, queue, &inheritance);
        let child = if let Some(host) = host { child.backed_by(host) } else { child };
        stream.attach(&child, call.caller);
        let tcp = Self::default();
        tcp.enter(Phase::Connected(stream), |_| true);
        Ok((Socket::open(child, tcp, O_RDWR), name::from_inet(peer, base.kind.domain)))
    }

    #[inline]
    fn send(&self, base: &Base, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        self.follow_handover(base);
        self.with_stream(|stream| match stream {
            Some(stream) => stream.send(call, source, extra),
            None => self.send_unconnected(base, call, source, extra),
        })
    }

    fn send_cached(&self, call: &mut Call, file: &HostFd, offset: u64, length: usize) -> Option<Result<usize>> {
        self.with_stream(|stream| stream?.send_cached(call, file, offset, length))
    }

    #[inline]
    fn receive(&self, base: &Base, call: &mut Call, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        self.follow_handover(base);
        self.with_stream(|stream| match stream {
            Some(_) if call.has(MSG_ERRQUEUE) && !base.is_on_host() => Err(EAGAIN),
            Some(stream) => stream.receive(call, sink, extra),
            None => OnHost.receive(base, call, sink, extra),
        })
    }

    fn shutdown(&self, base: &Base, call: &Call, how: u32) -> Result<()> {
        self.follow_handover(base);
        match self.phase() {
            Phase::Connecting(stream) | Phase::Connected(stream) => stream.shutdown(how),
            Phase::Listening(_) if how != SHUT_WR => {
                let outcome = OnHost.shutdown(base, call, how);
                self.leave(true);
                frontend::settle();
                outcome
            }
            _ => OnHost.shutdown(base, call, how),
        }
    }

    fn own_name(&self, base: &Base, call: &Call) -> Result<Name> {
        self.follow_handover(base);
        self.ends()
            .or(self.alias())
            .map_or_else(|| OnHost.own_name(base, call), |[own, _]| Ok(name::from_inet(own, base.kind.domain)))
    }

    fn peer_name(&self, base: &Base, _call: &Call) -> Result<Name> {
        self.follow_handover(base);
        match (self.ends().or(self.alias()), self.status().map(|status| status.state)) {
            (_, Some(State::SynSent | State::Closed)) => Err(ENOTCONN),
            (Some([_, peer]), _) => Ok(name::from_inet(peer, base.kind.domain)),
            (None, _) => socket::peer_name(base.existing_host().ok_or(ENOTCONN)?.descriptor()),
        }
    }

    #[inline]
    fn readiness(&self, base: &Base, wanted: Events) -> Events {
        self.follow_handover(base);
        self.with_stream(|stream| match (stream, base.existing_host()) {
            (Some(stream), _) => stream.readiness(wanted),
            (None, host) => match (self.listener(), host.filter(|_| base.is_on_host())) {
                (Some(listener), _) => listener.readiness(),
                (None, Some(host)) => host.readiness(wanted),
                (None, None) => Events::WRITABLE | Events::HUP,
            },
        })
    }

    fn report(&self, base: &Base, level: u32, name: u32) -> Option<Vec<u8>> {
        self.follow_handover(base);
        if (level, name) == (SOL_TCP, TCP_INFO)
            && let Some(listener) = self.listener()
        {
            return listener.info();
        }
        if base.is_on_host() {
            return None;
        }
        let value = match (level, name) {
            (SOL_SOCKET, SO_ERROR) => self.with_stream(|stream| stream?.take_error()).map_or(0, |errno| errno.0 as u32),
            (SOL_SOCKET, SO_ACCEPTCONN) => 0,
            (SOL_TCP, TCP_INFO) => return self.figures().map(Status::to_info),
            (SOL_TCP, TCP_CONGESTION) => {
                let name = self.with_stream(|stream| stream?.congestion())?;
                return Some([name, &[0; CONGESTION_NAME_BYTES][name.len()..]].concat());
            }
            (SOL_IP | SOL_IPV6, SO_ORIGINAL_DST) => {
                let to = self
                    .with_stream(|stream| stream?.original_destination())
                    .filter(|to| to.is_ipv4() == (level == SOL_IP))?;
                return Some(name::from_inet(to, name::domain_of(to.ip())).as_bytes().to_vec());
            }
            (SOL_TCP, TCP_MAXSEG) => self.figures()?.segment_bytes,
            (SOL_IP, IP_MTU) | (SOL_IPV6, IPV6_MTU) => self.figures()?.mtu,
            _ => return None,
        };
        Some(value.to_ne_bytes().to_vec())
    }

    fn count(&self, base: &Base, request: u32) -> Option<Result<usize>> {
        self.follow_handover(base);
        Some(Ok(match request {
            FIONREAD => self.status()?.unread,
            TIOCOUTQ => self.figures()?.unacknowledged,
            SIOCOUTQNSD => self.figures()?.unsent,
            SIOCATMARK => self.status()?.is_at_mark.into(),
            _ => return None,
        }))
    }

    fn skips_kernel(&self) -> bool {
        self.ends().is_some()
    }

    fn transport(&self) -> Option<Transport> {
        self.with_stream(|stream| stream.map(Stream::transport))
    }

    fn configure(&self, base: &Base, options: &Options) {
        self.follow_handover(base);
        self.with_stream(|stream| match stream {
            Some(stream) => stream.configure(options),
            None => _ = self.listener().inspect(|listener| listener.configure(base, options)),
        });
    }

    fn hand_over(&self, base: &Base, call: &Call) -> Result<()> {
        self.hand_to_kernel(base, call)
    }

    fn share_on_link(&self, base: &Base, call: &Call) -> Result<Option<OnLink>> {
        self.stay_on_link(base, call)
    }

    fn export_waiting(&self, base: &Base) -> Vec<HostFd> {
        self.listener().map_or_else(Vec::new, |listener| listener.export_waiting(base.kind))
    }

    fn alias(&self) -> Option<[SocketAddr; 2]> {
        self.alias.get().copied()
    }

    fn share(&self) {
        self.listener().inspect(|listener| listener.share());
    }

    fn close(&mut self, options: &Options) {
        let phase = self.phase.get_mut();
        phase.end(options.linger() == Some(0));
        if let Phase::Listening(listener) = phase {
            listener.leave_port_to_connections();
        }
    }
}
