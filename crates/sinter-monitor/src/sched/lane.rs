//! A lane: the right to run threads, with its run queue.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, fence};

use sinter_machine::sys::futex;
use sinter_machine::worker::{self, Worker};
use sinter_machine::{Lock, StaticRef};

use super::Fiber;
use super::crew::{Crew, settings};
use super::errand::Desk;
use super::pace::Pace;
use super::queue::Queue;
use super::thread::NEVER;

/// No worker holds the lane.
pub(super) const VACANT: u32 = 0;
/// Its worker runs a thread.
pub(super) const RUNNING: u32 = 1;
/// Its worker is awake, and will look at the queue before it does anything else.
pub(super) const SEARCHING: u32 = 2;
/// Its worker sleeps on `state`.
pub(super) const SLEEPING: u32 = 3;
/// Its worker sleeps in the reactor.
pub(super) const POLLING: u32 = 4;

/// How long a thread, and those it hands over to, may run while others wait. Just under a tick.
const SLICE_NS: u64 = 900_000;

/// How many lanes of the pod are running or searching.
pub(super) static AWAKE: AtomicUsize = AtomicUsize::new(0);

/// Unless a field says otherwise, only the lane's worker writes it.
#[repr(align(128))]
pub(super) struct Lane {
    pub(super) crew: &'static Crew,
    pub(super) index: usize,
    /// Whether the crew has other lanes and the pod other CPUs.
    pub(super) has_company: bool,
    queue: Lock<Queue>,
    /// The queue's length. Written under its lock.
    length: AtomicUsize,
    /// Changed by anyone, but only from vacant, sleeping or polling to searching.
    pub(super) state: AtomicU32,
    pub(super) worker: StaticRef<Worker>,
    pub(super) slice_start: AtomicU64,
    /// When the running thread first woke another, or 0.
    pub(super) woke_at: AtomicU64,
    pub(super) polled_at: AtomicU64,
    /// While it sleeps, when it will wake by itself.
    pub(super) sleeps_until: AtomicU64,
    /// Odd while the worker is in a host call. The sentinel takes the lane by making it even.
    pub(super) host_calls: AtomicU64,
    /// Whether the lookout will kick its worker at the next host event. The lookout clears it just before.
    pub(super) is_relieved: AtomicBool,
    pub(super) relieved_at: AtomicU64,
    /// Since when it has relied on the overseer, or 0. The overseer clears it when it hands the lane back.
    pub(super) ward_since: AtomicU64,
    /// Written under the lock of the overseer's list.
    pub(super) is_listed_as_ward: AtomicBool,
    /// When it last woke a thread of another space while its tick was off, and how many such wake-ups led up to that one.
    pub(super) sent_at: AtomicU64,
    pub(super) close_sends: AtomicU32,
    /// Lanes that have been given a thread and not yet been told.
    bells: Lock<Vec<&'static Lane>>,
    pub(super) has_bells: AtomicBool,
    /// The rank of the thread that it runs, or the largest number. This and the rest serve only a pod with mixed ranks.
    pub(super) rank: AtomicUsize,
    /// Set by anyone who has a thread that outranks that one.
    pub(super) is_summoned: AtomicBool,
    /// How many times in a row it has waited for a timer, in the place of running a thread that can be outranked.
    pub(super) timers_awaited: AtomicU32,
    /// Since when it has been leaving its CPU to other spaces, or 0.
    pub(super) aside_since: AtomicU64,
    /// Which CPU mask its worker has.
    pub(super) mask: AtomicUsize,
    pub(super) desk: Desk,
    pub(super) pace: Pace,
}

/// The calling worker's lane.
#[inline]
pub(super) fn current() -> Option<&'static Lane> {
    worker::local()
}

/// Whether one more worker could run without taking another's CPU.
#[inline]
pub(super) fn has_free_cpu() -> bool {
    AWAKE.load(Relaxed) < settings().cpus
}

impl Lane {
    pub(super) fn new(crew: &'static Crew, index: usize) -> Self {
        Self {
            crew,
            index,
            has_company: settings().cpus > 1,
            queue: Lock::default(),
            length: AtomicUsize::new(0),
            state: AtomicU32::new(VACANT),
            worker: StaticRef::empty(),
            slice_start: AtomicU64::new(0),
            woke_at: AtomicU64::new(0),
            polled_at: AtomicU64::new(0),
            sleeps_until: AtomicU64::new(NEVER),
            host_calls: AtomicU64::new(0),
            is_relieved: AtomicBool::new(false),
            relieved_at: AtomicU64::new(0),
            ward_since: AtomicU64::new(0),
            is_listed_as_ward: AtomicBool::new(false),
            sent_at: AtomicU64::new(0),
            close_sends: AtomicU32::new(0),
            bells: Lock::default(),
            has_bells: AtomicBool::new(false),
            rank: AtomicUsize::new(usize::MAX),
            is_summoned: AtomicBool::new(false),
            timers_awaited: AtomicU32::new(0),
            aside_since: AtomicU64::new(0),
            mask: AtomicUsize::new(0),
            desk: Desk::default(),
            pace: Pace::default(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.length.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn with_queue<R>(&self, change: impl FnOnce(&mut Queue) -> R) -> R {
        let mut queue = self.queue.lock();
        let result = change(&mut queue);
        self.length.store(queue.len(), Relaxed);
        result
    }

    #[inline]
    pub(super) fn slice_is_over(&self, now: u64) -> bool {
        now > self.slice_start.load(Relaxed) + SLICE_NS
    }

    /// Takes the thread to run next.
    #[inline(always)]
    pub(super) fn pop(&self, now: u64) -> Option<Fiber> {
        if self.len() == 0 {
            return None;
        }
        let (fiber, starts_slice) = self.with_queue(|queue| queue.pop(self.slice_is_over(now), now))?;
        if starts_slice {
            self.slice_start.store(now, Relaxed);
        }
        Some(fiber)
    }

    /// Moves the lane from a state in which it is not awake to searching. False if it was not in that state.
    pub(super) fn awaken(&self, from: u32) -> bool {
        let moved = self.state.compare_exchange(from, SEARCHING, SeqCst, SeqCst).is_ok();
        if moved {
            AWAKE.fetch_add(1, Relaxed);
            self.crew.searchers.fetch_add(1, SeqCst);
        }
        moved
    }

    /// Moves the lane from searching to `state`, and says whether its worker may sleep. If so, it will be roused.
    pub(super) fn fall_asleep(&self, state: u32) -> bool {
        self.crew.searchers.fetch_sub(1, SeqCst);
        AWAKE.fetch_sub(1, Relaxed);
        self.state.swap(state, SeqCst);
        // The bells are rung last, for the host may run their workers at once, and those may answer.
        self.ring_bells();
        self.len() == 0 && self.state.load(SeqCst) == state
    }

    /// Reserves a vacant lane for a worker that is about to start.
    pub(super) fn claim_vacant(&self) -> bool {
        self.awaken(VACANT)
    }

    /// Marks the lane as having no worker.
    pub(super) fn vacate(&self) {
        if matches!(self.state.swap(VACANT, SeqCst), RUNNING | SEARCHING) {
            AWAKE.fetch_sub(1, Relaxed);
        }
        self.worker.set(None);
        self.host_calls.store(0, Relaxed);
        self.is_relieved.store(false, SeqCst);
        self.desk.run_errands();
        self.ring_bells();
    }

    /// Wakes the lane's worker if it sleeps, and says whether it did.
    pub(super) fn rouse(&self) -> bool {
        match self.state.load(SeqCst) {
            SLEEPING if self.awaken(SLEEPING) => futex::wake(&self.state, 1),
            POLLING if self.awaken(POLLING) => settings().reactor.ring(self.crew),
            _ => return false,
        }
        true
    }

    /// Makes sure that the lane's worker will see what another has put in its queue.
    pub(super) fn ring(&self) {
        fence(SeqCst);
        if self.len() == 0 || self.rouse() || self.state.load(SeqCst) != RUNNING {
            return;
        }
        if let Some(worker) = self.worker.get().filter(|worker| worker.tick_period_ns() != worker::TICK_NS) {
            worker.kick();
        }
    }

    /// Notes that `target` must be rung before this lane sleeps, or at its next tick.
    pub(super) fn defer_ring(&self, target: &'static Lane) {
        let mut bells = self.bells.lock();
        if !bells.iter().any(|&lane| core::ptr::eq(lane, target)) {
            bells.push(target);
        }
        self.has_bells.store(true, Relaxed);
    }

    /// Rings what was deferred.
    pub(super) fn ring_bells(&self) {
        while self.has_bells.load(Relaxed) {
            let mut bells = self.bells.lock();
            let target = bells.pop();
            self.has_bells.store(!bells.is_empty(), Relaxed);
            drop(bells);
            target.inspect(|target| target.ring());
        }
    }
}
