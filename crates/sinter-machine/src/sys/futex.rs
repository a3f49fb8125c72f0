//! Futexes on the monitor's own words, which work between spaces.

use core::sync::atomic::AtomicU32;

use linux_raw_sys::general::{FUTEX_WAIT, FUTEX_WAKE};

use super::timespec;
use crate::raw::{call, call_once};
use crate::worker;

/// Puts the whole worker to sleep if `word` holds `expected`. It may return early.
pub fn wait(word: &AtomicU32, expected: u32, timeout_ns: Option<u64>) {
    let timeout = timeout_ns.map(timespec);
    let timeout = timeout.as_ref().map_or(core::ptr::null(), |timeout| timeout.as_ptr());
    // SAFETY: the kernel only reads the word and the timeout.
    let _ = worker::asleep(|| unsafe { call_once!(__NR_futex, word.as_ptr(), FUTEX_WAIT, expected, timeout) });
}

/// Wakes up to `count` workers that sleep on `word`.
#[cold]
pub fn wake(word: &AtomicU32, count: u32) {
    // SAFETY: the kernel uses only the word's address.
    let _ = unsafe { call!(__NR_futex, word.as_ptr(), FUTEX_WAKE, count) };
}
