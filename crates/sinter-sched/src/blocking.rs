//! Workers that are stuck in the host, and the spare ones that take their place.
//!
//! A worker makes host calls itself, and a guest's page fault stops it unannounced. Either way its run queue is marked as
//! blocked, and goes to a spare worker once it has work. The old worker is not asked and needs no warning: it finds the
//! state changed when it next looks, queues its thread, and is spare in its turn. If it returns before the new worker has
//! started, it keeps the queue.

use alloc::collections::BTreeMap;
use core::cell::Cell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::event::{Action, Actions, NEVER, Platform};
use super::runqueue::{RunQueue, State, Tenure};
use super::space::Space;
use super::tuning::SPARE_LINGER_NS;
use super::worker::Worker;

/// A space's workers that hold no run queue.
#[derive(Default)]
pub(super) struct Spares<P: Platform> {
    /// By address. The first is the one that is used, so that the others can retire.
    idle: BTreeMap<usize, &'static Worker<P>>,
    /// How many the driver has been told to start, that have not yet joined.
    starting: usize,
}

/// What a spare worker does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spare {
    /// It has been given a run queue, and [searches](Worker::search).
    Search,
    /// It sleeps on its futex until this time, and asks again.
    Sleep(u64),
    /// Its host thread ends.
    Retire,
}

impl<P: Platform> Space<P> {
    /// Forgets the workers of an earlier life, and expects the first of this one.
    pub(super) fn expect_first_worker(&self) {
        self.with_spares(|spares| *spares = Spares { starting: 1, ..Spares::default() });
    }

    fn with_spares<R>(&self, change: impl FnOnce(&mut Spares<P>) -> R) -> R {
        let mut spares = self.spares.lock();
        let result = change(&mut spares);
        self.has_spare.set(spares.starting != 0 || !spares.idle.is_empty());
        result
    }

    /// Whether a worker that blocks would hold up something, with no spare worker to take its place.
    #[inline(always)]
    pub fn lacks_spare(&self, is_host_call: bool) -> bool {
        // A page fault delays the thread's own signals on Linux too, but a call must end for them.
        let has_sources = || self.watches() != 0 || self.deadline() != NEVER || self.pod().has_device.is_set();
        !self.has_spare.is_set() && (!self.has_one_thread() || is_host_call && has_sources())
    }

    /// Has `start` start a host thread that [joins](Worker::join) the space, unless a spare worker is there or on its way.
    pub fn ensure_spare<E>(&self, start: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        let is_needed = self.with_spares(|spares| {
            let is_needed = spares.starting == 0 && spares.idle.is_empty();
            spares.starting += usize::from(is_needed);
            is_needed
        });
        if is_needed { start().inspect_err(|_| self.with_spares(|spares| spares.starting -= 1)) } else { Ok(()) }
    }

    /// Gives an idle spare worker the run queue that `choose` may have, which is in the state that it says.
    fn assign(
        &'static self,
        choose: impl FnOnce() -> Option<(&'static RunQueue<P>, Tenure)>,
        out: impl Actions<P>,
    ) -> Option<&'static Worker<P>> {
        let consequence = Cell::new(None);
        let worker = self.with_spares(|spares| {
            let spare = spares.idle.first_entry()?;
            let (queue, from) = choose()?;
            queue.change(from, spare.get().tenure(State::Searching), |it| consequence.set(Some(it))).then_some(())?;
            self.displaced.fetch_add(usize::from(queue.worker.get().is_some()), SeqCst);
            self.used.fetch_max(queue.index + 1, SeqCst);
            spare.get().replaces.set(queue.worker.get());
            queue.worker.set(Some(spare.get()));
            spare.get().queue.set(Some(queue));
            Some(spare.remove())
        });
        consequence.take().into_iter().for_each(out);
        worker
    }

    /// Puts one more run queue to use, and says whether it did.
    pub(super) fn add_queue(&'static self, out: impl Actions<P>) -> bool {
        let unused = || Some(self.used.load(Relaxed)).filter(|&used| used < self.pod().settings.workers);
        let fresh = || Some((self.queue(unused()?), Tenure::VACANT));
        let is_added = unused().is_some() && self.assign(fresh, out).inspect(|worker| worker.wake(out)).is_some();
        if is_added && self.has_poller() {
            // It may have fallen asleep believing that it is alone.
            out(Action::Ring(self));
        }
        is_added
    }

    /// Wakes every worker of a space that has finished.
    pub(super) fn dismiss_workers(&'static self, out: impl Actions<P>) {
        self.queues().for_each(|queue| _ = queue.wake_worker(out));
        self.with_spares(|spares| core::mem::take(&mut spares.idle)).into_values().for_each(|spare| spare.wake(out));
    }
}

impl<P: Platform> RunQueue<P> {
    fn if_blocked(&'static self) -> Option<(&'static Self, Tenure)> {
        Some((self, self.tenure())).filter(|(_, tenure)| tenure.state() == State::Blocked)
    }

    /// Gives it to a spare worker if it is blocked and one is idle. Says whether it did.
    pub(super) fn replace_worker(&'static self, out: impl Actions<P>) -> bool {
        self.space().assign(|| self.if_blocked(), out).inspect(|worker| worker.wake(out)).is_some()
    }
}

impl<P: Platform> Worker<P> {
    /// Says that it makes a host call, which may sleep. False if it is in one already, and then nothing else is to be done.
    #[inline(always)]
    pub fn enter_call(&self, out: impl Actions<P>) -> bool {
        if self.is_in_call() {
            return false;
        }
        self.queue.get().inspect(|queue| queue.flush_pending_before(0, out));
        self.progress.add(1);
        self.is_in_call.set(true);
        if self.has_alarm() {
            self.calls_under_alarm.add(1);
            if !self.has_alarm() {
                out(Action::SetAlarm(NEVER));
            }
        }
        true
    }

    /// Says that the call which it has entered is likely to sleep, so that nobody waits for the watchdog to see that.
    pub fn expect_to_block(&self, out: impl Actions<P>) {
        let Some(queue) = self.queue.get() else { return };
        if queue.change(self.tenure(State::Running), self.tenure(State::Blocked), out) {
            queue.flush_pending(out);
            let has_work = queue.has_threads() || !queue.space().has_one_thread();
            if !(has_work && queue.replace_worker(out)) {
                queue.space().pod().wake_watchdog(out);
            }
        }
    }

    /// Ends the call. False if the worker has lost its run queue, and so its thread must leave it.
    #[inline(always)]
    pub fn leave_call(&'static self, now: impl FnOnce() -> u64, out: impl Actions<P>) -> bool {
        self.is_in_call.clear();
        if self.alarm_at.is_set() && now() >= self.alarm_at.get() {
            out(Action::Preempt(self));
        }
        !self.is_blocked() || self.resume(out).is_some() || self.take_back(out)
    }

    /// Takes its run queue back from a spare worker that has yet to start, and says whether it did. The host has often put
    /// that one behind another worker, and would leave this one's CPU idle.
    #[cold]
    fn take_back(&'static self, out: impl Actions<P>) -> bool {
        let Some(queue) = self.queue.get() else { return false };
        let space = queue.space();
        let is_back = space.with_spares(|spares| {
            let replaces_it = |spare: &&Self| spare.replaces.get().is_some_and(|old| core::ptr::eq(old, self));
            let Some(spare) = queue.worker.get().filter(replaces_it) else { return false };
            // Both states are awake, so this gives no action.
            if !queue.change(spare.tenure(State::Searching), self.tenure(State::Running), out) {
                return false;
            }
            spare.queue.set(None);
            spares.idle.insert(core::ptr::from_ref(spare).addr(), spare);
            queue.worker.set(Some(self));
            space.displaced.fetch_sub(1, SeqCst);
            true
        });
        // Wakers have told nobody of their threads meanwhile.
        if is_back && queue.has_threads() && !space.add_worker(out) {
            queue.notify(out);
        }
        is_back
    }

    /// Whether its run queue has been marked as blocked, or has gone to another. Anyone may ask.
    #[inline(always)]
    pub fn is_blocked(&self) -> bool {
        self.awake_queue().is_none()
    }

    /// Whether it holds a run queue that is marked as blocked.
    pub fn holds_up_queue(&self) -> bool {
        self.queue_in(State::Blocked).is_some()
    }

    /// Its run queue, which is running again if it was blocked. `None` if that has gone to another.
    #[cold]
    pub(super) fn resume(&self, out: impl Actions<P>) -> Option<&'static RunQueue<P>> {
        let (queue, running) = (self.queue.get()?, self.tenure(State::Running));
        (queue.tenure() == running || queue.change(self.tenure(State::Blocked), running, out)).then_some(queue)
    }

    /// Becomes spare, if it had a run queue that has gone to another.
    pub(super) fn give_up_queue(&'static self, now: u64, out: impl Actions<P>) {
        if let Some(queue) = self.queue.get() {
            self.queue.set(None);
            queue.flush_pending(out);
            queue.space().displaced.fetch_sub(1, SeqCst);
            self.enlist(false, now, out);
        }
    }

    /// Lists it as spare. It takes a blocked run queue at once, if one has been waiting for a spare worker.
    pub(super) fn enlist(&'static self, is_new: bool, now: u64, out: impl Actions<P>) {
        let space = self.space();
        self.idle_since.set(now);
        self.futex.store(0, SeqCst);
        space.with_spares(|spares| {
            spares.starting -= usize::from(is_new);
            spares.idle.insert(core::ptr::from_ref(self).addr(), self);
        });
        let is_wanted =
            |queue: &RunQueue<P>| queue.worker.get().is_none() || !space.has_one_thread() || queue.has_threads();
        for queue in space.queues().filter(|queue| queue.state() == State::Blocked && is_wanted(queue)) {
            space
                .assign(|| queue.if_blocked(), out)
                .filter(|worker| !core::ptr::eq(*worker, self))
                .inspect(|worker| worker.wake(out));
        }
        if space.has_backlog() {
            space.add_worker(out);
        }
        // Its thread may have set a timer or a watch, or have been the last, since the others went to sleep.
        let is_news = || space.unwatched_deadline() != NEVER || space.needs_polling() || space.is_finished();
        if !is_new && is_news() && !space.queues().any(|queue| queue.wake_worker(out)) {
            space.pod().wake_watchdog(out);
        }
    }

    /// What it does as a spare worker. Unless it `may_retire`, it stays until the space has finished.
    pub fn spare(&'static self, may_retire: bool, now: u64) -> Spare {
        let (space, retires_at) =
            (self.space(), if may_retire { self.idle_since.get() + SPARE_LINGER_NS } else { NEVER });
        self.futex.store(0, SeqCst);
        space.with_spares(|spares| {
            if self.queue.get().is_some() {
                self.idle_since.set(now);
                self.replaces.set(None);
                Spare::Search
            } else if space.is_finished() || spares.idle.len() > 1 && now >= retires_at {
                spares.idle.remove(&core::ptr::from_ref(self).addr());
                Spare::Retire
            } else {
                Spare::Sleep(if spares.idle.len() > 1 { retires_at } else { NEVER })
            }
        })
    }
}
