//! process_vm_readv(2) and process_vm_writev(2), which reach only the caller's own process.

use crate::abi::errno::{EINVAL, EPERM};
use crate::abi::{Address, PAGE_SIZE, Pid, Result, Sink, Source, Span, read_spans};
use crate::process::Task;

/// Copies until either side ends or faults.
fn copy(from: &mut [Span], to: &mut [Span]) -> Result<usize> {
    let (mut source, mut sink, mut done) = (Source::Guest(from), Sink::Guest(to), 0);
    let mut room = [0; PAGE_SIZE];
    loop {
        // A piece stays within one page on each side, so a fault loses nothing before it.
        let to_page_end = |spans: &[Span]| {
            let first = spans.iter().find(|span| span.length != 0);
            first.map_or(0, |span| span.length.min(PAGE_SIZE - span.address % PAGE_SIZE))
        };
        let (Source::Guest(from), Sink::Guest(to)) = (&source, &sink) else { return Ok(done) };
        let piece = &mut room[..to_page_end(from).min(to_page_end(to))];
        match source.take(piece).and_then(|_| sink.put(piece)) {
            Ok(0) => return Ok(done),
            Ok(count) => done += count,
            Err(errno) => return if done == 0 { Err(errno) } else { Ok(done) },
        }
    }
}

fn transfer(task: &Task, pid: Pid, from: (Address, usize), to: (Address, usize), flags: usize) -> Result<usize> {
    if flags != 0 {
        return Err(EINVAL);
    }
    if task.process.realm.process(pid)?.pid != task.caller.pid {
        return Err(EPERM.because("a guest reaches no other process's memory"));
    }
    read_spans(from.0, from.1, |from| read_spans(to.0, to.1, |to| copy(from, to)))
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
    transfer(task, pid, (remote, remotes), (local, locals), flags)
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
    transfer(task, pid, (local, locals), (remote, remotes), flags)
}
