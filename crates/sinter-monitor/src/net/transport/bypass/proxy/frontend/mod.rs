//! A later domain's way to the link. No thread serves it: workers poll the wire, as they poll the link in the first domain.
//!
//! Lock order: `receiving`; a socket's state; `outgoing`; the wire. The table of sockets and what is known of the link are
//! taken last. Wait queues are woken with only `receiving` held.

mod connection;
mod datagrams;
mod listener;
mod recall;
mod transfer;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use hashbrown::HashMap;
use sinter_machine::{HostFd, Lock, Once};

pub use self::datagrams::Datagrams;
pub use self::listener::Listener;
use super::message::{Change, Handle, Notice, Operation, Reply, Request};
use super::wire::{MOST_PAYLOAD_BYTES, OVERHEAD_BYTES, Room, Wire};
use crate::abi::errno::{EAGAIN, EPERM, EPROTO};
use crate::abi::{Errno, Events, Result};
use crate::host::fatal;
use crate::net::bypass::{is_off_link, options};
use crate::net::transport::status::Listed;
use crate::sched::{self, Thread};
use crate::wait::{self, Until, WaitQueue};

const MOST_ROUTES: usize = 4096;

/// The wire, and the domain's sockets on the link.
pub struct Frontend {
    wire: Arc<Wire>,
    /// Held while notices are dispatched. It has room for a payload.
    receiving: Lock<Box<[u8]>>,
    outgoing: Lock<Outgoing>,
    /// Woken when the wire may have room.
    room: WaitQueue,
    /// By handle.
    sockets: Lock<Vec<Option<Arc<dyn Socket>>>>,
    pub(in crate::net) has_kernel: bool,
    pub(in crate::net) index: u32,
    known: Lock<Known>,
    /// How many requests that a guest must see the effect of were sent since the backend was last known to have caught up.
    unsettled: AtomicUsize,
    recalls: recall::Recalls,
}

#[derive(Default)]
struct Outgoing {
    /// Requests that found no room. They have no payload.
    backlog: VecDeque<Request>,
    unanswered: VecDeque<Arc<Pending>>,
}

/// What the backend has said of the link.
#[derive(Default)]
struct Known {
    addresses: Vec<IpAddr>,
    /// The source, by the address that a socket is bound to and its destination.
    routes: HashMap<(Option<IpAddr>, IpAddr), Option<IpAddr>>,
    /// Counts the changes.
    version: u64,
}

/// The frontend's side of a socket. Its methods run on any stack, and must not wait.
trait Socket: Send + Sync {
    /// Takes the reply that has given it a handle.
    fn open(&self, reply: &Reply);

    fn change(self: Arc<Self>, change: Change, payload: &[u8]);

    fn listed(&self) -> Option<Listed> {
        None
    }
}

/// A call that has been made.
struct Pending {
    thread: Option<Arc<Thread>>,
    /// What gets the handle, if the reply has one.
    socket: Option<Arc<dyn Socket>>,
    answer: Lock<Option<Result<Answer>>>,
}

struct Answer {
    reply: Reply,
    payload: Vec<u8>,
    descriptor: Option<HostFd>,
}

static FRONTEND: Once<Frontend> = Once::new();

/// This domain's, if the pod has a link and this is not its first.
#[inline]
pub fn get() -> Option<&'static Frontend> {
    FRONTEND.get()
}

/// Joins the backend that has made these descriptors. A thread of the first space calls this before any guest runs.
pub fn attach(descriptors: Vec<HostFd>) -> Result<()> {
    let wire = Wire::adopt(descriptors, Box::new(|| _ = get().inspect(|frontend| frontend.attend())))?;
    let Some((Notice::Link { has_kernel, index }, mut payload)) = wire.receive()? else { return Err(EPROTO) };
    let (mut room, mut known) = (alloc::vec![0; MOST_PAYLOAD_BYTES].into_boxed_slice(), Known::default());
    let length = wire.take(&mut payload, &mut room)?;
    known.renew(&room[..length]);
    let (receiving, known) = (Lock::new(room), Lock::new(known));
    let (outgoing, room, sockets, unsettled, recalls) = Default::default();
    let frontend = Frontend { wire, receiving, outgoing, room, sockets, has_kernel, index, known, unsettled, recalls };
    let frontend = FRONTEND.get_or_init(|| frontend);
    frontend.wire.watch()?;
    frontend.serve_recalls()
}

/// Waits until the ports that this domain has let go of are free, and its changes to sockets have taken effect. Those are
/// made where no thread may wait, so this follows before the guest's call returns.
#[inline]
pub fn settle() {
    if let Some(frontend) = get().filter(|it| it.unsettled.load(SeqCst) != 0) {
        let count = frontend.unsettled.load(SeqCst);
        frontend.flush();
        // If there are more by now, the next caller waits again.
        let _ = frontend.unsettled.compare_exchange(count, 0, SeqCst, SeqCst);
    }
}

impl Known {
    fn renew(&mut self, addresses: &[u8]) {
        self.addresses =
            addresses.as_chunks::<16>().0.iter().map(|&bytes| IpAddr::from(bytes).to_canonical()).collect();
        self.routes.clear();
        self.version += 1;
    }
}

impl Pending {
    /// The backend answers every call without waiting for anything, and the domain ends if it does.
    fn wait(&self, frontend: &Frontend) -> Result<Answer> {
        // Without a watch here, the reply still reaches the first space.
        let _ = frontend.wire.watch();
        frontend.wire.post();
        wait::block_until(self.thread.as_ref().ok_or(EAGAIN)?, Until::Done, || self.answer.lock().take())?
    }
}

fn running_thread() -> Option<Arc<Thread>> {
    sched::with_current(|thread| thread.cloned())
}

impl Frontend {
    pub(in crate::net) fn has_address(&self, address: IpAddr) -> bool {
        self.known.lock().addresses.contains(&address)
    }

    /// Whether any packet of the link can be for a socket that is bound to `address`.
    fn reaches(&self, address: SocketAddr) -> bool {
        address.ip().is_unspecified() || self.has_address(address.ip())
    }

    /// As [`Bypass::source_for`](crate::net::bypass::Bypass::source_for).
    pub(in crate::net) fn source_for(&self, bound: Option<IpAddr>, to: SocketAddr) -> Result<Option<IpAddr>> {
        if is_off_link(to, self.index) {
            return Ok(None);
        }
        let (known, key) = (self.known.lock(), (bound, to.ip()));
        let (source, version) = (known.routes.get(&key).copied(), known.version);
        drop(known);
        if let Some(source) = source {
            return Ok(source);
        }
        let reply = self.call(Request::Route(bound, to), None, None)?.reply;
        let (source, mut known) = (if let Reply::Source(ip) = reply { Some(ip) } else { None }, self.known.lock());
        if known.routes.len() >= MOST_ROUTES {
            known.routes.clear();
        }
        if known.version == version {
            known.routes.insert(key, source);
        }
        Ok(source)
    }

    /// Its connections, for `/proc/net/tcp`.
    pub(in crate::net) fn list(&self) -> Vec<Listed> {
        let sockets = self.sockets.lock().clone();
        sockets.iter().flatten().filter_map(|socket| socket.listed()).collect()
    }

    /// Waits until the backend has taken all requests so far.
    pub fn flush(&self) {
        // It cannot fail.
        let _ = self.call(Request::Sync, None, None);
    }

    fn call(&self, request: Request, descriptor: Option<&HostFd>, socket: Option<Arc<dyn Socket>>) -> Result<Answer> {
        self.begin(request, descriptor, socket)?.wait(self)
    }

    /// Asks for the port of a host socket. `None` if that is not to use the link.
    fn claim(&self, request: Request, descriptor: &HostFd, socket: Arc<dyn Socket>) -> Result<Option<Handle>> {
        match self.call(request, Some(descriptor), Some(socket)).map(|answer| answer.reply) {
            Ok(Reply::Opened(handle)) => Ok(Some(handle)),
            Err(EPERM) => {
                options::allow_bypass(Some("a socket is of another network namespace or interface"));
                Ok(None)
            }
            other => other.map(|_| None),
        }
    }

    /// The part of a call that can be made under a socket's lock.
    fn begin(
        &self,
        request: Request,
        descriptor: Option<&HostFd>,
        socket: Option<Arc<dyn Socket>>,
    ) -> Result<Arc<Pending>> {
        let pending = Arc::new(Pending { thread: running_thread(), socket, answer: Lock::default() });
        let mut outgoing = self.outgoing.lock();
        descriptor.map_or(Ok(()), |descriptor| self.wire.send_descriptor(descriptor))?;
        outgoing.unanswered.push_back(pending.clone());
        self.enqueue(&mut outgoing, request);
        Ok(pending)
    }

    /// Sends what is no call, and has no payload. A post must follow.
    #[inline]
    fn put(&self, handle: Handle, operation: Operation) {
        self.enqueue(&mut self.outgoing.lock(), Request::On(handle, operation));
    }

    #[inline]
    fn enqueue(&self, outgoing: &mut Outgoing, request: Request) {
        if !outgoing.backlog.is_empty() || self.wire.send(0, |_| Ok(&request)).is_err() {
            outgoing.backlog.push_back(request);
        }
    }

    /// Sends a request with a payload, unless it has to [wait for room](Frontend::await_room). A post must follow.
    #[inline]
    fn put_bytes(
        &self,
        length: usize,
        call: Option<&Arc<Pending>>,
        make: impl FnOnce(&mut Room) -> Result<Request>,
    ) -> Result<bool> {
        let mut outgoing = self.outgoing.lock();
        match if outgoing.backlog.is_empty() { self.wire.send(length, make) } else { Err(EAGAIN) } {
            Ok(()) => Ok(true).inspect(|_| outgoing.unanswered.extend(call.cloned())),
            Err(EAGAIN) => Ok(false),
            Err(errno) => Err(errno),
        }
    }

    /// The backend is as sure to make room as to answer, so even a call that may not block waits for that.
    #[cold]
    fn await_room(&self, thread: &Arc<Thread>) -> Result<()> {
        self.wire.watch()?;
        self.wire.post();
        let has_room = || match self.outgoing.lock().backlog.is_empty() {
            true => self.wire.has_room(MOST_PAYLOAD_BYTES + OVERHEAD_BYTES).map(|it| it.then_some(())).transpose(),
            false => None,
        };
        self.room.wait(thread, Events::OUT, Until::Done, has_room)?
    }

    /// Gives up a handle. A post must follow.
    fn close(&self, handle: Handle, reset: bool) {
        let socket = self.sockets.lock().get_mut(handle as usize).and_then(Option::take);
        self.put(handle, Operation::Close { reset });
        drop(socket);
    }

    /// The same for a socket that has a port of its own.
    fn release(&self, handle: Handle) {
        self.close(handle, false);
        self.post_change();
    }

    /// Posts what has to [settle].
    fn post_change(&self) {
        self.unsettled.fetch_add(1, SeqCst);
        self.wire.post();
    }

    fn attend(&self) {
        if let Err(errno) = self.dispatch(&mut self.receiving.lock()) {
            fatal(alloc::format!("it has lost its way to the link: {errno:?}"));
        }
        let (mut outgoing, mut has_sent) = (self.outgoing.lock(), false);
        while outgoing.backlog.pop_front_if(|request| self.wire.send(0, |_| Ok(&*request)).is_ok()).is_some() {
            has_sent = true;
        }
        drop(outgoing);
        has_sent.then(|| self.wire.post());
        self.room.wake(Events::OUT);
    }

    fn dispatch(&self, room: &mut [u8]) -> Result<()> {
        while let Some((notice, mut payload)) = self.wire.receive()? {
            let length = if payload.length == 0 { 0 } else { self.wire.take(&mut payload, room)? };
            match notice {
                Notice::Link { .. } => self.known.lock().renew(&room[..length]),
                Notice::Reply(outcome) => self.answer(outcome.map_err(Errno::from_number), &room[..length])?,
                Notice::On(handle, change) => {
                    let socket = self.sockets.lock().get(handle as usize).cloned().flatten();
                    socket
                        .into_iter()
                        .zip([change])
                        .for_each(|(socket, change)| socket.change(change, &room[..length]));
                }
            }
        }
        Ok(())
    }

    fn answer(&self, outcome: Result<Reply>, payload: &[u8]) -> Result<()> {
        let pending = self.outgoing.lock().unanswered.pop_front().ok_or(EPROTO)?;
        if let (Ok(reply @ &(Reply::Opened(handle) | Reply::Connected { handle, .. })), Some(socket)) =
            (outcome.as_ref(), &pending.socket)
        {
            socket.open(reply);
            let (mut sockets, index) = (self.sockets.lock(), handle as usize);
            if index >= sockets.len() {
                sockets.resize(index + 1, None);
            }
            sockets[index] = Some(socket.clone());
        }
        let answer = outcome.and_then(|reply| {
            let descriptor = matches!(reply, Reply::Left).then(|| self.wire.receive_descriptor()).transpose()?;
            Ok(Answer { reply, payload: payload.to_vec(), descriptor })
        });
        *pending.answer.lock() = Some(answer);
        pending.thread.iter().for_each(|thread| thread.wake());
        Ok(())
    }
}
