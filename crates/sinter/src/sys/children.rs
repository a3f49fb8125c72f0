//! Waiting for this process's children.

use rustix::io::{Result, retry_on_intr};
use rustix::process::{WaitId, WaitIdOptions, WaitOptions, wait, waitid};

/// The pid and wait status of a child that has ended, stopped or been continued, if there is one now.
pub fn changed() -> Option<(i32, i32)> {
    next(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED).ok()?
}

/// `waitpid` for any child.
pub fn next(options: WaitOptions) -> Result<Option<(i32, i32)>> {
    Ok(retry_on_intr(|| wait(options))?.map(|(pid, status)| (pid.as_raw_pid(), status.as_raw())))
}

/// Whether there are any children, dead or alive.
pub fn exist() -> bool {
    waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).is_ok()
}

/// Whether this wait status is that of a process that has ended.
pub fn has_ended(status: i32) -> bool {
    libc::WIFEXITED(status) || libc::WIFSIGNALED(status)
}
