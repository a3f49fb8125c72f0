//! wait4(2) and waitid(2).

use linux_raw_sys::general::{
    __WALL, __WCLONE, __WNOTHREAD, P_ALL, P_PGID, P_PID, P_PIDFD, WCONTINUED, WEXITED, WNOHANG, WNOWAIT, WSTOPPED,
};
use zerocopy::IntoBytes;

use crate::abi::errno::{EAGAIN, ECHILD, EINVAL, EPERM, ESRCH};
use crate::abi::{Address, Fd, Pid, Result};
use crate::process::{Task, Whom};
use crate::signal::SigInfo;

const COMMON_OPTIONS: u32 = WNOHANG | WSTOPPED | WCONTINUED | __WNOTHREAD | __WCLONE | __WALL;
/// `waitid` writes a `siginfo_t` only as far as `si_status`.
const INFO_BYTES: usize = 28;

pub(super) fn wait4(task: &mut Task, pid: Pid, status: Address, options: u32, usage: Address) -> Result<Pid> {
    if options & !COMMON_OPTIONS != 0 {
        return Err(EINVAL);
    }
    let whom = match pid {
        -1 => Whom::Any,
        0 => Whom::Group(task.process.group()),
        1.. => Whom::Pid(pid),
        _ => Whom::Group(pid.checked_neg().ok_or(ESRCH)?),
    };
    let Some(waited) = task.wait_for_child(whom, options | WEXITED)? else { return Ok(0) };
    status.write_optional(&waited.change.status())?;
    usage.write_optional(&waited.usage.to_rusage())?;
    Ok(waited.pid)
}

pub(super) fn waitid(task: &mut Task, kind: u32, id: i32, info: Address, options: u32, usage: Address) -> Result<()> {
    if options & !(COMMON_OPTIONS | WEXITED | WNOWAIT) != 0 || options & (WEXITED | WSTOPPED | WCONTINUED) == 0 {
        return Err(EINVAL);
    }
    let (whom, nonblocking) = match (kind, id) {
        (P_ALL, _) => (Whom::Any, false),
        (P_PID, 1..) => (Whom::Pid(id), false),
        (P_PGID, 0) => (Whom::Group(task.process.group()), false),
        (P_PGID, 1..) => (Whom::Group(id), false),
        (P_PIDFD, 0..) => super::pidfd::process(task, Fd(id))
            .map(|(process, nonblocking)| (Whom::Pid(process.pid), nonblocking))
            .map_err(|errno| if matches!(errno, ESRCH | EPERM) { ECHILD } else { errno })?,
        _ => return Err(EINVAL),
    };
    let waited = task.wait_for_child(whom, options | if nonblocking { WNOHANG } else { 0 })?;
    if waited.is_none() && options & WNOHANG == 0 {
        return Err(EAGAIN);
    }
    info.write_optional(&waited.as_ref().map_or_else(SigInfo::default, |waited| waited.info).as_bytes()[..INFO_BYTES])?;
    waited.map_or(Ok(()), |waited| usage.write_optional(&waited.usage.to_rusage()))
}
