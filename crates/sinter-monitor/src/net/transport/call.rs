//! One call on a socket: who makes it, with which flags, and how long it may wait.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::net::MSG_DONTWAIT;
use sinter_machine::sys::socket::{Control, Name};

use crate::abi::errno::{EAGAIN, EINTR, ERESTARTSYS, ETIMEDOUT};
use crate::abi::{Errno, Events, Result};
use crate::file::OpenFile;
use crate::fs;
use crate::identity::Caller;
use crate::net::{Origin, opening};
use crate::sched::{self, Thread};
use crate::wait::{self, Until, WaitQueue};

/// How often a call is tried again if the host will not say when it can succeed.
const RETRY_NS: u64 = 2_000_000;

/// What `sendto` and `sendmsg` give beside the bytes.
#[derive(Default)]
pub struct Outgoing {
    /// The destination.
    pub to: Option<Name>,
    /// The control messages. A protocol takes those that it has sent.
    pub control: Vec<Control<OpenFile>>,
}

/// What `recvfrom` and `recvmsg` get beside the bytes.
pub struct Incoming {
    /// The sender.
    pub from: Name,
    /// How many bytes of control messages the caller has room for.
    pub control_room: usize,
    /// The control messages.
    pub control: Vec<Control<OpenFile>>,
    /// `msg_flags`.
    pub flags: u32,
}

impl Incoming {
    /// Nothing yet.
    pub fn new(control_room: usize) -> Self {
        Self { from: Name::NONE, control_room, control: Vec::new(), flags: 0 }
    }
}

/// A call in progress.
pub struct Call<'a> {
    /// Who makes it.
    pub caller: &'a Caller,
    /// Its process, for a call that may be given a name.
    pub origin: Option<&'a dyn Origin>,
    /// The `MSG_*` flags. A non-blocking socket's calls have `MSG_DONTWAIT`.
    pub flags: u32,
    /// How many bytes a peek passes over, if `SO_PEEK_OFF` is set.
    pub peek_offset: Option<usize>,
    /// The socket's timeout in nanoseconds, or 0.
    timeout: &'a AtomicU64,
    /// Set by the first wait that has a timeout.
    deadline: Option<u64>,
    /// Whether it keeps servers from [opening].
    pub(in crate::net) is_detour: bool,
}

impl<'a> Call<'a> {
    #[inline]
    pub(in crate::net) fn new(caller: &'a Caller, flags: u32, timeout: &'a AtomicU64) -> Self {
        Self { caller, origin: None, flags, peek_offset: None, timeout, deadline: None, is_detour: false }
    }

    /// Whether any of these flags is set.
    #[inline]
    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// Makes a host call as the caller.
    pub(in crate::net) fn on_host<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        fs::as_caller(self.caller, None, call)
    }

    #[inline]
    fn until(&mut self) -> Result<Until> {
        if self.has(MSG_DONTWAIT) {
            return Err(EAGAIN);
        }
        opening::end_detour(self);
        Ok(match self.timeout.load(Relaxed) {
            0 => Until::Signal,
            timeout => Until::Deadline(*self.deadline.get_or_insert_with(|| sched::now().saturating_add(timeout))),
        })
    }

    /// A call with a timeout ends with `EAGAIN`, and is never restarted.
    fn ended(&self, errno: Errno) -> Errno {
        match errno {
            ETIMEDOUT => EAGAIN,
            ERESTARTSYS if self.deadline.is_some() => EINTR,
            other => other,
        }
    }

    /// Suspends the caller once. Whoever changes what it waits for must wake its thread.
    #[inline(always)]
    pub fn block(&mut self) -> Result<()> {
        let until = self.until()?;
        wait::block(&self.caller.thread, until).map_err(|errno| self.ended(errno))
    }

    /// Suspends the caller for a moment.
    pub(in crate::net) fn pause(&mut self) -> Result<()> {
        let soon = sched::now() + RETRY_NS;
        match self.until()? {
            Until::Deadline(deadline) if deadline <= soon => self.block(),
            _ => match wait::block(&self.caller.thread, Until::Deadline(soon)) {
                Ok(()) | Err(ETIMEDOUT) => Ok(()),
                Err(errno) => Err(self.ended(errno)),
            },
        }
    }

    /// Makes `attempt` until it gives something other than `EAGAIN`, waiting on `queue` in between if the call may.
    #[inline(always)]
    pub fn wait<T>(&mut self, queue: &WaitQueue, wanted: Events, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(EAGAIN) => self.wait_for_more(queue, wanted, attempt),
            result => result,
        }
    }

    /// Like [`Call::wait`], after an attempt that has just failed.
    pub fn wait_for_more<T>(
        &mut self,
        queue: &WaitQueue,
        wanted: Events,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let until = self.until()?;
        queue.wait(&self.caller.thread, wanted, until, || settled(attempt())).map_err(|errno| self.ended(errno))?
    }

    /// Like [`Call::wait`] for `IN`, but the callers that wait are woken one at a time.
    pub(in crate::net) fn wait_in_turn<T>(
        &mut self,
        queue: &WaitQueue,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        if let Some(result) = settled(attempt()) {
            return result;
        }
        let until = self.until()?;
        let outcome = queue.wait_exclusively(&self.caller.thread, Events::IN, until, || settled(attempt()));
        queue.wake(Events::IN);
        outcome.map_err(|errno| self.ended(errno))?
    }
}

#[inline]
fn settled<T>(result: Result<T>) -> Option<Result<T>> {
    Some(result).filter(|result| !matches!(result, Err(EAGAIN)))
}

/// The place of one blocked reader, under the lock of what it reads. It spares the usual case all that a wait queue
/// costs: a second lock, and counting references to the thread.
#[derive(Default)]
pub(in crate::net) struct Sleeper {
    /// The last to sleep here.
    thread: Option<Arc<Thread>>,
    is_waiting: bool,
}

impl Sleeper {
    /// Has the caller woken by the next [`Sleeper::wake`]. False if another thread has the place.
    #[inline]
    pub(in crate::net) fn enlist(&mut self, caller: &Caller) -> bool {
        if !self.is(caller) {
            if self.is_waiting {
                return false;
            }
            self.thread = Some(caller.thread.clone());
        }
        self.is_waiting = true;
        true
    }

    /// Gives up the place, if the caller has it.
    #[inline]
    pub(in crate::net) fn delist(&mut self, caller: &Caller) {
        self.is_waiting = self.is_waiting && !self.is(caller);
    }

    #[inline]
    fn is(&self, caller: &Caller) -> bool {
        self.thread.as_ref().is_some_and(|thread| Arc::ptr_eq(thread, &caller.thread))
    }

    #[inline]
    pub(in crate::net) fn wake(&mut self) {
        if core::mem::take(&mut self.is_waiting)
            && let Some(thread) = &self.thread
        {
            thread.wake();
        }
    }
}

/// Makes `attempt` on a locked value until it gives something other than `EAGAIN`. In between the caller waits in the
/// value's [`Sleeper`], or on `queue` if that is taken.
#[inline(always)]
pub(in crate::net) fn read_or_sleep<S, T>(
    call: &mut Call,
    (lock, queue): (&sinter_machine::Lock<S>, &WaitQueue),
    sleeper: impl Fn(&mut S) -> &mut Sleeper,
    mut attempt: impl FnMut(&mut S) -> Result<T>,
) -> Result<T> {
    let mut outcome = Ok(());
    loop {
        let mut state = lock.lock();
        let result = attempt(&mut state);
        if !matches!(result, Err(EAGAIN)) || outcome.is_err() || call.has(MSG_DONTWAIT) {
            sleeper(&mut state).delist(call.caller);
            return settled(result).unwrap_or_else(|| outcome.and(Err(EAGAIN)));
        }
        let has_place = sleeper(&mut state).enlist(call.caller);
        drop(state);
        if !has_place {
            return call.wait_for_more(queue, Events::IN, || attempt(&mut lock.lock()));
        }
        outcome = call.block();
    }
}
