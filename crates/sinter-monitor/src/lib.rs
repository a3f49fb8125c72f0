//! Linux as guests see it.
//!
//! The modules below are listed lowest first, and each uses only those above it in this file. `tests/layers.rs` checks
//! that. The crate is internal to Sinter.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod abi;

pub mod observe;

pub mod reactor;

pub mod sched;

pub mod wait;

pub mod signal;

pub mod identity;

pub mod file;

pub mod host;

pub mod memory;

pub mod fs;

pub mod net;

pub mod poll;

pub mod aio;

pub mod futex;

pub mod time;

pub mod loader;

pub mod space;

pub mod process;

pub mod procfs;

pub mod dump;

pub mod native;

pub mod syscall;

pub mod worker;

pub mod control;
