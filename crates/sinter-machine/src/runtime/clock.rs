//! The host's clocks, in nanoseconds.

use core::arch::x86_64::_rdtsc;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use linux_raw_sys::general::{CLOCK_MONOTONIC, RUSAGE_THREAD, rusage};

use crate::errno::Result;
use crate::raw::{call, decode};
use crate::worker::{self, Worker};

/// How far behind the real clock [`rough`] may be.
pub const ROUGHNESS_NS: u64 = 2_000;
/// How many cycles [`rough`] extrapolates before it reads the real clock again.
const EXTRAPOLATED_CYCLES: u64 = 1 << 19;
const CALIBRATION_NS: u64 = 2_000_000;

static VDSO_CLOCK_GETTIME: AtomicUsize = AtomicUsize::new(0);
/// Nanoseconds for 2^24 cycles, or 0 until that is known.
static RATE: AtomicU64 = AtomicU64::new(0);
static ORIGIN: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Finds `clock_gettime` in the vDSO. Without one, clocks are read by syscall.
pub(crate) fn find_in_vdso() {
    VDSO_CLOCK_GETTIME.store(crate::vdso::clock_gettime().unwrap_or(0), Relaxed);
}

/// Reads any of the host's clocks.
#[inline]
pub fn read(clock: i32) -> Result<u64> {
    let mut time = [0u64; 2];
    // SAFETY: either way the kernel's code writes one `timespec`. The address is the vDSO's function of this type.
    unsafe {
        match VDSO_CLOCK_GETTIME.load(Relaxed) {
            0 => call!(__NR_clock_gettime, clock, time.as_mut_ptr())?,
            address => {
                let function = core::mem::transmute::<usize, extern "sysv64" fn(i32, *mut u64) -> i32>(address);
                decode(function(clock, time.as_mut_ptr()) as usize)?
            }
        };
    }
    Ok(time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1]))
}

/// The CPU time of the calling host thread. It is a host call, for the vDSO's own may be patched to enter the gate.
pub fn thread_cpu() -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: the kernel writes one `timespec`, and cannot fail for this clock.
    let _ = unsafe { call!(__NR_clock_gettime, linux_raw_sys::general::CLOCK_THREAD_CPUTIME_ID, time.as_mut_ptr()) };
    worker::current().recovery.cpu_ns(time[0] * 1_000_000_000 + time[1])
}

/// What the host has counted for the calling thread.
pub fn thread_usage() -> rusage {
    // SAFETY: zeroes must be valid for every field, and all are integers. The kernel writes one `rusage`, and cannot fail.
    unsafe {
        let mut usage: rusage = core::mem::zeroed();
        let _ = call!(__NR_getrusage, RUSAGE_THREAD, &raw mut usage);
        usage
    }
}

/// The monotonic clock, which all deadlines use.
#[inline]
pub fn now() -> u64 {
    read(CLOCK_MONOTONIC as i32).unwrap_or(0)
}

#[inline]
fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has the counter, and the monitor never asks the kernel to disable it.
    unsafe { _rdtsc() }
}

/// The monotonic clock to within a microsecond or so, for half the cost. It may step back by that much.
#[inline]
pub fn rough() -> u64 {
    let worker = worker::current();
    let (elapsed, rate) = (cycles().wrapping_sub(worker.clock_base[0].load(Relaxed)), RATE.load(Relaxed));
    if elapsed < EXTRAPOLATED_CYCLES && rate != 0 {
        worker.clock_base[1].load(Relaxed) + ((elapsed * rate) >> 24)
    } else {
        rebase(worker)
    }
}

#[cold]
fn rebase(worker: &Worker) -> u64 {
    let (before, time, after) = (cycles(), now(), cycles());
    // A pair of readings that the host interrupted is no base.
    if after.wrapping_sub(before) > 2000 {
        return time;
    }
    worker.clock_base[0].store(after, Relaxed);
    worker.clock_base[1].store(time, Relaxed);
    if RATE.load(Relaxed) == 0 {
        let [first_cycles, first_time] = ORIGIN.each_ref().map(|origin| origin.load(Relaxed));
        if first_time == 0 || first_cycles == 0 || after <= first_cycles {
            ORIGIN[0].store(after, Relaxed);
            ORIGIN[1].store(time, Relaxed);
        } else if time > first_time + CALIBRATION_NS {
            RATE.store(((u128::from(time - first_time) << 24) / u128::from(after - first_cycles)) as u64, Relaxed);
        }
    }
    time
}
