//! What ends a futex wait besides a wake-up.

use linux_raw_sys::general::{CLOCK_MONOTONIC, CLOCK_REALTIME};
use sinter_machine::clock;

use crate::abi::Result;
use crate::abi::errno::{ERESTARTSYS, ETIMEDOUT};
use crate::sched::Thread;
use crate::wait::{self, Until};

/// What ends a futex wait besides a wake-up.
#[derive(Clone, Copy)]
pub enum Expiry {
    /// What ends any other wait.
    Plain(Until),
    /// Any signal, or this time of day. The thread must be woken if the clock is set forward.
    TimeOfDay(u64),
}

impl Expiry {
    /// The clock's id and its time, if there is a deadline.
    pub(super) fn deadline(self) -> Option<(u32, u64)> {
        match self {
            Self::Plain(Until::Deadline(time)) => Some((CLOCK_MONOTONIC, time)),
            Self::Plain(_) => None,
            Self::TimeOfDay(time) => Some((CLOCK_REALTIME, time)),
        }
    }

    /// How many nanoseconds are left, if there is a deadline.
    pub(super) fn time_left(self) -> Option<u64> {
        self.deadline().map(|(id, time)| time.saturating_sub(clock::read(id as i32).unwrap_or(0)))
    }

    /// As [`wait::block`].
    #[inline(always)]
    pub(super) fn block(self, thread: &Thread) -> Result<()> {
        match self {
            Self::Plain(until) => wait::block(thread, until),
            Self::TimeOfDay(_) => self.block_for(thread, u64::MAX),
        }
    }

    /// The same, but for `most_ns` at most. Only the wait's own clock can end it with `ETIMEDOUT`.
    pub(super) fn block_for(self, thread: &Thread, most_ns: u64) -> Result<()> {
        match self.time_left().unwrap_or(most_ns) {
            0 if thread.is_interrupted() => Err(ERESTARTSYS),
            0 => Err(ETIMEDOUT),
            left => match wait::block(thread, Until::timeout(Some(left.min(most_ns)))) {
                Err(ETIMEDOUT) => Ok(()),
                outcome => outcome,
            },
        }
    }
}
