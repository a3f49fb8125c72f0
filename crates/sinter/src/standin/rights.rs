//! A stand-in's ids and capabilities, which follow its guest's.
//!
//! A stand-in keeps its permitted capabilities for the guest's next change, until the guest moves to a domain of its own.
//! Then it gives them up for good. The supervisor alone keeps them, to end the pod, but uses them for no request again.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};

use rustix::io::{Errno, Result};
use rustix::process::{DumpableBehavior, Gid, Uid, getegid, geteuid, getgid, getpid, getuid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitiesSecureBits as SecureBits, CapabilitySet, CapabilitySets, capabilities, capabilities_secure_bits,
    capability_is_in_bounding_set, clear_ambient_capability_set, configure_capability_in_ambient_set,
    remove_capability_from_bounding_set, set_capabilities_secure_bits, set_keep_capabilities,
};
use sinter_control::native::Launch;
use sinter_control::spawn::Capabilities;

use crate::sys::raw::{self, set_capabilities};

/// The supervisor's pid, if that is the root of these stand-ins, and the capabilities that it may use for its guest.
static SUPERVISOR: AtomicI32 = AtomicI32::new(0);
static CEILING: AtomicU64 = AtomicU64::new(u64::MAX);

/// Says that this process is the pod's supervisor.
pub fn keep_for_supervisor() {
    SUPERVISOR.store(getpid().as_raw_pid(), SeqCst);
}

pub fn is_supervisor() -> bool {
    SUPERVISOR.load(SeqCst) == getpid().as_raw_pid()
}

/// Which of its permitted capabilities this stand-in may put in force.
pub fn ceiling() -> CapabilitySet {
    CapabilitySet::from_bits_retain(if is_supervisor() { CEILING.load(SeqCst) } else { u64::MAX })
}

/// Gives up every capability but `kept`.
pub fn lower_to(kept: CapabilitySet) -> Result<()> {
    let CapabilitySets { effective, permitted, inheritable } = capabilities(None)?;
    let permitted = if is_supervisor() { permitted } else { permitted & kept };
    if is_supervisor() {
        CEILING.fetch_and(kept.bits(), SeqCst);
    }
    set_capabilities(CapabilitySets { effective: effective & kept, permitted, inheritable: inheritable & kept })
}

/// Calls `call` with all the capabilities in force that this stand-in may use, and leaves `effective` of them so.
pub fn with_all<T>(effective: Option<CapabilitySet>, call: impl FnOnce() -> Result<T>) -> Result<T> {
    let sets = capabilities(None)?;
    let usable = sets.permitted & ceiling();
    set_capabilities(CapabilitySets { effective: usable, ..sets })?;
    let outcome = call();
    set_capabilities(CapabilitySets { effective: usable & effective.unwrap_or(sets.effective), ..sets }).and(outcome)
}

fn set_ids(uids: [u32; 3], gids: [u32; 3]) -> Result<()> {
    if sinter_seccomp::inherited::forbids(libc::SYS_setresuid as u32) {
        // Since the exec, the saved ids have been the effective ones.
        let users = [getuid(), geteuid(), geteuid()].map(Uid::as_raw);
        let groups = [getgid(), getegid(), getegid()].map(Gid::as_raw);
        return if (users, groups) == (uids, gids) { Ok(()) } else { Err(Errno::PERM) };
    }
    // SAFETY: neither `setresgid` nor `setresuid` takes a pointer or a descriptor.
    let set = |call, [real, effective, saved]: [u32; 3]| unsafe {
        raw::syscall(call, [real, effective, saved, 0].map(|id| id as usize))
    };
    let (kept, groups, users) =
        (set_keep_capabilities(true), set(libc::SYS_setresgid, gids), set(libc::SYS_setresuid, uids));
    kept.and(groups).and(users).map(drop)
}

/// Takes on the guest's ids and effective capabilities.
pub fn follow(uids: [u32; 3], gids: [u32; 3], effective: u64) -> Result<()> {
    with_all(Some(CapabilitySet::from_bits_retain(effective)), || set_ids(uids, gids))
}

/// Where the stand-in may not change its groups, neither could the guest.
fn set_groups(groups: &[u8]) -> Result<()> {
    // SAFETY: the kernel reads so many ids, which the bytes hold.
    match unsafe {
        raw::syscall(libc::SYS_setgroups, [groups.len() / size_of::<u32>(), groups.as_ptr() as usize, 0, 0])
    } {
        Ok(_) | Err(Errno::PERM) => Ok(()),
        Err(errno) => Err(errno),
    }
}

fn each(set: u64) -> impl Iterator<Item = CapabilitySet> {
    (0..u64::BITS).map(|number| 1 << number).filter(move |bit| set & bit != 0).map(CapabilitySet::from_bits_retain)
}

/// Limits what an exec can grant, as the guest has. The ids must have been set, since the bits may forbid keeping
/// capabilities through that.
fn bound(bounding: u64, secure_bits: u32) -> Result<()> {
    let mut extra = each(!bounding).filter(|&it| capability_is_in_bounding_set(it) == Ok(true));
    extra.try_for_each(remove_capability_from_bounding_set)?;
    let keep = SecureBits::KEEP_CAPS | SecureBits::KEEP_CAPS_LOCKED;
    let (own, wanted) = (capabilities_secure_bits()?, SecureBits::from_bits_retain(secure_bits) - keep);
    if own.contains(wanted) { Ok(()) } else { set_capabilities_secure_bits(own | wanted) }
}

fn set_ids_and_bound(ids: ([u32; 3], [u32; 3]), groups: &[u8], bounding: u64, secure_bits: u32) -> Result<()> {
    with_all(None, || set_groups(groups).and_then(|()| set_ids(ids.0, ids.1)))?;
    with_all(None, || bound(bounding, secure_bits))
}

/// Takes on the guest's ids and groups, and gives up the capabilities that it has.
pub fn confine(
    ids: ([u32; 3], [u32; 3]),
    groups: &[u8],
    [effective, permitted, bounding]: [u64; 3],
    secure_bits: u32,
) -> Result<i32> {
    // Stand-ins with more rights share this one's memory, so a process with its rights must not reach that.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    set_ids_and_bound(ids, groups, bounding, secure_bits)?;
    with_all(Some(CapabilitySet::from_bits_retain(effective)), || Ok(()))?;
    lower_to(CapabilitySet::from_bits_retain(permitted)).map(|()| 0)
}

/// Takes on all the credentials with which a program is to be executed, and keeps nothing besides.
pub fn take_exactly(launch: &Launch) -> Result<()> {
    let (Capabilities { effective, permitted, inheritable, bounding, ambient }, own) =
        (launch.capabilities, capabilities(None)?);
    let [effective, permitted] =
        [effective, permitted].map(|set| CapabilitySet::from_bits_retain(set) & own.permitted & ceiling());
    let inheritable = CapabilitySet::from_bits_retain(inheritable) & ceiling();
    // The bounding set limits what can be added to this one, and so comes later.
    let usable = CapabilitySets { effective: own.permitted & ceiling(), ..own };
    set_capabilities(usable).and_then(|()| set_capabilities(CapabilitySets { inheritable, ..usable }))?;
    set_ids_and_bound((launch.uids, launch.gids), launch.groups, bounding.unwrap_or(u64::MAX), launch.secure_bits)?;
    set_capabilities(CapabilitySets { effective, permitted, inheritable })?;
    clear_ambient_capability_set()?;
    each(ambient).try_for_each(|it| configure_capability_in_ambient_set(it, true))
}
