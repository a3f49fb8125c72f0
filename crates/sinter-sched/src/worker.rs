//! A host thread that runs a space's threads.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use sinter_machine::StaticRef;

use super::account::Ledger;
use super::event::{Action, Actions, NEVER, Platform};
use super::hint::Hint;
use super::idle::Spin;
use super::runqueue::{RunQueue, State, Tenure};
use super::space::Space;
use super::tuning::MOST_ALARM_HOLDS;

/// The scheduler's state for one host thread. Unless a field or a method says otherwise, only that thread uses it.
#[derive(Default)]
pub struct Worker<P: Platform> {
    /// The driver's part.
    pub driver: P::Worker,
    /// It sleeps while this is 0. Anyone may set it.
    pub futex: AtomicU32,
    id: u32,
    pub(super) space: StaticRef<Space<P>>,
    /// The run queue that it holds, or did when it last looked. Whoever gives a spare worker one writes this.
    pub(super) queue: StaticRef<RunQueue<P>>,
    /// Whose run queue it has been given, until it starts on that. Written under the space's spare workers.
    pub(super) replaces: StaticRef<Self>,
    /// Changes with each tick, host call and search. The watchdog reads this and the next.
    pub(super) progress: Hint,
    pub(super) is_in_call: Hint,
    /// Whether it is in a tick, so that the threads that it wakes are not the running thread's doing.
    pub(super) is_ticking: Hint,
    /// Whether another worker has asked it to yield its CPU.
    pub(super) owes_yield: Hint,
    /// Until when it yields unasked, because of that.
    pub(super) yields_until: Hint,
    /// When the running thread was switched to.
    pub(super) run_start: Hint,
    /// Until when nothing preempts the running thread, which had starved.
    pub(super) grace_until: Hint,
    /// Whether a wake-up is about to end the run. If that is long all the same, the time went to the host.
    pub(super) is_cut_short: Hint,
    /// When its alarm rings, if it is set, and how many host calls it has made since it set that.
    pub(super) alarm_at: Hint<NEVER>,
    pub(super) calls_under_alarm: Hint,
    /// When it last polled for host events, and when it last had the watchdog wait for them.
    pub(super) polled_at: Hint,
    pub(super) watched_at: Hint,
    /// When it ran out of threads, fell asleep or became spare, whichever was last.
    pub(super) idle_since: Hint,
    /// How often it may still yield to the monitor on its CPU that it has last posted to.
    pub(super) yields_left: Hint,
    /// Whether it has posted to one since it last slept or found a thread.
    pub(super) awaits_peer: Hint,
    pub(super) ledger: Ledger,
    pub(super) spin: Spin,
}

impl<P: Platform> Worker<P> {
    /// One that has yet to [join](Worker::join) a space. No other may have its `id`, which is from 1 to 2^29.
    pub fn new(id: u32, driver: P::Worker) -> Self {
        Self { id, driver, ..Self::default() }
    }

    /// Starts it as the spare worker that `space` expects, on a new host thread.
    pub fn join(&'static self, space: &'static Space<P>, now: u64, out: impl Actions<P>) {
        self.space.set(Some(space));
        self.queue.set(None);
        self.is_in_call.clear();
        self.is_ticking.clear();
        self.alarm_at.clear();
        self.enlist(true, now, out);
    }

    /// The space that it has joined.
    #[inline(always)]
    pub fn space(&self) -> &'static Space<P> {
        self.space.get().expect("a worker joins a space first")
    }

    /// The index of its run queue, which tells it from the space's other running workers.
    pub fn queue_index(&self) -> usize {
        self.queue.get().map_or(0, |queue| queue.index)
    }

    /// Whether it is in a host call. Anyone may ask.
    pub fn is_in_call(&self) -> bool {
        self.is_in_call.is_set()
    }

    /// Whether its alarm may ring.
    #[inline(always)]
    pub fn has_alarm(&self) -> bool {
        self.alarm_at.is_set() && self.calls_under_alarm.get() <= MOST_ALARM_HOLDS
    }

    #[inline(always)]
    pub(super) fn tenure(&self, state: State) -> Tenure {
        Tenure::new(self.id, state)
    }

    /// Its run queue, if it holds that in this state.
    #[inline(always)]
    pub(super) fn queue_in(&self, state: State) -> Option<&'static RunQueue<P>> {
        self.queue.get().filter(|queue| queue.tenure() == self.tenure(state))
    }

    /// Its run queue, if it holds that and is searching or running.
    #[inline(always)]
    pub(super) fn awake_queue(&self) -> Option<&'static RunQueue<P>> {
        self.queue.get().filter(|queue| {
            let tenure = queue.tenure();
            tenure == self.tenure(State::Running) || tenure == self.tenure(State::Searching)
        })
    }

    /// Ends its sleep on its futex, or else its next one. Anyone may call this.
    pub(super) fn wake(&'static self, out: impl Actions<P>) {
        self.futex.store(1, SeqCst);
        out(Action::Wake(self));
    }
}
