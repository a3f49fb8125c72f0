//! The process that is left in a container: it hands the workload to the pod, and becomes its stand-in.
//!
//! By now it has the container's namespaces, root, cgroup, user, capabilities and limits. So the guest is described
//! by looking at this process, and the stand-ins of the guest's children inherit all that.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::rc::Rc;

use libcontainer::oci_spec::runtime::{Process, Spec};
use libcontainer::workload::{Executor, ExecutorError, ExecutorValidationError};
use rustix::fs::FileType;
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};
use sinter::text::say;
use sinter::{Connection, Context, Error, Program, Result, Signals, StandIn, Step, end_with, packet};
use sinter_control::spawn::Container;

use crate::process;

/// For a bundle that names none, as in runc.
const UMASK: u32 = 0o022;

/// Takes the place of `execve` in `libcontainer`.
#[derive(Clone)]
pub struct Handover {
    container: String,
    fuse: bool,
    connection: Rc<Connection>,
}

impl Handover {
    /// Also returns the socket that must be attached to the pod before the workload starts.
    pub fn new(container: &str, fuse: bool) -> Result<(Self, OwnedFd)> {
        let (ours, theirs) = packet::pair().context("cannot make a socket to the pod")?;
        Ok((Self { container: container.into(), fuse, connection: Rc::new(Connection::new(ours)) }, theirs))
    }

    fn describe(&self, process: &Process) -> Result<Program> {
        let mut program = Program::inherit(process.args().iter().flatten().map(Into::into).collect())?;
        let spawn = &mut program.spawn;
        let name = |entry: &[u8]| entry.split(|&byte| byte == b'=').next().map(<[u8]>::to_vec);
        let order: Vec<_> = process.env().iter().flatten().map(|entry| name(entry.as_bytes())).collect();
        spawn
            .env
            .sort_by_cached_key(|entry| order.iter().position(|other| *other == name(entry)).unwrap_or(usize::MAX));
        if !spawn.env.iter().any(|entry| entry.starts_with(b"HOME=")) {
            spawn.env.push(b"HOME=/".into());
        }
        let is_bounding = |bit: &u64| capability_is_in_bounding_set(CapabilitySet::from_bits_retain(*bit)) == Ok(true);
        spawn.credentials.capabilities.bounding = Some((0..64).map(|number| 1 << number).filter(is_bounding).sum());
        spawn.umask = process.user().umask().unwrap_or(UMASK);
        (spawn.blocked_signals, spawn.ignored_signals) = (0, 0);
        (spawn.label, spawn.fuse) = (Some(self.container.clone()), self.fuse);
        let new_privileges = process.no_new_privileges() != Some(true);
        spawn.container = Some(Container { id: self.container.clone(), new_privileges });
        Ok(program)
    }

    /// Returns once the program has been loaded, with the runtime's descriptors that are still open.
    fn start(&self, process: &Process) -> Result<(StandIn, Signals, Vec<RawFd>)> {
        if let (Some(true), Some(size)) = (process.terminal(), process.console_size()) {
            let [ws_row, ws_col] = [size.height(), size.width()].map(|cells| cells.try_into().unwrap_or(u16::MAX));
            let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
            tcsetwinsize(rustix::stdio::stdin(), size).context("cannot size the terminal")?;
        }
        let mut leftovers = process::descriptors();
        let program = self.describe(process)?;
        leftovers.retain(|&number| program.descriptors.iter().all(|(_, taken)| taken.as_raw_fd() != number));
        let signals = Signals::capture()?;
        let standin = program.start(&self.connection)?;
        match standin.step(&signals, None)? {
            Step::Started => Ok((standin, signals, leftovers)),
            Step::Ended(status) => end_with(status),
        }
    }
}

impl Executor for Handover {
    fn validate(&self, spec: &Spec) -> Result<(), ExecutorValidationError> {
        let process = spec.process().as_ref();
        let name = process.and_then(|process| process.args().as_ref()?.first()).map_or("", String::as_str);
        let path = process.and_then(|it| it.env().as_ref()?.iter().rev().find_map(|entry| entry.strip_prefix("PATH=")));
        // Engines choose their exit status by these words.
        sinter::find_program(name.as_ref(), path.map(OsStr::new), Path::new("")).map(drop).map_err(|error| {
            let message = error.message.replace("command not found", "executable file not found in $PATH");
            ExecutorValidationError::ArgValidationError(message)
        })
    }

    fn exec(&self, spec: &Spec) -> Result<(), ExecutorError> {
        let process = spec.process().as_ref().ok_or(ExecutorError::InvalidArg)?;
        let (standin, signals, leftovers) = self.start(process).unwrap_or_else(|error| {
            say(&error);
            end_with(libc::W_EXITCODE(error.status.into(), 0))
        });
        // SAFETY: they were open above and nothing has closed them since. This function does not return, so their
        // owners are not dropped, and the connection is not used again. Closing them is what `execve` would have done.
        unsafe { process::close(leftovers) };
        end_with(standin.serve(&signals, None).unwrap_or_else(|error| {
            say(&error);
            libc::SIGKILL
        }))
    }
}

/// Gives the pipes among this process's streams to the workload's user, who could not open `/dev/stdout` otherwise.
pub fn hand_over_streams(process: &Process) -> Result<(), Error> {
    let user = rustix::process::Uid::from_raw_unchecked(process.user().uid());
    for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
        let is_pipe = rustix::fs::fstat(stream).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Fifo);
        if is_pipe && !user.is_root() {
            rustix::fs::fchown(stream.as_fd(), Some(user), None).context("cannot give the streams to the user")?;
        }
    }
    Ok(())
}
