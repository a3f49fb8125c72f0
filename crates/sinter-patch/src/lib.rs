//! Plans changes to x86-64 code. Bytes go in and bytes come out: the caller does the writing.
//!
//! A [`Plan`] replaces an instruction, and as many after it as five bytes need, with a jump to a stub that does the
//! same work. Placing the plan at a stub address gives a [`Patch`]. [`inspect`] finds the byte sequences with which a
//! guest could lift its protection keys; [`locate`] says which instruction one is part of, and
//! [`Plan::for_hazard`] takes it out of reach. No patch adds one that could be used.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod decode;
mod defuse;
pub mod inspect;
mod layout;
mod locate;
mod patch;
mod plan;
mod reach;
mod stub;

pub use locate::{CONTEXT, Location, locate};
pub use patch::Patch;
pub use plan::{JUMP_LEN, LOOKAHEAD, Plan};
pub use reach::Traps;
pub use stub::Origin;

/// The one-byte breakpoint instruction.
pub const INT3: u8 = 0xcc;

/// Why code was left as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The site does not begin with `0f 05`.
    #[error("the site is not a syscall instruction")]
    NotSyscall,
    /// The bytes given end too soon: the mapping ends, or another patch begins.
    #[error("the code ends before a jump fits")]
    Truncated,
    /// A displaced instruction has an invalid or unknown opcode.
    #[error("a displaced instruction is unknown")]
    Unknown,
    /// A displaced instruction shows or depends on its address in a way that a stub cannot copy.
    #[error("a displaced instruction cannot be moved")]
    Immovable,
    /// A displaced branch leads into the middle of a displaced instruction.
    #[error("a branch leads into the middle of a displaced instruction")]
    SplitInstruction,
    /// The stub address is not one that [`Plan::next_stub`] gives.
    #[error("the stub cannot be at this address")]
    BadAddress,
    /// The new bytes would hold a sequence that [`inspect`] reports. From [`Plan::place`]: at this stub address.
    #[error("the new bytes could lift protection keys")]
    Forbidden,
}
