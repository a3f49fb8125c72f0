//! What a busy worker does about timers and host events.

use sinter_control::spawn::Class;
use sinter_machine::sys::process::yield_cpu;
use sinter_machine::{clock, spawn, worker as host};
use sinter_sched::Verdict;

use super::worker::{self, perform};
use super::{Thread, Worker, affinity, device, switch};
use crate::reactor::{Poller, Polls};

/// Ends the space if the pod's launcher has been killed.
#[inline]
pub(super) fn end_if_orphaned() {
    if spawn::is_orphaned() {
        spawn::exit_space(1);
    }
}

/// Fires the timers that are due, and now and then polls.
#[inline(always)]
pub(super) fn look_around(worker: &'static Worker, now: u64) {
    let space = worker.space();
    space.driver.timers.fire_due(space, now);
    if worker.is_poll_due(now) {
        poll(worker, now);
    }
}

#[inline(never)]
fn poll(worker: &'static Worker, now: u64) {
    device::poll(worker);
    poll_if_unwatched(worker, now);
}

fn poller(worker: &Worker) -> Option<&'static Poller> {
    worker.space().driver.poller.get().filter(|_| worker.space().watches() != 0)
}

/// A worker that only polls may take the ring that was meant for one that sleeps.
pub(super) fn pass_on_ring(worker: &Worker, poller: &Poller, was_rung: bool) {
    if was_rung && worker.space().has_poller() {
        poller.ring();
    }
}

/// Delivers the space's host events, unless another worker sleeps on them or is at it.
pub(super) fn poll_if_unwatched(worker: &'static Worker, now: u64) {
    if let Some(poller) = poller(worker).filter(|_| !worker.space().has_poller() && worker.driver.quiet.may_have_news())
    {
        pass_on_ring(worker, poller, poller.poll(&worker.driver.quiet, false));
    }
    worker.note_poll(now, perform);
}

/// Delivers every host event that has come for the running thread's space, without waiting for more.
#[inline]
pub fn poll_host() {
    let Some(worker) = worker::current() else { return };
    if let Some(poller) = poller(worker).filter(|_| worker.driver.quiet.may_have_news()) {
        pass_on_ring(worker, poller, poller.poll(&worker.driver.quiet, true));
        worker.note_poll(clock::rough(), perform);
    }
}

/// The present moment in the order of that space's polls.
#[inline]
pub fn polls() -> Option<Polls> {
    poller(worker::current()?).map(Poller::polls)
}

/// Says that the running thread is about to look at many files for events. It must hold no lock.
#[inline]
pub fn begin_event_wait(thread: &Thread) {
    thread.entity.note_event_loop();
    worker::current().inspect(|worker| device::poll(worker));
}

/// Handles a tick or a kick that has come while the running thread was in the monitor. For long loops.
pub fn checkpoint(thread: &Thread) {
    if host::current().take_attention() {
        tick(thread);
    }
}

/// Handles a tick, an alarm or a kick. Others may run before this returns.
pub fn tick(thread: &Thread) {
    while let Some(worker) = worker::current() {
        end_if_orphaned();
        host::current().take_attention();
        let space = worker.space();
        let due_at = worker.tick(&thread.entity, clock::now(), thread.read_cpu_clock(worker), perform);
        while clock::now() < due_at {
            core::hint::spin_loop();
        }
        let now = clock::now();
        space.driver.timers.fire_due(space, now);
        poll(worker, now);
        match worker.finish_tick(&thread.entity, now, perform) {
            Verdict::Hold(until) if !thread.is_killed() => switch::park(thread, Some(until)),
            Verdict::Preempt => return switch::preempt(thread),
            verdict => {
                if thread.entity.class() == Class::Batch {
                    host::ask_for_short_slices(false);
                }
                if verdict == Verdict::Yield {
                    yield_cpu();
                }
                return affinity::adopt(worker, thread);
            }
        }
    }
}
