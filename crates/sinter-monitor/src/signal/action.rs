//! What a process does about a signal.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{SigSet, Signal};

const DEFAULT: usize = 0;
const IGNORE: usize = 1;
const IGNORED_BY_DEFAULT: SigSet = SigSet::of(&[Signal::SIGCHLD, Signal::SIGCONT, Signal::SIGURG, Signal::SIGWINCH]);

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct Action {
    /// The handler's address, `SIG_DFL` or `SIG_IGN`.
    pub handler: usize,
    /// The `SA_*` flags.
    pub flags: u64,
    /// Where the handler returns to.
    pub restorer: usize,
    /// What is blocked while the handler runs.
    pub mask: SigSet,
}

/// What an action comes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// Nothing.
    Ignore,
    /// The process ends.
    Terminate,
    /// The process stops.
    Stop,
    /// A handler runs.
    Handle,
}

impl Action {
    /// `SIG_IGN`.
    pub const IGNORED: Self = Self { handler: IGNORE, flags: 0, restorer: 0, mask: SigSet::EMPTY };

    /// Whether it is `SIG_IGN`.
    pub fn is_ignored(&self) -> bool {
        self.handler == IGNORE
    }

    /// Whether it has an `SA_*` flag.
    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    /// What it comes to for `signal`.
    pub fn disposition(&self, signal: Signal) -> Disposition {
        match self.handler {
            IGNORE => Disposition::Ignore,
            DEFAULT if IGNORED_BY_DEFAULT.contains(signal) => Disposition::Ignore,
            DEFAULT if SigSet::STOPPING.contains(signal) => Disposition::Stop,
            DEFAULT => Disposition::Terminate,
            _ => Disposition::Handle,
        }
    }
}
