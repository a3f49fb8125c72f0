//! Leaving a worker to the next thread.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::clock;
use sinter_machine::fiber::{self, Parking};
use sinter_machine::sys::process::yield_cpu;
use sinter_sched::NEVER;

use super::thread::{Thread, count, with_current};
use super::worker::{self, perform};
use super::{Fiber, Scheduler, Worker, affinity, tick};

/// Suspends the running thread until it is woken, or until `deadline`. It may also return for no reason.
#[inline(never)]
pub fn park(thread: &Thread, deadline: Option<u64>) {
    if let Some(deadline) = deadline {
        thread.set_deadline(deadline);
    }
    count(&thread.switches[0]);
    leave(thread, true);
    thread.set_deadline(NEVER);
}

/// Lets the space's other runnable threads go first, or else other spaces that are waiting for a CPU.
pub fn yield_now(thread: &Thread) {
    let Some(worker) = worker::current() else { return };
    tick::look_around(worker, clock::rough());
    if worker.yield_turn(&thread.entity, perform) {
        preempt(thread);
    } else if worker.space().pod().is_oversubscribed() {
        yield_cpu();
    }
}

/// Queues the running thread, and runs another.
pub(super) fn preempt(thread: &Thread) {
    count(&thread.switches[1]);
    leave(thread, false);
}

/// Moves the running thread to another space, which must stay open until it has arrived.
pub fn migrate(thread: &Thread, to: &'static Scheduler) {
    if thread.entity.space().is_some_and(|from| !core::ptr::eq(from, to.space())) {
        thread.timer.cancel();
        thread.collect_usage();
        to.space().admit(&thread.entity);
        leave(thread, false);
    }
}

/// Ends the running thread's time on its worker, and returns the thread to switch to.
pub(super) fn exit(thread: &Thread) -> Option<Fiber> {
    thread.timer.cancel();
    let next = choose_next(thread, true);
    thread.entity.space().inspect(|space| {
        thread.entity.forget(space.pod());
        space.dismiss();
    });
    next
}

#[inline(always)]
pub(super) fn leave(thread: &Thread, waits: bool) {
    thread.waits.store(waits, Relaxed);
    finish(fiber::switch(choose_next(thread, waits)));
}

#[inline(always)]
fn choose_next(leaving: &Thread, waits: bool) -> Option<Fiber> {
    let (worker, now) = (worker::current()?, clock::rough());
    worker.charge(&leaving.entity, now, || leaving.read_cpu_clock(worker));
    leaving.worker.set(None);
    if worker.has_waiting() {
        tick::look_around(worker, now);
    }
    worker.end_run(&leaving.entity, waits, now);
    worker.next(now, perform).inspect(|next| arrive(worker, next.payload(), now))
}

/// Records that a thread runs on the calling worker next.
#[inline(always)]
pub(super) fn arrive(worker: &'static Worker, thread: &Thread, now: u64) {
    thread.end_wait(now);
    thread.worker.set(Some(worker));
    affinity::adopt(worker, thread);
}

/// Puts away the thread that has just left this worker.
///
/// Each way through here has a full barrier, so the thread that arrives sees an interrupt whose sender did not see
/// [`arrive`].
#[inline(always)]
pub(super) fn finish(previous: Option<Fiber>) {
    let Some(previous) = previous else { return core::sync::atomic::fence(SeqCst) };
    if !previous.payload().waits.load(Relaxed) {
        let now = stamp(&previous);
        worker::current().into_iter().zip([previous]).for_each(|(worker, it)| worker.requeue(it, now, perform));
    } else if let Some(woken) = Parking::park(previous, |thread| &thread.parking) {
        worker::current().inspect(|worker| worker.note_early_wake_up());
        make_ready(woken);
    }
}

/// Queues a runnable thread.
#[inline]
pub(super) fn make_ready(fiber: Fiber) {
    let Some(worker) = worker::current() else {
        let now = stamp(&fiber);
        return super::Space::wake_from_outside(fiber, now, perform);
    };
    // Only a direct hand-over on the pod's one CPU needs no clock, and its wait is not worth reading one for.
    let is_here = fiber.payload().entity.space().is_some_and(|space| core::ptr::eq(space, worker.space()));
    let is_direct = is_here && worker.space().pod().settings.cpus == 1 && !worker.has_waiting();
    let stamped = (!is_direct).then(|| stamp(&fiber));
    let now = || stamped.unwrap_or_else(clock::rough);
    with_current(|waker| worker.wake_thread(fiber, waker.map(|it| &it.entity), now, perform));
}

/// Notes that a thread begins to wait for a core, and returns the time.
#[inline(always)]
fn stamp(fiber: &Fiber) -> u64 {
    let now = clock::rough();
    fiber.payload().ready_at.store(now, Relaxed);
    now
}
