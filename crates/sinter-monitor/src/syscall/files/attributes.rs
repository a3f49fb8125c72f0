//! Extended attributes: xattr(7).

use alloc::ffi::CString;
use alloc::vec;
use core::ffi::CStr;

use linux_raw_sys::general::{
    AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW, O_PATH, S_IFDIR, S_IFREG, XATTR_NAME_MAX, XATTR_SIZE_MAX,
};
use sinter_machine::sys::xattr;

use super::{CWD, lookup, lookup_open};
use crate::abi::errno::{E2BIG, EINVAL, ENAMETOOLONG, ENODATA, EOPNOTSUPP, EPERM, ERANGE};
use crate::abi::{Address, Errno, Fd, Result};
use crate::file::OpenFile;
use crate::fs::{self, Lookup};
use crate::process::Task;

/// A lookup, and whether it follows a last link.
type Target<'a> = (Lookup<'a>, bool);

fn followed(task: &Task, path: Address) -> Result<Target<'_>> {
    Ok((lookup(task, CWD, path, 0)?, true))
}

fn not_followed(task: &Task, path: Address) -> Result<Target<'_>> {
    Ok((lookup(task, CWD, path, 0)?, false))
}

fn opened(task: &Task, fd: Fd) -> Result<Target<'_>> {
    Ok((lookup_open(task, fd)?, false))
}

/// Makes `call` on the host, or asks `otherwise` about a file of the monitor's, which has no attributes.
fn on_target<T>(
    (lookup, follow): Target,
    call: impl FnOnce(xattr::Target) -> Result<T>,
    otherwise: impl FnOnce(&OpenFile) -> Result<T>,
) -> Result<T> {
    let file = lookup.find(follow)?;
    match file.file.metadata_keeper(lookup.caller)? {
        Some(host) if file.flags() & O_PATH == 0 => lookup.call(|| call(xattr::Target::Open(host))),
        Some(host) => lookup.call(|| fs::by_descriptor(host, |name| call(xattr::Target::Named(name)))),
        None => otherwise(&file),
    }
}

/// How a file of the monitor's refuses `key`. Linux has `if_special` for a user's key on all but files and directories.
fn refuse<T>(file: &OpenFile, key: &CStr, if_special: Errno) -> Result<T> {
    let is_special = !matches!(fs::type_of(&file.file.stat()?), S_IFREG | S_IFDIR);
    Err(if is_special && key.to_bytes().starts_with(b"user.") { if_special } else { EOPNOTSUPP })
}

fn read_key(key: Address) -> Result<CString> {
    key.read_string(XATTR_NAME_MAX as usize + 1).map_err(|errno| if errno == ENAMETOOLONG { ERANGE } else { errno })
}

/// Lets `call` fill a buffer, or only measure if `size` is 0.
fn fetch(buffer: Address, size: usize, call: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize> {
    let mut room = vec![0; size.min(XATTR_SIZE_MAX as usize)];
    let length = call(&mut room)?;
    room.truncate(length);
    buffer.write(&room[..]).map(|()| length)
}

fn get(target: Target, key: Address, buffer: Address, size: usize) -> Result<usize> {
    let key = read_key(key)?;
    fetch(buffer, size, |room| {
        on_target(target, |host| xattr::get(host, &key, room), |file| refuse(file, &key, ENODATA))
    })
}

fn list(target: Target, buffer: Address, size: usize) -> Result<usize> {
    fetch(buffer, size, |room| on_target(target, |host| xattr::list(host, room), |_| Ok(0)))
}

fn set(target: Target, key: Address, value: Address, size: usize, flags: u32) -> Result<usize> {
    let key = read_key(key)?;
    let value = if size > XATTR_SIZE_MAX as usize { Err(E2BIG) } else { value.read_bytes(size) }?;
    on_target(target, |host| xattr::set(host, &key, &value, flags), |file| refuse(file, &key, EPERM)).map(|()| 0)
}

fn remove(target: Target, key: Address) -> Result<usize> {
    let key = read_key(key)?;
    on_target(target, |host| xattr::remove(host, &key), |file| refuse(file, &key, EPERM)).map(|()| 0)
}

/// Makes an operation's three calls: by path, by path without following, and by descriptor.
macro_rules! three_calls {
    ($operation:ident($($argument:ident: $kind:ty),*): $by_path:ident $by_link:ident $by_descriptor:ident) => {
        pub fn $by_path(task: &mut Task, path: Address, $($argument: $kind),*) -> Result<usize> {
            $operation(followed(task, path)?, $($argument),*)
        }

        pub fn $by_link(task: &mut Task, path: Address, $($argument: $kind),*) -> Result<usize> {
            $operation(not_followed(task, path)?, $($argument),*)
        }

        pub fn $by_descriptor(task: &mut Task, fd: Fd, $($argument: $kind),*) -> Result<usize> {
            $operation(opened(task, fd)?, $($argument),*)
        }
    };
}

three_calls!(get(key: Address, buffer: Address, size: usize): getxattr lgetxattr fgetxattr);
three_calls!(list(buffer: Address, size: usize): listxattr llistxattr flistxattr);
three_calls!(set(key: Address, value: Address, size: usize, flags: u32): setxattr lsetxattr fsetxattr);
three_calls!(remove(key: Address): removexattr lremovexattr fremovexattr);

fn at(task: &Task, directory: Fd, path: Address, flags: u32) -> Result<Target<'_>> {
    if flags & !(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) != 0 {
        return Err(EINVAL);
    }
    Ok((lookup(task, directory, path, flags)?, flags & AT_SYMLINK_NOFOLLOW == 0))
}

/// Reads a `struct xattr_args`: the value, its size and the flags.
fn read_arguments(arguments: Address, size: usize) -> Result<(Address, usize, u32)> {
    let [value, rest] = arguments.read_growing(size, 16)?;
    Ok((Address(value), rest as u32 as usize, (rest >> 32) as u32))
}

pub fn getxattrat(
    task: &mut Task,
    directory: Fd,
    path: Address,
    flags: u32,
    key: Address,
    arguments: Address,
    size: usize,
) -> Result<usize> {
    let (buffer, size, 0) = read_arguments(arguments, size)? else { return Err(EINVAL) };
    get(at(task, directory, path, flags)?, key, buffer, size)
}

pub fn setxattrat(
    task: &mut Task,
    directory: Fd,
    path: Address,
    flags: u32,
    key: Address,
    arguments: Address,
    size: usize,
) -> Result<usize> {
    let (value, size, own_flags) = read_arguments(arguments, size)?;
    set(at(task, directory, path, flags)?, key, value, size, own_flags)
}

pub fn listxattrat(
    task: &mut Task,
    directory: Fd,
    path: Address,
    flags: u32,
    buffer: Address,
    size: usize,
) -> Result<usize> {
    list(at(task, directory, path, flags)?, buffer, size)
}

pub fn removexattrat(task: &mut Task, directory: Fd, path: Address, flags: u32, key: Address) -> Result<usize> {
    remove(at(task, directory, path, flags)?, key)
}
