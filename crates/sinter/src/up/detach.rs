//! `sinter up -d`: the supervisor is a child, and its parent passes its messages on until every program is ready.

use std::io::{self, Write};
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::sys::signals::kill;
use crate::text::shell_status;
use crate::{Context, Result, Signals, child, wait_readable};

/// What the supervisor writes to its standard error to let the parent go. No message holds it.
pub const READY: u8 = 0;

/// Returns `None` in the supervisor, and in the parent its exit status. This must come before any descriptor is opened,
/// and while there is one thread.
pub fn detach() -> Result<Option<u8>> {
    let signals = Signals::capture()?;
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).context("cannot make a pipe")?;
    // SAFETY: there is no other thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("cannot start a process"),
        0 => {
            drop((signals, reader));
            // SAFETY: only `writer` has an owner, which gives it up below.
            let left = unsafe { child::leave_session(None, Some(writer.as_fd()), &[]) };
            let _ = writer.into_raw_fd();
            left.map(|()| None)
        }
        pid => {
            drop(writer);
            relay(pid, &reader, &signals).map(Some)
        }
    }
}

fn relay(supervisor: i32, messages: &OwnedFd, signals: &Signals) -> Result<u8> {
    let mut buffer = [0; 4096];
    loop {
        let ready = wait_readable(&[messages.as_fd(), signals.as_fd()], None)?;
        if let Some(signal @ (libc::SIGINT | libc::SIGTERM | libc::SIGQUIT)) = signals.take().map(|info| info.signal) {
            let _ = kill(supervisor, signal);
        }
        if !ready[0] {
            continue;
        }
        let length = rustix::io::read(messages, &mut buffer).context("cannot hear from the pod")?;
        let end = buffer[..length].iter().position(|byte| *byte == READY);
        // There is nobody to tell of a failure.
        let _ = io::stderr().write_all(&buffer[..end.unwrap_or(length)]);
        if end.is_some() {
            return Ok(0);
        }
        if length == 0 {
            let waited = waitpid(Pid::from_raw(supervisor), WaitOptions::empty()).context("cannot wait for the pod")?;
            // A pod that was interrupted has stopped in good order, but it is not up.
            return Ok(waited.map_or(0, |(_, status)| shell_status(status.as_raw())).max(1));
        }
    }
}
