//! The limits of a cgroup that systemd manages.
//!
//! They are written to the cgroup's files, which is exact and changes only what is named. systemd is then told what the
//! files hold, since it writes its own idea of them again at every reload.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sinter::{Context, Error, Result};

/// The files that systemd writes, and their properties.
const PROPERTIES: [(&str, &str); 9] = [
    ("cpu.weight", "CPUWeight"),
    ("cpuset.cpus", "AllowedCPUs"),
    ("cpuset.mems", "AllowedMemoryNodes"),
    ("memory.min", "MemoryMin"),
    ("memory.low", "MemoryLow"),
    ("memory.high", "MemoryHigh"),
    ("memory.max", "MemoryMax"),
    ("memory.swap.max", "MemorySwapMax"),
    ("pids.max", "TasksMax"),
];

/// The unit for `SLICE:PREFIX:NAME`, if the path has that form.
pub fn unit(path: &Path) -> Option<String> {
    match path.to_str()?.split(':').collect::<Vec<_>>()[..] {
        [slice, ..] if slice.contains('/') || !(slice.is_empty() || slice.ends_with(".slice")) => None,
        [_, _, name] if name.ends_with(".slice") => Some(name.into()),
        [_, prefix, name] => Some(format!("{prefix}-{name}.scope")),
        _ => None,
    }
}

fn systemctl(words: &[&str], more: &[String]) -> Result<String> {
    let manager = if super::is_rootless() { "--user" } else { "--system" };
    let output = Command::new("systemctl").arg(manager).args(words).args(more).stdin(Stdio::null()).output();
    let output = output.context("cannot run systemctl")?;
    if !output.status.success() {
        return Err(Error::new(format!("systemctl {}: {}", words[0], String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// The path of a unit's cgroup, from the root of the hierarchy.
pub fn cgroup_of(unit: &str) -> Result<PathBuf> {
    let path = systemctl(&["show", "--value", "--property=ControlGroup", "--", unit], &[])?;
    path.starts_with('/').then(|| path.into()).ok_or_else(|| Error::new(format!("the unit {unit} has no cgroup")))
}

/// `cpu.max` as properties. systemd keeps whole percents.
fn quota(text: &str) -> Option<[String; 2]> {
    let (quota, period) = text.split_once(' ')?;
    let period: u64 = period.parse().ok()?;
    let percent = quota.parse::<u64>().map(|quota| format!("{}%", (quota * 100).div_ceil(period)));
    Some([format!("CPUQuota={}", percent.unwrap_or_default()), format!("CPUQuotaPeriodSec={period}us")])
}

/// Has systemd keep the limits that are in the unit's cgroup, at `folder`.
pub fn adopt_limits(unit: &str, folder: &Path) -> Result<()> {
    let read = |file: &str| Some(std::fs::read_to_string(folder.join(file)).ok()?.trim().to_owned());
    let is_idle = read("cpu.idle").as_deref() == Some("1");
    let property = |(file, name)| match read(file)?.as_str() {
        _ if is_idle && file == "cpu.weight" => Some(format!("{name}=idle")),
        "max" => Some(format!("{name}=infinity")),
        value => Some(format!("{name}={value}")),
    };
    let quota = read("cpu.max").and_then(|text| quota(&text)).into_iter().flatten();
    let properties: Vec<_> = PROPERTIES.into_iter().filter_map(property).chain(quota).collect();
    if properties.is_empty() {
        return Ok(());
    }
    // systemd rounds the first, and has no property for the second that a running scope can take.
    let exact = ["cpu.max", "memory.oom.group"].map(|file| (folder.join(file), read(file)));
    systemctl(&["set-property", "--runtime", "--", unit], &properties)?;
    let restore = |(file, value): &(PathBuf, Option<String>)| {
        value.as_ref().map_or(Ok(()), |value| std::fs::write(file, value)).context(file.display())
    };
    exact.iter().try_for_each(restore)
}
