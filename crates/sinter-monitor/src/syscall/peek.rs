//! process_vm_readv(2) and process_vm_writev(2).

use alloc::string::String;
use alloc::{format, vec};

use linux_raw_sys::general::CAP_SYS_PTRACE;
use sinter_machine::strict;

use crate::abi::errno::{EINVAL, EPERM, ERESTARTNOINTR, ESRCH};
use crate::abi::{Address, Errno, PAGE_SIZE, Pid, Result, Sink, Source, Span, read_spans};
use crate::native::{self, Role};
use crate::process::{Member, Task, domain};
use crate::{fs, procfs};

/// How much is carried at a time, since the two sides may be in different spaces.
const STEP_BYTES: usize = 64 << 10;

/// Linux's check for `PTRACE_MODE_ATTACH`, with Yama's.
pub(super) fn check_attach(task: &Task, target: &Member) -> Result<()> {
    if target.process.pid == task.caller.pid {
        return Ok(());
    }
    if strict::is_enabled() && !domain::is_enabled() {
        return Err(EPERM.because("strict isolation lets no guest reach another's memory"));
    }
    let parent_of = |&pid: &Pid| task.process.pid_namespace.process(pid).ok().map(|process| process.parent());
    let is_descendant =
        || core::iter::successors(Some(target.process.pid), parent_of).any(|pid| pid == task.caller.pid);
    let is_capable = task.caller.credentials.has(CAP_SYS_PTRACE);
    let is_in_scope = match fs::read_proc("sys/kernel/yama/ptrace_scope").as_deref() {
        Err(_) | Ok(b"0\n") => true,
        Ok(b"1\n") => is_capable || is_descendant(),
        Ok(b"2\n") => is_capable,
        Ok(_) => false,
    };
    if is_in_scope && task.member.may_inspect(target) { Ok(()) } else { Err(EPERM) }
}

/// How many bytes lie in the first page of some spans. Pieces of that size lose nothing before a fault.
fn to_page_end(spans: &[Span]) -> usize {
    let first = spans.iter().find(|span| span.length != 0);
    first.map_or(0, |span| span.length.min(PAGE_SIZE - span.address % PAGE_SIZE))
}

/// Calls `step` with how many bytes are done, until it moves none or fails. Only a failure of the first counts.
fn repeat(mut step: impl FnMut(usize) -> Result<usize>) -> Result<usize> {
    let mut done = 0;
    loop {
        match step(done) {
            Ok(0) => return Ok(done),
            Ok(count) => done += count,
            Err(errno) => return if done == 0 { Err(errno) } else { Ok(done) },
        }
    }
}

/// Copies until either side ends or faults.
fn copy(task: &Task, [reader, writer]: [&Member; 2], from: &mut [Span], to: &mut [Span]) -> Result<usize> {
    let (mut source, mut sink, mut room) = (Source::Guest(from), Sink::Guest(to), vec![0; STEP_BYTES]);
    let visit = |member, look: &mut dyn FnMut(usize) -> Result<usize>| {
        // It may have run a privileged program meanwhile.
        procfs::visit(member, &task.caller, || if task.member.may_inspect(member) { repeat(look) } else { Err(EPERM) })
    };
    repeat(|_| {
        let wanted = STEP_BYTES.min(sink.remaining());
        let filled = visit(reader, &mut |done| {
            let length = if let Source::Guest(spans) = &source { to_page_end(spans).min(wanted - done) } else { 0 };
            source.take(&mut room[done..][..length])
        })?;
        visit(writer, &mut |done| {
            let length = if let Sink::Guest(spans) = &sink { to_page_end(spans).min(filled - done) } else { 0 };
            sink.put(&room[done..][..length])
        })
    })
}

/// Only the kernel can reach a process of another domain, or one outside the pod, and only once that is on Linux too.
fn outside_domain(task: &mut Task, pid: Pid) -> Errno {
    let credentials = &task.caller.credentials;
    let owner = format!("\nUid:\t{}\t", credentials.user.real);
    let is_own = || fs::read_of_process(pid, "status").is_ok_and(|it| String::from_utf8_lossy(&it).contains(&owner));
    if domain::has_way_out() && (credentials.has(CAP_SYS_PTRACE) || is_own()) {
        let left = native::leave(task, Some(ERESTARTNOINTR), Role::Reader);
        super::after_leaving(task, left, "the memory of a process outside its domain", EPERM)
    } else {
        EPERM.because("the process is outside the domain")
    }
}

fn transfer(
    task: &mut Task,
    pid: Pid,
    writes: bool,
    [local, remote]: [(Address, usize); 2],
    flags: usize,
) -> Result<usize> {
    if flags != 0 {
        return Err(EINVAL);
    }
    let target = match task.process.pid_namespace.process(pid) {
        Ok(process) if process.pid == task.caller.pid => task.member.clone(),
        Ok(process) => process.first_member().ok_or(ESRCH)?,
        Err(_) if task.outsider(pid).is_some() => return Err(outside_domain(task, pid)),
        Err(errno) => return Err(errno),
    };
    check_attach(task, &target)?;
    read_spans(local.0, local.1, |local| {
        read_spans(remote.0, remote.1, |remote| match writes {
            true => copy(task, [&task.member, &target], local, remote),
            false => copy(task, [&target, &task.member], remote, local),
        })
    })
}

pub(super) fn process_vm_readv(
    task: &mut Task,
    pid: Pid,
    local: Address,
    locals: usize,
    remote: Address,
    remotes: usize,
    flags: usize,
) -> Result<usize> {
    transfer(task, pid, false, [(local, locals), (remote, remotes)], flags)
}

pub(super) fn process_vm_writev(
    task: &mut Task,
    pid: Pid,
    local: Address,
    locals: usize,
    remote: Address,
    remotes: usize,
    flags: usize,
) -> Result<usize> {
    transfer(task, pid, true, [(local, locals), (remote, remotes)], flags)
}
