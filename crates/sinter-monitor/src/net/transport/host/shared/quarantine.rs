//! Host calls on files that another process holds too, or has sent.
//!
//! That process can make such a call sleep for as long as it likes. A close waits for `SO_LINGER`, for a FUSE server, or
//! for the lock of any epoll instance that watches the file. Freeing a file's pages waits for whoever writes to it. So
//! each job has a thread of its own, and makes these calls with no lock, no run queue and no hold on a guest's socket.

use alloc::boxed::Box;
use alloc::sync::Arc;

use sinter_machine::HostFd;

use super::chores::Pool;
use crate::sched;

/// While so many jobs are stuck, the rest wait, and connections stay in the kernel.
static JOBS: Pool = Pool::new(16);

const PAUSE_NS: u64 = 1_000_000;

/// Has `job` done soon, whatever other jobs wait for.
pub(super) fn run(job: impl FnOnce() + Send + 'static) {
    JOBS.add(Box::new(job));
}

/// Whether jobs are piling up, so that no more handshakes should begin.
pub(super) fn is_full() -> bool {
    JOBS.is_full()
}

/// Makes a job's host calls, as [`sched::slow_host_call`] does. It waits if the host has no thread to spare.
pub(super) fn call<R>(calls: impl FnOnce() -> R) -> R {
    let mut calls = Some(calls);
    loop {
        match sched::slow_host_call(|| Ok(calls.take().map(|calls| calls()))) {
            Ok(Some(result)) => return result,
            _ => pause(),
        }
    }
}

fn pause() {
    sched::with_current(|thread| thread.map(|thread| sched::park(thread, Some(sched::now() + PAUSE_NS))).is_some());
}

/// A descriptor that a job closes, once its other users have let go.
pub(super) struct Exposed(pub Arc<HostFd>);

impl Exposed {
    pub fn new(descriptor: HostFd) -> Self {
        Self(Arc::new(descriptor))
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        let mut descriptor = self.0.clone();
        run(move || {
            while Arc::get_mut(&mut descriptor).is_none() {
                pause();
            }
            call(|| drop(descriptor));
        });
    }
}
