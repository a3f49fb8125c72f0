//! The processes that see each other: those of one pid namespace.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use sinter_machine::{Lock, Once};

use super::tree::Tree;
use super::{Change, Member, Process};
use crate::abi::errno::ESRCH;
use crate::abi::{Pid, Result};
use crate::identity::Caller;
use crate::wait::WaitQueue;

static NAMESPACES: Lock<Vec<Weak<PidNamespace>>> = Lock::new(Vec::new());

/// One view of pids.
pub struct PidNamespace {
    /// Whether its pids are those of a container, and so mean nothing to a worker.
    pub is_nested: bool,
    pub(super) tree: Lock<Tree>,
}

/// Every process of the pod, those that have ended and are not yet reaped among them.
pub fn all() -> Vec<Arc<Process>> {
    let namespaces = NAMESPACES.lock().clone();
    namespaces.iter().filter_map(Weak::upgrade).flat_map(|pid_namespace| pid_namespace.processes()).collect()
}

/// The task that a lower layer knows as `caller`.
pub fn member_of(caller: &Caller) -> Result<Arc<Member>> {
    let namespaces = NAMESPACES.lock().clone();
    let mut namesakes = namespaces.iter().filter_map(|pid_namespace| pid_namespace.upgrade()?.member(caller.tid).ok());
    namesakes.find(|member| Arc::ptr_eq(&member.thread, &caller.thread)).ok_or(ESRCH)
}

impl PidNamespace {
    /// Woken as readable whenever a process of any pid namespace is removed.
    pub fn departures() -> &'static WaitQueue {
        static DEPARTURES: WaitQueue = WaitQueue::new();
        &DEPARTURES
    }

    fn new(is_nested: bool) -> Arc<Self> {
        let (pid_namespace, mut namespaces) = (Arc::new(Self { is_nested, tree: Lock::default() }), NAMESPACES.lock());
        namespaces.retain(|pid_namespace| pid_namespace.strong_count() != 0);
        namespaces.push(Arc::downgrade(&pid_namespace));
        pid_namespace
    }

    /// The pid namespace of the pid namespace that the spaces are in.
    pub fn of_pod() -> Arc<Self> {
        static OF_POD: Once<Arc<PidNamespace>> = Once::new();
        OF_POD.get_or_init(|| Self::new(false)).clone()
    }

    /// A pid namespace for a container's pid namespace.
    pub fn nested() -> Arc<Self> {
        Self::new(true)
    }

    /// The process with this pid, or with a thread of this id.
    pub fn process(&self, pid: Pid) -> Result<Arc<Process>> {
        self.process_or_proxy(pid).and_then(|process| if process.is_away() { Err(ESRCH) } else { Ok(process) })
    }

    /// The same, or else what stands for a child that runs in another domain.
    pub fn process_or_proxy(&self, pid: Pid) -> Result<Arc<Process>> {
        let tree = self.tree.lock();
        tree.process(pid).or_else(|| tree.threads.get(&pid).map(|member| &member.process)).cloned().ok_or(ESRCH)
    }

    /// Whether the host could know a pid, or a negated group, only from stand-ins that are on their way out.
    pub fn has_just_lost(&self, target: Pid) -> bool {
        let tree = self.tree.lock();
        tree.group(target.wrapping_neg()).next().is_none()
            && tree.just_reaped().any(|[pid, group]| pid == target || -group == target)
    }

    /// The thread with this id.
    pub fn member(&self, tid: Pid) -> Result<Arc<Member>> {
        self.tree.lock().threads.get(&tid).filter(|member| !member.process.is_away()).cloned().ok_or(ESRCH)
    }

    /// Its processes, by pid.
    pub fn processes(&self) -> Vec<Arc<Process>> {
        self.processes_and_proxies().into_iter().filter(|process| !process.is_away()).collect()
    }

    /// The same, with the children that run in other domains.
    pub fn processes_and_proxies(&self) -> Vec<Arc<Process>> {
        self.tree.lock().nodes.values().map(|node| node.process.clone()).collect()
    }
}

impl Process {
    /// Its wait status, if it has ended and is not yet reaped.
    pub fn zombie_status(&self) -> Option<i32> {
        match self
            .pid_namespace
            .tree
            .lock()
            .nodes
            .get(&self.pid)
            .filter(|node| core::ptr::eq(&*node.process, self))?
            .change()
        {
            Some(Change::Ended(status)) => Some(status),
            _ => None,
        }
    }

    /// Whether it has ended, reaped or not.
    pub fn has_ended(&self) -> bool {
        let tree = self.pid_namespace.tree.lock();
        tree.nodes.get(&self.pid).is_none_or(|node| !core::ptr::eq(&*node.process, self) || node.has_ended())
    }

    /// Whether its parent is in the pod.
    pub fn has_parent_in_pod(&self) -> bool {
        let tree = self.pid_namespace.tree.lock();
        tree.parent_of(self.pid).is_some() || tree.nodes.get(&self.pid).is_some_and(|node| node.relation.is_some())
    }

    /// The pids of its children.
    pub fn children(&self) -> Vec<Pid> {
        self.pid_namespace
            .tree
            .lock()
            .nodes
            .get(&self.pid)
            .map(|node| node.children.iter().copied().collect())
            .unwrap_or_default()
    }
}
