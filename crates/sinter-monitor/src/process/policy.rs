//! What a task has asked of the scheduler, and which class and weight that comes to: sched(7).

use linux_raw_sys::general::{
    CAP_SYS_NICE, RLIMIT_NICE, RLIMIT_RTPRIO, SCHED_BATCH, SCHED_FIFO, SCHED_IDLE, SCHED_NORMAL, SCHED_RR,
};
use serde::{Deserialize, Serialize};
use sinter_control::spawn::Class;
use sinter_machine::Once;
use sinter_machine::sys::process as host;

use super::{Member, Named};
use crate::abi::Result;
use crate::abi::errno::{EACCES, EINVAL, EPERM};
use crate::identity::Credentials;

/// A task's scheduling policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// One of `SCHED_*`.
    pub kind: u32,
    /// The real-time priority.
    pub priority: u32,
    /// The nice value, from -20 to 19.
    pub nice: i32,
    /// Whether children start without its privileges.
    pub resets_on_fork: bool,
}

/// The nice value that the pod was started with. It places the pod among the host's processes.
fn pod_nice() -> i32 {
    static NICE: Once<i32> = Once::new();
    *NICE.get_or_init(host::nice)
}

impl Policy {
    /// That of a program that is started from outside.
    pub(super) fn initial() -> Self {
        Self { kind: SCHED_NORMAL, priority: 0, nice: pod_nice(), resets_on_fork: false }
    }

    /// That of a new thread or child.
    pub(super) fn inherited(self) -> Self {
        match self.resets_on_fork {
            false => self,
            true if self.is_real_time() => Self { nice: 0, ..Self::initial() },
            true => Self { nice: self.nice.max(0), resets_on_fork: false, ..self },
        }
    }

    /// Whether it is `SCHED_FIFO` or `SCHED_RR`.
    pub fn is_real_time(self) -> bool {
        matches!(self.kind, SCHED_FIFO | SCHED_RR)
    }

    fn class(self, otherwise: Class) -> Class {
        match self.kind {
            SCHED_FIFO | SCHED_RR => Class::Latency,
            SCHED_BATCH | SCHED_IDLE => Class::Batch,
            _ => otherwise,
        }
    }
}

impl Member {
    /// Its policy.
    pub fn policy(&self) -> Policy {
        *self.policy.lock()
    }

    /// Gives it a policy. Nobody's right to is checked.
    pub(super) fn set_policy(&self, new: Policy) {
        let mut policy = self.policy.lock();
        *policy = new;
        self.thread.set_priority(new.class(self.process.lineage.class), new.nice - pod_nice());
    }
}

impl Named {
    /// `EPERM` unless somebody with these credentials may change how it is scheduled.
    pub fn check_owner(&self, by: &Credentials) -> Result<()> {
        let own = self.credentials();
        let is_owner = [own.user.real, own.user.effective].contains(&by.user.effective);
        if is_owner || by.has(CAP_SYS_NICE) { Ok(()) } else { Err(EPERM.because("the task is another user's")) }
    }

    fn may_have_nice(&self, nice: i32) -> bool {
        (20 - nice) as u64 <= self.process().limits.soft(RLIMIT_NICE)
    }

    /// `setpriority`.
    pub fn change_nice(&self, by: &Credentials, nice: i32) -> Result<()> {
        self.check_owner(by)?;
        let (old, nice) = (self.policy(), nice.clamp(-20, 19));
        if nice < old.nice && !self.may_have_nice(nice) && !by.has(CAP_SYS_NICE) {
            return Err(EACCES.because("RLIMIT_NICE does not allow this nice value"));
        }
        self.set_policy(Policy { nice, ..old });
        self.process().push_scheduling();
        Ok(())
    }

    /// `sched_setscheduler`, with the checks of Linux's `user_check_sched_setscheduler`.
    pub fn change_policy(&self, by: &Credentials, new: Policy) -> Result<()> {
        let is_known = new.is_real_time() || matches!(new.kind, SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE);
        if !is_known || new.priority > 99 || new.is_real_time() != (new.priority != 0) {
            return Err(EINVAL.because("no such policy, or no such priority in it"));
        }
        self.check_owner(by)?;
        let (old, most) = (self.policy(), self.process().limits.soft(RLIMIT_RTPRIO));
        let gains_nice = new.nice < old.nice || (old.kind == SCHED_IDLE && new.kind != SCHED_IDLE);
        let needs_privilege = (gains_nice && !self.may_have_nice(new.nice))
            || (new.is_real_time() && new.kind != old.kind && most == 0)
            || u64::from(new.priority) > most.max(old.priority.into())
            || (old.resets_on_fork && !new.resets_on_fork);
        if needs_privilege && !by.has(CAP_SYS_NICE) {
            return Err(EPERM.because("the policy needs CAP_SYS_NICE"));
        }
        self.set_policy(new);
        self.process().push_scheduling();
        Ok(())
    }
}
