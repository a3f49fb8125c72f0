//! What the host counts for a worker, shared out among the threads that it runs.
//!
//! CPU time is exact for each run. The other counts are read about once for each millisecond of it, and go to the thread
//! that is running then, as Linux's own split of user and system time does.

use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::clock;
use sinter_sched::tuning::TICK_NS;

use super::{Thread, Worker, with_current, worker};

/// What a thread has used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// CPU time, in all.
    pub cpu_ns: u64,
    /// The part of it that was spent in the host's kernel.
    pub system_ns: u64,
    /// Minor page faults, then major ones.
    pub faults: [u64; 2],
    /// Blocks read from storage, then blocks written.
    pub blocks: [u64; 2],
}

/// A worker's CPU time at a reading, and the host's counts then: system time, faults and blocks.
#[derive(Default)]
pub(super) struct Counts {
    cpu_clock: u64,
    values: [u64; 5],
    /// The time then, and how often the worker had slept.
    read_at: u64,
    sleeps: u64,
}

impl Thread {
    /// Reads the CPU clock of the worker that runs it, which is the caller.
    #[inline(never)]
    pub(super) fn read_cpu_clock(&self, worker: &Worker) -> u64 {
        let cpu_clock = clock::thread_cpu();
        self.take_counts(worker, cpu_clock, TICK_NS);
        cpu_clock
    }

    /// Takes what the host has counted for the worker since the last reading, if that is `least_ns` of CPU time ago.
    fn take_counts(&self, worker: &Worker, cpu_clock: u64, least_ns: u64) {
        let mut counted = worker.driver.counted.lock();
        if cpu_clock.abs_diff(counted.cpu_clock) < least_ns {
            return;
        }
        let host = clock::thread_usage();
        let system_ns = host.ru_stime.tv_sec * 1_000_000_000 + host.ru_stime.tv_usec * 1_000;
        let values = [system_ns, host.ru_minflt, host.ru_majflt, host.ru_inblock, host.ru_oublock].map(|it| it as u64);
        for ((own, new), old) in self.counts.iter().zip(values).zip(counted.values) {
            own.store(own.load(Relaxed) + new.saturating_sub(old), Relaxed);
        }
        let (read_at, sleeps) = (clock::rough(), host.ru_nvcsw as u64);
        // A worker that has not slept was waiting for the host's scheduler whenever it did not run.
        if counted.read_at != 0 && sleeps == counted.sleeps && cpu_clock >= counted.cpu_clock {
            self.add_wait(read_at.saturating_sub(counted.read_at).saturating_sub(cpu_clock - counted.cpu_clock));
        }
        *counted = Counts { cpu_clock, values, read_at, sleeps };
    }

    fn own_worker(&self) -> Option<&'static Worker> {
        worker::current().filter(|_| with_current(|own| own.is_some_and(|own| core::ptr::eq(&**own, self))))
    }

    /// Brings its counts up to date, if it is the running thread.
    pub fn collect_usage(&self) {
        self.own_worker().inspect(|worker| self.take_counts(worker, clock::thread_cpu(), 0));
    }

    /// Its CPU time. That of a thread which runs on another worker is up to a tick old.
    pub fn cpu_ns(&self) -> u64 {
        self.own_cpu_ns() + self.earlier_ns.load(Relaxed)
    }

    /// The part of that which it has had in this monitor.
    pub fn own_cpu_ns(&self) -> u64 {
        if let Some(worker) = self.own_worker().filter(|_| self.worker.get().is_some()) {
            worker.charge(&self.entity, clock::rough(), || self.read_cpu_clock(worker));
        }
        self.entity.cpu_ns()
    }

    /// How long it has been runnable without a core: in a run queue, or on a worker that the host had preempted.
    pub fn wait_ns(&self) -> u64 {
        self.wait_ns.load(Relaxed)
    }

    /// Notes that it leaves a run queue.
    #[inline(always)]
    pub(super) fn end_wait(&self, now: u64) {
        let ready_at = self.ready_at.load(Relaxed);
        if ready_at != 0 {
            self.ready_at.store(0, Relaxed);
            self.add_wait(now.saturating_sub(ready_at));
        }
    }

    #[inline(always)]
    fn add_wait(&self, wait_ns: u64) {
        self.wait_ns.store(self.wait_ns.load(Relaxed) + wait_ns, Relaxed);
    }

    /// Has its CPU time go on from what it had in another monitor.
    pub fn continue_from(&self, cpu_ns: u64) {
        self.earlier_ns.store(cpu_ns, Relaxed);
    }

    /// All that it has used. Neither its user time nor its system time ever goes down.
    pub fn usage(&self) -> Usage {
        let (cpu_ns, [system_ns, minor, major, read, written]) =
            (self.cpu_ns(), self.counts.each_ref().map(|it| it.load(Relaxed)));
        let user_ns = cpu_ns.saturating_sub(system_ns);
        let user_ns = self.user_ns.fetch_max(user_ns, Relaxed).max(user_ns);
        Usage { cpu_ns, system_ns: cpu_ns.saturating_sub(user_ns), faults: [minor, major], blocks: [read, written] }
    }
}
