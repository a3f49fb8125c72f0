//! What a bundle asks for, in Sinter's terms.

pub mod annotations;
mod devices;
pub mod edited;
pub mod image;
mod mounts;
pub mod support;

use std::path::{Path, PathBuf};

use libcontainer::oci_spec::runtime::{
    Linux, LinuxIdMapping, LinuxNamespace, LinuxNamespaceType, LinuxResources, Process, Spec,
};
use serde::de::DeserializeOwned;
use sinter::{Context, Error, Result};
use sinter_control::container::DeviceRule;

use crate::seccomp::Seccomp;

/// A bundle that Sinter can run.
pub struct Bundle {
    /// All of its `config.json`.
    pub spec: Spec,
    /// Its first process.
    pub process: Process,
    /// Its `linux` section.
    pub linux: Linux,
    /// Its root on the host.
    pub rootfs: PathBuf,
    /// Its limits, without the device rules.
    pub limits: LinuxResources,
    /// Those rules.
    pub devices: Vec<DeviceRule>,
    /// Its seccomp profile.
    pub seccomp: Option<Seccomp>,
}

/// Reads a JSON file.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).context(format_args!("cannot read {}", path.display()))?;
    serde_json::from_slice(&bytes).context(path.display())
}

/// An AppArmor profile or an SELinux label, if it confines anything.
pub fn label(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|name| !matches!(*name, "" | "unconfined"))
}

impl Bundle {
    /// Reads and checks the bundle in `folder`.
    pub fn load(folder: &Path) -> Result<Self> {
        let spec: Spec = read(&folder.join("config.json"))?;
        let missing = |field| Error::new(format!("config.json has no `{field}`"));
        let process = spec.process().clone().ok_or_else(|| missing("process"))?;
        let linux = spec.linux().clone().ok_or_else(|| missing("linux"))?;
        let rootfs = folder.join(spec.root().as_ref().ok_or_else(|| missing("root"))?.path());
        let mut limits = linux.resources().clone().unwrap_or_default();
        let devices = devices::compile(limits.devices().as_deref().unwrap_or_default())?;
        limits.set_devices(None);
        support::check(&spec)?;
        support::check_resources(&limits)?;
        support::check_process(&process)?;
        Ok(Self {
            rootfs: rootfs.canonicalize().context(format_args!("cannot find the root {}", rootfs.display()))?,
            seccomp: linux.seccomp().as_ref().map(Seccomp::compile).transpose()?,
            spec,
            process,
            linux,
            limits,
            devices,
        })
    }

    /// One of its users as the node knows it.
    pub fn user_on_node(&self, user: u32) -> u32 {
        let translate = |range: &LinuxIdMapping| {
            range.host_id().checked_add(user.checked_sub(range.container_id()).filter(|offset| *offset < range.size())?)
        };
        self.linux.uid_mappings().iter().flatten().find_map(translate).unwrap_or(user)
    }

    /// The namespace of this kind that it makes or joins.
    pub fn namespace(&self, kind: LinuxNamespaceType) -> Option<&LinuxNamespace> {
        self.linux.namespaces().iter().flatten().find(|namespace| namespace.typ() == kind)
    }
}
