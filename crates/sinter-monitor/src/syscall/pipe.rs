//! Making pipes and eventfds.

use linux_raw_sys::general::{EFD_SEMAPHORE, O_CLOEXEC, O_DIRECT, O_EXCL, O_NONBLOCK, O_RDWR};

use crate::abi::errno::{EINVAL, ENOPKG};
use crate::abi::{Address, Fd, Result};
use crate::file::{Description, EventFd, File, PipeEnd};
use crate::process::Task;

/// Gives a descriptor to a file that has no inode. `flags` may have `O_CLOEXEC` and `O_NONBLOCK`.
pub(super) fn install_anonymous(task: &Task, file: impl File, flags: u32) -> Result<Fd> {
    if flags & !(O_CLOEXEC | O_NONBLOCK) != 0 {
        return Err(EINVAL.because("unknown flags"));
    }
    task.files.install(&task.caller, Description::open(file, O_RDWR | flags & O_NONBLOCK), flags & O_CLOEXEC != 0)
}

pub(super) fn pipe(task: &mut Task, ends: Address) -> Result<()> {
    pipe2(task, ends, 0)
}

pub(super) fn pipe2(task: &mut Task, ends: Address, flags: u32) -> Result<()> {
    match flags & !(O_CLOEXEC | O_NONBLOCK | O_DIRECT) {
        0 => {}
        O_EXCL => return Err(ENOPKG.because("there are no notification pipes")),
        _ => return Err(EINVAL.because("unknown flags")),
    }
    let [reader, writer] = PipeEnd::pair(&task.caller, flags);
    let install = |end| task.files.install(&task.caller, end, flags & O_CLOEXEC != 0);
    let undo = |fd| drop(task.files.remove(fd));
    let reader = install(reader)?;
    let writer = install(writer).inspect_err(|_| undo(reader))?;
    ends.write(&[reader.0, writer.0]).inspect_err(|_| [reader, writer].into_iter().for_each(undo))
}

pub(super) fn eventfd(task: &mut Task, count: u32) -> Result<Fd> {
    eventfd2(task, count, 0)
}

pub(super) fn eventfd2(task: &mut Task, count: u32, flags: u32) -> Result<Fd> {
    install_anonymous(task, EventFd::new(count, flags & EFD_SEMAPHORE != 0), flags & !EFD_SEMAPHORE)
}
