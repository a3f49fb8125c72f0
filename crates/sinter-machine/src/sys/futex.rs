//! Futexes on the monitor's own words, which work between spaces.

use core::sync::atomic::AtomicU32;

use linux_raw_sys::general::{FUTEX_WAIT, FUTEX_WAKE, SIG_BLOCK, SIG_SETMASK};

use super::timespec;
use crate::errno::ETIMEDOUT;
use crate::raw::{call, call_once};

/// Puts the whole worker to sleep if `word` holds `expected`. It may return early.
pub fn wait(word: &AtomicU32, expected: u32, timeout_ns: Option<u64>) {
    let timeout = timeout_ns.map(timespec);
    let timeout = timeout.as_ref().map_or(core::ptr::null(), |timeout| timeout.as_ptr());
    // SAFETY: the kernel only reads the word and the timeout.
    let _ = unsafe { call_once!(__NR_futex, word.as_ptr(), FUTEX_WAIT, expected, timeout) };
}

/// Like [`wait`], but no tick or kick ends the sleep. Says whether it lasted for all of `timeout_ns`.
pub(crate) fn outwaits(word: &AtomicU32, expected: u32, timeout_ns: u64) -> bool {
    let (timeout, kick, mut mask) = (timespec(timeout_ns), 1u64 << (crate::trap::KICK - 1), 0u64);
    // SAFETY: each pointer must be valid for its use. The kernel reads the word, the timeout and the masks, and writes
    // only `mask`, all of which outlive the calls. A kick that comes meanwhile stays pending, and is not lost.
    unsafe {
        let _ = call!(__NR_rt_sigprocmask, SIG_BLOCK, &raw const kick, &raw mut mask, size_of::<u64>());
        let outcome = call_once!(__NR_futex, word.as_ptr(), FUTEX_WAIT, expected, timeout.as_ptr());
        let _ = call!(__NR_rt_sigprocmask, SIG_SETMASK, &raw const mask, 0, size_of::<u64>());
        outcome == Err(ETIMEDOUT)
    }
}

/// Wakes up to `count` workers that sleep on `word`.
#[cold]
pub fn wake(word: &AtomicU32, count: u32) {
    // SAFETY: the kernel uses only the word's address.
    let _ = unsafe { call!(__NR_futex, word.as_ptr(), FUTEX_WAKE, count) };
}
