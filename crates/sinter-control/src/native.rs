//! What a stand-in needs to execute a program on plain Linux, in the place of its guest.
//!
//! After [`Request::Prepare`](crate::standin::Request::Prepare) the monitor sends
//! [`Request::Execute`](crate::standin::Request::Execute), beside a file that holds a [`Launch`]. Packets of descriptors
//! follow: the root directory, the working directory, the program, and one for each of [`Launch::numbers`].

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::spawn::{Capabilities, LIMITS};

/// How many descriptors come before the program's own.
pub const LEADING_DESCRIPTORS: usize = 3;

/// The `si_code` of a SIGURG by which a tracer on Linux asks a stand-in's guest to leave. The monitor then connects to the
/// [`rendezvous`] for the signal's value, and the connection is hung up once the guest is rebuilt, or has to stay.
pub const ATTACH_CODE: i32 = -64;

/// The abstract name of a tracer's Unix socket.
pub fn rendezvous(value: u64) -> [u8; 30] {
    let mut name = *b"sinter-attach-0000000000000000";
    let digits = (0..16).map(|place| (value >> (4 * place)) as u8 & 15);
    name.iter_mut().rev().zip(digits).for_each(|(to, digit)| *to = digit + if digit < 10 { b'0' } else { b'a' - 10 });
    name
}

/// What a process on Linux may do to guests, which then have to leave too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Nothing that Sinter looks out for.
    Plain,
    /// It attaches to them with `ptrace`.
    Tracer,
    /// It also reads and writes their memory without attaching.
    Reader,
}

/// A program, and all that it inherits. It borrows, since a stand-in has no heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch<'a> {
    /// The path by which the guest named it, with a NUL.
    pub path: &'a [u8],
    /// Its arguments, each with a NUL.
    pub arguments: &'a [u8],
    /// Its environment, likewise.
    pub environment: &'a [u8],
    /// The numbers of its descriptors, as an array of `int`.
    pub numbers: &'a [u8],
    /// The real, effective and saved user.
    pub uids: [u32; 3],
    /// The real, effective and saved group.
    pub gids: [u32; 3],
    /// The supplementary groups, as an array of `gid_t`.
    pub groups: &'a [u8],
    /// The capability sets.
    pub capabilities: Capabilities,
    /// The `SECBIT_*` flags.
    pub secure_bits: u32,
    /// The file mode creation mask.
    pub umask: u32,
    /// Soft and hard limits, indexed by `RLIMIT_*`.
    pub limits: [(u64, u64); LIMITS],
    /// The interval and the time left of each `ITIMER_*`, in nanoseconds.
    pub alarms: [[u64; 2]; 3],
    /// The signal for its parent's end, or 0.
    pub parent_death_signal: i32,
    /// Whether it adopts its orphaned descendants.
    pub is_subreaper: bool,
    /// Whether its memory is placed at random.
    pub scatters: bool,
    /// Whether it rebuilds the guest, and so must have its pid.
    pub resumes: bool,
    /// What it may do to guests.
    pub role: Role,
}

impl Launch<'_> {
    /// The contents of its file. [`decode`](crate::standin::decode) reads them.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        postcard::to_allocvec(self).map_err(|_| Error::TooLarge)
    }
}

/// The sets of signals that a program starts with: signal `n` is bit `n - 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignalSets {
    /// Those that are blocked.
    pub blocked: u64,
    /// Those that are ignored.
    pub ignored: u64,
    /// Those that are pending.
    pub pending: u64,
}
