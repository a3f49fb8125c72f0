//! Waiting for this process's children.

use rustix::io::{Result, retry_on_intr};
use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid};

/// A child that has ended, stopped or been continued, if there is one now: its pid, its wait status, and its user time and
/// system time in microseconds with its largest resident set in KiB.
pub fn changed() -> Option<(i32, i32, [u64; 3])> {
    let (mut status, mut usage) = (0, [0u64; size_of::<libc::rusage>() / 8]);
    let options = (libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED) as usize;
    let arguments = [usize::MAX, &raw mut status as usize, options, usage.as_mut_ptr() as usize];
    // SAFETY: the kernel writes one `int` and one `rusage`, for which the pointers have room.
    let pid = unsafe { super::raw::syscall(libc::SYS_wait4, arguments) }.ok().filter(|&pid| pid != 0)?;
    let [user, user_part, system, system_part, peak, ..] = usage;
    let micros = |seconds: u64, part| seconds.saturating_mul(1_000_000).saturating_add(part);
    Some((pid as i32, status, [micros(user, user_part), micros(system, system_part), peak]))
}

/// `waitpid` for any child.
pub fn next(options: WaitOptions) -> Result<Option<(i32, i32)>> {
    Ok(retry_on_intr(|| wait(options))?.map(|(pid, status)| (pid.as_raw_pid(), status.as_raw())))
}

/// Whether there are any children, dead or alive.
pub fn exist() -> bool {
    waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).is_ok()
}

/// The same for those in a process group.
pub fn exist_in_group(group: i32) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    rustix::process::Pid::from_raw(group.max(0)).is_some_and(|group| waitid(WaitId::Pgid(Some(group)), options).is_ok())
}

/// Whether this wait status is that of a process that has ended.
pub fn has_ended(status: i32) -> bool {
    libc::WIFEXITED(status) || libc::WIFSIGNALED(status)
}

/// Whether `pid` is a child, dead or alive.
pub fn is_child(pid: i32) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    rustix::process::Pid::from_raw(pid.max(0)).is_some_and(|pid| waitid(WaitId::Pid(pid), options).is_ok())
}
