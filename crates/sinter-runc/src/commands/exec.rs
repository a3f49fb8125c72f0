//! `exec`.

use std::fs;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use libcontainer::container::ContainerStatus;
use libcontainer::oci_spec::runtime::{Capability, Process, Spec};
use rustix::fs::{MemfdFlags, memfd_create};
use sinter::{Context, Error, Result};

use super::create::Ties;
use super::{Global, Target};
use crate::bundle::{self, support};
use crate::foreground::{self, Console};
use crate::log::explained;
use crate::standin::{self, Handover};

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

impl Exec {
    /// The container's first process, changed as the options say.
    fn derive(&self, bundle: &Path) -> Result<Process> {
        let spec: Spec = bundle::read(&bundle.join("config.json"))?;
        let mut process = spec.process().clone().ok_or_else(|| Error::new("config.json has no `process`"))?;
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
        Ok(process)
    }

    /// Returns the program's exit status, or 0 if detached.
    pub fn execute(&self, global: &Global) -> Result<u8> {
        let container = self.target.load(global)?;
        container.require("exec in", &[ContainerStatus::Running])?;
        let process = self.process.as_deref().map_or_else(|| self.derive(container.base.bundle()), bundle::read)?;
        support::check_process(&process)?;
        standin::hand_over_streams(&process)?;
        sweep(&container.base.root);

        let root = global.make_root()?;
        let (handover, socket) = Handover::new(&self.target.id, container.record.fuse)?;
        container.pod.attach(socket.as_fd(), None)?;
        drop(socket);
        let console = self.ties.own_console(&root, &process, !self.detach)?;
        let builder = self.ties.builder(&root, &self.target.id, console.as_ref(), handover)?;
        const STEP: &str = "cannot start the process";
        let mut file = fs::File::from(memfd_create("process", MemfdFlags::CLOEXEC).context(STEP)?);
        file.write_all(&serde_json::to_vec(&process).context(STEP)?).context(STEP)?;
        let builder = builder.as_tenant().with_process(Some(format!("/proc/self/fd/{}", file.as_raw_fd())));
        let pid = explained(STEP, || builder.with_detach(true).build())?.as_raw();
        self.ties.announce(pid).inspect_err(|_| _ = sinter::kill(pid, libc::SIGKILL))?;
        if self.detach { Ok(0) } else { foreground::attend(pid, console.map(Console::receive).transpose()?) }
    }
}
