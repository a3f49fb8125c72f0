//! Closing and duplicating descriptors.

use alloc::sync::Arc;

use linux_raw_sys::general::O_CLOEXEC;

use super::check_flags;
use crate::abi::errno::EINVAL;
use crate::abi::{Fd, Result};
use crate::net::Socket;
use crate::net::bypass::proxy::frontend;
use crate::process::Task;

const CLOSE_RANGE_UNSHARE: u32 = 1 << 1;
const CLOSE_RANGE_CLOEXEC: u32 = 1 << 2;

pub fn close(task: &mut Task, fd: Fd) -> Result<()> {
    let file = task.files.remove(fd)?;
    if let Ok(socket) = Socket::of(&file)
        && Arc::strong_count(&file) == 1
    {
        socket.linger(&task.caller);
    }
    task.files.close(file).inspect(|()| frontend::settle())
}

pub fn close_range(task: &mut Task, first: u32, last: u32, flags: u32) -> Result<()> {
    check_flags(flags, CLOSE_RANGE_UNSHARE | CLOSE_RANGE_CLOEXEC)?;
    if first > last {
        return Err(EINVAL);
    }
    if flags & CLOSE_RANGE_UNSHARE != 0 {
        task.unshare_files()?;
    }
    let range = first as usize..=last as usize;
    if flags & CLOSE_RANGE_CLOEXEC == 0 {
        task.files.close_where(|number, _| range.contains(&number));
    } else {
        task.files.close_range_on_exec(range);
    }
    Ok(())
}

pub fn dup(task: &mut Task, fd: Fd) -> Result<Fd> {
    task.files.install(&task.caller, task.files.get_any(fd)?, false)
}

pub fn dup2(task: &mut Task, old: Fd, new: Fd) -> Result<Fd> {
    if old == new { task.files.get_any(old).map(|_| new) } else { dup3(task, old, new, 0) }
}

pub fn dup3(task: &mut Task, old: Fd, new: Fd, flags: u32) -> Result<Fd> {
    check_flags(flags, O_CLOEXEC)?;
    if old == new {
        return Err(EINVAL);
    }
    if let Some(replaced) = task.files.replace(&task.caller, new, task.files.get_any(old)?, flags != 0)? {
        // As dup2(2) says, this error is lost.
        let _ = task.files.close(replaced);
    }
    Ok(new)
}
