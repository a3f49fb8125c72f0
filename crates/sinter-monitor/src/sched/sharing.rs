//! Making lower ranks give way, and holding threads to their shares. None of this runs in a pod whose threads all have
//! the same standing.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use sinter_machine::sys::futex;
use sinter_machine::sys::process::{ask_for_short_slices, yield_cpu};
use sinter_machine::worker::{self, TICK_NS, Worker};
use sinter_machine::{StaticRef, clock};

use super::crew::{Crew, settings};
use super::lane::{self, AWAKE, Lane, RUNNING};
use super::standing::{NORMAL, QUANTUM_NS, can_be_outranked, is_punctual};
use super::thread::{NEVER, Thread};
use super::{affinity, aim, lookout, switch, tick};

/// After waiting for this many imminent timers in a row, a lane lets its thread run, or they would starve it.
const MOST_TIMERS_AWAITED: u32 = 16;
/// The longest that batch work leaves its CPU to other spaces in one go.
const ASIDE_NS: u64 = 50_000_000;
/// Stands for the rank of a lane that runs no thread.
pub(super) const NO_RANK: usize = usize::MAX;

/// How many lanes of the pod are awake for batch work only.
static BATCH_LANES: AtomicUsize = AtomicUsize::new(0);
/// The worker that last ran such work beside other spaces, and whether one that fell asleep has asked it to yield.
static BATCH_WORKER: StaticRef<Worker> = StaticRef::empty();
static IS_YIELD_ASKED: AtomicBool = AtomicBool::new(false);
/// 1 while a worker has stepped aside, and sleeps on this.
static WANTS_CPU: AtomicU32 = AtomicU32::new(0);

/// Records the rank of the thread that the lane runs.
pub(super) fn set_rank(lane: &Lane, rank: usize) {
    let old = lane.rank.load(Relaxed);
    if old != rank {
        lane.rank.store(rank, SeqCst);
        match (old < NORMAL, rank < NORMAL) {
            (false, true) => _ = BATCH_LANES.fetch_add(1, Relaxed),
            (true, false) => _ = BATCH_LANES.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

/// Readies the calling worker to run `thread` from `now`: it must be interrupted as soon as the thread has to stop.
pub(super) fn prepare(lane: &'static Lane, thread: &Thread, now: u64) {
    let (standing, worker) = (&thread.standing, worker::current());
    set_rank(lane, standing.rank());
    affinity::adopt(lane, thread);
    let mut tick_at = NEVER;
    if let Some(run_ns) = standing.begin_run() {
        if standing.free_at() > now + QUANTUM_NS {
            return worker.kick();
        }
        tick_at = now + run_ns;
    }
    if can_be_outranked(standing.rank()) {
        let deadline = lane.crew.timers.next();
        let awaited = lane.timers_awaited.load(Relaxed);
        let awaits = aim::is_imminent(deadline, now) && awaited < MOST_TIMERS_AWAITED;
        lane.timers_awaited.store(if awaits { awaited + 1 } else { 0 }, Relaxed);
        if awaits {
            return worker.kick();
        }
        let earliest = if awaited == MOST_TIMERS_AWAITED { now + aim::delay_ns() } else { 0 };
        tick_at = tick_at.min(deadline.saturating_sub(aim::delay_ns()).max(earliest));
        lookout::post(lane.crew);
    } else if !standing.has_share() {
        return;
    }
    aim::tick_by(tick_at, now);
    if standing.has_share() {
        standing.excuse(clock::rough().saturating_sub(now));
    }
}

/// Waits for the crew's next timer if that is imminent, and fires it. Returns the time.
fn await_timer(lane: &Lane, mut now: u64) -> u64 {
    let deadline = lane.crew.timers.next();
    if aim::is_imminent(deadline, now) {
        while now < deadline && !lane.is_summoned.load(Relaxed) {
            core::hint::spin_loop();
            now = clock::now();
        }
        lane.crew.timers.fire_due(now);
    }
    now
}

/// Has a lane look at its queue at once, if it runs a thread below `rank`. Says whether it does.
pub(super) fn summon(lane: &Lane, rank: usize) -> bool {
    let is_outranked = lane.rank.load(SeqCst) < rank;
    if is_outranked && !lane.is_summoned.swap(true, SeqCst) {
        lane.worker.get().inspect(|worker| worker.kick());
    }
    is_outranked
}

/// Gets some other lane of the crew to drop lower work, for the threads that wait on `busy`.
pub(super) fn summon_help(busy: &'static Lane, rank: usize) {
    let _ = busy.crew.lanes().iter().any(|lane| !core::ptr::eq(lane, busy) && summon(lane, rank));
}

/// The lane that runs the lowest rank, if that is below `rank`.
pub(super) fn lowest_below(crew: &'static Crew, rank: usize) -> Option<&'static Lane> {
    crew.lanes().iter().min_by_key(|lane| lane.rank.load(Relaxed)).filter(|lane| lane.rank.load(Relaxed) < rank)
}

/// Brings over a thread above `rank` that waits on another lane.
fn fetch_higher(lane: &'static Lane, rank: usize) {
    let mut others = lane.crew.lanes().iter().filter(|other| other.index != lane.index && other.len() != 0);
    let take = |other: &Lane| other.with_queue(|queue| (queue.top_rank() > Some(rank)).then(|| queue.steal(true))?);
    if let Some(fiber) = others.find_map(take) {
        lane.with_queue(|queue| queue.push(fiber));
    }
}

/// What a tick or a kick does about the running thread. Others may run before this returns.
pub(super) fn attend(lane: &'static Lane, thread: &Thread, now: u64) {
    let rank = thread.standing.rank();
    let free_at = thread.standing.book(thread.cpu_ns_at(now), now);
    let is_held = || free_at > now && clock::now() < free_at && !thread.is_killed();
    if is_held() {
        switch::charge(thread, now);
        switch::park(thread, Some(free_at));
        while is_held() {
            switch::park(thread, Some(free_at));
        }
        return thread.standing.excuse_up_to(thread.cpu_ns());
    }
    let now = if can_be_outranked(rank) { await_timer(lane, now) } else { now };
    let was_summoned = lane.is_summoned.swap(false, SeqCst);
    if can_be_outranked(rank) {
        fetch_higher(lane, rank);
    }
    let slice_is_over = lane.slice_is_over(now);
    // A starved thread that has been given a slice keeps it against those that were waiting then.
    let gives_way = lane.len() != 0
        && lane.with_queue(|queue| match queue.top_rank() {
            Some(top) if top > rank => was_summoned || slice_is_over,
            Some(top) => slice_is_over && (top == rank || queue.starved_below(rank, now).is_some()),
            None => false,
        });
    if gives_way {
        // The summons is answered, so the next thread need not look again.
        worker::current().take_attention();
        tick::ensure();
        return switch::preempt(thread);
    }
    let now = if rank < NORMAL { defer_to_other_spaces(thread, now) } else { now };
    if rank < NORMAL && step_aside(lane, thread, now) {
        // Something may have come meanwhile.
        return worker::current().kick();
    }
    prepare(lane, thread, now);
}

/// Keeps the calling worker, which runs batch work, behind those of other spaces in the host's eyes. Returns the time.
fn defer_to_other_spaces(thread: &Thread, now: u64) -> u64 {
    let hogs = now > thread.running_since.load(Relaxed) + TICK_NS / 2;
    if hogs {
        ask_for_short_slices(false);
    }
    if !(IS_YIELD_ASKED.swap(false, Relaxed) || hogs && Crew::has_others()) {
        return now;
    }
    BATCH_WORKER.set(Some(worker::current()));
    yield_cpu();
    let back_at = clock::rough();
    if hogs {
        // The thread starts a new run. Otherwise a tick that came meanwhile would make it yield again, and so for ever.
        switch::charge(thread, now);
        thread.running_since.store(back_at, Relaxed);
    }
    back_at
}

/// Leaves the CPU to workers of other spaces that have more than batch work, until one of them sleeps.
fn step_aside(lane: &'static Lane, thread: &Thread, now: u64) -> bool {
    let awake = AWAKE.load(Relaxed);
    let since = lane.aside_since.load(Relaxed);
    if awake <= settings().cpus || awake <= BATCH_LANES.load(Relaxed) || lane.state.load(Relaxed) != RUNNING {
        lane.aside_since.store(0, Relaxed);
        return false;
    }
    if thread.is_interrupted() || (since != 0 && now > since + ASIDE_NS) {
        lane.aside_since.store(0, Relaxed);
        return false;
    }
    lane.aside_since.store(if since == 0 { now } else { since }, Relaxed);
    switch::charge(thread, now);
    WANTS_CPU.store(1, SeqCst);
    if AWAKE.load(SeqCst) > settings().cpus {
        futex::wait(&WANTS_CPU, 1, Some(TICK_NS));
    }
    thread.running_since.store(clock::rough(), Relaxed);
    true
}

/// Tells workers that have stepped aside that the calling one is about to sleep. When it wakes, the host is to take the
/// CPU at once from batch work, and for a share or the latency class from anything.
pub(super) fn offer_cpu() {
    let is_beside_batch = BATCH_LANES.load(Relaxed) != 0;
    if is_beside_batch || is_punctual() {
        ask_for_short_slices(true);
    }
    if is_beside_batch {
        // Left alone, the host now and then holds that this worker has had its due, and lets it wait for a tick.
        if !lane::has_free_cpu() {
            IS_YIELD_ASKED.store(true, Relaxed);
            BATCH_WORKER.get().inspect(|worker| worker.kick());
        }
    }
    if WANTS_CPU.load(SeqCst) != 0 && WANTS_CPU.swap(0, SeqCst) != 0 {
        futex::wake(&WANTS_CPU, i32::MAX as u32);
    }
}
