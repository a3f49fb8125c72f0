//! The ids and capabilities of a container's process, where runc does more than `libcontainer`.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use libcontainer::capabilities::CapabilityExt;
use libcontainer::oci_spec::runtime::{self, Capability, Process, User};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use sinter::{Context, Result};

/// The capability sets of a process. One that is left out is empty.
#[derive(PartialEq, Eq)]
pub struct Capabilities {
    pub bounding: CapabilitySet,
    pub permitted: CapabilitySet,
    pub ambient: CapabilitySet,
    effective: CapabilitySet,
    inheritable: CapabilitySet,
}

fn each() -> impl Iterator<Item = CapabilitySet> {
    (0..u64::BITS).map(|number| CapabilitySet::from_bits_retain(1 << number))
}

impl Capabilities {
    /// The set of one.
    pub fn bit(capability: Capability) -> CapabilitySet {
        CapabilitySet::from_bits_retain(capability.to_cap().bitmask())
    }

    /// Those that `process` asks for.
    pub fn of(process: &Process) -> Self {
        let set = |get: fn(&runtime::LinuxCapabilities) -> &Option<runtime::Capabilities>| {
            process.capabilities().iter().flat_map(get).flatten().copied().map(Self::bit).collect()
        };
        Self {
            bounding: set(|sets| sets.bounding()),
            permitted: set(|sets| sets.permitted()),
            ambient: set(|sets| sets.ambient()),
            effective: set(|sets| sets.effective()),
            inheritable: set(|sets| sets.inheritable()),
        }
    }

    /// Gives up all others, except perhaps `CAP_SYS_ADMIN` until the next exec.
    pub(super) fn assume(&self, borrows_admin: bool) -> Result<()> {
        const STEP: &str = "cannot set the process's capabilities";
        let is_surplus =
            |it: &_| !self.bounding.contains(*it) && thread::capability_is_in_bounding_set(*it) == Ok(true);
        each().filter(is_surplus).try_for_each(thread::remove_capability_from_bounding_set).context(STEP)?;
        let borrowed = if borrows_admin { CapabilitySet::SYS_ADMIN } else { CapabilitySet::empty() };
        let (effective, permitted) = (self.effective | borrowed, self.permitted | borrowed);
        let sets = CapabilitySets { effective, permitted, inheritable: self.inheritable };
        thread::set_capabilities(None, sets).and_then(|()| thread::clear_ambient_capability_set()).context(STEP)?;
        // Linux refuses the others, and runc passes over that.
        let possible = self.ambient & self.permitted & self.inheritable;
        let mut raised = each().filter(|it| possible.contains(*it));
        raised.try_for_each(|it| thread::configure_capability_in_ambient_set(it, true)).context(STEP)
    }
}

/// Keeps only the capabilities that an ordinary program would start with.
pub(super) fn shed_as_exec_would() -> Result<()> {
    const STEP: &str = "cannot give up capabilities";
    let (sets, is_root) = (thread::capabilities(None).context(STEP)?, rustix::process::geteuid().is_root());
    let is_root_given = |it| thread::capability_is_in_bounding_set(it) == Ok(true) || sets.inheritable.contains(it);
    let lasts = |it: &_| (is_root && is_root_given(*it)) || thread::capability_is_in_ambient_set(*it) == Ok(true);
    let kept = each().filter(|it| sets.permitted.contains(*it)).filter(lasts).collect();
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, ..sets }).context(STEP)
}

/// Enters a user namespace as `user`, with all capabilities there.
pub(super) fn enter_user_namespace(namespace: &File, user: &User) -> Result<()> {
    let (uid, gid) = (Uid::from_raw_unchecked(user.uid()), Gid::from_raw_unchecked(user.gid()));
    let groups: Vec<_> = user.additional_gids().iter().flatten().copied().map(Gid::from_raw_unchecked).collect();
    let enter = || {
        thread::move_into_link_name_space(namespace.as_fd(), Some(thread::LinkNameSpaceType::User))?;
        match thread::set_thread_groups(&groups) {
            // The namespace may deny `setgroups`.
            Err(Errno::PERM) if groups.is_empty() => {}
            other => other?,
        }
        thread::set_keep_capabilities(true)?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, uid)?;
        thread::set_keep_capabilities(false)?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let sets = thread::capabilities(None)?;
        thread::set_capabilities(None, CapabilitySets { effective: sets.permitted, ..sets })
    };
    enter().context("cannot enter the container's user namespace")
}

/// Gives up the runtime's groups and perhaps its session keyring, which a container would inherit.
pub fn leave_engine(keeps_keyring: bool) -> Result<()> {
    match thread::set_thread_groups(&[]) {
        // A runtime without root cannot.
        Ok(()) | Err(Errno::PERM) => {}
        Err(errno) => return Err(errno).context("cannot give up the runtime's groups"),
    }
    // SAFETY: with a null name, the call reads no memory.
    if keeps_keyring || unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize) } >= 0 {
        return Ok(());
    }
    match io::Error::last_os_error() {
        error if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
        error => Err(error).context("cannot make a session keyring; --no-new-keyring does without"),
    }
}
