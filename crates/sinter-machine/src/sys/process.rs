//! Facts and settings of the calling host process.

use linux_raw_sys::general::{F_DUPFD_CLOEXEC, RLIMIT_NOFILE};
use linux_raw_sys::prctl::PR_SET_TIMERSLACK;

use crate::raw::{call, call_interruptibly};
use crate::{HostFd, Result};

/// The CPUs that the calling thread may run on, as a bit mask, and how many of its bytes the kernel uses.
pub fn affinity() -> Result<([u8; 128], usize)> {
    let mut mask = [0; 128];
    // SAFETY: the kernel writes at most the mask's length.
    let used = unsafe { call!(__NR_sched_getaffinity, 0, mask.len(), mask.as_mut_ptr()) }?;
    Ok((mask, used))
}

/// Kills the host process group that `leader` leads, which for the home space is every space.
pub fn kill_group(leader: i32) {
    // SAFETY: the call takes no pointers. A leader of 1 or less would name other processes, and is left out.
    let _ = (leader > 1).then(|| unsafe { call!(__NR_kill, -leader, linux_raw_sys::general::SIGKILL) });
}

/// Lets another host thread have this CPU, if one is waiting for it.
pub fn yield_cpu() {
    // SAFETY: the call takes no arguments.
    let _ = unsafe { call!(__NR_sched_yield) };
}

/// Leaves the launcher's session, so that a terminal's signals and job control do not touch the space.
pub fn start_session() -> Result<()> {
    // SAFETY: the call takes no arguments.
    unsafe { call!(__NR_setsid) }.map(drop)
}

/// Sets how late the host may end the calling thread's sleeps. Threads and spaces started later inherit it.
pub fn set_timer_slack(nanoseconds: u64) -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_prctl, PR_SET_TIMERSLACK, nanoseconds) }.map(drop)
}

/// Raises the limit on host descriptors as far as it goes, and makes the table large enough for `expected` of them.
/// Growing a table that threads share waits for an RCU grace period, so this is for the boot.
pub fn widen_descriptor_table(any: &HostFd, expected: u64) -> Result<()> {
    let mut limit = [0u64; 2];
    // SAFETY: the kernel uses one `rlimit64` in each call, and the duplicate is a new descriptor.
    unsafe {
        call!(__NR_prlimit64, 0, RLIMIT_NOFILE, 0, limit.as_mut_ptr())?;
        limit[0] = limit[1];
        call!(__NR_prlimit64, 0, RLIMIT_NOFILE, limit.as_ptr(), 0)?;
        call!(__NR_fcntl, any.number(), F_DUPFD_CLOEXEC, expected.min(limit[0]) - 1).map(HostFd::new).map(drop)
    }
}

/// Fills `bytes` from the kernel's generator, and returns how many it filled.
pub fn random(bytes: &mut [u8], flags: u32) -> Result<usize> {
    // SAFETY: the kernel writes at most the slice's length.
    unsafe { call_interruptibly!(__NR_getrandom, bytes.as_mut_ptr(), bytes.len(), flags) }
}
