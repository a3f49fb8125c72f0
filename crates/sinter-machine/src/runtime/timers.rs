//! A worker's host timers. Each interrupts guest code as a kick does, and none interrupts a host call unasked.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI32, AtomicU64};

use linux_raw_sys::general::{
    CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID, SIG_BLOCK, SIG_UNBLOCK, SIGEV_THREAD_ID, TIMER_ABSTIME, sigevent,
};

use crate::errno::Result;
use crate::raw::call;
use crate::sys::timespec;
use crate::trap::{KICK, TICK};
use crate::worker;

/// A POSIX timer that signals the thread which made it. Only that thread's worker uses it.
pub(crate) struct Timer {
    id: AtomicI32,
    /// That thread's id, or 0. If the worker has another by now, the timer has gone with a process that was killed.
    tid: AtomicI32,
    /// The first expiry that was last asked for.
    first_ns: AtomicU64,
}

impl Timer {
    pub(crate) const fn new() -> Self {
        Self { id: AtomicI32::new(0), tid: AtomicI32::new(0), first_ns: AtomicU64::new(0) }
    }

    /// Forgets a timer that went with its process.
    pub(crate) fn forget(&self) {
        self.tid.store(0, Relaxed);
        self.first_ns.store(0, Relaxed);
    }

    fn exists(&self) -> bool {
        self.tid.load(Relaxed) == worker::current().tid.load(Relaxed)
    }

    /// Makes the timer unless it exists, and sets its period and its first expiry.
    fn set(&self, (clock, signal): (u32, u32), flags: u32, [period_ns, first_ns]: [u64; 2]) -> Result<()> {
        self.first_ns.store(first_ns, Relaxed);
        if !self.exists() {
            // SAFETY: all bytes of the value must be valid as zeroes. It holds only integers, pointers and an optional
            // function.
            let mut event: sigevent = unsafe { core::mem::zeroed() };
            let tid = worker::current().tid.load(Relaxed);
            (event.sigev_signo, event.sigev_notify, event._sigev_un._tid) =
                (signal as i32, SIGEV_THREAD_ID as i32, tid);
            // SAFETY: the pointers must suit the call. The kernel reads one `sigevent`, and writes one `int` to an atomic.
            unsafe { call!(__NR_timer_create, clock, &raw const event, self.id.as_ptr()) }?;
            self.tid.store(tid, Relaxed);
        }
        let setting = [timespec(period_ns), timespec(first_ns)];
        // SAFETY: the pointers must suit the call. The kernel reads one `itimerspec`, and writes nothing.
        unsafe { call!(__NR_timer_settime, self.id.load(Relaxed), flags, setting.as_ptr(), 0) }.map(drop)
    }

    pub(crate) fn delete(&self) {
        let existed = self.exists();
        self.forget();
        // SAFETY: the call must not touch Rust's memory, and takes no pointer. The timer is this value's own.
        let _ = existed.then(|| unsafe { call!(__NR_timer_delete, self.id.load(Relaxed)) });
    }

    /// A timer that kicks the caller soon, so that a host call which it is about to make ends if it sleeps.
    pub(crate) fn kicking() -> Result<Self> {
        const PERIOD_NS: u64 = 1_000_000;
        let timer = Self::new();
        timer.set((CLOCK_MONOTONIC, KICK), 0, [PERIOD_NS; 2]).map(|()| timer)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.delete();
    }
}

/// Interrupts the calling worker whenever it has used `period_ns` more of CPU time.
///
/// The kernel looks at such a timer in its own tick, and sends the signal only on the thread's way back to user space
/// (`CONFIG_POSIX_CPU_TIMERS_TASK_WORK`). So it costs no interrupt of its own, and never ends a host call.
pub fn start_tick(period_ns: u64) -> Result<()> {
    // A thread inherits its mask, and may have been started from inside a host call.
    hold_alarm(false);
    worker::current().tick.set((CLOCK_THREAD_CPUTIME_ID, TICK), 0, [period_ns; 2])
}

/// Interrupts the calling worker once, at this time of the monotonic clock.
pub fn set_alarm(time: u64) -> Result<()> {
    worker::current().alarm.set((CLOCK_MONOTONIC, TICK), TIMER_ABSTIME, [0, time])
}

/// Makes the calling worker's alarm wait, so that it cannot end a host call, or lets it ring again.
#[cold]
pub fn hold_alarm(is_held: bool) {
    let (how, mask) = (if is_held { SIG_BLOCK } else { SIG_UNBLOCK }, 1u64 << (TICK - 1));
    // SAFETY: the pointer must suit the call. The kernel reads one mask of eight bytes, so the call cannot fail.
    let _ = unsafe { call!(__NR_rt_sigprocmask, how, &raw const mask, 0, size_of_val(&mask)) };
}

/// Gives the calling worker's new thread the tick and the alarm that the one which was killed had.
pub(crate) fn renew() {
    let worker = worker::current();
    let [tick_ns, alarm_at] = [&worker.tick, &worker.alarm].map(|timer| timer.first_ns.load(Relaxed));
    // The scheduler does without a timer that the host refuses.
    let _ = (tick_ns != 0).then(|| start_tick(tick_ns));
    let _ = (alarm_at != 0).then(|| set_alarm(alarm_at));
}
