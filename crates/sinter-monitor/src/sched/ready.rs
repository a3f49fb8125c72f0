//! Where a woken thread goes, and who is told.
//!
//! Most threads wait right after they wake another, so the woken one stays on the waker's lane and no other worker is
//! disturbed. Another worker is called in when work piles up, or when the waker has lately kept running.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::clock;
use sinter_machine::worker::{self, TICK_NS};

use super::crew::Crew;
use super::lane::{self, Lane, POLLING, RUNNING, SEARCHING, SLEEPING};
use super::spare::{self, Job};
use super::standing::{NORMAL, is_mixed};
use super::{Fiber, overseer, sharing, thread, tick};

/// A thread that runs for longer than this after waking another is worth a second CPU.
pub(super) const RUNS_ON_NS: u64 = 15_000;
/// Wake-ups of other spaces that are closer than this are worth ringing for together.
const OFTEN_NS: u64 = 50_000;
/// How many must follow each other so. Fewer are a burst, as when a lock is released, and a tick would come in vain.
const STEADY_SENDS: u32 = 16;

/// Queues a runnable thread.
#[inline]
pub(super) fn make_ready(fiber: Fiber) {
    let Some(crew) = fiber.payload().crew.get() else { return };
    let rank = fiber.payload().standing.rank();
    match lane::current() {
        Some(lane) if core::ptr::eq(lane.crew, crew) => {
            lane.with_queue(|queue| queue.hand_over(fiber));
            if lane.state.load(Relaxed) == RUNNING {
                tick::ensure();
                let preempts = is_mixed() && sharing::summon(lane, rank);
                if lane.has_company
                    && (waker_runs_on(lane) || lane.len() > 1)
                    && !recruit(crew)
                    && is_mixed()
                    && !preempts
                {
                    sharing::summon_help(lane, rank);
                }
            }
        }
        here => send(fiber, crew, here),
    }
}

/// Notes that the running thread has woken another, and guesses whether it will keep its CPU for long.
fn waker_runs_on(lane: &Lane) -> bool {
    let (now, first) = (clock::rough(), lane.woke_at.load(Relaxed));
    if first == 0 {
        lane.woke_at.store(now, Relaxed);
    }
    (first != 0 && now > first + RUNS_ON_NS)
        || thread::with_current(|waker| waker.is_some_and(|waker| waker.runs_on.load(Relaxed) > 0))
}

/// Queues a thread from outside its crew. The doorbell is rung late and once, unless a CPU is free to start on it now.
#[inline(never)]
fn send(fiber: Fiber, crew: &'static Crew, here: Option<&'static Lane>) {
    let lanes = crew.lanes();
    let last = fiber.payload().lane.get().filter(|lane| core::ptr::eq(lane.crew, crew)).unwrap_or(&lanes[0]);
    let in_state = |state| [last].into_iter().chain(lanes).find(|lane| lane.state.load(Relaxed) == state);
    let target = [SEARCHING, SLEEPING, POLLING].into_iter().find_map(in_state);
    let rank = fiber.payload().standing.rank();
    let target = target.or_else(|| sharing::lowest_below(crew, rank)).unwrap_or(last);
    target.with_queue(|queue| queue.push(fiber));
    if here.is_none() && !Crew::has_others() && target.is_relieved.load(SeqCst) {
        spare::resume_watch(target);
    }
    if is_mixed() && sharing::summon(target, rank) {
        return target.ring();
    }
    match here {
        Some(here)
            if here.rank.load(Relaxed) >= rank.min(NORMAL)
                && !(here.has_company && waker_runs_on(here) && lane::has_free_cpu())
                && is_worth_a_tick(here) =>
        {
            here.defer_ring(target);
            if here.state.load(Relaxed) == RUNNING {
                tick::ensure();
            }
        }
        Some(here) if here.rank.load(Relaxed) < rank.min(NORMAL) => {
            target.ring();
            // Batch work has woken its better, and steps aside if that needs its CPU.
            worker::current().kick();
        }
        _ => target.ring(),
    }
}

/// Whether to put a ring off, which takes a tick. A thread that is alone in its space, and seldom wakes another, has no
/// other use for one.
fn is_worth_a_tick(here: &Lane) -> bool {
    if worker::current().tick_period_ns() == TICK_NS || here.state.load(Relaxed) != RUNNING {
        return true;
    }
    let now = clock::rough();
    if !overseer::is_alone(here, now) {
        return true;
    }
    let is_close = now < here.sent_at.swap(now, Relaxed) + OFTEN_NS;
    let close_sends = if is_close { STEADY_SENDS.min(here.close_sends.load(Relaxed) + 1) } else { 0 };
    here.close_sends.store(close_sends, Relaxed);
    close_sends == STEADY_SENDS
}

/// Gets one more of the crew's lanes to look for threads, if none is looking and a CPU is free. One thread has no use
/// for two workers, and each of its sleeps would take two host calls from then on.
pub(super) fn recruit(crew: &'static Crew) -> bool {
    if crew.has_one_thread() || crew.searchers.load(SeqCst) != 0 || !lane::has_free_cpu() {
        return false;
    }
    let lanes = crew.lanes();
    if lanes.iter().any(|lane| lane.state.load(Relaxed) == SLEEPING && lane.rouse()) || lanes.iter().any(Lane::rouse) {
        return true;
    }
    let Some(lane) = lanes.iter().find(|lane| lane.claim_vacant()) else { return false };
    let hired = spare::hire(crew, Job::Lane(lane)).is_ok();
    if !hired {
        crew.searchers.fetch_sub(1, SeqCst);
        lane.vacate();
    }
    hired
}
