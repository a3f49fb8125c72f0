//! What the spaces of a pod share.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use sinter_machine::{Lock, StaticRef};

use super::event::{Action, Actions, Platform};
use super::hint::Hint;
use super::priority::{NORMAL, RANKS};
use super::runqueue::State;
use super::space::Space;
use super::tuning::NEAREST_ALARM_NS;
use super::worker::Worker;

/// What the user has chosen.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    /// How many workers of one space run threads at once.
    pub workers: usize,
    /// How many CPUs the pod may keep busy.
    pub cpus: usize,
    /// Whether an idle worker spins for as long as it has a CPU to itself.
    pub spins: bool,
}

/// How many threads have each rank but the normal one, and how many have a nice value.
#[derive(Default)]
pub(super) struct Census {
    pub(super) ranks: [usize; RANKS],
    pub(super) weighted: usize,
}

/// Keeps a counter that every worker writes away from those that every switch reads.
#[derive(Default)]
#[repr(align(128))]
struct Padded(AtomicUsize);

/// The scheduler's state for a whole pod.
#[derive(Default)]
pub struct Pod<P: Platform> {
    /// What it was made with.
    pub settings: Settings,
    /// How many run queues are searching or running.
    awake: Padded,
    census: Lock<Census>,
    /// A bit for each rank that some thread has. This and the next follow from `census`.
    ranks: Hint<{ 1 << NORMAL }>,
    pub(super) has_weights: Hint,
    /// Whether work can arrive in memory, so that it is seen only by polling.
    pub(super) has_device: Hint,
    /// How late an alarm usually is.
    pub(super) alarm_delay_ns: Hint<NEAREST_ALARM_NS>,
    /// The worker that last began to run batch work.
    pub(super) batch_worker: StaticRef<Worker<P>>,
    /// The head of the list of all spaces, which only grows. Written under `census`.
    newest: StaticRef<Space<P>>,
    /// Whether the watchdog sleeps until it is woken.
    pub(super) is_watchdog_parked: AtomicBool,
    /// When it parked, until its next round, and whether its last such sleep was so short that it should have gone on.
    pub(super) parked_at: Hint,
    pub(super) lingers: Hint,
    /// When the watchdog last found the pod busy, and the greatest strength among the threads that it saw running.
    pub(super) busy_at: Hint,
    pub(super) strongest: Hint,
}

impl<P: Platform> Pod<P> {
    /// A pod with no space.
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Says that workers must poll a device from now on.
    pub fn add_device(&self) {
        self.has_device.set(true);
    }

    /// Whether some thread has another class than the normal one, or a quota.
    pub fn has_ranks(&self) -> bool {
        self.ranks.is_set()
    }

    pub(super) fn can_outrank(&self, rank: usize) -> bool {
        self.ranks.get() >> rank > 1
    }

    pub(super) fn change_census(&self, change: impl FnOnce(&mut Census)) {
        let mut census = self.census.lock();
        change(&mut census);
        let ranks = (0..RANKS).filter(|&rank| rank == NORMAL || census.ranks[rank] != 0);
        self.ranks.set(ranks.map(|rank| 1 << rank).sum::<u64>());
        self.has_weights.set(census.weighted != 0);
    }

    pub(super) fn awake(&self) -> usize {
        self.awake.0.load(SeqCst)
    }

    /// Whether one more worker could run without taking another's CPU.
    pub(super) fn has_free_cpu(&self) -> bool {
        self.awake() < self.settings.cpus
    }

    /// Whether more workers are awake than there are CPUs.
    pub fn is_oversubscribed(&self) -> bool {
        self.awake() > self.settings.cpus
    }

    /// Has a worker that runs batch work yield when it next gets a CPU, if others are awake and want that. Otherwise the
    /// host soon holds that they have had their due, and lets them wait for milliseconds.
    pub(super) fn keep_batch_behind(&self, out: impl Actions<P>) {
        let runs_batch =
            |worker: &&Worker<P>| worker.queue_in(State::Running).is_some_and(|it| it.rank.get() < NORMAL as u64);
        if let Some(worker) = self.batch_worker.get().filter(|worker| runs_batch(worker) && self.is_oversubscribed()) {
            worker.owes_yield.set(true);
            out(Action::Preempt(worker));
        }
    }

    pub(super) fn count_awake(&self, out: impl Actions<P>) {
        self.awake.0.fetch_add(1, SeqCst);
        self.wake_watchdog(out);
    }

    pub(super) fn count_asleep(&self) {
        self.awake.0.fetch_sub(1, Relaxed);
    }

    pub(super) fn wake_watchdog(&self, out: impl Actions<P>) {
        if self.is_watchdog_parked.load(SeqCst) && self.is_watchdog_parked.swap(false, SeqCst) {
            out(Action::WakeWatchdog);
        }
    }

    pub(super) fn add_space(&self, space: &'static Space<P>) {
        let _census = self.census.lock();
        space.older.set(self.newest.get());
        self.newest.set(Some(space));
    }

    /// Every space, open or not.
    pub fn spaces(&self) -> impl Iterator<Item = &'static Space<P>> {
        core::iter::successors(self.newest.get(), |space| space.older.get())
    }
}
