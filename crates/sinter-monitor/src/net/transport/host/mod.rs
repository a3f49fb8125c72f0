//! A socket of the host's. Calls on it never sleep in the kernel: they wait for the reactor, and try again.

mod deputy;
pub mod export;
mod ioctl;
mod readiness;
pub mod shared;
pub mod stream;
mod transfer;

use alloc::sync::{Arc, Weak};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

pub use ioctl::ioctl;
use linux_raw_sys::net::{MSG_DONTWAIT, SO_ACCEPTCONN, SOCK_DGRAM, SOL_SOCKET};
use sinter_machine::sys::event::poll_now;
use sinter_machine::sys::socket::{self, Name};
use sinter_machine::{HostFd, Lock, Once};

use crate::abi::errno::{EAGAIN, EALREADY, EBUSY, EINPROGRESS, EISCONN};
use crate::abi::{Events, Result};
use crate::host::reactor::{Listener, Watch};
use crate::net::{Call, Kind};
use crate::observe::{Flow, Role};
use crate::sched::host_call;
use crate::wait::WaitQueue;

/// A host socket, whose events go to the wait queue of the guest's socket.
pub struct HostSocket {
    /// Made when somebody first waits.
    watch: Once<Arc<Watch>>,
    descriptor: Arc<HostFd>,
    this: Weak<Self>,
    kind: Kind,
    queue: Arc<WaitQueue>,
    /// Whether processes outside the pod may hold it too. Its `O_NONBLOCK` is then the guest's.
    is_shared: AtomicBool,
    is_blocking: AtomicBool,
    /// Cleared before it is found to have nothing to read, and set by every event.
    is_stirred: AtomicBool,
    /// Whether the last client or datagram of the guest's socket came from inside the pod.
    is_bystander: AtomicBool,
    /// Whether the guest has shut it down for reading.
    is_read_shut: AtomicBool,
    /// Which end it is, and why it did not skip the kernel.
    explanation: Lock<(Role, &'static str)>,
    /// Opened when it is first seen to be connected.
    flow: Once<Option<Flow>>,
    cache: readiness::Cache,
    /// Its channel, if it has one.
    pub(super) end: shared::End,
}

impl Listener for HostSocket {
    fn notify(&self, events: Events) {
        self.cache.note_event(events);
        self.is_stirred.store(true, SeqCst);
        self.queue.wake(self.end.note_event(events));
    }
}

impl Drop for HostSocket {
    fn drop(&mut self) {
        shared::close(self);
        if self.kind.is_tcp() && !self.is_shared() {
            self.watch.get().inspect(|watch| watch.expect_close());
        }
    }
}

impl HostSocket {
    pub fn new(descriptor: HostFd, kind: Kind, queue: Arc<WaitQueue>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            watch: Once::new(),
            descriptor: Arc::new(descriptor),
            this: this.clone(),
            kind,
            queue,
            is_shared: AtomicBool::new(false),
            is_blocking: AtomicBool::new(false),
            is_stirred: AtomicBool::new(true),
            is_bystander: AtomicBool::new(false),
            is_read_shut: AtomicBool::new(false),
            explanation: Lock::new((Role::Server, "the client is outside the pod, or in another domain")),
            flow: Once::new(),
            cache: readiness::Cache::default(),
            end: shared::End::new(kind),
        })
    }

    #[inline]
    pub fn descriptor(&self) -> &HostFd {
        &self.descriptor
    }

    /// The same, for as long as the socket is open.
    pub fn weak_descriptor(&self) -> alloc::sync::Weak<HostFd> {
        Arc::downgrade(&self.descriptor)
    }

    pub fn queue(&self) -> &Arc<WaitQueue> {
        &self.queue
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn weak(&self) -> Weak<Self> {
        self.this.clone()
    }

    pub fn role(&self) -> Role {
        self.explanation.lock().0
    }

    /// Makes the kernel's socket the whole connection, if it has a channel. It may wait. With false the channel keeps
    /// bytes that the peer could not send again, so only this monitor can read the connection.
    pub fn leave_channel(&self) -> bool {
        shared::release(self)
    }

    /// Says what the statistics are to show of its connection.
    pub fn explain(&self, role: Role, reason: &'static str) {
        *self.explanation.lock() = (role, reason);
    }

    /// Notes that processes outside the pod may hold it, and gives it the guest's `O_NONBLOCK` for them to see.
    /// `EBUSY` if it cannot [leave its channel](HostSocket::leave_channel).
    pub fn share(&self, nonblocking: bool) -> Result<()> {
        if !self.leave_channel() {
            return Err(EBUSY.because("the socket's channel has unread bytes"));
        }
        self.is_shared.store(true, SeqCst);
        self.cache.stop();
        self.follow_flags(nonblocking)
    }

    /// Whether processes outside the pod may hold it too.
    pub fn is_shared(&self) -> bool {
        self.is_shared.load(SeqCst)
    }

    pub fn follow_flags(&self, nonblocking: bool) -> Result<()> {
        if !self.is_shared.load(SeqCst) {
            return Ok(());
        }
        self.is_blocking.store(!nonblocking, SeqCst);
        socket::set_nonblocking(&self.descriptor, nonblocking)
    }

    /// Has `wanted` told to the queue from now on.
    #[inline]
    pub fn arm(&self, wanted: Events) -> Result<()> {
        self.watch.get_or_init(|| Watch::new(self.descriptor.clone(), self.this.clone())).arm(self.to_watch(wanted))
    }

    /// Makes those who already wait on the guest's socket look again, and so find this one.
    pub fn introduce(&self) -> Result<()> {
        let wanted = self.queue.interest();
        if wanted.is_empty() { Ok(()) } else { self.arm(wanted) }
    }

    /// Makes a call until it gives something other than `EAGAIN`, waiting for `wanted` in between if `call` may.
    #[inline]
    fn retry<T>(&self, call: &mut Call, wanted: Events, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(EAGAIN) if !call.has(MSG_DONTWAIT) => {
                self.arm(wanted)?;
                call.wait_for_more(&self.queue, wanted, attempt)
            }
            result => result,
        }
    }

    /// `shutdown`.
    pub fn shut_down(&self, how: u32) -> Result<()> {
        shared::shut_down(self, how);
        socket::shutdown(&self.descriptor, how)
    }

    /// Notes that it may have been shut down for reading, which takes effect even where the call fails.
    pub fn note_shutdown(&self) {
        let events = poll_now(&self.descriptor, Events::RDHUP.bits());
        if events & Events::RDHUP.bits() != 0 && !self.is_read_shut.swap(true, SeqCst) {
            self.notify(Events::READABLE | Events::RDHUP);
        }
    }

    /// Turns a receive that would wait for ever into an empty one. The host does that only for a call that may sleep.
    #[inline]
    pub fn end_if_shut(&self, flags: u32, outcome: Result<usize>) -> Result<usize> {
        match outcome {
            Err(EAGAIN) if flags & MSG_DONTWAIT == 0 && self.is_read_shut.load(SeqCst) => Ok(0),
            outcome => outcome,
        }
    }

    /// Waits until there is room, an error or a hang-up. A call that may not wait gets `EAGAIN` at once.
    fn await_writable(&self, call: &mut Call) -> Result<()> {
        let is_ready = || if self.kernel_readiness(Events::OUT).is_empty() { Err(EAGAIN) } else { Ok(()) };
        call.wait_for_more(&self.queue, Events::OUT, is_ready)
    }

    /// One attempt to connect.
    pub fn try_connect(&self, call: &Call, name: &Name) -> Result<()> {
        let result = match self.kind.is_unix() && self.kind.style != SOCK_DGRAM && self.connect_by_deputy(call, name) {
            true => Ok(()),
            false => call.toward(Some(name), |to| socket::connect(&self.descriptor, to.unwrap_or(name))),
        };
        if result.is_ok() && name.family() != Some(0) {
            self.flow(call.caller);
        }
        result
    }

    /// Connects, and waits for the outcome if `call` may.
    pub fn connect(&self, call: &mut Call, name: &Name) -> Result<()> {
        loop {
            match self.try_connect(call, name) {
                // A Unix listener is full, and will not say when it has room.
                Err(EAGAIN) if self.kind.is_unix() => call.pause()?,
                Err(pending @ (EINPROGRESS | EALREADY)) => {
                    self.await_writable(call).map_err(|errno| if errno == EAGAIN { pending } else { errno })?;
                    return self.try_connect(call, name).or_else(|it| if it == EISCONN { Ok(()) } else { Err(it) });
                }
                result => return result,
            }
        }
    }

    /// Takes a connection, with a queue of its own. After `EAGAIN`, the next one is told to this socket's queue.
    pub fn accept(&self) -> Result<(Arc<Self>, Name)> {
        let (descriptor, name) = self.unless_quiet(|| {
            if !self.is_blocking.load(Relaxed) {
                return socket::accept(&self.descriptor);
            }
            // Another process may take the connection in between, and then the call sleeps.
            let is_ready = poll_now(&self.descriptor, Events::IN.bits()) != 0;
            let is_listening = || socket::get_int(&self.descriptor, SOL_SOCKET, SO_ACCEPTCONN) == Ok(1);
            if is_ready || !is_listening() { host_call(|| socket::accept(&self.descriptor)) } else { Err(EAGAIN) }
        })?;
        Ok((Self::new(descriptor, self.kind, Arc::default()), name))
    }

    /// Takes a connection or a datagram with `take`. While the guest's socket is served from inside the pod, the
    /// kernel is asked only after the reactor has seen an event.
    pub fn unless_quiet<T>(&self, take: impl FnOnce() -> Result<T>) -> Result<T> {
        self.arm(Events::IN)?;
        if self.is_quiet() {
            return Err(EAGAIN);
        }
        self.is_stirred.store(false, SeqCst);
        let result = take();
        if !matches!(result, Err(EAGAIN)) {
            self.is_stirred.store(true, SeqCst);
            self.set_bystander(false);
        }
        result
    }

    fn is_quiet(&self) -> bool {
        self.is_bystander.load(Relaxed) && !self.is_stirred.load(SeqCst)
    }

    /// Says whether the guest's socket was last served from inside the pod.
    pub fn set_bystander(&self, is_bystander: bool) {
        self.is_bystander.store(is_bystander, Relaxed);
    }

    /// Whether it should be served before the pod's own clients, so that they do not starve it.
    pub fn has_turn(&self) -> bool {
        self.is_bystander.load(Relaxed) && self.is_stirred.load(Relaxed)
    }

    /// Whether there is a connection or a datagram to take, asked as [`HostSocket::unless_quiet`] does.
    pub fn is_readable(&self) -> bool {
        let is_ready = || poll_now(&self.descriptor, Events::IN.bits()) & Events::IN.bits() != 0;
        self.unless_quiet(|| if is_ready() { Ok(()) } else { Err(EAGAIN) }) != Err(EAGAIN)
    }
}
