//! Where a woken thread goes, and who is told.
//!
//! Most threads wait right after they wake another, so the woken one stays with the waker's worker and no other is
//! disturbed. Another worker is woken when work piles up, or when the waker has lately kept running.

use core::sync::atomic::Ordering::Relaxed;

use super::event::{Action, Actions, Platform};
use super::priority::{Entity, NORMAL};
use super::runqueue::{RunQueue, State};
use super::space::Space;
use super::tuning::RUNS_ON_NS;
use super::worker::Worker;

impl<P: Platform> Worker<P> {
    /// Queues a thread that has become runnable. `waker` is the running thread, if there is one. The time is not always
    /// needed, and costs a tenth of a hand-over.
    #[inline(always)]
    pub fn wake_thread(
        &'static self,
        thread: P::Thread,
        waker: Option<&Entity<P>>,
        now: impl Fn() -> u64,
        out: impl Actions<P>,
    ) {
        let entity = P::entity(&thread);
        let Some(space) = entity.space() else { return };
        let here = self.queue.get().filter(|queue| core::ptr::eq(queue.space(), space) && entity.rank() == NORMAL);
        let Some(queue) = here else { return self.send(thread, space, waker, now(), out) };
        if self.is_ticking.is_set() {
            queue.add_newcomer(thread);
        } else {
            queue.with_woken(|woken| woken.hand_over(thread));
        }
        let tenure = queue.tenure();
        if tenure == self.tenure(State::Running) {
            let has_cpus = space.pod().settings.cpus > 1;
            let has_help = has_cpus && (queue.waker_runs_on(waker, now()) || queue.len() > 1) && queue.get_help(out);
            if !has_help && queue.rank.get() < NORMAL as u64 && !self.is_ticking.is_set() {
                out(Action::Preempt(self));
            }
        } else if tenure != self.tenure(State::Searching) {
            queue.notify(out);
        }
    }

    /// Puts off ringing for another monitor, as long as it would put off telling another space.
    pub fn defer_ring(&self, now: u64, out: impl Actions<P>) {
        let Some(queue) = self.queue_in(State::Running).filter(|queue| queue.rank.get() >= NORMAL as u64) else {
            return out(Action::RingPeers(self.space()));
        };
        let _pending = queue.pending.lock();
        queue.owes_ring.set(true);
        if !queue.pending_since.is_set() {
            queue.pending_since.set(now);
        }
    }

    /// Queues a thread that cannot simply run next on this worker.
    #[inline(never)]
    fn send(
        &'static self,
        thread: P::Thread,
        space: &'static Space<P>,
        waker: Option<&Entity<P>>,
        now: u64,
        out: impl Actions<P>,
    ) {
        let (rank, here) = (P::entity(&thread).rank(), self.awake_queue());
        let runs_on = space.pod().settings.cpus > 1 && here.is_some_and(|here| here.waker_runs_on(waker, now));
        let target = space.enqueue(thread, here.filter(|here| core::ptr::eq(here.space(), space) && !runs_on), now);
        if runs_on && rank != NORMAL && target.state() == State::Running {
            space.add_worker(out);
        }
        // Telling a worker takes a host call, so one serves all that the waker sends before it waits. That is only for a
        // waker that is likely to wait soon, and is not holding up its betters.
        let may_wait = |here: &&RunQueue<P>| {
            !runs_on
                && (here.state() == State::Searching || here.rank.get() >= rank as u64)
                && !core::ptr::eq(here.space(), space)
        };
        match here.filter(may_wait) {
            Some(here) if target.state() != State::Running => here.defer(target, now),
            _ => target.notify(out),
        }
    }
}

impl<P: Platform> Space<P> {
    /// Queues a thread from a host thread that is no worker.
    pub fn wake_from_outside(thread: P::Thread, now: u64, out: impl Actions<P>) {
        if let Some(space) = P::entity(&thread).space() {
            space.enqueue(thread, None, now).notify(out);
        }
    }

    /// Queues a thread for `chosen`, or else for the best run queue. Returns that queue, which has yet to be told.
    fn enqueue(
        &'static self,
        thread: P::Thread,
        chosen: Option<&'static RunQueue<P>>,
        now: u64,
    ) -> &'static RunQueue<P> {
        let entity = P::entity(&thread);
        let target = chosen.unwrap_or_else(|| self.best_queue(self.queue(entity.last_queue.get() as usize)));
        if entity.rank() == NORMAL {
            target.add_newcomer(thread);
        } else {
            self.fair.push(thread, now);
        }
        target
    }

    /// The run queue whose worker could start on a thread soonest, and of equals `last`.
    fn best_queue(&'static self, last: &'static RunQueue<P>) -> &'static RunQueue<P> {
        let delay = |queue: &&RunQueue<P>| match queue.state() {
            State::Searching => (0, 0, false),
            State::Sleeping => (1, 0, false),
            State::Polling => (2, 0, false),
            State::Running => (3, queue.rank.get(), !queue.computes.is_set()),
            State::Blocked | State::Vacant => (4, 0, false),
        };
        [last].into_iter().chain(self.queues()).min_by_key(delay).unwrap_or(last)
    }

    /// Whether more threads wait than its workers are about to switch to.
    pub(super) fn has_backlog(&'static self) -> bool {
        !self.fair.seems_empty() || self.queues().any(|queue| queue.len() > 1)
    }

    /// Gets one more worker to look for threads, if none is looking and a CPU is free. Says whether it did.
    pub(super) fn add_worker(&'static self, out: impl Actions<P>) -> bool {
        // One thread has no use for two workers.
        if self.searchers.load(Relaxed) != 0 || self.has_one_thread() || !self.pod().has_free_cpu() {
            return false;
        }
        let in_state = |state| self.queues().filter(move |queue| queue.state() == state);
        in_state(State::Sleeping).chain(in_state(State::Polling)).any(|queue| queue.wake_worker(out))
            || in_state(State::Blocked).any(|queue| queue.replace_worker(out))
            || self.add_queue(out)
    }
}

impl<P: Platform> RunQueue<P> {
    /// Notes that the running thread has woken another, and guesses whether it will keep its CPU for long.
    fn waker_runs_on(&self, waker: Option<&Entity<P>>, now: u64) -> bool {
        let Some(waker) = waker else { return false };
        if !self.woke_at.is_set() {
            self.woke_at.set(now);
        }
        now > self.woke_at.get() + RUNS_ON_NS || waker.runs_on.is_set()
    }

    /// Finds another worker for one of its threads: one with a CPU of its own, or one that runs batch work.
    #[inline(never)]
    fn get_help(&self, out: impl Actions<P>) -> bool {
        let (space, is_batch) =
            (self.space(), |queue: &&Self| queue.state() == State::Running && queue.rank.get() < NORMAL as u64);
        if space.add_worker(out) {
            return true;
        }
        let has_batch = space.pod().has_ranks() && self.rank.get() >= NORMAL as u64;
        let Some(helper) = has_batch.then(|| space.queues().filter(is_batch).find(|it| it.len() == 0)).flatten() else {
            return false;
        };
        let thread = self.with_woken(|woken| woken.line.pop_front().or_else(|| woken.next.take()));
        helper.with_woken(|woken| woken.line.extend(thread));
        helper.notify(out);
        true
    }

    /// Makes sure that some worker will see the threads that have been queued for this one.
    pub(super) fn notify(&'static self, out: impl Actions<P>) {
        loop {
            match self.state() {
                State::Sleeping | State::Polling if !self.wake_worker(out) => continue,
                // With no spare worker at hand, the one that is starting sees the threads, or else the watchdog does.
                State::Blocked if !self.replace_worker(out) => self.space().pod().wake_watchdog(out),
                State::Running if self.top_rank().is_some_and(|rank| self.gives_way_to(rank)) => {
                    self.worker.get().inspect(|worker| out(Action::Preempt(worker)));
                }
                _ => {}
            }
            return;
        }
    }

    /// Wakes its worker if that sleeps, and says whether it did.
    pub(super) fn wake_worker(&self, out: impl Actions<P>) -> bool {
        let tenure = self.tenure();
        let (state, worker) = (tenure.state(), self.worker.get());
        if !matches!(state, State::Sleeping | State::Polling)
            || !self.change(tenure, tenure.with(State::Searching), out)
        {
            return false;
        }
        match worker {
            Some(worker) if state == State::Sleeping => worker.wake(out),
            _ => out(Action::Ring(self.space())),
        }
        true
    }

    fn defer(&self, target: &'static Self, now: u64) {
        let mut pending = self.pending.lock();
        if !pending.last().is_some_and(|&last| core::ptr::eq(last, target)) {
            pending.push(target);
        }
        if !self.pending_since.is_set() {
            self.pending_since.set(now);
        }
    }

    /// Tells the run queues that were given threads from here.
    #[inline(always)]
    pub(super) fn flush_pending(&self, out: impl Actions<P>) {
        while self.pending_since.is_set() {
            self.flush_one(out);
        }
    }

    /// The same, if a CPU is free for them or they have waited since before `time`. Otherwise the host would switch to
    /// each as it is told, and cut the waker's batch short.
    #[inline(always)]
    pub(super) fn flush_pending_before(&self, time: u64, out: impl Actions<P>) {
        let since = self.pending_since.get();
        if since != 0 && (since < time || self.space().pod().has_free_cpu()) {
            self.flush_pending(out);
        }
    }

    #[inline(never)]
    fn flush_one(&self, out: impl Actions<P>) {
        let mut pending = self.pending.lock();
        let (target, owes_ring) = (pending.pop(), self.owes_ring.is_set());
        self.owes_ring.clear();
        if pending.is_empty() {
            self.pending_since.clear();
        }
        drop(pending);
        if owes_ring {
            out(Action::RingPeers(self.space()));
        }
        if let Some(target) = target.filter(|target| target.len() != 0 || !target.space().fair.seems_empty()) {
            target.notify(out);
        }
    }
}
