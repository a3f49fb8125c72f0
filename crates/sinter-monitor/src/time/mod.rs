//! Clocks, sleeps and the timers that guests set.
//!
//! Lock order: a timer's state, then a CPU clock's locks or the scheduler's.

mod clock;
mod interval;
mod steps;
mod timerfd;

pub use clock::{Clock, CpuClock};
pub use interval::{Bell, IntervalTimer, Setting};
pub use timerfd::TimerFd;
