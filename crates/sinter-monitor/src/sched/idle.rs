//! A worker between threads: it looks for one, and sleeps if there is none.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::sys::futex;
use sinter_machine::sys::process::yield_cpu;
use sinter_machine::worker::{self, TICK_NS};
use sinter_machine::{clock, fiber};

use super::crew::settings;
use super::crowd::CROWD;
use super::lane::{self, AWAKE, Lane, POLLING, RUNNING, SEARCHING, SLEEPING};
use super::standing::is_mixed;
use super::thread::NEVER;
use super::vigil::Vigil;
use super::{Fiber, affinity, device, overseer, ready, sharing, switch, tick};

/// How long a worker with a CPU to itself looks for threads before it sleeps.
const SPIN_NS: u64 = 30_000;
/// How often it looks for host events meanwhile.
const SPIN_POLL_NS: u64 = 2_000;
/// The same if its peers are all on the device, whose work would have to wait for each look to end.
const DEVICE_SPIN_POLL_NS: u64 = 25_000;
/// How long a thread that was handed over is left to its waker's lane.
const HAND_OVER_NS: u64 = 5_000;

/// What a worker has learnt from its earlier searches.
#[derive(Default)]
struct Habits {
    /// Whether its last sleep was so short that stopping the tick would have cost more than it saved.
    keeps_tick: bool,
    /// When it was last counted in the crowd.
    counted_in: Option<u32>,
    /// For peers outside the pod.
    outside: Vigil,
    /// For the answer of another space on the same CPU.
    neighbour: Vigil,
}

/// Runs the lane's threads until the worker loses the lane or the crew has finished.
pub(super) fn serve(lane: &'static Lane) {
    let worker = worker::current();
    worker.set_lane(lane.index);
    lane.worker.set(Some(worker));
    worker::set_local(Some(lane));
    lane.mask.store(affinity::UNKNOWN, Relaxed);
    let mut habits = Habits::default();
    loop {
        sharing::set_rank(lane, sharing::NO_RANK);
        if lane.state.swap(SEARCHING, SeqCst) == RUNNING {
            lane.crew.searchers.fetch_add(1, SeqCst);
        }
        let Some((next, now)) = search(lane, &mut habits) else { break };
        switch::begin(&next, lane, now);
        lane.state.swap(RUNNING, SeqCst);
        lane.crew.searchers.fetch_sub(1, SeqCst);
        if lane.has_company && lane.len() != 0 {
            ready::recruit(lane.crew);
        }
        tick::ensure_if_needed(lane, now);
        switch::finish(fiber::switch(Some(next)));
        if lane::current().is_none() {
            return worker.set_tick(0);
        }
    }
    worker::set_local::<Lane>(None);
    lane.vacate();
    lane.crew.lanes().iter().for_each(|other| _ = other.rouse());
}

/// Finds a thread to run, and the time. `None` if the crew has finished.
fn search(lane: &'static Lane, habits: &mut Habits) -> Option<(Fiber, u64)> {
    let mut since = clock::rough();
    let mut now = since;
    loop {
        super::errand::end_if_orphaned(lane.crew);
        lane.slice_start.store(now, Relaxed);
        device::poll(lane.index);
        lane.crew.timers.fire_due(now);
        if let Some(next) = lane.pop(now).or_else(|| steal(lane, now)) {
            lane.woke_at.store(0, Relaxed);
            lane.pace.note_idle(now);
            habits.outside.note_work();
            habits.neighbour.note_work();
            return Some((next, now));
        }
        if lane.desk.run_errands() {
            now = clock::rough();
            since = now;
        }
        if lane.crew.is_finished() && device::prepare_sleep() {
            return None;
        }
        if may_spin(lane, now, since, &mut habits.outside) {
            lane.ring_bells();
            let every_ns =
                if device::exists() && !lane.desk.has_errands() { DEVICE_SPIN_POLL_NS } else { SPIN_POLL_NS };
            if now > lane.polled_at.load(Relaxed) + every_ns {
                tick::poll(lane, now);
            }
            core::hint::spin_loop();
            now = clock::rough();
        } else if lane.has_bells.load(Relaxed) && !lane.has_company && !is_mixed() && habits.neighbour.keep() {
            // A worker that stays awake needs no ring, so a hand-over takes one host call in the place of two.
            lane.ring_bells();
            yield_cpu();
            let before = core::mem::replace(&mut now, clock::rough());
            habits.neighbour.note_yield(now.saturating_sub(before));
            tick::look_around(lane, now);
        } else if !device::prepare_sleep() {
            now = clock::rough();
        } else {
            let worker = worker::current();
            let ticked_in_vain = worker.take_attention() && (now > since + TICK_NS || overseer::would_take(lane, now));
            if ticked_in_vain || !habits.keeps_tick {
                worker.set_tick(0);
            }
            overseer::let_go(lane);
            sleep(lane, now);
            let before = core::mem::replace(&mut now, clock::rough());
            if lane.desk.has_errands() {
                CROWD.join(&mut habits.counted_in, now);
            }
            habits.outside.note_sleep(now.saturating_sub(before));
            habits.neighbour.note_sleep(now.saturating_sub(before));
            habits.keeps_tick = now <= before + 2 * TICK_NS;
            if settings().polls {
                since = now;
            }
        }
    }
}

/// The pod has one budget for spinning: the CPUs that no other of its workers wants.
fn may_spin(lane: &Lane, now: u64, idle_since: u64, vigil: &mut Vigil) -> bool {
    let settings = settings();
    let wanted = AWAKE.load(Relaxed) + usize::from(lane.has_bells.load(Relaxed) && !lane.has_company);
    let expects_colleague = || lane.has_company && (wanted > 1 || lane.has_bells.load(Relaxed));
    let serves_outside = || device::exists() || (lane.desk.has_errands() && lane.crew.needs_polling());
    let mut expects_work = || now < idle_since + SPIN_NS && (expects_colleague() || (serves_outside() && vigil.keep()));
    wanted <= settings.cpus
        && lane.crew.searchers.load(Relaxed) <= 1
        && CROWD.size(now) <= settings.cpus
        && (settings.polls || expects_work())
}

fn steal(thief: &'static Lane, now: u64) -> Option<Fiber> {
    let lanes = thief.crew.lanes();
    lanes[thief.index + 1..].iter().chain(&lanes[..thief.index]).filter(|victim| victim.len() != 0).find_map(|victim| {
        let woke_at = victim.woke_at.load(Relaxed);
        let overdue = woke_at != 0 && now > woke_at + HAND_OVER_NS;
        (overdue || victim.len() > 1 || woke_at == 0).then(|| victim.with_queue(|queue| queue.steal(overdue)))?
    })
}

/// The crew's next deadline, unless another lane's sleep ends by then.
pub(super) fn uncovered(lane: &'static Lane) -> u64 {
    let deadline = lane.crew.timers.next();
    let covered = |other: &Lane| other.sleeps_until.load(SeqCst) <= deadline;
    if deadline == NEVER || lane.crew.lanes().iter().any(covered) { NEVER } else { deadline }
}

fn sleep(lane: &'static Lane, now: u64) {
    let crew = lane.crew;
    let deadline = uncovered(lane);
    lane.sleeps_until.store(deadline, SeqCst);
    // A tick ends the sleep too, and spares the host a timer of its own.
    let worker = worker::current();
    let tick_comes_first =
        worker.tick_period_ns() == TICK_NS && !worker.is_tick_slack() && deadline > now + 2 * TICK_NS;
    let timeout_ns = (deadline != NEVER && !tick_comes_first).then(|| deadline.saturating_sub(clock::now()));
    let polls = crew.has_watches() && !crew.has_poller.swap(true, SeqCst);
    let state = if polls { POLLING } else { SLEEPING };
    let may_sleep = lane.fall_asleep(state);
    sharing::offer_cpu();
    let mut awake = || {
        lane.awaken(state);
        lane.sleeps_until.store(NEVER, SeqCst);
        if polls {
            crew.has_poller.store(false, SeqCst);
        }
    };
    if !may_sleep || crew.is_finished() {
        awake();
    } else if polls {
        settings().reactor.wait(crew, timeout_ns, &mut awake);
        lane.polled_at.store(clock::rough(), Relaxed);
    } else {
        futex::wait(&lane.state, SLEEPING, timeout_ns);
        awake();
    }
}
