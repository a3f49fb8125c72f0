//! Runs the monitor's own source files for locks, wait queues, the scheduler and channels under loom, in every order of
//! a few threads.
//!
//! This crate poses as `core` and as `sinter_machine`, so those files compile here unchanged: with loom's atomics, and
//! with stand-ins for the kernel and for fibers. A lost wake-up shows as a deadlock.

#![cfg(test)]

pub extern crate alloc;
extern crate self as core;
extern crate self as sinter_machine;

mod channels;
mod checks;
mod stand_ins;
pub mod sync;
mod wake_ups;

#[path = "../../sinter-channel/src/lib.rs"]
#[expect(unused_attributes, reason = "it is a crate's root")]
pub mod channel;
#[path = "../../sinter-monitor/src/abi/events.rs"]
pub mod events;
#[path = "../../sinter-machine/src/runtime/lock.rs"]
pub mod lock;
#[path = "../../sinter-machine/src/runtime/parking.rs"]
pub mod parking;
pub mod sched;
#[path = "../../sinter-sched/src/lib.rs"]
#[expect(unused_attributes, reason = "it is a crate's root")]
pub mod scheduler;
#[path = "../../sinter-monitor/src/wait/mod.rs"]
pub mod wait;

pub use std::sync::OnceLock as Once;
pub use std::*;

pub use lock::{Guard, Lock};
pub use loom::hint;
pub use stand_ins::{StaticRef, abi, clock, fiber, holder, sys, worker};
