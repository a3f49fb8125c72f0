//! Signal masks and dispositions, and reading signals from a descriptor.

use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::{Errno, Result};
use sinter_control::standin::SignalInfo;

use super::raw::syscall;
use crate::Context;

const SET_BYTES: usize = size_of::<u64>();

/// The mask that holds only `signal`, which is from 1 to 64.
pub const fn bit(signal: i32) -> u64 {
    1u64.wrapping_shl((signal as u32).wrapping_sub(1))
}

/// Changes the mask, with a `SIG_BLOCK`, `SIG_UNBLOCK` or `SIG_SETMASK`, and returns the old one.
pub fn mask(how: libc::c_int, set: u64) -> u64 {
    let mut old = 0u64;
    let arguments = [how as usize, &raw const set as usize, &raw mut old as usize, SET_BYTES];
    // SAFETY: both pointers are to live sets of the size given, so the call cannot fail either.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

/// The blocked signals that wait for this process.
pub fn pending() -> u64 {
    let mut set = 0u64;
    // SAFETY: the pointer is to a live set of the size given, so the call cannot fail either.
    let _ = unsafe { syscall(libc::SYS_rt_sigpending, [&raw mut set as usize, SET_BYTES, 0, 0]) };
    set
}

/// Drops `signal` if it is blocked and waits.
pub fn discard(signal: i32) {
    wait_for(signal, Duration::ZERO);
}

/// Takes a blocked signal. False if the time runs out first.
pub fn wait_for(signal: i32, timeout: Duration) -> bool {
    let (set, time) = (bit(signal), [timeout.as_secs(), timeout.subsec_nanos().into()]);
    let arguments = [&raw const set as usize, 0, time.as_ptr() as usize, SET_BYTES];
    // SAFETY: the pointers are to a live set of the size given and to a `timespec`, which are only read.
    unsafe { syscall(libc::SYS_rt_sigtimedwait, arguments) != Err(Errno::AGAIN) }
}

/// Whether `signal` is ignored.
pub fn is_ignored(signal: i32) -> bool {
    let mut action = [0usize; 4];
    // SAFETY: the kernel's `struct sigaction` is four words, the handler first, and nothing is installed.
    let read =
        unsafe { syscall(libc::SYS_rt_sigaction, [signal as usize, 0, action.as_mut_ptr() as usize, SET_BYTES]) };
    read.is_ok() && action[0] == libc::SIG_IGN
}

/// Gives `signal` its default action. SIGKILL and SIGSTOP have it already.
pub fn reset(signal: i32) {
    set_action(signal, libc::SIG_DFL);
}

/// Has `signal` ignored, unless it cannot be.
pub fn ignore(signal: i32) {
    set_action(signal, libc::SIG_IGN);
}

fn set_action(signal: i32, default_or_ignore: libc::sighandler_t) {
    let action = [default_or_ignore, 0, 0, 0];
    // SAFETY: the kernel's `struct sigaction` is four words, and this one names no handler.
    let _ = unsafe { syscall(libc::SYS_rt_sigaction, [signal as usize, action.as_ptr() as usize, 0, SET_BYTES]) };
}

/// `kill`, for any signal and any target.
pub fn kill(target: i32, signal: i32) -> Result<()> {
    // SAFETY: the call takes no pointer.
    unsafe { syscall(libc::SYS_kill, [target as usize, signal as usize, 0, 0]) }.map(drop)
}

/// Sends `signal` to this process.
pub fn raise(signal: i32) {
    let _ = kill(rustix::process::getpid().as_raw_pid(), signal);
}

/// Ends this process by a signal whose default action does that.
pub fn die_of(signal: i32) -> ! {
    reset(signal);
    raise(signal);
    mask(libc::SIG_UNBLOCK, bit(signal));
    // The first process of a pid namespace cannot kill itself.
    super::raw::exit(128 + signal)
}

/// `rt_sigqueueinfo`, with this process as the sender.
pub fn queue(pid: i32, signal: i32, code: i32, value: u64) -> Result<()> {
    let (sender, user) = (rustix::process::getpid().as_raw_pid(), rustix::process::getuid().as_raw());
    let mut info = [0u32; 32];
    info[..8].copy_from_slice(&[
        signal as u32,
        0,
        code as u32,
        0,
        sender as u32,
        user,
        value as u32,
        (value >> 32) as u32,
    ]);
    // SAFETY: `info` has the 128 bytes of a `siginfo_t`, and is only read.
    unsafe { syscall(libc::SYS_rt_sigqueueinfo, [pid as usize, signal as usize, info.as_ptr() as usize, 0]) }.map(drop)
}

/// Every signal that this process receives, as a descriptor.
#[derive(Debug)]
pub struct Signals(OwnedFd);

impl Signals {
    /// Blocks all signals for good, so that they can be read. An ignored signal arrives too while it is blocked.
    pub fn capture() -> crate::Result<Self> {
        mask(libc::SIG_SETMASK, u64::MAX);
        // While SIGCHLD is ignored, Linux neither sends it nor keeps a child's status.
        reset(libc::SIGCHLD);
        Self::reading(u64::MAX)
    }

    /// Reads only these of the signals that have been captured. The others stay pending.
    pub(crate) fn reading(set: u64) -> crate::Result<Self> {
        let flags = (libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) as usize;
        // SAFETY: the pointer is to a live set of the size given.
        let opened = unsafe { syscall(libc::SYS_signalfd4, [usize::MAX, &raw const set as usize, SET_BYTES, flags]) };
        let descriptor = opened.context("cannot open a signalfd")?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }))
    }

    /// The next signal that waits, if any.
    pub fn take(&self) -> Option<SignalInfo> {
        take(self.as_fd())
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The next signal of whichever process reads this signalfd.
pub fn take(signals: BorrowedFd<'_>) -> Option<SignalInfo> {
    // SAFETY: the structure holds only integers, for which zero is a value.
    let mut info: libc::signalfd_siginfo = unsafe { mem::zeroed() };
    let arguments = [signals.as_raw_fd() as usize, &raw mut info as usize, size_of_val(&info), 0];
    // SAFETY: the pointer and the length are those of `info`, in which any bytes are valid.
    unsafe { syscall(libc::SYS_read, arguments) }.ok()?;
    Some(SignalInfo {
        signal: info.ssi_signo as i32,
        code: info.ssi_code,
        pid: info.ssi_pid as i32,
        uid: info.ssi_uid,
        value: info.ssi_ptr,
    })
}
