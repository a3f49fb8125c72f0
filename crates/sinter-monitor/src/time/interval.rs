//! A timer on any clock, which may repeat. Alarms, POSIX timers and timerfds are all made of one.

use alloc::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};
use sinter_machine::Lock;
use sinter_machine::sys::time::TimerSetting;

use super::Clock;
use super::steps::{self, StepListener};
use crate::abi::{Result, Timespec};
use crate::sched::{self, Expire, Timer};

/// How long a timer leaves a CPU clock alone that has not moved since it last looked.
const IDLE_CPU_PAUSE_NS: u64 = 10_000_000;

/// What a timer does.
pub trait OnExpiry: Send + Sync + 'static {
    /// The timer has expired `count` times. Returns how long it must be left alone at least, or `None` for until it is
    /// [resumed](IntervalTimer::resume). Expirations meanwhile are counted in the next call. It must not wait.
    fn notify(&self, count: u64) -> Option<u64>;

    /// The time of day, on which the timer's expiry was set, has been changed.
    fn clock_was_set(&self) {}
}

/// A timer's setting, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Setting {
    /// The time between expirations, or 0 for one only.
    pub interval: u64,
    /// The first expiration, or 0 for none.
    pub value: u64,
}

impl Setting {
    /// `struct itimerspec`.
    pub fn to_timespecs(self) -> TimerSetting {
        [self.interval, self.value].map(Timespec::from_ns).map(|time| [time.seconds, time.nanoseconds])
    }
}

/// When a timer expires.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    /// The next expiration, on the timer's clock or its clock for durations.
    next: Option<u64>,
    interval: u64,
    is_absolute: bool,
    /// What the clock read at the last look.
    last_seen: u64,
}

impl State {
    /// Moves past the expirations up to `now`, and counts them.
    fn advance(&mut self, now: u64) -> u64 {
        let Some(next) = self.next.filter(|&next| next <= now) else { return 0 };
        let count = (now - next).checked_div(self.interval).unwrap_or(0) + 1;
        self.next = (self.interval != 0).then(|| next.saturating_add(count.saturating_mul(self.interval)));
        count
    }

    fn setting(&self, now: u64) -> Setting {
        let left = |next: u64| match next.checked_sub(now) {
            Some(left @ 1..) => left,
            _ => (now - next).checked_rem(self.interval).map_or(0, |past| self.interval - past),
        };
        Setting { interval: self.interval, value: self.next.map_or(0, left) }
    }
}

/// A timer. Dropping it cancels it.
pub struct IntervalTimer<B> {
    clock: Clock,
    state: Lock<State>,
    timer: Timer,
    /// What it does.
    pub notifier: B,
}

impl<B: OnExpiry> IntervalTimer<B> {
    /// A timer that is not set.
    pub fn new(clock: Clock, notifier: B) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            clock,
            state: Lock::default(),
            timer: Timer::new(this.clone()),
            notifier,
        })
    }

    fn clock(&self, state: &State) -> &Clock {
        if state.is_absolute { &self.clock } else { self.clock.for_durations() }
    }

    fn now(&self, state: &State) -> u64 {
        self.clock(state).read().unwrap_or(0)
    }

    fn schedule(&self, state: &State, pause_ns: u64) {
        let Some(next) = state.next else { return self.timer.cancel() };
        let earliest = if pause_ns == 0 { 0 } else { sched::now() + pause_ns };
        // The scheduler takes the largest time for none.
        self.timer.set(self.clock(state).deadline_for(next).max(earliest).min(i64::MAX as u64));
    }

    /// The interval, and the time that is left.
    pub fn get(&self) -> Setting {
        let state = self.state.lock();
        state.setting(self.now(&state))
    }

    /// Replaces the setting, and returns what [`IntervalTimer::get`] gave before. `reset` runs in between.
    pub fn set(self: &Arc<Self>, new: Setting, is_absolute: bool, reset: impl FnOnce(&B)) -> Result<Setting> {
        if is_absolute && self.clock.can_be_set() {
            let listener: Weak<Self> = Arc::downgrade(self);
            steps::listen(listener)?;
        }
        let mut state = self.state.lock();
        let old = state.setting(self.now(&state));
        reset(&self.notifier);
        *state = State { interval: new.interval, is_absolute, ..State::default() };
        let start = if is_absolute { 0 } else { self.now(&state) };
        state.next = (new.value != 0).then(|| start.saturating_add(new.value));
        self.schedule(&state, 0);
        drop(state);
        if is_absolute {
            self.catch_up();
        }
        Ok(old)
    }

    /// Its clock.
    pub fn base(&self) -> &Clock {
        &self.clock
    }

    /// The setting that makes another timer expire as `state` says, if it is absolute when this one was.
    pub fn to_repeat(&self, state: &State) -> Setting {
        let start = if state.is_absolute { 0 } else { self.now(state) };
        Setting { interval: state.interval, value: state.next.map_or(0, |next| next.saturating_sub(start).max(1)) }
    }

    /// Stops it, and returns what [`IntervalTimer::import`] takes.
    pub fn export(&self) -> State {
        let mut state = self.state.lock();
        self.timer.cancel();
        core::mem::take(&mut state)
    }

    /// Makes it go on as a timer on a like clock would have.
    pub fn import(self: &Arc<Self>, exported: State) {
        if exported.is_absolute && self.clock.can_be_set() {
            let listener: Weak<Self> = Arc::downgrade(self);
            // Without this it still expires when the clock would have reached its time.
            let _ = steps::listen(listener);
        }
        let mut state = self.state.lock();
        *state = exported;
        self.schedule(&state, 0);
    }

    /// Notifies of the expirations that are due, and says whether there were any.
    pub fn catch_up(&self) -> bool {
        let mut state = self.state.lock();
        let now = self.now(&state);
        let count = state.advance(now);
        drop(state);
        if count != 0
            && let Some(pause_ns) = self.notifier.notify(count)
        {
            self.schedule(&self.state.lock(), pause_ns);
        }
        count != 0
    }

    /// If `is_silent` says that the notifier has asked for silence, passes over the expirations since then, and counts them.
    pub fn skip_missed(&self, is_silent: impl FnOnce(&B) -> bool, pause_ns: u64) -> u64 {
        let mut state = self.state.lock();
        if !is_silent(&self.notifier) {
            return 0;
        }
        let now = self.now(&state);
        let count = state.advance(now);
        self.schedule(&state, pause_ns);
        count
    }

    /// Makes the timer notify again after its notifier has asked for silence.
    pub fn resume(&self) {
        self.schedule(&self.state.lock(), 0);
    }
}

impl<B: OnExpiry> Expire for IntervalTimer<B> {
    fn expire(&self, _now: u64) {
        if !self.catch_up() {
            let mut state = self.state.lock();
            let now = self.now(&state);
            let is_idle = core::mem::replace(&mut state.last_seen, now) == now;
            self.schedule(&state, if is_idle { IDLE_CPU_PAUSE_NS } else { 0 });
        }
    }
}

impl<B: OnExpiry> StepListener for IntervalTimer<B> {
    fn stepped(&self) {
        if self.state.lock().is_absolute {
            self.notifier.clock_was_set();
            self.expire(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missed_periods_are_counted_and_the_phase_is_kept() {
        let mut state = State { next: Some(100), interval: 30, ..State::default() };
        assert_eq!((state.advance(99), state.setting(99).value), (0, 1));
        assert_eq!(state.setting(165).value, 25);
        assert_eq!((state.advance(165), state.next), (3, Some(190)));
    }

    #[test]
    fn a_single_shot_ends() {
        let mut state = State { next: Some(100), ..State::default() };
        assert_eq!((state.advance(u64::MAX), state.next), (1, None));
    }
}
