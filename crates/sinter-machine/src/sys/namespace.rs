//! The calling worker's IPC, UTS and cgroup namespaces, and the names that one of them holds.

use linux_raw_sys::general::{CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWUTS};

use crate::raw::{call, operations};
use crate::{HostFd, Result};

/// Moves the calling host thread into an IPC, a UTS and a cgroup namespace.
pub fn enter(namespaces: &[HostFd; 3]) -> Result<()> {
    operations!(__NR_setns, CLONE_NEWIPC, CLONE_NEWUTS, CLONE_NEWCGROUP);
    namespaces.iter().zip([CLONE_NEWIPC, CLONE_NEWUTS, CLONE_NEWCGROUP]).try_for_each(|(namespace, kind)| {
        // SAFETY: the call takes no pointers, and none of these kinds changes what an address or a descriptor means.
        unsafe { call!([__NR_setns], namespace.number(), kind) }.map(drop)
    })
}

/// `sethostname`.
pub fn set_host_name(name: &[u8]) -> Result<()> {
    // SAFETY: the kernel only reads the slice.
    unsafe { call!(__NR_sethostname, name.as_ptr(), name.len()) }.map(drop)
}

/// `setdomainname`.
pub fn set_domain_name(name: &[u8]) -> Result<()> {
    // SAFETY: the kernel only reads the slice.
    unsafe { call!(__NR_setdomainname, name.as_ptr(), name.len()) }.map(drop)
}
