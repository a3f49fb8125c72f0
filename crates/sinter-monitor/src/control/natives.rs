//! The processes that have left the pod for plain Linux, for as long as they live. Their figures are the kernel's.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use sinter_control::pod::{Event, Native};
use sinter_control::report;
use sinter_machine::sys::{event, process as host};
use sinter_machine::{HostFd, Lock};

use super::Pod;
use crate::abi::{Events, PAGE_SIZE, Pid};
use crate::fs;
use crate::process::CLOCK_TICK_NS;

/// A domain could name any number of processes. Each takes a descriptor.
const MOST: usize = 1024;
const LABEL_BYTES: usize = 255;

/// Each with its pidfd.
static LISTED: Lock<BTreeMap<Pid, (Native, HostFd)>> = Lock::new(BTreeMap::new());

fn living() -> Vec<Native> {
    let mut listed = LISTED.lock();
    listed.retain(|_, (_, pidfd)| event::poll_now(pidfd, Events::IN.bits()) == 0);
    listed.values().map(|(native, _)| native.clone()).collect()
}

pub(super) fn note(pod: &Pod, native: Native) {
    let native = Native { program: native.program.filter(|label| label.len() <= LABEL_BYTES), ..native };
    pod.link.send(&Event::Native(native.clone()));
    if living().len() < MOST
        && let Some(pidfd) = host::open_pidfd(native.pid).ok().filter(|pidfd| !pidfd.is_scarce())
    {
        LISTED.lock().insert(native.pid, (native, pidfd));
    }
}

fn describe_one(Native { pid, program, why }: Native) -> Option<report::Process> {
    let text = |file| fs::read_of_process(pid, file).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let (stat, command) = (text("stat")?, text("cmdline")?);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    // By their numbers in proc_pid_stat(5).
    let field = |number: usize| rest.split(' ').nth(number - 3)?.parse::<u64>().ok();
    Some(report::Process {
        pid,
        parent: field(4)? as Pid,
        name: name.into(),
        program,
        command: command.split_terminator('\0').map(String::from).collect(),
        space_pid: pid,
        not_fused: Some(format!("on plain Linux: {}", why.explanation())),
        threads: field(20)? as u32,
        cpu_ns: (field(14)? + field(15)?) * CLOCK_TICK_NS,
        memory_bytes: field(24)? * PAGE_SIZE as u64,
        ..Default::default()
    })
}

/// Adds them to a pod's processes, each as a space of its own.
pub(super) fn describe(processes: &mut Vec<report::Process>) {
    let first_space = processes.iter().map(|process| process.space).max().unwrap_or(0).saturating_add(1);
    let natives = living().into_iter().filter(|native| processes.iter().all(|process| process.pid != native.pid));
    let natives: Vec<_> = natives.filter_map(describe_one).collect();
    processes.extend(natives.into_iter().zip(first_space..).map(|(native, space)| report::Process { space, ..native }));
    processes.sort_by_key(|process| process.pid);
}
