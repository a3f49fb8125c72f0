//! `create` and `run`.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use clap::Args;
use libcontainer::container::builder::ContainerBuilder;
use libcontainer::oci_spec::runtime;
use libcontainer::syscall::syscall::SyscallType;
use rustix::fs::{Mode, OFlags};
use sinter::{Context, Error, Result};
use sinter_control::container::Order;

use super::{Global, Target, lifecycle};
use crate::bundle::Bundle;
use crate::cgroup::{self, Cgroup};
use crate::foreground::{self, Console};
use crate::log::explained;
use crate::process::Process;
use crate::standin::{self, Handover};
use crate::state::{self, Container, Record};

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
    pub fn own_console(&self, root: &Path, process: &runtime::Process, attends: bool) -> Result<Option<Console>> {
        let needs = attends && process.terminal() == Some(true) && self.console_socket.is_none();
        needs.then(|| Console::open(root)).transpose()
    }

    /// What `create` and `exec` have in common.
    pub fn builder(
        &self,
        root: &Path,
        id: &str,
        console: Option<&Console>,
        then: Handover,
    ) -> Result<ContainerBuilder> {
        // SAFETY: `F_GETFD` takes no pointer, and any number is a fair question.
        let is_inherited = |number| unsafe { libc::fcntl(number, libc::F_GETFD) } == 0;
        if !(3..3 + i32::from(self.preserve_fds)).all(is_inherited) {
            return Err(Error::new("--preserve-fds counts a descriptor that is not open"));
        }
        let socket = self.console_socket.as_ref().or(console.map(|console| &console.path));
        let socket = socket.map(std::path::absolute).transpose().context("--console-socket")?;
        let builder = ContainerBuilder::new(id.into(), SyscallType::default()).with_executor(then);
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

/// `create`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Create {
    /// The folder that holds config.json
    #[arg(long, short, value_name = "FOLDER", default_value = ".")]
    bundle: PathBuf,
    #[command(flatten)]
    ties: Ties,
    /// Enter the root without pivot_root, as a root on a ramdisk needs
    #[arg(long)]
    no_pivot: bool,
    /// Keep the session keyring, which Sinter always does
    #[arg(long)]
    no_new_keyring: bool,
    #[command(flatten)]
    target: Target,
}

impl Create {
    /// Leaves a created container, or nothing.
    pub fn execute(&self, global: &Global) -> Result<()> {
        self.create(global, false).map(drop)
    }

    /// Also returns the master of the container's terminal, if this process is to attend that.
    fn create(&self, global: &Global, attends: bool) -> Result<(Container, Option<File>)> {
        let id = &self.target.id;
        let bundle = Bundle::load(&self.bundle, id)?;
        let folder = std::path::absolute(&self.bundle).context("cannot find the bundle")?;
        let root = global.make_root()?;
        let taken = || Error::new(format!("a container with the id {id} exists already"));
        if root.join(id).exists() {
            return Err(taken());
        }
        standin::hand_over_streams(&bundle.process)?;
        let (handover, socket) = Handover::new(id, bundle.placement.fuse)?;
        let console = self.ties.own_console(&root, &bundle.process, attends)?;
        let builder = self.ties.builder(&root, id, console.as_ref(), handover)?.as_init(&folder);
        let builder = builder.with_systemd(global.systemd_cgroup).with_no_pivot(self.no_pivot);
        // If another `create` has taken the id meanwhile, the folder is not this one's to remove.
        let build = || match builder.build() {
            Err(libcontainer::error::LibcontainerError::Exist) => Ok(None),
            other => other.map(Some),
        };
        let built = within(&folder, || explained("cannot create the container", build));
        let finished = match built {
            Ok(None) => return Err(taken()),
            Ok(Some(base)) => self.finish(global, &root, base.state.pid.unwrap_or(0), bundle, socket),
            Err(error) => Err(error),
        };
        let made = finished.and_then(|container| Ok((container, console.map(Console::receive).transpose()?)));
        made.map_err(|error| match lifecycle::destroy(&root, id) {
            Ok(()) => error,
            Err(also) => Error::new(format!("{error}; and then: {also}")),
        })
    }

    /// Puts the container that `libcontainer` has made into its pod.
    fn finish(&self, global: &Global, root: &Path, pid: i32, bundle: Bundle, socket: OwnedFd) -> Result<Container> {
        let (id, Bundle { rootfs, cgroup, policy, placement, has_new_network, .. }) = (&self.target.id, bundle);
        let cgroup = Cgroup { path: libcontainer::utils::get_cgroup_path(&cgroup, id), systemd: global.systemd_cgroup };
        let (init, fuse) = (Process::find(pid)?, placement.fuse);
        Record { pod: placement.pod.clone(), init, cgroup, rootfs, fuse }.save(root, id)?;
        let container = Container::load(root, id)?;
        if has_new_network {
            crate::network::raise_loopback(init)?;
        }
        let connection = container.pod.join(&container.record, &placement)?;
        let namespaces = |process: Process| ["pid", "ipc", "uts", "cgroup"].map(|kind| process.namespace(kind));
        let mut files =
            [init].into_iter().chain(container.pod.keeper()?).flat_map(namespaces).collect::<Result<Vec<_>>>()?;
        if placement.has_own_space {
            files.extend(cgroup::entrances(init)?);
        }
        let descriptors: Vec<_> = files.iter().map(File::as_fd).collect();
        container.pod.order(&connection, id, Order::Open(policy), &descriptors)?;
        container.pod.attach(socket.as_fd(), None)?;
        self.ties.announce(pid).map(|()| container)
    }
}

/// Does `work` in the bundle's folder, where the relative sources of its mounts start.
fn within<T>(bundle: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    const STEP: &str = "cannot enter the bundle";
    let before = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).context(STEP)?;
    std::env::set_current_dir(bundle).context(STEP)?;
    let outcome = work();
    rustix::process::fchdir(before).context("cannot leave the bundle").and(outcome)
}

/// `run`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Run {
    /// Return once the container has started
    #[arg(long, short)]
    detach: bool,
    /// Do not delete the container when it has ended
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    create: Create,
}

impl Run {
    /// Returns the container's exit status, or 0 if detached.
    pub fn execute(&self, global: &Global) -> Result<u8> {
        let (mut container, master) = self.create.create(global, !self.detach)?;
        let outcome = match lifecycle::start(&mut container) {
            Ok(()) if self.detach => return Ok(0),
            Ok(()) => foreground::attend(container.record.init.pid, master),
            Err(error) => Err(error),
        };
        let destroyed = if self.keep { Ok(()) } else { lifecycle::destroy(&global.root, container.base.id()) };
        outcome.and_then(|status| destroyed.map(|()| status))
    }
}
