//! The clocks that a guest can name.

use alloc::sync::Arc;

use linux_raw_sys::general::{CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_TAI};
use sinter_machine::clock;

use crate::abi::Result;
use crate::abi::errno::ETIMEDOUT;
use crate::sched::{self, Thread};
use crate::wait::{self, Until};

/// CPU time is looked at no more often than this.
const CPU_GRAIN_NS: u64 = 1_000_000;

/// The time that a thread or a process has spent on workers.
pub trait CpuClock: Send + Sync {
    /// That time.
    fn cpu_ns(&self) -> u64;
    /// How many workers could be adding to it at once.
    fn most_workers(&self) -> usize;
}

impl CpuClock for Thread {
    fn cpu_ns(&self) -> u64 {
        Thread::cpu_ns(self)
    }

    fn most_workers(&self) -> usize {
        1
    }
}

/// A clock.
#[derive(Clone)]
pub enum Clock {
    /// One of the host's, by its id.
    Host(u32),
    /// A guest's CPU time.
    Cpu(Arc<dyn CpuClock>),
}

impl Clock {
    /// The clock of the scheduler's deadlines.
    pub const MONOTONIC: Self = Self::Host(CLOCK_MONOTONIC);
    /// The time of day.
    pub const REALTIME: Self = Self::Host(CLOCK_REALTIME);

    /// What it reads, in nanoseconds.
    #[inline]
    pub fn read(&self) -> Result<u64> {
        match self {
            Self::Host(id) => clock::read(*id as i32),
            Self::Cpu(clock) => Ok(clock.cpu_ns()),
        }
    }

    /// Whether it jumps when the time of day is set.
    pub fn can_be_set(&self) -> bool {
        matches!(self, Self::Host(CLOCK_REALTIME | CLOCK_TAI))
    }

    /// The clock that measures lengths of time for this one. Setting the time of day does not change those.
    pub fn for_durations(&self) -> &Self {
        if matches!(self, Self::Host(CLOCK_REALTIME)) { &Self::MONOTONIC } else { self }
    }

    /// The monotonic time at which the clock reads `time`, if it is not set meanwhile. For CPU time, the earliest at
    /// which it can.
    #[inline]
    pub fn deadline_for(&self, time: u64) -> u64 {
        if matches!(self, Self::Host(CLOCK_MONOTONIC)) {
            return time;
        }
        let left = time.saturating_sub(self.read().unwrap_or(0));
        sched::now().saturating_add(match self {
            Self::Cpu(clock) if left != 0 => (left / clock.most_workers().max(1) as u64).max(CPU_GRAIN_NS),
            _ => left,
        })
    }

    /// Suspends the running thread until the clock reads `time`, or until a signal.
    pub fn sleep_until(&self, thread: &Thread, time: u64) -> Result<()> {
        loop {
            match wait::block(thread, Until::Deadline(self.deadline_for(time))) {
                Err(ETIMEDOUT) if matches!(self, Self::Host(CLOCK_MONOTONIC)) => return Ok(()),
                Ok(()) if matches!(self, Self::Host(CLOCK_MONOTONIC)) => {}
                _ if self.read()? >= time => return Ok(()),
                Ok(()) | Err(ETIMEDOUT) => {}
                Err(error) => return Err(error),
            }
        }
    }
}
