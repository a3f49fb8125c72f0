//! Describes the pod, for `sinter ps`, `stats`, `top` and `syscalls`.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use sinter_control::options::Isolation;
use sinter_control::report::{self, Counters, Level, Status, Syscall};
use sinter_machine::{Lock, keys, strict};

use super::{Pod, domains};
use crate::abi::Address;
use crate::memory::Conflict;
use crate::net::bypass;
use crate::observe;
use crate::process::{self, Member, Process, Resources, Usage};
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
    let now = members.fold(ended, |sum, member| sum + Usage::of(&member)).syscalls;
    let mut highest = HIGHEST.lock();
    *highest = [0, 1].map(|path| highest[path].max(now[path]));
    let syscalls = by_path(*highest);
    drop(highest);
    let (transports, host_reasons) = observe::traffic();
    let (host_calls, programs) = (crate::host::batch::totals(), process::program_totals());
    let nic = bypass::get().map(bypass::Bypass::report);
    let mut counters = Counters { syscalls, transports, host_reasons, host_calls, nic, programs };
    domains::add_counters(&mut counters);
    counters
}

fn by_path([patched, trapped]: [u64; 2]) -> report::Syscalls {
    report::Syscalls { patched, trapped }
}

pub(super) fn describe(pod: &Pod, thread: &Arc<Thread>, with_processes: bool, with_connections: bool) -> Status {
    let processes = if with_processes { process::all() } else { Vec::new() };
    let mut status = Status {
        name: pod.options.name.clone(),
        uptime_ns: sched::now() - pod.started_at,
        workers: pod.options.workers,
        idle: pod.options.idle,
        isolation: match () {
            () if strict::is_enabled() => Isolation::Strict,
            () if pod.options.has_domains() => Isolation::Domains,
            () if keys::are_enabled() => Isolation::Keys,
            () => Isolation::None,
        },
        local: pod.options.local,
        counters: Counters::default(),
        processes: processes.iter().filter_map(|process| describe_process(process, thread)).collect(),
        pids: processes.iter().filter(|process| !process.has_ended()).map(|process| process.pid).collect(),
        threads: processes.iter().flat_map(|process| process.members()).map(|it| describe_thread(&it)).collect(),
        connections: if with_connections { observe::connections(CONNECTIONS) } else { Vec::new() },
    };
    domains::survey(thread, &mut status, with_processes, with_connections);
    if with_processes {
        super::natives::describe(&mut status.processes);
    }
    Status { counters: counters(), ..status }
}

/// `None` for a process that has ended.
fn describe_process(process: &Process, thread: &Thread) -> Option<report::Process> {
    let (members, usage) = (process.members(), process.usage());
    let resources = members.first()?.resources();
    let Resources { space, memory, apart, .. } = &resources;
    Some(report::Process {
        pid: process.pid,
        parent: process.parent(),
        name: process.name(),
        program: process.lineage.label.clone(),
        command: command(process, &resources, thread),
        class: process.first_member().map_or(process.lineage.class, |first| first.thread.class()),
        space: space::all().iter().position(|other| other.pid() == space.pid())? as u32,
        space_pid: space.pid(),
        not_fused: apart.map(|apart| explain(apart, process).into()),
        threads: members.len() as u32,
        cpu_ns: usage.cpu_ns,
        wait_ns: usage.wait_ns,
        memory_bytes: space.resident(memory).map_or(0, |resident| (resident.total() as u64) << 10),
        syscalls: by_path(usage.syscalls),
        domain: 0,
        domain_reason: None,
    })
}

fn describe_thread(member: &Member) -> report::Thread {
    let name = String::from_utf8_lossy(&member.name()).trim_end_matches('\0').into();
    report::Thread { pid: member.process.pid, tid: member.tid(), name, usage: member.own_usage() }
}

fn explain(apart: Apart, process: &Process) -> &'static str {
    match apart {
        Apart::Large | Apart::Asked if process.is_oom_volunteer() => "it has raised its oom_score_adj",
        Apart::Forked => "forked without exec",
        Apart::MadeWay => "left its place to a child",
        Apart::Conflict(Conflict::Addresses) => "its fixed addresses are taken",
        Apart::Conflict(Conflict::Keys) => "no protection key is left",
        Apart::Large => "it has grown large",
        Apart::Segment => "it has attached a System V segment",
        Apart::Asked => "fuse = false",
    }
}

/// The arguments as they are now in its memory, where servers write their titles.
fn command(process: &Process, resources: &Resources, thread: &Thread) -> Vec<String> {
    let image = process.image.lock().clone();
    let (start, length) = (image.arguments.start, image.arguments.len().min(COMMAND_BYTES));
    let read = || Address(start).read_bytes(length);
    let bytes = Residence::visit(&resources.residence, thread, None, read).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.trim_end_matches('\0').split_terminator('\0').map(String::from).collect()
}

pub(super) fn syscalls() -> Vec<Syscall> {
    let describe = |row: &Row| {
        let (support, errno) = match row.support {
            Support::Full => (Level::Full, None),
            Support::Partial => (Level::Partial, None),
            Support::Native(errno) => (Level::Native, Some(errno)),
            Support::Declined(errno) => (Level::Declined, Some(errno)),
            Support::Unsupported(errno) => (Level::Unsupported, Some(errno)),
        };
        let errno = errno.map(|errno| format!("{errno:?}"));
        Syscall { number: row.number, name: row.name.into(), support, errno, caveat: row.caveat.into() }
    };
    ROWS.iter().map(describe).collect()
}
