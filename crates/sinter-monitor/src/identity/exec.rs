//! What an exec makes of credentials: execve(2) and capabilities(7).

use sinter_control::spawn::Capabilities;

use super::rules::{KEEP_CAPS, NO_ROOT};
use super::{Credentials, host};
use crate::abi::Result;
use crate::abi::errno::{EINVAL, EPERM};

/// What a program's file grants to whoever runs it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Grant {
    /// Its owner, if it is set-user-ID.
    pub user: Option<u32>,
    /// Its group, if it is set-group-ID.
    pub group: Option<u32>,
    /// Its capabilities.
    pub capabilities: Option<FileCapabilities>,
}

/// A file's `security.capability`.
#[derive(Clone, Copy, Debug, Default)]
pub struct FileCapabilities {
    permitted: u64,
    inheritable: u64,
    is_effective: bool,
}

impl FileCapabilities {
    /// Room for the attribute.
    pub const BYTES: usize = 24;

    /// `None` if the attribute is for the root of another user namespace, as the kernel's third revision is.
    pub fn parse(attribute: &[u8]) -> Result<Option<Self>> {
        let word = |index: usize| attribute.as_chunks().0.get(index).map_or(0, |word| u32::from_le_bytes(*word));
        let set = |index| (u64::from(word(index)) | u64::from(word(index + 2)) << 32) & host::bounding_and_known().1;
        match (word(0) >> 24, attribute.len()) {
            (1, 12) | (2, 20) => {
                Ok(Some(Self { permitted: set(1), inheritable: set(2), is_effective: word(0) & 1 != 0 }))
            }
            (3, Self::BYTES) => Ok(None),
            _ => Err(EINVAL.because("its file capabilities are malformed")),
        }
    }
}

impl Credentials {
    /// Whether Linux would give a program whose file grants so much anything that the monitor cannot.
    pub fn would_gain(&self, grant: Grant) -> bool {
        let rights = |new_privileges| {
            let capabilities = Capabilities { bounding: Some(self.bounding_set()), ..self.capabilities };
            let (new, _) = Self { new_privileges, capabilities, ..self.clone() }.after_exec(grant).ok()?;
            Some((new.user, new.group, new.capabilities.permitted))
        };
        self.gains_on_linux && rights(true) != rights(false)
    }

    /// As [`Self::after_exec`] under `no_new_privs`, but for this exec alone.
    pub fn after_exec_without_gain(&self, grant: Grant) -> Result<(Self, bool)> {
        let (new, is_secure) = self.changed(|it| it.new_privileges = false).after_exec(grant)?;
        Ok((new.changed(|it| it.new_privileges = self.new_privileges), is_secure))
    }

    /// What running a file that grants so much leaves, and whether the program must distrust its environment.
    pub fn after_exec(&self, grant: Grant) -> Result<(Self, bool)> {
        let (old, file) = (self.capabilities, grant.capabilities.unwrap_or_default());
        let user = grant.user.filter(|_| self.new_privileges).unwrap_or(self.user.effective);
        let group = grant.group.filter(|_| self.new_privileges).unwrap_or(self.group.effective);
        // Without a bounding set of its own a task has the pod's, which holds all that it is permitted.
        let bounding = old.bounding.unwrap_or(u64::MAX);
        let mut permitted = file.permitted & bounding | file.inheritable & old.inheritable;
        if file.is_effective && file.permitted & !permitted != 0 {
            return Err(EPERM.because("it needs capabilities that are outside the bounding set"));
        }
        // A set-user-ID-root file that has capabilities gives only those.
        let has_root = self.secure_bits & NO_ROOT == 0 && (grant.capabilities.is_none() || self.user.real == 0);
        if has_root && (self.user.real == 0 || user == 0) {
            permitted = bounding | old.inheritable;
        }
        if !self.new_privileges {
            permitted &= old.permitted;
        }
        let is_effective = file.is_effective || (has_root && user == 0);
        let changes_ids = (user, group) != (self.user.effective, self.group.effective);
        let ambient = if changes_ids || grant.capabilities.is_some() { 0 } else { old.ambient };
        let gains = self.user.real != 0 && (is_effective || permitted & !ambient != 0);
        let new = self.changed(|new| {
            (new.user, new.group) = ([self.user.real, user, user].into(), [self.group.real, group, group].into());
            let sets = &mut new.capabilities;
            (sets.ambient, sets.permitted) = (ambient, permitted | ambient);
            sets.effective = if is_effective { sets.permitted } else { ambient };
            new.secure_bits &= !KEEP_CAPS;
        });
        Ok((new, gains || changes_ids || (user, group) != (self.user.real, self.group.real)))
    }
}
