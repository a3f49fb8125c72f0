//! How many tasks there may be.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{CAP_SYS_ADMIN, CAP_SYS_RESOURCE, RLIMIT_NPROC};
use sinter_machine::heap;

use super::{Task, all};
use crate::abi::Result;
use crate::abi::errno::EAGAIN;

/// The most tasks in a pod.
const MAX_TASKS: usize = 1 << 16;
/// The most in one process, which leaves some for the others.
const MAX_THREADS: usize = MAX_TASKS / 2;

/// How many tasks the pod has.
pub(super) static TASKS: AtomicUsize = AtomicUsize::new(0);

impl Task {
    /// Checks that the task may make a thread, or else a child.
    pub(super) fn check_quota(&self, is_thread: bool) -> Result<()> {
        heap::check_room(if is_thread { 0 } else { self.memory.record_bytes() })?;
        let tasks = TASKS.load(Relaxed);
        if tasks >= MAX_TASKS {
            return Err(EAGAIN.because("the pod has 65,536 tasks"));
        }
        if is_thread && tasks >= MAX_THREADS && self.process.members.lock().len() >= MAX_THREADS {
            return Err(EAGAIN.because("the process has 32,768 threads"));
        }
        let (own, limit) = (&self.caller.credentials, self.caller.limits.soft(RLIMIT_NPROC));
        let is_exempt = own.user.real == 0 || own.has(CAP_SYS_RESOURCE) || own.has(CAP_SYS_ADMIN);
        if !is_exempt && tasks as u64 >= limit && tasks_of(own.user.real) as u64 >= limit {
            return Err(EAGAIN.because("the user has reached RLIMIT_NPROC"));
        }
        Ok(())
    }
}

fn tasks_of(user: u32) -> usize {
    let members = all().into_iter().flat_map(|process| process.members());
    members.filter(|member| member.credentials().user.real == user).count()
}
