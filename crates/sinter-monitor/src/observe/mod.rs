//! What the monitor counts and records for `sinter stats`, `top`, `trace` and `capture`.
//!
//! Nothing here waits, and its locks come after all others but the heap's, so it may be called from anywhere.

pub mod capture;
mod flow;
mod tap;

pub use flow::{Ends, Flow, Role, Route, connections, traffic};
use linux_raw_sys::general::CLOCK_REALTIME;
pub use sinter_control::report::Protocol;
use sinter_control::watch::{Step, Traced};
use sinter_machine::clock;
pub use tap::{Subscription, Tap};

use crate::abi::Pid;

/// Guests' syscalls.
pub static TRACE: Tap<Traced> = Tap::off();

/// Records a step of a guest's thread, if anybody traces.
#[inline]
pub fn trace(pid: Pid, tid: Pid, step: Step) {
    if TRACE.is_on() {
        let heap_bytes = match &step {
            Step::Enter { arguments, .. } | Step::Leave { arguments, .. } => arguments.len(),
            Step::Signal(_) | Step::Ended(_) => 0,
        };
        TRACE.record(&Traced { time_ns: time_of_day(), pid, tid, step }, heap_bytes);
    }
}

fn time_of_day() -> u64 {
    clock::read(CLOCK_REALTIME as i32).unwrap_or(0)
}
