//! The process that `libcontainer` leaves in a container, from where it would have executed the workload.

pub mod guest;
pub mod rights;

use std::collections::HashMap;
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;

use libcontainer::oci_spec::runtime::{Process, Spec};
use libcontainer::workload::{Executor, ExecutorError, ExecutorSetEnvsError, ExecutorValidationError};
use rustix::fs::{FileType, Mode};
use rustix::process::Uid;
use rustix::termios::{Winsize, tcsetwinsize};
use sinter::text::say;
use sinter::{Context, Error, Result, end_with};

use self::guest::Guest;
use crate::bundle::label;
use crate::seccomp::Seccomp;

/// For a bundle that names none, as in runc.
const UMASK: u32 = 0o022;

/// A program to start in a container.
#[derive(Clone)]
pub struct Workload {
    /// The process as it was asked for. `libcontainer` may have been told to leave it more capabilities.
    pub process: Process,
    /// The profile that the kernel is to apply to this process.
    pub seccomp: Option<Seccomp>,
    /// A user namespace that is still to be entered, as `libcontainer` does not for an `exec`.
    pub user_namespace: Option<Rc<File>>,
    /// How it runs under Sinter, if it does.
    pub guest: Option<Rc<Guest>>,
}

/// The `PATH` of a process.
pub fn search_path(process: &Process) -> Option<&str> {
    process.env().as_ref()?.iter().rev().find_map(|entry| entry.strip_prefix("PATH="))
}

impl Workload {
    /// Whether its profile can be installed only with `CAP_SYS_ADMIN`, which the exec then takes away.
    pub fn borrows_admin(&self) -> bool {
        self.guest.is_none() && self.seccomp.is_some() && self.process.no_new_privileges() != Some(true)
    }

    /// Does all that can be done before `start`, and finds the program.
    fn prepare(&self) -> Result<()> {
        if let Some(namespace) = &self.user_namespace {
            rights::enter_user_namespace(namespace, self.process.user())?;
        }
        rights::Capabilities::of(&self.process).assume(self.borrows_admin())?;
        if let Some(label) = label(self.process.selinux_label()) {
            std::fs::write("/proc/thread-self/attr/exec", label).context("cannot take the SELinux label")?;
        }
        rustix::process::umask(Mode::from_raw_mode(self.process.user().umask().unwrap_or(UMASK)));
        if let (Some(true), Some(size)) = (self.process.terminal(), self.process.console_size()) {
            let [ws_row, ws_col] = [size.height(), size.width()].map(|cells| cells.try_into().unwrap_or(u16::MAX));
            let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
            tcsetwinsize(rustix::stdio::stdin(), size).context("cannot size the terminal")?;
        }
        let name = self.process.args().iter().flatten().next().map_or("", String::as_str);
        let found = sinter::find_program(name.as_ref(), search_path(&self.process).map(OsStr::new), Path::new(""));
        // Engines choose their exit status by these words.
        let reword = |error: Error| error.message.replace("command not found", "executable file not found in $PATH");
        found.map(drop).map_err(|error| Error::new(reword(error)))
    }

    /// Executes the program on plain Linux. Returns only a failure.
    fn execute(&self) -> Result<i32> {
        let words = self.process.args().iter().flatten().map(|word| CString::new(word.as_str()));
        let words = words.collect::<Result<Vec<_>, _>>().context("process.args")?;
        // SAFETY: the default action is no handler. Rust's `main` has had the signal ignored.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        self.seccomp.as_ref().map_or(Ok(()), Seccomp::install)?;
        let Err(errno) = nix::unistd::execvp(&words[0], &words);
        Err(Error::cannot_execute(words[0].as_bytes(), errno as i32, ""))
    }
}

impl Executor for Workload {
    fn validate(&self, _: &Spec) -> Result<(), ExecutorValidationError> {
        self.prepare().map_err(|error| ExecutorValidationError::ArgValidationError(error.message))
    }

    /// Keeps the bundle's order, and wipes the runtime's own variables, which `/proc/PID/environ` would go on showing.
    fn setup_envs(&self, mut variables: HashMap<String, String>) -> Result<(), ExecutorSetEnvsError> {
        let named = self.process.env().iter().flatten().filter_map(|entry| entry.split('=').next());
        let mut ordered: Vec<_> = named.filter_map(|name| variables.remove_entry(name)).collect();
        variables.extend((!variables.contains_key("HOME")).then(|| ("HOME".into(), "/".into())));
        variables.retain(|name, _| ordered.iter().all(|(taken, _)| taken != name));
        ordered.extend(variables);
        // SAFETY: this process has one thread. `environ` is null or a null-ended array of the C strings that the kernel
        // put on the stack, which may be written, and to which nothing refers after `clearenv`.
        unsafe {
            let mut entry = libc::environ;
            while !entry.is_null() && !(*entry).is_null() {
                (*entry).write_bytes(0, libc::strlen(*entry));
                entry = entry.add(1);
            }
            libc::clearenv();
            ordered.iter().for_each(|(name, value)| std::env::set_var(name, value));
        }
        Ok(())
    }

    fn exec(&self, _: &Spec) -> Result<(), ExecutorError> {
        let outcome = self.guest.as_ref().map_or_else(|| self.execute(), |guest| guest.serve(self));
        end_with(outcome.unwrap_or_else(|error| {
            say(&error);
            libc::W_EXITCODE(error.status.into(), 0)
        }))
    }
}

/// Gives the pipes among this process's streams to a user of the node, who could not open `/dev/stdout` otherwise.
pub fn hand_over_streams(user: u32) -> Result<()> {
    for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
        let is_pipe = rustix::fs::fstat(stream).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Fifo);
        if is_pipe && user != 0 {
            match rustix::fs::fchown(stream.as_fd(), Some(Uid::from_raw_unchecked(user)), None) {
                // A runtime without root cannot, and runc goes on then too.
                Ok(()) | Err(rustix::io::Errno::PERM | rustix::io::Errno::INVAL) => {}
                Err(errno) => return Err(errno).context("cannot give the streams to the user"),
            }
        }
    }
    Ok(())
}
