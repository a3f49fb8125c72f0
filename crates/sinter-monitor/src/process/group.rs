//! Process groups, sessions and stopping. The stand-ins hold the real ones, so that terminals work.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::standin::Request;

use super::tree::Tree;
use super::{Change, PidNamespace, Process, Task};
use crate::abi::errno::{EACCES, EINVAL, EPERM, ESRCH};
use crate::abi::{Pid, Result};
use crate::signal::{SigInfo, Signal};

impl Tree {
    /// Whether a process has a parent that could continue its group.
    pub(super) fn is_tended(&self, member: &Process) -> bool {
        let is_related = || self.nodes.get(&member.pid).is_some_and(|node| node.relation.is_some());
        let is_tended_outside = || (member.is_root || is_related()) && member.session() != member.pid;
        self.parent_of(member.pid).map_or_else(is_tended_outside, |parent| parent.tends(member))
    }
}

impl PidNamespace {
    /// The processes of a group that are in the pod.
    pub fn group(&self, group: Pid) -> Vec<Arc<Process>> {
        self.tree.lock().group(group).map(|node| node.process.clone()).filter(|process| !process.is_away()).collect()
    }

    /// Whether no member of a group has a parent that could continue it. That is not known of a group with members
    /// outside the pod, nor of a root's parent, so those count as tended.
    pub fn is_orphaned(&self, group: Pid) -> bool {
        let tree = self.tree.lock();
        !tree.group(group).any(|node| !node.has_ended() && tree.is_tended(&node.process))
    }

    /// Hangs up a group that has a stopped member and nobody left to continue it, as POSIX asks.
    pub(super) fn hang_up_if_abandoned(&self, group: Pid) {
        if STOPS.load(Relaxed) == 0 || !self.is_orphaned(group) {
            return;
        }
        let members = self.group(group);
        if members.iter().any(|member| member.signals.is_stopped()) {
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
        if (signal == Signal::SIGSTOP || !self.pid_namespace.is_orphaned(self.group())) && self.signals.stop() {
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
        let mut tree = process.pid_namespace.tree.lock();
        process.session.store(process.pid, Relaxed);
        tree.set_group(process, process.pid);
        drop(tree);
        process.have_relative_look();
        Ok(process.pid)
    }

    /// `setpgid`.
    pub fn set_group(&self, pid: Pid, group: Pid) -> Result<()> {
        if group < 0 {
            return Err(EINVAL);
        }
        let own = &self.process;
        let target = if pid == 0 { own.clone() } else { own.pid_namespace.process_or_proxy(pid)? };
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
        let ask =
            |process: &Process, pid| process.standin.call(&self.caller.thread, Request::SetPgid { pid, group }, &[]);
        // The stand-in of a child in another domain is out of reach, but is a child of the caller's.
        ask(&target, 0).or_else(|errno| if errno == ESRCH { ask(own, target.pid) } else { Err(errno) })?;
        own.pid_namespace.tree.lock().set_group(&target, group);
        target.have_relative_look();
        Ok(())
    }
}
