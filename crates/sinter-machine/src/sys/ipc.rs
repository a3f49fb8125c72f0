//! System V semaphores and message queues, and POSIX message queues. Addresses are the running guest's.

use core::ffi::CStr;

use super::timespec;
use crate::raw::{call, call_interruptibly};
use crate::{HostFd, Result, window};

/// `semctl`'s command whose argument is a number.
pub const SET_VALUE: u32 = 16;
const ATTRIBUTE_BYTES: usize = 64;

/// The fields of a `struct sembuf`: the semaphore, the change and the flags.
pub type Operation = [i16; 3];

/// `semget`.
pub fn semaphores(key: i32, count: i32, flags: u32) -> Result<usize> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_semget, key, count, flags) }
}

/// `semtimedop`.
pub fn operate(id: i32, operations: &[Operation], timeout_ns: Option<u64>) -> Result<()> {
    let timeout = timeout_ns.map(timespec);
    let timeout = timeout.as_ref().map_or(core::ptr::null(), |timeout| timeout.as_ptr());
    // SAFETY: the kernel only reads the slice and the timeout.
    unsafe { call_interruptibly!(__NR_semtimedop, id, operations.as_ptr(), operations.len(), timeout) }.map(drop)
}

/// `semctl`.
pub fn control_semaphores(id: i32, number: i32, command: u32, argument: usize) -> Result<usize> {
    const IPC_STAT: u32 = 2;
    const WHOLE_SET: [u32; 2] = [13, 17];
    // `IPC_SET`, `IPC_STAT`, `IPC_INFO`, `SEM_STAT`, `SEM_INFO` and `SEM_STAT_ANY`.
    const WITH_RECORD: [u32; 6] = [1, IPC_STAT, 3, 18, 19, 20];
    let mut record = [0usize; 13];
    let argument = if WHOLE_SET.contains(&command) {
        // SAFETY: the kernel writes one `semid64_ds`, which the array holds.
        unsafe { call!(__NR_semctl, id, 0, IPC_STAT, record.as_mut_ptr()) }?;
        window::check(argument, 2 * record[10]).map(|()| argument)?
    } else if WITH_RECORD.contains(&command) {
        window::check(argument, size_of_val(&record)).map(|()| argument)?
    } else if command == SET_VALUE {
        argument
    } else {
        0
    };
    // SAFETY: the argument is a number, null, or checked for all that the command uses of it.
    unsafe { call!(__NR_semctl, id, number, command, argument) }
}

/// `msgget`.
pub fn queue(key: i32, flags: u32) -> Result<usize> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_msgget, key, flags) }
}

/// `msgctl`.
pub fn control_queue(id: i32, command: u32, buffer: usize) -> Result<usize> {
    const RECORD_BYTES: usize = 120;
    // A buffer that the guest may not use becomes null, since not every command looks at it.
    let buffer = window::check(buffer, RECORD_BYTES).map_or(0, |()| buffer);
    // SAFETY: no command uses more than a `msqid64_ds`, and that much is outside the window.
    unsafe { call!(__NR_msgctl, id, command, buffer) }
}

/// `msgsnd`.
pub fn send(id: i32, message: usize, length: usize, flags: u32) -> Result<usize> {
    window::check(message, length.saturating_add(8))?;
    // SAFETY: the type and the text are outside the window.
    unsafe { call_interruptibly!(__NR_msgsnd, id, message, length, flags) }
}

/// `msgrcv`.
pub fn receive(id: i32, message: usize, length: usize, kind: i64, flags: u32) -> Result<usize> {
    window::check(message, length.saturating_add(8))?;
    // SAFETY: the type and the text are outside the window.
    unsafe { call_interruptibly!(__NR_msgrcv, id, message, length, kind, flags) }
}

/// `mq_open`.
pub fn open_named(name: &CStr, flags: u32, mode: u32, attributes: usize) -> Result<HostFd> {
    window::check(attributes, ATTRIBUTE_BYTES)?;
    // SAFETY: the kernel only reads the name and the attributes, and makes a new descriptor.
    unsafe { call!(__NR_mq_open, name.as_ptr(), flags, mode, attributes) }.map(HostFd::new)
}

/// `mq_unlink`.
pub fn remove_named(name: &CStr) -> Result<usize> {
    // SAFETY: the kernel only reads the name.
    unsafe { call!(__NR_mq_unlink, name.as_ptr()) }
}

/// `mq_getsetattr`.
pub fn swap_attributes(queue: &HostFd, new: usize, old: usize) -> Result<usize> {
    window::check(new, ATTRIBUTE_BYTES).and(window::check(old, ATTRIBUTE_BYTES))?;
    // SAFETY: both structures are outside the window.
    unsafe { call!(__NR_mq_getsetattr, queue.number(), new, old) }
}

/// `mq_timedsend`, until a time of the real-time clock.
pub fn send_named(queue: &HostFd, text: usize, length: usize, priority: u32, until_ns: u64) -> Result<usize> {
    window::check(text, length)?;
    let until = timespec(until_ns);
    // SAFETY: the text is outside the window, and the kernel only reads the time.
    unsafe { call_interruptibly!(__NR_mq_timedsend, queue.number(), text, length, priority, until.as_ptr()) }
}

/// `mq_timedreceive`, until a time of the real-time clock.
pub fn receive_named(queue: &HostFd, text: usize, length: usize, priority: usize, until_ns: u64) -> Result<usize> {
    window::check(text, length).and(window::check(priority, 4))?;
    let until = timespec(until_ns);
    // SAFETY: the text and the priority are outside the window, and the kernel only reads the time.
    unsafe { call_interruptibly!(__NR_mq_timedreceive, queue.number(), text, length, priority, until.as_ptr()) }
}
