//! TCP sockets, over three transports: local, host and bypass.
//!
//! A socket starts with no host socket, and one that connects inside the pod never gets one. `bind` makes it, so that
//! the kernel decides who may have a port.

mod connect;
mod deferred;
mod host;
mod listener;
mod local;
mod redirect;
mod stream;
mod table;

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
pub use listener::{Arrival, Listener};
pub use redirect::check_all_for_redirects;
use sinter_machine::sys::socket::{self, Name};
use sinter_machine::{HostFd, Lock, Once};
pub use stream::{State, Status, Stream};
pub use table::{Identity, Listed, list};

use super::protocol::OnHost;
use super::urgent::SIOCATMARK;
use super::{Base, Call, Incoming, Options, Outgoing, Protocol, Socket, name, opening};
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

/// The protocol of a TCP socket.
#[derive(Default)]
pub(super) struct Tcp {
    /// Its first stream. Few sockets ever have another, so this one is reached without the lock.
    first: Once<Arc<dyn Stream>>,
    /// Whether `first` is the stream of `phase`. Written under `phase`.
    is_first_current: AtomicBool,
    phase: Lock<Phase>,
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
        if name::to_inet(name, base.kind.domain).is_some_and(|own| own.port() != 0 && table::is_in_use(base, own)) {
            return Err(EADDRINUSE.because("a connection inside the pod has the address"));
        }
        OnHost.bind(base, call, name)
    }

    fn connect(&self, base: &Base, call: &mut Call, name: &Name) -> Result<()> {
        self.connect_to(base, call, name)
    }

    fn listen(&self, base: &Base, call: &Call, backlog: i32) -> Result<()> {
        if self.with_stream(|stream| stream.is_some()) {
            return Err(EINVAL.because("the socket is connected"));
        }
        opening::open(call.caller, || {
            OnHost.listen(base, call, backlog)?;
            if let Some(listener) = self.listener() {
                listener.set_backlog(backlog);
                return Ok(());
            }
            let listener = Listener::new(base, base.host(call.caller)?, backlog)?;
            base.set_on_host(true);
            if self.enter(Phase::Listening(listener.clone()), |phase| matches!(phase, Phase::Idle)).is_some() {
                listener.open()?;
            }
            Ok(())
        })
    }

    fn accept(&self, base: &Base, call: &mut Call) -> Result<(OpenFile, Name)> {
        let listener = self.listener().ok_or_else(|| EINVAL.because("the socket is not listening"))?;
        let (Arrival { stream, queue, peer }, host) = call.wait_in_turn(&base.queue, || listener.take())?;
        let child = base.child(call.caller, queue);
        let child = if let Some(host) = host { child.backed_by(host) } else { child };
        stream.attach(&child, call.caller);
        let tcp = Self::default();
        tcp.enter(Phase::Connected(stream), |_| true);
        Ok((Socket::open(child, tcp, O_RDWR), name::from_inet(peer, base.kind.domain)))
    }

    #[inline]
    fn send(&self, base: &Base, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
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
        self.with_stream(|stream| match stream {
            Some(_) if call.has(MSG_ERRQUEUE) && !base.is_on_host() => Err(EAGAIN),
            Some(stream) => stream.receive(call, sink, extra),
            None => OnHost.receive(base, call, sink, extra),
        })
    }

    fn shutdown(&self, base: &Base, call: &Call, how: u32) -> Result<()> {
        match self.phase() {
            Phase::Connecting(stream) | Phase::Connected(stream) => stream.shutdown(how),
            Phase::Listening(_) if how != SHUT_WR => {
                let outcome = OnHost.shutdown(base, call, how);
                self.leave(true);
                outcome
            }
            _ => OnHost.shutdown(base, call, how),
        }
    }

    fn own_name(&self, base: &Base, call: &Call) -> Result<Name> {
        self.ends().map_or_else(|| OnHost.own_name(base, call), |[own, _]| Ok(name::from_inet(own, base.kind.domain)))
    }

    fn peer_name(&self, base: &Base, _call: &Call) -> Result<Name> {
        match (self.ends(), self.status().map(|status| status.state)) {
            (_, Some(State::SynSent | State::Closed)) => Err(ENOTCONN),
            (Some([_, peer]), _) => Ok(name::from_inet(peer, base.kind.domain)),
            (None, _) => socket::peer_name(base.existing_host().ok_or(ENOTCONN)?.descriptor()),
        }
    }

    #[inline]
    fn readiness(&self, base: &Base, wanted: Events) -> Events {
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
        if (level, name) == (SOL_TCP, TCP_INFO)
            && let Some(listener) = self.listener()
        {
            return listener.info();
        }
        if base.is_on_host() {
            let error =
                ((level, name) == (SOL_SOCKET, SO_ERROR)).then(|| self.with_stream(|it| it?.take_error()))??;
            return Some(error.number().to_ne_bytes().to_vec());
        }
        let value = match (level, name) {
            (SOL_SOCKET, SO_ERROR) => self.with_stream(|stream| stream?.take_error()).map_or(0, |errno| errno.0 as u32),
            (SOL_SOCKET, SO_ACCEPTCONN) => 0,
            (SOL_TCP, TCP_INFO) => return self.status().map(Status::to_info),
            (SOL_TCP, TCP_CONGESTION) => {
                let name = self.with_stream(|stream| stream?.congestion())?;
                return Some([name, &[0; CONGESTION_NAME_BYTES][name.len()..]].concat());
            }
            (SOL_IP | SOL_IPV6, SO_ORIGINAL_DST) if redirect::checks_all() => {
                let to = self.with_stream(|stream| stream?.dialed()).filter(|to| to.is_ipv4() == (level == SOL_IP))?;
                return Some(name::from_inet(to, name::domain_of(to.ip())).as_bytes().to_vec());
            }
            (SOL_TCP, TCP_MAXSEG) => self.status()?.segment_bytes,
            (SOL_IP, IP_MTU) | (SOL_IPV6, IPV6_MTU) => self.status()?.mtu,
            _ => return None,
        };
        Some(value.to_ne_bytes().to_vec())
    }

    fn count(&self, _base: &Base, request: u32) -> Option<Result<usize>> {
        Some(Ok(match request {
            FIONREAD => self.status()?.unread,
            TIOCOUTQ => self.status()?.unacknowledged,
            SIOCOUTQNSD => self.status()?.unsent,
            SIOCATMARK => self.status()?.is_at_mark.into(),
            _ => return None,
        }))
    }

    fn skips_kernel(&self) -> bool {
        self.ends().is_some()
    }

    fn configure(&self, options: &Options) {
        self.with_stream(|stream| match stream {
            Some(stream) => stream.configure(options),
            None => _ = self.listener().inspect(|listener| listener.configure(options)),
        });
    }

    fn share(&self) {
        self.listener().inspect(|listener| listener.refuse_local("the listener was passed out of the pod"));
    }

    fn close(&mut self, options: &Options) {
        self.phase.get_mut().end(options.linger() == Some(0));
    }
}
