//! Describes the pod, for `sinter ps`, `stats`, `top` and `syscalls`.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use sinter_control::options::Isolation;
use sinter_control::report::{self, Counters, Level, Status, Syscall};
use sinter_machine::{Lock, keys};

use super::Pod;
use crate::abi::{Address, Pid};
use crate::memory::Conflict;
use crate::observe;
use crate::process::{self, Process, Resources, Usage};
use crate::sched::{self, Thread};
use crate::space::{self, Apart, Residence};
use crate::syscall::{ROWS, Row, Support};

/// These keep a status within the size of a message.
const CONNECTIONS: usize = 100_000;
const COMMAND_BYTES: usize = 4096;

pub(super) fn counters() -> Counters {
    // A thread that ends meanwhile is in neither sum. Totals must not fall because of that.
    static HIGHEST: Lock<[u64; 2]> = Lock::new([0; 2]);
    let ended = Usage::of_ended_threads();
    let members = process::all().into_iter().flat_map(|process| process.members());
    let now = members.fold(ended, |sum, member| sum + Usage::of(&member.thread)).syscalls;
    let mut highest = HIGHEST.lock();
    *highest = [0, 1].map(|path| highest[path].max(now[path]));
    let syscalls = by_path(*highest);
    drop(highest);
    let (transports, host_reasons) = observe::traffic();
    Counters { syscalls, transports, host_reasons, host_calls: crate::host::batch::totals() }
}

fn by_path([patched, trapped]: [u64; 2]) -> report::Syscalls {
    report::Syscalls { patched, trapped }
}

pub(super) fn describe(pod: &Pod, thread: &Thread, with_processes: bool, with_connections: bool) -> Status {
    let mut mappings = BTreeMap::new();
    let processes = if with_processes { process::all() } else { Vec::new() };
    Status {
        name: pod.options.name.clone(),
        uptime_ns: sched::now() - pod.started_at,
        workers: pod.options.workers,
        idle: pod.options.idle,
        isolation: if keys::are_enabled() { pod.options.isolation } else { Isolation::None },
        local: pod.options.local,
        counters: counters(),
        processes: processes.iter().filter_map(|process| describe_process(process, thread, &mut mappings)).collect(),
        connections: if with_connections { observe::connections(CONNECTIONS) } else { Vec::new() },
    }
}

/// Where each of a space's mappings starts, and how much of it is in memory. Nothing if the host does not tell.
fn resident_bytes(space: &space::Space) -> Vec<(usize, u64)> {
    let mut found = Vec::new();
    let _ = space.each_mapping(true, |mapping| {
        let resident = mapping.sizes().find(|(key, _)| *key == "Rss");
        found.extend(resident.map(|(_, kibibytes)| (mapping.range.start, (kibibytes as u64) << 10)));
    });
    found
}

/// `None` for a process that has ended. `mappings` keeps those of each space that has been looked at.
fn describe_process(
    process: &Process,
    thread: &Thread,
    mappings: &mut BTreeMap<Pid, Vec<(usize, u64)>>,
) -> Option<report::Process> {
    let (members, usage) = (process.members(), process.usage());
    let resources = members.first()?.resources();
    let Resources { space, memory, apart, .. } = &resources;
    let mappings = mappings.entry(space.pid()).or_insert_with(|| resident_bytes(space));
    let own = mappings.iter().filter(|(start, _)| memory.region_at(*start).is_some());
    Some(report::Process {
        pid: process.pid,
        parent: process.parent(),
        name: process.name(),
        program: process.lineage.label.clone(),
        command: command(process, &resources, thread),
        class: process.first_member().map_or(process.lineage.class, |first| first.thread.standing.class()),
        space: space::all().iter().position(|other| other.pid() == space.pid())? as u32,
        space_pid: space.pid(),
        not_fused: apart.map(|apart| explain(apart).into()),
        threads: members.len() as u32,
        cpu_ns: usage.cpu_ns,
        memory_bytes: own.map(|(_, bytes)| bytes).sum(),
        syscalls: by_path(usage.syscalls),
    })
}

fn explain(apart: Apart) -> &'static str {
    match apart {
        Apart::Forked => "forked without exec",
        Apart::MadeWay => "left its place to a child",
        Apart::Conflict(Conflict::Addresses) => "its fixed addresses are taken",
        Apart::Conflict(Conflict::Keys) => "no protection key is left",
        Apart::Asked => "fuse = false",
    }
}

/// The arguments as they are now in its memory, where servers write their titles.
fn command(process: &Process, resources: &Resources, thread: &Thread) -> Vec<String> {
    let image = process.image.lock().clone();
    let (start, length) = (image.arguments.start, image.arguments.len().min(COMMAND_BYTES));
    let read = || Address(start).read_bytes(length);
    let bytes = Residence::visit(&resources.residence, &resources.space, thread, None, read).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.trim_end_matches('\0').split_terminator('\0').map(String::from).collect()
}

pub(super) fn syscalls() -> Vec<Syscall> {
    let describe = |row: &Row| {
        let (support, errno) = match row.support {
            Support::Full => (Level::Full, None),
            Support::Partial => (Level::Partial, None),
            Support::Declined(errno) => (Level::Declined, Some(errno)),
            Support::Unsupported(errno) => (Level::Unsupported, Some(errno)),
        };
        let errno = errno.map(|errno| format!("{errno:?}"));
        Syscall { number: row.number, name: row.name.into(), support, errno, caveat: row.caveat.into() }
    };
    ROWS.iter().map(describe).collect()
}
