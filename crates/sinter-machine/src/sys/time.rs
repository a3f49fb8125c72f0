//! The host's clocks, beyond reading them.

use core::ptr;

use linux_raw_sys::general::{CLOCK_REALTIME, TFD_CLOEXEC, TFD_NONBLOCK, TFD_TIMER_ABSTIME, TFD_TIMER_CANCEL_ON_SET};

use crate::errno::ECANCELED;
use crate::raw::call;
use crate::{HostFd, Result};

/// `clock_getres`.
pub fn resolution_ns(clock: u32) -> Result<u64> {
    let mut time = [0u64; 2];
    // SAFETY: the kernel writes one `timespec`.
    unsafe { call!(__NR_clock_getres, clock, time.as_mut_ptr()) }?;
    Ok(time[0] * 1_000_000_000 + time[1])
}

/// The kernel's `struct timezone`.
pub fn zone() -> Result<[i32; 2]> {
    let mut zone = [0; 2];
    // SAFETY: the kernel writes one `timezone`.
    unsafe { call!(__NR_gettimeofday, 0, zone.as_mut_ptr()) }.map(|_| zone)
}

/// `clock_settime`.
pub fn set(clock: u32, time: [i64; 2]) -> Result<()> {
    // SAFETY: the kernel reads one `timespec`.
    unsafe { call!(__NR_clock_settime, clock, time.as_ptr()) }.map(drop)
}

/// `settimeofday`.
pub fn set_day(time: Option<[i64; 2]>, zone: Option<[i32; 2]>) -> Result<()> {
    let (time, zone) =
        (time.as_ref().map_or(ptr::null(), ptr::from_ref), zone.as_ref().map_or(ptr::null(), ptr::from_ref));
    // SAFETY: the kernel reads at most one `timeval` and one `timezone`.
    unsafe { call!(__NR_settimeofday, time, zone) }.map(drop)
}

/// `clock_adjtime`, with a `struct timex`.
pub fn adjust(clock: u32, timex: &mut [u64; 26]) -> Result<usize> {
    // SAFETY: the kernel reads and writes one `timex`, which has 208 bytes.
    unsafe { call!(__NR_clock_adjtime, clock, timex.as_mut_ptr()) }
}

/// A descriptor that becomes readable whenever the time of day is set.
pub fn watch_for_steps() -> Result<HostFd> {
    const NEVER: [i64; 4] = [0, 0, i64::MAX, 0];
    // SAFETY: the first call makes a new descriptor, and the second reads one `itimerspec`.
    unsafe {
        let timer = HostFd::new(call!(__NR_timerfd_create, CLOCK_REALTIME, TFD_CLOEXEC | TFD_NONBLOCK)?);
        call!(__NR_timerfd_settime, timer.number(), TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET, NEVER.as_ptr(), 0)?;
        Ok(timer)
    }
}

/// Whether the time of day has been set since this was last asked of a descriptor from [`watch_for_steps`].
pub fn take_step(watch: &HostFd) -> bool {
    let mut count = 0u64;
    // SAFETY: the kernel writes at most eight bytes.
    unsafe { call!(__NR_read, watch.number(), &raw mut count, 8) == Err(ECANCELED) }
}
