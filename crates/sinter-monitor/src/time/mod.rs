//! Clocks, sleeps and the timers that guests set.

mod clock;

pub use clock::{Clock, CpuClock};
