//! Starts one program of a pod file as a child of the supervisor.
//!
//! The child takes on the program's settings. Then it either executes the program, or becomes its stand-in. So the
//! supervisor signals and waits for a fused program just as for a plain one.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::process::CommandExt;

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::podfile::Entry;
use crate::sys::{raw, signals};
use crate::text::say;
use crate::{Connection, Context, Error, Program, Result, Signals, Step, end_with};

/// What the child runs, and how.
pub struct Launch<'a> {
    pub entry: &'a Entry,
    pub command: &'a [String],
    /// Standard output and standard error; `None` discards them.
    pub output: Option<BorrowedFd<'a>>,
    /// `None` runs the command on plain Linux.
    pub pod: Option<Connection>,
}

/// Ends without a word once the program has been loaded. If that fails, it tells why.
pub struct Verdict(File);

impl Verdict {
    /// Waits for it.
    pub fn read(mut self) -> Result<()> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).context("cannot hear from a new program")?;
        let Some((&status, message)) = bytes.split_first() else { return Ok(()) };
        Err(Error { status, message: String::from_utf8_lossy(message).into() })
    }
}

impl AsFd for Verdict {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Launch<'_> {
    /// Starts the child, and returns its pid, which is also its group and its session.
    pub fn start(self) -> Result<(i32, Verdict)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).context("cannot make a pipe")?;
        let supervisor = getpid();
        // SAFETY: this process has one thread, so the child may do anything. It never returns from this function.
        match unsafe { libc::fork() } {
            -1 => Err(std::io::Error::last_os_error()).context("cannot start a process"),
            0 => {
                let mut verdict = Some(File::from(writer));
                let Err(error) = self.become_program(supervisor, &mut verdict);
                match verdict {
                    Some(mut verdict) => drop(verdict.write_all(&[&[error.status], error.message.as_bytes()].concat())),
                    None => say(&error),
                }
                raw::exit(error.status.into())
            }
            pid => Ok((pid, Verdict(reader.into()))),
        }
    }

    fn become_program(self, supervisor: rustix::process::Pid, verdict: &mut Option<File>) -> Result<Infallible> {
        self.connect_streams().context("cannot set up the standard streams")?;
        let mut kept = vec![0, 1, 2];
        kept.extend(verdict.iter().map(AsFd::as_fd).chain(self.pod.iter().map(AsFd::as_fd)).map(|it| it.as_raw_fd()));
        kept.sort_unstable();
        // SAFETY: the owners of the others are in the supervisor's frames, to which this process never returns.
        unsafe { raw::close_all_but(&kept) };
        self.take_settings()?;
        set_parent_process_death_signal(Some(Signal::KILL)).context("cannot follow the supervisor")?;
        if getppid() != Some(supervisor) {
            return Err(Error::new("the supervisor has ended"));
        }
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
        let standin = program.start(&pod)?;
        drop(pod);
        loop {
            match standin.step(&signals, None)? {
                Step::Started => *verdict = None,
                Step::Ended(status) => end_with(status),
            }
        }
    }

    fn connect_streams(&self) -> std::io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let output = self.output.unwrap_or(null.as_fd());
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(output)?;
        Ok(rustix::stdio::dup2_stderr(output)?)
    }

    fn take_settings(&self) -> Result<()> {
        let entry = self.entry;
        // Out of the terminal's reach, so that Ctrl-C stops programs in order and not all at once.
        rustix::process::setsid().context("cannot start a session")?;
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
