//! A run queue: the right to run threads, and the woken threads that wait for its worker.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::{Lock, StaticRef};

use super::event::{Actions, NEVER, Platform};
use super::hint::Hint;
use super::space::Space;
use super::tuning::{CHAIN_NS, HAND_OVER_NS};
use super::worker::Worker;

/// The crate's first page explains these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Vacant,
    Searching,
    Running,
    Sleeping,
    Polling,
    Blocked,
}

/// A state with the id of the worker that it is true of, so that a worker that has been replaced can change nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Tenure(u32);

impl Tenure {
    pub(super) const VACANT: Self = Self(0);

    #[inline(always)]
    pub(super) fn new(worker: u32, state: State) -> Self {
        Self(worker << 3 | state as u32)
    }

    #[inline(always)]
    pub(super) fn state(self) -> State {
        use State::*;
        [Vacant, Searching, Running, Sleeping, Polling, Blocked, Vacant, Vacant][self.0 as usize & 7]
    }

    #[inline(always)]
    pub(super) fn with(self, state: State) -> Self {
        Self::new(self.0 >> 3, state)
    }

    fn is_awake(self) -> bool {
        matches!(self.state(), State::Searching | State::Running)
    }
}

/// The first thread that the running one wakes goes next, so that execution follows the message. Others wait in line.
pub(super) struct Woken<T> {
    pub(super) next: Option<T>,
    pub(super) line: VecDeque<T>,
    /// When hand-overs first passed the head of the line, or 0.
    passed_at: u64,
}

type WokenThreads<P> = Woken<<P as Platform>::Thread>;

impl<T> Default for Woken<T> {
    fn default() -> Self {
        Self { next: None, line: VecDeque::new(), passed_at: 0 }
    }
}

impl<T> Woken<T> {
    #[inline(always)]
    pub(super) fn hand_over(&mut self, thread: T) {
        match self.next {
            None => self.next = Some(thread),
            Some(_) => self.line.push_back(thread),
        }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, now: u64) -> Option<T> {
        if self.line.is_empty() {
            return self.next.take();
        }
        if self.passed_at == 0 {
            self.passed_at = now;
        }
        if self.next.is_some() && now < self.passed_at + CHAIN_NS {
            return self.next.take();
        }
        self.passed_at = 0;
        self.line.extend(self.next.take());
        self.line.pop_front()
    }
}

/// Unless a field says otherwise, its worker writes it.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct RunQueue<P: Platform> {
    space: StaticRef<Space<P>>,
    pub(super) index: usize,
    tenure: AtomicU32,
    /// Written under the space's list of spare workers.
    pub(super) worker: StaticRef<Worker<P>>,
    woken: Lock<WokenThreads<P>>,
    /// Written under `woken`.
    length: Hint,
    /// Whether a thread has come that the running one did not wake, since that was switched to. Anyone sets it.
    pub(super) has_newcomer: Hint,
    /// When the running thread first woke another, or 0.
    pub(super) woke_at: Hint,
    /// The running thread's rank and strength, and whether it gives way to a woken thread of its own rank.
    pub(super) rank: Hint,
    pub(super) strength: Hint,
    pub(super) computes: Hint,
    /// While its worker sleeps, when that will wake by itself.
    pub(super) sleeps_until: Hint<NEVER>,
    /// Run queues that have been given a thread from here, and have not been told.
    pub(super) pending: Lock<Vec<&'static Self>>,
    /// Whether another monitor has been posted to from here, and has not been rung for. Written under `pending`.
    pub(super) owes_ring: Hint,
    /// When the first of those was, or 0. Written under `pending`.
    pub(super) pending_since: Hint,
    /// The worker's progress as the watchdog last saw it change, and when. The watchdog writes these.
    pub(super) seen_progress: Hint,
    pub(super) seen_at: Hint,
}

impl<P: Platform> RunQueue<P> {
    pub(super) fn new(space: &'static Space<P>, index: usize) -> Self {
        let queue = Self { index, ..Self::default() };
        queue.space.set(Some(space));
        queue
    }

    #[inline(always)]
    pub(super) fn space(&self) -> &'static Space<P> {
        self.space.get().expect("a run queue is made with its space")
    }

    #[inline(always)]
    pub(super) fn tenure(&self) -> Tenure {
        Tenure(self.tenure.load(SeqCst))
    }

    #[inline(always)]
    pub(super) fn state(&self) -> State {
        self.tenure().state()
    }

    /// Changes the state if it is `from`, and keeps the counts of searching and awake queues.
    pub(super) fn change(&self, from: Tenure, to: Tenure, out: impl Actions<P>) -> bool {
        if self.tenure.compare_exchange(from.0, to.0, SeqCst, SeqCst).is_err() {
            return false;
        }
        // Whoever wakes a worker counts it after the fact, so either count can be off by one for a moment.
        match (from.state(), to.state()) {
            (State::Searching, _) => _ = self.space().searchers.fetch_sub(1, Relaxed),
            (_, State::Searching) => _ = self.space().searchers.fetch_add(1, Relaxed),
            _ => {}
        }
        match (from.is_awake(), to.is_awake()) {
            (false, true) => self.space().pod().count_awake(out),
            (true, false) => self.space().pod().count_asleep(),
            _ => {}
        }
        true
    }

    #[inline(always)]
    pub(super) fn len(&self) -> u64 {
        self.length.get()
    }

    #[inline(always)]
    pub(super) fn with_woken<R>(&self, change: impl FnOnce(&mut WokenThreads<P>) -> R) -> R {
        let mut woken = self.woken.lock();
        let result = change(&mut woken);
        self.length.set(u64::from(woken.next.is_some()) + woken.line.len() as u64);
        result
    }

    /// Adds a thread that the running one did not wake.
    pub(super) fn add_newcomer(&self, thread: P::Thread) {
        self.with_woken(|woken| woken.line.push_back(thread));
        self.has_newcomer.set(true);
    }

    /// Takes a woken thread from another run queue. One that was just handed over is left to its waker's worker.
    pub(super) fn steal(&self, now: u64) -> Option<P::Thread> {
        let others = self.space().queues().skip(self.index + 1).chain(self.space().queues().take(self.index));
        others.filter(|victim| victim.len() != 0).find_map(|victim| {
            let woke_at = victim.woke_at.get();
            let is_overdue = woke_at != 0 && now > woke_at + HAND_OVER_NS;
            let take = |woken: &mut Woken<_>| woken.line.pop_front().or_else(|| woken.next.take_if(|_| is_overdue));
            (is_overdue || woke_at == 0 || victim.len() > 1).then(|| victim.with_woken(take))?
        })
    }

    /// Whether its worker has a thread to run. This is the look that no wake-up escapes.
    pub(super) fn has_threads(&self) -> bool {
        self.with_woken(|woken| woken.next.is_some() || !woken.line.is_empty()) || !self.space().fair.is_empty()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_chain_of_hand_overs_lets_the_line_in() {
        let mut woken = Woken { next: None, line: ["waiting"].into(), passed_at: 0 };
        let order = [1, CHAIN_NS, CHAIN_NS + 1].map(|now| {
            woken.hand_over("chain");
            woken.pop(now).unwrap()
        });
        assert_eq!(order, ["chain", "chain", "waiting"]);
        assert_eq!([woken.pop(CHAIN_NS + 2), woken.pop(CHAIN_NS + 3)], [Some("chain"), None]);
    }
}
