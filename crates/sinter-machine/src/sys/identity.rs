//! The calling worker's own ids, groups and capabilities.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::_LINUX_CAPABILITY_VERSION_3;
use linux_raw_sys::prctl::{PR_CAPBSET_READ, PR_SET_KEEPCAPS};

use crate::Result;
use crate::raw::call;

const UNCHANGED: u32 = u32::MAX;

/// The effective user and group.
pub fn effective_ids() -> Result<(u32, u32)> {
    // SAFETY: the calls take no arguments.
    unsafe { Ok((call!(__NR_geteuid)? as u32, call!(__NR_getegid)? as u32)) }
}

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
    let (mut header, mut halves) = ([_LINUX_CAPABILITY_VERSION_3, tid as u32], [[0u32; 3]; 2]);
    // SAFETY: the kernel uses one header and, for this version, two sets of three words.
    unsafe { call!(__NR_capget, header.as_mut_ptr(), halves.as_mut_ptr()) }?;
    Ok(core::array::from_fn(|set| u64::from(halves[0][set]) | u64::from(halves[1][set]) << 32))
}

/// Sets the effective, permitted and inheritable capabilities.
pub fn set_capabilities(sets: [u64; 3]) -> Result<()> {
    let (mut header, halves) = ([_LINUX_CAPABILITY_VERSION_3, 0], [0, 32].map(|at| sets.map(|set| (set >> at) as u32)));
    // SAFETY: the kernel uses one header, and reads two sets of three words.
    unsafe { call!(__NR_capset, header.as_mut_ptr(), halves.as_ptr()) }.map(drop)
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
