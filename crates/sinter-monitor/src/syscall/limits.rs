//! getrlimit(2) and its kin.

use linux_raw_sys::general::{CAP_SYS_RESOURCE, RLIMIT_NOFILE, RLIMIT_STACK};
use sinter_control::standin::Setting;

use crate::abi::errno::{EFAULT, EINVAL, EPERM};
use crate::abi::{Address, Pid, Result};
use crate::file::MAX_DESCRIPTORS;
use crate::identity::Limit;
use crate::process::{Epoch, Task};

pub(super) fn getrlimit(task: &mut Task, resource: u32, limit: Address) -> Result<()> {
    prlimit64(task, 0, resource, Address(0), limit.non_null().ok_or(EFAULT)?)
}

pub(super) fn setrlimit(task: &mut Task, resource: u32, limit: Address) -> Result<()> {
    limit.read::<Limit>()?;
    prlimit64(task, 0, resource, limit, Address(0))
}

pub(super) fn prlimit64(task: &mut Task, pid: Pid, resource: u32, new: Address, old: Address) -> Result<()> {
    let new = new.read_optional::<Limit>()?;
    if let Some(outsider) = task.outsider(pid) {
        let before = outsider.limit(resource)?;
        new.map(|Limit { soft, hard }| outsider.change(Setting::Limit { resource, soft, hard })).transpose()?;
        return old.write_optional(&before);
    }
    let process = if pid == 0 { task.process.clone() } else { task.process.pid_namespace.process(pid)? };
    let privileged = task.caller.credentials.has(CAP_SYS_RESOURCE);
    let is_alike = |member: &crate::process::Member| task.caller.credentials.has_only_ids_of(&member.credentials());
    if process.pid != task.caller.pid && !privileged && !process.first_member().is_none_or(|first| is_alike(&first)) {
        return Err(EPERM);
    }
    process.pull_limit(resource);
    let before = process.limits.get(resource).ok_or(EINVAL)?;
    if let Some(new) = new {
        if new.soft > new.hard {
            return Err(EINVAL.because("the soft limit is above the hard one"));
        }
        if new.hard > before.hard && (!privileged || (resource == RLIMIT_NOFILE && new.hard > MAX_DESCRIPTORS)) {
            return Err(EPERM.because("the hard limit cannot be raised"));
        }
        process.set_limit(resource, new);
        process.push();
        if resource == RLIMIT_STACK {
            // Only a process's own tasks can change its mappings.
            if process.pid == task.caller.pid { task.fit_stack() } else { Epoch::end() }
        }
    } else if resource == RLIMIT_STACK && pid == 0 {
        // A program that sees a limit from outside may use it at once.
        task.fit_stack();
    }
    old.write_optional(&before)
}
