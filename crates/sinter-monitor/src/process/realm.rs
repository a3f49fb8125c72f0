//! The processes that see each other: those of one pid namespace.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ops::Range;

use sinter_machine::{Lock, Once};

use super::{Change, Member, Process};
use crate::abi::errno::{EAGAIN, ESRCH};
use crate::abi::{Pid, Result};
use crate::identity::Caller;
use crate::sched;
use crate::signal::Signal;
use crate::wait::WaitQueue;

/// Above every pid that Linux gives, and within what a futex word holds of its owner.
const THREAD_IDS: Range<Pid> = 1 << 22..1 << 28;

/// How long the stand-in of a reaped process may take to be gone. Pids do not come round again so soon.
const LINGER_NS: u64 = 500_000_000;

static REALMS: Lock<Vec<Weak<Realm>>> = Lock::new(Vec::new());

/// A process's place in the tree.
pub(super) struct Node {
    pub(super) process: Arc<Process>,
    pub(super) children: BTreeSet<Pid>,
    /// What its parent gets when it ends.
    pub(super) exit_signal: Option<Signal>,
    /// What its parent has yet to wait for.
    pub(super) change: Option<Change>,
    /// Whether its parent is in the tree.
    pub(super) has_parent: bool,
}

#[derive(Default)]
pub(super) struct Tree {
    pub(super) nodes: BTreeMap<Pid, Node>,
    pub(super) threads: BTreeMap<Pid, Arc<Member>>,
    last_thread_id: Pid,
    /// When each of the last processes was reaped, and its pid and group. Oldest first.
    reaped: VecDeque<(u64, [Pid; 2])>,
}

/// One view of pids.
pub struct Realm {
    /// Whether its pids are those of a container, and so mean nothing to a worker.
    pub is_nested: bool,
    pub(super) tree: Lock<Tree>,
}

/// Every process of the pod, those that have ended and are not yet reaped among them.
pub fn all() -> Vec<Arc<Process>> {
    let realms = REALMS.lock().clone();
    realms.iter().filter_map(Weak::upgrade).flat_map(|realm| realm.processes()).collect()
}

/// The task that a lower layer knows as `caller`.
pub fn member_of(caller: &Caller) -> Result<Arc<Member>> {
    let realms = REALMS.lock().clone();
    let mut namesakes = realms.iter().filter_map(|realm| realm.upgrade()?.member(caller.tid).ok());
    namesakes.find(|member| Arc::ptr_eq(&member.thread, &caller.thread)).ok_or(ESRCH)
}

impl Node {
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.change, Some(Change::Ended(_)))
    }
}

impl Tree {
    pub(super) fn process(&self, pid: Pid) -> Option<&Arc<Process>> {
        self.nodes.get(&pid).map(|node| &node.process)
    }

    /// The parent of `pid`, if it is in the pod.
    pub(super) fn parent_of(&self, pid: Pid) -> Option<&Arc<Process>> {
        self.nodes.get(&pid).filter(|node| node.has_parent).and_then(|node| self.process(node.process.parent()))
    }

    /// Notes that a process has been reaped, though the host may still have its stand-in.
    pub(super) fn note_reaped(&mut self, process: &Process) {
        let now = sched::now();
        while self.reaped.pop_front_if(|(time, _)| *time + LINGER_NS < now).is_some() {}
        self.reaped.push_back((now, [process.pid, process.group()]));
    }

    pub(super) fn free_thread_id(&mut self) -> Result<Pid> {
        let next = (self.last_thread_id + 1).max(THREAD_IDS.start);
        let id = (next..THREAD_IDS.end).chain(THREAD_IDS.start..next).find(|id| !self.threads.contains_key(id));
        id.ok_or(EAGAIN).inspect(|&id| self.last_thread_id = id)
    }
}

impl Realm {
    /// Woken as readable whenever a process of any realm is removed.
    pub fn departures() -> &'static WaitQueue {
        static DEPARTURES: WaitQueue = WaitQueue::new();
        &DEPARTURES
    }

    fn new(is_nested: bool) -> Arc<Self> {
        let (realm, mut realms) = (Arc::new(Self { is_nested, tree: Lock::default() }), REALMS.lock());
        realms.retain(|realm| realm.strong_count() != 0);
        realms.push(Arc::downgrade(&realm));
        realm
    }

    /// The realm of the pid namespace that the spaces are in.
    pub fn of_pod() -> Arc<Self> {
        static OF_POD: Once<Arc<Realm>> = Once::new();
        OF_POD.get_or_init(|| Self::new(false)).clone()
    }

    /// A realm for a container's pid namespace.
    pub fn nested() -> Arc<Self> {
        Self::new(true)
    }

    /// The process with this pid, or with a thread of this id.
    pub fn process(&self, pid: Pid) -> Result<Arc<Process>> {
        let tree = self.tree.lock();
        tree.process(pid).or_else(|| tree.threads.get(&pid).map(|member| &member.process)).cloned().ok_or(ESRCH)
    }

    /// Whether the host could know a pid, or a negated group, only from stand-ins that are on their way out.
    pub fn has_just_lost(&self, target: Pid) -> bool {
        let (tree, now) = (self.tree.lock(), sched::now());
        let mut recent = tree.reaped.iter().filter(|(time, _)| now <= time + LINGER_NS);
        let is_in_use = || tree.nodes.values().any(|node| -node.process.group() == target);
        recent.any(|&(_, [pid, group])| pid == target || -group == target) && !is_in_use()
    }

    /// The pids of the processes that were reaped last.
    pub fn last_reaped(&self) -> Vec<Pid> {
        self.tree.lock().reaped.iter().map(|&(_, [pid, _])| pid).collect()
    }

    /// The thread with this id.
    pub fn member(&self, tid: Pid) -> Result<Arc<Member>> {
        self.tree.lock().threads.get(&tid).cloned().ok_or(ESRCH)
    }

    /// Its processes, by pid.
    pub fn processes(&self) -> Vec<Arc<Process>> {
        self.tree.lock().nodes.values().map(|node| node.process.clone()).collect()
    }
}

impl Process {
    /// Its wait status, if it has ended and is not yet reaped.
    pub fn zombie_status(&self) -> Option<i32> {
        match self.realm.tree.lock().nodes.get(&self.pid).filter(|node| core::ptr::eq(&*node.process, self))?.change {
            Some(Change::Ended(status)) => Some(status),
            _ => None,
        }
    }

    /// Whether it has ended, reaped or not.
    pub fn has_ended(&self) -> bool {
        let tree = self.realm.tree.lock();
        tree.nodes.get(&self.pid).is_none_or(|node| !core::ptr::eq(&*node.process, self) || node.has_ended())
    }

    /// The pids of its children.
    pub fn children(&self) -> Vec<Pid> {
        self.realm
            .tree
            .lock()
            .nodes
            .get(&self.pid)
            .map(|node| node.children.iter().copied().collect())
            .unwrap_or_default()
    }
}
