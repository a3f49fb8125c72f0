//! ptrace(2). Only the kernel can trace, so the tracer and the process that it traces both move to plain Linux.

use alloc::sync::Arc;

use linux_raw_sys::ptrace::{PTRACE_ATTACH, PTRACE_SEIZE, PTRACE_TRACEME};
use sinter_control::pod::Question;

use super::after_leaving;
use super::peek::check_attach;
use crate::abi::errno::{EPERM, ESRCH};
use crate::abi::{Pid, Result};
use crate::native;
use crate::process::{Process, Task, domain};

/// The process with this pid, unless it is on plain Linux already.
fn find(task: &Task, pid: Pid) -> Result<Option<Arc<Process>>> {
    match task.process.pid_namespace.member(pid) {
        Ok(member) => Ok(Some(member.process.clone())),
        Err(_) if domain::ask(&task.caller.thread, Question::Processes).pids.contains(&pid) => {
            Err(EPERM.because("the other process is in another domain"))
        }
        Err(_) => Ok(None),
    }
}

pub(super) fn ptrace(task: &mut Task, request: usize, pid: Pid) -> Result<()> {
    let other = match u32::try_from(request) {
        Ok(PTRACE_TRACEME) => match task.process.pid_namespace.member(task.process.parent()) {
            // A process must not decide where one with more rights runs.
            Ok(parent) if !task.member.may_inspect(&parent) => Err(EPERM.because("its parent has more rights")),
            _ => find(task, task.process.parent()),
        },
        Ok(PTRACE_ATTACH | PTRACE_SEIZE) => {
            if let Ok(target) = task.process.pid_namespace.member(pid) {
                if Arc::ptr_eq(&target.process, &task.process) {
                    return Err(EPERM);
                }
                check_attach(task, &target)?;
            }
            find(task, pid)
        }
        _ => return Err(ESRCH.because("the caller traces no process")),
    };
    let left = other.and_then(|other| native::leave(task, other.as_ref()));
    Err(after_leaving(task, left, "ptrace", EPERM))
}
