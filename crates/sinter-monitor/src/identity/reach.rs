//! The rights that a task can still get, and giving a new monitor no more than those.

use alloc::vec::Vec;

use linux_raw_sys::general::{CAP_SETGID, CAP_SETUID};
use serde::{Deserialize, Serialize};
use sinter_machine::sys::identity as sys;

use super::{Credentials, Ids};
use crate::abi::Result;

/// The users, groups and capabilities that a task has or can take on. No exec adds to them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    /// In ascending order. `None` stands for all.
    users: Option<Vec<u32>>,
    /// The same for the group ids, and beside them the supplementary groups.
    groups: Option<[Vec<u32>; 2]>,
    capabilities: u64,
}

fn as_set(mut ids: Vec<u32>) -> Vec<u32> {
    ids.sort_unstable();
    ids.dedup();
    ids
}

impl Reach {
    fn new(user: Ids, group: Ids, groups: &[u32], capabilities: u64) -> Self {
        let lacks = |capability: u32| capabilities >> capability & 1 == 0;
        let held = |ids: Ids| as_set([ids.real, ids.effective, ids.saved, ids.filesystem].into());
        Self {
            users: lacks(CAP_SETUID).then(|| held(user)),
            groups: lacks(CAP_SETGID).then(|| [held(group), as_set(groups.into())]),
            capabilities,
        }
    }

    /// That of the calling host thread.
    pub fn of_host() -> Result<Self> {
        let ([users, groups], [_, permitted, _]) = (sys::all_ids()?, sys::capabilities(0)?);
        Ok(Self::new(users.into(), groups.into(), &sys::groups()?, permitted))
    }

    /// That of a task whose monitor has this one.
    pub fn of_task(&self, task: &Credentials) -> Self {
        Self::new(task.user, task.group, &task.groups, task.capabilities.permitted & self.capabilities)
    }

    /// The users. `None` stands for all.
    pub fn users(&self) -> Option<Vec<u32>> {
        self.users.clone()
    }

    /// The capabilities, as a mask.
    pub fn capabilities(&self) -> u64 {
        self.capabilities
    }

    /// Whether it holds all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let holds = |own: &Vec<u32>, theirs: &Vec<u32>| theirs.iter().all(|id| own.binary_search(id).is_ok());
        let users = self.users.as_ref().is_none_or(|own| other.users.as_ref().is_some_and(|theirs| holds(own, theirs)));
        let groups = self.groups.as_ref().is_none_or(|[ids, groups]| {
            other.groups.as_ref().is_some_and(|theirs| holds(ids, &theirs[0]) && holds(groups, &theirs[1]))
        });
        users && groups && other.capabilities & !self.capabilities == 0
    }
}

impl Credentials {
    /// Gives the calling host thread these ids and groups for good, and no capability that they do not permit. It must be
    /// the monitor's only thread, with all its capabilities in force.
    pub fn confine_host(&self) -> Result<()> {
        let [_, permitted, inheritable] = sys::capabilities(0)?;
        if as_set(sys::groups()?) != as_set(self.groups.clone()) {
            sys::set_groups(&self.groups)?;
        }
        sys::keep_capabilities()?;
        sys::set_all_ids(self.user.all(), self.group.all())?;
        let kept = permitted & self.capabilities.permitted;
        sys::set_capabilities([kept, kept, inheritable & self.capabilities.inheritable])
    }

    /// The same credentials, for a task that cannot leave for plain Linux.
    pub fn without_way_out(&self) -> Self {
        Self { gains_on_linux: false, ..self.clone() }
    }

    /// The same credentials, after they have come from another monitor.
    pub fn adopted(&self) -> Self {
        self.changed(|_| {})
    }
}
