//! Epochs: when a task catches up with what has been done to its process from elsewhere.
//!
//! A task compares the pod's epoch with its own before it runs guest code. The first to catch up with an epoch sets the
//! timer that ends it. So a pod in which no guest runs has no timer, and a guest that wakes there catches up first.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::general::RLIMIT_RTTIME;
use sinter_machine::Once;

use crate::identity::{Limit, UNLIMITED};
use crate::process::Task;
use crate::sched::{self, Expire, Timer};
use crate::signal::{SigInfo, Signal};

/// How long a running process may take to notice a change. Each epoch costs it about 25 host calls.
const SHORTEST_NS: u64 = 25_000_000;
/// An epoch lasts this long for each process that runs in it, so that pulls take a bounded part of the time,
const PER_PULL_NS: u64 = 3_000_000;
/// but no longer than this.
const LONGEST_NS: u64 = 1_000_000_000;

static CURRENT: AtomicU64 = AtomicU64::new(1);

pub(super) fn current() -> u64 {
    CURRENT.load(SeqCst)
}

struct Clock {
    timer: Timer,
    /// When the first task caught up with the present epoch, or 0 if none has.
    started_at: AtomicU64,
    pulls: AtomicU64,
}

fn clock() -> &'static Clock {
    static CLOCK: Once<Arc<Clock>> = Once::new();
    CLOCK.get_or_init(|| {
        Arc::new_cyclic(|this: &Weak<Clock>| Clock {
            timer: Timer::new(this.clone()),
            started_at: 0.into(),
            pulls: 0.into(),
        })
    })
}

impl Expire for Clock {
    fn expire(&self, now: u64) {
        let end = self.started_at.load(SeqCst) + (self.pulls.load(Relaxed) * PER_PULL_NS).min(LONGEST_NS);
        if now < end {
            return self.timer.set(end);
        }
        self.pulls.store(0, Relaxed);
        // In this order, a task that reads the new epoch finds the clock stopped, or started since.
        self.started_at.store(0, SeqCst);
        CURRENT.fetch_add(1, SeqCst);
    }
}

/// How far a task has caught up. A new one has not.
#[derive(Default)]
pub struct Epoch {
    number: u64,
    /// How often the task had waited then, and its CPU time at the first epoch since its last wait.
    run: Option<(u64, u64)>,
}

impl Epoch {
    /// Whether the task must call [`Task::catch_up`].
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.number != CURRENT.load(Relaxed)
    }

    /// Makes every task catch up before it next runs guest code.
    pub fn end() {
        CURRENT.fetch_add(1, SeqCst);
    }
}

impl Task {
    /// Takes what has been done to its process from outside, and does what only a task of the process can do about that.
    #[cold]
    #[inline(never)]
    pub fn catch_up(&mut self) {
        let (number, clock, mirror) = (current(), clock(), &self.process.mirror);
        self.epoch.number = number;
        if clock.started_at.load(SeqCst) == 0 {
            let now = sched::now();
            if clock.started_at.compare_exchange(0, now, SeqCst, SeqCst).is_ok() {
                clock.timer.set(now + SHORTEST_NS);
            }
        }
        if mirror.pulled_in.fetch_max(number, Relaxed) < number {
            clock.pulls.fetch_add(1, Relaxed);
            self.process.pull();
            if mirror.family.pulled_in.fetch_max(number, Relaxed) < number {
                self.process.pull_oom_adjustment();
            }
            self.process.push();
            self.leave_neighbours_if_oom_volunteer();
        }
        self.fit_stack();
        self.check_real_time_limit();
    }

    /// Enforces `RLIMIT_RTTIME`, which bounds the CPU time of a real-time thread between two waits.
    fn check_real_time_limit(&mut self) {
        const US_PER_SECOND: u64 = 1_000_000;
        let limit = self.caller.limits.get(RLIMIT_RTTIME).filter(|limit| limit.soft != UNLIMITED);
        let Some(limit) = limit.filter(|_| self.member.policy().is_real_time()) else { return self.epoch.run = None };
        let ([waits, _], cpu_ns) = (self.caller.thread.switches(), self.caller.thread.cpu_ns());
        let (_, since) = *self.epoch.run.insert(self.epoch.run.filter(|run| run.0 == waits).unwrap_or((waits, cpu_ns)));
        let used_us = cpu_ns.saturating_sub(since) / 1000;
        if used_us > limit.hard {
            self.process.notify(SigInfo::kernel(Signal::SIGKILL));
        } else if used_us > limit.soft {
            let soft = limit.soft.saturating_add(US_PER_SECOND).min(limit.hard);
            self.process.set_limit(RLIMIT_RTTIME, Limit { soft, ..limit });
            self.process.notify(SigInfo::kernel(Signal::SIGXCPU));
        }
    }
}
