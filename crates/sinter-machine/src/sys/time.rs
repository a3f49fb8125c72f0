//! The host's clocks, beyond reading them.

use core::ptr;

use linux_raw_sys::general::{
    __kernel_timespec, CLOCK_REALTIME, TFD_CLOEXEC, TFD_NONBLOCK, TFD_TIMER_ABSTIME, TFD_TIMER_CANCEL_ON_SET,
};

use crate::errno::ECANCELED;
use crate::raw::call;
use crate::{HostFd, Result};

/// `clock_getres`.
pub fn resolution_ns(clock: u32) -> Result<u64> {
    let mut time = __kernel_timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes one `timespec`.
    unsafe { call!(__NR_clock_getres, clock, &raw mut time) }?;
    Ok(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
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

/// A timer's interval and its next expiry, each in seconds and nanoseconds: `struct itimerspec`.
pub type TimerSetting = [[i64; 2]; 2];

/// `timerfd_create`.
pub fn open_timer(clock: u32, flags: u32) -> Result<HostFd> {
    // SAFETY: the call takes no pointers, and returns a new descriptor.
    unsafe { call!(__NR_timerfd_create, clock, flags) }.map(HostFd::new)
}

/// `timerfd_settime`. Returns the old setting.
pub fn set_timer(timer: &HostFd, flags: u32, new: TimerSetting) -> Result<TimerSetting> {
    let mut old = TimerSetting::default();
    // SAFETY: the kernel reads one `itimerspec`, and writes one.
    unsafe { call!(__NR_timerfd_settime, timer.number(), flags, &raw const new, &raw mut old) }.map(|_| old)
}

/// `timerfd_gettime`.
pub fn timer_setting(timer: &HostFd) -> Result<TimerSetting> {
    let mut setting = TimerSetting::default();
    // SAFETY: the kernel writes one `itimerspec`.
    unsafe { call!(__NR_timerfd_gettime, timer.number(), &raw mut setting) }.map(|_| setting)
}

/// The ioctl that sets how many expirations a timerfd has to give.
pub const TFD_IOC_SET_TICKS: u32 = 0x4008_5400;

/// Makes that ioctl.
pub fn set_ticks(timer: &HostFd, count: u64) -> Result<()> {
    // SAFETY: the kernel reads eight bytes.
    unsafe { call!(__NR_ioctl, timer.number(), TFD_IOC_SET_TICKS, &raw const count) }.map(drop)
}

/// A descriptor that becomes readable whenever the time of day is set.
pub fn watch_for_steps() -> Result<HostFd> {
    let timer = open_timer(CLOCK_REALTIME, TFD_CLOEXEC | TFD_NONBLOCK)?;
    set_timer(&timer, TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET, [[0, 0], [i64::MAX, 0]]).map(|_| timer)
}

/// Whether the time of day has been set since this was last asked of a descriptor from [`watch_for_steps`].
pub fn take_step(watch: &HostFd) -> bool {
    let mut count = 0u64;
    // SAFETY: the kernel writes at most eight bytes.
    unsafe { call!(__NR_read, watch.number(), &raw mut count, 8) == Err(ECANCELED) }
}
