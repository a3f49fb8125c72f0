//! What a busy worker does about everything that is not its thread.
//!
//! The tick counts the worker's CPU time, so it is never set or stopped: it does not come while the worker sleeps, and it
//! interrupts no host call. What cannot wait for it gets an alarm, which only [`Worker::plan`] sets.

use core::sync::atomic::Ordering::SeqCst;

use super::event::{Action, Actions, NEVER, Platform};
use super::priority::{Entity, NORMAL, VIRTUAL_SLICE};
use super::runqueue::{RunQueue, State};
use super::space::Space;
use super::tuning::{
    ALARM_HORIZON_NS, ASIDE_NS, BLIND_TICKS, CLASS_RATIO, COMPUTING_NS, MOST_ALARM_DELAY_NS, NEAREST_ALARM_NS,
    PROGRESS_NS, RUNS_ON_NS, SLICE_NS, YIELDING_NS,
};
use super::worker::Worker;

/// What becomes of the running thread at a tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It runs on.
    Continue,
    /// The same, once the worker has offered its CPU to the host.
    Yield,
    /// It leaves the worker, and is [queued again](Worker::requeue).
    Preempt,
    /// It waits until this time, and then ticks again.
    Hold(u64),
}

impl<P: Platform> Worker<P> {
    /// Begins a tick, which is whatever has interrupted the running thread. The driver then waits for the time that this
    /// returns, which is at most microseconds away, fires timers, polls, and calls [`Worker::finish_tick`].
    pub fn tick(&self, running: &Entity<P>, now: u64, cpu_clock: u64, out: impl Actions<P>) -> u64 {
        let (space, (used_ns, lost_ns)) = (self.space(), self.charge_exactly(running, now, cpu_clock));
        self.progress.add(1);
        self.is_ticking.set(true);
        self.resume(out);
        space.fair.raise_floor(running);
        running.blind_ticks.add(1);
        if now > self.run_start.get() + COMPUTING_NS {
            running.computes.set(true);
        }
        if used_ns > COMPUTING_NS / 2 && lost_ns > used_ns / 4 && Self::has_stronger_rival(space, running) {
            // The host has shared the CPU evenly. This much more for the rival makes it by weight.
            let ratio_ns = used_ns * space.pod().strongest.get() / running.strength();
            running.aside_until.set(now + ratio_ns.min(2 * CLASS_RATIO * SLICE_NS).saturating_sub(lost_ns));
        }
        let (alarm_at, usual_ns) = (self.alarm_at.get(), space.pod().alarm_delay_ns.get());
        if let Some(delay_ns) = now.checked_sub(alarm_at) {
            if self.has_alarm() && delay_ns < MOST_ALARM_DELAY_NS && self.run_start.get() < alarm_at {
                space.pod().alarm_delay_ns.set(toward_median(usual_ns, delay_ns));
            }
            self.alarm_at.clear();
        }
        // The alarm is set early by its usual delay, so the worker waits out the rest.
        if self.awaits_timer(running, now) { space.deadline() } else { now }
    }

    /// Whether a timer, which may wake a better thread, is due before the running one could be interrupted again.
    fn awaits_timer(&self, running: &Entity<P>, now: u64) -> bool {
        let (space, pod) = (self.space(), self.space().pod());
        pod.can_outrank(running.rank())
            && space.deadline() < now + 3 * pod.alarm_delay_ns.get() / 2
            && now >= self.grace_until.get()
    }

    /// Decides on the running thread.
    pub fn finish_tick(&'static self, running: &Entity<P>, now: u64, out: impl Actions<P>) -> Verdict {
        self.is_ticking.clear();
        let Some(queue) = self.resume(out) else { return Verdict::Preempt };
        let space = queue.space();
        queue.flush_pending(out);
        let free_at = running.quota.get().map_or(0, |quota| quota.free_at());
        running.is_held.set(free_at > now);
        if free_at > now {
            return Verdict::Hold(free_at);
        }
        if running.aside_until.get() > now && Self::has_stronger_rival(space, running) {
            return Verdict::Hold(running.aside_until.get().min(now + ASIDE_NS));
        }
        running.aside_until.clear();
        queue.describe(running);
        let is_helped = now > self.run_start.get() + RUNS_ON_NS && self.has_waiting() && space.add_worker(out);
        if !is_helped && now >= self.grace_until.get() && self.must_give_way(queue, running, now) {
            return Verdict::Preempt;
        }
        if self.owes_yield.is_set() {
            self.owes_yield.clear();
            self.yields_until.set(now + YIELDING_NS);
        }
        self.plan(queue, running, now, out);
        if self.keeps_yielding(running, now) { Verdict::Yield } else { Verdict::Continue }
    }

    /// Whether it runs batch work on a CPU that another space keeps waking on. The host does not always let that one in.
    fn keeps_yielding(&self, running: &Entity<P>, now: u64) -> bool {
        running.rank() < NORMAL && now < self.yields_until.get()
    }

    /// Whether a stronger thread runs on another worker, and the two may want the same CPU.
    fn has_stronger_rival(space: &Space<P>, running: &Entity<P>) -> bool {
        let cpus = running.cpus.get().min(space.pod().settings.cpus as u64);
        running.strength() < space.pod().strongest.get() && space.pod().awake() as u64 > cpus
    }

    fn must_give_way(&self, queue: &'static RunQueue<P>, running: &Entity<P>, now: u64) -> bool {
        let (fair, rank) = (&queue.space().fair, running.rank());
        let run_ns = now.saturating_sub(self.run_start.get());
        // Woken threads with a lesser claim wait in the fair queue, where they cannot starve.
        let has_claim = |thread: &P::Thread| {
            let is_behind = || P::entity(thread).vruntime.get() < running.vruntime.get() + VIRTUAL_SLICE;
            rank < NORMAL || rank == NORMAL && is_behind()
        };
        let lesser = || {
            queue.with_woken(|woken| {
                woken.next.take_if(|next| !has_claim(next)).or_else(|| woken.line.pop_front_if(|head| !has_claim(head)))
            })
        };
        while let Some(thread) = (queue.len() != 0).then(lesser).flatten() {
            fair.push(thread, now);
        }
        // A thread that it has handed over to waits for a while, so that a stream between them moves in large pieces.
        let woken_goes_first = queue.len() != 0
            && (rank < NORMAL || run_ns >= COMPUTING_NS || running.computes.is_set() && queue.has_newcomer.is_set());
        woken_goes_first
            || fair.top_rank() > Some(rank)
            || fair.relief_at() <= now
            || run_ns >= SLICE_NS && fair.goes_before(running)
    }

    /// Sees to it that a thread which may have to give way is interrupted as soon as it does.
    #[inline(never)]
    pub(super) fn plan(
        &'static self,
        queue: &'static RunQueue<P>,
        running: &Entity<P>,
        now: u64,
        out: impl Actions<P>,
    ) {
        let space = queue.space();
        let delay_ns = space.pod().alarm_delay_ns.get();
        let is_exposed = space.pod().can_outrank(running.rank()) && now >= self.grace_until.get();
        self.is_cut_short.set(is_exposed && space.deadline() < now + PROGRESS_NS + 2 * delay_ns);
        if now == self.run_start.get() && self.awaits_timer(running, now) {
            return out(Action::Preempt(self));
        }
        if running.rank() < NORMAL {
            space.pod().batch_worker.set(Some(self));
        }
        let mut alarm_at = if self.keeps_yielding(running, now) { now + COMPUTING_NS } else { NEVER };
        if let Some(quota) = running.quota.get() {
            if quota.free_at() > now + quota.next_run_ns() {
                return out(Action::Preempt(self));
            }
            alarm_at = alarm_at.min(now + quota.next_run_ns());
        }
        if now < self.grace_until.get() {
            alarm_at = alarm_at.min(self.grace_until.get());
        } else if queue.gives_way() {
            let (deadline, has_device) = (space.unwatched_deadline(), space.pod().has_device.is_set());
            let (is_outranked, is_blind) =
                (space.pod().can_outrank(running.rank()), running.blind_ticks.get() >= BLIND_TICKS);
            if is_blind && has_device {
                alarm_at = alarm_at.min(now + COMPUTING_NS);
            }
            // Events that wake nobody must not keep interrupting the thread.
            let is_due = now == self.run_start.get() || now > self.watched_at.get() + COMPUTING_NS;
            let needs_watch = space.needs_polling() && (is_outranked || is_blind && is_due && !has_device);
            // A worker with a CPU of its own wakes sooner than this one can be interrupted.
            if (needs_watch || deadline < now + ALARM_HORIZON_NS) && !space.add_worker(out) {
                alarm_at = alarm_at.min(deadline.saturating_sub(delay_ns));
                if needs_watch {
                    self.watched_at.set(now);
                    space.watch(out);
                }
                // The host does not always let the watchdog in at once.
                if needs_watch && is_outranked {
                    alarm_at = alarm_at.min(now + COMPUTING_NS);
                }
            }
        }
        let alarm_at = alarm_at.max(now + NEAREST_ALARM_NS);
        let is_set_already = self.has_alarm() && (now..=alarm_at).contains(&self.alarm_at.get());
        if alarm_at < now + ALARM_HORIZON_NS && !is_set_already {
            self.alarm_at.set(alarm_at);
            self.calls_under_alarm.clear();
            out(Action::SetAlarm(alarm_at));
        }
    }

    /// Says that the running thread has set the space's first timer, or its first watch.
    pub fn replan(&'static self, out: impl Actions<P>) {
        if !self.is_ticking.is_set() && self.queue_in(State::Running).is_some_and(RunQueue::gives_way) {
            out(Action::Preempt(self));
        }
    }
}

impl<P: Platform> Space<P> {
    /// Whether other monitors post to it in memory, and ring only if it has asked them to.
    #[inline]
    pub fn has_mailboxes(&self) -> bool {
        self.has_mailboxes.is_set()
    }

    /// Says whether they do.
    pub fn set_has_mailboxes(&self, has_any: bool) {
        self.has_mailboxes.set(has_any);
    }

    /// Has the watchdog wait for the space's next host event.
    pub(super) fn watch(&'static self, out: impl Actions<P>) {
        // Polling a device or a mailbox can turn its events off, so it has to be asked again each time.
        if !self.is_watched.swap(true, SeqCst) || self.pod().has_device.is_set() || self.has_mailboxes() {
            out(Action::Watch(self));
        }
    }
}

/// Moves an estimate a step toward what was seen. It settles where half of what is seen lies on either side.
fn toward_median(estimate: u64, seen: u64) -> u64 {
    let step = estimate / 32 + 1;
    seen.clamp(estimate.saturating_sub(step), estimate + step)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_alarms_delay_settles_at_the_median() {
        let seen = (0..10_000).map(|round| 10_000 + round * 37 % 100 * 200);
        assert!((18_000..22_000).contains(&seen.fold(NEAREST_ALARM_NS, toward_median)));
    }
}
