//! The parent of one run of a program, and the subreaper of all that it starts.
//!
//! A daemon leaves its session and loses its parent, but stays below this process. That tells whose it is without a cgroup.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::fs::OFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, WaitOptions, getpid, getppid};

use crate::child::{self, Verdict};
use crate::sys::{children, raw, signals};
use crate::{Context, Error, Result, Signals, wait_readable};

/// A pid and a wait status. The first report names the program's own process, and each later one a child that has ended.
type Report = [[u8; 4]; 2];

/// It is readable when a child has ended, and it ends after the last. Dropping it kills the program's own process.
pub struct Reaper {
    pub pid: i32,
    is_reaped: bool,
    /// The program's own process, until that has ended. Its pid is also its group and its session.
    pub leader: Option<i32>,
    reports: File,
    pub has_ended: bool,
}

impl Reaper {
    /// As [`child::start`], but with a reaper between this process and the child.
    pub fn start(
        output: Option<BorrowedFd<'_>>,
        kept: &[RawFd],
        body: impl FnOnce(&mut Option<File>) -> Result<()>,
    ) -> Result<(Self, Verdict)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).context("cannot make a pipe")?;
        let (pid, mut verdict) = child::start(output, &[kept, &[writer.as_raw_fd()]].concat(), |verdict| {
            fork_leader(writer.into())?;
            body(verdict)
        })?;
        let mut reaper = Self { pid, is_reaped: false, leader: None, reports: reader.into(), has_ended: false };
        let Ok((leader, _)) = reaper.read() else {
            return Err(verdict.read().err().unwrap_or_else(|| Error::new("a new process was killed")));
        };
        reaper.leader = Some(leader);
        rustix::fs::fcntl_setfl(&reaper.reports, OFlags::NONBLOCK).context("cannot make a pipe")?;
        Ok((reaper, verdict))
    }

    /// Takes note of a child of the supervisor that has ended, in case it was this one.
    pub fn child_ended(&mut self, pid: i32) {
        self.is_reaped |= pid == self.pid;
    }

    /// The pid and wait status of the next child that has ended, if there is one.
    pub fn next_ending(&mut self) -> Option<(i32, i32)> {
        match self.read() {
            Ok((pid, status)) => {
                self.leader.take_if(|leader| *leader == pid);
                Some((pid, status))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            Err(_) => {
                self.has_ended = true;
                // If the reaper was killed, the program has followed it.
                self.leader.take().map(|leader| (leader, libc::SIGKILL))
            }
        }
    }

    fn read(&mut self) -> io::Result<(i32, i32)> {
        let mut report = Report::default();
        self.reports.read_exact(report.as_flattened_mut())?;
        Ok(report.map(i32::from_ne_bytes).into())
    }
}

impl AsFd for Reaper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reports.as_fd()
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        if !self.is_reaped {
            child::end(self.pid);
        }
    }
}

/// Makes this process the reaper, and returns only in its child.
fn fork_leader(reports: File) -> Result<()> {
    rustix::process::set_child_subreaper(Some(Pid::INIT)).context("cannot become a subreaper")?;
    let (reaper, signals) = (getpid(), Signals::capture()?);
    // SAFETY: there is no other thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("cannot start a process"),
        0 => {
            rustix::process::setsid().context("cannot start a session")?;
            child::follow(Some(reaper))
        }
        leader => {
            let mut kept = [reports.as_raw_fd(), signals.as_fd().as_raw_fd()];
            kept.sort_unstable();
            // SAFETY: the owners of the other descriptors are in frames to which this process never returns.
            unsafe { raw::close_all_but(&kept) };
            let _ = rustix::thread::set_name(c"sinter-reaper");
            raw::exit(reap(leader, reports, &signals).is_err().into())
        }
    }
}

fn reap(leader: i32, mut reports: File, signals: &Signals) -> Result<()> {
    let mut report = |pid, status| reports.write_all([pid, status].map(i32::to_ne_bytes).as_flattened()).context("");
    report(leader, 0)?;
    loop {
        wait_readable(&[signals.as_fd()], None)?;
        // A program that signals its parent means the supervisor.
        if let Some(info) = signals.take().filter(|info| info.pid == leader && info.signal != libc::SIGCHLD) {
            let _ = getppid().map(|supervisor| signals::kill(supervisor.as_raw_pid(), info.signal));
        }
        loop {
            match children::next(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => report(pid, status)?,
                Ok(None) => break,
                // No child is left.
                Err(_) => return Ok(()),
            }
        }
    }
}
