//! Users, groups and capabilities. Like Linux's, these calls change one thread; the C library tells the others.

use linux_raw_sys::general::{
    _LINUX_CAPABILITY_VERSION_1, _LINUX_CAPABILITY_VERSION_2, _LINUX_CAPABILITY_VERSION_3, CAP_SETGID, NGROUPS_MAX,
};
use linux_raw_sys::prctl::{
    PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, PR_CAP_AMBIENT_IS_SET, PR_CAP_AMBIENT_LOWER, PR_CAP_AMBIENT_RAISE,
    PR_CAPBSET_DROP, PR_CAPBSET_READ, PR_GET_KEEPCAPS, PR_GET_NO_NEW_PRIVS, PR_GET_SECUREBITS, PR_SET_KEEPCAPS,
    PR_SET_NO_NEW_PRIVS, PR_SET_SECUREBITS,
};
use sinter_machine::sys::identity;

use sinter_control::standin::Request;

use crate::abi::errno::{EINVAL, EPERM};
use crate::abi::{Address, Pid, Result};
use crate::identity::{Credentials, Ids, Side};
use crate::process::Task;
use crate::sched::host_call;

fn change(task: &mut Task, rule: impl FnOnce(&Credentials) -> Result<Credentials>) -> Result<()> {
    change_returning(task, 0, rule)
}

fn change_returning(
    task: &mut Task,
    result: u32,
    rule: impl FnOnce(&Credentials) -> Result<Credentials>,
) -> Result<()> {
    let new = rule(&task.caller.credentials)?;
    // The host may know better: an id may have no mapping in the pod's user namespace.
    host_call(|| new.assume())?;
    task.change_credentials(new, result.into())
}

fn write_ids(ids: Ids, real: Address, effective: Address, saved: Address) -> Result<()> {
    real.write(&ids.real)?;
    effective.write(&ids.effective)?;
    saved.write(&ids.saved)
}

/// Makes the calls of one side, which differ from the other's only in name.
macro_rules! calls {
    ($side:expr; $real:ident $effective:ident $all:ident $set:ident $set_two:ident $set_all:ident $set_file:ident) => {
        pub fn $real(task: &mut Task) -> Result<u32> {
            Ok(task.caller.credentials.ids($side).real)
        }

        pub fn $effective(task: &mut Task) -> Result<u32> {
            Ok(task.caller.credentials.ids($side).effective)
        }

        pub fn $all(task: &mut Task, real: Address, effective: Address, saved: Address) -> Result<()> {
            write_ids(task.caller.credentials.ids($side), real, effective, saved)
        }

        pub fn $set(task: &mut Task, id: u32) -> Result<()> {
            change(task, |old| old.with_id($side, id))
        }

        pub fn $set_two(task: &mut Task, real: u32, effective: u32) -> Result<()> {
            change(task, |old| old.with_two_ids($side, real, effective))
        }

        pub fn $set_all(task: &mut Task, real: u32, effective: u32, saved: u32) -> Result<()> {
            change(task, |old| old.with_three_ids($side, [real, effective, saved]))
        }

        /// Gives the old id, whether the change is allowed or not.
        pub fn $set_file(task: &mut Task, id: u32) -> Result<u32> {
            let before = task.caller.credentials.ids($side).filesystem;
            let _ = change_returning(task, before, |old| old.with_filesystem_id($side, id));
            Ok(before)
        }
    };
}

calls!(Side::User; getuid geteuid getresuid setuid setreuid setresuid setfsuid);
calls!(Side::Group; getgid getegid getresgid setgid setregid setresgid setfsgid);

pub fn getgroups(task: &mut Task, size: i32, list: Address) -> Result<usize> {
    let groups = &task.caller.credentials.groups;
    match usize::try_from(size) {
        Ok(0) => Ok(groups.len()),
        Ok(size) if size >= groups.len() => list.write(&groups[..]).map(|()| groups.len()),
        _ => Err(EINVAL),
    }
}

pub fn setgroups(task: &mut Task, size: u32, list: Address) -> Result<()> {
    if !task.caller.credentials.has(CAP_SETGID) {
        return Err(EPERM);
    }
    let mut groups =
        if size > NGROUPS_MAX { return Err(EINVAL) } else { sinter_machine::heap::filled(0u32, size as usize)? };
    list.read_into(&mut groups[..])?;
    change(task, |old| old.with_groups(groups))
}

/// How many 32-bit halves each set has in the header's version. An unknown version is replaced by the newest.
fn halves(header: Address) -> Result<usize> {
    match header.read()? {
        _LINUX_CAPABILITY_VERSION_1 => Ok(1),
        _LINUX_CAPABILITY_VERSION_2 | _LINUX_CAPABILITY_VERSION_3 => Ok(2),
        _ => header.write(&_LINUX_CAPABILITY_VERSION_3).and(Err(EINVAL)),
    }
}

pub fn capget(task: &mut Task, header: Address, data: Address) -> Result<()> {
    let count = match halves(header) {
        Ok(_) | Err(EINVAL) if data.0 == 0 => return Ok(()),
        count => count?,
    };
    let credentials = match header.plus(4).read::<Pid>()? {
        ..0 => return Err(EINVAL),
        0 => Ok(task.caller.credentials.clone()),
        tid => task.process.pid_namespace.named(tid).map(|member| member.credentials()).map_err(|_| tid),
    };
    let sets = match credentials.map(|credentials| credentials.capabilities) {
        Ok(sets) => [sets.effective, sets.permitted, sets.inheritable],
        Err(outsider) => identity::capabilities(outsider)?,
    };
    data.write(&[0, 32].map(|at| sets.map(|set| (set >> at) as u32))[..count])
}

pub fn capset(task: &mut Task, header: Address, data: Address) -> Result<()> {
    let (count, mut words) = (halves(header)?, [[0u32; 3]; 2]);
    if ![0, task.caller.tid].contains(&header.plus(4).read()?) {
        return Err(EPERM);
    }
    data.read_into(&mut words[..count])?;
    let sets = core::array::from_fn(|set| u64::from(words[0][set]) | u64::from(words[1][set]) << 32);
    change(task, |old| old.with_capabilities(sets))
}

fn ambient(task: &mut Task, arguments: [usize; 4]) -> Result<usize> {
    let [operation, capability, 0, 0] = arguments else { return Err(EINVAL) };
    match u32::try_from(operation).map_err(|_| EINVAL)? {
        PR_CAP_AMBIENT_IS_SET => return task.caller.credentials.has_ambient(capability).map(usize::from),
        PR_CAP_AMBIENT_RAISE => change(task, |old| old.with_ambient(capability)),
        PR_CAP_AMBIENT_LOWER => change(task, |old| old.without_ambient(Some(capability))),
        PR_CAP_AMBIENT_CLEAR_ALL if capability == 0 => change(task, |old| old.without_ambient(None)),
        _ => Err(EINVAL),
    }
    .map(|()| 0)
}

/// Answers the `prctl` options that are about credentials.
pub(super) fn prctl(task: &mut Task, option: u32, arguments: [usize; 4]) -> Option<Result<usize>> {
    let (credentials, [value, ..]) = (&task.caller.credentials, arguments);
    Some(match option {
        PR_CAPBSET_READ => credentials.is_bounded_to(value).map(usize::from),
        PR_CAPBSET_DROP => change(task, |old| old.without_bounding(value)).map(|()| 0),
        PR_GET_SECUREBITS => Ok(credentials.secure_bits as usize),
        PR_SET_SECUREBITS => change(task, |old| old.with_secure_bits(value)).map(|()| 0),
        PR_GET_KEEPCAPS => Ok(credentials.keeps_capabilities().into()),
        PR_SET_KEEPCAPS if value > 1 => Err(EINVAL),
        PR_SET_KEEPCAPS => change(task, |old| old.keeping_capabilities(value == 1)).map(|()| 0),
        PR_SET_NO_NEW_PRIVS if arguments == [1, 0, 0, 0] => {
            // Code that takes over the monitor must not get around it by the stand-in.
            let barred = credentials
                .gains_on_linux
                .then(|| task.process.standin.call(&task.caller.thread, Request::BarPrivileges, &[]));
            barred.transpose().and_then(|_| change(task, |old| Ok(old.without_new_privileges()))).map(|()| 0)
        }
        PR_GET_NO_NEW_PRIVS if arguments == [0; 4] => Ok(credentials.bars_privileges().into()),
        PR_CAP_AMBIENT => ambient(task, arguments),
        _ => return None,
    })
}
