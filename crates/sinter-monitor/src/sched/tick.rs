//! What a busy worker does about everything that is not its thread.
//!
//! The tick runs while something else could need the worker, and a tick that finds nothing stops it. A hand-over never
//! touches it.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::clock;
use sinter_machine::worker::{self, SLOW_TICK_NS, TICK_NS};

use super::crew::settings;
use super::lane::{self, Lane};
use super::standing::{can_be_outranked, is_mixed};
use super::thread::{NEVER, Thread};
use super::{aim, balance, device, idle, lookout, overseer, pace, ready, sharing, switch};

/// How often a worker that switches between threads looks for host events.
const POLL_EVERY_NS: u64 = 100_000;

/// Starts the calling worker's tick.
#[inline]
pub(super) fn ensure() {
    worker::current().set_tick(TICK_NS);
}

/// Starts the tick if the lane has anything to watch over while it runs a thread.
pub(super) fn ensure_if_needed(lane: &'static Lane, now: u64) {
    let has_work = lane.len() != 0 || lane.has_bells.load(Relaxed);
    if has_work || (must_poll(lane) || idle::uncovered(lane) != NEVER) && !overseer::take(lane, now) {
        ensure();
    }
}

/// Starts the tick for a new timer or watch of the caller's crew, unless the overseer will do.
pub(super) fn ensure_unless_ward(lane: &Lane) {
    if !overseer::has(lane) {
        ensure();
    }
}

/// Whether anything from outside the pod would go unseen unless the lane's worker looks for it.
fn must_poll(lane: &Lane) -> bool {
    lane.crew.needs_polling() || device::exists()
}

/// Fires the timers that are due, and now and then looks for host events.
#[inline(always)]
pub(super) fn look_around(lane: &Lane, now: u64) {
    lane.crew.timers.fire_due(now);
    if now > lane.polled_at.load(Relaxed) + POLL_EVERY_NS {
        lane.pace.note_look(now);
        poll(lane, now);
    }
}

pub(super) fn poll(lane: &Lane, now: u64) {
    lane.polled_at.store(now, Relaxed);
    device::poll(lane.index);
    lane.desk.run_errands();
    if lane.crew.needs_polling() {
        settings().reactor.wait(lane.crew, Some(0), &mut || {});
    }
}

/// Delivers the host events that have come for the caller's space, without waiting for any.
pub fn poll_host() {
    if let Some(lane) = lane::current().filter(|lane| lane.crew.has_watches()) {
        let now = clock::rough();
        lane.polled_at.store(now, Relaxed);
        lane.pace.note_look(now);
        lane.desk.run_errands();
        settings().reactor.wait(lane.crew, Some(0), &mut || {});
        settings().reactor.await_deliveries(lane.crew);
    }
}

/// Like [`poll_host`], but only as often as a worker that switches between threads does it.
#[inline]
pub fn poll_host_when_due() {
    if let Some(lane) = lane::current() {
        look_around(lane, clock::rough());
    }
}

/// Handles a tick or a kick that has come while the running thread was in the monitor. For long loops.
pub fn checkpoint(thread: &Thread) {
    if worker::current().take_attention() {
        attend(thread);
    }
}

/// Handles a tick or a kick: others may run before this returns.
pub fn attend(thread: &Thread) {
    let worker = worker::current();
    worker.take_attention();
    let Some(lane) = lane::current() else { return };
    super::errand::end_if_orphaned(lane.crew);
    overseer::let_go(lane);
    let now = clock::rough();
    let delivery_ns = aim::note_tick(thread, now);
    let keeps_looking = lane.pace.note_tick(now);
    lane.crew.timers.fire_due(now);
    poll(lane, now);
    let had_bells = lane.has_bells.load(Relaxed);
    lane.ring_bells();
    let hogs = now > thread.running_since.load(Relaxed) + TICK_NS / 2;
    let deadline = idle::uncovered(lane);
    if hogs && (lane.len() != 0 || lane.crew.needs_polling() || deadline != NEVER) {
        ready::recruit(lane.crew);
    }
    let gives_way = is_mixed() && (can_be_outranked(thread.standing.rank()) || thread.standing.has_share());
    let all_compute = || lane.len() == 0 || !lane.with_queue(|queue| queue.has_woken());
    let slows_down = hogs && !keeps_looking && !had_bells && !gives_way && all_compute();
    if slows_down {
        slow_down(lane, now - thread.running_since.load(Relaxed), now, deadline);
    }
    // A kick can find the tick stopped or far off, as a ward's is.
    let is_ticking = (1..=SLOW_TICK_NS).contains(&worker.tick_period_ns());
    if !hogs || had_bells || !all_compute() || (deadline != NEVER && !slows_down && !is_ticking) {
        ensure();
    } else if (lane.len() != 0 || must_poll(lane) && !lane.is_relieved.load(SeqCst)) && !is_ticking {
        worker.set_tick(SLOW_TICK_NS);
    }
    let ends_slice = lane.has_company && hogs && !thread.standing.has_share() && lane.slice_is_over(now);
    if ends_slice && all_compute() && balance::pass_slice(lane, thread, now) {
        switch::preempt(thread);
    } else if is_mixed() {
        thread.standing.excuse(delivery_ns);
        sharing::attend(lane, thread, now);
    } else if lane.len() != 0 && lane.slice_is_over(now) {
        switch::preempt(thread);
    }
}

/// Sets the tick for a lane whose threads only compute, the present one for `run_ns` so far.
fn slow_down(lane: &Lane, run_ns: u64, now: u64, deadline: u64) {
    let worker = worker::current();
    let wait_ns = deadline.saturating_sub(now).max(1);
    let is_shared = lane.len() != 0 || balance::is_wanted(lane);
    match (is_shared || must_poll(lane) && !lookout::relieve(lane, run_ns, now), deadline) {
        (true, _) if wait_ns >= SLOW_TICK_NS => {
            let first_ns = pace::until_kernel_tick(now);
            if worker.tick_period_ns() != SLOW_TICK_NS || first_ns < SLOW_TICK_NS - TICK_NS / 4 {
                worker.program_tick(first_ns, SLOW_TICK_NS);
            }
        }
        (false, NEVER) => worker.set_tick(0),
        // A tick that is further off than the slow one has a period that tells so.
        _ => worker.program_tick(wait_ns, if wait_ns > SLOW_TICK_NS { 2 * SLOW_TICK_NS } else { SLOW_TICK_NS }),
    }
    // Whoever saw the old period has not kicked, so the caller looks at the queue again.
    core::sync::atomic::fence(SeqCst);
}
