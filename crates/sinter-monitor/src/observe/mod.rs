//! What the monitor counts and records for `sinter stats`, `top`, `trace` and `capture`.
//!
//! Nothing here waits, and its locks come after all others but the heap's, so it may be called from anywhere.

pub mod capture;
mod flow;
mod tap;

pub use flow::{Ends, Flow, Role, Route, connections, traffic};
pub use sinter_control::report::Protocol;
pub use tap::{Subscription, Tap};

/// Guests' syscalls.
pub static TRACE: Tap<sinter_control::watch::Traced> = Tap::off();
