//! A thread of execution: a guest's task, or one of the monitor's own.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use core::any::Any;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use sinter_control::spawn::Class;
use sinter_machine::fiber::{self, Parking, Payload};
use sinter_machine::{Lock, Once, Result, StaticRef};
use sinter_sched::{Action, Entity, NEVER};

use super::scheduler::{POD, Scheduler, pod};
use super::timer::{Expire, Timer};
use super::worker::{self, ensure_spare, perform};
use super::{Fiber, Monitor, Worker, switch};

/// What the scheduler knows of a thread. Unless a field says otherwise, only the thread itself writes it.
pub struct Thread {
    /// Set by anyone.
    interrupted: AtomicBool,
    /// Set by anyone, and never cleared.
    killed: AtomicBool,
    pub(super) parking: Parking<Thread>,
    pub(super) entity: Entity<Monitor>,
    /// Who is running it now.
    pub(super) worker: StaticRef<Worker>,
    /// Whether it last left its worker to wait, and not to be queued again.
    pub(super) waits: AtomicBool,
    /// Its entry in the table of CPU masks. Set by anyone.
    pub(super) mask: AtomicUsize,
    /// Its part of what the host has counted for its workers, and the most user time that anyone has been told of.
    pub(super) counts: [AtomicU64; 5],
    pub(super) user_ns: AtomicU64,
    /// The CPU time that it had when it came from another monitor.
    pub(super) earlier_ns: AtomicU64,
    /// When it became runnable, or 0. Set by whoever queues it.
    pub(super) ready_at: AtomicU64,
    /// How long it has been runnable without a core.
    pub(super) wait_ns: AtomicU64,
    /// Voluntary switches, then involuntary ones.
    pub(super) switches: [AtomicU64; 2],
    /// Syscalls from patched sites, then trapped ones.
    syscalls: [AtomicU64; 2],
    /// When its present wait ends. Most waits end sooner, so `timer` is moved only if it is set later than this.
    deadline: AtomicU64,
    pub(super) timer: Timer,
    /// What a higher layer knows the thread by.
    pub owner: Once<Weak<dyn Any + Send + Sync>>,
}

type Body = Box<dyn FnOnce() + Send>;

/// A thread that is ready to start.
pub struct Launch {
    fiber: Fiber,
    body: Arc<Lock<Option<Body>>>,
}

impl Launch {
    /// Makes the thread run `body` in the space of `scheduler`.
    pub fn start(self, scheduler: &'static Scheduler, body: impl FnOnce() + Send + 'static) {
        *self.body.lock() = Some(Box::new(body));
        let space = scheduler.space();
        space.admit(&self.fiber.payload().entity);
        if space.lacks_spare(false) && worker::current().is_some_and(|worker| core::ptr::eq(worker.space(), space)) {
            // Without one, the watchdog interrupts a call that holds others up.
            let _ = ensure_spare(space);
        }
        switch::make_ready(self.fiber);
    }
}

impl Payload for Thread {
    fn interrupt_flag(&self) -> &AtomicBool {
        &self.interrupted
    }
}

/// Calls `visit` with the running thread, or with `None` if the worker is between threads.
#[inline]
pub fn with_current<R>(visit: impl FnOnce(Option<&Arc<Thread>>) -> R) -> R {
    fiber::with_current(visit)
}

impl Thread {
    /// A thread that has not started.
    pub fn new() -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            interrupted: AtomicBool::new(false),
            killed: AtomicBool::new(false),
            parking: Parking::default(),
            entity: Entity::default(),
            worker: StaticRef::empty(),
            waits: AtomicBool::new(true),
            mask: AtomicUsize::new(0),
            counts: Default::default(),
            user_ns: AtomicU64::new(0),
            earlier_ns: AtomicU64::new(0),
            ready_at: AtomicU64::new(0),
            wait_ns: AtomicU64::new(0),
            switches: Default::default(),
            syscalls: Default::default(),
            deadline: AtomicU64::new(NEVER),
            timer: Timer::new(this.clone()),
            owner: Once::new(),
        })
    }

    /// Gives the thread a stack, which is all that can fail in starting it. Call it once.
    pub fn prepare(self: &Arc<Self>) -> Result<Launch> {
        let (thread, body) = (self.clone(), Arc::<Lock<Option<Body>>>::default());
        let own_body = body.clone();
        let run = move |previous| {
            switch::finish(previous);
            let body = own_body.lock().take();
            body.into_iter().for_each(|body| body());
            switch::exit(&thread)
        };
        Ok(Launch { fiber: Fiber::new(self.clone(), Box::new(run))?, body })
    }

    /// Ends the thread's present [`park`](super::park), or else its next one.
    #[inline]
    pub fn wake(&self) {
        if let Some(fiber) = self.parking.unpark() {
            switch::make_ready(fiber);
        }
    }

    /// Sets the interrupt flag, and gets the thread out of any wait, sleeping host call or guest code.
    pub fn interrupt(&self) {
        self.interrupted.store(true, SeqCst);
        if let Some(fiber) = self.parking.unpark() {
            switch::make_ready(fiber);
        } else if let Some(worker) = self.worker.get() {
            perform(Action::Interrupt(worker));
        }
    }

    /// Like [`Thread::interrupt`], and it also ends the waits that only a fatal signal ends.
    pub fn kill(&self) {
        self.killed.store(true, SeqCst);
        self.interrupt();
    }

    /// Its class.
    pub fn class(&self) -> Class {
        self.entity.class()
    }

    /// Holds it to a quota for the rest of its life. Call this before [`Thread::set_priority`].
    pub fn set_quota(&self, quota: &super::Quota) {
        self.entity.set_quota(&quota.core);
    }

    /// Sets its class, and its nice value as a difference from the pod's.
    pub fn set_priority(&self, class: Class, nice: i32) {
        self.entity.set_priority(pod(), class, nice);
        self.reconsider();
    }

    /// Makes a change of its attributes count at once if it is running.
    pub(super) fn reconsider(&self) {
        self.worker.get().inspect(|worker| perform(Action::Preempt(worker)));
    }

    /// Whether the interrupt flag is set.
    #[inline]
    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(SeqCst)
    }

    /// Whether the thread has been killed.
    #[inline]
    pub fn is_killed(&self) -> bool {
        self.killed.load(SeqCst)
    }

    /// Sets or clears the running thread's own interrupt flag. A killed thread's stays set.
    pub fn set_interrupted(&self, interrupted: bool) {
        self.interrupted.store(interrupted, SeqCst);
        if self.is_killed() {
            self.interrupted.store(true, SeqCst);
        }
    }

    /// Whether the thread waits in the monitor.
    pub fn is_parked(&self) -> bool {
        self.parking.is_occupied()
    }

    /// Whether it waits there or in a host call.
    pub fn is_asleep(&self) -> bool {
        self.is_parked() || self.worker.get().is_some_and(|worker| worker.is_in_call() && worker.is_blocked())
    }

    /// How often it has waited, and how often it has been preempted.
    pub fn switches(&self) -> [u64; 2] {
        self.switches.each_ref().map(|count| count.load(Relaxed))
    }

    /// Counts a syscall of the running thread's.
    #[inline(always)]
    pub fn count_syscall(&self, trapped: bool) {
        count(&self.syscalls[usize::from(trapped)]);
    }

    /// How many syscalls it has made from patched sites, and how many trapped.
    pub fn syscalls(&self) -> [u64; 2] {
        self.syscalls.each_ref().map(|count| count.load(Relaxed))
    }

    /// Has the thread woken at `deadline`, or no longer for `NEVER`.
    #[inline]
    pub(super) fn set_deadline(&self, deadline: u64) {
        if deadline == NEVER {
            return self.deadline.store(NEVER, Relaxed);
        }
        self.deadline.store(deadline, SeqCst);
        self.timer.set_no_later_than(deadline);
    }
}

/// Adds one to a counter that only one thread writes.
#[inline(always)]
pub(super) fn count(counter: &AtomicU64) {
    counter.store(counter.load(Relaxed) + 1, Relaxed);
}

impl Drop for Thread {
    fn drop(&mut self) {
        POD.get().inspect(|pod| self.entity.forget(pod));
    }
}

impl Expire for Thread {
    fn expire(&self, now: u64) {
        match self.deadline.load(SeqCst) {
            NEVER => {}
            deadline if deadline <= now => self.wake(),
            deadline => self.timer.set_no_later_than(deadline),
        }
    }
}
