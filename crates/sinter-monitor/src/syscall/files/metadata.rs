//! Changing a file's mode, owner and times.

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW, UTIME_OMIT};
use sinter_machine::HostFd;
use sinter_machine::sys::{file, path};

use super::{CWD, LOOKUP_FLAGS, check_flags, follows, lookup, lookup_open, on_host};
use crate::abi::errno::{EFAULT, EINVAL, EPERM};
use crate::abi::{Address, Fd, Result};
use crate::fs::{self, Lookup};
use crate::process::Task;

/// Makes a host call on the file that a lookup finds. The monitor's own files have metadata that cannot change.
fn change(lookup: &Lookup, flags: u32, call: impl FnOnce(&HostFd) -> Result<()>) -> Result<()> {
    let file = lookup.find(follows(flags))?;
    let host = on_host(&file, EPERM).map_err(|errno| errno.because("the metadata of this kind of file is fixed"))?;
    lookup.call(|| call(host))
}

pub fn fchmodat2(task: &mut Task, directory: Fd, path: Address, mode: u32, flags: u32) -> Result<()> {
    check_flags(flags, LOOKUP_FLAGS)?;
    change(&lookup(task, directory, path, flags)?, flags, |file| {
        fs::by_descriptor(file, |name| path::set_mode(name, mode))
    })
}

pub fn fchmodat(task: &mut Task, directory: Fd, path: Address, mode: u32) -> Result<()> {
    fchmodat2(task, directory, path, mode, 0)
}

pub fn chmod(task: &mut Task, path: Address, mode: u32) -> Result<()> {
    fchmodat2(task, CWD, path, mode, 0)
}

pub fn fchmod(task: &mut Task, fd: Fd, mode: u32) -> Result<()> {
    change(&lookup_open(task, fd)?, 0, |file| file::set_mode(file, mode))
}

fn change_owner(lookup: &Lookup, user: u32, group: u32, flags: u32) -> Result<()> {
    change(lookup, flags, |file| path::set_owner((file, c""), user, group, AT_EMPTY_PATH))
}

pub fn fchownat(task: &mut Task, directory: Fd, path: Address, user: u32, group: u32, flags: u32) -> Result<()> {
    check_flags(flags, LOOKUP_FLAGS)?;
    change_owner(&lookup(task, directory, path, flags)?, user, group, flags)
}

pub fn chown(task: &mut Task, path: Address, user: u32, group: u32) -> Result<()> {
    fchownat(task, CWD, path, user, group, 0)
}

pub fn lchown(task: &mut Task, path: Address, user: u32, group: u32) -> Result<()> {
    fchownat(task, CWD, path, user, group, AT_SYMLINK_NOFOLLOW)
}

pub fn fchown(task: &mut Task, fd: Fd, user: u32, group: u32) -> Result<()> {
    change_owner(&lookup_open(task, fd)?, user, group, 0)
}

/// `times` holds two `timespec`s.
fn change_times(task: &Task, directory: Fd, path: Address, times: Option<[i64; 4]>, flags: u32) -> Result<()> {
    if times.is_some_and(|[_, accessed, _, modified]| [accessed, modified] == [UTIME_OMIT.into(); 2]) {
        return Ok(());
    }
    check_flags(flags, if path.0 == 0 { 0 } else { LOOKUP_FLAGS })?;
    let lookup = match path.non_null() {
        Some(path) => lookup(task, directory, path, flags)?,
        None if directory == CWD => return Err(EFAULT),
        None => lookup_open(task, directory)?,
    };
    change(&lookup, flags, |file| path::set_times((file, c""), times.as_ref(), AT_EMPTY_PATH))
}

pub fn utimensat(task: &mut Task, directory: Fd, path: Address, times: Address, flags: u32) -> Result<()> {
    change_times(task, directory, path, times.read_optional()?, flags)
}

pub fn futimesat(task: &mut Task, directory: Fd, path: Address, times: Address) -> Result<()> {
    let to_ns =
        |microseconds| if (0..1_000_000).contains(&microseconds) { Ok(microseconds * 1000) } else { Err(EINVAL) };
    let widen = |times: [i64; 4]| Ok([times[0], to_ns(times[1])?, times[2], to_ns(times[3])?]);
    change_times(task, directory, path, times.read_optional()?.map(widen).transpose()?, 0)
}

pub fn utimes(task: &mut Task, path: Address, times: Address) -> Result<()> {
    futimesat(task, CWD, path, times)
}

pub fn utime(task: &mut Task, path: Address, times: Address) -> Result<()> {
    let times = times.read_optional()?.map(|[accessed, modified]: [i64; 2]| [accessed, 0, modified, 0]);
    change_times(task, CWD, path, times, 0)
}
