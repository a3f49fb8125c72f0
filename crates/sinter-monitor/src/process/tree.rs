//! Who is whose child, thread and group in one pid namespace.
//!
//! Whatever an exit or a wait asks has an index here, so that neither looks at every process.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use super::domain::Relation;
use super::exit::INIT;
use super::{Change, Member, Process};
use crate::abi::errno::EAGAIN;
use crate::abi::{Pid, Result};
use crate::sched;
use crate::signal::Signal;

/// Above every pid that Linux gives, and within what a futex word and a clock's id hold of a thread.
const THREAD_IDS: Range<Pid> = 1 << 22..1 << 28;
/// The pod's first domain gives out those from here on. Each other one has a range of its own below.
const FIRST_DOMAINS_IDS: Pid = THREAD_IDS.end - (12 << 20);
const IDS_PER_DOMAIN: Pid = 1 << 15;
/// How many domains a pod can have at once, besides its first.
pub const MOST_DOMAINS: u32 = ((FIRST_DOMAINS_IDS - THREAD_IDS.start) / IDS_PER_DOMAIN) as u32;

/// How long the stand-in of a reaped process may take to be gone. Pids do not come round again so soon.
const LINGER_NS: u64 = 500_000_000;

/// A process's place in the tree.
pub(super) struct Node {
    pub(super) process: Arc<Process>,
    pub(super) children: BTreeSet<Pid>,
    /// The children that have a change, each behind the wait option that asks for it.
    pub(super) changed: BTreeSet<(u32, Pid)>,
    /// What its parent gets when it ends.
    pub(super) exit_signal: Option<Signal>,
    /// What its parent has yet to wait for.
    change: Option<Change>,
    /// Whether its parent is in the tree.
    has_parent: bool,
    /// For a proxy, what leads to the process. For any other, what leads to its parent in another domain.
    pub(super) relation: Option<Arc<Relation>>,
}

#[derive(Default)]
pub(super) struct Tree {
    pub(super) nodes: BTreeMap<Pid, Node>,
    pub(super) threads: BTreeMap<Pid, Arc<Member>>,
    /// The group and the pid of every node.
    groups: BTreeSet<(Pid, Pid)>,
    last_thread_id: Pid,
    /// The number of the domain that it is in.
    domain: u32,
    /// When each of the last processes was reaped, and its pid and group. Oldest first.
    reaped: VecDeque<(u64, [Pid; 2])>,
}

impl Node {
    pub(super) fn change(&self) -> Option<Change> {
        self.change
    }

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

    fn parent_node(&mut self, pid: Pid) -> Option<&mut Node> {
        let parent = self.parent_of(pid)?.pid;
        self.nodes.get_mut(&parent)
    }

    /// The members of a process group.
    pub(super) fn group(&self, group: Pid) -> impl Iterator<Item = &Node> {
        self.groups.range((group, Pid::MIN)..=(group, Pid::MAX)).filter_map(|(_, pid)| self.nodes.get(pid))
    }

    /// Adds a process. Returns the node of an earlier one with its pid, to be dropped once the tree is unlocked.
    pub(super) fn insert(&mut self, process: Arc<Process>, exit_signal: Option<Signal>) -> Option<Node> {
        let (pid, replaced) = (process.pid, self.remove(process.pid));
        let parent = self.nodes.get_mut(&process.parent()).filter(|parent| !process.is_root && !parent.has_ended());
        let has_parent = parent.map(|parent| parent.children.insert(pid)).is_some();
        self.groups.insert((process.group(), pid));
        let (children, changed) = Default::default();
        self.nodes
            .insert(pid, Node { process, children, changed, exit_signal, change: None, has_parent, relation: None });
        replaced
    }

    fn remove(&mut self, pid: Pid) -> Option<Node> {
        self.set_change(pid, None);
        if let Some(parent) = self.parent_node(pid) {
            parent.children.remove(&pid);
        }
        self.nodes.remove(&pid).inspect(|node| _ = self.groups.remove(&(node.process.group(), pid)))
    }

    /// Gives a process or a proxy its relation.
    pub(super) fn relate(&mut self, pid: Pid, relation: Arc<Relation>) {
        self.nodes
            .get_mut(&pid)
            .into_iter()
            .zip([relation])
            .for_each(|(node, relation)| node.relation = Some(relation));
    }

    /// Parts `pid` from its parent here. It stays if it is given a relation to one in another domain, and otherwise goes.
    pub(super) fn detach(&mut self, pid: Pid, relation: Option<Arc<Relation>>) {
        let Some(relation) = relation else { return drop(self.remove(pid)) };
        let end = self.nodes.get(&pid).and_then(|node| node.change.filter(|_| node.has_ended()));
        self.set_change(pid, None);
        self.parent_node(pid).map(|parent| parent.children.remove(&pid));
        if let Some(node) = self.nodes.get_mut(&pid) {
            (node.has_parent, node.change, node.relation) = (false, end, Some(relation));
        }
    }

    /// Takes out a process that has ended. The host may still have its stand-in.
    pub(super) fn reap(&mut self, pid: Pid) {
        let Some(node) = self.remove(pid) else { return };
        let now = sched::now();
        while self.reaped.pop_front_if(|(time, _)| *time + LINGER_NS < now).is_some() {}
        self.reaped.push_back((now, [pid, node.process.group()]));
    }

    /// The pid and the group of each process whose stand-in may be on its way out, the latest first.
    pub(super) fn just_reaped(&self) -> impl Iterator<Item = [Pid; 2]> {
        let now = sched::now();
        self.reaped.iter().rev().take_while(move |(time, _)| now <= time + LINGER_NS).map(|(_, ids)| *ids)
    }

    /// Sets what the parent of `pid` has yet to wait for.
    pub(super) fn set_change(&mut self, pid: Pid, change: Option<Change>) {
        let old = self.nodes.get_mut(&pid).and_then(|node| mem::replace(&mut node.change, change));
        if let Some(parent) = self.parent_node(pid) {
            old.inspect(|old| _ = parent.changed.remove(&(old.option(), pid)));
            parent.changed.extend(change.map(|change| (change.option(), pid)));
        }
    }

    /// Moves a process to another group.
    pub(super) fn set_group(&mut self, process: &Process, group: Pid) {
        if self.groups.remove(&(process.group.swap(group, Relaxed), process.pid)) {
            self.groups.insert((group, process.pid));
        }
    }

    /// Gives the children of `pid` to `heir`, or to nobody in the pod. Returns them, each with its change.
    pub(super) fn reparent(&mut self, pid: Pid, heir: Option<Pid>) -> Vec<(Arc<Process>, Option<Change>)> {
        let Some(node) = self.nodes.get_mut(&pid) else { return Vec::new() };
        let (children, changed) = (mem::take(&mut node.children), mem::take(&mut node.changed));
        if let Some(node) = heir.and_then(|heir| self.nodes.get_mut(&heir)) {
            node.children.extend(&children);
            node.changed.extend(changed);
        }
        let adopt = |pid| {
            let node = self.nodes.get_mut(&pid)?;
            node.process.parent.store(heir.unwrap_or(INIT), Relaxed);
            (node.has_parent, node.exit_signal) = (heir.is_some(), Some(Signal::SIGCHLD));
            let orphan = (node.process.clone(), node.change);
            if orphan.0.is_away() && !node.has_ended() {
                match heir {
                    Some(heir) => _ = node.relation.as_ref().inspect(|relation| relation.tell_adopted(heir)),
                    None => _ = self.remove(pid),
                }
            }
            Some(orphan)
        };
        children.into_iter().filter_map(adopt).collect()
    }

    /// Has later threads get the ids that are kept for the domain with this number.
    pub(super) fn use_thread_ids_of(&mut self, domain: u32) {
        self.domain = domain.min(MOST_DOMAINS);
    }

    fn thread_ids(&self) -> Range<Pid> {
        match FIRST_DOMAINS_IDS - self.domain as Pid * IDS_PER_DOMAIN {
            FIRST_DOMAINS_IDS => FIRST_DOMAINS_IDS..THREAD_IDS.end,
            start => start..start + IDS_PER_DOMAIN,
        }
    }

    /// Whether `tid` is among the ids that other domains give their threads.
    pub(super) fn is_other_domains(&self, tid: Pid) -> bool {
        THREAD_IDS.contains(&tid) && !self.thread_ids().contains(&tid)
    }

    pub(super) fn free_thread_id(&mut self) -> Result<Pid> {
        let ids = self.thread_ids();
        // A move to plain Linux looks for ids in registers and on stacks, where round numbers are common.
        let first = ids.start + ids.len() as Pid / 1021 * 631;
        let next = if ids.contains(&self.last_thread_id) { self.last_thread_id + 1 } else { first };
        let id = (next..ids.end).chain(ids.start..next).find(|id| !self.threads.contains_key(id));
        id.ok_or(EAGAIN).inspect(|&id| self.last_thread_id = id)
    }
}
