//! epoll(7).

use alloc::sync::Arc;

use linux_raw_sys::general::{EPOLL_CLOEXEC, EPOLL_CTL_DEL};

use super::pipe::install_anonymous;
use crate::abi::errno::EINVAL;
use crate::abi::{Address, Fd, Result, Timespec};
use crate::file::OpenFile;
use crate::poll::{Epoll, EpollEvent, Patience};
use crate::process::Task;
use crate::sched;
use crate::signal::SigSet;

const MAX_EVENTS: i32 = i32::MAX / size_of::<EpollEvent>() as i32;

#[inline]
fn instance(file: &OpenFile) -> Result<&Epoll> {
    file.downcast().ok_or_else(|| EINVAL.because("the descriptor is not an epoll instance"))
}

pub(super) fn epoll_create(task: &mut Task, size: i32) -> Result<Fd> {
    if size <= 0 { Err(EINVAL) } else { epoll_create1(task, 0) }
}

pub(super) fn epoll_create1(task: &mut Task, flags: u32) -> Result<Fd> {
    if flags & !EPOLL_CLOEXEC != 0 { Err(EINVAL) } else { install_anonymous(task, Epoll::default(), flags) }
}

pub(super) fn epoll_ctl(task: &mut Task, epoll: Fd, operation: u32, fd: Fd, event: Address) -> Result<()> {
    let event = if operation == EPOLL_CTL_DEL { EpollEvent { bits: 0, data: 0 } } else { event.read()? };
    let (epoll, file) = (task.file(epoll)?, task.file(fd)?);
    Epoll::check_watchable(&file)?;
    if Arc::ptr_eq(&epoll, &file) {
        return Err(EINVAL.because("an epoll instance cannot watch itself"));
    }
    instance(&epoll)?.control((&task.caller, &*task), operation, fd, &file, event)
}

#[inline]
fn wait(task: &Task, epoll: Fd, events: Address, room: i32, timeout_ns: Option<u64>) -> Result<usize> {
    let file = task.file(epoll)?;
    if !(1..=MAX_EVENTS).contains(&room) {
        return Err(EINVAL);
    }
    let patience = Patience::new(timeout_ns, |timeout| sched::soon().saturating_add(timeout));
    instance(&file)?.wait(&task.caller, events, room as usize, patience)
}

pub(super) fn epoll_wait(task: &mut Task, epoll: Fd, events: Address, room: i32, timeout_ms: i32) -> Result<usize> {
    wait(task, epoll, events, room, super::poll::from_ms(timeout_ms))
}

pub(super) fn epoll_pwait(
    task: &mut Task,
    epoll: Fd,
    events: Address,
    room: i32,
    timeout_ms: i32,
    mask: Address,
    size: usize,
) -> Result<usize> {
    task.with_signal_mask(SigSet::read_optional(mask, size)?, |task| epoll_wait(task, epoll, events, room, timeout_ms))
}

pub(super) fn epoll_pwait2(
    task: &mut Task,
    epoll: Fd,
    events: Address,
    room: i32,
    timeout: Address,
    mask: Address,
    size: usize,
) -> Result<usize> {
    let timeout_ns = Timespec::read_ns(timeout)?;
    task.with_signal_mask(SigSet::read_optional(mask, size)?, |task| wait(task, epoll, events, room, timeout_ns))
}
