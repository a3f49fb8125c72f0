//! The kernel's futexes on words of the running guest's, for memory that other processes can map.

use linux_raw_sys::general::{
    CLOCK_REALTIME, FUTEX_CLOCK_REALTIME, FUTEX_CMP_REQUEUE, FUTEX_REQUEUE, FUTEX_WAIT_BITSET, FUTEX_WAKE_BITSET,
};

use super::timespec;
use crate::raw::{call, call_interruptibly};
use crate::{Result, window};

/// Sleeps if the word holds `expected`, until a wake-up with any bit of `bitset`, or until a clock reads a time.
pub fn wait(word: usize, expected: u32, bitset: u32, deadline: Option<(u32, u64)>) -> Result<()> {
    window::check(word, size_of::<u32>())?;
    let clock_flag = if matches!(deadline, Some((CLOCK_REALTIME, _))) { FUTEX_CLOCK_REALTIME } else { 0 };
    let time = deadline.map(|(_, time_ns)| timespec(time_ns));
    let time = time.as_ref().map_or(core::ptr::null(), |time| time.as_ptr());
    // SAFETY: the kernel only reads. The word is outside the monitor's memory, and the time outlives the call.
    unsafe { call_interruptibly!(__NR_futex, word, FUTEX_WAIT_BITSET | clock_flag, expected, time, 0, bitset) }
        .map(drop)
}

/// Wakes up to `count` of those who wait for any bit of `bitset`, and returns how many.
pub fn wake(word: usize, count: i32, bitset: u32) -> Result<usize> {
    window::check(word, size_of::<u32>())?;
    // SAFETY: the kernel uses only the word's address.
    unsafe { call!(__NR_futex, word, FUTEX_WAKE_BITSET, count, 0, 0, bitset) }
}

/// Wakes some waiters of `from` and moves others to `to`, if `from` holds what is expected. Returns how many of both.
pub fn requeue(from: usize, expected: Option<u32>, to: usize, [to_wake, to_move]: [i32; 2]) -> Result<usize> {
    window::check(from, size_of::<u32>()).and(window::check(to, size_of::<u32>()))?;
    let operation = if expected.is_some() { FUTEX_CMP_REQUEUE } else { FUTEX_REQUEUE };
    // SAFETY: the kernel writes nothing, and reads only `from`, which is outside the monitor's memory.
    unsafe { call!(__NR_futex, from, operation, to_wake, to_move, to, expected.unwrap_or(0)) }
}
