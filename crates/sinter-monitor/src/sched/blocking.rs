//! Host calls that may sleep. The core's module of this name says how others run meanwhile.

use sinter_machine::{Result, clock, timers};

use super::worker::{self, ensure_spare, perform};
use super::{Worker, switch, with_current};
use crate::abi::errno::ENOMEM;

fn no_thread() -> sinter_machine::Errno {
    ENOMEM.because("the host has no thread to spare, for others to run on while this call waits")
}

/// Makes a host call that seldom sleeps. `call` must not wake, wait or use a timer, and the caller must hold no lock.
/// The thread may be on another worker afterwards.
#[inline(always)]
pub fn host_call<R>(call: impl FnOnce() -> R) -> R {
    // `call` stands here once, so that it is inlined: each return that follows a syscall is mispredicted.
    let worker = worker::current().filter(|worker| enter(worker));
    let result = call();
    if let Some(worker) = worker {
        leave(worker);
    }
    result
}

/// Like [`host_call`], for a call that usually sleeps: the run queue goes to a spare worker at once. `ENOMEM` if the host
/// refuses one that is needed.
pub fn slow_host_call<R>(call: impl FnOnce() -> Result<R>) -> Result<R> {
    host_call(|| {
        if let Some(worker) = worker::current() {
            if worker.space().lacks_spare(true) && worker.has_waiting() {
                ensure_spare(worker.space()).map_err(|_| no_thread())?;
            }
            worker.expect_to_block(perform);
        }
        call()
    })
}

#[inline(always)]
fn enter(worker: &'static Worker) -> bool {
    if !worker.enter_call(perform) {
        return false;
    }
    if worker.space().lacks_spare(true) {
        // The call is made all the same, and fails only if it comes to hold others up.
        let _ = ensure_spare(worker.space());
    }
    if worker.has_alarm() {
        timers::hold_alarm(true);
    }
    true
}

#[inline(always)]
fn leave(worker: &'static Worker) {
    #[cold]
    fn queue_thread() {
        with_current(|thread| thread.inspect(|thread| switch::leave(thread, false)).is_some());
    }
    if worker.has_alarm() {
        timers::hold_alarm(false);
    }
    if !worker.leave_call(clock::rough, perform) {
        queue_thread();
    }
}

/// Answers the watchdog, which interrupts a call that holds up other work in a space with no spare worker.
pub(super) fn unblock_queue() -> Result<()> {
    let stuck = worker::current().filter(|worker| worker.is_in_call() && worker.holds_up_queue());
    stuck.map_or(Ok(()), |worker| ensure_spare(worker.space()).map_err(|_| no_thread()))
}
