//! Forks of the supervisor that run a part of this program: to start a program, to make a check or to serve metrics.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, set_parent_process_death_signal, waitpid};

use crate::sys::{raw, signals};
use crate::text::{say, set_voice};
use crate::{Context, Error, Result};

/// Ends without a word if a child has done what it was started for. Otherwise it tells why not.
pub struct Verdict(File);

impl Verdict {
    /// Waits for it.
    pub fn read(&mut self) -> Result<()> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).context("cannot hear from a new process")?;
        let Some((&status, message)) = bytes.split_first() else { return Ok(()) };
        Err(Error { status, message: String::from_utf8_lossy(message).into() })
    }
}

impl AsFd for Verdict {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Runs `body` in a child that ends with this process, and returns its pid.
///
/// The child leads a session, out of the terminal's reach, so that Ctrl-C stops programs in order and not all at once. It
/// writes to `output`, or to nothing, and has no other descriptor but those in `kept`. `body` may give the verdict early,
/// by closing its file.
pub fn start(
    output: Option<BorrowedFd<'_>>,
    kept: &[RawFd],
    body: impl FnOnce(&mut Option<File>) -> Result<()>,
) -> Result<(i32, Verdict)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).context("cannot make a pipe")?;
    let parent = getpid();
    // SAFETY: no other thread may hold a lock that the child needs. The only one is the printer's, which the child does
    // not use. It never returns from this function.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("cannot start a process"),
        0 => {
            set_voice(None);
            let kept = [kept, &[writer.as_raw_fd()]].concat();
            let mut verdict = Some(File::from(writer));
            // SAFETY: the owners of the other descriptors are in the parent's frames, to which this process never returns.
            let prepared = unsafe { leave_session(output, output, &kept) }.and_then(|()| follow(Some(parent)));
            let Err(error) = prepared.and_then(|()| body(&mut verdict)) else { raw::exit(0) };
            match verdict {
                Some(mut verdict) => drop(verdict.write_all(&[&[error.status], error.message.as_bytes()].concat())),
                None => say(&error),
            }
            raw::exit(error.status.into())
        }
        pid => Ok((pid, Verdict(reader.into()))),
    }
}

/// Starts a session with these standard streams, for which `None` is `/dev/null`, and closes every other descriptor but
/// those in `kept`.
///
/// # Safety
///
/// Nothing in this process may use or drop one of the others afterwards.
pub unsafe fn leave_session(
    output: Option<BorrowedFd<'_>>,
    errors: Option<BorrowedFd<'_>>,
    kept: &[RawFd],
) -> Result<()> {
    let connect = || -> io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(output.unwrap_or(null.as_fd()))?;
        Ok(rustix::stdio::dup2_stderr(errors.unwrap_or(null.as_fd()))?)
    };
    connect().context("cannot set up the standard streams")?;
    let mut kept = [&[0, 1, 2], kept].concat();
    kept.sort_unstable();
    // SAFETY: the caller's promise.
    unsafe { raw::close_all_but(&kept) };
    rustix::process::setsid().map(drop).context("cannot start a session")
}

/// Has this process killed when `parent` ends.
pub fn follow(parent: Option<Pid>) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL)).context("cannot follow the supervisor")?;
    if getppid() == parent { Ok(()) } else { Err(Error::new("the supervisor has ended")) }
}

/// Kills a child, which may not have its own group yet, and that group.
pub fn kill_group(pid: i32) {
    let _ = (signals::kill(pid, libc::SIGKILL), signals::kill(-pid, libc::SIGKILL));
}

/// Kills a child that has not been reaped, and reaps it.
pub fn end(pid: i32) {
    kill_group(pid);
    let _ = waitpid(Pid::from_raw(pid), WaitOptions::empty());
}
