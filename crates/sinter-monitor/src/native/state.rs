//! The steps that rebuild the rest of a process: its settings, rights, timers and signals.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{PR_CAP_AMBIENT, PR_CAP_AMBIENT_LOWER, PR_SET_DUMPABLE, PR_SET_KEEPCAPS, PR_SET_PDEATHSIG};
use sinter_control::spawn::Capabilities;

use super::restorer::Restorer;
use crate::abi::errno::EBUSY;
use crate::abi::{Pid, Result};
use crate::process::Task;
use crate::signal::{Exported, SigSet, Signal};

const REGISTER_PRIVATE_EXPEDITED: [usize; 2] = [1 << 4, 1 << 6];
const SET_BYTES: usize = size_of::<SigSet>();
/// Linux numbers a process's timers in order, so one must be made for each that the process has ever had.
const MOST_TIMERS: i32 = 4096;

/// The steps that come before the process's other threads are made, which inherit the rights.
pub(super) fn describe(task: &Task, restorer: &mut Restorer) {
    REGISTER_PRIVATE_EXPEDITED.into_iter().for_each(|command| restorer.attempt(__NR_membarrier, &[command]));
    rights(task, restorer);
    let settings = [
        (PR_SET_PDEATHSIG, task.process.parent_death_signal.load(Relaxed) as usize),
        (PR_SET_DUMPABLE, task.process.dumpable.load(Relaxed).into()),
    ];
    settings.into_iter().for_each(|(option, value)| restorer.call(__NR_prctl, &[option as usize, value]));
}

/// Gives up what the exec has granted, or what was only needed to carry capabilities through it.
fn rights(task: &Task, restorer: &mut Restorer) {
    let credentials = &task.caller.credentials;
    let Capabilities { effective, permitted, inheritable, ambient, .. } = credentials.capabilities;
    for number in (0..64).filter(|number| (permitted & !ambient) >> number & 1 != 0) {
        restorer.call(__NR_prctl, &[PR_CAP_AMBIENT as usize, PR_CAP_AMBIENT_LOWER as usize, number]);
    }
    let sets = [0, 32].map(|shift| [effective, permitted, inheritable].map(|set| (set >> shift) as u32));
    let arguments = [restorer.hold(&[_LINUX_CAPABILITY_VERSION_3, 0]), restorer.hold(&sets)];
    restorer.call(__NR_capset, &arguments);
    if credentials.keeps_capabilities() {
        restorer.call(__NR_prctl, &[PR_SET_KEEPCAPS as usize, 1]);
    }
}

pub(super) fn timers(task: &Task, restorer: &mut Restorer) -> Result<()> {
    let (timers, made) = (task.process.describe_timers()?, restorer.hold(&0));
    if timers.last().is_some_and(|timer| timer.id >= MOST_TIMERS) {
        return Err(EBUSY.because("the process has made more than 4,096 timers"));
    }
    let mut next = 0;
    for timer in timers {
        for id in core::mem::replace(&mut next, timer.id + 1)..timer.id {
            restorer.call(__NR_timer_create, &[CLOCK_MONOTONIC as usize, 0, made]);
            restorer.call(__NR_timer_delete, &[id as usize]);
        }
        let (how, thread) = timer.thread.map_or((SIGEV_SIGNAL, 0), |tid| (SIGEV_THREAD_ID, tid));
        let (signal, how) = timer.signal.map_or((0, SIGEV_NONE), |signal| (signal.number(), how));
        let event = restorer.hold(&[timer.value, u64::from(how) << 32 | signal as u64, thread as u64, 0, 0, 0, 0, 0]);
        restorer.renumber(event + 16, thread);
        match timer.clock {
            Ok(clock) => restorer.call(__NR_timer_create, &[clock as usize, event, made]),
            // Linux's `MAKE_THREAD_CPUCLOCK`.
            Err(tid) => restorer.call_on_thread((tid, -8), __NR_timer_create, &[(!tid << 3 | 6) as usize, event, made]),
        }
        let setting = restorer.hold(&timer.setting.to_timespecs());
        restorer.call(__NR_timer_settime, &[timer.id as usize, 0, setting]);
    }
    Ok(())
}

/// Waits at the barrier, whose `ends` have these numbers, and then until Linux has the children that the process knows.
/// The stand-ins of those that it has `reaped` may still be there, and those of the `ended` ones end now.
pub(super) fn meet(restorer: &mut Restorer, [reader, _]: [usize; 2], reaped: Vec<Pid>, ended: Vec<Pid>) {
    restorer.close_lent_but(reader);
    let watched = restorer.hold(&[reader as u32, 0]);
    restorer.attempt(__NR_poll, &[watched, 1, usize::MAX]);
    restorer.call(__NR_close, &[reader]);
    let waits =
        reaped.into_iter().map(|pid| (pid, WEXITED)).chain(ended.into_iter().map(|pid| (pid, WEXITED | WNOWAIT)));
    waits.for_each(|(pid, how)| restorer.attempt(__NR_waitid, &[P_PID as usize, pid as usize, 0, how as usize]));
    // The process has been told of all those before.
    let arguments = [restorer.hold(&SigSet::from(Signal::SIGCHLD)), 0, restorer.hold(&[0u64; 2]), SET_BYTES];
    restorer.attempt(__NR_rt_sigtimedwait, &arguments);
}

pub(super) fn actions(restorer: &mut Restorer, signals: &Exported) {
    for (number, action) in (1..).zip(&signals.actions).filter(|(_, action)| action.handler != 0 || action.flags != 0) {
        let action = restorer.hold(action);
        restorer.call(__NR_rt_sigaction, &[number, action, 0, SET_BYTES]);
    }
}

/// Sends the process the signals that were pending for all of it, and stops it if it was stopped.
pub(super) fn signal(restorer: &mut Restorer, pid: Pid, signals: &Exported) {
    for info in &signals.pending {
        let arguments = [pid as usize, info.signal().number() as usize, restorer.hold(&info.padded())];
        restorer.attempt(__NR_rt_sigqueueinfo, &arguments);
    }
    if signals.is_stopped {
        restorer.call(__NR_kill, &[pid as usize, SIGSTOP as usize]);
    }
}
