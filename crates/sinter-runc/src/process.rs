//! Host processes, named so that a reused pid is not taken for them.

use std::fs::{self, File};
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};
use sinter::{Context, Error, Result, wait_readable};

/// One process, for as long as the machine runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its pid.
    pub pid: i32,
    /// When it started, in clock ticks since boot.
    started: u64,
}

/// The field of `/proc/PID/stat` that has this number in proc(5).
fn stat_field(pid: i32, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse().ok()
}

impl Process {
    /// The process that has `pid` now.
    pub fn find(pid: i32) -> Result<Self> {
        let started = stat_field(pid, 22).ok_or_else(|| Error::new(format!("process {pid} has gone")))?;
        Ok(Self { pid, started })
    }

    /// A pidfd for it, unless it has been reaped.
    pub fn open(self) -> Option<OwnedFd> {
        let descriptor = pidfd_open(Pid::from_raw(self.pid.max(0))?, PidfdFlags::empty()).ok()?;
        (Self::find(self.pid) == Ok(self)).then_some(descriptor)
    }

    /// Waits for it to end, and says whether it did.
    pub fn ends_within(self, time: Duration) -> bool {
        self.open().is_none_or(|descriptor| wait_readable(&[descriptor.as_fd()], Some(time)) == Ok(vec![true]))
    }

    /// Whether it has not ended.
    pub fn is_alive(self) -> bool {
        !self.ends_within(Duration::ZERO)
    }

    /// Sends it SIGKILL, unless it has ended.
    pub fn send_kill(self) {
        let _ = self.open().map(|it| rustix::process::pidfd_send_signal(it, rustix::process::Signal::KILL));
    }

    /// Kills it, if it is alive, and waits until it is not.
    pub fn kill(self) -> Result<()> {
        self.send_kill();
        let ended = self.ends_within(Duration::from_secs(10));
        ended.then_some(()).ok_or_else(|| Error::new(format!("process {} was killed, but does not end", self.pid)))
    }

    /// Whether `pid` is this process or its child.
    pub fn is_or_made(self, pid: i32) -> bool {
        pid == self.pid || stat_field(pid, 4) == u64::try_from(self.pid).ok()
    }

    /// One of its namespaces, by the name that `/proc` gives it.
    pub fn namespace(self, kind: &str) -> Result<File> {
        let path = format!("/proc/{}/ns/{kind}", self.pid);
        File::open(&path).context(format_args!("cannot open {path}"))
    }
}

/// Whether `pid` is a space or a standby, or has no program any more and so may have been one.
pub fn is_monitor(pid: i32) -> bool {
    match fs::read_link(format!("/proc/{pid}/exe")) {
        Ok(file) => file.as_os_str() == "/memfd:sinter-space (deleted)",
        Err(error) => {
            error.kind() == std::io::ErrorKind::NotFound && stat_field(pid, 20).is_none_or(|threads| threads <= 1)
        }
    }
}

/// The numbers of this process's descriptors, from the first after the standard streams.
pub fn descriptors() -> Vec<RawFd> {
    let listed = fs::read_dir("/proc/self/fd")
        .map(|entries| entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect());
    // A container need not have `/proc`, and the runtime opens only a few dozen.
    let candidates: Vec<RawFd> = listed.unwrap_or_else(|_| (0..1024).collect());
    // SAFETY: `F_GETFD` takes no pointer, and any number is a fair question.
    candidates.into_iter().filter(|&number| number > 2 && unsafe { libc::fcntl(number, libc::F_GETFD) } >= 0).collect()
}

/// Closes descriptors that a forked process has from its parent.
///
/// # Safety
///
/// They are open, and whatever owns them is never used or dropped afterwards.
pub unsafe fn close(numbers: impl IntoIterator<Item = RawFd>) {
    // SAFETY: as above.
    numbers.into_iter().for_each(|number| drop(unsafe { OwnedFd::from_raw_fd(number) }));
}
