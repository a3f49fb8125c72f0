//! getrlimit(2) and its kin.

use linux_raw_sys::general::{CAP_SYS_RESOURCE, RLIMIT_CPU, RLIMIT_NOFILE, RLIMIT_STACK};

use crate::abi::errno::{EINVAL, EPERM};
use crate::abi::{Address, Pid, Result};
use crate::file::MAX_DESCRIPTORS;
use crate::identity::Limit;
use crate::process::Task;

pub(super) fn getrlimit(task: &mut Task, resource: u32, limit: Address) -> Result<()> {
    limit.write(&task.caller.limits.get(resource).ok_or(EINVAL)?)
}

pub(super) fn setrlimit(task: &mut Task, resource: u32, limit: Address) -> Result<()> {
    limit.read::<Limit>()?;
    prlimit64(task, 0, resource, limit, Address(0))
}

pub(super) fn prlimit64(task: &mut Task, pid: Pid, resource: u32, new: Address, old: Address) -> Result<()> {
    let new = new.read_optional::<Limit>()?;
    let process = if pid == 0 { task.process.clone() } else { task.process.realm.process(pid)? };
    let privileged = task.caller.credentials.has(CAP_SYS_RESOURCE);
    let is_alike = |member: &crate::process::Member| task.caller.credentials.has_only_ids_of(&member.credentials());
    if process.pid != task.caller.pid && !privileged && !process.first_member().is_none_or(|first| is_alike(&first)) {
        return Err(EPERM);
    }
    let before = process.limits.get(resource).ok_or(EINVAL)?;
    if let Some(new) = new {
        if new.soft > new.hard {
            return Err(EINVAL.because("the soft limit is above the hard one"));
        }
        if new.hard > before.hard && (!privileged || (resource == RLIMIT_NOFILE && new.hard > MAX_DESCRIPTORS)) {
            return Err(EPERM.because("the hard limit cannot be raised"));
        }
        if resource == RLIMIT_STACK && process.pid == task.caller.pid {
            let top = process.image.lock().stack_top;
            if let Some((_, stack)) = task.memory.region_at(top - 1) {
                // As in Linux, a stack that something else is in the way of just cannot grow.
                let _ = task.memory.extend_stack(top, new.soft, stack.protection);
            }
        }
        process.limits.set(resource, new);
        if resource == RLIMIT_CPU {
            process.watch_cpu_limit();
        }
    }
    old.write_optional(&before)
}
