//! Process groups, sessions and stopping. The stand-ins hold the real ones, so that terminals work.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::standin::Request;

use super::realm::Tree;
use super::{Change, Process, Realm, Task};
use crate::abi::errno::{EACCES, EINVAL, EPERM, ESRCH};
use crate::abi::{Pid, Result};
use crate::signal::{SigInfo, Signal};

impl Tree {
    /// Whether a process has a parent that could continue its group.
    pub(super) fn is_tended(&self, member: &Process) -> bool {
        let is_tended_outside = || member.is_root && member.session() != member.pid;
        self.parent_of(member.pid).map_or_else(is_tended_outside, |parent| parent.tends(member))
    }
}

impl Realm {
    /// The processes of a group that are in the pod.
    pub fn group(&self, group: Pid) -> Vec<Arc<Process>> {
        let tree = self.tree.lock();
        tree.nodes.values().map(|node| &node.process).filter(|process| process.group() == group).cloned().collect()
    }

    /// Whether no member of a group has a parent that could continue it. That is not known of a group with members
    /// outside the pod, nor of a root's parent, so those count as tended.
    pub fn is_orphaned(&self, group: Pid) -> bool {
        let tree = self.tree.lock();
        let mut members = tree.nodes.values().filter(|node| node.process.group() == group && !node.has_ended());
        !members.any(|node| tree.is_tended(&node.process))
    }

    /// Hangs up a group that has a stopped member and nobody left to continue it, as POSIX asks.
    pub(super) fn hang_up_if_abandoned(&self, group: Pid) {
        if STOPS.load(Relaxed) == 0 {
            return;
        }
        let members = self.group(group);
        if members.iter().any(|member| member.signals.is_stopped()) && self.is_orphaned(group) {
            for signal in [Signal::SIGHUP, Signal::SIGCONT] {
                members.iter().for_each(|member| member.notify(SigInfo::kernel(signal)));
            }
        }
    }
}

/// How often a process has stopped. In a pod where none has, no exit needs to look for stopped groups.
static STOPS: core::sync::atomic::AtomicU64 = core::sync::atomic::AtomicU64::new(0);

impl Process {
    /// Whether it is placed to control the job of `child`: in the same session, and another group.
    pub(super) fn tends(&self, child: &Self) -> bool {
        self.group() != child.group() && self.session() == child.session()
    }

    /// Carries out a stop signal's default action.
    pub fn stop(&self, signal: Signal) {
        if (signal == Signal::SIGSTOP || !self.realm.is_orphaned(self.group())) && self.signals.stop() {
            STOPS.fetch_add(1, Relaxed);
            self.report(Change::Stopped(signal));
            if self.is_root {
                self.standin.tell(Request::Stop(signal.number()));
                // A SIGCONT that came meanwhile may have tried to continue the stand-in too early.
                if !self.signals.is_stopped() {
                    self.standin.tell(Request::Ping);
                }
            }
        }
    }
}

impl Task {
    /// `setsid`.
    pub fn start_session(&self) -> Result<Pid> {
        let process = &self.process;
        process.standin.call(&self.caller.thread, Request::SetSid, &[])?;
        let _tree = process.realm.tree.lock();
        process.session.store(process.pid, Relaxed);
        process.group.store(process.pid, Relaxed);
        Ok(process.pid)
    }

    /// `setpgid`.
    pub fn set_group(&self, pid: Pid, group: Pid) -> Result<()> {
        if group < 0 {
            return Err(EINVAL);
        }
        let own = &self.process;
        let target = if pid == 0 { own.clone() } else { own.realm.process(pid)? };
        if pid != 0 && pid != target.pid {
            return Err(EINVAL.because("the id is a thread's"));
        }
        if target.pid != own.pid {
            match target.parent() == own.pid {
                false => return Err(ESRCH.because("the process is not the caller's child")),
                true if target.session() != own.session() => return Err(EPERM),
                true if target.has_called_exec.load(Relaxed) => return Err(EACCES),
                true => {}
            }
        }
        let group = if group == 0 { target.pid } else { group };
        target.standin.call(&self.caller.thread, Request::SetPgid { pid: 0, group }, &[])?;
        let _tree = own.realm.tree.lock();
        target.group.store(group, Relaxed);
        Ok(())
    }
}
