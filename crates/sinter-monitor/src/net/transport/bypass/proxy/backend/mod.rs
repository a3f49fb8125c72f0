//! Making one domain's calls on the link, in a thread of the first.
//!
//! The frontend may be in hostile hands. So the thread takes a request only when its answers will fit, holds no lock while it
//! waits, and keeps nothing for the frontend but its sockets. A request that no honest frontend makes ends the domain.

mod claim;
mod connection;
mod datagrams;
mod listener;
mod marker;
mod outlet;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use sinter_machine::{HostFd, Lock, heap};
use sinter_nic::Protocol;
use sinter_tcp::Options;
use slab::Slab;

use self::claim::Claim;
use self::connection::Held;
use self::datagrams::Datagrams;
use self::listener::Listening;
use self::marker::{Marker, Watching};
use self::outlet::Outlet;
use super::message::{Change, Handle, Operation, Reply, Request};
use super::ring::RING_BYTES;
use super::wire::{Payload, Wire};
use crate::abi::errno::{EADDRNOTAVAIL, EMFILE, ENOBUFS, EPROTO};
use crate::abi::{Errno, Events, NS_PER_SECOND, Result};
use crate::net::bypass::{self, Bypass};
use crate::net::transport::stream::Stream;
use crate::sched::device::Device;
use crate::sched::{self, Scheduler, Thread};
use crate::wait::{self, Observer, Until, WaitQueue};

/// How many requests it takes, and how many sockets it reports on, before it turns to the others.
const BATCH: usize = 64;
/// Frontends get no further port once the link has so many, which leaves a quarter of its table to the first domain.
const MOST_PORTS: usize = 24_576;
/// As Linux's `fs.nr_open`.
const MOST_SOCKETS: usize = 1 << 20;
const RESERVATION_NS: u64 = NS_PER_SECOND;
const PAUSE_NS: u64 = NS_PER_SECOND / 1000;
/// Stands for the link among the handles.
const LINK: Handle = Handle::MAX;

/// A backend, as the rest of the monitor has it.
pub struct Backend {
    thread: Arc<Thread>,
    /// The sockets that have had events.
    stirred: Lock<VecDeque<Arc<Marker>>>,
    is_finishing: AtomicBool,
    has_finished: AtomicBool,
    ends: WaitQueue,
}

enum Socket {
    Connection(Held),
    Listener(Box<Listening>),
    Datagrams(Box<Datagrams>),
    /// Its claim no longer holds.
    Lapsed,
}

/// What the thread has.
struct Server {
    backend: Arc<Backend>,
    out: Outlet,
    sockets: Slab<(Socket, Watching)>,
    /// The port of a socket that is about to listen, and when that ends.
    reservation: Option<(bypass::Listener, u64)>,
}

impl Backend {
    /// Starts one, and returns the descriptors for its frontend. `expel` ends the domain.
    pub fn start(
        bypass: &'static Bypass,
        scheduler: &'static Scheduler,
        expel: impl FnOnce(Errno) + Send + 'static,
    ) -> Result<(Arc<Self>, Vec<HostFd>)> {
        let (thread, (stirred, is_finishing, has_finished, ends)) = (Thread::new(), Default::default());
        let (launch, sleeper) = (thread.prepare()?, thread.clone());
        let (wire, descriptors) = Wire::create(Box::new(move || sleeper.wake()))?;
        let backend = Arc::new(Self { thread, stirred, is_finishing, has_finished, ends });
        let mut out = Outlet::new(bypass, wire);
        out.describe_link()?;
        let server = Server { backend: backend.clone(), out, sockets: Slab::new(), reservation: None };
        launch.start(scheduler, move || server.run(expel));
        Ok((backend, descriptors))
    }

    /// The domain has ended. What it has written still goes to the stacks, and then its sockets are closed.
    pub fn stop(&self) {
        self.is_finishing.store(true, SeqCst);
        self.thread.wake();
    }

    /// The same, and waits until that is done.
    pub fn finish(&self, thread: &Arc<Thread>, until: Until) {
        self.stop();
        let _ = self.ends.wait(thread, Events::IN, until, || self.has_finished.load(SeqCst).then_some(()));
    }
}

impl Server {
    fn run(mut self, expel: impl FnOnce(Errno)) {
        let backend = self.backend.clone();
        let link = Watching::new(&backend, LINK, self.out.bypass.changes.clone());
        if let Err(errno) = self.serve() {
            expel(errno);
        }
        let Self { out, mut sockets, reservation, .. } = self;
        sockets.retain(|_, (socket, _)| !matches!(socket, Socket::Connection(_)));
        drop((link, reservation, sockets));
        backend.stirred.lock().clear();
        backend.has_finished.store(true, SeqCst);
        backend.ends.wake_all();

        let mut descriptors = out.wire.descriptors();
        drop(out);
        while descriptors.iter_mut().any(|descriptor| Arc::get_mut(descriptor).is_none()) {
            sched::park(&backend.thread, Some(sched::now() + PAUSE_NS));
        }
        sched::host_call(|| drop(descriptors));
    }

    fn serve(&mut self) -> Result<()> {
        let thread = self.backend.thread.clone();
        while !self.backend.is_finishing.load(SeqCst) {
            self.out.wire.watch()?;
            let is_busy = self.repeat(Self::take_request)? | self.repeat(Self::report)?;
            if core::mem::take(&mut self.out.has_sent) {
                self.out.wire.post();
            }
            self.reservation.take_if(|(_, ends_at)| *ends_at <= sched::now());
            sched::checkpoint(&thread);
            if is_busy {
                self.out.bypass.poll(0);
            } else {
                // It ends by its deadline or for no reason, and either is a time to look again.
                let _ = wait::block(&thread, self.reservation.as_ref().map_or(Until::Done, |it| Until::Deadline(it.1)));
            }
        }
        // No record is shorter than a byte, so this takes all that the ring has now, and ends if it is kept full.
        self.out.is_deaf = true;
        for _ in 0..RING_BYTES {
            if !self.take_request()? {
                break;
            }
            sched::checkpoint(&thread);
        }
        Ok(())
    }

    /// Takes a batch of steps, and returns whether there may be more to take.
    #[inline]
    fn repeat(&mut self, step: impl Fn(&mut Self) -> Result<bool>) -> Result<bool> {
        for done in 0..BATCH {
            if !self.out.has_room()? || !step(self)? {
                return Ok(done != 0);
            }
        }
        Ok(true)
    }

    fn report(&mut self) -> Result<bool> {
        if self.out.is_ahead()? {
            return Ok(false);
        }
        let Some(marker) = self.backend.stirred.lock().pop_front() else { return Ok(false) };
        let (handle, events, out) =
            (marker.handle, Events::from_bits_retain(marker.events.swap(0, SeqCst)), &mut self.out);
        let Some((socket, watching)) = self.sockets.get_mut(handle as usize) else {
            return if handle == LINK { out.describe_link().map(|()| true) } else { Ok(true) };
        };
        let has_more = match socket.audit(out, handle)? {
            Socket::Connection(held) => held.report(out, handle)?,
            Socket::Listener(listening) => listening.report(out, handle, events).map(|()| false)?,
            Socket::Datagrams(datagrams) => datagrams.report(out, handle, events)?,
            Socket::Lapsed => false,
        };
        has_more.then(|| watching.0.notify(Events::PRI));
        Ok(true)
    }

    fn take_request(&mut self) -> Result<bool> {
        let Some((request, payload)) = self.out.wire.receive()? else { return Ok(false) };
        let outcome = match request {
            Request::On(handle, operation) => return self.operate(handle, operation, payload).map(|()| true),
            Request::Unreserve => return Ok(true).inspect(|_| self.reservation = None),
            Request::Sync => Ok(Reply::Nothing),
            Request::Route(bound, to) => {
                let source = self.out.bypass.source_for(bound, bypass::scoped(to));
                source.map(|source| source.map_or(Reply::Nothing, Reply::Source))
            }
            Request::Reserve(terms) => {
                check(&terms.options)?;
                self.reservation = None;
                let listener =
                    self.claim(Protocol::Tcp, false).and_then(|it| listener::reserve(self.out.bypass, &it, terms));
                listener
                    .map(|it| self.reservation = it.map(|it| (it, sched::now() + RESERVATION_NS)))
                    .map(|()| Reply::Nothing)
            }
            Request::Listen(terms) => {
                check(&terms.options)?;
                let listening =
                    self.claim(Protocol::Tcp, true).and_then(|it| Listening::new(self.out.bypass, it, terms));
                listening
                    .map(|it| it.map_or(Reply::Nothing, |it| Reply::Opened(self.add(it.queue(), Socket::Listener(it)))))
            }
            Request::Bind => {
                let datagrams = self.claim(Protocol::Udp, false).and_then(|it| Datagrams::new(self.out.bypass, it));
                datagrams.map(|it| Reply::Opened(self.add(it.queue(), Socket::Datagrams(it))))
            }
            Request::Connect { bound, to, options } => {
                check(&options)?;
                self.connect(bound, to, options)
            }
            Request::Join(ticket) => {
                self.check_room().and_then(|()| self.out.bypass.redeem(ticket)).and_then(|it| self.hold(it))
            }
        };
        self.out.reply(outcome).map(|()| true)
    }

    fn operate(&mut self, handle: Handle, operation: Operation, payload: Payload) -> Result<()> {
        let (out, (socket, watching)) = (&mut self.out, self.sockets.get_mut(handle as usize).ok_or(EPROTO)?);
        let has_news = match (socket.audit(out, handle)?, operation) {
            (socket, Operation::Close { reset }) => {
                if let Socket::Connection(held) = socket {
                    held.resets = reset;
                }
                self.sockets.remove(handle as usize);
                return Ok(());
            }
            (Socket::Connection(held), operation) => held.operate(out, handle, operation, payload)?,
            (Socket::Datagrams(datagrams), operation) => datagrams.operate(out, handle, operation, payload)?,
            (Socket::Listener(_), Operation::Accept) => return self.accept(handle),
            (Socket::Listener(listening), operation) => listening.operate(operation).map(|()| false)?,
            (Socket::Lapsed, Operation::Accept | Operation::Fetch) => return out.reply(Ok(Reply::Nothing)),
            (Socket::Lapsed, _) => false,
        };
        has_news.then(|| watching.0.notify(Events::PRI));
        Ok(())
    }

    fn accept(&mut self, handle: Handle) -> Result<()> {
        let room = self.check_room();
        let (Socket::Listener(listening), _) = &mut self.sockets[handle as usize] else { return Err(EPROTO) };
        let client = room.map(|()| listening.accept());
        listening.report(&mut self.out, handle, Events::empty())?;
        let outcome = client.and_then(|client| client.map_or(Ok(Reply::Nothing), |it| self.hold(it)));
        self.out.reply(outcome)
    }

    fn connect(&mut self, bound: Option<SocketAddr>, to: SocketAddr, options: Options) -> Result<Reply> {
        let bypass = self.out.bypass;
        if let Some(bound) = bound.filter(|bound| bound.port() != 0) {
            // Steering takes a whole port, and a socket that is only bound may share its own with a later listener.
            let address = self.claim(Protocol::Tcp, false)?.address;
            if bypass.has_kernel || (address.ip(), address.port()) != (bound.ip(), bound.port()) {
                return Err(EADDRNOTAVAIL);
            }
        }
        self.check_ports()?;
        let Some(source) = bypass.source_for(bound.map(|it| it.ip()), bypass::scoped(to))? else {
            return Ok(Reply::Nothing);
        };
        let connection = bypass.dial((source, bound.map_or(0, |it| it.port())).into(), to, options, Arc::default())?;
        if connection.port.reservation.as_ref().is_some_and(HostFd::is_scarce) {
            connection.close(true);
            return Err(EMFILE);
        }
        self.hold(connection)
    }

    fn claim(&self, protocol: Protocol, is_listening: bool) -> Result<Claim> {
        let shown = self.out.shown()?;
        self.check_ports().and_then(|()| Claim::new(self.out.bypass, shown, protocol, is_listening))
    }

    fn check_room(&self) -> Result<()> {
        if self.sockets.len() < MOST_SOCKETS { heap::check_room(0) } else { Err(ENOBUFS) }
    }

    fn check_ports(&self) -> Result<()> {
        if self.out.bypass.ports.lock().len() < MOST_PORTS { self.check_room() } else { Err(ENOBUFS) }
    }

    fn add(&mut self, queue: Arc<WaitQueue>, socket: Socket) -> Handle {
        let handle = self.sockets.vacant_key() as Handle;
        self.sockets.insert((socket, Watching::new(&self.backend, handle, queue))) as Handle
    }

    fn hold(&mut self, connection: Arc<bypass::stream::Connection>) -> Result<Reply> {
        let (queue, mut held) = (connection.waiters.clone(), Held::new(connection));
        let (ends, report) = held.introduce(self.out.bypass);
        Ok(Reply::Connected { handle: self.add(queue, Socket::Connection(held)), ends, report })
    }
}

impl Socket {
    /// Lets go of a port whose claim no longer holds.
    #[inline]
    fn audit(&mut self, out: &mut Outlet, handle: Handle) -> Result<&mut Self> {
        let holds = match self {
            Self::Listener(listening) => listening.claim.holds(out.bypass),
            Self::Datagrams(datagrams) => datagrams.claim.holds(out.bypass),
            Self::Connection(_) | Self::Lapsed => true,
        };
        if !holds {
            *self = Self::Lapsed;
            out.tell(handle, Change::Lapsed)?;
        }
        Ok(self)
    }
}

fn check(options: &Options) -> Result<()> {
    options.are_valid().then_some(()).ok_or(EPROTO)
}
