//! Telling a parent what became of its child, and waiting for that.

use alloc::sync::Arc;

use linux_raw_sys::general::{
    __WALL, __WCLONE, CLD_CONTINUED, CLD_EXITED, CLD_KILLED, CLD_STOPPED, SA_NOCLDSTOP, SA_NOCLDWAIT, WCONTINUED,
    WEXITED, WNOHANG, WNOWAIT, WSTOPPED,
};
use sinter_control::standin::Request;

use super::realm::{Node, Tree};
use super::{Process, Realm, Task, Usage};
use crate::abi::errno::ECHILD;
use crate::abi::{Events, NS_PER_SECOND, Pid, Result};
use crate::signal::{SigInfo, Signal};
use crate::wait::Until;

const CLOCK_TICK_NS: u64 = NS_PER_SECOND / 100;

/// What a parent can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    fn option(self) -> u32 {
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

impl Tree {
    /// Takes an ended process out of the tree. [`Process::depart`] must follow, once the tree is unlocked.
    fn uproot(&mut self, pid: Pid) {
        let Some(node) = self.nodes.remove(&pid) else { return };
        self.note_reaped(&node.process);
        if let Some(parent) = self.nodes.get_mut(&node.process.parent()).filter(|_| node.has_parent) {
            parent.children.remove(&pid);
        }
    }
}

impl Process {
    fn describe(&self, change: Change) -> SigInfo {
        let (code, status) = match change {
            Change::Ended(status) if status & 0x7f == 0 => (CLD_EXITED, status >> 8),
            Change::Ended(status) => (CLD_KILLED, status & 0x7f),
            Change::Stopped(signal) => (CLD_STOPPED, signal.number()),
            Change::Continued => (CLD_CONTINUED, Signal::SIGCONT.number()),
        };
        let uid = self.real_user();
        let mut info = SigInfo::sent(Signal::SIGCHLD, code as i32, self.pid, uid, status as u64);
        info.fields[2] = self.usage().cpu_ns / CLOCK_TICK_NS;
        info
    }

    /// Records a change for the parent, and tells it. A process that nobody will wait for is reaped as it ends.
    pub(super) fn report(&self, change: Change) {
        let mut tree = self.realm.tree.lock();
        let parent = tree.parent_of(self.pid).cloned();
        let Some(node) = tree.nodes.get_mut(&self.pid).filter(|node| core::ptr::eq(&*node.process, self)) else {
            return;
        };
        let ended = matches!(change, Change::Ended(_));
        // News of a stop or a continuation may have been overtaken by the other.
        if !ended && (node.has_ended() || (change != Change::Continued) != self.signals.is_stopped()) {
            return;
        }
        node.change = Some(change);
        let action = parent.as_ref().map(|parent| parent.signals.action(Signal::SIGCHLD)).unwrap_or_default();
        let signal = if ended { node.exit_signal } else { Some(Signal::SIGCHLD).filter(|_| !action.has(SA_NOCLDSTOP)) };
        let is_child_signal = signal == Some(Signal::SIGCHLD);
        let reaps = ended && (parent.is_none() || is_child_signal && (action.is_ignored() || action.has(SA_NOCLDWAIT)));
        if reaps {
            tree.uproot(self.pid);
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
        parent.inspect(|parent| parent.changes.wake(Events::IN));
        if reaps {
            self.depart(change);
        }
    }

    /// Gives back the pid of a process that has been reaped.
    fn depart(&self, change: Change) {
        self.standin.tell(Request::Exit(change.status()));
        self.ended.wake(Events::READABLE | Events::HUP);
        Realm::departures().wake(Events::READABLE);
    }

    /// A child that has changed as `options` asks. `ECHILD` if none could.
    fn find_changed(&self, tree: &Tree, whom: Whom, options: u32) -> Result<Option<(Arc<Self>, Change)>> {
        let children = &tree.nodes.get(&self.pid).ok_or(ECHILD)?.children;
        let pids = match whom {
            Whom::Pid(pid) => children.range(pid..=pid),
            _ => children.range(..),
        };
        let eligible = |node: &&Node| {
            let is_clone = node.exit_signal != Some(Signal::SIGCHLD);
            (options & __WALL != 0 || is_clone == (options & __WCLONE != 0))
                && !matches!(whom, Whom::Group(group) if node.process.group() != group)
                && (options & WEXITED != 0 || !node.has_ended())
        };
        let mut candidates = pids.filter_map(|pid| tree.nodes.get(pid)).filter(eligible).peekable();
        candidates.peek().ok_or(ECHILD)?;
        Ok(candidates.find_map(|node| {
            node.change.filter(|change| options & change.option() != 0).map(|change| (node.process.clone(), change))
        }))
    }

    fn try_wait(&self, whom: Whom, options: u32) -> Result<Option<Waited>> {
        let mut tree = self.realm.tree.lock();
        let Some((child, change)) = self.find_changed(&tree, whom, options)? else { return Ok(None) };
        let reaps = options & WNOWAIT == 0 && matches!(change, Change::Ended(_));
        if reaps {
            tree.uproot(child.pid);
        } else if options & WNOWAIT == 0 {
            tree.nodes.entry(child.pid).and_modify(|node| node.change = None);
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
        self.process.changes.wait(&self.caller.thread, Events::IN, Until::Signal, || attempt().transpose())?.map(Some)
    }
}
