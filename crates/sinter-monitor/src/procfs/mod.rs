//! Paths as a task sees them, with the guests' part of `/proc`.

use alloc::borrow::ToOwned;
use alloc::ffi::CString;
use core::ffi::CStr;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};

use crate::abi::errno::ENOENT;
use crate::abi::{Fd, Result};
use crate::file::OpenFile;
use crate::fs::{Executable, Lookup, Overlay};
use crate::process::Task;

/// A path that starts at `directory` if it is relative. It may be empty if `flags` has `AT_EMPTY_PATH`.
pub fn lookup(task: &Task, directory: Fd, path: CString, flags: u32) -> Result<Lookup<'_>> {
    if path.is_empty() && flags & AT_EMPTY_PATH == 0 {
        return Err(ENOENT);
    }
    let uses_directory = directory != Fd(AT_FDCWD) && !path.as_bytes().starts_with(b"/");
    let directory = uses_directory.then(|| task.files.get_any(directory)).transpose()?;
    let (caller, view) = (&task.caller, task.directories.view());
    Ok(Lookup { caller, credentials: &caller.credentials, overlay: task, view, directory, path })
}

/// Opens a file to execute it. The arguments are those of `execveat`.
pub fn open_executable(task: &Task, directory: Fd, path: &CStr, flags: u32) -> Result<Executable> {
    lookup(task, directory, path.to_owned(), flags)?.open_executable(flags & AT_SYMLINK_NOFOLLOW == 0)
}

impl Overlay for Task {
    fn entry(&self, _: &OpenFile, _: &[u8]) -> Option<OpenFile> {
        None
    }
}
