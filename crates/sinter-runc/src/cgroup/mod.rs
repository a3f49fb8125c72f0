//! The cgroups of containers and of pods.

mod devices;
mod systemd;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use libcgroups::common::{
    AnyCgroupManager, CgroupConfig, CgroupManager, CgroupSetup, ControllerOpt, DEFAULT_CGROUP_ROOT, FreezerState,
    create_cgroup_manager, get_cgroup_setup,
};
use libcgroups::stats::Stats;
use libcgroups::systemd::manager::SystemdManagerError;
use libcontainer::oci_spec::runtime::{LinuxMemory, LinuxNamespaceType, LinuxResources};
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};
use sinter::{Context, Error, Result};
use sinter_control::container::DeviceRule;

use crate::bundle::Bundle;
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

/// Whether the runtime lacks the rights of the node's root.
pub fn is_rootless() -> bool {
    !rustix::process::geteuid().is_root() || libcontainer::utils::is_in_new_userns().unwrap_or(false)
}

/// Whether cgroup v2 should get a swap limit of 0, which `libcgroups` takes for no change.
pub fn forbids_swap(limits: &LinuxResources) -> bool {
    let is_all_memory = |it: LinuxMemory| it.limit().is_some_and(|bytes| bytes > 0) && it.swap() == it.limit();
    limits.memory().is_some_and(is_all_memory) && is_unified()
}

impl Cgroup {
    /// That of the container `id`. A path of the other driver's would put it outside the limits of its pod.
    pub fn new(bundle: &Bundle, id: &str, systemd: bool) -> Result<Self> {
        let asked = bundle.linux.cgroups_path().clone().filter(|path| !path.as_os_str().is_empty());
        let path = libcontainer::utils::get_cgroup_path(&asked, id);
        let mismatch = |driver, other| {
            Err(Error::new(format!(
                "the cgroup {} is for the {driver} driver, but the runtime uses {other}; \
                 set SystemdCgroup or --systemd-cgroup as it is for runc",
                path.display()
            )))
        };
        match (systemd, systemd::unit(&path)) {
            (true, None) => mismatch("cgroupfs", "systemd"),
            (false, Some(_)) if asked.is_some() => mismatch("systemd", "cgroupfs"),
            (true, _) if !is_unified() => Err(Error::new("the systemd cgroup driver needs cgroup v2")),
            // `libcontainer` does without a cgroup only on v2.
            (false, _)
                if asked.is_none() && !is_unified() && access(folder("devices", ""), Access::WRITE_OK).is_err() =>
            {
                Err(Error::new("with cgroup v1, a runtime without root needs a cgroupsPath that it can write to"))
            }
            // With a user namespace, `libcontainer` takes any relative path for systemd's.
            (false, _) if bundle.namespace(LinuxNamespaceType::User).is_some() => {
                Ok(Self { path: Path::new("/").join(path), systemd })
            }
            _ => Ok(Self { path, systemd }),
        }
    }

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
        if let Some(unit) = systemd::unit(&self.path).filter(|_| self.systemd) {
            let files = Self { path: systemd::cgroup_of(&unit)?, systemd: false };
            files.limit(resources)?;
            return systemd::adopt_limits(&unit, &folder("", &files.path.to_string_lossy()));
        }
        let options = ControllerOpt { resources, disable_oom_killer: false, oom_score_adj: None, freezer_state: None };
        self.with("update", |manager| manager.apply(&options))?;
        let swap = folder("", &self.path.to_string_lossy()).join("memory.swap.max");
        // A kernel that does not count swap has no such file.
        if forbids_swap(resources) && swap.exists() { fs::write(&swap, "0").context(swap.display()) } else { Ok(()) }
    }

    /// Freezes its processes, or lets them go on.
    pub fn freeze(&self, state: FreezerState) -> Result<()> {
        self.with("freeze or thaw", |manager| manager.freeze(state))
    }

    /// What it has used.
    pub fn stats(&self) -> Result<Stats> {
        self.with("read", |manager| manager.stats())
    }

    /// The processes in it.
    pub fn pids(&self) -> Result<Vec<i32>> {
        self.with("list", |manager| match manager.get_all_pids() {
            // systemd removes a scope as soon as it is empty.
            Err(ManagerError::Systemd(SystemdManagerError::WrappedIo(error)))
                if matches!(error.inner().raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) =>
            {
                Ok(Vec::new())
            }
            listed => Ok(listed?.iter().map(|pid| pid.as_raw()).collect()),
        })
    }

    /// Removes it.
    pub fn remove(&self) -> Result<()> {
        self.with("remove", |manager| manager.remove())
    }
}

type ManagerError = <AnyCgroupManager as CgroupManager>::Error;

fn folder(controllers: &str, path: &str) -> PathBuf {
    Path::new(DEFAULT_CGROUP_ROOT).join(controllers).join(path.trim_start_matches('/'))
}

/// The cgroups of `member`, each with the controllers of its hierarchy, which are none for cgroup v2.
fn folders(member: Process) -> Result<Vec<(String, PathBuf)>> {
    let list = fs::read_to_string(format!("/proc/{}/cgroup", member.pid)).context("cannot list its cgroups")?;
    let unified = is_unified();
    let folders = list.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let counts = unified == controllers.is_empty() && !controllers.starts_with("name=") && path != "/";
        counts.then(|| (controllers.into(), folder(controllers, path)))
    });
    Ok(folders.collect())
}

/// The files by which a space joins the cgroups of `member`.
///
/// The freezer of cgroup v1 is left out: a space that is frozen with a lock in hand would stall the pod.
pub fn entrances(member: Process) -> Result<Vec<File>> {
    let open = |(_, folder): (String, PathBuf)| {
        let opened = File::options().write(true).open(folder.join("cgroup.procs"));
        opened.context(format_args!("cannot open the cgroup {}", folder.display()))
    };
    folders(member)?.into_iter().filter(|(controllers, _)| controllers != "freezer").map(open).collect()
}

/// Holds the cgroup of `member` to `rules`. `libcontainer` does that only for cgroup v1.
pub fn restrict_devices(member: Process, rules: &[DeviceRule]) -> Result<()> {
    // Without root, a container can open only the devices that its user can anyway.
    if !is_unified() || is_rootless() {
        return Ok(());
    }
    let (_, folder) = folders(member)?.pop().ok_or_else(|| Error::new("the container has no cgroup of its own"))?;
    File::open(folder).and_then(|cgroup| devices::restrict(&cgroup, rules)).context("cannot apply the device rules")
}

/// Sets the RDMA limits on the cgroup of `member`, of which neither `libcgroups` nor systemd knows.
pub fn limit_rdma(member: Process, limits: &LinuxResources) -> Result<()> {
    for (device, limit) in limits.rdma().iter().flatten() {
        let (_, folder) = folders(member)?.pop().ok_or_else(|| Error::new("the container has no cgroup of its own"))?;
        let above: Vec<_> = folder.ancestors().skip(1).take_while(|it| it.starts_with(DEFAULT_CGROUP_ROOT)).collect();
        let enabled = above.iter().rev().try_for_each(|it| fs::write(it.join("cgroup.subtree_control"), "+rdma"));
        let values = [("hca_handle", limit.hca_handles()), ("hca_object", limit.hca_objects())];
        let values: String = values.iter().filter_map(|(name, most)| Some(format!(" {name}={}", (*most)?))).collect();
        let written = enabled.and_then(|()| fs::write(folder.join("rdma.max"), format!("{device}{values}")));
        written.context(format_args!("cannot limit the RDMA device {device}"))?;
    }
    Ok(())
}

/// Counts the OOM killer's victims in a cgroup.
pub struct OomKills {
    file: Option<PathBuf>,
    seen: u64,
}

impl OomKills {
    /// Those in the cgroup of `member`, from now on.
    pub fn of(member: Process) -> Self {
        let file = folders(member).unwrap_or_default().into_iter().find_map(|(controllers, folder)| {
            let name = match controllers.as_str() {
                "" => "memory.events",
                "memory" => "memory.oom_control",
                _ => return None,
            };
            Some(folder.join(name))
        });
        let mut kills = Self { file, seen: 0 };
        kills.have_grown();
        kills
    }

    /// Whether there have been more since the last call.
    pub fn have_grown(&mut self) -> bool {
        let text = self.file.as_ref().and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        let count = text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(self.seen);
        std::mem::replace(&mut self.seen, count) < count
    }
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
