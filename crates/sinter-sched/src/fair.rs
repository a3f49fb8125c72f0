//! The fair queue, which a space's workers share: the highest rank first, and within it the least virtual time.

use alloc::collections::BTreeMap;

use sinter_machine::Lock;

use super::event::{NEVER, Platform};
use super::hint::Hint;
use super::priority::{Entity, RANKS};
use super::tuning::STARVED_NS;

/// Threads by virtual time, and then in the order of arrival.
type Rank<P> = BTreeMap<(u64, u64), <P as Platform>::Thread>;

#[derive(Default)]
struct Waiting<P: Platform> {
    ranks: [Rank<P>; RANKS],
    arrivals: u64,
    /// No starved thread is let in before this, however many there are.
    next_relief_at: u64,
}

/// The hints let a worker see without the lock that it has nothing to do here. They are written under it.
#[derive(Default)]
pub(super) struct FairQueue<P: Platform> {
    waiting: Lock<Waiting<P>>,
    /// A bit for each rank that has threads.
    occupied: Hint,
    /// The virtual time of the first thread of the highest rank.
    first: Hint,
    /// When a starved thread is let in.
    relief_at: Hint<NEVER>,
    /// For each rank, the virtual time that its threads have all reached. Ticks write it too.
    floors: [Hint; RANKS],
}

impl<P: Platform> FairQueue<P> {
    #[inline(always)]
    pub(super) fn seems_empty(&self) -> bool {
        !self.occupied.is_set()
    }

    /// Unlike [`FairQueue::seems_empty`], this orders the caller with those who add threads.
    pub(super) fn is_empty(&self) -> bool {
        let _waiting = self.waiting.lock();
        self.seems_empty()
    }

    #[inline(always)]
    pub(super) fn floor(&self, rank: usize) -> u64 {
        self.floors[rank].get()
    }

    /// The highest rank that waits.
    pub(super) fn top_rank(&self) -> Option<usize> {
        self.occupied.get().checked_ilog2().map(|rank| rank as usize)
    }

    pub(super) fn relief_at(&self) -> u64 {
        self.relief_at.get()
    }

    /// Whether a thread here has a better claim than `other`.
    pub(super) fn goes_before(&self, other: &Entity<P>) -> bool {
        let rank = other.rank();
        let is_behind = || self.first.get() < other.vruntime_above(self.floor(rank));
        self.top_rank().is_some_and(|top| top > rank || top == rank && is_behind())
    }

    /// Moves the floor up to a running thread, unless one that waits is further behind.
    pub(super) fn raise_floor(&self, running: &Entity<P>) {
        let rank = running.rank();
        if !self.goes_before(running) {
            self.floors[rank].set(self.floor(rank).max(running.vruntime.get()));
        }
    }

    pub(super) fn push(&self, thread: P::Thread, now: u64) {
        let entity = P::entity(&thread);
        if !entity.starves_at.is_set() {
            entity.starves_at.set(now + entity.patience_ns());
        }
        let (rank, mut waiting) = (entity.rank(), self.waiting.lock());
        waiting.arrivals += 1;
        let key = (entity.vruntime_above(self.floor(rank)), waiting.arrivals);
        waiting.ranks[rank].insert(key, thread);
        self.publish(&waiting);
    }

    /// Takes the thread to run, and says whether that is because it has starved.
    pub(super) fn pop(&self, now: u64) -> Option<(P::Thread, bool)> {
        let mut waiting = self.waiting.lock();
        let starved = Self::first_to_starve(&waiting).filter(|_| self.relief_at() <= now);
        let rank = starved.map(|(_, rank)| rank).or(self.top_rank())?;
        if starved.is_some() {
            waiting.next_relief_at = now + STARVED_NS;
        }
        let ((vruntime, _), thread) = waiting.ranks[rank].pop_first()?;
        self.floors[rank].set(self.floor(rank).max(vruntime));
        self.publish(&waiting);
        Some((thread, starved.is_some()))
    }

    /// Among the first threads of the ranks, when the first starves, and its rank.
    fn first_to_starve(waiting: &Waiting<P>) -> Option<(u64, usize)> {
        let time = |rank: usize| Some((P::entity(waiting.ranks[rank].first_key_value()?.1).starves_at.get(), rank));
        (0..RANKS).filter_map(time).min()
    }

    fn publish(&self, waiting: &Waiting<P>) {
        let occupied = (0..RANKS).filter(|&rank| !waiting.ranks[rank].is_empty());
        self.occupied.set(occupied.map(|rank| 1 << rank).sum::<u64>());
        self.first.set(waiting.ranks.iter().rev().find_map(BTreeMap::first_key_value).map_or(0, |(key, _)| key.0));
        let due = |(time, _)| waiting.next_relief_at.max(time);
        self.relief_at.set(Self::first_to_starve(waiting).map_or(NEVER, due));
    }
}
