//! kcmp(2).

use alloc::sync::Arc;
use core::cmp::Ordering;

use crate::abi::errno::{EBADF, EINVAL, EPERM};
use crate::abi::{Fd, Pid, Result};
use crate::process::Task;

pub(super) fn kcmp(task: &mut Task, first: Pid, second: Pid, kind: u32, first_fd: Fd, second_fd: Fd) -> Result<u32> {
    const FILE: u32 = 0;
    const MEMORY: u32 = 1;
    const FILES: u32 = 2;
    const DIRECTORIES: u32 = 3;
    const SIGNAL_ACTIONS: u32 = 4;
    let identity = |tid, fd| {
        let member = task.process.pid_namespace.member(tid)?;
        let resources = task.member.may_inspect(&member).then(|| member.resources()).ok_or(EPERM)?;
        Ok(match kind {
            FILE => Arc::as_ptr(&resources.files.upgrade().ok_or(EBADF)?.get_any(fd)?).addr(),
            MEMORY => Arc::as_ptr(&resources.memory).addr(),
            FILES => resources.files.as_ptr().addr(),
            DIRECTORIES => resources.directories.as_ptr().addr(),
            SIGNAL_ACTIONS => Arc::as_ptr(&member.process.signals).addr(),
            _ => return Err(EINVAL),
        })
    };
    Ok(match identity(first, first_fd)?.cmp(&identity(second, second_fd)?) {
        Ordering::Equal => 0,
        Ordering::Less => 1,
        Ordering::Greater => 2,
    })
}
