//! The end of a task, and of its process.

use alloc::collections::BTreeSet;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Add as _;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::watch::Step;
use sinter_machine::Lock;

use super::quota::TASKS;
use super::remains::Remains;
use super::tree::Tree;
use super::{Change, Member, Process, Task, Usage};
use crate::abi::{Events, Pid};
use crate::observe;
use crate::signal::{SigInfo, Signal};
use crate::wait::Until;

/// The pid that a process has for its parent once it is an orphan.
pub(super) const INIT: Pid = 1;

static ENDED: Lock<Usage> = Lock::new(Usage::ZERO);

impl Usage {
    /// What all of the pod's threads that have ended have used.
    pub fn of_ended_threads() -> Self {
        *ENDED.lock()
    }
}

impl Task {
    /// Waits until the other threads of a process that is ending have gone.
    pub fn outlive_others(&self) {
        let alone = || (self.process.members.lock().len() == 1).then_some(());
        let _ = self.process.changes.wait(&self.caller.thread, Events::IN, Until::Done, alone);
    }

    /// Releases all that the task has, and ends its process if it was the last.
    pub(super) fn finish(mut self) {
        self.caller.signals.leave();
        self.leave_memory();
        self.settle_peak();
        let Self { context, files, directories, residence, vfork, member, exit_status, caller, .. } = self;
        Arc::into_inner(files).inspect(|last| last.close_where(|_, _| true));
        crate::net::bypass::proxy::frontend::settle();
        drop((context, directories, vfork, residence));
        member.thread.collect_usage();
        if member.tid() == member.process.pid {
            let remains = Remains::of(&member, caller.credentials.clone());
            let earlier = member.process.remains.lock().replace(remains);
            drop(earlier);
        }
        member.process.remove(&member, exit_status);
    }
}

impl Process {
    /// What its threads have used.
    pub fn usage(&self) -> Usage {
        let members = self.members.lock();
        members.values().map(|member| Usage::of(member)).fold(self.usage.lock()[0], Usage::add)
    }

    /// What its reaped children, and theirs, have used.
    pub fn children_usage(&self) -> Usage {
        self.usage.lock()[1]
    }

    fn remove(&self, member: &Arc<Member>, own_status: i32) {
        let mut tree = self.pid_namespace.tree.lock();
        let mut members = self.members.lock();
        tree.threads.remove(&member.tid());
        members.remove(&member.signals.serial);
        if !self.is_away() {
            let ended = self.usage.lock()[0] + Usage::of(member);
            self.usage.lock()[0] = ended;
        }
        let (left, heir) = (members.len(), members.values().next().cloned());
        drop(members);
        let heir = heir.filter(|_| member.has_children.load(Relaxed) && self.signals.exit_status().is_none());
        let bereft = heir.map(|heir| self.pass_children(&tree, member, &heir)).unwrap_or_default();
        drop(tree);
        bereft.iter().for_each(|child| child.mourn(self));
        let mut total = ENDED.lock();
        *total = *total + Usage::of(member);
        drop(total);
        member.leave_to_program();
        TASKS.fetch_sub(1, Relaxed);
        if left == 0 && self.is_away() {
            self.end_tenancy();
            super::domain::discount_resident();
        } else if left == 0 {
            self.aio.destroy_all(&member.thread);
            self.signals.end(own_status);
            self.end(self.signals.exit_status().unwrap_or(own_status));
        } else if left == 1 {
            self.changes.wake(Events::IN);
        }
    }

    /// Gives the children of a thread that has ended to another, and returns them.
    fn pass_children(&self, tree: &Tree, from: &Member, to: &Member) -> Vec<Arc<Self>> {
        to.has_children.store(true, Relaxed);
        let children = tree.nodes.get(&self.pid).into_iter().flat_map(|node| &node.children);
        let pass = |child: &&Arc<Self>| {
            child.creator.compare_exchange(from.signals.serial, to.signals.serial, Relaxed, Relaxed).is_ok()
        };
        children.filter_map(|&pid| tree.process(pid)).filter(pass).cloned().collect()
    }

    /// Sends it the signal that it has asked for at its parent's end, if any.
    fn mourn(&self, parent: &Self) {
        if let Ok(signal) = Signal::new(self.parent_death_signal.load(Relaxed)) {
            self.notify(SigInfo::user(signal, parent.pid, parent.real_user()));
        }
    }

    fn end(&self, status: i32) {
        self.settle_semaphores();
        self.end_timers();
        self.end_tenancy();
        observe::trace(self.pid, self.pid, Step::Ended(status));
        if self.pid == INIT && self.pid_namespace.is_nested {
            self.pid_namespace.processes().iter().for_each(|other| other.notify(SigInfo::kernel(Signal::SIGKILL)));
        }
        let orphans = self.give_up_children(&mut self.pid_namespace.tree.lock());
        for (orphan, change) in &orphans {
            match change {
                Some(change @ Change::Ended(_)) => orphan.report(*change),
                _ => orphan.mourn(self),
            }
        }
        // Only a group that this very exit leaves untended is hung up.
        let was_tended = self.pid_namespace.tree.lock().is_tended(self);
        self.report(Change::Ended(status));
        let tended = orphans.iter().map(|(orphan, _)| &**orphan).filter(|orphan| self.tends(orphan));
        let groups: BTreeSet<Pid> = tended.chain(was_tended.then_some(self)).map(Self::group).collect();
        groups.into_iter().for_each(|group| self.pid_namespace.hang_up_if_abandoned(group));
    }

    /// Gives its children to the nearest subreaper, if the pod has one for them. Returns them, with what they had not
    /// yet been waited for.
    fn give_up_children(&self, tree: &mut Tree) -> Vec<(Arc<Self>, Option<Change>)> {
        if tree.nodes.get(&self.pid).is_none_or(|node| node.children.is_empty()) {
            return Vec::new();
        }
        let ancestors = core::iter::successors(tree.parent_of(self.pid), |ancestor| tree.parent_of(ancestor.pid));
        let heir = ancestors
            .filter(|ancestor| ancestor.is_subreaper.load(Relaxed))
            .chain(tree.process(INIT))
            .find(|heir| heir.signals.exit_status().is_none())
            .map(|heir| heir.pid);
        let mut orphans = if heir.is_none() { tree.send_orphans_up(self.pid) } else { Vec::new() };
        orphans.extend(tree.reparent(self.pid, heir));
        orphans
    }
}
