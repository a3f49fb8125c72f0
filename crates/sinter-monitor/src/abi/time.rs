//! Times as guests write them. The monitor itself counts nanoseconds in a `u64`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::errno::EINVAL;
use super::{Address, Result};

/// Nanoseconds in a second.
pub const NS_PER_SECOND: u64 = 1_000_000_000;

/// `struct timespec`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Timespec {
    /// `tv_sec`.
    pub seconds: i64,
    /// `tv_nsec`.
    pub nanoseconds: i64,
}

/// `struct timeval`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Timeval {
    /// `tv_sec`.
    pub seconds: i64,
    /// `tv_usec`.
    pub microseconds: i64,
}

impl Timespec {
    /// From nanoseconds.
    pub fn from_ns(ns: u64) -> Self {
        Self { seconds: (ns / NS_PER_SECOND) as i64, nanoseconds: (ns % NS_PER_SECOND) as i64 }
    }

    /// Reads a guest's time in nanoseconds, unless the address is null.
    #[inline]
    pub fn read_ns(address: Address) -> Result<Option<u64>> {
        address.read_optional().and_then(|time| time.map(Self::to_ns).transpose())
    }

    /// In nanoseconds, at most `i64::MAX` of them. `EINVAL` if it is negative or not normalised.
    pub fn to_ns(self) -> Result<u64> {
        if self.seconds < 0 || self.nanoseconds as u64 >= NS_PER_SECOND {
            return Err(EINVAL.because("the time is negative or not normalised"));
        }
        Ok(self.to_ns_unchecked())
    }

    /// The same for the calls that take any time. A negative one counts as 0.
    pub fn to_ns_unchecked(self) -> u64 {
        self.seconds.saturating_mul(NS_PER_SECOND as i64).saturating_add(self.nanoseconds).max(0) as u64
    }
}

impl Timeval {
    /// From nanoseconds, rounded down.
    pub fn from_ns(ns: u64) -> Self {
        Self { seconds: (ns / NS_PER_SECOND) as i64, microseconds: (ns % NS_PER_SECOND / 1000) as i64 }
    }

    /// As [`Timespec::to_ns`].
    pub fn to_ns(self) -> Result<u64> {
        Timespec { seconds: self.seconds, nanoseconds: self.microseconds.saturating_mul(1000) }.to_ns()
    }
}
