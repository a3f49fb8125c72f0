//! ptrace(2). Only the kernel can trace, so the tracer and the process that it traces both move to plain Linux.

use alloc::sync::Arc;

use linux_raw_sys::ptrace::{PTRACE_ATTACH, PTRACE_SEIZE, PTRACE_TRACEME};
use sinter_control::pod::Question;

use super::after_leaving;
use super::peek::check_attach;
use crate::abi::errno::{EPERM, ERESTARTNOINTR, ESRCH};
use crate::abi::{Pid, Result};
use crate::native::{self, Role};
use crate::process::{Member, Task, domain};

fn leave_for_parent(task: &mut Task) -> Result<()> {
    let (process, pid) = (&task.process, task.process.parent());
    match process.pid_namespace.member(pid) {
        // A process must not decide where one with more rights runs.
        Ok(parent) if !task.member.may_inspect(&parent) => Err(EPERM.because("its parent has more rights")),
        Ok(_) if !process.is_child_of_first_thread() => {
            Err(EPERM.because("only the first thread of its parent could trace it there, and another has made it"))
        }
        Ok(parent) => native::leave_with_parent(task, &parent.process),
        Err(_) if domain::ask(&task.caller.thread, Question::Processes).pids.contains(&pid) => {
            Err(EPERM.because("its parent is in another domain"))
        }
        Err(_) => native::leave(task, Some(ERESTARTNOINTR), Role::Plain),
    }
}

/// Spares the tracer a move that would be of no use.
fn check_may_follow(target: &Member) -> Result<()> {
    if target.tid() != target.process.pid {
        return Err(EPERM.because("the thread would have another id there, so its process must be named first"));
    }
    target.process.check_may_resume()
}

pub(super) fn ptrace(task: &mut Task, request: usize, pid: Pid) -> Result<()> {
    match u32::try_from(request) {
        Ok(PTRACE_TRACEME) => {
            let left = leave_for_parent(task);
            Err(after_leaving(task, left, "ptrace", EPERM))
        }
        Ok(PTRACE_ATTACH | PTRACE_SEIZE) => {
            let target = task.process.pid_namespace.member(pid).ok();
            if let Some(target) = &target {
                if Arc::ptr_eq(&target.process, &task.process) {
                    return Err(EPERM);
                }
                check_attach(task, target)?;
            }
            // The target follows when the call is made again.
            let checked = target.as_deref().map_or(Ok(()), check_may_follow);
            let left = checked.and_then(|()| native::leave(task, Some(ERESTARTNOINTR), Role::Tracer));
            Err(after_leaving(task, left, "ptrace", EPERM))
        }
        _ => Err(ESRCH.because("the caller traces no process")),
    }
}
