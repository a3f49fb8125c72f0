//! Waiting for any of several files: `poll`, `select` and epoll. Files of every kind look the same from here.

mod epoll;
mod harvest;
mod nesting;
mod scan;
mod select;
mod set;
mod sharing;
#[cfg(test)]
mod tests;

pub use epoll::{Epoll, EpollEvent};
pub use scan::poll;
pub use select::select;
pub use sharing::{Holder, Listed};

use crate::wait::Until;

/// How long a call may wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// Not at all.
    None,
    /// Until this time of the monotonic clock.
    Deadline(u64),
    /// For as long as it takes.
    Endless,
}

impl Patience {
    /// For a timeout, if there is one. `deadline` is asked only for one that is not zero.
    #[inline]
    pub fn new(timeout_ns: Option<u64>, deadline: impl FnOnce(u64) -> u64) -> Self {
        match timeout_ns {
            None => Self::Endless,
            Some(0) => Self::None,
            Some(timeout) => Self::Deadline(deadline(timeout)),
        }
    }

    /// What ends the wait, if there is to be one.
    #[inline]
    fn until(self) -> Option<Until> {
        match self {
            Self::None => None,
            Self::Deadline(time) => Some(Until::Deadline(time)),
            Self::Endless => Some(Until::Signal),
        }
    }
}
