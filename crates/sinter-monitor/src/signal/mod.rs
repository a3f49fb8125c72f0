//! Guests' signals, all of which are virtual.
//!
//! A signal that a thread should handle sets the thread's interrupt flag. The thread takes it on its way back to guest
//! code.
//!
//! Lock order: a process's state, then one of its threads' pending signals.

mod action;
pub mod frame;
mod group;
mod info;
mod pending;
mod set;
mod thread;

pub use action::{Action, Disposition};
pub use group::{Effect, ProcessSignals};
pub use info::SigInfo;
pub use set::{SigSet, Signal};
pub use thread::{Next, ThreadSignals};
