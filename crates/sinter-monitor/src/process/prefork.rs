//! Which copy a fork leaves in the home space.
//!
//! Usually the parent stays. But the master of a prefork server, or a server that is about to become a daemon, is idle
//! or gone after its fork, and the child does the talking. Such a parent moves to the new space, and the child stays.

use alloc::sync::Arc;
use core::mem;

use linux_raw_sys::net::{AF_INET, AF_INET6};
use serde::{Deserialize, Serialize};

use super::{Resources, Task};
use crate::abi::Result;
use crate::abi::errno::EINVAL;
use crate::net::Name;
use crate::sched;
use crate::space::{Apart, Residence};

/// How far a program has got with being a server. A fork's child starts where its parent is.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    /// It has no name that clients could know.
    #[default]
    Nameless,
    /// It has bound a socket to a name of its own choice.
    Named,
    /// It has then called `listen`.
    Listening,
    /// It takes its connections itself.
    Accepting,
}

impl Service {
    /// Notes a `bind`. A port that the kernel picks is known only to the program and those whom it tells.
    pub fn note_bind(&mut self, name: &Name) {
        let is_inet = matches!(name.family(), Some(AF_INET | AF_INET6));
        let is_chosen = name.as_bytes().get(2..4).is_some_and(|port| !is_inet || port != [0, 0]);
        if *self == Self::Nameless && is_chosen {
            *self = Self::Named;
        }
    }

    /// Notes a `listen`.
    pub fn note_listen(&mut self) {
        if *self == Self::Named {
            *self = Self::Listening;
        }
    }
}

impl Task {
    /// Gives the child of a `vfork` a copy of the memory, as if it had been forked, and lets its parent go on.
    pub fn end_vfork(&mut self) -> Result<()> {
        let Some(shared) = self.residence.as_ref().filter(|_| self.vfork.is_some()) else { return Ok(()) };
        let own = Arc::new(shared.fork()?);
        let resources = Resources::new(&self.caller.credentials, &self.files, &self.directories, &own);
        let outdated = mem::replace(&mut *self.member.resources.lock(), resources);
        let scheduler = own.space().scheduler();
        self.memory = own.memory().clone();
        drop((outdated, self.residence.replace(own)));
        sched::migrate(&self.caller.thread, scheduler);
        self.renew_tenancy();
        self.vfork = None;
        self.memory.drop_what_stays_behind()
    }

    /// Takes a copy of the task's memory in a new space, and returns the one that is to be its child's. If that is the
    /// original, the task is in the new space afterwards, and the caller must start the child.
    pub(super) fn choose_copy(&mut self, copy: Residence) -> Result<Arc<Residence>> {
        let own = self.residence.as_mut().ok_or(EINVAL)?;
        if self.service != Service::Listening || own.apart().is_some() || !self.memory.is_copied_whole() {
            return Ok(Arc::new(copy));
        }
        // Other threads hold the memory, and so does whoever is about to look into it. Under this lock none can begin to.
        let mut published = self.member.resources.lock();
        if Arc::strong_count(own) != 1 || Arc::weak_count(own) != 1 {
            return Ok(Arc::new(copy));
        }
        let original = mem::replace(own, Arc::new(copy.because(Apart::MadeWay)));
        let resources = Resources::new(&self.caller.credentials, &self.files, &self.directories, own);
        let outdated = mem::replace(&mut *published, resources);
        drop((published, outdated));
        self.memory = own.memory().clone();
        sched::migrate(&self.caller.thread, own.space().scheduler());
        self.renew_tenancy();
        Ok(original)
    }
}
