//! What `create` and `exec` have in common.

use std::path::{Path, PathBuf};

use clap::Args;
use libcontainer::container::builder::ContainerBuilder;
use libcontainer::oci_spec::runtime::Process;
use libcontainer::syscall::syscall::SyscallType;
use sinter::{Context, Error, Result};

use crate::bundle::Bundle;
use crate::foreground::Console;
use crate::state;
use crate::workload::{self, Workload};

/// How a new process is tied to the engine.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Ties {
    /// Write the process's pid to this file
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// Send the master of the process's terminal to this Unix socket
    #[arg(long, value_name = "SOCKET")]
    console_socket: Option<PathBuf>,
    /// Pass on this many descriptors after the standard streams
    #[arg(long, value_name = "N", default_value_t = 0)]
    preserve_fds: u16,
}

impl Ties {
    /// A console socket for a process that has a terminal and that this one is going to attend.
    pub fn own_console(&self, root: &Path, process: &Process, attends: bool) -> Result<Option<Console>> {
        let needs = attends && process.terminal() == Some(true) && self.console_socket.is_none();
        needs.then(|| Console::open(root)).transpose()
    }

    /// Sets out to start `workload` in the container `id`.
    pub fn builder(
        &self,
        (root, id): (&Path, &str),
        bundle: &Bundle,
        console: Option<&Console>,
        workload: Workload,
    ) -> Result<ContainerBuilder> {
        // SAFETY: `F_GETFD` takes no pointer, and any number is a fair question.
        let is_inherited = |number| unsafe { libc::fcntl(number, libc::F_GETFD) } == 0;
        if !(3..3 + i32::from(self.preserve_fds)).all(is_inherited) {
            return Err(Error::new("--preserve-fds counts a descriptor that is not open"));
        }
        workload::hand_over_streams(bundle.user_on_node(workload.process.user().uid()))?;
        let socket = self.console_socket.as_ref().or(console.map(|console| &console.path));
        let socket = socket.map(std::path::absolute).transpose().context("--console-socket")?;
        let builder = ContainerBuilder::new(id.into(), SyscallType::default()).with_executor(workload);
        builder
            .with_console_socket(socket)
            .with_preserved_fds(self.preserve_fds.into())
            .with_root_path(root)
            .context("--root")
    }

    /// Tells the engine the pid.
    pub fn announce(&self, pid: i32) -> Result<()> {
        self.pid_file.as_ref().map_or(Ok(()), |path| state::replace(path, &pid.to_string()))
    }
}
