//! Reading what the host knows of a stand-in. None of this needs any right to it.

use alloc::vec::Vec;

use linux_raw_sys::general::{SCHED_BATCH, SCHED_FIFO, SCHED_FLAG_RESET_ON_FORK, SCHED_IDLE, SCHED_NORMAL, SCHED_RR};
use linux_raw_sys::net::{SO_PEERCRED, SOL_SOCKET};
use sinter_control::spawn::LIMITS;
use sinter_control::standin::Request;
use sinter_machine::sys::{limits, process, socket};
use zerocopy::IntoBytes;

use crate::abi::errno::{EINVAL, EPERM, ESRCH};
use crate::abi::{Pid, Result};
use crate::host::StandIn;
use crate::identity::{Limit, UNLIMITED};
use crate::process::Policy;
use crate::{fs, sched};

/// The pid in the monitor's namespace of a stand-in that is in a container's.
pub(super) fn identify(standin: &StandIn) -> Result<Pid> {
    let thread = sched::with_current(|own| own.cloned()).ok_or(ESRCH)?;
    let (made, mut maker) = (standin.call(&thread, Request::Identify, &[])?.1.ok_or(ESRCH)?, [0 as Pid; 3]);
    socket::get_option(&made, SOL_SOCKET, SO_PEERCRED, maker.as_mut_bytes(), &mut 0)?;
    Some(maker[0]).filter(|&pid| pid > 0).ok_or(ESRCH)
}

fn read(pid: Pid, file: &str) -> Result<Vec<u8>> {
    let name = fs::of_process(pid, file)?;
    sched::host_call(|| fs::read_all((fs::host_proc()?, &name)))
}

/// The text of `/proc/PID/limits`, which has a heading and then a row of fixed columns for each resource.
fn parse_limits(text: &[u8]) -> Option<[Limit; LIMITS]> {
    const NAME_BYTES: usize = 26;
    let row = |line: &str| {
        let value = |word: &str| if word == "unlimited" { Some(UNLIMITED) } else { word.parse().ok() };
        let mut values = line.get(NAME_BYTES..)?.split_whitespace().map(value);
        Some(Limit { soft: values.next()??, hard: values.next()?? })
    };
    str::from_utf8(text).ok()?.lines().skip(1).take(LIMITS).map(row).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// `prlimit` refuses even to read those of another user, which `/proc` shows to all.
fn limits_of_other_user(pid: Pid) -> Result<[Limit; LIMITS]> {
    parse_limits(&read(pid, "limits")?).ok_or(EINVAL)
}

pub(in crate::process) fn limit(pid: Pid, resource: u32) -> Result<Limit> {
    match limits::get(pid, resource) {
        Err(EPERM) => limits_of_other_user(pid)?.get(resource as usize).copied().ok_or(EINVAL),
        found => found.map(|[soft, hard]| Limit { soft, hard }),
    }
}

pub(super) fn limits(pid: Pid) -> Result<[Limit; LIMITS]> {
    let mut all = [Limit { soft: 0, hard: 0 }; LIMITS];
    for (resource, limit) in (0..).zip(&mut all) {
        match limits::get(pid, resource) {
            Err(EPERM) => return limits_of_other_user(pid),
            found => [limit.soft, limit.hard] = found?,
        }
    }
    Ok(all)
}

/// Its policy, if that is one which a guest can have.
pub(super) fn policy(pid: Pid) -> Option<Policy> {
    let [size_and_kind, flags, nice_and_priority, ..] = process::scheduling_of(pid).ok()?;
    let (kind, priority) = ((size_and_kind >> 32) as u32, (nice_and_priority >> 32) as u32);
    let nice = match kind {
        SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE => nice_and_priority as i32,
        SCHED_FIFO | SCHED_RR => process::nice_of(pid).ok()?,
        _ => return None,
    };
    Some(Policy { kind, priority, nice, resets_on_fork: flags & u64::from(SCHED_FLAG_RESET_ON_FORK) != 0 })
}

/// Whether a signal has stopped it, and its parent.
pub(super) fn state(pid: Pid) -> Option<(bool, Pid)> {
    let text = read(pid, "stat").ok()?;
    let mut fields = str::from_utf8(text.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
    Some((fields.next()? == "T", fields.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_table_of_limits_is_understood() {
        let parsed = parse_limits(&std::fs::read("/proc/self/limits").unwrap()).unwrap();
        assert!(parsed.iter().all(|limit| limit.soft <= limit.hard));
        assert_ne!(parsed[linux_raw_sys::general::RLIMIT_NOFILE as usize].hard, UNLIMITED);
        assert_eq!(parse_limits(b"Limit\nMax cpu time\n"), None);
    }
}
