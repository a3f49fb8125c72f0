//! Orphans whose nearest subreaper is in another domain. Each is passed up the relations until it gets there.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use sinter_control::spawn::Ids;
use sinter_machine::HostFd;
use sinter_machine::sys::{file, packet, process as host};

use super::Relation;
use super::parcel::Child;
use crate::abi::errno::{EPERM, ESRCH};
use crate::abi::{Pid, Result};
use crate::fs;
use crate::process::tree::Tree;
use crate::process::{Change, Process, Usage};
use crate::signal::Signal;

impl Tree {
    fn ancestry(&self, pid: Pid) -> impl Iterator<Item = &Arc<Process>> {
        core::iter::successors(self.process(pid), |process| self.parent_of(process.pid))
    }

    /// The nearest subreaper among `pid` and its ancestors, in whatever domain.
    pub(super) fn reaper_from(&self, pid: Pid) -> Option<Pid> {
        let own = self.ancestry(pid).find(|it| it.is_subreaper.load(Relaxed) && !it.is_away());
        own.map(|process| process.pid).or_else(|| self.way_up(pid).map(|(_, reaper)| reaper))
    }

    /// The relation by which the ancestors of `pid` leave this domain, if a subreaper lies beyond it, and that one's pid.
    fn way_up(&self, pid: Pid) -> Option<(Arc<Relation>, Pid)> {
        let top = self.ancestry(pid).last().filter(|top| !top.is_away())?;
        let reaper = Some(top.reaper_elsewhere.load(Relaxed)).filter(|&reaper| reaper != 0)?;
        Some((self.nodes.get(&top.pid)?.relation.clone()?, reaper))
    }

    /// Gives the children of `pid` to a subreaper in another domain, if there is one, and returns those that run here.
    pub(in crate::process) fn send_orphans_up(&mut self, pid: Pid) -> Vec<(Arc<Process>, Option<Change>)> {
        let Some((way, reaper)) = self.way_up(pid) else { return Vec::new() };
        let children = self.nodes.get(&pid).map(|node| node.children.clone()).unwrap_or_default();
        // One that cannot be sent stays a child of `pid`, and so becomes a plain orphan.
        let send = |child| {
            let node = self.nodes.get(&child)?;
            let (orphan, change) = (node.process.clone(), node.change());
            if orphan.is_away() {
                let relation = node.relation.clone()?;
                way.send_orphan(child, &file::duplicate(relation.socket()).ok()?).ok()?;
                relation.tell_adopted(reaper);
                self.detach(child, None);
                return None;
            }
            let (stays, goes) = packet::pair().ok()?;
            let relation = Relation::new(stays, &orphan).ok()?;
            way.send_orphan(child, &goes).ok()?;
            self.detach(child, Some(relation));
            orphan.parent.store(reaper, Relaxed);
            orphan.reaper_elsewhere.store(reaper, Relaxed);
            Some((orphan, change))
        };
        children.into_iter().filter_map(send).collect()
    }
}

impl Process {
    /// For a proxy: finds a parent for a descendant of its process, to which `socket` leads.
    pub(super) fn pass_orphan(&self, pid: Pid, socket: HostFd) -> Result<()> {
        // A subreaper may signal its children, so it must not be given one that the sender could not signal itself.
        let user = fs::user_of(pid)?;
        if ![0, user].contains(&self.real_user()) {
            return Err(EPERM);
        }
        let tree = self.pid_namespace.tree.lock();
        let is_heir = |it: &&Arc<Self>| it.is_subreaper.load(Relaxed) && it.signals.exit_status().is_none();
        let Some(heir) = tree.ancestry(self.pid).skip(1).find(is_heir).cloned() else {
            return tree.way_up(self.pid).ok_or(ESRCH)?.0.send_orphan(pid, &socket);
        };
        drop(tree);
        let ids = Ids { pid, parent: heir.pid, group: host::group_of(pid)?, session: host::session_of(pid)? };
        let (exit_signal, usage) = (Some(Signal::SIGCHLD), [Usage::ZERO; 2]);
        heir.adopt_away(Child { ids, user, exit_signal, change: None, usage, has_called_exec: true }, socket)
    }
}
