//! Signal numbers, and sets of them.

use core::ops::{BitAnd, BitOr, Not};

use linux_raw_sys::general as linux;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::errno::EINVAL;
use crate::abi::{Address, Result};

/// A signal, from 1 to 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal(u8);

macro_rules! signals {
    ($($name:ident)*) => {
        impl Signal {
            $(#[doc = concat!("`", stringify!($name), "`.")]
            pub const $name: Self = Self(linux::$name as u8);)*

            /// Its name, unless it is a real-time signal.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

signals! {
    SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE SIGALRM SIGTERM
    SIGSTKFLT SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO
    SIGPWR SIGSYS
}

impl Signal {
    /// The signal with this number.
    pub fn new(number: i32) -> Result<Self> {
        if (1..=64).contains(&number) { Ok(Self(number as u8)) } else { Err(EINVAL.because("no such signal")) }
    }

    /// Like [`Signal::new`], where 0 stands for none.
    pub fn optional(number: i32) -> Result<Option<Self>> {
        (number != 0).then(|| Self::new(number)).transpose()
    }

    /// Its number.
    pub fn number(self) -> i32 {
        self.0.into()
    }

    /// Whether several of it can be pending.
    pub fn is_real_time(self) -> bool {
        self.0 >= 32
    }

    pub(super) fn index(self) -> usize {
        usize::from(self.0) - 1
    }
}

/// `sigset_t`: signal `n` is bit `n - 1`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(transparent)]
pub struct SigSet(pub u64);

impl SigSet {
    /// No signal.
    pub const EMPTY: Self = Self(0);
    /// What cannot be blocked, caught or ignored.
    pub const UNBLOCKABLE: Self = Self::of(&[Signal::SIGKILL, Signal::SIGSTOP]);
    /// What stops a process by default.
    pub const STOPPING: Self = Self::of(&[Signal::SIGSTOP, Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU]);
    /// What an instruction can raise.
    pub const SYNCHRONOUS: Self =
        Self::of(&[Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGTRAP, Signal::SIGFPE, Signal::SIGSYS]);

    /// What dumps a core by default.
    pub const DUMPING: Self =
        Self(Self::SYNCHRONOUS.0 | Self::of(&[Signal::SIGQUIT, Signal::SIGABRT, Signal::SIGXCPU, Signal::SIGXFSZ]).0);

    /// The set of these signals.
    pub const fn of(signals: &[Signal]) -> Self {
        match signals {
            [] => Self::EMPTY,
            [first, rest @ ..] => Self(1 << (first.0 - 1) | Self::of(rest).0),
        }
    }

    /// Reads a guest's set, of the size that the guest gave.
    pub fn read(address: Address, size: usize) -> Result<Self> {
        Self::check_size(size)?;
        address.read()
    }

    /// Like [`SigSet::read`], unless the address is null.
    #[inline]
    pub fn read_optional(address: Address, size: usize) -> Result<Option<Self>> {
        address.non_null().map(|address| Self::read(address, size)).transpose()
    }

    /// Checks the size that a guest gives for its sets.
    pub fn check_size(size: usize) -> Result<()> {
        if size == size_of::<Self>() { Ok(()) } else { Err(EINVAL.because("a signal set has 8 bytes")) }
    }

    /// Whether it has no signal.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether it has `signal`.
    pub fn contains(self, signal: Signal) -> bool {
        self.0 >> signal.index() & 1 != 0
    }

    /// Its signals, lowest first.
    pub fn iter(self) -> impl Iterator<Item = Signal> {
        (1..=64).map(Signal).filter(move |&signal| self.contains(signal))
    }

    /// Its lowest signal.
    pub fn first(self) -> Option<Signal> {
        (!self.is_empty()).then(|| Signal(self.0.trailing_zeros() as u8 + 1))
    }
}

impl From<Signal> for SigSet {
    fn from(signal: Signal) -> Self {
        Self(1 << signal.index())
    }
}

impl BitOr for SigSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for SigSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Not for SigSet {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}
