//! sched(7) and getpriority(2).

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    PRIO_PGRP, PRIO_PROCESS, PRIO_USER, SCHED_BATCH, SCHED_DEADLINE, SCHED_FIFO, SCHED_FLAG_KEEP_PARAMS,
    SCHED_FLAG_KEEP_POLICY, SCHED_FLAG_RESET_ON_FORK, SCHED_IDLE, SCHED_NORMAL, SCHED_RESET_ON_FORK, SCHED_RR,
};
use sinter_control::standin::Setting;
use sinter_machine::sys::process as host;
use sinter_sched::tuning::SLICE_NS;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::errno::{E2BIG, EINVAL, EOPNOTSUPP, ESRCH};
use crate::abi::{Address, PAGE_SIZE, Pid, Result, Timespec};
use crate::process::{Named, Policy, Task};
use crate::sched::{self, CpuMask};

/// `struct sched_attr`, as it was first.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Attributes {
    size: u32,
    policy: u32,
    flags: u64,
    nice: i32,
    priority: u32,
    deadline_parameters: [u64; 3],
}

fn member(task: &Task, tid: Pid) -> Result<Named> {
    let named = match tid {
        ..0 => return Err(EINVAL),
        0 => Named::Living(task.member.clone()),
        _ => task.process.pid_namespace.named(tid)?,
    };
    named.process().pull_scheduling();
    Ok(named)
}

/// The policy of a task in the pod or, for a caller in no container, of a process outside.
fn policy_of(task: &Task, tid: Pid) -> Result<Policy> {
    match member(task, tid) {
        Err(ESRCH) if task.outsider(tid).is_some() => {
            let Attributes { policy: kind, flags, nice, priority, .. } =
                zerocopy::transmute!(host::scheduling_of(tid)?);
            Ok(Policy { kind, priority, nice, resets_on_fork: flags & u64::from(SCHED_FLAG_RESET_ON_FORK) != 0 })
        }
        found => found.map(|member| member.policy()),
    }
}

/// Gives a task in the pod, or a process outside, what `change` makes of its policy.
fn change_policy(task: &Task, tid: Pid, change: impl FnOnce(Policy) -> Policy) -> Result<()> {
    let Some(outsider) = task.outsider(tid) else {
        let member = member(task, tid)?;
        return member.change_policy(&task.caller.credentials, change(member.policy()));
    };
    let old = policy_of(task, tid)?;
    let Policy { kind, priority, nice, resets_on_fork } = change(old);
    outsider.change(Setting::Policy { kind, priority, resets_on_fork })?;
    if nice == old.nice { Ok(()) } else { outsider.change(Setting::Nice(nice)) }
}

pub(super) fn sched_yield(task: &mut Task) -> Result<()> {
    sched::yield_now(&task.caller.thread);
    Ok(())
}

pub(super) fn sched_getaffinity(task: &mut Task, tid: Pid, size: usize, mask: Address) -> Result<usize> {
    let (cpus, used) = match task.outsider(tid) {
        Some(_) => (host::affinity_of(tid)?, host::affinity()?.1),
        None => sched::affinity(member(task, tid).map_err(|_| ESRCH)?.thread())?,
    };
    if size < used || !size.is_multiple_of(size_of::<u64>()) {
        return Err(EINVAL.because("the mask is too small"));
    }
    mask.write(&cpus[..used]).map(|()| used)
}

pub(super) fn sched_setaffinity(task: &mut Task, tid: Pid, size: u32, mask: Address) -> Result<()> {
    let mut cpus: CpuMask = [0; _];
    mask.read_into(&mut cpus[..size_of::<CpuMask>().min(size as usize)])?;
    if let Some(outsider) = task.outsider(tid) {
        return outsider.change(Setting::Cpus(&cpus));
    }
    let member = member(task, tid).map_err(|_| ESRCH)?;
    member.check_owner(&task.caller.credentials)?;
    sched::set_affinity(member.thread(), cpus).map(|()| member.process().push())
}

pub(super) fn getcpu(_: &mut Task, cpu: Address, node: Address) -> Result<()> {
    let [own_cpu, own_node] = host::cpu_and_node()?;
    cpu.write_optional(&own_cpu)?;
    node.write_optional(&own_node)
}

pub(super) fn sched_getscheduler(task: &mut Task, tid: Pid) -> Result<u32> {
    let policy = policy_of(task, tid)?;
    Ok(policy.kind | if policy.resets_on_fork { SCHED_RESET_ON_FORK } else { 0 })
}

pub(super) fn sched_setscheduler(task: &mut Task, tid: Pid, kind: u32, parameter: Address) -> Result<()> {
    let priority = parameter.non_null().ok_or(EINVAL)?.read()?;
    let (kind, resets_on_fork) = (kind & !SCHED_RESET_ON_FORK, kind & SCHED_RESET_ON_FORK != 0);
    change_policy(task, tid, |old| Policy { kind, priority, resets_on_fork, ..old })
}

pub(super) fn sched_getparam(task: &mut Task, tid: Pid, parameter: Address) -> Result<()> {
    parameter.non_null().ok_or(EINVAL)?.write(&policy_of(task, tid)?.priority)
}

pub(super) fn sched_setparam(task: &mut Task, tid: Pid, parameter: Address) -> Result<()> {
    let priority = parameter.non_null().ok_or(EINVAL)?.read()?;
    change_policy(task, tid, |old| Policy { priority, ..old })
}

pub(super) fn sched_getattr(task: &mut Task, tid: Pid, attributes: Address, size: u32, flags: u32) -> Result<()> {
    if attributes.0 == 0 || flags != 0 || !(size_of::<Attributes>()..=PAGE_SIZE).contains(&(size as usize)) {
        return Err(EINVAL);
    }
    let Policy { kind, priority, nice, resets_on_fork } = policy_of(task, tid)?;
    let (nice, size) = (if priority == 0 { nice } else { 0 }, size_of::<Attributes>() as u32);
    attributes.write(&Attributes {
        size,
        policy: kind,
        flags: resets_on_fork.into(),
        nice,
        priority,
        ..Default::default()
    })
}

pub(super) fn sched_setattr(task: &mut Task, tid: Pid, attributes: Address, flags: u32) -> Result<()> {
    let given: Attributes = attributes.non_null().filter(|_| flags == 0).ok_or(EINVAL)?.read()?;
    if given.size != 0 && !(size_of::<Attributes>()..=PAGE_SIZE).contains(&(given.size as usize)) {
        return attributes.write(&(size_of::<Attributes>() as u32)).and(Err(E2BIG));
    }
    let has = |flag: u32| given.flags & u64::from(flag) != 0;
    if given.flags & !u64::from(SCHED_FLAG_RESET_ON_FORK | SCHED_FLAG_KEEP_POLICY | SCHED_FLAG_KEEP_PARAMS) != 0 {
        return Err(EOPNOTSUPP.because("there are no deadlines or utilisation clamps"));
    }
    let mut policy = policy_of(task, tid)?;
    if !has(SCHED_FLAG_KEEP_POLICY) {
        (policy.kind, policy.resets_on_fork) = (given.policy, has(SCHED_FLAG_RESET_ON_FORK));
    }
    if !has(SCHED_FLAG_KEEP_PARAMS) {
        policy.priority = given.priority;
        if matches!(policy.kind, SCHED_NORMAL | SCHED_BATCH) {
            policy.nice = given.nice.clamp(-20, 19);
        }
    }
    change_policy(task, tid, |_| policy)
}

fn priorities(kind: u32) -> Result<[u32; 2]> {
    match kind {
        SCHED_FIFO | SCHED_RR => Ok([1, 99]),
        SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE | SCHED_DEADLINE => Ok([0, 0]),
        _ => Err(EINVAL),
    }
}

pub(super) fn sched_get_priority_min(_: &mut Task, kind: u32) -> Result<u32> {
    priorities(kind).map(|[least, _]| least)
}

pub(super) fn sched_get_priority_max(_: &mut Task, kind: u32) -> Result<u32> {
    priorities(kind).map(|[_, most]| most)
}

pub(super) fn sched_rr_get_interval(task: &mut Task, tid: Pid, interval: Address) -> Result<()> {
    member(task, tid)?;
    interval.write(&Timespec::from_ns(SLICE_NS))
}

/// The tasks that `getpriority` and `setpriority` mean. There is at least one.
fn chosen(task: &Task, which: u32, who: Pid) -> Result<Vec<Named>> {
    let (pid_namespace, or_own) = (&task.process.pid_namespace, |own| if who == 0 { own } else { who });
    let members: Vec<_> = match which {
        PRIO_PROCESS => vec![member(task, who).map_err(|_| ESRCH)?],
        PRIO_PGRP => {
            pid_namespace.group(or_own(task.process.group())).iter().flat_map(|process| process.all_named()).collect()
        }
        PRIO_USER => {
            let uid = or_own(task.caller.credentials.user.real as Pid) as u32;
            let all = pid_namespace.processes().into_iter().flat_map(|process| process.all_named());
            all.filter(|member| member.credentials().user.real == uid).collect()
        }
        _ => return Err(EINVAL),
    };
    if members.is_empty() { Err(ESRCH) } else { Ok(members) }
}

pub(super) fn getpriority(task: &mut Task, which: u32, who: Pid) -> Result<i32> {
    if which == PRIO_PROCESS && who > 0 {
        return policy_of(task, who).map(|policy| 20 - policy.nice);
    }
    chosen(task, which, who)?.iter().map(|member| 20 - member.policy().nice).max().ok_or(ESRCH)
}

pub(super) fn setpriority(task: &mut Task, which: u32, who: Pid, nice: i32) -> Result<()> {
    if let Some(outsider) = task.outsider(who).filter(|_| which == PRIO_PROCESS) {
        return outsider.change(Setting::Nice(nice));
    }
    let outcomes: Vec<_> =
        chosen(task, which, who)?.iter().map(|member| member.change_nice(&task.caller.credentials, nice)).collect();
    outcomes.into_iter().collect()
}
