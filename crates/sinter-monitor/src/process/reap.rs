//! Telling a parent what became of its child, and waiting for that.

use alloc::sync::Arc;

use linux_raw_sys::general::{
    __WALL, __WCLONE, CLD_CONTINUED, CLD_DUMPED, CLD_EXITED, CLD_KILLED, CLD_STOPPED, SA_NOCLDSTOP, SA_NOCLDWAIT,
    WCONTINUED, WEXITED, WNOHANG, WNOWAIT, WSTOPPED,
};
use serde::{Deserialize, Serialize};
use sinter_control::standin::Request;
use sinter_machine::Guard;

use super::tree::{Node, Tree};
use super::{Process, Task, Usage};
use crate::abi::errno::ECHILD;
use crate::abi::{Events, Pid, Result};
use crate::signal::{CORE_FLAG, SigInfo, Signal};
use crate::wait::Until;

/// What a parent can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// The child has ended with this wait status.
    Ended(i32),
    /// The child has stopped.
    Stopped(Signal),
    /// The child has been continued.
    Continued,
}

impl Change {
    /// The status that `wait4` gives.
    pub fn status(self) -> i32 {
        match self {
            Self::Ended(status) => status,
            Self::Stopped(signal) => signal.number() << 8 | 0x7f,
            Self::Continued => 0xffff,
        }
    }

    /// The option of `waitid` that asks for it.
    pub(super) fn option(self) -> u32 {
        match self {
            Self::Ended(_) => WEXITED,
            Self::Stopped(_) => WSTOPPED,
            Self::Continued => WCONTINUED,
        }
    }
}

/// Which children a wait is for.
#[derive(Clone, Copy, Debug)]
pub enum Whom {
    /// All.
    Any,
    /// The one with this pid.
    Pid(Pid),
    /// Those in this process group.
    Group(Pid),
}

/// What a wait found.
pub struct Waited {
    /// The child.
    pub pid: Pid,
    /// What became of it.
    pub change: Change,
    /// The same as a `SIGCHLD`.
    pub info: SigInfo,
    /// What it and its reaped children have used.
    pub usage: Usage,
}

impl Process {
    fn describe(&self, change: Change) -> SigInfo {
        let (code, status) = match change {
            Change::Ended(status) if status & 0x7f == 0 => (CLD_EXITED, status >> 8),
            Change::Ended(status) if status & CORE_FLAG != 0 => (CLD_DUMPED, status & 0x7f),
            Change::Ended(status) => (CLD_KILLED, status & 0x7f),
            Change::Stopped(signal) => (CLD_STOPPED, signal.number()),
            Change::Continued => (CLD_CONTINUED, Signal::SIGCONT.number()),
        };
        let uid = self.real_user();
        let mut info = SigInfo::sent(Signal::SIGCHLD, code as i32, self.pid, uid, status as u64);
        [info.fields[2], info.fields[3]] = self.usage().clock_ticks();
        info
    }

    /// Records a change for the parent, and tells it. A process that nobody will wait for is reaped as it ends.
    pub(super) fn report(&self, change: Change) {
        self.report_in(self.pid_namespace.tree.lock(), change);
    }

    pub(super) fn report_in(&self, mut tree: Guard<Tree>, change: Change) {
        let parent = tree.parent_of(self.pid).cloned();
        let Some(node) = tree.nodes.get(&self.pid).filter(|node| core::ptr::eq(&*node.process, self)) else {
            return;
        };
        let ended = matches!(change, Change::Ended(_));
        // News of a stop or a continuation may have been overtaken by the other.
        let is_stale = !self.is_away() && (change != Change::Continued) != self.signals.is_stopped();
        if !ended && (node.has_ended() || is_stale) {
            return;
        }
        let to_parent = node.relation.as_ref().filter(|_| !self.is_away());
        let has_parent = to_parent.inspect(|relation| relation.report(self, change)).is_some() || parent.is_some();
        let action = parent.as_ref().map(|parent| parent.signals.action(Signal::SIGCHLD)).unwrap_or_default();
        let signal = if ended { node.exit_signal } else { Some(Signal::SIGCHLD).filter(|_| !action.has(SA_NOCLDSTOP)) };
        let is_child_signal = signal == Some(Signal::SIGCHLD);
        let reaps = ended && (!has_parent || is_child_signal && (action.is_ignored() || action.has(SA_NOCLDWAIT)));
        if reaps {
            tree.reap(self.pid);
        } else {
            tree.set_change(self.pid, Some(change));
        }
        // The signal is queued before the tree is unlocked, so that whoever has waited finds it pending.
        if let (Some(parent), Some(signal)) = (&parent, signal.filter(|_| !(is_child_signal && action.is_ignored()))) {
            // A child's signal continues nobody, and is not refused.
            let _ = parent.signals.send(None, self.describe(change).with_signal(signal), u64::MAX);
        }
        drop(tree);
        if ended {
            self.ended.wake(Events::READABLE);
        }
        self.reports.wake(Events::IN);
        parent.inspect(|parent| parent.changes.wake(Events::IN));
        if reaps {
            self.depart(change);
        }
    }

    /// Gives back the pid of a process that has been reaped.
    fn depart(&self, change: Change) {
        self.standin.tell(Request::Exit(change.status()));
        self.ended.wake(Events::READABLE | Events::HUP);
        self.reports.wake(Events::IN);
        if !self.is_away() {
            super::domain::discount_resident();
        }
    }

    /// A child that has changed as `options` asks. `ECHILD` if none could.
    fn find_changed(&self, tree: &Tree, whom: Whom, options: u32) -> Result<Option<(Arc<Self>, Change)>> {
        let own = tree.nodes.get(&self.pid).ok_or(ECHILD)?;
        let (lowest, highest) = if let Whom::Pid(pid) = whom { (pid, pid) } else { (Pid::MIN, Pid::MAX) };
        let eligible = |node: &&Node| {
            let is_clone = node.exit_signal != Some(Signal::SIGCHLD);
            (options & __WALL != 0 || is_clone == (options & __WCLONE != 0))
                && !matches!(whom, Whom::Group(group) if node.process.group() != group)
                && (options & WEXITED != 0 || !node.has_ended())
        };
        let first_with = |option| {
            let changed = own.changed.range((option, lowest)..=(option, highest));
            changed.filter_map(|(_, pid)| tree.nodes.get(pid)).find(eligible)
        };
        let asked = [WEXITED, WSTOPPED, WCONTINUED].into_iter().filter(|option| options & option != 0);
        if let Some(node) = asked.filter_map(first_with).min_by_key(|node| node.process.pid) {
            return Ok(node.change().map(|change| (node.process.clone(), change)));
        }
        let mut children = own.children.range(lowest..=highest).filter_map(|pid| tree.nodes.get(pid));
        children.find(eligible).map(|_| None).ok_or(ECHILD)
    }

    fn try_wait(&self, whom: Whom, options: u32) -> Result<Option<Waited>> {
        let mut tree = self.pid_namespace.tree.lock();
        let Some((child, change)) = self.find_changed(&tree, whom, options)? else { return Ok(None) };
        let reaps = options & WNOWAIT == 0 && matches!(change, Change::Ended(_));
        if reaps {
            tree.reap(child.pid);
        } else if options & WNOWAIT == 0 {
            tree.set_change(child.pid, None);
        }
        drop(tree);
        let usage = child.usage() + child.children_usage();
        if reaps {
            let mut totals = self.usage.lock();
            totals[1] = totals[1] + usage;
            drop(totals);
            child.depart(change);
        }
        Ok(Some(Waited { pid: child.pid, change, info: child.describe(change), usage }))
    }
}

impl Task {
    /// Waits for a child to change, with `waitid`'s options. `None` if `WNOHANG` is given and none has.
    pub fn wait_for_child(&self, whom: Whom, options: u32) -> Result<Option<Waited>> {
        let attempt = || self.process.try_wait(whom, options);
        if options & WNOHANG != 0 {
            return attempt();
        }
        let child = if let Whom::Pid(pid) = whom { self.process.pid_namespace.process(pid).ok() } else { None };
        let queue = child.as_ref().map_or(&self.process.changes, |child| &child.reports);
        queue.wait(&self.caller.thread, Events::IN, Until::Signal, || attempt().transpose())?.map(Some)
    }
}
