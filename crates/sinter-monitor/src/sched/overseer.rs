//! One host thread for the whole pod, in the place of a tick and a sentinel in each space that has only one thread.
//!
//! A server with a process for each connection has many such spaces, and each is awake for microseconds at a time. While
//! its thread runs, nothing else there needs the worker soon. So the lane becomes the overseer's ward, and is kicked and
//! given a sentinel only if it stays awake. The overseer is a spare worker of any space, and is on duty only under load.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use sinter_machine::sys::futex;
use sinter_machine::worker::SLOW_TICK_NS;
use sinter_machine::{Lock, clock};

use super::crew::Crew;
use super::lane::{Lane, RUNNING};
use super::spare::{self, Job};
use super::standing::is_mixed;
use super::{device, pace};

/// A ward that has been awake for this long at one of the overseer's rounds looks after itself again.
/// It is long enough for the host to have run others in between.
const AWAKE_NS: u64 = 2 * SLOW_TICK_NS;
/// A timer that is nearer than this could fall due before then.
const NEAR_NS: u64 = 2 * AWAKE_NS;
/// The overseer is called when it has been missed this often, with no gap as long as one of its rounds.
const MISSES: u32 = 64;

/// One more than the id of the overseer's crew, or 0 if there is none. It sleeps on this.
static POST: AtomicU32 = AtomicU32::new(0);
/// Every lane that has been a ward since it came on duty.
static WARDS: Lock<Vec<&'static Lane>> = Lock::new(Vec::new());
static WAS_USEFUL: AtomicBool = AtomicBool::new(false);
/// These two are hints, so races do not matter.
static MISSED_AT: AtomicU64 = AtomicU64::new(0);
static MISSED: AtomicU32 = AtomicU32::new(0);

fn badge(crew: &Crew) -> u32 {
    crew.id() as u32 + 1
}

/// Whether the lane's thread is all that its space has to run, now and for the next few milliseconds.
#[inline]
pub(super) fn is_alone(lane: &Lane, now: u64) -> bool {
    lane.crew.has_one_thread() && lane.crew.timers.next() > now + NEAR_NS && !device::exists() && !is_mixed()
}

/// Whether the lane would be a ward when it next runs its thread.
#[inline]
pub(super) fn would_take(lane: &Lane, now: u64) -> bool {
    POST.load(Relaxed) != 0 && is_alone(lane, now)
}

/// Whether another worker's lane is a ward, or will be one when it wakes.
pub(super) fn answers_for(lane: &Lane, now: u64) -> bool {
    would_take(lane, now) && (lane.ward_since.load(Relaxed) != 0 || lane.state.load(Relaxed) != RUNNING)
}

/// Whether the caller's lane is a ward, and may stay one.
#[inline]
pub(super) fn has(lane: &Lane) -> bool {
    let since = lane.ward_since.load(Relaxed);
    since != 0 && is_alone(lane, since)
}

/// Makes the caller's lane a ward until it [leaves](let_go), if it can be one. Says whether it is.
pub(super) fn take(lane: &'static Lane, now: u64) -> bool {
    if !is_alone(lane, now) {
        return false;
    }
    if POST.load(Relaxed) == 0 {
        note_miss(lane.crew, now);
        return false;
    }
    if lane.ward_since.load(Relaxed) == 0 {
        lane.ward_since.store(now, SeqCst);
    }
    if !lane.is_listed_as_ward.load(SeqCst) {
        let mut wards = WARDS.lock();
        wards.push(lane);
        lane.is_listed_as_ward.store(true, SeqCst);
    }
    if !WAS_USEFUL.load(Relaxed) {
        WAS_USEFUL.store(true, Relaxed);
    }
    // An overseer that gives up its post after this look finds the lane in the list.
    let is_taken = POST.load(SeqCst) != 0;
    if !is_taken {
        let_go(lane);
    }
    is_taken
}

/// Ends the wardship of the caller's lane, which is about to sleep or has a tick of its own.
#[inline]
pub(super) fn let_go(lane: &Lane) {
    lane.ward_since.store(0, Relaxed);
}

fn note_miss(crew: &'static Crew, now: u64) {
    let missed = if now < MISSED_AT.load(Relaxed) + SLOW_TICK_NS { MISSED.load(Relaxed) + 1 } else { 0 };
    MISSED_AT.store(now, Relaxed);
    MISSED.store(missed % MISSES, Relaxed);
    if missed == MISSES
        && POST.compare_exchange(0, badge(crew), SeqCst, SeqCst).is_ok()
        && spare::hire(crew, Job::Overseer).is_err()
    {
        // Without a host thread to spare, each lane goes on looking after itself.
        vacate(crew);
    }
}

/// Does the overseer's rounds, until one finds that no lane has been a ward since the last.
pub(super) fn serve(crew: &'static Crew) {
    WAS_USEFUL.store(true, Relaxed);
    while POST.load(SeqCst) == badge(crew) && WAS_USEFUL.swap(false, Relaxed) {
        let least_ns = SLOW_TICK_NS / 2;
        futex::wait(&POST, badge(crew), Some(least_ns + pace::until_kernel_tick(clock::rough() + least_ns)));
        let (now, wards) = (clock::rough(), WARDS.lock().clone());
        wards.into_iter().filter(|lane| lane.ward_since.load(Relaxed) + AWAKE_NS < now).for_each(hand_back);
    }
    vacate(crew);
}

/// Has a lane look after itself again, if it is a ward.
fn hand_back(lane: &'static Lane) {
    if lane.ward_since.load(SeqCst) != 0 && lane.ward_since.swap(0, SeqCst) != 0 {
        lane.worker.get().inspect(|worker| worker.kick());
        spare::post_idle_spare(lane.crew);
    }
}

/// Ends the overseer's duty if it is in `crew`, whose host threads are about to end or have ended.
pub(super) fn vacate(crew: &Crew) {
    if POST.load(SeqCst) != badge(crew) {
        return;
    }
    let mut wards = WARDS.lock();
    if POST.compare_exchange(badge(crew), 0, SeqCst, SeqCst).is_ok() {
        futex::wake(&POST, i32::MAX as u32);
        for lane in wards.drain(..) {
            lane.is_listed_as_ward.store(false, SeqCst);
            hand_back(lane);
        }
    }
}
