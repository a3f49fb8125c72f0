//! How much memory the pod may use.

use alloc::format;
use alloc::string::String;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::sys::process::system_info;

use super::read_proc;
use crate::sched;

/// A limit can change while the pod runs, so it is read again when it is this old.
const FRESH_NS: u64 = 1_000_000_000;
/// Version 1 of cgroups gives a number above this for no limit.
const UNLIMITED: u64 = 1 << 62;
/// The index of `totalram` in `struct sysinfo`. On x86-64 its unit is a byte.
const TOTAL_RAM: usize = 4;

/// The lowest memory limit of the pod's cgroup and of those above it, or the machine's memory if that is less.
/// It may make host calls, so the caller must hold no lock.
pub fn memory_limit_bytes() -> u64 {
    static LIMIT: AtomicU64 = AtomicU64::new(u64::MAX);
    static STALE_AT: AtomicU64 = AtomicU64::new(0);
    let now = sched::now();
    if now >= STALE_AT.load(Relaxed) {
        let machine = system_info().map_or(u64::MAX, |info| info[TOTAL_RAM]);
        let cgroups = text("self/cgroup").unwrap_or_default();
        LIMIT.store(limit_files(&cgroups).filter_map(|file| number(&file)).fold(machine, u64::min), Relaxed);
        STALE_AT.store(now + FRESH_NS, Relaxed);
    }
    LIMIT.load(Relaxed)
}

/// How much more memory the pod may take, if the kernel drops its cache of files. It makes host calls.
pub fn memory_room_bytes() -> u64 {
    let (lowest, cgroups) = (memory_limit_bytes(), text("self/cgroup").unwrap_or_default());
    let room = |limit_file: String| {
        let (limit, (folder, name)) = (number(&limit_file).filter(|&it| it < UNLIMITED)?, limit_file.rsplit_once('/')?);
        let (usage, prefix) = if name == "memory.max" { ("current", "") } else { ("usage_in_bytes", "total_") };
        let cached = cached_bytes(&cgroup_text(&format!("{folder}/memory.stat"))?, prefix);
        Some((limit + cached).saturating_sub(number(&format!("{folder}/memory.{usage}"))?))
    };
    limit_files(&cgroups).filter_map(room).fold(lowest, u64::min)
}

/// The cache of files in a `memory.stat`, whose keys for the whole subtree have this prefix.
fn cached_bytes(stat: &str, prefix: &str) -> u64 {
    let entries = stat.lines().filter_map(|line| line.strip_prefix(prefix)?.split_once(' '));
    let cached = entries.filter(|(key, _)| matches!(*key, "active_file" | "inactive_file"));
    cached.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()
}

fn text(path: &str) -> Option<String> {
    String::from_utf8(read_proc(path).ok()?).ok()
}

/// The way through `/proc` leads to the pod's own root, whichever root the worker has.
fn cgroup_text(path: &str) -> Option<String> {
    text(&format!("../sys/fs/cgroup{path}"))
}

fn number(path: &str) -> Option<u64> {
    cgroup_text(path)?.trim().parse().ok()
}

/// The files under `/sys/fs/cgroup` that may limit a process, given its `/proc/PID/cgroup`: cgroups(7).
fn limit_files(cgroups: &str) -> impl Iterator<Item = String> {
    let path_for = |controller| {
        cgroups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|it| it == controller).then_some(path.trim_end_matches('/'))
        })
    };
    let (mount, file, own) = match path_for("memory") {
        Some(own) => ("/memory", "memory.limit_in_bytes", Some(own)),
        None => ("", "memory.max", path_for("")),
    };
    let ancestry = core::iter::successors(own, |path| path.rsplit_once('/').map(|(parent, _)| parent));
    ancestry.map(move |path| format!("{mount}{path}/{file}"))
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn every_ancestor_may_set_the_limit() {
        let files = |cgroups| limit_files(cgroups).collect::<Vec<_>>();
        assert_eq!(files("0::/a/b\n"), ["/a/b/memory.max", "/a/memory.max", "/memory.max"]);
        assert_eq!(files("0::/\n"), ["/memory.max"]);
        let hybrid = ["/memory/a/memory.limit_in_bytes", "/memory/memory.limit_in_bytes"];
        assert_eq!(files("5:cpu,cpuacct:/c\n4:memory:/a\n0::/b\n"), hybrid);
        assert!(files("").is_empty());
    }
}
