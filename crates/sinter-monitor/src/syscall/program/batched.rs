//! The rounds that take one kernel entry. Each leaves the calls that it cannot batch without a result.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::ffi::CStr;

use linux_raw_sys::general::{__NR_openat, __NR_read, AT_FDCWD, O_CLOEXEC};

use super::rounds::{Call, ordinary};
use crate::abi::user::PATH_MAX;
use crate::abi::{Address, Fd, PAGE_SIZE};
use crate::file::OpenFile;
use crate::fs::{HostFile, many};
use crate::host::batch::ENTRIES;
use crate::process::Task;

/// The value of an argument that is the same in every call.
fn common(calls: &[Call], argument: usize) -> Option<usize> {
    let first = calls.first()?.arguments[argument];
    calls.iter().all(|call| call.arguments[argument] == first).then_some(first)
}

fn descriptor(call: &Call) -> Fd {
    Fd(call.arguments[0] as i32)
}

/// Opens that start in one directory, with the same flags. Descriptors are numbered in the order of the items.
pub(super) fn open(task: &mut Task, calls: &mut [Call], opened: &mut Vec<Option<OpenFile>>) {
    let flags = common(calls, 2).map(|flags| flags as u32).filter(|&flags| many::can_open(flags));
    let (Some(directory), Some(flags)) = (common(calls, 0), flags) else { return };
    let view = task.directories.view();
    let start =
        if directory as i32 == AT_FDCWD { Ok(view.cwd.clone()) } else { task.files.get_any(Fd(directory as i32)) };
    let Ok(start) = start else { return };
    let (mut text, mut ends) = (Vec::with_capacity(2 * PAGE_SIZE), Vec::with_capacity(calls.len()));
    for call in calls.iter() {
        let before = text.len();
        if Address(call.arguments[1]).append_string(PATH_MAX, &mut text) != Ok(true) {
            // An empty path is left to the ordinary call, which knows the error.
            text.truncate(before);
        }
        text.push(0);
        ends.push(before..text.len());
    }
    let paths: Vec<_> = ends.into_iter().map(|at| CStr::from_bytes_until_nul(&text[at]).unwrap_or_default()).collect();
    opened.resize(ENTRIES, None);
    for (call, file) in calls.iter_mut().zip(many::open(&task.caller, &view, &start, &paths, flags)) {
        call.result = Some(match file {
            None => ordinary(task, __NR_openat, call.arguments),
            Some(file) => file.and_then(|file| {
                task.process.container().map_or(Ok(()), |container| container.check_device(&file, flags))?;
                opened[call.item] = Some(file.clone());
                task.files.install(&task.caller, file, flags & O_CLOEXEC != 0).map(|fd| fd.0 as usize)
            }),
        });
    }
}

/// Short reads of one length, each from the file that was last opened for its item.
pub(super) fn read(task: &mut Task, calls: &mut [Call], opened: &[Option<OpenFile>]) {
    let Some(length) = common(calls, 2).filter(|length| (1..=PAGE_SIZE).contains(length)) else { return };
    let (mut chosen, mut files) = (Vec::with_capacity(calls.len()), Vec::with_capacity(calls.len()));
    for call in calls {
        if let Some(Some(file)) = opened.get(call.item)
            && let Some(host) = file.downcast::<HostFile>()
            && task.files.get(descriptor(call)).is_ok_and(|present| Arc::ptr_eq(&present, file))
        {
            chosen.push(call);
            files.push(host);
        }
    }
    let mut room = vec![0; files.len() * length];
    let counts = many::read(&task.caller, &files, &mut room, length);
    for ((call, bytes), count) in chosen.into_iter().zip(room.chunks(length)).zip(counts) {
        let (Some(count), [fd, buffer, ..]) = (count, call.arguments) else { continue };
        call.result = Some(Address(buffer).write(&bytes[..count.min(length)]).map(|()| count));
        if call.result == Some(Ok(count)) && (1..length).contains(&count) {
            // The rest may only be missing from the cache.
            let more = ordinary(task, __NR_read, [fd, buffer + count, length - count, 0]);
            call.result = Some(Ok(count + more.unwrap_or(0)));
        }
    }
}

/// Closes of host files that are not open for writing, while the caller has no record lock. They have nothing to flush.
pub(super) fn close(task: &Task, calls: &mut [Call], opened: &mut Vec<Option<OpenFile>>) {
    opened.clear();
    if task.files.has_ties() {
        return;
    }
    let mut files = Vec::with_capacity(calls.len());
    let is_plain = |file: OpenFile| !file.is_writable() && file.downcast::<HostFile>().is_some();
    for call in calls.iter_mut().filter(|call| task.files.get_any(descriptor(call)).is_ok_and(is_plain)) {
        call.result = Some(task.files.remove(descriptor(call)).map(|file| files.push(file)).map(|()| 0));
    }
    many::close(files);
}
