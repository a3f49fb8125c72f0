//! The cgroups of containers and of pods.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use libcgroups::common::{
    AnyCgroupManager, CgroupConfig, CgroupManager, CgroupSetup, ControllerOpt, DEFAULT_CGROUP_ROOT,
    create_cgroup_manager, get_cgroup_setup,
};
use libcontainer::oci_spec::runtime::LinuxResources;
use serde::{Deserialize, Serialize};
use sinter::{Context, Result};

use crate::process::Process;

/// A cgroup, in every hierarchy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroup {
    /// A path, or for systemd `SLICE:PREFIX:NAME`.
    pub path: PathBuf,
    /// Whether systemd manages it.
    pub systemd: bool,
}

/// Whether the machine has cgroup v2 alone.
pub fn is_unified() -> bool {
    matches!(get_cgroup_setup(), Ok(CgroupSetup::Unified))
}

impl Cgroup {
    /// A new one for a pod's spaces, next to this one of its sandbox and so under the limits of the pod.
    pub fn beside(&self, pod: &str) -> Self {
        let path = match self.path.to_string_lossy().split_once(':') {
            Some((slice, _)) if !self.path.is_absolute() => format!("{slice}:sinter:{pod}").into(),
            _ => self.path.with_file_name(format!("sinter-{pod}")),
        };
        Self { path, systemd: self.systemd }
    }

    fn with<T>(&self, verb: &str, call: impl FnOnce(AnyCgroupManager) -> Result<T, ManagerError>) -> Result<T> {
        let step = format!("cannot {verb} the cgroup {}", self.path.display());
        let container_name = self.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let config = CgroupConfig { cgroup_path: self.path.clone(), systemd_cgroup: self.systemd, container_name };
        call(create_cgroup_manager(config).context(&step)?).context(&step)
    }

    /// Moves this process there, and makes it if need be.
    pub fn enter(&self) -> Result<()> {
        self.with("enter", |manager| manager.add_task(nix::unistd::Pid::this()))
    }

    /// Changes its limits.
    pub fn limit(&self, resources: &LinuxResources) -> Result<()> {
        let options = ControllerOpt { resources, disable_oom_killer: false, oom_score_adj: None, freezer_state: None };
        self.with("update", |manager| manager.apply(&options))
    }

    /// The processes in it.
    pub fn pids(&self) -> Result<Vec<i32>> {
        self.with("list", |manager| Ok(manager.get_all_pids()?.iter().map(|pid| pid.as_raw()).collect()))
    }

    /// Removes it.
    pub fn remove(&self) -> Result<()> {
        self.with("remove", |manager| manager.remove())
    }
}

type ManagerError = <AnyCgroupManager as CgroupManager>::Error;

/// The files by which a space joins the cgroups of `member`.
///
/// The freezer of cgroup v1 is left out: a space that is frozen with a lock in hand would stall the pod.
pub fn entrances(member: Process) -> Result<Vec<File>> {
    let list = fs::read_to_string(format!("/proc/{}/cgroup", member.pid)).context("cannot list its cgroups")?;
    let unified = is_unified();
    let folders = list.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let counts = unified == controllers.is_empty() && controllers != "freezer" && !controllers.starts_with("name=");
        (counts && path != "/").then(|| Path::new(DEFAULT_CGROUP_ROOT).join(controllers).join(&path[1..]))
    });
    let open = |folder: PathBuf| {
        let opened = File::options().write(true).open(folder.join("cgroup.procs"));
        opened.context(format_args!("cannot open the cgroup {}", folder.display()))
    };
    folders.map(open).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_beside_its_sandbox() {
        let beside = |path: &str| Cgroup { path: path.into(), systemd: false }.beside("p").path;
        assert_eq!(beside("/kubepods/pod1/abc"), Path::new("/kubepods/pod1/sinter-p"));
        assert_eq!(beside("kubepods-pod1.slice:cri-containerd:abc"), Path::new("kubepods-pod1.slice:sinter:p"));
    }
}
