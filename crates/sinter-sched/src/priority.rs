//! What a thread is entitled to, and what it has had.

use alloc::sync::Arc;

use sinter_control::spawn::Class;
use sinter_machine::{Once, StaticRef};

use super::event::Platform;
use super::hint::Hint;
use super::pod::Pod;
use super::quota::Quota;
use super::space::Space;
use super::tuning::{BLIND_TICKS, CLASS_RATIO, SLEEPER_CREDIT_NS, SLICE_NS, STARVED_NS};

/// Each class has two ranks. The upper is for threads with a quota, which must get it when it is due.
pub(super) const RANKS: usize = 6;
pub(super) const NORMAL: usize = 2;

const CLASSES: [Class; 3] = [Class::Batch, Class::Normal, Class::Latency];

/// Linux's weights for the nice values from -20 to 19.
const WEIGHTS: [u64; 40] = [
    88761, 71755, 56483, 46273, 36291, 29154, 23254, 18705, 14949, 11916, 9548, 7620, 6100, 4904, 3906, 3121, 2501,
    1991, 1586, 1277, 1024, 820, 655, 526, 423, 335, 272, 215, 172, 137, 110, 87, 70, 56, 45, 36, 29, 23, 18, 15,
];
const USUAL_WEIGHT: u64 = 1024;
/// What a nanosecond costs at the usual weight, before [`virtual_time`] scales it down.
const USUAL_COST: u64 = 1 << 16;

/// Virtual time counts 16 ns at the usual weight, so that it lasts for a century at any.
#[inline(always)]
const fn virtual_time(run_ns: u64, cost: u64) -> u64 {
    run_ns.saturating_mul(cost) >> 20
}

/// A slice in virtual time.
pub(super) const VIRTUAL_SLICE: u64 = virtual_time(SLICE_NS, USUAL_COST);

/// The scheduler's part of a thread. Unless a field says otherwise, whoever has the right to run the thread writes it.
#[derive(Default)]
pub struct Entity<P: Platform> {
    pub(super) space: StaticRef<Space<P>>,
    /// The index of the run queue where it last ran.
    pub(super) last_queue: Hint,
    /// These three are written under the pod's census, and count from the thread's next time in a queue.
    rank: Hint<{ NORMAL as u64 }>,
    weight: Hint<USUAL_WEIGHT>,
    cost: Hint<USUAL_COST>,
    pub(super) quota: Once<Arc<Quota>>,
    /// Whether it has not been back to its own code since its quota last stopped it.
    pub(super) is_held: Hint,
    /// How many CPUs it may run on.
    pub(super) cpus: Hint<{ u64::MAX }>,
    pub(super) cpu_ns: Hint,
    /// Its CPU time over its weight. Of two threads with one rank, the one with less runs first.
    pub(super) vruntime: Hint,
    /// When it will have waited in the fair queue for too long without making progress, or 0.
    pub(super) starves_at: Hint,
    /// Whether it has lately run for long without waiting.
    pub(super) computes: Hint,
    /// Above 0 if it has lately gone on running for long after waking another thread.
    pub(super) runs_on: Hint,
    /// How many ticks it has had since it last waited for events.
    pub(super) blind_ticks: Hint<BLIND_TICKS>,
    /// Until when it should leave its CPU to stronger threads of other spaces.
    pub(super) aside_until: Hint,
}

impl<P: Platform> Entity<P> {
    /// The space that it runs in.
    pub fn space(&self) -> Option<&'static Space<P>> {
        self.space.get()
    }

    /// Its CPU time, up to its last switch or tick.
    pub fn cpu_ns(&self) -> u64 {
        self.cpu_ns.get()
    }

    /// Notes that it waits for events, as an event loop does. Only the thread itself calls this.
    pub fn note_event_loop(&self) {
        self.blind_ticks.set(0u64);
    }

    /// Its class.
    pub fn class(&self) -> Class {
        CLASSES[self.rank() / 2]
    }

    /// Holds it to a quota for the rest of its life. Call this before [`Entity::set_priority`].
    pub fn set_quota(&self, quota: &Arc<Quota>) {
        self.quota.get_or_init(|| quota.clone());
    }

    /// Says how many CPUs it may run on.
    pub fn set_cpus(&self, cpus: usize) {
        self.cpus.set(cpus as u64);
    }

    /// Sets its class, and its nice value as a difference from the pod's. Call [`Entity::forget`] at its end.
    pub fn set_priority(&self, pod: &Pod<P>, class: Class, nice: i32) {
        let rank =
            2 * CLASSES.iter().take_while(|&&lower| lower != class).count() + usize::from(self.quota.get().is_some());
        self.set(pod, rank, WEIGHTS[(nice.clamp(-20, 19) + 20) as usize]);
    }

    /// Takes its priority out of the pod's counts.
    pub fn forget(&self, pod: &Pod<P>) {
        self.set(pod, NORMAL, USUAL_WEIGHT);
    }

    fn set(&self, pod: &Pod<P>, rank: usize, weight: u64) {
        if (self.rank(), self.weight.get()) == (rank, weight) {
            return;
        }
        pod.change_census(|census| {
            census.ranks[rank] += usize::from(rank != NORMAL);
            census.ranks[self.rank()] -= usize::from(self.rank() != NORMAL);
            census.weighted += usize::from(weight != USUAL_WEIGHT);
            census.weighted -= usize::from(self.weight.get() != USUAL_WEIGHT);
            self.rank.set(rank as u64);
            self.weight.set(weight);
            self.cost.set(USUAL_COST * USUAL_WEIGHT / weight);
        });
    }

    pub(super) fn rank(&self) -> usize {
        self.rank.get() as usize % RANKS
    }

    /// Its weight against threads of other spaces, whose classes may differ.
    pub(super) fn strength(&self) -> u64 {
        self.weight.get() * [1, CLASS_RATIO, CLASS_RATIO * CLASS_RATIO][self.rank() / 2]
    }

    /// Its virtual time as others compare with it. Sleep earns only so much credit below `floor`.
    pub(super) fn vruntime_above(&self, floor: u64) -> u64 {
        self.vruntime.get().max(floor.saturating_sub(virtual_time(SLEEPER_CREDIT_NS, USUAL_COST)))
    }

    /// How long it may be passed over. A light thread waits longer than others for its ordinary turn.
    pub(super) fn patience_ns(&self) -> u64 {
        STARVED_NS.max(2 * SLICE_NS * self.cost.get() / USUAL_COST)
    }

    /// Adds a run to its times. What it used while nobody else wanted the CPU puts it only so far ahead of `floor`.
    #[inline(always)]
    pub(super) fn charge(&self, run_ns: u64, floor: u64) {
        let cost = self.cost.get();
        let ceiling = floor + virtual_time(4 * SLICE_NS, cost.max(USUAL_COST));
        self.vruntime.set((self.vruntime_above(floor) + virtual_time(run_ns, cost)).min(ceiling));
        self.cpu_ns.add(run_ns);
    }
}
