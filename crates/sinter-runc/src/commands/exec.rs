//! `exec`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use clap::Args;
use libcontainer::container::ContainerStatus;
use libcontainer::oci_spec::runtime::{Capability, LinuxNamespaceType, Process};
use rustix::fs::{MemfdFlags, memfd_create};
use sinter::registry::containers::Listing;
use sinter::{Connection, Context, Result, packet};
use sinter_control::pod::Command;
use sinter_control::report::Status;

use super::ties::Ties;
use super::{Global, Target};
use crate::bundle::edited::Edited;
use crate::bundle::{self, Bundle, label, support};
use crate::foreground::{self, Console};
use crate::log::explained;
use crate::mode::{self, Mode};
use crate::seccomp::Seccomp;
use crate::state::Container;
use crate::workload::Workload;
use crate::workload::guest::{Guest, Monitor};
use crate::workload::rights::{self, Capabilities};

/// How long the monitor in a container may take to answer. One that is stopped must not keep anybody from looking.
const PATIENCE: Duration = Duration::from_secs(20);

/// `exec`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Exec {
    /// Take the whole process from this JSON file
    #[arg(long, short, value_name = "FILE", conflicts_with_all = ["command", "cwd", "env", "user", "additional_gids", "cap"])]
    process: Option<PathBuf>,
    /// Its working directory
    #[arg(long, value_name = "FOLDER")]
    cwd: Option<PathBuf>,
    /// Set a variable
    #[arg(long, short, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Give it a terminal
    #[arg(long, short)]
    tty: bool,
    /// Its user and group
    #[arg(long, short, value_name = "UID[:GID]", value_parser = user)]
    user: Option<(u32, Option<u32>)>,
    /// Add a supplementary group
    #[arg(long, short = 'g', value_name = "GID")]
    additional_gids: Vec<u32>,
    /// Add a capability
    #[arg(long, short, value_parser = |name: &str| serde_json::from_value::<Capability>(name.into()))]
    cap: Vec<Capability>,
    /// Let no exec grant privileges
    #[arg(long)]
    no_new_privs: bool,
    /// Return once it has started
    #[arg(long, short)]
    detach: bool,
    #[command(flatten)]
    ties: Ties,
    #[command(flatten)]
    target: Target,
    /// The program and its arguments
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, required_unless_present = "process")]
    command: Vec<String>,
}

fn user(text: &str) -> Result<(u32, Option<u32>), std::num::ParseIntError> {
    let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
    Ok((user.parse()?, group.map(str::parse).transpose()?))
}

/// `libcontainer` leaves a socket behind for each `exec`, and a probe may run every second for months.
fn sweep(folder: &Path) {
    let is_old =
        |entry: &fs::DirEntry| Some(entry.metadata().ok()?.modified().ok()?.elapsed().ok()? > Duration::from_secs(60));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with("tenant-") && is_old(&entry) == Some(true) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Fills in what runc takes from the container's first process.
fn complete(mut process: Process, first: &Process) -> Process {
    let capabilities = process.capabilities().clone().or_else(|| first.capabilities().clone());
    let rlimits = process.rlimits().clone().filter(|limits| !limits.is_empty()).or_else(|| first.rlimits().clone());
    let named = |own: &Option<String>, other: &Option<_>| own.clone().filter(|it| !it.is_empty()).or(other.clone());
    let profile = named(process.apparmor_profile(), first.apparmor_profile());
    let selinux = named(process.selinux_label(), first.selinux_label());
    process.set_capabilities(capabilities).set_rlimits(rlimits).set_oom_score_adj(first.oom_score_adj());
    process.set_apparmor_profile(profile).set_selinux_label(selinux);
    process
}

fn has_same_rights(one: &Process, other: &Process) -> bool {
    let rights = |it: &Process| {
        let groups: BTreeSet<_> = it.user().additional_gids().iter().flatten().copied().collect();
        let confinement = (it.no_new_privileges() == Some(true), label(it.apparmor_profile()).map(str::to_owned));
        (it.user().uid(), it.user().gid(), groups, Capabilities::of(it), confinement, it.rlimits().clone())
    };
    rights(one) == rights(other)
}

/// A connection to the monitor inside a container, once that has answered.
fn reach(listing: &Listing) -> Option<Connection> {
    let connection = listing.connect()?;
    connection.set_patience(Some(PATIENCE)).ok()?;
    let question = Command::Status { processes: false, connections: false };
    connection.ask::<Status>(&question, &[]).ok()?.map(|_| connection)
}

/// The monitor that serves a new process, or why none does.
fn monitor(container: &Container, process: &Process, first: &Process) -> Result<Result<Monitor, String>> {
    let record = &container.record;
    if let Some(reason) = record.reason().or_else(|| mode::against_process(process)) {
        return Ok(Err(reason));
    }
    Ok(match &record.listing {
        _ if process.exec_cpu_affinity().is_some() => Err("it has a CPU affinity".into()),
        None if label(process.apparmor_profile()).is_some() => Err("it has an AppArmor profile".into()),
        None => {
            let (ours, theirs) = packet::pair().context("cannot make a socket to the pod")?;
            container.pod.attach(theirs.as_fd(), None)?;
            Ok(Monitor::OfPod(Connection::new(ours), record.fuse))
        }
        // The monitor could neither give it more rights nor be trusted with them, and would not hold it to fewer.
        Some(_) if !has_same_rights(process, first) => Err("its rights differ from the container's".into()),
        Some(listing) => reach(listing).map(Monitor::Inside).ok_or("the container's monitor does not answer".into()),
    })
}

impl Exec {
    /// The container's first process, changed as the options say.
    fn derive(&self, mut process: Process) -> Process {
        process.set_args(Some(self.command.clone())).set_terminal(Some(self.tty));
        process.env_mut().get_or_insert_default().extend(self.env.iter().cloned());
        if let Some(cwd) = &self.cwd {
            process.set_cwd(cwd.clone());
        }
        if self.no_new_privs {
            process.set_no_new_privileges(Some(true));
        }
        let user = process.user_mut();
        user.additional_gids_mut().get_or_insert_default().extend(&self.additional_gids);
        if let Some((uid, gid)) = self.user {
            let gid = gid.unwrap_or(user.gid());
            user.set_uid(uid).set_gid(gid);
        }
        if let Some(mut sets) = process.capabilities().clone() {
            let widen = |set: &Option<_>| Some(set.iter().flatten().chain(&self.cap).copied().collect());
            let (bounding, effective, permitted) =
                (widen(sets.bounding()), widen(sets.effective()), widen(sets.permitted()));
            sets.set_bounding(bounding).set_effective(effective).set_permitted(permitted);
            process.set_capabilities(Some(sets));
        }
        process
    }

    fn workload(&self, global: &Global, container: &Container, bundle: &Bundle) -> Result<Workload> {
        let asked = self.process.as_deref().map_or_else(|| Ok(self.derive(bundle.process.clone())), bundle::read)?;
        let (process, id, record) = (complete(asked, &bundle.process), &self.target.id, &container.record);
        support::check_process(&process)?;
        let monitor = monitor(container, &process, &bundle.process)?;
        if let (Err(reason), Mode::Domain | Mode::Fused) = (&monitor, &record.mode) {
            global.log.warn(&format!("a new process of {} runs on plain Linux, since {reason}", record.name));
        }
        let guest = |monitor| Rc::new(Guest { container: id.clone(), scheduling: record.scheduling, monitor });
        let user_namespace = bundle.namespace(LinuxNamespaceType::User).map(|_| record.init.namespace("user"));
        let user_namespace = user_namespace.transpose()?.map(Rc::new);
        let seccomp = Seccomp::for_process(bundle, (id, container.base.bundle()), Some(record.init.pid))?;
        Ok(Workload { process, seccomp, user_namespace, guest: monitor.ok().map(guest) })
    }

    /// Returns the program's exit status, or 0 if detached.
    pub fn execute(&self, global: &Global) -> Result<u8> {
        crate::binary::protect()?;
        let container = self.target.load(global)?;
        container.require("exec in", &[ContainerStatus::Running])?;
        container.require_current()?;
        let (root, bundle) = (global.make_root()?, Bundle::load(container.base.bundle())?);
        let workload = self.workload(global, &container, &bundle)?;
        sweep(&container.base.root);
        rights::leave_engine(container.record.keeps_keyring)?;
        // The workload gives its capabilities up itself, after it has used them.
        let mut process = workload.process.clone();
        process.set_capabilities(None);
        let console = self.ties.own_console(&root, &process, !self.detach)?;
        let edited = Edited::for_exec(&root, &container.base, &bundle)?;
        let states = edited.as_ref().map_or(root, |edited| edited.folder.join(Edited::STATES));
        let builder = self.ties.builder((&states, &self.target.id), &bundle, console.as_ref(), workload)?;
        const STEP: &str = "cannot start the process";
        let mut file = fs::File::from(memfd_create("process", MemfdFlags::CLOEXEC).context(STEP)?);
        file.write_all(&serde_json::to_vec(&process).context(STEP)?).context(STEP)?;
        let builder = builder.as_tenant().with_process(Some(format!("/proc/self/fd/{}", file.as_raw_fd())));
        let pid = explained(STEP, || builder.with_detach(true).build())?.as_raw();
        drop(edited);
        self.ties.announce(pid).inspect_err(|_| _ = sinter::kill(pid, libc::SIGKILL))?;
        if self.detach { Ok(0) } else { foreground::attend(pid, console.map(Console::receive).transpose()?) }
    }
}
