//! Opening, reading and closing many host files for one kernel entry.
//!
//! These are shortcuts for the common case. Where one gives `None`, the caller makes the ordinary call.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::general::{
    O_ACCMODE, O_APPEND, O_CLOEXEC, O_DIRECTORY, O_NOATIME, O_NOCTTY, O_NOFOLLOW, O_NONBLOCK, RESOLVE_CACHED,
    RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV,
};
use sinter_machine::HostFd;
use sinter_machine::sys::path::How;

use super::lookup::may_name_process;
use super::{HostFile, View, describe};
use crate::abi::Result;
use crate::abi::errno::ENOENT;
use crate::file::OpenFile;
use crate::host::batch::{self, Done, Request};
use crate::identity::Caller;
use crate::sched::host_call;

/// The flags that every open of a batch has: it neither waits nor takes a terminal.
pub const OPEN_FLAGS: u32 = O_NONBLOCK | O_NOCTTY;

/// Whether opens with these flags change nothing, so that their order does not matter.
pub fn can_open(flags: u32) -> bool {
    flags & !(OPEN_FLAGS | O_ACCMODE | O_APPEND | O_CLOEXEC | O_DIRECTORY | O_NOATIME | O_NOFOLLOW) == 0
}

/// Where the host starts on `path`, and which of `hows` keeps it out of the monitor's `/proc`.
fn start_of<'a>(view: &'a View, relative: Option<&'a HostFd>, path: &[u8]) -> Option<(&'a HostFd, usize)> {
    match path.first()? {
        b'/' if view.root.may_cross_mount(path) => {
            (!path.split(|&byte| byte == b'/').any(may_name_process)).then(|| (view.root.descriptor(), 1))
        }
        b'/' => Some((view.root.descriptor(), 0)),
        _ => Some((relative?, 0)),
    }
}

/// Opens the paths that the kernel has cached. `flags` must [allow it](can_open).
pub fn open(
    caller: &Caller,
    view: &View,
    start: &OpenFile,
    paths: &[&CStr],
    flags: u32,
) -> Vec<Option<Result<OpenFile>>> {
    let relative = start.downcast::<HostFile>().filter(|start| start.is_in_proc() == Ok(false));
    let relative = relative.map(|start| &**start.descriptor());
    let hows = [RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS].map(|resolve| How {
        flags: (flags | OPEN_FLAGS | O_CLOEXEC).into(),
        mode: 0,
        resolve: (resolve | RESOLVE_CACHED).into(),
    });
    let starts: Vec<_> = paths.iter().map(|path| start_of(view, relative, path.to_bytes())).collect();
    let mut requests = Vec::with_capacity(paths.len());
    for (start, path) in starts.iter().zip(paths) {
        requests.extend(start.map(|(start, how)| Request::Open((start, path), &hows[how])));
    }
    let mut results = view.call(&caller.credentials, || Ok(run(requests))).unwrap_or_default().into_iter();
    let mut next = || match results.next()? {
        Ok(Done::Opened(file)) => Some(Ok(describe(HostFile::new(file), flags | OPEN_FLAGS))),
        Err(ENOENT) => Some(Err(ENOENT)),
        _ => None,
    };
    starts.iter().map(|start| start.and_then(|_| next())).collect()
}

/// Reads what is cached from files that [`open`] has made, each into its own `length` bytes of `room`.
pub fn read(caller: &Caller, files: &[&HostFile], room: &mut [u8], length: usize) -> Vec<Option<usize>> {
    let requests = files.iter().zip(room.chunks_mut(length)).map(|(file, room)| Request::Read(file.descriptor(), room));
    let mut results = super::as_caller(caller, None, || Ok(run(requests.collect()))).unwrap_or_default().into_iter();
    files.iter().map(|_| results.next()?.ok().map(Done::count)).collect()
}

/// Drops references to files of any kind.
pub fn close(files: Vec<OpenFile>) {
    let mut descriptors = Vec::with_capacity(files.len());
    for file in files {
        let descriptor = file.downcast::<HostFile>().map(|host| host.descriptor().clone());
        drop(file);
        descriptors.extend(descriptor.and_then(Arc::into_inner));
    }
    host_call(|| batch::close(descriptors));
}

fn run(requests: Vec<Request>) -> Vec<Result<Done>> {
    batch::count(requests.len(), 0);
    batch::run(requests)
}
