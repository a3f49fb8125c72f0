//! Host descriptors as owned values.

use crate::raw::call_once;

/// An open descriptor in the host table that all spaces share. Dropping it closes it.
#[derive(Debug)]
pub struct HostFd(i32);

impl HostFd {
    /// Takes over a descriptor that the kernel has just made.
    pub(crate) fn new(number: usize) -> Self {
        Self(number as i32)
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
