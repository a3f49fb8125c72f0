//! What a bundle may ask for and `sinter-runc` cannot give, even on plain Linux.

use libcontainer::oci_spec::runtime::{LinuxResources, Process, Spec};
use sinter::{Error, Result};

use crate::cgroup;

/// The error for a field of `config.json`.
pub fn refusal(what: &str) -> Error {
    Error::new(format!("Sinter cannot give {what}; leave it out, or use another runtime for this container"))
}

/// Checks all but the process and the limits.
pub fn check(spec: &Spec) -> Result<()> {
    spec.vm().as_ref().map_or(Ok(()), |_| Err(refusal("a virtual machine (vm)")))
}

/// Checks limits, at `create` or `update`.
pub fn check_resources(resources: &LinuxResources) -> Result<()> {
    if resources.rdma().as_ref().is_some_and(|limits| !limits.is_empty()) && !cgroup::is_unified() {
        return Err(refusal("linux.resources.rdma without cgroup v2"));
    }
    if resources.unified().as_ref().is_some_and(|files| !files.is_empty()) && !cgroup::is_unified() {
        return Err(refusal("linux.resources.unified without cgroup v2"));
    }
    Ok(())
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
    Ok(())
}
