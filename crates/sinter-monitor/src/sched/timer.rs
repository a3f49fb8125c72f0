//! Timers on the monotonic clock. Each waits in the scheduler of the worker that last set it.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_machine::Lock;
use sinter_machine::clock::{self, ROUGHNESS_NS};
use sinter_sched::NEVER;

use super::worker::{self, perform};
use super::{Scheduler, Space};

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
    /// The scheduler in whose list the entry is.
    place: Lock<Option<&'static Scheduler>>,
    /// Written under `place`.
    deadline: AtomicU64,
}

/// A one-shot timer. Dropping it cancels it.
pub struct Timer(Arc<Entry>);

/// A scheduler's timers.
#[derive(Default)]
pub(super) struct Timers(Lock<List>);

/// By deadline and address.
type List = BTreeMap<(u64, usize), Arc<Entry>>;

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

/// Moves an entry to the caller's scheduler, with the deadline that `choose` makes of its present one. False if it declines.
fn reschedule(entry: &Arc<Entry>, choose: impl FnOnce(u64) -> Option<u64>) -> bool {
    let address = Arc::as_ptr(entry) as usize;
    let mut place = entry.place.lock();
    let present = entry.deadline.load(Relaxed);
    let Some(deadline) = choose(present) else { return false };
    if let Some(scheduler) = place.take() {
        change(scheduler, |list| _ = list.remove(&(present, address)));
    }
    entry.deadline.store(deadline, SeqCst);
    if let Some(worker) = worker::current().filter(|_| deadline != NEVER) {
        let space = worker.space();
        *place = Some(&space.driver);
        change(&space.driver, |list| _ = list.insert((deadline, address), entry.clone()));
        drop(place);
        if space.deadline() == deadline && !is_for_wait(entry) {
            worker.replan(perform);
        }
    }
    true
}

/// Whether it is the timer of the running thread, which is about to leave its worker.
fn is_for_wait(entry: &Arc<Entry>) -> bool {
    super::with_current(|thread| thread.is_some_and(|thread| Arc::ptr_eq(&thread.timer.0, entry)))
}

fn change(scheduler: &Scheduler, change: impl FnOnce(&mut List)) {
    let mut list = scheduler.timers.0.lock();
    change(&mut list);
    scheduler.space().set_deadline(list.first_key_value().map_or(NEVER, |(key, _)| key.0));
}

impl Timers {
    fn first(&self) -> Option<(u64, Arc<Entry>)> {
        self.0.lock().first_key_value().map(|(key, entry)| (key.0, entry.clone()))
    }

    #[inline(always)]
    pub(super) fn fire_due(&self, space: &Space, rough_now: u64) {
        if rough_now + ROUGHNESS_NS >= space.deadline() {
            self.fire(clock::now());
        }
    }

    #[inline(never)]
    fn fire(&self, now: u64) {
        // A timer that is set again for a time already past waits for the next round.
        let round = self.0.lock().len();
        for (_, entry) in core::iter::from_fn(|| self.first()).take_while(|(deadline, _)| *deadline <= now).take(round)
        {
            if reschedule(&entry, |deadline| (deadline <= now).then_some(NEVER))
                && let Some(owner) = entry.owner.upgrade()
            {
                owner.expire(now);
            }
        }
    }

    /// Moves every timer to the caller's scheduler.
    pub(super) fn hand_over(&self) {
        while let Some((_, entry)) = self.first() {
            reschedule(&entry, Some);
        }
    }
}
