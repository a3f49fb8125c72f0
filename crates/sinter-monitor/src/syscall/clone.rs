//! clone(2), fork(2), vfork(2) and unshare(2).

use alloc::sync::Arc;

use linux_raw_sys::general::{
    CLONE_CHILD_CLEARTID, CLONE_CHILD_SETTID, CLONE_CLEAR_SIGHAND, CLONE_DETACHED, CLONE_FILES, CLONE_FS,
    CLONE_INTO_CGROUP, CLONE_IO, CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWTIME,
    CLONE_NEWUSER, CLONE_NEWUTS, CLONE_PARENT, CLONE_PARENT_SETTID, CLONE_PIDFD, CLONE_PTRACE, CLONE_SETTLS,
    CLONE_SIGHAND, CLONE_SYSVSEM, CLONE_THREAD, CLONE_UNTRACED, CLONE_VFORK, CLONE_VM, CSIGNAL,
};

use super::on_linux;
use crate::abi::errno::{EINVAL, EPERM, ERESTARTNOINTR};
use crate::abi::{Address, Pid, Result};
use crate::native::{self, Role};
use crate::process::{CloneRequest, Task};
use crate::signal::Signal;

const NAMESPACES: u32 = CLONE_NEWNS
    | CLONE_NEWCGROUP
    | CLONE_NEWUTS
    | CLONE_NEWIPC
    | CLONE_NEWUSER
    | CLONE_NEWPID
    | CLONE_NEWNET
    | CLONE_NEWTIME;
const SHARING: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM;
const SETTINGS: u32 = CLONE_VFORK
    | CLONE_PARENT
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_PIDFD;
/// These change nothing for a task that is not traced and has no I/O context of its own.
const MOOT: u32 = CLONE_PTRACE | CLONE_UNTRACED | CLONE_DETACHED | CLONE_IO;

fn start(task: &mut Task, request: CloneRequest, pidfd: Address) -> Result<Pid> {
    if request.flags & !(u64::from(NAMESPACES | SHARING | SETTINGS | MOOT) | CLONE_CLEAR_SIGHAND) != 0
        || (request.has(CLONE_THREAD) && !request.has(CLONE_SIGHAND))
        || (request.has(CLONE_SIGHAND) && (!request.has(CLONE_VM) || request.has(CLONE_CLEAR_SIGHAND)))
    {
        return Err(EINVAL);
    }
    if request.has(NAMESPACES) {
        return Err(on_linux(task, "a new namespace", EPERM));
    }
    if request.has(CLONE_SIGHAND) && !request.has(CLONE_THREAD) {
        return Err(on_linux(task, "CLONE_SIGHAND without CLONE_THREAD", EINVAL));
    }
    // Such a child is made to trace its parent, as LeakSanitizer's is. Once it shares the memory, neither can leave. It knows
    // the other threads by their ids, which a move would change, so with those its `ptrace` is left to fail.
    let will_trace = request.has(CLONE_UNTRACED) && request.has(CLONE_VM) && !request.has(CLONE_THREAD | CLONE_VFORK);
    if will_trace && task.process.members().len() == 1 && native::leave(task, Some(ERESTARTNOINTR), Role::Plain).is_ok()
    {
        return Err(ERESTARTNOINTR);
    }
    if !request.has(CLONE_PIDFD) {
        return task.clone_task(request, |_, _| {});
    }
    if request.has(CLONE_THREAD) {
        return Err(EINVAL.because("a thread has no pidfd"));
    }
    task.files.check_room(&task.caller)?;
    pidfd.write(&-1i32)?;
    task.clone_task(request, |task, child| {
        // Both steps were tried above. If another thread has got in between, the word keeps its -1.
        let _ = super::pidfd::install(task, child.clone(), 0).and_then(|fd| pidfd.write(&fd.0));
    })
}

pub(super) fn clone(
    task: &mut Task,
    flags: u32,
    stack: Address,
    parent_tid: Address,
    child_tid: Address,
    tls: Address,
) -> Result<Pid> {
    if flags & CLONE_PIDFD != 0 && flags & CLONE_PARENT_SETTID != 0 {
        return Err(EINVAL);
    }
    let (flags, exit_signal) = (u64::from(flags & !CSIGNAL), Signal::new((flags & CSIGNAL) as i32).ok());
    start(task, CloneRequest { flags, exit_signal, stack: stack.0, parent_tid, child_tid, tls: tls.0 }, parent_tid)
}

pub(super) fn clone3(task: &mut Task, arguments: Address, size: usize) -> Result<Pid> {
    const FIRST_VERSION_BYTES: usize = 64;
    let [flags, pidfd, child_tid, parent_tid, signal, stack, stack_bytes, tls, _, chosen_ids, _] =
        arguments.read_growing(size, FIRST_VERSION_BYTES)?;
    if chosen_ids != 0 || flags as u64 & CLONE_INTO_CGROUP != 0 {
        return Err(on_linux(task, "clone3 with set_tid or CLONE_INTO_CGROUP", EINVAL));
    }
    let exit_signal = Signal::optional(signal.try_into().map_err(|_| EINVAL)?)?;
    let (parent_tid, child_tid) = (Address(parent_tid), Address(child_tid));
    let request = CloneRequest {
        flags: flags as u64,
        exit_signal,
        stack: stack.wrapping_add(stack_bytes),
        parent_tid,
        child_tid,
        tls,
    };
    if (stack == 0) != (stack_bytes == 0) || (exit_signal.is_some() && request.has(CLONE_THREAD | CLONE_PARENT)) {
        return Err(EINVAL);
    }
    start(task, request, Address(pidfd))
}

fn child(task: &mut Task, flags: u32) -> Result<Pid> {
    let request = CloneRequest { flags: flags.into(), exit_signal: Some(Signal::SIGCHLD), ..CloneRequest::default() };
    task.clone_task(request, |_, _| {})
}

pub(super) fn fork(task: &mut Task) -> Result<Pid> {
    child(task, 0)
}

pub(super) fn vfork(task: &mut Task) -> Result<Pid> {
    child(task, CLONE_VM | CLONE_VFORK)
}

pub(super) fn unshare(task: &mut Task, flags: u32) -> Result<()> {
    let needs_to_be_alone = flags & (CLONE_VM | CLONE_SIGHAND | CLONE_THREAD) != 0;
    if flags & !(NAMESPACES | SHARING) != 0 || (needs_to_be_alone && task.process.members().len() > 1) {
        return Err(EINVAL);
    }
    if flags & NAMESPACES != 0 {
        return Err(on_linux(task, "a new namespace", EPERM));
    }
    if flags & CLONE_FILES != 0 {
        task.unshare_files()?;
    }
    if flags & CLONE_FS != 0 {
        task.directories = Arc::new(task.directories.duplicate());
        task.publish();
    }
    Ok(())
}
