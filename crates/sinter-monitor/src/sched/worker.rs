//! A worker's life between threads, and the host calls that the core asks for.

use alloc::boxed::Box;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::sys::futex;
use sinter_machine::sys::process::yield_cpu;
use sinter_machine::{Lock, Result, clock, fiber, spawn, timers, worker as host};
use sinter_sched::tuning::TICK_NS;
use sinter_sched::{Action, NEVER, Search, Sleep, Spare};

use super::usage::Counts;
use super::{Monitor, Scheduler, Space, Worker, affinity, device, mailbox, switch, tick, watchdog};
use crate::reactor::Quiet;

/// The driver's part of a worker. It stays with the host thread's block.
#[derive(Default)]
pub(super) struct Local {
    pub(super) host: Option<&'static host::Worker>,
    /// Which CPU mask the host thread has.
    pub(super) mask: AtomicUsize,
    /// What the host had counted for it when that was last shared out.
    pub(super) counted: Lock<Counts>,
    pub(super) quiet: Quiet,
}

/// The calling worker. Unit tests and the boot run without one.
#[inline(always)]
pub(super) fn current() -> Option<&'static Worker> {
    host::local()
}

#[inline(never)]
pub(super) fn perform(action: Action<Monitor>) {
    match action {
        Action::Wake(worker) => futex::wake(&worker.futex, 1),
        Action::Ring(space) => _ = space.driver.poller.get().inspect(|poller| poller.ring()),
        Action::RingPeers(space) => mailbox::ring_owed(space),
        Action::Preempt(worker) if worker.is_in_call() => _ = worker.driver.host.inspect(|host| host.ask_attention()),
        Action::Preempt(worker) | Action::Interrupt(worker) => _ = worker.driver.host.inspect(|host| host.kick()),
        // If the host has no timer to spare, the next tick serves.
        Action::SetAlarm(time) => _ = timers::set_alarm(time),
        Action::Watch(space) => watchdog::watch(space),
        Action::WakeWatchdog => watchdog::wake(),
    }
}

/// Starts a spare worker in the caller's space, unless it has one.
#[cold]
pub(super) fn ensure_spare(space: &'static Space) -> Result<()> {
    space.ensure_spare(|| spawn::thread(Box::new(|| work(&space.driver))))
}

/// Makes the calling host thread a worker of `scheduler`, which expects one. Returns when it is needed no more.
pub fn work(scheduler: &'static Scheduler) {
    let worker = current().unwrap_or_else(|| {
        let local = Local { host: Some(host::current()), ..Local::default() };
        Box::leak(Box::new(Worker::new(host::current().index() as u32 + 1, local)))
    });
    host::set_local(Some(worker));
    forget_thread();
    *worker.driver.counted.lock() = Counts::default();
    worker.driver.quiet.reset();
    // If the host has no timer to spare, the watchdog finds a thread that computes, and has it replaced or interrupted.
    let _ = timers::start_tick(TICK_NS);
    worker.join(scheduler.space(), clock::rough(), perform);
    loop {
        match worker.spare(!host::current().is_first(), clock::rough()) {
            Spare::Search => serve(worker),
            Spare::Sleep(until) => futex::wait(&worker.futex, 0, timeout(until)),
            Spare::Retire => return worker.driver.quiet.reset(),
        }
    }
}

/// How long it is until a time.
pub(super) fn timeout(until: u64) -> Option<u64> {
    (until != NEVER).then(|| until.saturating_sub(clock::now()))
}

/// Runs threads until the worker has lost its run queue, or the space has finished.
fn serve(worker: &'static Worker) {
    let space = worker.space();
    loop {
        tick::end_if_orphaned();
        device::poll(worker);
        let now = clock::rough();
        space.driver.timers.fire_due(space, now);
        match worker.search(now, perform) {
            Search::Run(next) => {
                if space.lacks_spare(false) {
                    // Without one, the watchdog interrupts a call that holds others up.
                    let _ = ensure_spare(space);
                }
                switch::arrive(worker, next.payload(), clock::rough());
                switch::finish(fiber::switch(Some(next)));
                worker.start_search(clock::rough(), perform);
            }
            Search::Spin { polls: true } => tick::poll_if_unwatched(worker, now),
            Search::Spin { polls: false } => sinter_machine::spin_briefly(|| worker.has_waiting()),
            Search::Yield => {
                yield_cpu();
                tick::look_around(worker, clock::rough());
            }
            Search::Sleep if device::prepare_sleep() => sleep(worker, now),
            Search::Sleep => {}
            Search::Spare => return,
        }
    }
}

fn sleep(worker: &'static Worker, now: u64) {
    // When it wakes, the host is to take the CPU at once from lower work.
    host::ask_for_short_slices(worker.space().pod().has_ranks());
    let Some(sleep) = worker.fall_asleep(now, perform) else { return };
    let wake_up = || worker.wake_up(sleep, clock::rough(), perform);
    // This comes once the sleep is published, so that a worker which takes the next ring knows to ask for another.
    if !mailbox::prepare_sleep(worker.space()) {
        return wake_up();
    }
    match (sleep, worker.space().driver.poller.get()) {
        (Sleep::Events { until, is_alone }, Some(poller)) => {
            tick::pass_on_ring(worker, poller, poller.sleep(&worker.driver.quiet, timeout(until), is_alone, wake_up));
        }
        (Sleep::Events { until, .. } | Sleep::Futex(until), _) => {
            futex::wait(&worker.futex, 0, timeout(until));
            wake_up();
        }
    }
}

/// Forgets what the worker had set on an earlier host thread.
pub(super) fn forget_thread() {
    if let Some(worker) = current() {
        worker.driver.mask.store(affinity::UNKNOWN, Relaxed);
        worker.driver.quiet.forget_thread();
        worker.restart_cpu_clock();
    }
}
