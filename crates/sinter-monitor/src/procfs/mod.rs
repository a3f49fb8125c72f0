//! Paths as a task sees them, with the guests' part of `/proc`.

mod connections;
mod maps;
mod status;
mod subject;
mod texts;
mod tree;

use alloc::borrow::ToOwned;
use alloc::ffi::CString;
use alloc::sync::Arc;
use core::ffi::CStr;

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, S_IFREG};

use self::connections::Connections;
use self::subject::Subject;
use self::tree::Place;
use crate::abi::errno::ENOENT;
use crate::abi::{Fd, Result};
use crate::file::OpenFile;
use crate::fs::{self, Executable, Lookup, Made, Overlay};
use crate::process::{Member, Process, Task};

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

/// The process whose directory `/proc/PID` a file is.
pub fn process_of(file: &OpenFile) -> Option<Arc<Process>> {
    file.downcast::<Made>()?.downcast::<Place>()?.process().cloned()
}

/// A number as `/proc` spells it: no sign, and no leading zero.
fn number(name: &[u8]) -> Option<i32> {
    let is_canonical = matches!(name, [b'0'] | [b'1'..=b'9', ..]);
    str::from_utf8(name).ok().filter(|_| is_canonical)?.parse().ok()
}

impl Overlay for Task {
    fn amend(&self, host: OpenFile, name: &[u8]) -> OpenFile {
        let lists_connections =
            matches!(name, b"tcp" | b"tcp6") && host.file.stat().is_ok_and(|stat| fs::type_of(&stat) == S_IFREG);
        if lists_connections { Made::found(Connections { host, is_ipv6: name == b"tcp6" }) } else { host }
    }

    fn hides(&self, name: &[u8]) -> bool {
        number(name).is_some_and(|pid| self.process.realm.has_just_lost(pid))
    }

    fn entry(&self, proc: &OpenFile, name: &[u8]) -> Option<OpenFile> {
        let subject = |process: &Arc<Process>, member: Option<&Arc<Member>>| Subject {
            proc: proc.clone(),
            process: process.clone(),
            thread: member.map(|member| (member.tid(), Arc::downgrade(member))),
        };
        match name {
            b"self" => Some(Place::own(subject(&self.process, None))),
            b"thread-self" => Some(Place::own(subject(&self.process, Some(&self.member)))),
            _ => {
                let (realm, id) = (&self.process.realm, number(name)?);
                let process = realm.process(id).ok()?;
                let thread = realm.member(id).ok().filter(|_| id != process.pid);
                Some(Place::top(subject(&process, thread.as_ref())))
            }
        }
    }
}
