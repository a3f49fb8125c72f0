//! The guest's limits and scheduling, as a stand-in shows them to tools outside the pod.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use sinter_control::standin::Setting;

use crate::sys::raw;

/// `fcntl`'s command that chooses the signal for `O_ASYNC` and `F_NOTIFY`.
pub const F_SETSIG: i32 = 10;
/// The `si_code` of the SIGIO that [`watch`] causes.
pub const POLL_MSG: i32 = 3;

/// Takes on a setting. Whoever changed the guest's may have had more rights than the guest, so this uses all that it has.
pub fn show(setting: Setting) -> Result<i32> {
    match apply(0, setting) {
        Err(Errno::PERM | Errno::ACCESS) => super::rights::with_all(None, || apply(0, setting)),
        outcome => outcome,
    }
}

/// Changes a setting of a process, or of this one for a `pid` of 0.
pub fn apply(pid: i32, setting: Setting) -> Result<i32> {
    let pid = pid as usize;
    match setting {
        Setting::Limit { resource, soft, hard } => {
            let limit = [soft, hard];
            // SAFETY: the kernel reads one `rlimit64`, which is the two words of `limit`, and writes nothing.
            unsafe { raw::syscall(libc::SYS_prlimit64, [pid, resource as usize, limit.as_ptr() as usize, 0]) }
        }
        Setting::Policy { kind, priority, resets_on_fork } => {
            let kind = kind as usize | if resets_on_fork { libc::SCHED_RESET_ON_FORK as usize } else { 0 };
            // SAFETY: the kernel reads one `sched_param`, which is the one integer `priority`.
            unsafe { raw::syscall(libc::SYS_sched_setscheduler, [pid, kind, &raw const priority as usize, 0]) }
        }
        // SAFETY: the call takes no pointer.
        Setting::Nice(nice) => unsafe {
            raw::syscall(libc::SYS_setpriority, [libc::PRIO_PROCESS as usize, pid, nice as usize, 0])
        },
        // SAFETY: the kernel reads at most the length of `mask`.
        Setting::Cpus(mask) => unsafe {
            raw::syscall(libc::SYS_sched_setaffinity, [pid, mask.len(), mask.as_ptr() as usize, 0])
        },
    }
    .map(|_| 0)
}

/// Has this process sent SIGIO whenever a file of its own in `/proc` is written, for as long as the result is open. That
/// is how a new `oom_score_adj` reaches a pod that sleeps. Unlike inotify, `F_NOTIFY` has no limit for each user.
pub fn watch() -> Result<OwnedFd> {
    const DN_MODIFY_MULTISHOT: usize = 0x8000_0002;
    let own = rustix::fs::open(c"/proc/self", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    for (command, value) in [(F_SETSIG, libc::SIGIO as usize), (libc::F_NOTIFY, DN_MODIFY_MULTISHOT)] {
        // SAFETY: both commands take an integer, and the descriptor is open.
        unsafe { raw::syscall(libc::SYS_fcntl, [own.as_raw_fd() as usize, command as usize, value, 0]) }?;
    }
    Ok(own)
}
