//! Clocks, sleeps and the timers that guests set.
//!
//! Lock order: a timer's state, then a CPU clock's locks or the scheduler's.

mod clock;
mod interval;
mod steps;
mod timerfd;

pub use clock::{Clock, CpuClock};
pub use interval::{IntervalTimer, OnExpiry, Setting, State as TimerState};
pub use steps::wake_at_steps;
pub use timerfd::{TimerFd, get_timer_file, set_timer_file};
