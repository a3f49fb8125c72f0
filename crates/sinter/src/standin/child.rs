//! The stand-in of a process that a guest forked.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Result, retry_on_intr};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CapabilitySet;
use sinter_control::standin::MESSAGE_BYTES;

use super::requests::{self, Outcome};
use super::{relay, rights, stacks};
use crate::sys::{raw, signals};

/// What a child finds at the top of its stack.
#[repr(align(16))]
struct Birth {
    socket: RawFd,
    signals: RawFd,
    ceiling: CapabilitySet,
}

/// Starts a child of this process that serves `socket`. Returns its pid.
pub fn start(socket: BorrowedFd<'_>, signals: BorrowedFd<'_>) -> Result<i32> {
    let stack = stacks::take()?;
    let birth = stack.top.cast::<Birth>().wrapping_sub(1);
    // SAFETY: the stack is aligned and stays taken until Linux clears the word, which is never unmapped. `main` gets
    // two open descriptors, and it and all that it calls keep to raw syscalls.
    let started = unsafe {
        birth.write(Birth { socket: socket.as_raw_fd(), signals: signals.as_raw_fd(), ceiling: rights::ceiling() });
        raw::clone_vm(libc::CLONE_CHILD_CLEARTID, birth.cast(), stack.taken.as_ptr(), main, birth as usize)
    };
    started.inspect_err(|_| stack.taken.store(0, Ordering::Release))
}

/// # Safety
///
/// `birth` is the address of a [`Birth`] with two open descriptors, and this is a new process, with a descriptor table of its own.
unsafe extern "C" fn main(birth: usize) -> ! {
    // SAFETY: the caller's promise.
    let Birth { socket, signals, ceiling } = unsafe { (birth as *const Birth).read() };
    if ceiling.bits() != u64::MAX && rights::lower_to(ceiling).is_err() {
        raw::exit(1);
    }
    // SAFETY: the owners of the other descriptors are on the parent's stack, to which this process never returns.
    // These two stay open until it exits.
    let (socket, signals) = unsafe {
        raw::close_all_but(&[socket.min(signals), socket.max(signals)]);
        (BorrowedFd::borrow_raw(socket), BorrowedFd::borrow_raw(signals))
    };
    let mut watched = [PollFd::new(&socket, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
    let mut count = watched.len();
    while retry_on_intr(|| poll(watched.get_mut(..count).unwrap_or_default(), None)).is_ok() {
        let [has_request, has_signal] = watched.each_ref().map(|entry| !entry.revents().is_empty());
        if has_signal && count == watched.len() {
            relay::signal(socket, signals, |_, _| {});
        }
        if !has_request {
            continue;
        }
        match requests::serve_one(socket, signals, &mut [0; MESSAGE_BYTES]) {
            Outcome::Served | Outcome::Confined => {}
            Outcome::Prepared => count = 1,
            Outcome::Execute(program) => program.execute(),
            // Its parent would take an exit for the program's.
            _ if count == 1 => signals::raise(libc::SIGKILL),
            Outcome::Exit(status) => exit_like(status),
            _ => break,
        }
    }
    raw::exit(0)
}

/// A parent in the pod gets the guest's wait status from the monitor. An orphan's reaper, such as systemd, gets it this way.
fn exit_like(status: i32) -> ! {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ};
    // Before Linux 5.16, a signal that dumps core ends all who share this memory.
    let cores = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ];
    end_as(if libc::WIFSIGNALED(status) && cores.contains(&libc::WTERMSIG(status)) { SIGKILL } else { status }, None)
}

/// Ends with a wait status, once `pipe` is hung up.
pub fn end_as(status: i32, pipe: Option<OwnedFd>) -> ! {
    pipe.inspect(|pipe| _ = retry_on_intr(|| poll(&mut [PollFd::new(pipe, PollFlags::empty())], None)));
    if libc::WIFSIGNALED(status) {
        // A limit of 1 stops a core that goes to a pipe too. Being undumpable would hold for all who share this memory.
        let limit = Some(getrlimit(Resource::Core).maximum.unwrap_or(1).min(1));
        let _ = setrlimit(Resource::Core, Rlimit { current: limit, maximum: limit });
        signals::die_of(libc::WTERMSIG(status));
    }
    raw::exit(libc::WEXITSTATUS(status))
}
