//! Waiting: for a condition, until a deadline, or until a signal.

mod list;
mod mutex;
mod queue;
mod sleepers;
mod work;

pub use mutex::{Mutex, MutexGuard};
pub use queue::{Observer, Ticket, WaitQueue};
use sinter_machine::clock::{self, ROUGHNESS_NS};
pub use sleepers::Sleepers;
pub use work::{is_signalled, run_work, set_work_runner};

use crate::abi::Result;
use crate::abi::errno::{ERESTARTSYS, ETIMEDOUT};
use crate::sched::{self, Thread};

/// What ends a wait besides its condition.
#[derive(Clone, Copy, Debug)]
pub enum Until {
    /// Any signal, with `ERESTARTSYS`.
    Signal,
    /// Any signal, or this time of the monotonic clock, with `ETIMEDOUT`.
    Deadline(u64),
    /// Only a fatal signal, with `ERESTARTSYS`.
    Killed,
    /// Nothing. For waits that the monitor itself is sure to end.
    Done,
}

impl Until {
    /// Any signal, or the deadline if there is one.
    #[inline]
    pub fn deadline(deadline: Option<u64>) -> Self {
        deadline.map_or(Self::Signal, Self::Deadline)
    }

    /// Any signal, or `timeout_ns` from now if there is one.
    #[inline]
    pub fn timeout(timeout_ns: Option<u64>) -> Self {
        Self::deadline(timeout_ns.map(|timeout| sched::now().saturating_add(timeout)))
    }
}

/// Suspends the running thread once, unless the wait is over. Success does not mean that its condition holds.
#[inline(always)]
pub fn block(thread: &Thread, until: Until) -> Result<()> {
    let mut deadline = None;
    match until {
        Until::Done => {}
        _ if thread.is_interrupted() && run_work(thread) => return Ok(()),
        Until::Signal | Until::Deadline(_) if thread.is_interrupted() => return Err(ERESTARTSYS),
        Until::Killed if thread.is_killed() => return Err(ERESTARTSYS),
        Until::Deadline(time) if clock::rough() + ROUGHNESS_NS >= time && clock::now() >= time => {
            return Err(ETIMEDOUT);
        }
        Until::Deadline(time) => deadline = Some(time),
        _ => {}
    }
    sched::park(thread, deadline);
    Ok(())
}

/// Suspends the running thread until `attempt` gives a value. Whoever makes that so must wake the thread.
#[inline]
pub fn block_until<T>(thread: &Thread, until: Until, mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
    loop {
        if let Some(value) = attempt() {
            return Ok(value);
        }
        block(thread, until)?;
    }
}
