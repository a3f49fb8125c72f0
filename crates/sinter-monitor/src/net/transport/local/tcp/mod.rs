//! TCP with both ends in the pod: two queues of bytes under one lock. No segment is ever made.
//!
//! What a program can see of Linux's loopback is kept: the states, who gets a reset and when, and which error it is.

mod ends;
mod listing;
mod side;
#[cfg(test)]
mod tests;
mod timers;
mod tuning;

use alloc::sync::Arc;
use core::net::SocketAddr;

use ends::Ends;
use linux_raw_sys::net::{MSG_OOB, SHUT_RD, SHUT_WR};
pub use listing::list;
pub use side::HeldPort;
use sinter_control::report::Transport;
use sinter_machine::{Guard, Lock, Once};
pub use tuning::Tuning;

use super::budget;
use crate::abi::errno::{EBUSY, ECONNRESET, ENOTCONN};
use crate::abi::{Errno, Events, Result, Sink, Source};
use crate::identity::Caller;
use crate::net::transport::ancillary::check_for_tcp;
use crate::net::transport::call::read_or_sleep;
use crate::net::transport::namespace;
use crate::net::transport::status::{Identity, State, Status};
use crate::net::transport::stream::{Arrival, Leaving, MakeSuccessors, Stream, Successor};
use crate::net::{Base, Call, Incoming, Options, Outgoing};
use crate::observe::{self, Flow, Protocol, Role, Route};
use crate::sched::{self, Expire, Timer};
use crate::wait::WaitQueue;

const CLIENT: usize = 0;
const SERVER: usize = 1;

/// The addresses of a local connection.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub client: SocketAddr,
    pub server: SocketAddr,
    /// What the client takes for the server's address. It differs if a NAT rule diverts the connection.
    pub dialed: SocketAddr,
    /// Whether the kernel's connection tracking would know of it.
    pub is_tracked: bool,
}

/// A local connection. Its arrays are indexed by [`CLIENT`] and [`SERVER`].
pub struct Connection {
    /// Take it with [`Connection::lock`], or else use [`Connection::posting`].
    ends: Lock<Ends>,
    queues: [Arc<WaitQueue>; 2],
    addresses: Addresses,
    /// Made when [`Ends::expire`] is first due.
    timer: Once<Timer>,
}

/// One end of a local connection.
struct End {
    connection: Arc<Connection>,
    is_server: bool,
}

impl Connection {
    /// A connection whose handshake has begun.
    pub fn new(addresses: Addresses, client_port: HeldPort, client_queue: Arc<WaitQueue>) -> Arc<Self> {
        let mut ends = Ends::default();
        ends.sides[CLIENT].port = Some(client_port);
        let (ends, queues) = (Lock::new(ends), [client_queue, Arc::default()]);
        let connection = Arc::new(Self { ends, queues, addresses, timer: Once::new() });
        listing::add(&connection);
        connection
    }

    /// Locks the ends for any change, after which their readiness has to be asked for.
    fn lock(&self) -> Guard<'_, Ends> {
        let ends = self.ends.lock();
        self.queues.iter().for_each(|queue| queue.post(Events::empty));
        ends
    }

    /// Makes a change that may close an end, and then frees that end's port.
    fn closing<R>(&self, change: impl FnOnce(&mut Ends) -> R) -> R {
        let mut ends = self.lock();
        let (result, _ports) = (change(&mut ends), ends.take_free_ports());
        drop(ends);
        result
    }

    #[cold]
    fn expire_by(self: &Arc<Self>, deadline: u64) {
        self.timer.get_or_init(|| Timer::new(Arc::<Self>::downgrade(self))).set_no_later_than(deadline);
    }

    /// Makes a change to the locked ends, and posts their readiness.
    #[inline(always)]
    fn posting<R>(&self, ends: &mut Ends, change: impl FnOnce(&mut Ends) -> R) -> R {
        let result = change(ends);
        self.queues[CLIENT].post(|| ends.plain_readiness(CLIENT));
        self.queues[SERVER].post(|| ends.plain_readiness(SERVER));
        result
    }

    pub fn client(self: &Arc<Self>) -> Arc<dyn Stream> {
        Arc::new(End { connection: self.clone(), is_server: false })
    }

    /// Whether the client still waits for the handshake.
    pub fn is_waiting(&self) -> bool {
        self.lock().state(CLIENT) == State::SynSent
    }

    /// Has the handshake fail when Linux would stop sending SYNs.
    pub fn limit_handshake(self: &Arc<Self>) {
        let deadline = self.lock().limit_handshake(sched::now());
        self.expire_by(deadline);
    }

    /// Completes the handshake, unless the client has given up. `port` keeps the server's port.
    pub fn establish(self: Arc<Self>, server: Tuning, port: Arc<dyn Send + Sync>) -> Option<Arrival> {
        let mut ends = self.lock();
        if !ends.establish(server, sched::soon()) {
            return None;
        }
        ends.sides[SERVER].port = Some(HeldPort::Bound(port));
        drop(ends);
        self.timer.get().inspect(|timer| timer.cancel());
        self.queues[CLIENT].wake(Events::WRITABLE);
        let (queue, peer) = (self.queues[SERVER].clone(), self.addresses.client);
        Some(Arrival { stream: Arc::new(End { connection: self, is_server: true }), queue, peer })
    }

    /// Ends the handshake with an error.
    pub fn refuse(&self, errno: Errno) {
        self.closing(|ends| ends.sides[CLIENT].fail(errno));
        self.queues[CLIENT].wake_all();
    }

    fn addresses_of(&self, own: usize) -> [SocketAddr; 2] {
        let Addresses { client, server, dialed, .. } = self.addresses;
        if own == CLIENT { [client, dialed] } else { [server, client] }
    }
}

impl Expire for Connection {
    fn expire(&self, now: u64) {
        let (events, next) = self.closing(|ends| ends.expire(now));
        next.zip(self.timer.get()).inspect(|(deadline, timer)| timer.set_no_later_than(*deadline));
        self.queues.iter().zip(events).filter(|(_, it)| !it.is_empty()).for_each(|(queue, events)| queue.wake(events));
    }
}

impl End {
    #[inline]
    fn own(&self) -> usize {
        usize::from(self.is_server)
    }

    /// It is dropped with no lock held.
    fn successor_to_close(&self) -> Option<Successor> {
        namespace::hands_over().then(|| self.connection.ends.lock().sides[self.own()].successor.take())?
    }

    /// Tells this end's waiters and the peer's.
    #[inline]
    fn wake(&self, [own, peer]: [Events; 2]) {
        for (index, events) in [(self.own() ^ 1, peer), (self.own(), own)] {
            if !events.is_empty() {
                self.connection.queues[index].wake(events);
            }
        }
    }
}

impl Stream for End {
    fn transport(&self) -> Transport {
        Transport::Local
    }

    fn send(&self, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize> {
        check_for_tcp(extra.as_deref())?;
        let (own, is_urgent, mut now) = (self.own(), call.has(MSG_OOB), 0);
        let sent = call.wait(&self.connection.queues[own], Events::OUT, || {
            now = sched::soon();
            self.connection.posting(&mut self.connection.ends.lock(), |ends| ends.send(own, source, is_urgent, now))
        })?;
        self.wake(sent.events);
        if let Some(deadline) = sent.deadline {
            self.connection.expire_by(deadline);
        }
        if sent.queued >= budget::LEAST_BYTES {
            budget::review(now);
        }
        if sent.is_far_ahead {
            sched::yield_now(&call.caller.thread);
        }
        Ok(sent.count)
    }

    fn receive(&self, call: &mut Call, sink: &mut Sink, mut extra: Option<&mut Incoming>) -> Result<usize> {
        let (own, connection, flags, offset) =
            (self.own(), &*self.connection, call.flags, call.peek_offset.unwrap_or(0));
        if call.has(MSG_OOB) {
            let side = &mut connection.lock().sides[own];
            return side.urgent.read(&side.incoming, flags, sink, extra);
        }
        let (count, events) = read_or_sleep(
            call,
            (&connection.ends, &connection.queues[own]),
            |ends| &mut ends.sides[own].reader,
            |ends| {
                connection
                    .posting(ends, |ends| ends.receive(own, sink, (flags, offset), extra.as_deref_mut(), sched::soon))
            },
        )?;
        self.wake(events);
        Ok(count)
    }

    fn readiness(&self, _wanted: Events) -> Events {
        self.connection.posting(&mut self.connection.ends.lock(), |ends| ends.readiness(self.own()))
    }

    fn shutdown(&self, how: u32) -> Result<()> {
        let own = self.own();
        let (state, tells_peer) = self.connection.closing(|ends| match ends.state(own) {
            State::SynSent => {
                ends.sides[own].fail(ECONNRESET);
                (State::SynSent, false)
            }
            state => (state, ends.shut_down(own, how != SHUT_WR, how != SHUT_RD)),
        });
        self.wake([Events::all(), if tells_peer { Events::all() } else { Events::empty() }]);
        if state == State::Closed { Err(ENOTCONN) } else { Ok(()) }
    }

    fn ends(&self) -> Option<[SocketAddr; 2]> {
        Some(self.connection.addresses_of(self.own()))
    }

    fn original_destination(&self) -> Option<SocketAddr> {
        self.connection.addresses.is_tracked.then_some(self.connection.addresses.dialed)
    }

    fn status(&self) -> Option<Status> {
        Some(self.connection.lock().status(self.own(), sched::soon()))
    }

    fn take_error(&self) -> Option<Errno> {
        self.connection.lock().sides[self.own()].error.take()
    }

    fn attach(&self, base: &Base, caller: &Caller) {
        let [own, peer] = self.connection.addresses_of(self.own());
        let role = if self.is_server { Role::Server } else { Role::Client };
        let flow = Flow::open(Protocol::Tcp, Route::Local, role, observe::Ends::Inet(own, peer), caller.pid);
        let identity = Identity::of(base);
        let tuning = Tuning::of(&base.options.lock());
        let mut ends = self.connection.lock();
        ends.tune(self.own(), tuning);
        let side = &mut ends.sides[self.own()];
        (side.flow, side.identity) = (Some(flow), identity);
    }

    fn configure(&self, options: &Options) {
        let (own, tuning, mut ends) = (self.own(), Tuning::of(options), self.connection.lock());
        let events = ends.tune(own, tuning);
        let deadline = if tuning.is_timed() { ends.deadline(own, sched::now()) } else { None };
        drop(ends);
        self.wake(events);
        if let Some(deadline) = deadline {
            self.connection.expire_by(deadline);
        }
    }

    fn hand_over(&self, make: &mut MakeSuccessors) -> Result<()> {
        let (order, mut ends) = ([self.own(), self.own() ^ 1], self.connection.lock());
        if ends.sides[CLIENT].has_moved {
            return Ok(());
        }
        if ends.state(CLIENT) == State::SynSent || ends.sides.iter().any(|side| side.urgent.mark().is_some()) {
            return Err(EBUSY.because("a connection is being made, or has urgent data"));
        }
        let successors = make(order.map(|index| {
            let (side, queue) = (&ends.sides[index], &self.connection.queues[index]);
            Leaving {
                queue,
                unread: &side.incoming,
                has_finished: side.has_finished,
                is_orphan: side.is_orphan,
                was_reset: side.is_dead,
            }
        }))?;
        for (index, successor) in order.into_iter().zip(successors) {
            let side = &mut ends.sides[index];
            side.incoming.discard(usize::MAX);
            (side.has_moved, side.is_dead, side.error, side.successor) = (true, true, None, successor);
            side.reader.wake();
        }
        drop(ends);
        self.wake([Events::all(); 2]);
        Ok(())
    }

    fn successor(&self) -> Option<Successor> {
        self.connection.ends.lock().sides[self.own()].successor.clone()
    }

    fn close(&self, reset: bool) {
        let _successor = self.successor_to_close();
        if self.connection.closing(|ends| ends.close(self.own(), reset)) {
            self.connection.queues[self.own() ^ 1].wake_all();
        }
    }
}
