//! Starts one program of a pod file below the supervisor.
//!
//! The child takes on the program's settings. Then it either executes the program, or becomes its stand-in. So the
//! supervisor signals a fused program just as a plain one.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::os::unix::process::CommandExt;

use rustix::process::getppid;

use super::notify;
use super::reaper::Reaper;
use crate::child::{self, Verdict};
use crate::podfile::Entry;
use crate::sys::signals;
use crate::{Connection, Context, Error, Program, Result, Signals, Step, end_with};

/// What the child runs, and how.
pub struct Launch<'a> {
    pub entry: &'a Entry,
    pub command: &'a [String],
    /// Standard output and standard error; `None` discards them.
    pub output: Option<BorrowedFd<'a>>,
    /// `None` runs the command on plain Linux.
    pub pod: Option<Connection>,
    /// The `cgroup.procs` of the cgroup to run in.
    pub cgroup: Option<BorrowedFd<'a>>,
}

impl Launch<'_> {
    /// Starts the child, and returns its pid, which is also its group and its session. The verdict comes once the command
    /// has been loaded.
    pub fn start(self) -> Result<(i32, Verdict)> {
        child::start(self.output, &self.kept(), |verdict| self.become_program(verdict))
    }

    /// The same, for a command whose descendants are to be found.
    pub fn start_with_reaper(self) -> Result<(Reaper, Verdict)> {
        Reaper::start(self.output, &self.kept(), |verdict| self.become_program(verdict))
    }

    fn kept(&self) -> Vec<RawFd> {
        self.pod.iter().map(AsFd::as_fd).chain(self.cgroup).map(|it| it.as_raw_fd()).collect()
    }

    fn become_program(self, verdict: &mut Option<File>) -> Result<()> {
        if let Some(cgroup) = self.cgroup {
            rustix::io::write(cgroup, b"0").context("cannot join the program's cgroup")?;
        }
        let parent = getppid();
        self.take_settings()?;
        // A change of user has undone that.
        child::follow(parent)?;
        (1..=64).for_each(signals::reset);
        signals::mask(libc::SIG_SETMASK, 0);
        let command: Vec<_> = self.command.iter().map(OsString::from).collect();
        let Some(pod) = self.pod else {
            let errno = std::process::Command::new(&command[0]).args(&command[1..]).exec().raw_os_error();
            return Err(Error::cannot_execute(self.command[0].as_bytes(), errno.unwrap_or(libc::EINVAL), ""));
        };
        let mut program = Program::inherit(command)?;
        program.spawn.label = Some(self.entry.name.clone());
        program.spawn.cpu_percent = self.entry.cpu_percent;
        (program.spawn.class, program.spawn.fuse) = (self.entry.class, self.entry.fuse);
        let signals = Signals::capture()?;
        let standin = program.start_in(self.cgroup, &pod)?;
        drop(pod);
        loop {
            match standin.step(&signals, None) {
                Ok(Step::Started) => *verdict = None,
                Ok(Step::Ended(status)) => end_with(status),
                // The program has died with its monitor, and the supervisor says why.
                Err(_) if verdict.is_none() => end_with(libc::SIGKILL),
                Err(error) => return Err(error),
            }
        }
    }

    fn take_settings(&self) -> Result<()> {
        let entry = self.entry;
        std::env::set_current_dir(&entry.cwd).context(format_args!("cannot enter {}", entry.cwd.display()))?;
        let mut variables = vec![("PWD", entry.cwd.as_os_str())];
        if let Some(user) = &entry.user {
            user.assume().context(format_args!("cannot become user {}", user.uid))?;
            if let Some((name, home)) = &user.account {
                variables.extend([("USER", &**name), ("LOGNAME", name), ("HOME", home)]);
            }
        }
        variables.extend(entry.env.iter().map(|(name, value)| (name.as_str(), value.as_ref())));
        // SAFETY: this process has one thread.
        unsafe { std::env::remove_var(notify::VARIABLE) };
        // SAFETY: likewise.
        variables.into_iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
        Ok(())
    }
}

/// Opens `/dev/null` on each standard stream that is closed, so that no pipe or socket takes its number.
pub fn fill_standard_streams() {
    while let Ok(null) = File::options().read(true).write(true).open("/dev/null")
        && null.as_raw_fd() <= libc::STDERR_FILENO
    {
        let _ = rustix::io::fcntl_setfd(&null, rustix::io::FdFlags::empty());
        let _ = null.into_raw_fd();
    }
}
