//! The machine under the monitor: all of its `unsafe` code and assembly, behind a safe interface.
//!
//! Everything that Rust owns lies in one address [`window`]. Guest memory lies outside it, and is reached only by the
//! fallible copies of [`guest`] and by host calls that check their addresses against the window.

#![no_std]

extern crate alloc;

pub mod arena;
pub mod batch;
pub mod boot;
mod cell;
pub mod clock;
pub mod context;
pub mod errno;
mod fd;
pub mod fiber;
pub mod gate;
pub mod guest;
pub mod heap;
pub mod keys;
pub mod loan;
mod lock;
mod parking;
mod raw;
pub mod seccomp;
mod signal_entry;
pub mod spawn;
pub mod strict;
pub mod sys;
mod trap;
pub mod vdso;
pub mod vector;
pub mod window;
pub mod worker;

pub use cell::{Once, StaticRef};
pub use errno::{Errno, Result};
pub use fd::HostFd;
pub use lock::{ABANDONED_LOCK, Guard, Lock};
pub use trap::exempt_own_calls;

/// The size of a page, in bytes.
pub const PAGE_SIZE: usize = 4096;
