//! A connected TCP socket on the link.

use alloc::sync::Arc;
use core::net::SocketAddr;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU16};

use linux_raw_sys::general::RWF_NOWAIT;
use linux_raw_sys::net::{MSG_MORE, MSG_OOB, MSG_PEEK, MSG_TRUNC, SHUT_RD, SHUT_WR, SOCK_STREAM};
use sinter_control::report::Protocol;
use sinter_control::report::Transport;
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::socket;
use sinter_machine::{HostFd, Once};
use sinter_tcp::{ConnectionId, Error, Info, Stack, State as Tcp};

use super::port::Port;
use super::queue::{self, Queue};
use super::{Bypass, Ticket, errno, options, state};
use crate::abi::errno::{EADDRINUSE, EADDRNOTAVAIL, EBADF, EBUSY, EINVAL, ENOTCONN, EOPNOTSUPP, ERESTARTNOINTR};
use crate::abi::{Errno, Events, Result, Sink, Source};
use crate::identity::Caller;
use crate::net::transport::ancillary::check_for_tcp;
use crate::net::transport::status::{Direction, Identity, Listed, State, Status};
use crate::net::transport::stream::{Stream, Successor};
use crate::net::transport::timestamp::Arrivals;
use crate::net::{Base, Call, Incoming, Kind, Opt, Options, Outgoing, name};
use crate::observe::{Ends, Flow, Role, Route};
use crate::wait::WaitQueue;

/// About the most that one offloaded segment carries. A file goes two of these at a time, which stay in the cache.
const LARGEST_SEND: usize = 65_400;

/// What a copy or the stack fails with.
pub(super) struct Failure(pub Errno);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(errno(error))
    }
}

pub struct Connection {
    /// Which of the link's it is on. A reference would cost each connection 16 bytes more.
    queue: u16,
    pub(super) id: ConnectionId,
    pub(super) waiters: Arc<WaitQueue>,
    pub(super) port: Arc<Port>,
    pub(super) role: Role,
    /// Its socket's family, or 0 until it has a socket.
    pub(super) domain: AtomicU8,
    /// How many domains hold it.
    pub(super) holders: AtomicU16,
    /// Whether its one holder is a [frontend](super::proxy) that reads from a copy. Used under the queue's state.
    pub(super) is_streamed: AtomicBool,
    flow: Once<Flow>,
    /// Set under the queue's state, as the stack forgets the connection.
    pub(super) successor: Once<Successor>,
}

impl Bypass {
    /// Its connections, for `/proc/net/tcp`.
    pub fn list(&self) -> impl Iterator<Item = Listed> {
        self.queues.iter().flat_map(|queue| queue.look(|state| state.list())).map(|(info, identity)| {
            let status = status(&info);
            let state = if info.state == Tcp::TimeWait { State::TimeWait } else { status.state };
            Listed::new([info.local, info.remote], Status { state, ..status }, identity)
        })
    }

    /// Starts a connection, if the way to `to` is through the link. `bound` is the socket's name, if it has one.
    pub fn connect(
        &'static self,
        base: &Base,
        bound: Option<SocketAddr>,
        to: SocketAddr,
    ) -> Result<Option<Arc<dyn Stream>>> {
        let Some(source) = self.source_for(bound.map(|bound| bound.ip()), to)? else { return Ok(None) };
        let Some(options) = options::for_client(base, to) else { return Ok(None) };
        let connection =
            self.dial((source, bound.map_or(0, |bound| bound.port())).into(), to, options, base.queue.clone())?;
        base.set_on_host(false);
        Ok(Some(connection))
    }

    /// Starts a connection from an address of the link. With port 0 it gets a free one.
    pub(super) fn dial(
        &self,
        from: SocketAddr,
        to: SocketAddr,
        options: sinter_tcp::Options,
        waiters: Arc<WaitQueue>,
    ) -> Result<Arc<Connection>> {
        let (number, reservation) = match from.port() {
            0 => reserve_port(to).map(|(number, socket)| (number, Some(socket)))?,
            number => (number, None),
        };
        let from = SocketAddr::new(from.ip(), number);
        let port = Port::take(self, sinter_nic::Protocol::Tcp, from, reservation)?;
        let queue = &*self.queues[usize::from(number) % self.queues.len()];
        queue.alarm.note_user();
        let connection = queue.with(|state| {
            let id = state.stack.connect(queue::now(), from, to, options)?;
            Ok(Connection::new(state, queue, id, waiters.clone(), port.clone(), Role::Client))
        });
        connection.map_err(errno).map_err(|it| if it == EADDRINUSE { EADDRNOTAVAIL } else { it })
    }
}

/// Has the kernel pick a free port, which it keeps from others while the socket is open.
fn reserve_port(to: SocketAddr) -> Result<(u16, HostFd)> {
    let domain = name::domain_of(to.ip());
    let socket = socket::open(domain, SOCK_STREAM, 0)?;
    let any = name::from_inet((super::wildcard(to.is_ipv4()), 0).into(), domain);
    socket::bind(&socket, &any).map_err(|_| EADDRNOTAVAIL.because("no port is free"))?;
    Ok((name::to_inet(&socket::own_name(&socket)?, domain).ok_or(EINVAL)?.port(), socket))
}

impl Connection {
    /// Holds the stack's connection `id`. `state` is that of `queue`.
    pub fn new(
        state: &mut state::State,
        queue: &Queue,
        id: ConnectionId,
        waiters: Arc<WaitQueue>,
        port: Arc<Port>,
        role: Role,
    ) -> Arc<Self> {
        let (domain, flow, successor) = (AtomicU8::new(0), Once::new(), Once::new());
        let (holders, is_streamed) = (AtomicU16::new(1), AtomicBool::new(false));
        let this = Arc::new(Self {
            queue: queue.number,
            id,
            waiters,
            port,
            role,
            domain,
            holders,
            is_streamed,
            flow,
            successor,
        });
        state.set_holder(id, Some(&this));
        this
    }

    #[inline]
    pub(super) fn queue(&self) -> &'static Queue {
        &super::get().expect("only a link makes connections").queues[usize::from(self.queue)]
    }

    /// What a call fails with, given the stack's errno. After a handover it is made again, on the successor.
    #[inline]
    fn failure(&self, errno: Errno) -> Errno {
        if errno == EBADF && self.successor.get().is_some() { ERESTARTNOINTR } else { errno }
    }

    /// Lets `act` use or change the connection, and then posts its readiness.
    #[inline(always)]
    pub(super) fn posting<T>(&self, state: &mut state::State, act: impl FnOnce(&mut Stack) -> T) -> T {
        let result = act(&mut state.stack);
        state.post(self.id);
        result
    }

    fn info(&self) -> Option<Info> {
        self.queue().look(|state| self.posting(state, |stack| stack.info(self.id).ok()))
    }

    /// Takes on the socket's options, and its identity if that is new.
    fn apply(&self, options: &Options, identity: Option<Identity>) {
        self.queue().look(|state| {
            if let Some((holder, info)) = state.holder(self.id) {
                holder.identity = identity.unwrap_or(holder.identity);
                Arrivals::follow(&mut holder.arrivals, options.timestamp(), info.bytes_received);
            }
        });
        self.set_options(options::for_stream(options), options.given(Opt::QuickAck).map(|value| value != 0));
    }

    pub(super) fn set_options(&self, options: sinter_tcp::Options, quick_ack: Option<bool>) {
        // This fails only for a connection that is closed, whose options no longer matter.
        let _ = self.queue().with(|state| {
            self.posting(state, |stack| stack.set_options(self.id, options))?;
            quick_ack.map_or(Ok(()), |quick| state.stack.set_quick_ack(self.id, quick))
        });
    }

    #[inline]
    fn try_receive(&self, flags: u32, skip: usize, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        let length = sink.remaining();
        let drain = |run: &[u8]| match flags & MSG_TRUNC {
            0 => sink.put(run).map_err(Failure),
            _ => Ok(run.len()).inspect(|&count| sink.skip(count)),
        };
        let outcome = self.queue().batching(|state| {
            let had_output = state.stack.has_output();
            let start = state.arrivals(self.id).map(|(_, read)| read + skip as u64);
            let count = self.posting(state, |stack| match flags & MSG_PEEK {
                0 => stack.read(self.id, length, drain),
                _ => stack.peek(self.id, skip, length, drain),
            });
            if let (Some(start), Ok(count @ 1..), Some(extra)) = (start, &count, extra) {
                extra.control.extend(state.arrivals(self.id).and_then(|(it, _)| it.message(start + *count as u64)));
            }
            // The read has opened the window, and the peer may be waiting for that.
            (count, !had_output)
        });
        outcome.map_err(|Failure(errno)| self.failure(errno))
    }
}

impl Stream for Connection {
    fn transport(&self) -> Transport {
        Transport::Bypass
    }

    #[inline]
    fn send(&self, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        check_send(call, extra.as_deref())?;
        let (length, more) = (source.remaining(), call.has(MSG_MORE));
        let count = call.wait(&self.waiters, Events::OUT, || {
            let fill = |room: &mut [u8]| source.take(room).map_err(Failure);
            let write = |stack: &mut Stack| stack.write(self.id, length, more, fill);
            self.queue().answer(length, |state| self.posting(state, write)).map_err(|Failure(it)| self.failure(it))
        })?;
        self.flow.get().inspect(|flow| flow.sent(count));
        Ok(count)
    }

    fn send_cached(&self, call: &mut Call, file: &HostFd, offset: u64, length: usize) -> Option<Result<usize>> {
        let mut is_cached = true;
        let outcome = call.wait(&self.waiters, Events::OUT, || {
            let mut at = offset;
            let fill = |room: &mut [u8]| {
                // The call is made under the queue's lock, so it must not sleep.
                let count = io::read(file, room, At { offset: Some(at), flags: RWF_NOWAIT });
                is_cached &= count.is_ok() || at != offset;
                count.inspect(|&count| at += count as u64).or(Ok(0))
            };
            let write = |stack: &mut Stack| {
                let segment = stack.info(self.id)?.segment_size;
                let portion = length.min(2 * (LARGEST_SEND / segment * segment).max(segment));
                stack.write(self.id, portion, portion < length, fill)
            };
            self.queue().answer(length, |state| self.posting(state, write)).map_err(|it| self.failure(errno(it)))
        });
        outcome.iter().zip(self.flow.get()).for_each(|(&count, flow)| flow.sent(count));
        // The ordinary way finds the successor.
        (is_cached && outcome != Err(ERESTARTNOINTR)).then_some(outcome)
    }

    #[inline]
    fn receive(&self, call: &mut Call, sink: &mut Sink, mut extra: Option<&mut Incoming>) -> Result<usize> {
        if call.has(MSG_OOB) {
            return Err(EINVAL.because("there is no urgent data"));
        }
        let (flags, skip) = (call.flags, call.peek_offset.unwrap_or(0));
        self.queue().alarm.note_user();
        let count =
            call.wait(&self.waiters, Events::IN, || self.try_receive(flags, skip, sink, extra.as_deref_mut()))?;
        self.flow.get().filter(|_| flags & MSG_PEEK == 0).inspect(|flow| flow.received(count));
        Ok(count)
    }

    #[inline]
    fn readiness(&self, _: Events) -> Events {
        let readiness = self.queue().look(|state| self.posting(state, |stack| stack.readiness(self.id)));
        readiness
            .map_or_else(|_| if self.successor.get().is_some() { Events::empty() } else { Events::HUP }, state::events)
    }

    fn shutdown(&self, how: u32) -> Result<()> {
        let shut_down = |stack: &mut Stack| {
            let was_over = stack.info(self.id)?.state.is_over();
            if how != SHUT_WR {
                stack.shut_down_read(self.id)?;
            }
            if how != SHUT_RD {
                stack.shut_down_write(self.id)?;
            }
            Ok(was_over)
        };
        let outcome = self.queue().with(|state| self.posting(state, shut_down));
        if outcome.map_err(|it| self.failure(errno(it)))? { Err(ENOTCONN) } else { Ok(()) }
    }

    fn ends(&self) -> Option<[SocketAddr; 2]> {
        self.info().map(|info| [info.local, info.remote].map(super::scoped))
    }

    fn congestion(&self) -> Option<&'static [u8]> {
        Some(options::CONGESTION)
    }

    fn status(&self) -> Option<Status> {
        let info = self.queue().with(|state| self.posting(state, |stack| stack.look(self.id)));
        Some(info.map_or_else(|_| Status::default(), |info| status(&info)))
    }

    fn take_error(&self) -> Option<Errno> {
        self.queue().look(|state| self.posting(state, |stack| stack.take_error(self.id))).ok().flatten().map(errno)
    }

    fn attach(&self, base: &Base, caller: &Caller) {
        if let Some([own, peer]) = self.ends() {
            self.flow
                .get_or_init(|| Flow::open(Protocol::Tcp, Route::Bypass, self.role, Ends::Inet(own, peer), caller.pid));
        }
        let (options, identity) = (base.options.lock().clone(), Identity::of(base));
        self.apply(&options, Some(identity));
        self.domain.store(base.kind.domain as u8, SeqCst);
        if super::get().is_some_and(Bypass::is_withdrawn) {
            // It came before that, and had no socket yet. If this fails, it stays like any other that cannot leave.
            let _ = self.leave_as(base.kind, None);
        }
    }

    fn share_on_link(&self) -> Result<Ticket> {
        let this = self.queue().look(|state| state.connection(self.id));
        let (bypass, this) = super::get().zip(this).ok_or(EBUSY.because("the connection is leaving the link"))?;
        bypass.offer(&this, None)
    }

    fn leave_link(&self, kind: Kind) -> Result<Successor> {
        self.leave_as(kind, None)
    }

    fn successor(&self) -> Option<Successor> {
        self.successor.get().cloned()
    }

    fn configure(&self, options: &Options) {
        self.apply(options, None);
    }

    fn close(&self, reset: bool) {
        if self.holders.try_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_ok_and(|count| count > 1) {
            // A backend may now be alone with it.
            return self.waiters.wake(Events::PRI);
        }
        self.queue().answer(0, |state| {
            if if reset { state.stack.abort(self.id) } else { state.stack.close(self.id) }.is_ok() {
                state.set_holder(self.id, None);
                state.lingering.extend((!reset).then(|| (self.id, self.port.clone())));
            }
        });
    }
}

#[inline]
pub fn check_send(call: &Call, extra: Option<&Outgoing>) -> Result<()> {
    check_for_tcp(extra)?;
    if call.has(MSG_OOB) { Err(EOPNOTSUPP.because("the bypass transport has no urgent data")) } else { Ok(()) }
}

pub fn state_of(state: Tcp) -> State {
    match state {
        Tcp::Established => State::Established,
        Tcp::SynSent => State::SynSent,
        Tcp::SynReceived => State::SynReceived,
        Tcp::FinWait1 => State::FinWait1,
        Tcp::FinWait2 => State::FinWait2,
        // On Linux the socket is closed by then, and only a record of it waits.
        Tcp::TimeWait | Tcp::Closed => State::Closed,
        Tcp::CloseWait => State::CloseWait,
        Tcp::LastAck => State::LastAck,
        Tcp::Closing => State::Closing,
    }
}

pub fn status(info: &Info) -> Status {
    // The stack keeps no count of segments, so this is the fewest that can have carried the bytes.
    let direction = |last_at, bytes: u64, window: usize| Direction {
        idle_ms: (queue::now().saturating_sub(last_at) / 1000) as u32,
        data_segments: bytes.div_ceil(info.segment_size as u64) as u32,
        window_bytes: window as u32,
    };
    Status {
        state: state_of(info.state),
        unread: info.unread,
        unacknowledged: info.unacknowledged,
        unsent: info.unsent,
        is_at_mark: false,
        mtu: info.mtu as u32,
        segment_bytes: info.segment_size as u32,
        round_trip_us: info.rtt as u32,
        congestion_window: (info.congestion_window / info.segment_size) as u32,
        retransmissions: info.retransmissions,
        bytes_acknowledged: info.bytes_acknowledged,
        bytes_sent: info.bytes_acknowledged + info.unacknowledged.saturating_sub(info.unsent) as u64,
        bytes_received: info.bytes_received,
        outgoing: direction(info.last_sent_at, info.bytes_acknowledged, info.congestion_window),
        incoming: direction(info.last_heard_at, info.bytes_received, info.receive_buffer.saturating_sub(info.unread)),
        most_rate: None,
    }
}
