//! Host descriptors as owned values.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::raw::call_once;

/// How many descriptors the host table can hold.
pub(crate) static CAPACITY: AtomicU64 = AtomicU64::new(u64::MAX);

/// An open descriptor in the host table that all spaces share. Dropping it closes it.
#[derive(Debug)]
pub struct HostFd(i32);

impl HostFd {
    /// Takes over a descriptor that the kernel has just made.
    pub(crate) fn new(number: usize) -> Self {
        Self(number as i32)
    }

    /// A new descriptor for the file that a library holds open under `number`.
    pub fn duplicate_of(number: i32) -> crate::Result<Self> {
        // SAFETY: the call touches no memory, and leaves the original descriptor as it is.
        unsafe { call_once!(__NR_fcntl, number, linux_raw_sys::general::F_DUPFD_CLOEXEC, 0) }.map(Self::new)
    }

    /// Whether the table was seven eighths full when this was made, as its number shows: the lowest free one is used.
    #[inline]
    pub fn is_scarce(&self) -> bool {
        self.0 as u64 >= CAPACITY.load(Relaxed) / 8 * 7
    }

    /// Closes those of `descriptors` whose numbers make long runs, with one call for each run. Returns the others, and
    /// how many calls it made.
    pub fn close_runs(mut descriptors: Vec<Self>) -> (Vec<Self>, usize) {
        const SHORTEST_RUN: usize = 8;
        descriptors.sort_unstable_by_key(Self::number);
        let (mut others, mut calls) = (Vec::new(), 0);
        while let Some(run) = descriptors.chunk_by(|low, high| low.0 + 1 == high.0).next_back() {
            // SAFETY: these values own every descriptor of the range, and are forgotten if the kernel closes them.
            let close = || unsafe { call_once!(__NR_close_range, run[0].0, run[run.len() - 1].0, 0) }.is_ok();
            let start = descriptors.len() - run.len();
            let is_closed = (run.len() >= SHORTEST_RUN || start == 0 && others.is_empty()) && close();
            let run = descriptors.drain(start..);
            if is_closed {
                run.for_each(core::mem::forget)
            } else {
                others.extend(run)
            }
            calls += usize::from(is_closed);
        }
        (others, calls)
    }

    /// Closes it, and reports what the file system had to say. The number is free either way.
    pub fn close(self) -> crate::Result<()> {
        let number = core::mem::ManuallyDrop::new(self).0;
        // SAFETY: this value was the descriptor's only owner, and is not dropped, so the number is closed once.
        unsafe { call_once!(__NR_close, number) }.map(drop)
    }

    /// The host's number for it. Guests never see this.
    pub fn number(&self) -> i32 {
        self.0
    }
}

impl Drop for HostFd {
    fn drop(&mut self) {
        // SAFETY: this value is the descriptor's only owner. Linux frees the number even if `close` fails.
        let _ = unsafe { call_once!(__NR_close, self.0) };
    }
}
