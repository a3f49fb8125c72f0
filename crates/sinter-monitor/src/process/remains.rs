//! A process's first thread after its end. Until the process is reaped, Linux keeps it as a zombie, which calls that
//! take a thread's id still find.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{Member, PidNamespace, Policy, Process};
use crate::abi::errno::ESRCH;
use crate::abi::{Pid, Result};
use crate::identity::Credentials;
use crate::sched::Thread;

/// What is left of a first thread.
#[derive(Clone)]
pub struct Remains {
    thread: Arc<Thread>,
    pub(super) credentials: Arc<Credentials>,
    policy: Policy,
}

impl Remains {
    pub(super) fn of(member: &Member, credentials: Arc<Credentials>) -> Self {
        Self { thread: member.thread.clone(), credentials, policy: member.policy() }
    }
}

/// Whatever a thread's id names.
pub enum Named {
    /// A thread.
    Living(Arc<Member>),
    /// The first thread of this process, which has ended.
    Zombie(Arc<Process>, Remains),
}

impl PidNamespace {
    /// The thread with this id, or the zombie.
    pub fn named(&self, tid: Pid) -> Result<Named> {
        self.member(tid).map(Named::Living).or_else(|_| self.process(tid)?.zombie().ok_or(ESRCH))
    }
}

impl Process {
    fn zombie(self: &Arc<Self>) -> Option<Named> {
        let remains = self.remains.lock().clone();
        remains.map(|remains| Named::Zombie(self.clone(), remains))
    }

    /// Its first thread, unless that has ended.
    pub fn leader(&self) -> Option<Arc<Member>> {
        self.first_member().filter(|first| first.tid() == self.pid)
    }

    /// The ids of its threads. The first is always among them.
    pub fn thread_ids(&self) -> Vec<Pid> {
        let others = self.members().into_iter().map(|member| member.tid()).filter(|&tid| tid != self.pid);
        core::iter::once(self.pid).chain(others).collect()
    }

    /// Its threads, with the first even if that has ended.
    pub fn all_named(self: &Arc<Self>) -> Vec<Named> {
        let zombie = self.leader().is_none().then(|| self.zombie()).flatten();
        zombie.into_iter().chain(self.members().into_iter().map(Named::Living)).collect()
    }
}

impl Named {
    /// Its process.
    pub fn process(&self) -> &Arc<Process> {
        match self {
            Self::Living(member) => &member.process,
            Self::Zombie(process, _) => process,
        }
    }

    /// Its thread.
    pub fn thread(&self) -> &Thread {
        match self {
            Self::Living(member) => &member.thread,
            Self::Zombie(_, remains) => &remains.thread,
        }
    }

    /// Who it is.
    pub fn credentials(&self) -> Arc<Credentials> {
        match self {
            Self::Living(member) => member.credentials(),
            Self::Zombie(_, remains) => remains.credentials.clone(),
        }
    }

    /// Its scheduling policy.
    pub fn policy(&self) -> Policy {
        match self {
            Self::Living(member) => member.policy(),
            Self::Zombie(_, remains) => remains.policy,
        }
    }

    /// Gives it a policy. Nobody's right to is checked.
    pub(super) fn set_policy(&self, policy: Policy) {
        match self {
            Self::Living(member) => member.set_policy(policy),
            Self::Zombie(process, _) => process.remains.lock().iter_mut().for_each(|remains| remains.policy = policy),
        }
    }
}
