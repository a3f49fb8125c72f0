//! Guests' signals, all of which are virtual.
//!
//! A signal that a thread should handle sets the thread's interrupt flag. The thread takes it on its way back to guest
//! code.
//!
//! Lock order: a process's state, then one of its threads' pending signals.

mod action;
mod export;
pub mod frame;
mod group;
mod info;
mod pending;
mod set;
#[cfg(test)]
mod tests;
mod thread;

pub use action::{Action, Disposition};
pub use export::Exported;
pub use group::{CORE_FLAG, Crash, Effect, ProcessSignals};
pub use info::SigInfo;
pub use pending::TimerOwner;
pub use set::{SigSet, Signal};
pub use thread::{Next, ThreadSignals};
