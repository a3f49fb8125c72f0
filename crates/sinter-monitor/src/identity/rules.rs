//! Who may change credentials to what: credentials(7) and capabilities(7).
//!
//! Each change returns new credentials. Those for users and for groups differ only in their [`Side`].

use alloc::vec::Vec;

use linux_raw_sys::general::{
    CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_FOWNER, CAP_FSETID, CAP_LINUX_IMMUTABLE, CAP_MAC_OVERRIDE,
    CAP_MKNOD, CAP_SETGID, CAP_SETPCAP, CAP_SETUID,
};

use super::{Credentials, Ids, host};
use crate::abi::Result;
use crate::abi::errno::{EINVAL, EPERM};

/// In the place of an id: leave it as it is.
const KEEP: u32 = u32::MAX;

/// `SECBIT_NOROOT`.
pub const NO_ROOT: u32 = 1 << 0;
const NO_SETUID_FIXUP: u32 = 1 << 2;
pub(super) const KEEP_CAPS: u32 = 1 << 4;
const NO_AMBIENT_RAISE: u32 = 1 << 6;
/// Each of the secure bits is followed by its lock.
const SECURE_BITS: u32 = NO_ROOT | NO_SETUID_FIXUP | KEEP_CAPS | NO_AMBIENT_RAISE;

/// The capabilities that follow the user for file access.
const FILE_CAPABILITIES: u64 = 1 << CAP_CHOWN
    | 1 << CAP_DAC_OVERRIDE
    | 1 << CAP_DAC_READ_SEARCH
    | 1 << CAP_FOWNER
    | 1 << CAP_FSETID
    | 1 << CAP_LINUX_IMMUTABLE
    | 1 << CAP_MAC_OVERRIDE
    | 1 << CAP_MKNOD;

/// Whether a call is about users or groups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// The user ids.
    User,
    /// The group ids.
    Group,
}

fn permit(allowed: bool) -> Result<()> {
    if allowed { Ok(()) } else { Err(EPERM) }
}

fn or_keep(id: u32, old: u32) -> u32 {
    if id == KEEP { old } else { id }
}

/// The bit of a capability that the kernel knows.
fn bit(capability: usize) -> Result<u64> {
    let bit = if capability < 64 { 1 << capability & host::bounding_and_known().1 } else { 0 };
    if bit == 0 { Err(EINVAL.because("there is no such capability")) } else { Ok(bit) }
}

impl Ids {
    /// The real, effective and saved id.
    pub fn all(self) -> [u32; 3] {
        [self.real, self.effective, self.saved]
    }
}

impl Credentials {
    pub(super) fn changed(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut new = self.clone();
        change(&mut new);
        new.token = host::token(&new);
        new
    }

    /// The ids of one side.
    pub fn ids(&self, side: Side) -> Ids {
        if side == Side::User { self.user } else { self.group }
    }

    fn may_set(&self, side: Side) -> bool {
        self.has(if side == Side::User { CAP_SETUID } else { CAP_SETGID })
    }

    fn with_ids(&self, side: Side, ids: [u32; 3]) -> Self {
        self.changed(|new| match side {
            Side::Group => new.group = ids.into(),
            Side::User => {
                new.user = ids.into();
                new.follow_user(self.user);
            }
        })
    }

    /// Linux's `cap_emulate_setxuid`.
    fn follow_user(&mut self, old: Ids) {
        if self.secure_bits & NO_SETUID_FIXUP != 0 {
            return;
        }
        let sets = &mut self.capabilities;
        if old.all().contains(&0) && !self.user.all().contains(&0) {
            sets.ambient = 0;
            if self.secure_bits & KEEP_CAPS == 0 {
                (sets.permitted, sets.effective) = (0, 0);
            }
        }
        match (old.effective, self.user.effective) {
            (0, 1..) => sets.effective = 0,
            (1.., 0) => sets.effective = sets.permitted,
            _ => {}
        }
    }

    /// `setuid` or `setgid`.
    pub fn with_id(&self, side: Side, id: u32) -> Result<Self> {
        let old = self.ids(side);
        match id {
            KEEP => Err(EINVAL),
            _ if self.may_set(side) => Ok(self.with_ids(side, [id; 3])),
            _ => permit(id == old.real || id == old.saved).map(|()| self.with_ids(side, [old.real, id, old.saved])),
        }
    }

    /// `setreuid` or `setregid`.
    pub fn with_two_ids(&self, side: Side, real: u32, effective: u32) -> Result<Self> {
        let old = self.ids(side);
        let (new_real, new_effective) = (or_keep(real, old.real), or_keep(effective, old.effective));
        permit(self.may_set(side) || (old.all()[..2].contains(&new_real) && old.all().contains(&new_effective)))?;
        let saves = real != KEEP || (effective != KEEP && effective != old.real);
        Ok(self.with_ids(side, [new_real, new_effective, if saves { new_effective } else { old.saved }]))
    }

    /// `setresuid` or `setresgid`.
    pub fn with_three_ids(&self, side: Side, ids: [u32; 3]) -> Result<Self> {
        let old = self.ids(side).all();
        if ids == [KEEP; 3] {
            return Ok(self.clone());
        }
        let ids: [u32; 3] = core::array::from_fn(|index| or_keep(ids[index], old[index]));
        permit(self.may_set(side) || ids.iter().all(|id| old.contains(id))).map(|()| self.with_ids(side, ids))
    }

    /// `setfsuid` or `setfsgid`.
    pub fn with_filesystem_id(&self, side: Side, id: u32) -> Result<Self> {
        let old = self.ids(side);
        permit(id != KEEP && (self.may_set(side) || old.all().contains(&id)))?;
        Ok(self.changed(|new| {
            if side == Side::Group {
                return new.group.filesystem = id;
            }
            new.user.filesystem = id;
            match (old.filesystem, id) {
                _ if self.secure_bits & NO_SETUID_FIXUP != 0 => {}
                (0, 1..) => new.capabilities.effective &= !FILE_CAPABILITIES,
                (1.., 0) => new.capabilities.effective |= new.capabilities.permitted & FILE_CAPABILITIES,
                _ => {}
            }
        }))
    }

    /// `setgroups`.
    pub fn with_groups(&self, mut groups: Vec<u32>) -> Result<Self> {
        permit(self.has(CAP_SETGID))?;
        groups.sort_unstable();
        Ok(self.changed(|new| new.groups = groups))
    }

    /// The bounding set.
    pub fn bounding_set(&self) -> u64 {
        self.capabilities.bounding.unwrap_or_else(|| host::bounding_and_known().0)
    }

    /// `capset`.
    pub fn with_capabilities(&self, sets: [u64; 3]) -> Result<Self> {
        let [effective, permitted, inheritable] = sets.map(|set| set & host::bounding_and_known().1);
        let old = self.capabilities;
        let gained = inheritable & !old.inheritable;
        permit(gained & !self.bounding_set() == 0 && (self.has(CAP_SETPCAP) || gained & !old.permitted == 0))?;
        permit(permitted & !old.permitted == 0 && effective & !permitted == 0)?;
        Ok(self.changed(|Self { capabilities: sets, .. }| {
            (sets.effective, sets.permitted, sets.inheritable) = (effective, permitted, inheritable);
            sets.ambient &= permitted & inheritable;
        }))
    }

    /// `PR_CAPBSET_READ`.
    pub fn is_bounded_to(&self, capability: usize) -> Result<bool> {
        Ok(self.bounding_set() & bit(capability)? != 0)
    }

    /// `PR_CAPBSET_DROP`.
    pub fn without_bounding(&self, capability: usize) -> Result<Self> {
        permit(self.has(CAP_SETPCAP))?;
        let bounding = self.bounding_set() & !bit(capability)?;
        Ok(self.changed(|new| new.capabilities.bounding = Some(bounding)))
    }

    /// `PR_CAP_AMBIENT_IS_SET`.
    pub fn has_ambient(&self, capability: usize) -> Result<bool> {
        Ok(self.capabilities.ambient & bit(capability)? != 0)
    }

    /// `PR_CAP_AMBIENT_RAISE`.
    pub fn with_ambient(&self, capability: usize) -> Result<Self> {
        let (bit, sets) = (bit(capability)?, self.capabilities);
        permit(sets.permitted & sets.inheritable & bit != 0 && self.secure_bits & NO_AMBIENT_RAISE == 0)?;
        Ok(self.changed(|new| new.capabilities.ambient |= bit))
    }

    /// `PR_CAP_AMBIENT_LOWER`, or `PR_CAP_AMBIENT_CLEAR_ALL` for `None`.
    pub fn without_ambient(&self, capability: Option<usize>) -> Result<Self> {
        let bits = capability.map_or(Ok(u64::MAX), bit)?;
        Ok(self.changed(|new| new.capabilities.ambient &= !bits))
    }

    /// `PR_SET_SECUREBITS`.
    pub fn with_secure_bits(&self, bits: usize) -> Result<Self> {
        let locks = self.secure_bits & SECURE_BITS << 1;
        permit(self.has(CAP_SETPCAP) && bits & !(SECURE_BITS | SECURE_BITS << 1) as usize == 0)?;
        permit((self.secure_bits ^ bits as u32) & (locks | locks >> 1) == 0)?;
        Ok(self.changed(|new| new.secure_bits = bits as u32))
    }

    /// `PR_GET_KEEPCAPS`.
    pub fn keeps_capabilities(&self) -> bool {
        self.secure_bits & KEEP_CAPS != 0
    }

    /// `PR_SET_KEEPCAPS`.
    pub fn keeping_capabilities(&self, keep: bool) -> Result<Self> {
        permit(self.secure_bits & KEEP_CAPS << 1 == 0)?;
        Ok(self.changed(|new| new.secure_bits = new.secure_bits & !KEEP_CAPS | if keep { KEEP_CAPS } else { 0 }))
    }

    /// `PR_SET_NO_NEW_PRIVS`.
    pub fn without_new_privileges(&self) -> Self {
        self.changed(|new| (new.new_privileges, new.gains_on_linux) = (false, false))
    }

    /// Those that `access` checks with, if they differ from these: the real ids stand for the effective ones.
    pub fn for_access(&self) -> Option<Self> {
        let effective = match self.user.real {
            _ if self.secure_bits & NO_SETUID_FIXUP != 0 => self.capabilities.effective,
            0 => self.capabilities.permitted,
            _ => 0,
        };
        let same_ids = self.user.real == self.user.filesystem && self.group.real == self.group.filesystem;
        (!same_ids || effective != self.capabilities.effective).then(|| {
            self.changed(|new| {
                (new.user.filesystem, new.group.filesystem) = (self.user.real, self.group.real);
                new.capabilities.effective = effective;
            })
        })
    }
}
