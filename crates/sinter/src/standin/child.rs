//! The stand-in of a process that a guest forked.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Result, retry_on_intr};
use sinter_control::standin::MESSAGE_BYTES;

use super::requests::{self, Outcome};
use super::{relay, stacks};
use crate::sys::raw;

/// Starts a child of this process that serves `socket`. Returns its pid.
pub fn start(socket: BorrowedFd<'_>, signals: BorrowedFd<'_>) -> Result<i32> {
    let stack = stacks::take()?;
    let descriptors = (socket.as_raw_fd() as usize) << 32 | signals.as_raw_fd() as usize;
    // SAFETY: the stack is aligned and stays taken until Linux clears the word, which is never unmapped. `main` gets
    // two open descriptors, and it and all that it calls keep to raw syscalls.
    let started =
        unsafe { raw::clone_vm(libc::CLONE_CHILD_CLEARTID, stack.top, stack.taken.as_ptr(), main, descriptors) };
    started.inspect_err(|_| stack.taken.store(0, Ordering::Release))
}

/// # Safety
///
/// `descriptors` holds two open descriptors, and this is a new process, with a descriptor table of its own.
unsafe extern "C" fn main(descriptors: usize) -> ! {
    let (socket, signals) = ((descriptors >> 32) as RawFd, descriptors as RawFd);
    // SAFETY: the owners of the other descriptors are on the parent's stack, to which this process never returns.
    // These two stay open until it exits.
    let (socket, signals) = unsafe {
        raw::close_all_but(&[socket.min(signals), socket.max(signals)]);
        (BorrowedFd::borrow_raw(socket), BorrowedFd::borrow_raw(signals))
    };
    let mut watched = [PollFd::new(&socket, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
    while retry_on_intr(|| poll(&mut watched, None)).is_ok() {
        let [has_request, has_signal] = watched.each_ref().map(|entry| !entry.revents().is_empty());
        if has_signal {
            relay::signal(socket, signals, |_, _| {});
        }
        if has_request && requests::serve_one(socket, signals, &mut [0; MESSAGE_BYTES]) != Outcome::Served {
            break;
        }
    }
    // Only another stand-in waits for this one. The guest's parent gets its status from the monitor.
    raw::exit(0)
}
