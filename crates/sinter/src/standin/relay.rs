//! Passes a stand-in's signals on to the monitor, and stops the stand-in when its guest stops.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sinter_control::standin::{self, MESSAGE_BYTES, Report, SignalInfo, WAKE_CODE};

use super::native;
use super::settings::{F_SETSIG, POLL_MSG};
use crate::sys::{children, packet, raw, signals};

/// Sends a report. If the monitor has gone, the next read of the socket says so.
pub fn report(socket: BorrowedFd<'_>, report: Report, descriptor: Option<BorrowedFd<'_>>) {
    if let Ok(bytes) = standin::encode(&report, &mut [0; MESSAGE_BYTES]) {
        let _ = packet::send(socket, bytes, descriptor.as_slice());
    }
}

/// Deals with one signal, if one waits. `reaped` gets the pid and wait status of each child that has ended.
pub fn signal(socket: BorrowedFd<'_>, signals: BorrowedFd<'_>, mut reaped: impl FnMut(i32, i32)) {
    let Some(info) = signals::take(signals) else { return };
    if (info.signal, info.code) == (libc::SIGIO, POLL_MSG) {
        report(socket, Report::Written, None);
    } else if !is_own_affair(&info) {
        report(socket, Report::Signal(info), None);
    }
    if info.signal != libc::SIGCHLD {
        return;
    }
    while let Some((pid, status, usage)) = children::changed() {
        if native::HAS_RUN.load(SeqCst) {
            report(socket, Report::Native { pid, status, usage }, None);
        }
        if children::has_ended(status) {
            reaped(pid, status);
        } else {
            report(socket, Report::Child { pid, stopped: libc::WIFSTOPPED(status) }, None);
        }
    }
}

/// Whether the signal is about a real child, or only served to wake this stand-in.
fn is_own_affair(info: &SignalInfo) -> bool {
    let has_kernel_reason = (1..=6).contains(&info.code);
    match info.signal {
        libc::SIGCHLD => has_kernel_reason,
        libc::SIGCONT => has_kernel_reason || info.code == WAKE_CODE,
        _ => false,
    }
}

/// Stops this process with `signal`, until somebody sends it SIGCONT or the monitor writes or hangs up.
pub fn stop(socket: BorrowedFd<'_>, signal: i32) {
    let control = |command: i32, value: i32| {
        // SAFETY: the commands below take an integer, and cannot fail on a socket.
        let _ =
            unsafe { raw::syscall(libc::SYS_fcntl, [socket.as_raw_fd(), command, value, 0].map(|word| word as usize)) };
    };
    control(libc::F_SETOWN, rustix::process::getpid().as_raw_pid());
    control(F_SETSIG, libc::SIGCONT);
    control(libc::F_SETFL, libc::O_ASYNC);
    let is_continued = || signals::pending() & signals::bit(libc::SIGCONT) != 0;
    if poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(0) && !is_continued() {
        signals::reset(signal);
        signals::raise(signal);
        signals::mask(libc::SIG_UNBLOCK, signals::bit(signal));
        signals::mask(libc::SIG_BLOCK, signals::bit(signal));
        if !is_continued() {
            // Linux dropped the signal, as it does in an orphaned group. Then the guest must not stay stopped.
            signals::raise(libc::SIGCONT);
        }
    }
    control(libc::F_SETFL, 0);
}
