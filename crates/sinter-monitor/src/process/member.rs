//! A task as other tasks see it.

use alloc::string::String;
use alloc::sync::{Arc, Weak};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};

use linux_raw_sys::general::CAP_SYS_PTRACE;
use sinter_machine::Lock;

use super::{Policy, Process};
use crate::abi::Pid;
use crate::file::Descriptors;
use crate::fs::Directories;
use crate::identity::Credentials;
use crate::memory::Memory;
use crate::sched::Thread;
use crate::signal::ThreadSignals;
use crate::space::{Apart, Residence, Space};

/// Linux's timer slack, unless a task asks for another.
pub(super) const DEFAULT_TIMER_SLACK_NS: usize = 50_000;

/// What a task has, as it last [published](super::Task::publish) it. None of this keeps a file open or a page mapped.
#[derive(Clone)]
pub struct Resources {
    /// Who it is.
    pub credentials: Arc<Credentials>,
    /// Its descriptors.
    pub files: Weak<Descriptors>,
    /// Its root and working directory.
    pub directories: Weak<Directories>,
    /// The record of its mappings.
    pub memory: Arc<Memory>,
    /// Its space.
    pub space: Arc<Space>,
    /// Why that is not the home space.
    pub apart: Option<Apart>,
    /// For [`Residence::visit`] only.
    pub residence: Weak<Residence>,
}

/// One thread of a process.
pub struct Member {
    /// Its process.
    pub process: Arc<Process>,
    /// Its thread.
    pub thread: Arc<Thread>,
    /// Its signals.
    pub signals: Arc<ThreadSignals>,
    /// The address of its list of robust futexes, or 0.
    pub robust_list: AtomicUsize,
    /// What `PR_GET_TIMERSLACK` gives.
    pub timer_slack_ns: AtomicUsize,
    pub(super) io: super::usage::IoCounters,
    /// Whether it is exiting, and has given up its futexes.
    pub(super) has_left_locks: AtomicBool,
    /// Whether any process has counted it as its parent.
    pub(super) has_children: AtomicBool,
    pub(super) policy: Lock<Policy>,
    pub(super) tid: AtomicI32,
    pub(super) name: Lock<[u8; 16]>,
    pub(super) resources: Lock<Resources>,
}

pub(super) fn name_text(name: &[u8; 16]) -> String {
    String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

impl Member {
    /// Its id. That of a process's first thread is the pid.
    pub fn tid(&self) -> Pid {
        self.tid.load(Relaxed)
    }

    /// Its name, padded with NULs.
    pub fn name(&self) -> [u8; 16] {
        *self.name.lock()
    }

    /// Gives it the first 15 bytes of `name`, and its process and stand-in too if it is the first thread.
    pub fn set_name(&self, name: &[u8]) {
        let mut padded = [0; 16];
        padded.iter_mut().zip(name.iter().take(15)).for_each(|(to, from)| *to = *from);
        *self.name.lock() = padded;
        if self.tid() == self.process.pid {
            *self.process.name.lock() = padded;
            self.process.standin.tell(sinter_control::standin::Request::SetName(padded));
        }
    }

    /// Sets its timer slack, or the default for 0. Slack only allows a timer to be late, and the monitor's make no use
    /// of that.
    pub fn set_timer_slack(&self, nanoseconds: usize) {
        self.timer_slack_ns.store(if nanoseconds == 0 { DEFAULT_TIMER_SLACK_NS } else { nanoseconds }, Relaxed);
    }

    /// Whether it may look into another's memory and descriptors, by ptrace(2)'s access check.
    pub fn may_inspect(&self, other: &Member) -> bool {
        let (own, theirs) = (self.credentials(), other.credentials());
        Arc::ptr_eq(&self.process, &other.process)
            || own.has(CAP_SYS_PTRACE)
            || (own.has_only_ids_of(&theirs)
                && other.process.dumpable.load(Relaxed)
                && theirs.capabilities.permitted & !own.capabilities.permitted == 0)
    }

    /// What it has.
    pub fn resources(&self) -> Resources {
        self.resources.lock().clone()
    }

    /// Who it is.
    pub fn credentials(&self) -> Arc<Credentials> {
        self.resources.lock().credentials.clone()
    }
}
