//! Runs the monitor's own source files for locks, wake-ups and doorbells under loom, in every order of a few threads.
//!
//! This crate poses as `core` and as `sinter_machine`, so those files compile here unchanged: with loom's atomics, and
//! with stand-ins for the kernel and for fibers. A lost wake-up shows as a deadlock.

#![cfg(test)]

pub extern crate alloc;
extern crate self as core;
extern crate self as sinter_machine;

mod checks;
mod stand_ins;
pub mod sync;

#[path = "../../sinter-monitor/src/abi/events.rs"]
pub mod events;
#[path = "../../sinter-machine/src/lock.rs"]
pub mod lock;
#[path = "../../sinter-machine/src/parking.rs"]
pub mod parking;
pub mod sched;
#[path = "../../sinter-monitor/src/wait/mod.rs"]
pub mod wait;

pub use std::*;

pub use lock::{Guard, Lock};
pub use loom::hint;
pub use stand_ins::{StaticRef, abi, clock, fiber, spawn, sys, worker};
