//! System V semaphores and message queues, and POSIX message queues. All are the host's.
//!
//! A call is first made so that it cannot wait. Only if it would does a spare worker take over the other guests.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::{O_ACCMODE, O_CREAT, O_NONBLOCK, RLIMIT_MSGQUEUE};
use sinter_machine::HostFd;
use sinter_machine::sys::ipc::{self, Operation, SET_VALUE};

use super::ipc_pids::{self, Field};
use crate::abi::errno::{E2BIG, EAGAIN, EBADF, EINTR, ENOMSG, ERESTARTNOHAND, ERESTARTSYS, ETIMEDOUT};
use crate::abi::{Address, Errno, Fd, Result, Timespec};
use crate::file::Description;
use crate::fs::{HostFile, as_caller};
use crate::process::{self, IPC_NOWAIT, SEM_UNDO, Task};
use crate::sched::{host_call, slow_host_call};

const IPC_RMID: u32 = 0;
const GET_PID: u32 = 11;
const SET_ALL: u32 = 17;
/// The most operations in one call, whatever the host allows.
const MAX_OPERATIONS: u32 = 1 << 16;

/// Calls `call` with `IPC_NOWAIT` and then, if that gives `busy`, with 0. A signal ends the wait with `interrupted`.
fn try_then_wait<T>(task: &Task, [busy, interrupted]: [Errno; 2], call: impl Fn(u32) -> Result<T>) -> Result<T> {
    match as_caller(&task.caller, None, || call(IPC_NOWAIT)) {
        Err(errno) if errno == busy => slow_host_call(|| task.caller.credentials.assume().and_then(|()| call(0)))
            .map_err(|errno| {
                if errno == ERESTARTSYS && crate::wait::is_signalled(&task.caller.thread) { interrupted } else { errno }
            }),
        result => result,
    }
}

pub(super) fn semget(task: &mut Task, key: i32, count: i32, flags: u32) -> Result<usize> {
    as_caller(&task.caller, None, || ipc::semaphores(key, count, flags))
}

pub(super) fn semtimedop(task: &mut Task, id: i32, list: Address, count: u32, timeout: Address) -> Result<()> {
    let mut asked: Vec<Operation> =
        if count > MAX_OPERATIONS { return Err(E2BIG) } else { vec![[0; 3]; count as usize] };
    list.read_into(&mut asked[..])?;
    let timeout_ns = timeout.read_optional()?.map(Timespec::to_ns).transpose()?;
    try_then_wait(task, [EAGAIN, EINTR], |more| {
        let for_host = |&[number, change, flags]: &Operation| [number, change, flags | more as i16];
        ipc::operate(id, &asked.iter().map(for_host).collect::<Vec<_>>(), timeout_ns)
    })?;
    asked.iter().for_each(|&[number, ..]| ipc_pids::note(task, id, Field::Changer(number.into())));
    asked.iter().filter(|[.., flags]| flags & SEM_UNDO != 0).for_each(|&made| task.process.undo_at_end(id, made));
    Ok(())
}

pub(super) fn semop(task: &mut Task, id: i32, list: Address, count: u32) -> Result<()> {
    semtimedop(task, id, list, count, Address(0))
}

pub(super) fn semctl(task: &mut Task, id: i32, number: i32, command: u32, argument: usize) -> Result<usize> {
    let result = as_caller(&task.caller, None, || ipc::control_semaphores(id, number, command, argument))?;
    if matches!(command, IPC_RMID | SET_ALL | SET_VALUE) {
        process::forget_adjustments(id, (command == SET_VALUE).then_some(number as i16));
    }
    if command == SET_VALUE {
        ipc_pids::note(task, id, Field::Changer(number));
    }
    Ok(if command == GET_PID { ipc_pids::shown(id, Field::Changer(number), result as i32) as usize } else { result })
}

pub(super) fn msgget(task: &mut Task, key: i32, flags: u32) -> Result<usize> {
    as_caller(&task.caller, None, || ipc::queue(key, flags))
}

pub(super) fn msgctl(task: &mut Task, id: i32, command: u32, buffer: Address) -> Result<usize> {
    /// Where `struct msqid64_ds` has its pids.
    const PIDS_AT: usize = 96;
    let result = as_caller(&task.caller, None, || ipc::control_queue(id, command, buffer.0))?;
    // IPC_STAT; MSG_STAT and MSG_STAT_ANY, which give the id.
    let id = match command {
        2 => id,
        11 | 13 => result as i32,
        _ => return Ok(result),
    };
    ipc_pids::amend(id, [Field::Sender, Field::Receiver], buffer.plus(PIDS_AT)).map(|()| result)
}

pub(super) fn msgsnd(task: &mut Task, id: i32, message: Address, length: usize, flags: u32) -> Result<usize> {
    try_then_wait(task, [EAGAIN, ERESTARTNOHAND], |more| ipc::send(id, message.0, length, flags | more))
        .inspect(|_| ipc_pids::note(task, id, Field::Sender))
}

pub(super) fn msgrcv(
    task: &mut Task,
    id: i32,
    message: Address,
    length: usize,
    kind: i64,
    flags: u32,
) -> Result<usize> {
    try_then_wait(task, [ENOMSG, ERESTARTNOHAND], |more| ipc::receive(id, message.0, length, kind, flags | more))
        .inspect(|_| ipc_pids::note(task, id, Field::Receiver))
}

pub(super) fn mq_open(task: &mut Task, name: Address, flags: u32, mode: u32, attributes: Address) -> Result<Fd> {
    let (name, attributes) = (name.read_path()?, if flags & O_CREAT == 0 { 0 } else { attributes.0 });
    task.files.check_room(&task.caller)?;
    let open =
        || task.directories.view().call(&task.caller.credentials, || ipc::open_named(&name, flags, mode, attributes));
    let queue = task.memory.with_host_limit(&task.caller, RLIMIT_MSGQUEUE, open)?;
    task.files.install(
        &task.caller,
        Description::open(HostFile::pollable(queue)?, flags & (O_ACCMODE | O_NONBLOCK)),
        true,
    )
}

pub(super) fn mq_unlink(task: &mut Task, name: Address) -> Result<usize> {
    let name = name.read_path()?;
    as_caller(&task.caller, None, || ipc::remove_named(&name))
}

pub(super) fn mq_getsetattr(task: &mut Task, fd: Fd, new: Address, old: Address) -> Result<usize> {
    ipc::swap_attributes(task.files.get(fd)?.file.host_fd().ok_or(EBADF)?, new.0, old.0)
}

/// Calls `call` with a time that has passed and then, if it would wait, with the guest's.
fn until(task: &Task, fd: Fd, time: Address, call: impl Fn(&HostFd, u64) -> Result<usize>) -> Result<usize> {
    let until_ns = time.read_optional()?.map_or(Ok(i64::MAX as u64), Timespec::to_ns)?;
    let file = task.files.get(fd)?;
    let queue = file.file.host_fd().ok_or(EBADF)?;
    match host_call(|| call(queue, 0)) {
        Err(ETIMEDOUT) => slow_host_call(|| call(queue, until_ns)),
        result => result,
    }
}

pub(super) fn mq_timedsend(
    task: &mut Task,
    fd: Fd,
    text: Address,
    length: usize,
    priority: u32,
    time: Address,
) -> Result<usize> {
    until(task, fd, time, |queue, until_ns| ipc::send_named(queue, text.0, length, priority, until_ns))
}

pub(super) fn mq_timedreceive(
    task: &mut Task,
    fd: Fd,
    text: Address,
    length: usize,
    priority: Address,
    time: Address,
) -> Result<usize> {
    until(task, fd, time, |queue, until_ns| ipc::receive_named(queue, text.0, length, priority.0, until_ns))
}
