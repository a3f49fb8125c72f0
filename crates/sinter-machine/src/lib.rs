//! The machine under the monitor: all of its `unsafe` code and assembly, behind a safe interface.
//!
//! | Folder | Holds |
//! | --- | --- |
//! | `sys/` | Typed host calls. They know no worker and no fiber |
//! | `arch/x86_64/` | The gate, signal frames, vector registers and protection keys |
//! | `runtime/` | The arena and its heap, workers, fibers and locks |
//!
//! Everything that Rust owns lies in one address [`window`]. Guest memory lies outside it, and is reached only by the
//! fallible copies of [`guest`] and by host calls that check their addresses against the window.

#![no_std]

extern crate alloc;

mod arch;
mod runtime;
pub mod sys;

pub use arch::x86_64::checkpoint::spin_briefly;
pub use arch::x86_64::raw::on_interrupted_call;
pub use arch::x86_64::trap::exempt_own_calls;
use arch::x86_64::{checkpoint, raw, signal_entry, trap};
pub use arch::x86_64::{context, gate, guest, keys, restorer, strict, vector};
pub use runtime::cell::{Once, StaticRef};
pub use runtime::holder::lock_handovers;
pub use runtime::lock::{Guard, Lock};
pub use runtime::recovery::on_new_thread;
pub use runtime::{
    arena, boot, clock, descriptor_cache, fiber, heap, reboot, shared, spawn, staging, standby, timers, worker,
};
use runtime::{holder, parking, recovery, stack};
pub use sys::errno::{Errno, Result};
pub use sys::fd::HostFd;
pub use sys::{batch, errno, seccomp, vdso, window};

/// The size of a page, in bytes.
pub const PAGE_SIZE: usize = 4096;
