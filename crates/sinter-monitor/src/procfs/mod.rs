//! Paths as a task sees them, with the guests' part of `/proc`.

mod amended;
mod elsewhere;
mod maps;
mod net;
mod settings;
mod status;
mod subject;
mod texts;
mod tree;

use alloc::borrow::ToOwned;
use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use sinter_machine::sys::{path, process as host};

pub use self::elsewhere::read_for_other_domain;
pub use self::maps::each_mapping;
use self::subject::Subject;
pub use self::subject::{stranger, visit};
use self::tree::Place;
use crate::abi::errno::ENOENT;
use crate::abi::{Address, Fd, Result};
use crate::file::OpenFile;
use crate::fs::{self, Executable, HostFile, Lookup, Overlay, Synthetic};
use crate::process::{Member, Process, Task, domain};
use crate::sched::host_call;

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
    let file = lookup(task, directory, path.to_owned(), flags)?.open_executable(flags & AT_SYMLINK_NOFOLLOW == 0)?;
    task.check_unwritten(&file).map(|()| file)
}

/// What is at `path` under the monitor's own `/proc`, whatever root the task has. A last link is not followed.
pub fn find_again(task: &Task, path: CString) -> Result<OpenFile> {
    Lookup { directory: Some(fs::own_proc()?), ..lookup(task, Fd(AT_FDCWD), path, 0)? }.find(false)
}

/// The process whose directory `/proc/PID` a file is.
pub fn process_of(file: &OpenFile) -> Option<Arc<Process>> {
    file.downcast::<Synthetic>()?.downcast::<Place>()?.process().cloned()
}

/// A number as `/proc` spells it: no sign, and no leading zero.
fn number(name: &[u8]) -> Option<i32> {
    let is_canonical = matches!(name, [b'0'] | [b'1'..=b'9', ..]);
    str::from_utf8(name).ok().filter(|_| is_canonical)?.parse().ok()
}

/// Lists a host directory with `list`, which fills the guest's `buffer` as `getdents` does. At the top of a proc file
/// system it leaves out the processes that cannot be looked up there.
pub fn list_visible(
    task: &Task,
    directory: &OpenFile,
    buffer: Address,
    wide: bool,
    list: impl Fn() -> Result<usize>,
) -> Result<usize> {
    /// Where a record has its length, and where the narrow kind has its name.
    const LENGTH_AT: usize = 16;
    const NAME_AT: usize = 18;
    let proc = match directory.downcast::<HostFile>() {
        Some(proc) if proc.is_proc_top()? => proc.descriptor(),
        _ => return list(),
    };
    // A space that has been reaped since the host listed it can no longer be told from any other process.
    let has_gone = |name: &[u8]| {
        number(name).is_some_and(|pid| host::group_of(pid).is_err())
            && CString::new(name).is_ok_and(|name| host_call(|| path::stat((proc, &name), 0)).err() == Some(ENOENT))
    };
    loop {
        let (records, mut kept) = (buffer.read_bytes(list()?)?, Vec::new());
        let mut rest = &records[..];
        // Another of the guest's threads can write to the buffer, so no length in it is trusted.
        while let Some(&[low, high]) = rest.get(LENGTH_AT..NAME_AT)
            && let Some((record, later)) = rest.split_at_checked(u16::from_le_bytes([low, high]).into())
            && let Some(name) = record.get(NAME_AT + usize::from(wide)..)
        {
            if !name.split(|&byte| byte == 0).next().is_some_and(|name| task.hides(name) || has_gone(name)) {
                kept.extend_from_slice(record);
            }
            rest = later;
        }
        if records.is_empty() || !kept.is_empty() {
            return buffer.write(&kept[..]).map(|()| kept.len());
        }
    }
}

impl Overlay for Task {
    fn amend(&self, directory: &OpenFile, host: OpenFile, name: &[u8]) -> OpenFile {
        let host = net::amend(host, name);
        let may_be_elsewhere = domain::is_split() && !self.process.pid_namespace.is_nested;
        may_be_elsewhere.then(|| elsewhere::entry(&self.caller, directory, &host, name)).flatten().unwrap_or(host)
    }

    fn hides(&self, name: &[u8]) -> bool {
        let pid_namespace = &self.process.pid_namespace;
        // All spaces are in one process group, also those that have ended and are not yet reaped.
        let is_space =
            |pid| !pid_namespace.is_nested && host::group_of(pid).is_ok_and(|group| host::group_of(0) == Ok(group));
        number(name).is_some_and(|pid| {
            pid_namespace.process(pid).is_err() && (pid_namespace.has_just_lost(pid) || is_space(pid))
        })
    }

    fn entry(&self, proc: &OpenFile, name: &[u8]) -> Option<OpenFile> {
        let subject = |process: &Arc<Process>, member: Option<&Arc<Member>>| Subject {
            proc: proc.clone(),
            process: process.clone(),
            thread: member.map(|member| (member.tid(), Arc::downgrade(member))),
            is_vouched_for: false,
        };
        match name {
            b"self" => Some(Place::own(subject(&self.process, None))),
            b"thread-self" => Some(Place::own(subject(&self.process, Some(&self.member)))),
            _ => {
                let (pid_namespace, id) = (&self.process.pid_namespace, number(name)?);
                let process = pid_namespace.process(id).ok()?;
                let thread = pid_namespace.member(id).ok().filter(|_| id != process.pid);
                Some(Place::top(subject(&process, thread.as_ref())))
            }
        }
    }
}
