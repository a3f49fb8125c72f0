//! The calling worker's own ids, groups and capabilities.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::{__user_cap_data_struct, __user_cap_header_struct, _LINUX_CAPABILITY_VERSION_3};
use linux_raw_sys::prctl::{PR_CAPBSET_READ, PR_SET_KEEPCAPS};
use sinter_seccomp::inherited::forbids;

use crate::Result;
use crate::raw::call;

const UNCHANGED: u32 = u32::MAX;

/// The supplementary groups.
pub fn groups() -> Result<Vec<u32>> {
    // SAFETY: the first call writes nothing, and the second at most the vector's length.
    unsafe {
        let mut groups = vec![0u32; call!(__NR_getgroups, 0, 0)?];
        if !groups.is_empty() {
            call!(__NR_getgroups, groups.len(), groups.as_mut_ptr())?;
        }
        Ok(groups)
    }
}

/// The effective, permitted and inheritable capabilities of the host thread `tid`, or of this one for 0.
pub fn capabilities(tid: i32) -> Result<[u64; 3]> {
    let mut header = __user_cap_header_struct { version: _LINUX_CAPABILITY_VERSION_3, pid: tid };
    let mut halves = [__user_cap_data_struct { effective: 0, permitted: 0, inheritable: 0 }; 2];
    // SAFETY: the kernel uses one header and, for this version, writes two halves.
    unsafe { call!(__NR_capget, &raw mut header, halves.as_mut_ptr()) }?;
    let [low, high] = halves.map(|half| [half.effective, half.permitted, half.inheritable].map(u64::from));
    Ok(core::array::from_fn(|set| low[set] | high[set] << 32))
}

/// Sets the effective, permitted and inheritable capabilities.
pub fn set_capabilities(sets: [u64; 3]) -> Result<()> {
    if forbids(linux_raw_sys::general::__NR_capset) && capabilities(0)? == sets {
        return Ok(());
    }
    let mut header = __user_cap_header_struct { version: _LINUX_CAPABILITY_VERSION_3, pid: 0 };
    let halves = [0, 32].map(|shift| {
        let [effective, permitted, inheritable] = sets.map(|set| (set >> shift) as u32);
        __user_cap_data_struct { effective, permitted, inheritable }
    });
    // SAFETY: the kernel uses one header and, for this version, reads two halves.
    unsafe { call!(__NR_capset, &raw mut header, halves.as_ptr()) }.map(drop)
}

/// Whether a capability is in the bounding set. `EINVAL` if the kernel has no such capability.
pub fn is_in_bounding_set(capability: u32) -> Result<bool> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_prctl, PR_CAPBSET_READ, capability) }.map(|answer| answer != 0)
}

/// Keeps the permitted capabilities through changes of user.
pub fn keep_capabilities() -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_prctl, PR_SET_KEEPCAPS, 1) }.map(drop)
}

/// Sets the supplementary groups.
pub fn set_groups(groups: &[u32]) -> Result<()> {
    // SAFETY: the kernel only reads the slice.
    unsafe { call!(__NR_setgroups, groups.len(), groups.as_ptr()) }.map(drop)
}

/// Sets the effective group and user, and those for file access with them. The real and saved ones stay.
pub fn set_effective_ids(user: u32, group: u32) -> Result<()> {
    // SAFETY: the calls take no pointers.
    unsafe {
        call!(__NR_setresgid, UNCHANGED, group, UNCHANGED)?;
        call!(__NR_setresuid, UNCHANGED, user, UNCHANGED).map(drop)
    }
}

/// Sets the user and group for file access, and returns whether the kernel took both.
pub fn set_file_ids(user: u32, group: u32) -> Result<bool> {
    // SAFETY: the calls take no pointers. Each returns the old id, and an impossible id changes nothing.
    unsafe {
        call!(__NR_setfsgid, group)?;
        call!(__NR_setfsuid, user)?;
        Ok(call!(__NR_setfsgid, UNCHANGED)? as u32 == group && call!(__NR_setfsuid, UNCHANGED)? as u32 == user)
    }
}

/// The real, effective and saved user, and the same three groups.
pub fn all_ids() -> Result<[[u32; 3]; 2]> {
    let mut ids = [[0u32; 3]; 2];
    let [users, groups] = ids.each_mut().map(|side| side.as_mut_ptr());
    // SAFETY: the kernel writes one id through each pointer, and each leads into its array of three.
    unsafe {
        call!(__NR_getresuid, users, users.add(1), users.add(2))?;
        call!(__NR_getresgid, groups, groups.add(1), groups.add(2))?;
    }
    Ok(ids)
}

/// Sets all of those.
pub fn set_all_ids(users: [u32; 3], groups: [u32; 3]) -> Result<()> {
    if forbids(linux_raw_sys::general::__NR_setresuid) && all_ids()? == [users, groups] {
        return Ok(());
    }
    // SAFETY: neither call takes a pointer.
    unsafe {
        call!(__NR_setresgid, groups[0], groups[1], groups[2])?;
        call!(__NR_setresuid, users[0], users[1], users[2]).map(drop)
    }
}

/// Says whether other processes of its user may look into the calling space, and into those that it forks.
pub fn set_dumpable(is_dumpable: bool) -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_prctl, linux_raw_sys::prctl::PR_SET_DUMPABLE, is_dumpable) }.map(drop)
}
