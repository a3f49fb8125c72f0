//! The monitor as an executable with no libc.
//!
//! It is freestanding only under `--cfg freestanding`, which `sinter`'s build script sets. In the rest of the workspace
//! features are unified with `std`'s, so there it is an empty program.

#![cfg_attr(freestanding, no_std, no_main)]

#[cfg(freestanding)]
extern crate alloc;

#[cfg(freestanding)]
mod bytes;
#[cfg(freestanding)]
mod entry;

#[cfg(not(freestanding))]
fn main() {}
