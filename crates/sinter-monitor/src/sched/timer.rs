//! Timers on the monotonic clock. Each waits in the crew of the worker that last set it.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::Lock;
use sinter_machine::clock::{self, ROUGHNESS_NS};

use super::crew::Crew;
use super::lane::{self, RUNNING};
use super::thread::NEVER;
use super::tick;

/// A time that is not before [`now`](super::now) and at most microseconds after it, for half the cost. For the start of a
/// timeout.
#[inline]
pub fn soon() -> u64 {
    clock::rough() + ROUGHNESS_NS
}

/// What a timer does.
pub trait Expire: Send + Sync {
    /// Runs once the deadline has passed, on any stack and with no lock held. It must not wait. It can race with a
    /// change of the timer, so it checks its own state against `now`.
    fn expire(&self, now: u64);
}

struct Entry {
    owner: Weak<dyn Expire>,
    /// The crew in whose list the entry is.
    place: Lock<Option<&'static Crew>>,
    /// Written under `place`.
    deadline: AtomicU64,
}

/// A one-shot timer. Dropping it cancels it.
pub struct Timer(Arc<Entry>);

/// A crew's timers.
pub(super) struct Timers {
    /// By deadline and address.
    list: Lock<BTreeMap<(u64, usize), Arc<Entry>>>,
    /// The first deadline. Written under `list`.
    next: AtomicU64,
}

impl Timer {
    /// A timer that is not set.
    pub fn new(owner: Weak<dyn Expire>) -> Self {
        Self(Arc::new(Entry { owner, place: Lock::new(None), deadline: AtomicU64::new(NEVER) }))
    }

    /// Sets the timer to a time of [`now`](super::now)'s clock.
    pub fn set(&self, deadline: u64) {
        reschedule(&self.0, |_| Some(deadline));
    }

    /// Sets the timer, unless it is set to expire by then already. That case takes no lock.
    #[inline]
    pub fn set_no_later_than(&self, deadline: u64) {
        if self.0.deadline.load(SeqCst) > deadline {
            reschedule(&self.0, |present| (present > deadline).then_some(deadline));
        }
    }

    /// Unsets the timer.
    pub fn cancel(&self) {
        if self.0.deadline.load(SeqCst) != NEVER {
            self.set(NEVER);
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// Moves an entry to the caller's crew, with the deadline that `choose` makes of its present one. False if it declines.
fn reschedule(entry: &Arc<Entry>, choose: impl FnOnce(u64) -> Option<u64>) -> bool {
    let address = Arc::as_ptr(entry) as usize;
    let mut place = entry.place.lock();
    let present = entry.deadline.load(Relaxed);
    let Some(deadline) = choose(present) else { return false };
    if let Some(crew) = place.take() {
        crew.timers.change(|list| _ = list.remove(&(present, address)));
    }
    entry.deadline.store(deadline, SeqCst);
    if let Some(lane) = lane::current().filter(|_| deadline != NEVER) {
        *place = Some(lane.crew);
        lane.crew.timers.change(|list| _ = list.insert((deadline, address), entry.clone()));
        drop(place);
        if lane.state.load(Relaxed) == RUNNING {
            tick::ensure_unless_ward(lane);
        }
    }
    true
}

impl Timers {
    pub(super) fn new() -> Self {
        Self { list: Lock::default(), next: AtomicU64::new(NEVER) }
    }

    #[inline]
    pub(super) fn next(&self) -> u64 {
        self.next.load(Relaxed)
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<(u64, usize), Arc<Entry>>)) {
        let mut list = self.list.lock();
        change(&mut list);
        self.next.store(list.first_key_value().map_or(NEVER, |(key, _)| key.0), Relaxed);
    }

    fn first(&self) -> Option<(u64, Arc<Entry>)> {
        self.list.lock().first_key_value().map(|(key, entry)| (key.0, entry.clone()))
    }

    #[inline]
    pub(super) fn fire_due(&self, rough_now: u64) {
        if rough_now + ROUGHNESS_NS >= self.next() {
            self.fire(clock::now());
        }
    }

    #[inline(never)]
    fn fire(&self, now: u64) {
        // A timer that is set again for a time already past waits for the next round.
        let round = self.list.lock().len();
        for (_, entry) in core::iter::from_fn(|| self.first()).take_while(|(deadline, _)| *deadline <= now).take(round)
        {
            if reschedule(&entry, |deadline| (deadline <= now).then_some(NEVER))
                && let Some(owner) = entry.owner.upgrade()
            {
                owner.expire(now);
            }
        }
    }

    /// Moves every timer to the caller's crew.
    pub(super) fn hand_over(&self) {
        while let Some((_, entry)) = self.first() {
            reschedule(&entry, Some);
        }
    }
}
