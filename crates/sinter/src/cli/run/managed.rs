//! `sinter run` as a command of a systemd unit.
//!
//! There the end of the command means something: `Type=forking` waits for it, and `KillMode=` says what becomes of the
//! processes that are left. Spaces end with their supervisor, so the supervisor is a process of its own, and the command is
//! only the program's stand-in. A daemon's stand-in then becomes a child of systemd, as the daemon would on Linux.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, WaitOptions, getpid, getppid, waitpid};

use super::Setup;
use crate::registry::Listener;
use crate::sys::{packet, raw};
use crate::text::say;
use crate::{Connection, Context, Program, Result, Signals, end_with, up, wait_readable};

/// Whether systemd has executed this very process: see systemd.exec(5).
pub fn is_command_of_unit() -> bool {
    std::env::var("SYSTEMD_EXEC_PID").is_ok_and(|pid| pid == std::process::id().to_string())
}

/// Ends as the program did: at once if it has left processes behind, and otherwise once the pod has ended.
pub fn run(program: Program, mut setup: Setup, signals: &Signals) -> Result<u8> {
    setup.options.wait_all = true;
    let (command, manager) = (getpid().as_raw_pid(), Pid::as_raw(getppid()));
    // The pod has the pid of whoever has listened.
    let listener = Listener::for_monitor();
    let (ours, attached) = packet::pair().context("cannot make a socket to the pod")?;
    let (mut line, theirs) = UnixStream::pair().context("cannot make a socket to the supervisor")?;
    if fork_orphan().context("cannot start the pod's supervisor")? {
        drop((program, ours, line));
        up::fill_standard_streams();
        let supervisor = Supervisor { line: theirs, command, manager };
        if let Err(error) = supervisor.supervise(setup, listener, attached, signals) {
            say(&error);
            // The command may have gone.
            let _ = (&supervisor.line).write_all(&[error.status]);
            raw::exit(error.status.into());
        }
        raw::exit(0);
    }
    listener.into_iter().for_each(Listener::disown);
    drop((setup, attached, theirs));
    let outcome = program.start(&Connection::new(ours)).and_then(|standin| standin.serve(signals, None));
    let mut failure = [0];
    match line.shutdown(Shutdown::Write).and_then(|()| line.read_exact(&mut failure)) {
        Ok(()) => Ok(failure[0]),
        Err(_) => end_with(outcome?),
    }
}

/// Forks a process that is no child of this one, and leads a session. Returns true in that.
fn fork_orphan() -> io::Result<bool> {
    // SAFETY: there is no other thread.
    let fork = || match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    };
    let Some(parent) = fork()? else {
        match fork() {
            Ok(None) => return Ok(rustix::process::setsid().map(|_| true)?),
            forked => raw::exit(forked.err().and_then(|error| error.raw_os_error()).unwrap_or(0)),
        }
    };
    match waitpid(Some(parent), WaitOptions::empty())?.and_then(|(_, status)| status.exit_status()) {
        Some(errno @ 1..) => Err(io::Error::from_raw_os_error(errno)),
        _ => Ok(false),
    }
}

struct Supervisor {
    /// The command shuts its side when the program has ended, and then waits for end of file or the status of a failure.
    line: UnixStream,
    /// The pids of the command and of systemd.
    command: i32,
    manager: i32,
}

impl Supervisor {
    fn supervise(&self, setup: Setup, listener: Option<Listener>, attached: OwnedFd, signals: &Signals) -> Result<()> {
        let (mut pod, report) = setup.launch(|| listener)?;
        pod.attach(attached.as_fd())?;
        drop(attached);
        loop {
            let watched: Vec<_> = [self.line.as_fd(), signals.as_fd()].into_iter().chain(pod.descriptors()).collect();
            let ready = wait_readable(&watched, None)?;
            pod.attend(&ready[2..])?;
            if signals.take().is_some() {
                pod.reap();
            }
            if ready[0] {
                break;
            }
        }
        if pod.has_other_than(self.command).map_err(|_| pod.cause_of_end())? {
            pod.take_over_socket();
            let _ = self.line.shutdown(Shutdown::Write);
        }
        // systemd signals the stand-ins itself, if the unit says so.
        report.write(&*pod.finish_without(signals, Some(self.manager))?)
    }
}
