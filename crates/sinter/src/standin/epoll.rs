//! Changes an epoll instance that processes share. Linux knows an entry by its file and its number, so the file must have the
//! guest's number for the length of the call.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};

use crate::sys::raw;

/// `epoll_ctl`. Whatever has that number in this process gets it back.
pub fn control(epoll: OwnedFd, operation: u32, number: RawFd, file: OwnedFd, event: libc::epoll_event) -> Result<i32> {
    let call = |call, arguments: [RawFd; 3], last| {
        let [first, second, third] = arguments.map(|word| word as usize);
        // SAFETY: a stand-in has one thread, so nothing uses a number while it is lent. Only `epoll_ctl` takes a pointer,
        // through which it reads one event.
        unsafe { raw::syscall(call, [first, second, third, last]) }.map(|result| result as RawFd)
    };
    let change = |epoll| call(libc::SYS_epoll_ctl, [epoll, operation as i32, number], &raw const event as usize);
    let (epoll, file) = (epoll.as_raw_fd(), file.as_raw_fd());
    if file == number {
        return change(epoll);
    }
    let held = match call(libc::SYS_fcntl, [number, libc::F_GETFD, 0], 0) {
        Err(Errno::BADF) => None,
        flags => Some((flags?, call(libc::SYS_dup, [number, 0, 0], 0)?)),
    };
    let epoll = held.filter(|_| epoll == number).map_or(epoll, |(_, copy)| copy);
    let outcome = call(libc::SYS_dup3, [file, number, 0], 0).and_then(|_| change(epoll));
    let _ = match held {
        Some((flags, copy)) => call(libc::SYS_dup3, [copy, number, if flags == 0 { 0 } else { libc::O_CLOEXEC }], 0),
        None => Ok(0),
    };
    let _ = call(libc::SYS_close, [held.map_or(number, |(_, copy)| copy), 0, 0], 0);
    outcome
}
