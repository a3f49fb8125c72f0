//! What a bundle asks for, in Sinter's terms.

pub mod annotations;
mod devices;
mod seccomp;
pub mod support;

use std::path::{Path, PathBuf};

use libcontainer::oci_spec::runtime::{LinuxNamespace, LinuxNamespaceType, Process, Spec};
use serde::de::DeserializeOwned;
use sinter::{Context, Error, Result};
use sinter_control::container::Policy;

use self::annotations::Placement;

/// A bundle that Sinter can run.
pub struct Bundle {
    /// Its first process.
    pub process: Process,
    /// Its root on the host.
    pub rootfs: PathBuf,
    /// Its `cgroupsPath`.
    pub cgroup: Option<PathBuf>,
    /// Whether it gets a new network namespace.
    pub has_new_network: bool,
    /// What the monitor enforces.
    pub policy: Policy,
    /// Its pod, and its place there.
    pub placement: Placement,
}

/// Reads a JSON file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).context(format_args!("cannot read {}", path.display()))?;
    serde_json::from_slice(&bytes).context(path.display())
}

impl Bundle {
    /// Reads and checks the bundle in `folder`, for the container `id`.
    pub fn load(folder: &Path, id: &str) -> Result<Self> {
        let spec: Spec = read(&folder.join("config.json"))?;
        let missing = |field| Error::new(format!("config.json has no `{field}`"));
        let process = spec.process().clone().ok_or_else(|| missing("process"))?;
        let linux = spec.linux().as_ref().ok_or_else(|| missing("linux"))?;
        let rootfs = folder.join(spec.root().as_ref().ok_or_else(|| missing("root"))?.path());
        support::check(&spec, linux)?;
        support::check_process(&process)?;
        let rules = linux.resources().as_ref().and_then(|resources| resources.devices().as_deref());
        let is_new_network = |it: &LinuxNamespace| it.typ() == LinuxNamespaceType::Network && it.path().is_none();
        Ok(Self {
            process,
            rootfs: rootfs.canonicalize().context(format_args!("cannot find the root {}", rootfs.display()))?,
            cgroup: linux.cgroups_path().clone(),
            has_new_network: linux.namespaces().iter().flatten().any(is_new_network),
            policy: Policy {
                seccomp: linux.seccomp().as_ref().map(seccomp::compile).transpose()?,
                devices: devices::compile(rules.unwrap_or_default())?,
            },
            placement: Placement::read(id, &spec.annotations().clone().unwrap_or_default())?,
        })
    }
}
