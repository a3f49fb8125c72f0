//! The ways between guest code, the monitor and the kernel on x86-64: the gate, signal frames, vector registers,
//! protection keys and the `syscall` instruction.

pub(crate) mod checkpoint;
pub mod context;
pub mod gate;
pub mod guest;
pub mod keys;
pub(crate) mod raw;
pub mod restorer;
pub(crate) mod signal_entry;
pub mod strict;
pub(crate) mod trap;
pub mod vector;
