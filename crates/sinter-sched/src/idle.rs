//! A worker between threads: it looks for one, spins if that has lately paid, and sleeps.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::event::{Actions, NEVER, Platform};
use super::hint::Hint;
use super::runqueue::{State, Tenure};
use super::tuning::{DEVICE_SPIN_POLL_NS, MOST_BACKOFF, PEER_YIELDS, SHORT_SLEEP_NS, SPIN_NS, SPIN_POLL_NS};
use super::worker::Worker;

/// What an idle worker does next.
pub enum Search<T> {
    /// Switch to this thread, whose run has begun.
    Run(T),
    /// Search again, after polling for host events if it says so.
    Spin {
        /// Whether to poll.
        polls: bool,
    },
    /// Let the host run the worker that it has just woken, and search again.
    Yield,
    /// [Fall asleep](Worker::fall_asleep).
    Sleep,
    /// It has no run queue, and [is spare](Worker::spare).
    Spare,
}

/// How a worker sleeps. Either way it may wake early, and then calls [`Worker::wake_up`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// On its futex, until this time.
    Futex(u64),
    /// On the space's host events, until this time.
    Events {
        /// The time.
        until: u64,
        /// Whether no other worker of the space can run meanwhile, and so look for the events that this one has taken.
        is_alone: bool,
    },
}

/// Whether staying awake pays. Waking a sleeper costs the sender more than a small request costs to serve. But a sender
/// that shares the worker's CPU cannot send meanwhile, so each spin that comes to nothing doubles the pause before the next.
#[derive(Default)]
pub(super) struct Spin {
    slept_briefly: Hint,
    is_spinning: Hint,
    backoff: Hint,
    sleeps_left: Hint,
}

impl Spin {
    /// Whether to stay awake. The caller does so if this agrees.
    fn begin(&self) -> bool {
        self.is_spinning.set(self.slept_briefly.is_set() && !self.sleeps_left.is_set());
        self.is_spinning.is_set()
    }

    fn note_work(&self, idle_ns: u64) {
        if !self.is_spinning.is_set() {
        } else if idle_ns < SHORT_SLEEP_NS {
            self.is_spinning.clear();
            self.backoff.set(self.backoff.get() / 2);
        } else {
            // The host has run others meanwhile, and would have woken a sleeper sooner.
            self.note_sleep(idle_ns);
        }
    }

    fn note_sleep(&self, slept_ns: u64) {
        self.slept_briefly.set(slept_ns < SHORT_SLEEP_NS);
        self.sleeps_left.set(self.sleeps_left.get().saturating_sub(1));
        if self.is_spinning.is_set() {
            self.is_spinning.clear();
            self.backoff.set(MOST_BACKOFF.min(2 * self.backoff.get() + 1));
            self.sleeps_left.set(self.backoff.get());
        }
    }
}

impl<P: Platform> Worker<P> {
    /// Says that its thread has left it with no [next](Worker::next). It then fires timers and searches, in a loop.
    pub fn start_search(&self, now: u64, out: impl Actions<P>) {
        self.idle_since.set(now);
        while let Some(queue) = self.resume(out)
            && !queue.change(self.tenure(State::Running), self.tenure(State::Searching), out)
        {}
    }

    /// Says that it has given work to another monitor, which shares its CPU and is likely to answer.
    #[inline]
    pub fn note_post(&self) {
        self.yields_left.set(PEER_YIELDS);
        self.awaits_peer.set(true);
    }

    /// Looks for a thread.
    pub fn search(&'static self, now: u64, out: impl Actions<P>) -> Search<P::Thread> {
        let Some(queue) = self.queue_in(State::Searching) else {
            self.give_up_queue(now, out);
            return Search::Spare;
        };
        let (space, idle_ns) = (queue.space(), now.saturating_sub(self.idle_since.get()));
        if let Some(thread) = self.pick(queue, now).or_else(|| queue.steal(now)) {
            self.spin.note_work(idle_ns);
            self.awaits_peer.clear();
            self.progress.add(1);
            queue.describe(P::entity(&thread));
            queue.change(self.tenure(State::Searching), self.tenure(State::Running), out);
            if space.pod().settings.cpus > 1 && (queue.len() != 0 || space.has_backlog()) {
                space.add_worker(out);
            }
            self.begin_run(queue, P::entity(&thread), now, out);
            return Search::Run(thread);
        }
        if space.is_finished() {
            return Search::Sleep;
        }
        // The pod has one budget for spinning: the CPUs that no other of its workers wants.
        let settings = &space.pod().settings;
        let has_rival = queue.pending_since.is_set() || self.awaits_peer.is_set();
        let has_cpu = space.pod().awake() + usize::from(has_rival) <= settings.cpus;
        let is_first = space.searchers.load(Relaxed) <= 1;
        let has_woken = self.yields_left.is_set() || queue.pending_since.is_set();
        self.yields_left.set(self.yields_left.get().saturating_sub(1));
        if has_cpu && is_first && (settings.spins || idle_ns < SPIN_NS && self.spin.begin()) {
            queue.flush_pending(out);
            let every_ns = if space.pod().has_device.is_set() { DEVICE_SPIN_POLL_NS } else { SPIN_POLL_NS };
            Search::Spin { polls: now > self.polled_at.get() + every_ns }
        } else if settings.cpus == 1 && has_woken && !space.pod().has_ranks() && self.spin.begin() {
            // A worker that stays awake needs no waking, so a hand-over takes one host call in the place of two.
            queue.flush_pending(out);
            Search::Yield
        } else {
            self.yields_left.clear();
            self.awaits_peer.clear();
            Search::Sleep
        }
    }

    /// Publishes that it sleeps, and says how. With `None` it has work after all, or has left a space that has finished.
    pub fn fall_asleep(&'static self, now: u64, out: impl Actions<P>) -> Option<Sleep> {
        let queue = self.queue_in(State::Searching)?;
        let space = queue.space();
        let until = space.unwatched_deadline();
        queue.sleeps_until.set(until);
        self.idle_since.set(now);
        self.futex.store(0, SeqCst);
        let polls = space.watches() != 0 && !space.has_poller.swap(true, SeqCst);
        queue.change(
            self.tenure(State::Searching),
            self.tenure(if polls { State::Polling } else { State::Sleeping }),
            out,
        );
        // These come last, for the host may run their workers at once, and those may answer.
        queue.flush_pending(out);
        let is_alone = space.used.load(SeqCst) == 1 && space.displaced.load(SeqCst) == 0;
        let sleep = if polls { Sleep::Events { until, is_alone } } else { Sleep::Futex(until) };
        let is_finished = space.is_finished();
        if !is_finished && !queue.has_threads() && queue.state() != State::Searching {
            return Some(sleep);
        }
        self.wake_up(sleep, now, out);
        if is_finished {
            self.queue.set(None);
            queue.change(self.tenure(State::Searching), Tenure::VACANT, out);
            space.dismiss_workers(out);
        }
        None
    }

    /// Ends a sleep. Call this before delivering the host events that it has found.
    pub fn wake_up(&self, sleep: Sleep, now: u64, out: impl Actions<P>) {
        let Some(queue) = self.queue.get() else { return };
        let polled = matches!(sleep, Sleep::Events { .. });
        queue.change(
            self.tenure(if polled { State::Polling } else { State::Sleeping }),
            self.tenure(State::Searching),
            out,
        );
        queue.sleeps_until.set(NEVER);
        queue.space().pod().keep_batch_behind(out);
        if polled {
            queue.space().has_poller.store(false, SeqCst);
            self.polled_at.set(now);
        }
        self.spin.note_sleep(now.saturating_sub(self.idle_since.get()));
        // A wake-up that brings no thread earns no second spin.
        self.idle_since.set(now.saturating_sub(SPIN_NS));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn spins_that_fail_become_rare() {
        let spin = Spin::default();
        let tried = (0..100_000).filter(|_| (spin.begin(), spin.note_sleep(1000)).0).count();
        assert!((90..120).contains(&tried), "{tried}");
    }

    #[test]
    fn spins_that_last_long_become_rare() {
        let spin = Spin::default();
        let hand_over = |idle_ns| {
            let is_tried = spin.begin();
            if !is_tried {
                spin.note_sleep(1000);
            }
            spin.note_work(idle_ns);
            is_tried
        };
        assert_eq!((0..100).filter(|_| hand_over(1000)).count(), 99);
        let tried = (0..100_000).filter(|_| hand_over(SHORT_SLEEP_NS)).count();
        assert!((90..120).contains(&tried), "{tried}");
    }

    #[test]
    fn only_short_sleeps_lead_to_a_spin() {
        let spin = Spin::default();
        spin.note_sleep(SHORT_SLEEP_NS);
        assert!(!spin.begin());
        spin.note_sleep(1000);
        assert!((0..10).all(|_| (spin.begin(), spin.note_work(1000)).0));
    }
}
