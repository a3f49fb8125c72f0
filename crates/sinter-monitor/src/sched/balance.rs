//! Sharing several lanes evenly between programs that compute, however many threads each has.
//!
//! When a slice ends, the lane goes to the program that has lately had the least, on whichever lane its thread waits.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::worker::SLOW_TICK_NS;

use super::Fiber;
use super::lane::{Lane, RUNNING};
use super::queue::Ranked;
use super::thread::Thread;

/// Time that a program has had counts half as much after each 2^24 ns.
const EPOCH_BITS: u32 = 24;

/// The CPU time that a program has lately had: an epoch, above the microseconds as of then.
#[derive(Default)]
pub(super) struct Usage(AtomicU64);

fn decayed(word: u64, now: u64) -> u32 {
    let epochs = ((now >> EPOCH_BITS) as u32).wrapping_sub((word >> 32) as u32) as i32;
    // Another worker's clock may be just ahead.
    (word as u32).checked_shr(if epochs == -1 { 0 } else { epochs as u32 }).unwrap_or(0)
}

impl Usage {
    fn at(&self, now: u64) -> u32 {
        decayed(self.0.load(Relaxed), now)
    }

    fn add(&self, used_ns: u64, now: u64) {
        let sum =
            |word| now >> EPOCH_BITS << 32 | u64::from(decayed(word, now).saturating_add((used_ns / 1000) as u32));
        self.0.update(Relaxed, Relaxed, sum);
    }
}

fn others(lane: &Lane) -> impl Iterator<Item = &'static Lane> {
    lane.crew.lanes().iter().filter(|other| other.index != lane.index && other.state.load(Relaxed) == RUNNING)
}

/// Whether threads wait on another lane, so that this one must keep ticking.
pub(super) fn is_wanted(lane: &Lane) -> bool {
    others(lane).any(|other| other.len() != 0)
}

/// For a thread that has computed to the end of its slice, on a lane where no woken thread waits. Unless the lane is
/// left to its own order, this starts a new slice. It returns true if that is for another thread, which now goes next.
pub(super) fn pass_slice(lane: &Lane, thread: &Thread, now: u64) -> bool {
    let (rank, own) = (thread.standing.rank(), thread.standing.usage());
    let since = thread.running_since.load(Relaxed).max(lane.slice_start.load(Relaxed));
    own.add(now.saturating_sub(since).min(SLOW_TICK_NS), now);
    if others(lane).next().is_none() || !lane.with_queue(|queue| queue.has_only(rank)) {
        return false;
    }
    if lane.len() != 0 {
        let workers = others(lane).filter_map(|other| other.worker.get());
        workers
            .filter(|worker| !(1..=SLOW_TICK_NS).contains(&worker.tick_period_ns()))
            .for_each(|worker| worker.kick());
    }
    // Within a program, the thread that has waited longest goes first.
    let claim = |fiber: &Fiber| {
        let thread = fiber.payload();
        (!fiber.was_woken()).then(|| (thread.standing.usage().at(now), thread.last_turn.load(Relaxed)))
    };
    let strongest = |lane: &Lane| lane.with_queue(|queue| queue.least(rank, claim).map(|(claim, _)| claim));
    let lanes = lane.crew.lanes().iter().filter(|lane| lane.len() != 0);
    let found = lanes.filter_map(|lane| Some((strongest(lane)?, lane))).min_by_key(|(claim, _)| *claim);
    let taken = found.filter(|((used, _), _)| *used <= own.at(now)).and_then(|(_, from)| {
        from.with_queue(|queue| queue.least(rank, claim).and_then(|(_, place)| queue.take_from(rank, place)))
    });
    lane.slice_start.store(now, Relaxed);
    taken.map(|fiber| lane.with_queue(|queue| queue.hand_over(fiber))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_halves_with_each_epoch() {
        let (usage, epoch) = (Usage::default(), |count: u64| (1_000_000 + count) << EPOCH_BITS);
        usage.add(4_000_000, epoch(1));
        usage.add(4_000_000, epoch(2));
        assert_eq!([1, 2, 3, 40].map(|count| usage.at(epoch(count))), [6000, 6000, 3000, 0]);
    }
}
