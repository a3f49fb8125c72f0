//! kill(2) and its kin.

use linux_raw_sys::general::SI_TKILL;

use crate::abi::errno::{EINVAL, EPERM, ESRCH};
use crate::abi::{Address, Pid, Result};
use crate::process::{Named, Task};
use crate::signal::{SigInfo, Signal};

pub(super) fn kill(task: &mut Task, pid: Pid, signal: i32) -> Result<()> {
    task.kill(pid, Signal::optional(signal)?)
}

fn signal_thread(
    task: &Task,
    pid: Option<Pid>,
    tid: Pid,
    info: impl FnOnce() -> Result<Option<SigInfo>>,
) -> Result<()> {
    if tid <= 0 || pid.is_some_and(|pid| pid <= 0) {
        return Err(EINVAL);
    }
    let Ok(named) = task.process.pid_namespace.named(tid) else {
        let info = info()?;
        return task.signal_thread_elsewhere(pid, tid, info).or_else(|errno| match (task.outsider(tid), info) {
            (Some(outsider), None | Some(SigInfo { code: SI_TKILL, .. })) if errno == ESRCH => {
                outsider.signal_thread(pid, info.map(|info| info.signal()))
            }
            _ => Err(errno),
        });
    };
    if pid.is_some_and(|pid| pid != named.process().pid) {
        return Err(ESRCH);
    }
    match (&named, info()?) {
        (Named::Living(member), info) => task.signal(&member.process, Some(member), info),
        // A zombie never takes its signal.
        (Named::Zombie(process, _), _) => task.signal(process, None, None),
    }
}

fn directed(task: &Task, signal: i32) -> Result<Option<SigInfo>> {
    let (pid, uid) = (task.caller.pid, task.caller.credentials.user.real);
    Ok(Signal::optional(signal)?.map(|signal| SigInfo::sent(signal, SI_TKILL, pid, uid, 0)))
}

fn kill_thread(task: &Task, pid: Option<Pid>, tid: Pid, signal: i32) -> Result<()> {
    signal_thread(task, pid, tid, || directed(task, signal))
}

pub(super) fn tkill(task: &mut Task, tid: Pid, signal: i32) -> Result<()> {
    kill_thread(task, None, tid, signal)
}

pub(super) fn tgkill(task: &mut Task, pid: Pid, tid: Pid, signal: i32) -> Result<()> {
    kill_thread(task, Some(pid), tid, signal)
}

/// Reads a guest's `siginfo_t`. Only to itself may a task pose as the kernel or as `kill`.
pub(super) fn read_info(task: &Task, target: Pid, signal: Option<Signal>, info: Address) -> Result<Option<SigInfo>> {
    let info: SigInfo = info.read()?;
    if (info.code >= 0 || info.code == SI_TKILL) && target != task.caller.tid {
        return Err(EPERM.because("the code is the kernel's to give"));
    }
    Ok(signal.map(|signal| info.with_signal(signal)))
}

pub(super) fn rt_sigqueueinfo(task: &mut Task, pid: Pid, signal: i32, info: Address) -> Result<()> {
    let signal = Signal::optional(signal)?;
    let info = read_info(task, pid, signal, info)?;
    match task.process.pid_namespace.process(pid) {
        Ok(process) => task.signal(&process, None, info),
        Err(errno) if pid <= 0 => Err(errno),
        Err(_) => task.signal_outside(pid, signal, info.map(|info| (info.code, info.fields[1]))),
    }
}

pub(super) fn rt_tgsigqueueinfo(task: &mut Task, pid: Pid, tid: Pid, signal: i32, info: Address) -> Result<()> {
    let info = read_info(task, tid, Signal::optional(signal)?, info)?;
    signal_thread(task, Some(pid), tid, || Ok(info))
}
