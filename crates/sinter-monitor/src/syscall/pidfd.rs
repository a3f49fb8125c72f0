//! pidfd_open(2) and its kin.

use alloc::sync::Arc;

use linux_raw_sys::general::{O_NONBLOCK, O_RDWR};
use sinter_machine::sys::process as host;

use crate::abi::errno::{EBADF, EINVAL, EPERM, ESRCH};
use crate::abi::{Address, Events, Fd, Pid, Result, read_spans};
use crate::file::Description;
use crate::host::Watched;
use crate::process::{OutsiderFile, PidFile, Process, Task};
use crate::procfs;
use crate::signal::{SigInfo, Signal};

pub(super) fn install(task: &Task, process: Arc<Process>, flags: u32) -> Result<Fd> {
    task.files.install(&task.caller, Description::open(PidFile(process), O_RDWR | flags), true)
}

/// The process of a pidfd, unless it has been reaped, and whether the descriptor is non-blocking.
pub(super) fn process(task: &Task, fd: Fd) -> Result<(Arc<Process>, bool)> {
    let open = task.files.get(fd)?;
    if open.downcast::<OutsiderFile>().is_some() {
        return Err(EPERM.because("the process is outside the pod"));
    }
    let PidFile(process) = open.downcast().ok_or(EBADF)?;
    Ok((process.unless_reaped()?, open.flags() & O_NONBLOCK != 0))
}

pub(super) fn pidfd_open(task: &mut Task, pid: Pid, flags: u32) -> Result<Fd> {
    if pid <= 0 || flags & !O_NONBLOCK != 0 {
        return Err(EINVAL);
    }
    if task.outsider(pid).is_some() {
        let file = OutsiderFile { pid, host: Watched::new(host::open_pidfd(pid)?) };
        return task.files.install(&task.caller, Description::open(file, O_RDWR | flags), true);
    }
    match task.process.pid_namespace.process_or_proxy(pid)? {
        process if process.pid == pid => install(task, process, flags),
        _ => Err(EINVAL.because("the id is a thread's")),
    }
}

pub(super) fn pidfd_send_signal(task: &mut Task, fd: Fd, signal: i32, info: Address, flags: u32) -> Result<()> {
    if flags != 0 {
        return Err(EINVAL);
    }
    let open = task.files.get(fd)?;
    if info.read_optional()?.is_some_and(|number: i32| number != signal) {
        return Err(EINVAL.because("the siginfo is of another signal"));
    }
    if let Some(OutsiderFile { pid, host }) = open.downcast() {
        // Until the process has ended, its pid cannot be another's.
        if host.readiness(Events::IN).contains(Events::IN) {
            return Err(ESRCH);
        }
        let signal = Signal::optional(signal)?;
        let info = info.non_null().map(|info| super::kill::read_info(task, *pid, signal, info)).transpose()?;
        return task.signal_outside(*pid, signal, info.flatten().map(|info| (info.code, info.fields[1])));
    }
    let process = match procfs::process_of(&open) {
        Some(process) => process.unless_reaped()?,
        None => process(task, fd)?.0,
    };
    let signal = Signal::optional(signal)?;
    let info = match info.non_null() {
        Some(info) => super::kill::read_info(task, process.pid, signal, info)?,
        None => signal.map(|signal| SigInfo::user(signal, task.caller.pid, task.caller.credentials.user.real)),
    };
    task.signal(&process, None, info)
}

pub(super) fn pidfd_getfd(task: &mut Task, fd: Fd, theirs: Fd, flags: u32) -> Result<Fd> {
    if flags != 0 {
        return Err(EINVAL);
    }
    let member = process(task, fd)?.0.first_member().ok_or(ESRCH)?;
    if !task.member.may_inspect(&member) {
        return Err(EPERM);
    }
    let file = member.resources().files.upgrade().ok_or(ESRCH)?.get_any(theirs)?;
    // It may have run a privileged program meanwhile.
    if !task.member.may_inspect(&member) {
        return Err(EPERM);
    }
    task.files.install(&task.caller, file, true)
}

pub(super) fn process_madvise(
    task: &mut Task,
    fd: Fd,
    spans: Address,
    count: usize,
    advice: u32,
    flags: u32,
) -> Result<usize> {
    if flags != 0 {
        return Err(EINVAL);
    }
    if process(task, fd)?.0.pid != task.caller.pid {
        return Err(EPERM.because("a guest reaches no other process's memory"));
    }
    read_spans(spans, count, |spans| {
        let mut done = 0;
        for span in spans {
            match super::memory::madvise(task, Address(span.address), span.length, advice) {
                Ok(()) => done += span.length,
                Err(errno) if done == 0 => return Err(errno),
                Err(_) => break,
            }
        }
        Ok(done)
    })
}
