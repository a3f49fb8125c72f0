//! `create` and `run`.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use clap::Args;
use libcontainer::container;
use libcontainer::error::LibcontainerError;
use libcontainer::oci_spec::runtime::LinuxNamespaceType;
use rustix::fs::OFlags;
use sinter::registry::containers::{Listing, control_socket};
use sinter::{Connection, Context, Error, Result, packet};
use sinter_control::container::{Order, Policy};
use sinter_control::options::Isolation;

use super::ties::Ties;
use super::{Global, Target, lifecycle};
use crate::bundle::Bundle;
use crate::bundle::annotations::Placement;
use crate::bundle::edited::Edited;
use crate::cgroup::{self, Cgroup};
use crate::foreground::{self, Console};
use crate::log::explained;
use crate::mode::{self, Mode};
use crate::pod::Pod;
use crate::process::Process;
use crate::seccomp::Seccomp;
use crate::settings::Settings;
use crate::state::{self, Container, Record};
use crate::workload::guest::{Guest, Monitor};
use crate::workload::{Workload, rights};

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
    /// Keep the runtime's session keyring
    #[arg(long)]
    no_new_keyring: bool,
    #[command(flatten)]
    target: Target,
}

/// All that is decided before a container is made.
struct Plan<'a> {
    root: PathBuf,
    id: &'a str,
    bundle: Bundle,
    placement: Placement,
    cgroup: Cgroup,
    mode: Mode,
}

impl<'a> Plan<'a> {
    fn new(global: &Global, folder: &Path, id: &'a str) -> Result<Self> {
        let (bundle, settings) = (Bundle::load(folder)?, Settings::load(&global.config)?);
        let annotations = bundle.spec.annotations().clone().unwrap_or_default();
        let placement = Placement::read(id, &annotations, |id| state::annotations(&global.root, id), &settings)?;
        let cgroup = Cgroup::new(&bundle, id, global.systemd_cgroup)?;
        let root = global.make_root()?;
        let warn = |what: &str, reason: &String| global.log.warn(&format!("{} {what}, since {reason}", placement.name));
        let can_fuse = || {
            let pooled = || Pod::new(&root, &placement.pod).against_pooling(&bundle.limits, &placement);
            mode::against_fusing(&bundle).or_else(pooled).inspect(|reason| warn("is not fused", reason)).is_none()
        };
        let mode = match mode::against_any_monitor(&bundle, &placement) {
            None if placement.isolation != Isolation::Domains && can_fuse() => Mode::Fused,
            reason => reason.or_else(|| mode::against_own_monitor(&bundle)).map_or(Mode::Domain, Mode::Plain),
        };
        if let Mode::Plain(reason) = &mode {
            warn("runs on plain Linux", reason);
        }
        Ok(Self { root, id, bundle, placement, cgroup, mode })
    }

    /// Also returns the socket that is to lead to the workload's monitor, or to become its control socket.
    fn workload(&self, folder: &Path) -> Result<(Workload, Option<OwnedFd>)> {
        let Self { bundle, placement, .. } = self;
        let served = match self.mode {
            Mode::Domain => {
                let socket = control_socket()?;
                let copy = socket.try_clone().context("cannot copy the control socket")?;
                Some((Monitor::Launched(Box::new(placement.clone().unfused()), copy), socket))
            }
            Mode::Fused => {
                let (ours, theirs) = packet::pair().context("cannot make a socket to the pod")?;
                Some((Monitor::OfPod(Connection::new(ours), !placement.has_own_space), theirs))
            }
            Mode::Plain(_) | Mode::Earlier => None,
        };
        let (monitor, socket) = served.unzip();
        let guest = |monitor| Rc::new(Guest { container: self.id.into(), scheduling: placement.scheduling, monitor });
        let (process, seccomp) = (bundle.process.clone(), Seccomp::for_process(bundle, (self.id, folder), None)?);
        Ok((Workload { process, seccomp, user_namespace: None, guest: monitor.map(guest) }, socket))
    }

    /// Does the rest for the container that `libcontainer` has made.
    fn finish(self, init: Process, socket: Option<OwnedFd>, keeps_keyring: bool) -> Result<Container> {
        let Self { root, id, bundle, placement, cgroup, mode } = self;
        let is_fused = mode == Mode::Fused;
        let record = Record {
            pod: placement.pod.clone(),
            init,
            cgroup,
            rootfs: bundle.rootfs.clone(),
            fuse: !placement.has_own_space,
            mode,
            name: placement.name.clone(),
            scheduling: placement.scheduling,
            keeps_keyring,
            listing: (!is_fused).then(|| Listing::new(init.pid)).transpose()?,
            pooled: (is_fused && placement.is_member && !placement.has_own_space).then(|| bundle.limits.clone()),
        };
        record.save(&root, id)?;
        if record.cgroup.systemd || cgroup::forbids_swap(&bundle.limits) {
            record.cgroup.limit(&bundle.limits)?;
        }
        cgroup::limit_rdma(init, &bundle.limits)?;
        cgroup::restrict_devices(init, &bundle.devices)?;
        if bundle.namespace(LinuxNamespaceType::Network).is_some_and(|it| it.path().is_none()) {
            crate::network::raise_loopback(init)?;
        }
        let container = Container::load(&root, id)?;
        match (socket, &record.listing) {
            (Some(socket), Some(listing)) => listing.listen(&socket)?,
            (Some(socket), None) => fuse(&container, &placement, bundle, &socket)?,
            (None, _) => {}
        }
        Ok(container)
    }
}

/// Puts a container into its pod, and attaches its workload's `socket` to the monitor.
fn fuse(container: &Container, placement: &Placement, bundle: Bundle, socket: &OwnedFd) -> Result<()> {
    let (pod, init) = (&container.pod, container.record.init);
    let connection = pod.join(&container.record, placement)?;
    let namespaces = |process: Process| ["pid", "ipc", "uts", "cgroup"].map(|kind| process.namespace(kind));
    let mut files = [init].into_iter().chain(pod.keeper()?).flat_map(namespaces).collect::<Result<Vec<_>>>()?;
    if placement.has_own_space {
        files.extend(cgroup::entrances(init)?);
    }
    let descriptors: Vec<_> = files.iter().map(File::as_fd).collect();
    let policy = Policy { seccomp: bundle.seccomp.map(|it| it.profile), devices: bundle.devices };
    pod.order(&connection, container.base.id(), Order::Open(policy), &descriptors)?;
    pod.attach(socket.as_fd(), None)
}

impl Create {
    /// Leaves a created container, or nothing.
    pub fn execute(&self, global: &Global) -> Result<()> {
        self.create(global, false).map(drop)
    }

    /// Also returns the master of the container's terminal, if this process is to attend that.
    fn create(&self, global: &Global, attends: bool) -> Result<(Container, Option<File>)> {
        crate::binary::protect()?;
        let id = &self.target.id;
        let folder = self.bundle.canonicalize().context("cannot find the bundle")?;
        let plan = Plan::new(global, &folder, id)?;
        let (root, taken) = (plan.root.clone(), || Error::new(format!("a container with the id {id} exists already")));
        if root.join(id).exists() {
            return Err(taken());
        }
        rights::leave_engine(self.no_new_keyring)?;
        let (workload, socket) = plan.workload(&folder)?;
        let edited = Edited::make(&root, &folder, &plan.bundle, &plan.cgroup, workload.borrows_admin())?;
        let console = self.ties.own_console(&root, &plan.bundle.process, attends)?;
        let builder = self.ties.builder((&root, id), &plan.bundle, console.as_ref(), workload)?;
        let builder = builder.as_init(edited.as_ref().map_or(&folder, |edited| &edited.folder));
        let builder = builder.with_systemd(plan.cgroup.systemd).with_no_pivot(self.no_pivot);
        // If another `create` has taken the id meanwhile, the folder is not this one's to remove.
        let build = || match builder.build() {
            Err(LibcontainerError::Exist) => Ok(None),
            other => other.map(Some),
        };
        let finish = |mut base: container::Container| {
            base.state.bundle.clone_from(&folder);
            base.save().context("cannot save the container's state")?;
            let container = plan.finish(Process::find(base.state.pid.unwrap_or(0))?, socket, self.no_new_keyring)?;
            self.ties.announce(container.record.init.pid)?;
            Ok((container, console.map(Console::receive).transpose()?))
        };
        let made = match within(&folder, || explained("cannot create the container", build)) {
            Ok(None) => return Err(taken()),
            Ok(Some(base)) => finish(base),
            Err(error) => Err(error),
        };
        made.map_err(|error| match lifecycle::destroy(&root, id) {
            Ok(()) => error,
            Err(also) => Error::new(format!("{error}; and then: {also}")),
        })
    }
}

/// Does `work` in the bundle's folder, where the relative sources of its mounts start.
fn within<T>(bundle: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    const STEP: &str = "cannot enter the bundle";
    let before = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, rustix::fs::Mode::empty()).context(STEP)?;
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
