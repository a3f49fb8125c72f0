//! A file's size and its place on disk: truncating, allocating, advice and the `sync` family.

use linux_raw_sys::general::{FALLOC_FL_KEEP_SIZE, RLIMIT_FSIZE, S_IFIFO, S_IFREG};
use sinter_machine::HostFd;
use sinter_machine::sys::{file, path};

use super::transfer::{signal_failure, writable};
use super::{CWD, lookup, on_host};
use crate::abi::errno::{EFBIG, EINVAL, ENODEV, ESPIPE};
use crate::abi::{Address, Fd, Result};
use crate::file::OpenFile;
use crate::fs;
use crate::process::Task;
use crate::sched::{host_call, slow_host_call};

/// Refuses to let a regular file grow beyond `RLIMIT_FSIZE`.
fn check_growth(task: &Task, file: &OpenFile, size: i64) -> Result<()> {
    if size > 0 && size as u64 > task.caller.limits.soft(RLIMIT_FSIZE) {
        let stat = file.file.stat()?;
        if fs::type_of(&stat) == S_IFREG && size > stat.size {
            return Err(signal_failure(task, EFBIG));
        }
    }
    Ok(())
}

fn is_pipe(file: &OpenFile) -> bool {
    file.file.stat().is_ok_and(|stat| fs::type_of(&stat) == S_IFIFO)
}

pub fn truncate(task: &mut Task, path: Address, length: i64) -> Result<()> {
    if length < 0 {
        return Err(EINVAL);
    }
    let lookup = lookup(task, CWD, path, 0)?;
    let file = lookup.find(true)?;
    if task.is_running(&file.file.stat()?) {
        return lookup.check_access(&file, linux_raw_sys::general::W_OK).and(Err(crate::abi::errno::ETXTBSY));
    }
    check_growth(task, &file, length)?;
    lookup.call(|| fs::by_descriptor(on_host(&file, EINVAL)?, |name| path::truncate(name, length)))
}

pub fn ftruncate(task: &mut Task, fd: Fd, length: i64) -> Result<()> {
    let file = task.files.get(fd)?;
    // As in Linux, a file of `/proc` has no size to change. PAM relies on that for `loginuid`.
    if length >= 0 && file.is_writable() && file.downcast::<fs::Synthetic>().is_some() {
        return Ok(());
    }
    check_growth(task, &file, length)?;
    fs::as_caller(&task.caller, None, || file::truncate(on_host(&file, EINVAL)?, length))
}

pub fn fallocate(task: &mut Task, fd: Fd, mode: u32, offset: i64, length: i64) -> Result<()> {
    let file = writable(task, fd)?;
    let Some(host) = file.file.host_fd() else { return Err(if is_pipe(&file) { ESPIPE } else { ENODEV }) };
    if mode & FALLOC_FL_KEEP_SIZE == 0 {
        check_growth(task, &file, offset.saturating_add(length))?;
    }
    fs::as_caller(&task.caller, None, || file::allocate(host, mode, offset, length))
}

pub fn fadvise64(task: &mut Task, fd: Fd, offset: i64, length: i64, advice: u32) -> Result<()> {
    const LAST_ADVICE: u32 = 5;
    let file = task.files.get(fd)?;
    match file.file.host_fd() {
        Some(host) => host_call(|| file::advise(host, offset, length, advice)),
        None if is_pipe(&file) => Err(ESPIPE),
        None if length < 0 || advice > LAST_ADVICE => Err(EINVAL),
        // As in Linux, valid advice is taken for a file that has no cached pages.
        None => Ok(()),
    }
}

pub fn readahead(task: &mut Task, fd: Fd, offset: i64, count: usize) -> Result<()> {
    let file = task.files.get(fd)?;
    host_call(|| file::read_ahead(on_host(&file, EINVAL)?, offset, count))
}

fn flush(task: &Task, fd: Fd, call: fn(&HostFd) -> Result<()>) -> Result<()> {
    let file = task.files.get(fd)?;
    let host = on_host(&file, EINVAL)?;
    slow_host_call(|| call(host))
}

pub fn fsync(task: &mut Task, fd: Fd) -> Result<()> {
    flush(task, fd, file::sync)
}

pub fn fdatasync(task: &mut Task, fd: Fd) -> Result<()> {
    flush(task, fd, file::sync_data)
}

pub fn syncfs(task: &mut Task, fd: Fd) -> Result<()> {
    // The file systems of pipes, sockets and the like have nothing to write.
    task.files.get(fd)?.file.host_fd().map_or(Ok(()), |host| slow_host_call(|| file::sync_file_system(host)))
}

pub fn sync_file_range(task: &mut Task, fd: Fd, offset: i64, length: i64, flags: u32) -> Result<()> {
    let file = task.files.get(fd)?;
    host_call(|| file::sync_range(on_host(&file, ESPIPE)?, offset, length, flags))
}

pub fn sync(_: &mut Task) -> Result<()> {
    slow_host_call(|| {
        file::sync_all();
        Ok(())
    })
}

pub fn cachestat(task: &mut Task, fd: Fd, range: Address, counts: Address, flags: u32) -> Result<()> {
    let (open, range) = (task.files.get(fd)?, range.read()?);
    let host = on_host(&open, EINVAL)?;
    counts.write(&fs::as_caller(&task.caller, None, || file::cache_state(host, range, flags))?)
}
