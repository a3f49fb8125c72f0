//! Facts and settings of the calling host process.

use linux_raw_sys::general::{F_DUPFD_CLOEXEC, RLIMIT_NOFILE, rlimit64};
use linux_raw_sys::prctl::{PR_SET_NO_NEW_PRIVS, PR_SET_TIMERSLACK};
use linux_raw_sys::system::sysinfo;

use crate::raw::{call, call_interruptibly};
use crate::{HostFd, Result};

/// The CPUs that the calling thread may run on, as a bit mask, and how many of its bytes the kernel uses.
pub fn affinity() -> Result<([u8; 128], usize)> {
    let mut mask = [0; 128];
    // SAFETY: the kernel writes at most the mask's length.
    let used = unsafe { call!(__NR_sched_getaffinity, 0, mask.len(), mask.as_mut_ptr()) }?;
    Ok((mask, used))
}

/// The CPUs that a host thread may run on.
pub fn affinity_of(tid: i32) -> Result<[u8; 128]> {
    let mut mask = [0; 128];
    // SAFETY: the kernel writes at most the mask's length.
    unsafe { call!(__NR_sched_getaffinity, tid, mask.len(), mask.as_mut_ptr()) }.map(|_| mask)
}

/// A pidfd for a host process.
pub fn open_pidfd(pid: i32) -> Result<HostFd> {
    // SAFETY: the call takes no pointers, and returns a new descriptor.
    unsafe { call!(__NR_pidfd_open, pid, 0).map(HostFd::new) }
}

/// The nice value of a host thread.
pub fn nice_of(tid: i32) -> Result<i32> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_getpriority, 0, tid) }.map(|priority| 20 - priority as i32)
}

/// Sets the nice value of every thread of every space, which are the caller's process group.
pub fn set_nice_of_spaces(nice: i32) -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_setpriority, linux_raw_sys::general::PRIO_PGRP, 0, nice) }.map(drop)
}

/// Sends a host process a SIGCONT with this `si_code`, which is negative.
pub fn resume(pid: i32, code: i32) -> Result<()> {
    const SIGCONT: i32 = linux_raw_sys::general::SIGCONT as i32;
    let mut info = [0i32; 32];
    info[..3].copy_from_slice(&[SIGCONT, 0, code]);
    // SAFETY: the kernel reads one `siginfo_t`, which is the 128 bytes of `info`.
    unsafe { call!(__NR_rt_sigqueueinfo, pid, SIGCONT, info.as_ptr()) }.map(drop)
}

/// Kills the caller's host process group: every space, and the standby.
pub fn kill_own_group() {
    // SAFETY: the call takes no pointers.
    let _ = unsafe { call!(__NR_kill, 0, linux_raw_sys::general::SIGKILL) };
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

/// Sets the name that the host's `ps` shows for the calling thread, and for all that it starts.
pub fn set_name(name: &core::ffi::CStr) -> Result<()> {
    // SAFETY: the kernel only reads the string.
    unsafe { call!(__NR_prctl, linux_raw_sys::prctl::PR_SET_NAME, name.as_ptr()) }.map(drop)
}

/// Sets how late the host may end the calling thread's sleeps. Threads and spaces started later inherit it.
pub fn set_timer_slack(nanoseconds: u64) -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_prctl, PR_SET_TIMERSLACK, nanoseconds) }.map(drop)
}

/// Raises the limit on host descriptors as far as it goes, and makes the table large enough for most pods.
/// Growing a table that threads share waits for an RCU grace period, so this is for the boot.
pub fn widen_descriptor_table() -> Result<()> {
    const EXPECTED: u64 = 1024;
    let mut limit = rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel uses one `rlimit64` in each call, and the duplicate is a new descriptor.
    unsafe {
        call!(__NR_prlimit64, 0, RLIMIT_NOFILE, 0, &raw mut limit)?;
        limit.rlim_cur = limit.rlim_max;
        super::fd::CAPACITY.store(limit.rlim_cur, core::sync::atomic::Ordering::Relaxed);
        call!(__NR_prlimit64, 0, RLIMIT_NOFILE, &raw const limit, 0)?;
        call!(__NR_fcntl, crate::boot::POD_SOCKET, F_DUPFD_CLOEXEC, EXPECTED.min(limit.rlim_cur) - 1)
            .map(HostFd::new)
            .map(drop)
    }
}

/// Fills `bytes` from the kernel's generator, and returns how many it filled.
pub fn random(bytes: &mut [u8], flags: u32) -> Result<usize> {
    // SAFETY: the kernel writes at most the slice's length.
    unsafe { call_interruptibly!(__NR_getrandom, bytes.as_mut_ptr(), bytes.len(), flags) }
}

/// Sets `no_new_privs` for the calling thread, and all that it starts.
pub fn forbid_new_privileges() -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) }.map(drop)
}

/// The process group of a host process.
pub fn group_of(pid: i32) -> Result<i32> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_getpgid, pid) }.map(|group| group as i32)
}

/// The first form of `struct sched_attr`, for a host thread.
pub fn scheduling_of(tid: i32) -> Result<[u64; 6]> {
    let mut words = [0; 6];
    // SAFETY: the kernel writes at most the size that it is given.
    unsafe { call!(__NR_sched_getattr, tid, words.as_mut_ptr(), size_of_val(&words), 0) }.map(|_| words)
}

/// The session of a host process.
pub fn session_of(pid: i32) -> Result<i32> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_getsid, pid) }.map(|session| session as i32)
}

/// The CPU and the NUMA node that the calling thread is on.
pub fn cpu_and_node() -> Result<[u32; 2]> {
    let (mut cpu, mut node) = (0u32, 0u32);
    // SAFETY: the kernel writes one word to each.
    unsafe { call!(__NR_getcpu, &raw mut cpu, &raw mut node) }.map(|_| [cpu, node])
}

/// `struct utsname`.
pub fn names() -> Result<[[u8; 65]; 6]> {
    let mut names = [[0; 65]; 6];
    // SAFETY: the array has the size of the struct.
    unsafe { call!(__NR_uname, names.as_mut_ptr()) }.map(|_| names)
}

/// The kernel's major and minor version.
pub fn kernel_version() -> (u32, u32) {
    let release = names().map_or([0; 65], |names| names[2]);
    let mut numbers = release.split(|byte| !byte.is_ascii_digit()).map(|digits| {
        digits.iter().fold(0u32, |number, digit| number.saturating_mul(10).saturating_add(u32::from(digit - b'0')))
    });
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// `struct sysinfo`.
pub fn system_info() -> Result<[u64; size_of::<sysinfo>() / 8]> {
    let mut info = [0; _];
    // SAFETY: the array has the size of the struct.
    unsafe { call!(__NR_sysinfo, info.as_mut_ptr()) }.map(|_| info)
}

/// Keeps the calling thread to the CPUs of a mask.
pub fn set_affinity(mask: &[u8; 128]) -> Result<()> {
    // SAFETY: the kernel reads at most the mask's length.
    unsafe { call!(__NR_sched_setaffinity, 0, mask.len(), mask.as_ptr()) }.map(drop)
}

/// The calling thread's nice value.
pub fn nice() -> i32 {
    // SAFETY: the call takes no pointers. For the caller itself it cannot fail.
    unsafe { call!(__NR_getpriority, 0, 0) }.map_or(0, |priority| 20 - priority as i32)
}

/// Asks for the shortest time slice, with which the calling thread preempts others when it wakes, or else for the usual
/// one. Linux before 6.12 ignores this, and then only decides for itself.
pub(crate) fn ask_for_short_slices(are_short: bool) {
    const KEEP_POLICY: u64 = linux_raw_sys::general::SCHED_FLAG_KEEP_POLICY as u64;
    let attributes: [u64; 6] = [48, KEEP_POLICY, u64::from(nice() as u32), u64::from(are_short) * 100_000, 0, 0];
    // SAFETY: the kernel reads one `sched_attr`, of the size in its first field.
    let _ = unsafe { call!(__NR_sched_setattr, 0, attributes.as_ptr(), 0) };
}
