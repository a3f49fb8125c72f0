//! How a container runs, and why. Each reason completes the sentence "It runs on plain Linux, since …".

use libcontainer::oci_spec::runtime::{
    Capability, LinuxNamespaceType, LinuxPersonalityDomain, PosixRlimitType, Process,
};
use serde::{Deserialize, Serialize};

use crate::bundle::annotations::Placement;
use crate::bundle::image::{self, Program};
use crate::bundle::{Bundle, label};
use crate::workload::rights::Capabilities;

/// Whoever is given one of these wants calls that a monitor does not offer, such as `mount`, `ptrace` or `bpf`.
const ADMINISTRATIVE: [Capability; 11] = {
    use Capability::*;
    [SysAdmin, NetAdmin, SysPtrace, SysModule, SysRawio, SysBoot, SysPacct, Syslog, Bpf, Perfmon, CheckpointRestore]
};
/// How the names of the engines' default AppArmor profiles start. Those allow every exec. Another profile may have rules
/// for it, which the kernel could not apply, since a guest's exec is the monitor's work.
const DEFAULT_PROFILES: [&str; 5] =
    ["docker-default", "cri-containerd.apparmor.d", "crio-default", "containers-default", "nerdctl-default"];
/// Under smaller limits, the monitor would take a noticeable part of what the program was given.
const LEAST_MEMORY_BYTES: i64 = 32 << 20;
const LEAST_TASKS: u64 = 512;
const LEAST_DESCRIPTORS: u64 = 1024;

/// How a container runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Under a monitor that is inside it.
    Domain,
    /// Under the monitor of its pod.
    Fused,
    /// On plain Linux, for this reason.
    Plain(String),
    /// Fused by a release whose records name no mode, and whose monitor speaks another protocol.
    #[default]
    Earlier,
}

fn first(reasons: &[(bool, &str)]) -> Option<String> {
    reasons.iter().find(|(applies, _)| *applies).map(|(_, reason)| (*reason).into())
}

/// Why no monitor can serve a process.
pub fn against_process(process: &Process) -> Option<String> {
    let has = |wanted: &&Capability| Capabilities::of(process).bounding.contains(Capabilities::bit(**wanted));
    ADMINISTRATIVE.iter().find(has).map(|capability| format!("it has CAP_{capability}")).or_else(|| {
        first(&[
            (label(process.selinux_label()).is_some(), "it has an SELinux label"),
            (process.scheduler().is_some(), "it has a scheduling policy"),
            (process.io_priority().is_some(), "it has an I/O priority"),
        ])
    })
}

/// Why no monitor should serve a container.
pub fn against_any_monitor(bundle: &Bundle, placement: &Placement) -> Option<String> {
    let Bundle { linux, process, rootfs, seccomp, .. } = bundle;
    let is_32_bit = linux.personality().as_ref().is_some_and(|it| it.domain() != LinuxPersonalityDomain::PerLinux);
    let reason = first(&[
        (placement.is_sandbox, "a sandbox only sleeps"),
        (placement.is_plain, "the annotation sinter.plain asks for that"),
        (is_32_bit, "it has a 32-bit personality"),
        (linux.memory_policy().is_some(), "it has a NUMA policy"),
        (seccomp.as_ref().is_some_and(|it| it.is_audited()), "its seccomp profile logs to the audit trail"),
        (seccomp.as_ref().is_some_and(|it| it.notifies()), "its seccomp profile has an agent"),
        (Program::find(rootfs, process).is_some_and(|it| it.is_foreign()), "its program is not for x86-64"),
    ]);
    reason.or_else(|| against_process(process))
}

/// What the kernel enforces on a container, and a monitor that serves several could not.
pub fn against_fusing(bundle: &Bundle) -> Option<String> {
    let joins_clocks = bundle.namespace(LinuxNamespaceType::Time).is_some_and(|it| it.path().is_some());
    let has_offsets = bundle.linux.time_offsets().as_ref().is_some_and(|offsets| !offsets.is_empty());
    first(&[
        (label(bundle.process.apparmor_profile()).is_some(), "it has an AppArmor profile"),
        (bundle.namespace(LinuxNamespaceType::User).is_some(), "it has a user namespace"),
        (joins_clocks || has_offsets, "it has clocks of its own"),
        (bundle.limits.rdma().as_ref().is_some_and(|limits| !limits.is_empty()), "it has RDMA limits"),
        (bundle.linux.intel_rdt().is_some(), "it has a cache or bandwidth class"),
    ])
}

/// Why a monitor cannot be inside a container.
pub fn against_own_monitor(bundle: &Bundle) -> Option<String> {
    let Bundle { spec, process, limits, seccomp, .. } = bundle;
    let has_proc = spec.mounts().iter().flatten().any(|mount| mount.destination().as_os_str() == "/proc");
    let is_default = |profile: &str| DEFAULT_PROFILES.iter().any(|name| profile.starts_with(name));
    let memory = limits.memory().and_then(|memory| memory.limit());
    let rlimit = |kind| process.rlimits().iter().flatten().find(|it| it.typ() == kind).map(|it| it.hard());
    let tasks = limits.pids().as_ref().and_then(|pids| u64::try_from(pids.limit()).ok()).filter(|limit| *limit != 0);
    let has_few_tasks = tasks.into_iter().chain(rlimit(PosixRlimitType::RlimitNproc)).any(|it| it < LEAST_TASKS);
    let limits_mappings = [PosixRlimitType::RlimitAs, PosixRlimitType::RlimitData, PosixRlimitType::RlimitFsize]
        .into_iter()
        .any(|kind| rlimit(kind).is_some_and(|limit| limit < i64::MAX as u64));
    let reason = first(&[
        (!has_proc, "it has no /proc"),
        (label(process.apparmor_profile()).is_some_and(|it| !is_default(it)), "it has its own AppArmor profile"),
        (memory.is_some_and(|bytes| (1..LEAST_MEMORY_BYTES).contains(&bytes)), "its memory limit is under 32 MiB"),
        (has_few_tasks, "its limit on processes is under 512"),
        (rlimit(PosixRlimitType::RlimitNofile).is_some_and(|it| it < LEAST_DESCRIPTORS), "it may open few files"),
        (limits_mappings, "it limits its address space, data or file size"),
    ]);
    let forbidden = || Some(format!("its seccomp profile restricts {}", seccomp.as_ref()?.obstacle()?));
    reason.or_else(forbidden).or_else(|| gain_of_rights(bundle))
}

/// A monitor has only the rights that the container starts with, and so could give a program no more.
fn gain_of_rights(Bundle { process, rootfs, .. }: &Bundle) -> Option<String> {
    let (sets, may_gain) = (Capabilities::of(process), process.no_new_privileges() != Some(true));
    if process.user().uid() == 0 {
        return (may_gain && !sets.permitted.contains(sets.bounding)).then(|| "an exec gives it capabilities".into());
    }
    if may_gain {
        let program = image::privileged_program(rootfs)?;
        return Some(format!("it may gain privileges from {}", program.display()));
    }
    let keeps = !sets.ambient.contains(sets.permitted) && Program::find(rootfs, process)?.has_capabilities();
    keeps.then(|| "its program has file capabilities".into())
}
