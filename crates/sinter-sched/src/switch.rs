//! Going from one thread to the next.

use super::event::{Actions, Platform};
use super::priority::{Entity, NORMAL, VIRTUAL_SLICE};
use super::runqueue::{RunQueue, State};
use super::tuning::{COMPUTING_NS, PENDING_NS, POLL_NS, PROGRESS_NS, RUNS_ON_NS};
use super::worker::Worker;

impl<P: Platform> Worker<P> {
    /// Learns from the run of a thread that leaves the worker, and has been [charged](Worker::charge).
    #[inline(always)]
    pub fn end_run(&self, leaving: &Entity<P>, waits: bool, now: u64) {
        let run_ns = now.saturating_sub(self.run_start.get());
        self.grace_until.clear();
        if waits && run_ns < COMPUTING_NS {
            leaving.computes.clear();
        }
        if waits || run_ns > PROGRESS_NS && !self.is_cut_short.is_set() {
            leaving.starves_at.clear();
        }
        self.is_cut_short.clear();
        if let Some(queue) = self.queue.get().filter(|queue| queue.woke_at.is_set()) {
            let ran_on = now > queue.woke_at.get() + RUNS_ON_NS;
            leaving.runs_on.set(if ran_on { 2 } else { leaving.runs_on.get().saturating_sub(1) });
            queue.woke_at.clear();
        }
    }

    /// Says that the last thread was woken as it left, so the new one may be preempted before it reaches guest code.
    pub fn note_early_wake_up(&self) {
        self.is_cut_short.set(true);
    }

    /// Whether a thread waits for this worker.
    #[inline(always)]
    pub fn has_waiting(&self) -> bool {
        self.queue.get().is_some_and(|queue| queue.len() != 0 || !queue.space().fair.seems_empty())
    }

    /// Whether a worker that keeps switching should poll for host events now.
    #[inline(always)]
    pub fn is_poll_due(&self, now: u64) -> bool {
        now > self.polled_at.get() + POLL_NS
    }

    /// Notes that it polls for host events. It sends the wake-ups that have been pending for long.
    pub fn note_poll(&self, now: u64, out: impl Actions<P>) {
        self.polled_at.set(now);
        self.queue.get().inspect(|queue| queue.flush_pending_before(now.saturating_sub(PENDING_NS), out));
    }

    /// Takes the thread to switch to, and begins its run. With `None` the worker must [search](Worker::search).
    #[inline(always)]
    pub fn next(&'static self, now: u64, out: impl Actions<P>) -> Option<P::Thread> {
        let queue = self.queue_in(State::Running)?;
        let next = self.pick(queue, now)?;
        self.begin_run(queue, P::entity(&next), now, out);
        Some(next)
    }

    #[inline(always)]
    pub(super) fn pick(&self, queue: &'static RunQueue<P>, now: u64) -> Option<P::Thread> {
        let woken = if queue.len() != 0 { queue.with_woken(|woken| woken.pop(now)) } else { None };
        if queue.space().fair.seems_empty() && !queue.space().pod().has_weights.is_set() {
            return woken;
        }
        self.pick_fairly(queue, woken, now)
    }

    /// A woken thread that has had more than its due moves to the fair queue.
    #[inline(never)]
    fn pick_fairly(&self, queue: &'static RunQueue<P>, mut woken: Option<P::Thread>, now: u64) -> Option<P::Thread> {
        let fair = &queue.space().fair;
        while let Some(thread) = woken {
            let entity = P::entity(&thread);
            let must_yield = fair.goes_before(entity) || fair.relief_at() <= now;
            let is_ahead = || queue.len() != 0 && entity.vruntime.get() > fair.floor(NORMAL) + VIRTUAL_SLICE;
            if !(must_yield || queue.space().pod().has_weights.is_set() && is_ahead()) {
                return Some(thread);
            }
            fair.push(thread, now);
            woken = if must_yield { None } else { queue.with_woken(|woken| woken.pop(now)) };
        }
        let is_spare_time = fair.top_rank()? < NORMAL && fair.relief_at() > now;
        if let Some(thread) = is_spare_time.then(|| queue.steal(now)).flatten() {
            return Some(thread);
        }
        let (thread, has_starved) = fair.pop(now)?;
        self.grace_until.set(if has_starved { now + COMPUTING_NS } else { 0 });
        Some(thread)
    }

    #[inline(always)]
    pub(super) fn begin_run(
        &'static self,
        queue: &'static RunQueue<P>,
        next: &Entity<P>,
        now: u64,
        out: impl Actions<P>,
    ) {
        self.run_start.set(now);
        self.ledger.charged_at.set(now);
        queue.has_newcomer.clear();
        next.last_queue.set(queue.index as u64);
        queue.describe(next);
        if next.computes.is_set() || queue.space().pod().has_ranks() {
            self.plan(queue, next, now, out);
        }
    }

    /// Queues a thread that has left this worker without waiting.
    pub fn requeue(&'static self, thread: P::Thread, now: u64, out: impl Actions<P>) {
        let is_here = P::entity(&thread).space().is_some_and(|space| core::ptr::eq(space, self.space()));
        match self.queue.get().filter(|_| is_here) {
            Some(queue) => {
                queue.space().fair.push(thread, now);
                // The worker looks at the fair queue before it sleeps, unless it has been replaced.
                if self.is_blocked() {
                    queue.notify(out);
                }
            }
            None => self.wake_thread(thread, None, || now, out),
        }
    }

    /// Says that the running thread yields, and returns whether an equal or better one waits to take its place.
    pub fn yield_turn(&self, running: &Entity<P>, out: impl Actions<P>) -> bool {
        self.queue.get().inspect(|queue| queue.flush_pending(out));
        let (fair, rank) = (&self.space().fair, running.rank());
        // Threads that yield to each other soon fall behind the one that they are waiting for.
        running.vruntime.set(running.vruntime_above(fair.floor(rank)) + VIRTUAL_SLICE / 64);
        self.queue.get().and_then(RunQueue::top_rank) >= Some(rank)
    }
}

impl<P: Platform> RunQueue<P> {
    /// Tells wakers and the watchdog what its worker runs.
    #[inline(always)]
    pub(super) fn describe(&self, running: &Entity<P>) {
        self.rank.set(running.rank() as u64);
        self.strength.set(running.strength());
        self.computes.set(running.computes.get());
    }

    /// The highest rank that waits for its worker.
    pub(super) fn top_rank(&self) -> Option<usize> {
        self.space().fair.top_rank().max((self.len() != 0).then_some(NORMAL))
    }

    /// Whether the running thread may have to leave for a woken one of this rank.
    #[inline(always)]
    pub(super) fn gives_way_to(&self, rank: usize) -> bool {
        self.rank.get() < rank as u64 + self.computes.get()
    }

    /// Whether it may have to leave for any.
    pub(super) fn gives_way(&self) -> bool {
        self.computes.is_set() || self.space().pod().can_outrank(self.rank.get() as usize)
    }
}
