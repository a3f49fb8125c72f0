//! ioprio_get(2) and ioprio_set(2). An I/O priority belongs to a host thread, so all guests have the pod's.

use sinter_machine::sys::io::{self, ONE_THREAD};

use super::{on_linux, unsupported};
use crate::abi::errno::{ENOSYS, ESRCH};
use crate::abi::{Pid, Result};
use crate::aio::Priority;
use crate::process::Task;

pub(super) fn ioprio_get(task: &mut Task, which: u32, who: Pid) -> Result<usize> {
    let is_guest = who == 0 || task.process.pid_namespace.member(who).is_ok();
    match which {
        ONE_THREAD if is_guest => io::priority(which, 0),
        ONE_THREAD => task.outsider(who).ok_or(ESRCH).and_then(|_| io::priority(which, who)),
        _ => Err(on_linux(task, "the I/O priority of a group or a user", ENOSYS)),
    }
    .map(usize::from)
}

pub(super) fn ioprio_set(task: &mut Task, which: u32, who: Pid, priority: u32) -> Result<()> {
    Priority(priority as u16).check(&task.caller)?;
    let is_own = who == 0 || task.process.pid_namespace.member(who).is_ok_and(|it| it.process.pid == task.caller.pid);
    Err(match which {
        ONE_THREAD if is_own => on_linux(task, "an I/O priority", ENOSYS),
        // From Linux the call would reach only stand-ins.
        _ => unsupported(task, "another process's I/O priority", ENOSYS),
    })
}
