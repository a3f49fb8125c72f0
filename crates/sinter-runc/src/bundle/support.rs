//! What a bundle may ask for and Sinter cannot give.
//!
//! Most of it the kernel would attach to the container's processes, which are only stand-ins.

use libcontainer::oci_spec::runtime::{Linux, LinuxNamespaceType, LinuxPersonalityDomain, LinuxResources};
use libcontainer::oci_spec::runtime::{Process, Spec};
use sinter::{Error, Result};

use crate::cgroup;

/// The error for a field of `config.json`.
pub fn refusal(what: &str) -> Error {
    Error::new(format!("Sinter cannot give {what}; leave it out, or use another runtime for this container"))
}

fn refuse_any(asked: &[(bool, &str)]) -> Result<()> {
    asked.iter().find(|(is_asked, _)| *is_asked).map_or(Ok(()), |(_, what)| Err(refusal(what)))
}

fn has_any<T: IntoIterator + Clone>(field: &Option<T>) -> bool {
    field.clone().into_iter().flatten().next().is_some()
}

/// Checks all but the process.
pub fn check(spec: &Spec, linux: &Linux) -> Result<()> {
    let has = |kind| linux.namespaces().iter().flatten().any(|namespace| namespace.typ() == kind);
    let has_mappings = has_any(linux.uid_mappings()) || has_any(linux.gid_mappings());
    let is_32_bit = linux.personality().as_ref().is_some_and(|it| it.domain() != LinuxPersonalityDomain::PerLinux);
    refuse_any(&[
        (has(LinuxNamespaceType::User) || has_mappings, "a user namespace (linux.namespaces, linux.uidMappings)"),
        (has(LinuxNamespaceType::Time) || has_any(linux.time_offsets()), "a time namespace (linux.timeOffsets)"),
        (is_32_bit, "a 32-bit personality (linux.personality)"),
        (linux.intel_rdt().is_some(), "a cache or bandwidth class (linux.intelRdt)"),
        (linux.memory_policy().is_some(), "a NUMA policy (linux.memoryPolicy)"),
        (spec.vm().is_some(), "a virtual machine (vm)"),
    ])?;
    linux.resources().as_ref().map_or(Ok(()), check_resources)
}

/// Checks limits, at `create` or `update`.
pub fn check_resources(resources: &LinuxResources) -> Result<()> {
    refuse_any(&[
        (has_any(resources.rdma()), "RDMA limits (linux.resources.rdma)"),
        (has_any(resources.unified()) && !cgroup::is_unified(), "linux.resources.unified without cgroup v2"),
    ])
}

/// Checks a process, at `create` or `exec`.
pub fn check_process(process: &Process) -> Result<()> {
    if process.args().iter().flatten().next().is_none() {
        return Err(Error::new("process.args is empty"));
    }
    if process.args().iter().chain(process.env()).flatten().any(|text| text.contains('\0')) {
        return Err(Error::new("process.args or process.env has a NUL"));
    }
    if let Some(entry) = process.env().iter().flatten().find(|entry| entry.find('=').is_none_or(|at| at == 0)) {
        return Err(Error::new(format!("process.env has {entry:?}, which is not NAME=VALUE")));
    }
    let names = |label: &Option<String>| !matches!(label.as_deref(), None | Some("" | "unconfined"));
    refuse_any(&[
        (names(process.apparmor_profile()), "an AppArmor profile (process.apparmorProfile)"),
        (names(process.selinux_label()), "an SELinux label (process.selinuxLabel)"),
        (process.scheduler().is_some(), "a scheduling policy (process.scheduler)"),
        (process.io_priority().is_some(), "an I/O priority (process.ioPriority)"),
        (process.exec_cpu_affinity().is_some(), "a CPU affinity (process.execCPUAffinity)"),
    ])
}
