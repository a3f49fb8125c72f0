//! Calls on files, descriptors and paths.

pub mod attributes;
pub mod control;
pub mod descriptors;
pub mod directories;
pub mod metadata;
pub mod open;
pub mod owner;
pub mod shortcut;
pub mod splice;
pub mod status;
pub mod storage;
pub mod transfer;

use alloc::ffi::CString;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use sinter_machine::HostFd;

use crate::abi::errno::EINVAL;
use crate::abi::{Address, Errno, Fd, Result};
use crate::file::OpenFile;
use crate::fs::Lookup;
use crate::process::Task;
use crate::procfs;

const CWD: Fd = Fd(AT_FDCWD);
/// The flags that most calls with a directory and a path take.
const LOOKUP_FLAGS: u32 = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH;

fn check_flags(flags: u32, known: u32) -> Result<()> {
    if flags & !known == 0 { Ok(()) } else { Err(EINVAL.because("there is an unknown flag")) }
}

fn follows(flags: u32) -> bool {
    flags & AT_SYMLINK_NOFOLLOW == 0
}

/// Reads a path, which may be empty if `flags` has `AT_EMPTY_PATH`.
fn lookup(task: &Task, directory: Fd, path: Address, flags: u32) -> Result<Lookup<'_>> {
    procfs::lookup(task, directory, path.read_path()?, flags)
}

/// A lookup that finds the file of a descriptor, which must not have been opened with `O_PATH`.
fn lookup_open(task: &Task, fd: Fd) -> Result<Lookup<'_>> {
    task.files.get(fd)?;
    procfs::lookup(task, fd, CString::default(), AT_EMPTY_PATH)
}

/// A file's host descriptor, or else the error that Linux gives for pipes, sockets and the like.
fn on_host(file: &OpenFile, otherwise: Errno) -> Result<&HostFd> {
    file.file.host_fd().ok_or(otherwise)
}
