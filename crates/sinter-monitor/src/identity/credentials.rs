//! Users, groups and capabilities.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use sinter_control::spawn::{self, Capabilities};

use super::Namespaces;

/// The four user ids, or the four group ids, of a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    /// The real id.
    pub real: u32,
    /// The effective id.
    pub effective: u32,
    /// The saved id.
    pub saved: u32,
    /// The id for file access.
    pub filesystem: u32,
}

impl From<[u32; 3]> for Ids {
    fn from([real, effective, saved]: [u32; 3]) -> Self {
        Self { real, effective, saved, filesystem: effective }
    }
}

/// Who a task is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// Its user ids.
    pub user: Ids,
    /// Its group ids.
    pub group: Ids,
    /// Its supplementary groups.
    pub groups: Vec<u32>,
    /// Its capability sets.
    pub capabilities: Capabilities,
    /// Its `SECBIT_*` flags.
    pub secure_bits: u32,
    /// Whether the monitor may grant it privileges at an exec. Only containers can have this.
    pub new_privileges: bool,
    /// Whether a program that gains privileges is executed on plain Linux. With neither, it has `no_new_privs`.
    pub gains_on_linux: bool,
    /// The namespaces in which its host calls are made.
    #[serde(skip)]
    pub(super) namespaces: Namespaces,
    /// Stands for all of this that the host sees.
    #[serde(skip)]
    pub(super) token: u64,
}

impl Credentials {
    /// Those of a program that is started from outside the pod.
    pub fn new(
        spawn::Credentials { uids, gids, groups, capabilities }: spawn::Credentials,
        namespaces: Namespaces,
        new_privileges: bool,
    ) -> Self {
        let (user, group) = (uids.into(), gids.into());
        let new = Self {
            user,
            group,
            groups,
            capabilities,
            secure_bits: 0,
            new_privileges,
            gains_on_linux: false,
            namespaces,
            token: 0,
        };
        Self { token: super::host::token(&new), ..new }
    }

    /// `PR_GET_NO_NEW_PRIVS`.
    pub fn bars_privileges(&self) -> bool {
        !self.new_privileges && !self.gains_on_linux
    }

    /// Whether `other` has no user but this one's real user, and no group but its real group.
    pub fn has_only_ids_of(&self, other: &Self) -> bool {
        let only = |own: Ids, theirs: Ids| [theirs.real, theirs.effective, theirs.saved] == [own.real; 3];
        only(self.user, other.user) && only(self.group, other.group)
    }

    /// Whether a capability, one of `CAP_*`, is in force.
    pub fn has(&self, capability: u32) -> bool {
        self.capabilities.effective >> capability & 1 != 0
    }
}
