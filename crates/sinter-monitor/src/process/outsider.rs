//! Calls that a guest aims at a process outside the pod. Its stand-in makes those that need a right, since that is who
//! the guest is to the host.

use sinter_control::standin::{Request, Setting};
use sinter_machine::sys::process as host;

use super::Task;
use crate::abi::errno::ESRCH;
use crate::abi::{Pid, Result};
use crate::identity::Limit;
use crate::signal::Signal;

/// A host thread or process that a guest can name, and that is no part of the pod.
pub struct Outsider<'a> {
    task: &'a Task,
    id: Pid,
}

impl Task {
    /// Whatever an id names outside the pod. A container's ids mean nothing there.
    pub fn outsider(&self, id: Pid) -> Option<Outsider<'_>> {
        let pid_namespace = &self.process.pid_namespace;
        let is_foreign =
            id > 0 && id != self.caller.tid && !pid_namespace.is_nested && pid_namespace.process(id).is_err();
        // All spaces are in one process group.
        let exists =
            || !pid_namespace.has_just_lost(id) && host::group_of(id).is_ok_and(|it| host::group_of(0) != Ok(it));
        (is_foreign && exists()).then_some(Outsider { task: self, id })
    }
}

impl Outsider<'_> {
    fn ask_standin(&self, request: Request) -> Result<()> {
        self.task.process.standin.call(&self.task.caller.thread, request, &[]).map(drop)
    }

    /// One of its limits.
    pub fn limit(&self, resource: u32) -> Result<Limit> {
        super::mirror::host_limit(self.id, resource)
    }

    /// Changes one of its settings, if the guest may.
    pub fn change(&self, setting: Setting) -> Result<()> {
        self.ask_standin(Request::Impose(self.id, setting))
    }

    /// `tgkill`, or `tkill` without the `process`.
    pub fn signal_thread(&self, process: Option<Pid>, signal: Option<Signal>) -> Result<()> {
        if process.is_some_and(|pid| self.task.outsider(pid).is_none()) {
            return Err(ESRCH);
        }
        self.ask_standin(Request::KillThread { process, thread: self.id, signal: signal.map_or(0, Signal::number) })
    }
}
