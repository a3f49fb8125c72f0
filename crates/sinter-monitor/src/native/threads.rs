//! The steps that make a process's threads again, and give each what is its own.

use linux_raw_sys::general::{
    __NR_arch_prctl, __NR_gettid, __NR_prctl, __NR_rt_tgsigqueueinfo, __NR_sched_setaffinity, __NR_sched_setscheduler,
    __NR_set_robust_list, __NR_set_tid_address, __NR_setpriority, PRIO_PROCESS, SCHED_RESET_ON_FORK,
};
use linux_raw_sys::prctl::{PR_SET_NAME, PR_SET_TIMERSLACK};
use sinter_machine::restorer::{AFTER_RESULT, MAY_FAIL, SETS_GS};

use super::restorer::Restorer;
use crate::abi::{Pid, Result};
use crate::futex::ROBUST_HEAD_BYTES;
use crate::process::Policy;
use crate::process::domain::Frozen;
use crate::signal::{Exported, SigInfo};

const SET_FS: usize = 0x1002;

/// Makes the threads other than the first. `threads` are in the order of the signals' queues.
pub(super) fn start_others(restorer: &mut Restorer, pid: Pid, threads: &[Frozen], signals: &Exported) -> Result<()> {
    for (thread, pending) in threads.iter().zip(&signals.directed).filter(|(thread, _)| thread.tid != pid) {
        let steps = restorer.aside(|restorer| {
            schedule(restorer, thread);
            settle(restorer, pid, thread, pending);
            Ok(())
        })?;
        restorer.start_thread(thread.tid, steps)?;
    }
    Ok(())
}

/// Makes the restorer's own thread the process's first, unless that has ended.
pub(super) fn become_first(restorer: &mut Restorer, pid: Pid, threads: &[Frozen], signals: &Exported) {
    if let Some((thread, pending)) = threads.iter().zip(&signals.directed).find(|(thread, _)| thread.tid == pid) {
        settle(restorer, pid, thread, pending);
    }
}

/// The stand-in has these of the first thread already. Linux may refuse what the process has since lost the right to.
fn schedule(restorer: &mut Restorer, thread: &Frozen) {
    let Policy { kind, priority, nice, resets_on_fork } = thread.policy;
    let kind = kind | if resets_on_fork { SCHED_RESET_ON_FORK } else { 0 };
    let (cpus, priority) = (restorer.hold(&thread.cpus[..]), restorer.hold(&priority));
    restorer.attempt(__NR_sched_setaffinity, &[0, thread.cpus.len(), cpus]);
    restorer.attempt(__NR_sched_setscheduler, &[0, kind as usize, priority]);
    restorer.attempt(__NR_setpriority, &[PRIO_PROCESS as usize, 0, nice as usize]);
}

fn settle(restorer: &mut Restorer, pid: Pid, thread: &Frozen, pending: &[SigInfo]) {
    restorer.call(__NR_arch_prctl, &[SET_FS, thread.fs_base]);
    restorer.call_with(SETS_GS, 0, &[thread.gs_base]);
    restorer.call(__NR_set_tid_address, &[thread.clear_tid.0]);
    restorer.call(__NR_set_robust_list, &[thread.robust_list, ROBUST_HEAD_BYTES]);
    let name = restorer.hold(&thread.name);
    restorer.call(__NR_prctl, &[PR_SET_NAME as usize, name]);
    restorer.call(__NR_prctl, &[PR_SET_TIMERSLACK as usize, thread.timer_slack_ns]);
    // Only to itself may a thread pose as the kernel or as another sender.
    for info in pending {
        let arguments = [pid as usize, 0, info.signal().number() as usize, restorer.hold(&info.padded())];
        restorer.call(__NR_gettid, &[]);
        restorer.call_with(AFTER_RESULT | MAY_FAIL, __NR_rt_tgsigqueueinfo, &arguments);
    }
}
