//! `features`.

use serde_json::{Value, json};
use sinter::Result;

use super::inspect::{OCI_VERSION, print};
use crate::bundle::annotations;

const MOUNT_OPTIONS: &str = "async atime bind defaults dev diratime dirsync exec idmap mand noatime nodev nodiratime noexec \
    nomand norelatime nostrictatime nosuid private ratime rbind rdev rdiratime relatime remount rexec ridmap rnoatime rnodev \
    rnodiratime rnoexec rnorelatime rnostrictatime rnosuid rnosymfollow ro rprivate rrelatime rro rrw rshared rslave \
    rstrictatime rsuid rsymfollow runbindable rw shared slave strictatime suid sync unbindable";

fn prefixed(prefix: &str, names: &str) -> Value {
    names.split(' ').map(|name| format!("{prefix}{name}")).collect()
}

/// Prints what bundles may ask for.
pub fn execute() -> Result<()> {
    let mut capabilities: Vec<_> = caps::all().into_iter().collect();
    capabilities.sort_by_key(caps::Capability::index);
    let flags = prefixed("SECCOMP_FILTER_FLAG_", "LOG SPEC_ALLOW TSYNC WAIT_KILLABLE_RECV");
    let features = json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"],
        "mountOptions": prefixed("", MOUNT_OPTIONS),
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "time", "user", "uts"],
            "capabilities": capabilities.iter().map(ToString::to_string).collect::<Value>(),
            "cgroup": { "v1": true, "v2": true, "systemd": true, "systemdUser": true, "rdma": crate::cgroup::is_unified() },
            "seccomp": {
                "enabled": true,
                "actions": prefixed("SCMP_ACT_", "ALLOW ERRNO KILL KILL_PROCESS KILL_THREAD LOG NOTIFY TRACE TRAP"),
                "operators": prefixed("SCMP_CMP_", "EQ GE GT LE LT MASKED_EQ NE"),
                "archs": ["SCMP_ARCH_X86", "SCMP_ARCH_X86_64"],
                "knownFlags": flags,
                "supportedFlags": flags,
            },
            "apparmor": { "enabled": true },
            "selinux": { "enabled": true },
            "intelRdt": { "enabled": true },
            "mountExtensions": { "idmap": { "enabled": true } },
        },
        "annotations": { "sinter.version": env!("CARGO_PKG_VERSION") },
        "potentiallyUnsafeConfigAnnotations": annotations::all(),
    });
    print(format_args!("{features:#}"))
}
