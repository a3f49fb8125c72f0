//! A connected TCP socket on the link: its state as the backend has reported it, and all calls but reads and writes.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use core::net::{Ipv4Addr, SocketAddr};

use sinter_control::report::{Protocol, Transport};
use sinter_machine::{HostFd, Lock, Once};
use sinter_tcp::{Error, State as Tcp, Summary};

use super::{Answer, Frontend, Socket};
use crate::abi::errno::{EBADF, EPROTO, ERESTARTNOINTR};
use crate::abi::{Errno, Events, Result, Sink, Source};
use crate::file::ByteQueue;
use crate::identity::Caller;
use crate::net::bypass::proxy::message::{Change, Handle, Mode, Operation, Reply, Report, Request};
use crate::net::bypass::{Ticket, errno, options, scoped, stream as own};
use crate::net::transport::status::{Identity, Listed, Status};
use crate::net::transport::stream::{Stream, Successor};
use crate::net::transport::timestamp::Arrivals;
use crate::net::{Base, Call, Incoming, Kind, Opt, Options, Outgoing};
use crate::observe::{Ends, Flow, Role, Route};
use crate::wait::WaitQueue;

/// That of a connection which this domain has had to give up.
const RESET: Summary = Summary {
    state: Tcp::Closed,
    error: Some(Error::Reset),
    has_peer_finished: false,
    is_read_shut: true,
    is_write_shut: true,
    low_water: 1,
};

pub struct Connection {
    pub(super) this: Weak<Self>,
    pub(super) frontend: &'static Frontend,
    pub(super) waiters: Arc<WaitQueue>,
    pub(super) role: Role,
    pub(super) state: Lock<State>,
    flow: Once<Flow>,
    pub(super) successor: Once<Successor>,
}

pub(super) struct State {
    /// Requests are sent under the lock, so that none follows the close.
    pub handle: Option<Handle>,
    pub report: Report,
    has_taken_error: bool,
    /// While it is streamed: a copy of the unread bytes, and how many have been written in this epoch.
    pub unread: ByteQueue,
    pub written: u64,
    /// How many have been read that the backend does not know of.
    pub consumed: u32,
    /// How many bytes have come, and when if it asks for timestamps.
    pub received: u64,
    pub arrivals: Option<Box<Arrivals>>,
    ends: [SocketAddr; 2],
    identity: Identity,
    /// Its socket's family, or 0 until it has a socket.
    pub domain: u32,
}

impl State {
    #[inline]
    pub fn unread_bytes(&self) -> usize {
        if let Mode::Called { unread, .. } = self.report.mode { unread as usize } else { self.unread.len() }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        match self.report.mode {
            Mode::Streamed { limit } => self.written < limit,
            Mode::Called { has_room, .. } => has_room,
            Mode::Recalled => false,
        }
    }

    #[inline]
    fn readiness(&self) -> Events {
        let (Report { summary, mode, .. }, mut events) = (&self.report, Events::empty());
        if !summary.state.is_opening() && *mode != Mode::Recalled {
            events.set(Events::READABLE, self.unread_bytes() >= summary.low_water as usize || summary.is_read_shut);
            events.set(Events::WRITABLE, self.has_room() || summary.is_write_shut);
            events.set(Events::RDHUP, summary.is_read_shut);
            events.set(Events::HUP, summary.is_read_shut && summary.is_write_shut);
            events.set(Events::ERR, summary.error.is_some());
        }
        events
    }

    /// Tells the backend what has been read. A post must follow.
    pub fn report_reads(&mut self, frontend: &Frontend) {
        if let (Some(handle), count @ 1..) = (self.handle, core::mem::take(&mut self.consumed)) {
            frontend.put(handle, Operation::Consume(count));
        }
    }

    /// A connection has one error at most.
    pub fn take_error(&mut self, frontend: &Frontend) -> Option<Errno> {
        let error = self.report.summary.error.take()?;
        self.has_taken_error = true;
        self.handle.inspect(|&handle| frontend.put(handle, Operation::TakeError));
        Some(errno(error))
    }

    fn status(&self) -> Status {
        Status { state: own::state_of(self.report.summary.state), unread: self.unread_bytes(), ..Status::default() }
    }

    /// Drops the copy and the room. Until the next report it is ready for nothing.
    fn begin_epoch(&mut self) {
        let summary = Summary { is_read_shut: false, has_peer_finished: false, error: None, ..self.report.summary };
        self.report = Report { epoch: self.report.epoch.wrapping_add(1), summary, mode: Mode::UNKNOWN };
        (self.unread, self.written) = (ByteQueue::new(), 0);
    }
}

impl Frontend {
    /// As [`Bypass::connect`](crate::net::bypass::Bypass::connect).
    pub(in crate::net) fn connect(
        &'static self,
        base: &Base,
        bound: Option<SocketAddr>,
        to: SocketAddr,
    ) -> Result<Option<Arc<dyn Stream>>> {
        let port = base.existing_host().filter(|_| bound.is_some_and(|bound| bound.port() != 0));
        let obstacle = (port.is_some() && self.has_kernel).then_some("a client in a later domain has bound its port");
        let source = self.source_for(bound.map(|bound| bound.ip()), to)?;
        let Some(options) =
            source.and_then(|_| options::for_client(base, to)).filter(|_| options::allow_bypass(obstacle))
        else {
            return Ok(None);
        };
        let stream = Connection::new(self, base.queue.clone(), Role::Client);
        let answer =
            self.call(Request::Connect { bound, to, options }, port.map(|it| it.descriptor()), Some(stream.clone()))?;
        Ok(matches!(answer.reply, Reply::Connected { .. }).then(|| stream as _).inspect(|_| base.set_on_host(false)))
    }

    /// Takes a share in a connection that another domain holds, for the socket `base`.
    pub(in crate::net) fn join(&'static self, ticket: Ticket, base: &Base) -> Result<Arc<dyn Stream>> {
        let stream =
            Connection::new(self, base.queue.clone(), if ticket.is_server { Role::Server } else { Role::Client });
        self.call(Request::Join(ticket), None, Some(stream.clone()))?;
        stream.serve(base);
        Ok(stream)
    }
}

impl Connection {
    pub(super) fn new(frontend: &'static Frontend, waiters: Arc<WaitQueue>, role: Role) -> Arc<Self> {
        let state = Lock::new(State {
            handle: None,
            report: Report { epoch: 0, summary: RESET, mode: Mode::UNKNOWN },
            has_taken_error: false,
            unread: ByteQueue::new(),
            written: 0,
            consumed: 0,
            received: 0,
            arrivals: None,
            ends: [(Ipv4Addr::UNSPECIFIED, 0).into(); 2],
            identity: Identity::default(),
            domain: 0,
        });
        let (flow, successor) = (Once::new(), Once::new());
        Arc::new_cyclic(|this| Self { this: this.clone(), frontend, waiters, role, state, flow, successor })
    }

    /// Lets `act` use or change the state, and then posts the readiness if it can take bytes and nothing has ended.
    #[inline(always)]
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = act(&mut state);
        let is_plain = |events: &Events| *events - Events::READABLE == Events::WRITABLE;
        self.waiters.post(|| Some(state.readiness()).filter(is_plain).unwrap_or(Events::empty()));
        result
    }

    /// What a call fails with once the handle is gone. After a handover it is made again, on the successor.
    pub(super) fn gone(&self) -> Errno {
        if self.has_left() { ERESTARTNOINTR } else { EBADF }
    }

    #[inline]
    pub(super) fn has_left(&self) -> bool {
        self.successor.get().is_some()
    }

    pub(super) fn call(&self, operation: Operation, descriptor: Option<&HostFd>) -> Result<Answer> {
        let begin = |state: &mut State| {
            let (handle, ends_epoch) = (state.handle.ok_or_else(|| self.gone())?, operation.ends_epoch());
            state.report_reads(self.frontend);
            let pending = self.frontend.begin(Request::On(handle, operation), descriptor, None);
            pending.inspect(|_| _ = ends_epoch.then(|| state.begin_epoch()))
        };
        self.with(begin)?.wait(self.frontend)
    }

    /// Its figures in `sinter stats`.
    #[inline]
    pub(super) fn flow(&self, caller: &Caller) -> &Flow {
        self.flow.get_or_init(|| {
            let [own, peer] = self.state.lock().ends;
            Flow::open(Protocol::Tcp, Route::Bypass, self.role, Ends::Inet(own, peer), caller.pid)
        })
    }

    /// It has a socket now.
    fn serve(&self, base: &Base) {
        let (identity, options) = (Identity::of(base), base.options.lock().clone());
        let mode = self.with(|state| {
            (state.identity, state.domain) = (identity, base.kind.domain);
            state.report.mode
        });
        self.configure(&options);
        (mode == Mode::Recalled).then(|| self.recall());
    }

    /// Resets it, for want of a way to go on.
    pub(super) fn give_up(&self) {
        self.close(true);
        self.with(|state| {
            state.begin_epoch();
            state.report = Report { summary: RESET, mode: Mode::Streamed { limit: 0 }, ..state.report };
        });
        self.waiters.wake_all();
    }
}

impl Socket for Connection {
    fn open(&self, reply: &Reply) {
        if let Reply::Connected { handle, ends, report } = *reply {
            self.with(|state| (state.handle, state.ends, state.report) = (Some(handle), ends.map(scoped), report));
        }
    }

    #[inline]
    fn change(self: Arc<Self>, change: Change, payload: &[u8]) {
        let Change::Connection(mut report) = change else { return };
        let news = self.with(|state| {
            if report.epoch != state.report.epoch || state.handle.is_none() {
                return Some(Events::empty());
            }
            let (before, was_unread) = (state.readiness(), state.unread_bytes());
            report.summary.error = report.summary.error.filter(|_| !state.has_taken_error);
            state.report = report;
            if !payload.is_empty() {
                state
                    .unread
                    .push(&mut Source::Monitor(payload), payload.len())
                    .ok()
                    .filter(|&it| it == payload.len())?;
                state.note_received(payload.len());
            }
            let (after, has_grown) = (state.readiness(), state.unread_bytes() > was_unread);
            // As on Linux, a change of state wakes all who can go on.
            let is_eventful = !(after - before - Events::READABLE - Events::WRITABLE).is_empty();
            let news = if is_eventful { after } else { after - before };
            Some(if has_grown { news | Events::READABLE } else { news })
        });
        match news {
            // The monitor has no memory for the bytes.
            None => self.give_up(),
            Some(_) if report.mode == Mode::Recalled => self.recall(),
            Some(news) => self.waiters.wake(news),
        }
    }

    fn listed(&self) -> Option<Listed> {
        let state = self.state.lock();
        (state.report.summary.state != Tcp::Closed).then(|| Listed::new(state.ends, state.status(), state.identity))
    }
}

impl Stream for Connection {
    fn transport(&self) -> Transport {
        Transport::Bypass
    }

    #[inline]
    fn send(&self, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        own::check_send(call, extra.as_deref())?;
        self.write(call, source).inspect(|&count| self.flow(call.caller).sent(count))
    }

    fn send_cached(&self, call: &mut Call, file: &HostFd, offset: u64, length: usize) -> Option<Result<usize>> {
        Some(self.write_file(call, file, offset, length)?.inspect(|&count| self.flow(call.caller).sent(count)))
    }

    #[inline]
    fn receive(&self, call: &mut Call, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize> {
        self.read(call, sink, extra)
    }

    #[inline]
    fn readiness(&self, _: Events) -> Events {
        if self.frontend.wire.watch().is_err() { Events::ERR } else { self.with(|state| state.readiness()) }
    }

    fn shutdown(&self, how: u32) -> Result<()> {
        match self.call(Operation::Shutdown(how), None) {
            // Another holder has given it to the kernel.
            Err(ERESTARTNOINTR) if !self.has_left() => self.await_successor(),
            outcome => outcome.map(drop),
        }
    }

    fn ends(&self) -> Option<[SocketAddr; 2]> {
        Some(self.state.lock().ends)
    }

    fn congestion(&self) -> Option<&'static [u8]> {
        Some(options::CONGESTION)
    }

    fn status(&self) -> Option<Status> {
        Some(self.state.lock().status())
    }

    fn figures(&self) -> Option<Status> {
        match self.call(Operation::Describe, None) {
            Ok(Answer { reply: Reply::Info(info), .. }) => Some(own::status(&info)),
            _ => self.status(),
        }
    }

    fn take_error(&self) -> Option<Errno> {
        self.with(|state| state.take_error(self.frontend)).inspect(|_| self.frontend.wire.post())
    }

    fn share_on_link(&self) -> Result<Ticket> {
        if let Reply::Ticket(ticket) = self.call(Operation::Share, None)?.reply { Ok(ticket) } else { Err(EPROTO) }
    }

    fn leave_link(&self, kind: Kind) -> Result<Successor> {
        self.leave(kind)
    }

    fn successor(&self) -> Option<Successor> {
        self.successor.get().cloned()
    }

    fn attach(&self, base: &Base, caller: &Caller) {
        self.flow(caller);
        self.serve(base);
    }

    fn configure(&self, options: &Options) {
        let quick_ack = options.given(Opt::QuickAck).map(|value| value != 0);
        let (timestamp, options) = (options.timestamp(), options::for_stream(options));
        let changes_readiness = self.with(|state| {
            Arrivals::follow(&mut state.arrivals, timestamp, state.received);
            state.handle.inspect(|&handle| self.frontend.put(handle, Operation::Configure { options, quick_ack }));
            options.low_water.max(1) != state.report.summary.low_water
        });
        if changes_readiness { self.frontend.post_change() } else { self.frontend.wire.post() }
    }

    fn close(&self, reset: bool) {
        let close = |state: &mut State| {
            state.report_reads(self.frontend);
            state.handle.take().map(|handle| self.frontend.close(handle, reset))
        };
        if self.with(close).is_some() {
            self.frontend.wire.post();
        }
    }
}
