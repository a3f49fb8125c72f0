//! Sharing out a worker's CPU clock among the threads that it runs.
//!
//! Reading that clock takes a host call, so a short run is charged by the wall clock. A long one may hold a sleep or
//! another process's turn, and gets no more than the worker has used since. What short runs were overcharged is taken
//! off the next ones, so the charges never stay ahead of the host's clock.

use super::event::Platform;
use super::hint::Hint;
use super::priority::Entity;
use super::tuning::CHECKED_RUN_NS;
use super::worker::Worker;

#[derive(Default)]
pub(super) struct Ledger {
    /// Up to when the running thread has been charged.
    pub(super) charged_at: Hint,
    /// How much of the worker's CPU time has been shared out, or written off as the scheduler's own.
    spent_ns: Hint,
    /// How far that was ahead of the CPU clock, less what has been taken off since.
    excess_ns: Hint,
}

impl Ledger {
    #[inline(always)]
    fn estimate(&self, run_ns: u64) -> u64 {
        let rebate_ns = self.excess_ns.get().min(run_ns);
        self.excess_ns.set(self.excess_ns.get() - rebate_ns);
        self.spent_ns.add(run_ns - rebate_ns);
        run_ns - rebate_ns
    }

    fn settle(&self, run_ns: u64, cpu_clock: u64) -> u64 {
        let spent_ns = self.spent_ns.get();
        self.spent_ns.set(spent_ns.max(cpu_clock));
        self.excess_ns.set(spent_ns.saturating_sub(cpu_clock));
        run_ns.min(cpu_clock.saturating_sub(spent_ns))
    }
}

impl<P: Platform> Worker<P> {
    /// Says that it has a new host thread, whose CPU clock starts at 0.
    pub fn restart_cpu_clock(&self) {
        self.ledger.spent_ns.clear();
        self.ledger.excess_ns.clear();
    }

    /// Charges the running thread for its time up to `now`. `cpu_clock` gives the worker's CPU time, and is asked only
    /// after a long run.
    #[inline(always)]
    pub fn charge(&self, running: &Entity<P>, now: u64, cpu_clock: impl FnOnce() -> u64) {
        let run_ns = now.saturating_sub(self.ledger.charged_at.get());
        if run_ns < CHECKED_RUN_NS {
            self.book(running, self.ledger.estimate(run_ns), now);
        } else {
            self.charge_exactly(running, now, cpu_clock());
        }
    }

    /// The same with the worker's CPU time at hand. Returns how much of the run the worker had a CPU for, and how much not.
    #[inline(never)]
    pub(super) fn charge_exactly(&self, running: &Entity<P>, now: u64, cpu_clock: u64) -> (u64, u64) {
        let run_ns = now.saturating_sub(self.ledger.charged_at.get());
        let used_ns = self.ledger.settle(run_ns, cpu_clock);
        self.book(running, used_ns, now);
        (used_ns, run_ns - used_ns)
    }

    #[inline(always)]
    fn book(&self, running: &Entity<P>, used_ns: u64, now: u64) {
        self.ledger.charged_at.set(now);
        running.charge(used_ns, self.space().fair.floor(running.rank()));
        // Stopping a thread for its quota, and starting it again, is no part of that quota.
        if let Some(quota) = running.quota.get().filter(|_| !running.is_held.is_set()) {
            let alarm_ns = now.saturating_sub(self.alarm_at.get()).min(2 * self.space().pod().alarm_delay_ns.get());
            quota.charge(used_ns.saturating_sub(alarm_ns), now);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_pays_only_for_what_the_worker_used() {
        let ledger = Ledger::default();
        assert_eq!(ledger.estimate(30), 30);
        assert_eq!(ledger.settle(5_000, 1_030), 1_000);
        assert_eq!(ledger.settle(200, 9_000), 200);
        assert_eq!(ledger.settle(5_000, 9_000), 0);
    }

    #[test]
    fn an_overcharge_is_taken_off_later_runs() {
        let ledger = Ledger::default();
        assert_eq!([90, 90].map(|run_ns| ledger.estimate(run_ns)), [90, 90]);
        assert_eq!(ledger.settle(10, 60), 0);
        assert_eq!([90, 90].map(|run_ns| ledger.estimate(run_ns)), [0, 60]);
    }
}
