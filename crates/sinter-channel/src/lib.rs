//! What two monitors agree on to carry a stream through shared memory. It makes no host call and copies no byte, so the
//! same code runs in the monitor, in the fuzzers under `tests/`, and under loom.
//!
//! The peer is not trusted. Each shared word is read once for each decision, and whatever it holds, every range that is
//! given out lies inside its ring.

#![no_std]
#![forbid(unsafe_code)]

pub mod doorbell;
pub mod handshake;
pub mod proof;
pub mod ring;

/// The first page of a shared file.
pub type Page = [core::sync::atomic::AtomicU64; 512];

/// Which of the two monitors one is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// It has made the offer.
    Offerer,
    /// It has answered, and made the shared files.
    Answerer,
}

impl Side {
    /// The peer's.
    #[inline]
    pub fn other(self) -> Self {
        if self == Self::Offerer { Self::Answerer } else { Self::Offerer }
    }
}
