//! The pod's one watchdog: a host thread that stands behind workers which cannot look for themselves.
//!
//! It finds workers that are stuck, waits for the host events and timers of their spaces, and waits for host events
//! while a worker runs a thread that should give way to them. It runs no thread, and sleeps while the pod is idle.

use core::sync::atomic::Ordering::SeqCst;

use super::event::{Action, Actions, NEVER, Platform};
use super::pod::Pod;
use super::runqueue::{RunQueue, State};
use super::space::Space;
use super::tuning::{ROUND_NS, STALL_NS, WATCHDOG_LINGER_NS};

impl<P: Platform> Pod<P> {
    /// Does one of the watchdog's rounds, and returns when the next is due, unless it is woken first.
    pub fn watchdog_round(&self, now: u64, out: impl Actions<P>) -> u64 {
        if self.parked_at.is_set() {
            self.lingers.set(now < self.parked_at.get() + WATCHDOG_LINGER_NS);
            self.parked_at.clear();
        }
        // Whoever makes work for the watchdog after this store wakes it, and what was made before is seen below.
        let may_park = !self.lingers.is_set() || now > self.busy_at.get() + WATCHDOG_LINGER_NS;
        self.is_watchdog_parked.store(may_park, SeqCst);
        let (mut next_at, mut strongest) = (NEVER, 0);
        for queue in self.spaces().flat_map(Space::queues) {
            if queue.state() == State::Running {
                strongest = strongest.max(queue.strength.get());
                queue.check_progress(now, out);
            }
            if queue.state() == State::Blocked {
                next_at = next_at.min(queue.cover(now, out));
            }
        }
        self.strongest.set(strongest);
        if self.awake() != 0 || strongest != 0 {
            self.busy_at.set(now);
        } else if may_park {
            self.parked_at.set(now);
            return next_at;
        }
        self.is_watchdog_parked.store(false, SeqCst);
        next_at.min(now + ROUND_NS)
    }
}

impl<P: Platform> RunQueue<P> {
    /// Marks a running queue as blocked if its worker has been stuck for long enough.
    fn check_progress(&self, now: u64, out: impl Actions<P>) {
        let Some(worker) = self.worker.get() else { return };
        let progress = worker.progress.get() ^ core::ptr::from_ref(worker).addr() as u64;
        if progress != self.seen_progress.get() {
            self.seen_progress.set(progress);
            self.seen_at.set(now);
        } else if now >= self.seen_at.get() + if worker.is_in_call() { ROUND_NS / 2 } else { STALL_NS } {
            self.change(worker.tenure(State::Running), worker.tenure(State::Blocked), out);
        }
    }

    /// Does for a blocked queue what its worker would, and returns when it has to look again.
    fn cover(&'static self, now: u64, out: impl Actions<P>) -> u64 {
        let space = self.space();
        self.flush_pending(out);
        let deadline = space.unwatched_deadline();
        if self.has_threads() || deadline <= now || space.pod().has_device.is_set() {
            return if self.relieve(out) { NEVER } else { now + ROUND_NS };
        }
        if space.needs_polling() {
            space.watch(out);
        }
        deadline
    }

    /// Gets a blocked queue a worker that can run, and says whether it has one now.
    fn relieve(&'static self, out: impl Actions<P>) -> bool {
        let is_replaced = self.replace_worker(out);
        if !is_replaced && !self.space().has_spare.is_set() {
            self.worker.get().inspect(|worker| out(Action::Interrupt(worker)));
        }
        is_replaced
    }
}

impl<P: Platform> Space<P> {
    /// Says that the space has the host events that the watchdog was to [watch](Action::Watch) for, or that it cannot
    /// watch. Returns when the watchdog's next round is due at the latest.
    pub fn on_host_event(&'static self, now: u64, out: impl Actions<P>) -> u64 {
        self.is_watched.store(false, SeqCst);
        if !self.needs_polling() {
        } else if let Some(blocked) = self.queues().find(|queue| queue.state() == State::Blocked) {
            blocked.relieve(out);
        } else {
            let running = self.queues().filter(|queue| queue.state() == State::Running && queue.gives_way());
            let lowest = running.min_by_key(|queue| queue.rank.get());
            lowest.and_then(|queue| queue.worker.get()).inspect(|worker| out(Action::Preempt(worker)));
        }
        now + ROUND_NS
    }
}
