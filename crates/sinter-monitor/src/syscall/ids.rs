//! The ids of processes, threads, groups and sessions.

use sinter_machine::sys::process as host;

use crate::abi::errno::ESRCH;
use crate::abi::{Address, Pid, Result};
use crate::process::{Process, Task};

pub(super) fn getpid(task: &mut Task) -> Result<Pid> {
    Ok(task.caller.pid)
}

pub(super) fn gettid(task: &mut Task) -> Result<Pid> {
    Ok(task.caller.tid)
}

pub(super) fn getppid(task: &mut Task) -> Result<Pid> {
    Ok(task.process.parent())
}

pub(super) fn set_tid_address(task: &mut Task, address: Address) -> Result<Pid> {
    task.clear_tid = address;
    Ok(task.caller.tid)
}

/// Asks a process of the pod, or else the host, whose pids mean the same unless the caller is in a container.
fn ask(task: &Task, pid: Pid, inside: fn(&Process) -> Pid, outside: fn(Pid) -> Result<Pid>) -> Result<Pid> {
    let pid_namespace = &task.process.pid_namespace;
    match pid_namespace.process(if pid == 0 { task.caller.pid } else { pid }) {
        Ok(process) => Ok(inside(&process)),
        Err(_) if !pid_namespace.is_nested && !pid_namespace.has_just_lost(pid) => outside(pid),
        Err(_) => Err(ESRCH),
    }
}

pub(super) fn getpgid(task: &mut Task, pid: Pid) -> Result<Pid> {
    ask(task, pid, Process::group, host::group_of)
}

pub(super) fn getpgrp(task: &mut Task) -> Result<Pid> {
    Ok(task.process.group())
}

pub(super) fn getsid(task: &mut Task, pid: Pid) -> Result<Pid> {
    ask(task, pid, Process::session, host::session_of)
}

pub(super) fn setpgid(task: &mut Task, pid: Pid, group: Pid) -> Result<()> {
    task.set_group(pid, group)
}

pub(super) fn setsid(task: &mut Task) -> Result<Pid> {
    task.start_session()
}
