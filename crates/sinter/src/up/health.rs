//! When a program's checks are made, and what follows from them.

use std::time::{Duration, Instant};

use super::probe::{self, Attempt};
use crate::podfile::{Entry, Live, Probe, Ready};

const SOCKET_PERIOD: Duration = Duration::from_millis(25);
/// For checks that give the program work, or show in its log.
const REQUEST_PERIOD: Duration = Duration::from_millis(200);
/// A server may take a connection while it starts, and never answer it.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(5);

/// What the checks have shown.
pub enum Finding {
    Ready,
    /// The time for `ready` has run out. The text follows the program's name in a message.
    Late(String),
    /// It keeps failing `live`. Likewise.
    Dead(String),
}

#[derive(Default)]
pub struct Health {
    phase: Phase,
    next_attempt: Option<Instant>,
    attempt: Option<Attempt>,
    /// That of an attempt which has ended, until it is judged.
    outcome: Option<Result<(), String>>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Unchecked,
    Readiness {
        deadline: Instant,
        last_failure: Option<String>,
    },
    Liveness {
        failures: u32,
        counts_from: Instant,
        has_passed: bool,
    },
}

impl Health {
    /// Waits for `ready`.
    pub fn awaiting(ready: &Ready) -> Self {
        let now = Instant::now();
        let phase = Phase::Readiness { deadline: now + ready.timeout, last_failure: None };
        Self { phase, next_attempt: (ready.probe != Probe::Exit).then_some(now + SOCKET_PERIOD), ..Self::default() }
    }

    /// Repeats `live`, if the program has that. Unless it `has_passed` a check, it gets time to start.
    pub fn watching(entry: &Entry, has_passed: bool) -> Self {
        let (Some(live), now) = (&entry.live, Instant::now()) else { return Self::default() };
        let counts_from = if has_passed { now } else { now + live.start_period };
        let phase = Phase::Liveness { failures: 0, counts_from, has_passed };
        Self { phase, next_attempt: Some(now + live.interval), ..Self::default() }
    }

    pub fn is_awaiting(&self) -> bool {
        matches!(self.phase, Phase::Readiness { .. })
    }

    /// Whether `live` is being repeated, and the program has yet to pass a check.
    pub fn is_unproven(&self) -> bool {
        matches!(self.phase, Phase::Liveness { has_passed: false, .. })
    }

    /// When [`Self::advance`] next has something to do, unless a child ends first.
    pub fn deadline(&self) -> Option<Instant> {
        let limit = if let Phase::Readiness { deadline, .. } = self.phase { Some(deadline) } else { None };
        [limit, self.next_attempt, self.attempt.as_ref().map(|attempt| attempt.deadline)].into_iter().flatten().min()
    }

    /// Takes note of a child that has ended, in case it made an attempt.
    pub fn child_ended(&mut self, pid: i32, status: i32) {
        if let Some(outcome) = self.attempt.as_mut().and_then(|attempt| attempt.outcome(pid, status)) {
            (self.attempt, self.outcome) = (None, Some(outcome));
        }
    }

    /// Judges the attempt that has ended, and starts one that is due if the program `is_loaded`.
    pub fn advance(&mut self, entry: &Entry, is_loaded: bool) -> Option<Finding> {
        let now = Instant::now();
        if self.attempt.take_if(|attempt| attempt.deadline <= now).is_some() {
            self.outcome = Some(Err("there was no answer in time".into()));
        }
        let (probe, period, timeout) = match (&self.phase, &entry.ready, &entry.live) {
            (Phase::Readiness { .. }, Some(Ready { probe, timeout }), _) => match probe {
                Probe::Command(_) => (probe, REQUEST_PERIOD, *timeout),
                Probe::Http(_) => (probe, REQUEST_PERIOD, SOCKET_TIMEOUT),
                _ => (probe, SOCKET_PERIOD, SOCKET_TIMEOUT),
            },
            (Phase::Liveness { .. }, _, Some(live)) => (&live.probe, live.interval, live.timeout),
            _ => return None,
        };
        let outcome = self.outcome.take();
        if self.next_attempt.take_if(|due| *due <= now).is_some() && is_loaded {
            // That no process can be had says nothing about the program, so the attempt is only put off.
            self.attempt = Attempt::start(entry, probe, timeout).ok();
        }
        if self.attempt.is_none() && *probe != Probe::Exit {
            self.next_attempt.get_or_insert(now + period);
        }
        if self.is_awaiting() {
            self.judge_readiness(entry.ready.as_ref()?, outcome)
        } else {
            self.judge_liveness(entry.live.as_ref()?, outcome?)
        }
    }

    fn judge_readiness(&mut self, ready: &Ready, outcome: Option<Result<(), String>>) -> Option<Finding> {
        let Phase::Readiness { deadline, last_failure } = &mut self.phase else { return None };
        match outcome {
            Some(Ok(())) => return Some(Finding::Ready),
            // Why the others fail goes without saying.
            Some(Err(cause)) if matches!(ready.probe, Probe::Http(_)) => *last_failure = Some(cause),
            _ => {}
        }
        (*deadline <= Instant::now()).then(|| {
            let cause = last_failure.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
            let awaited = probe::describe(&ready.probe);
            Finding::Late(format!("is not ready after {:?} of waiting for {awaited}{cause}", ready.timeout))
        })
    }

    fn judge_liveness(&mut self, live: &Live, outcome: Result<(), String>) -> Option<Finding> {
        let Phase::Liveness { failures, counts_from, has_passed } = &mut self.phase else { return None };
        let now = Instant::now();
        let Err(cause) = outcome else {
            (*failures, *counts_from, *has_passed) = (0, now, true);
            return None;
        };
        *failures += u32::from(*counts_from <= now);
        let times = if *failures == 1 { String::new() } else { format!(" {failures} times in a row") };
        (*failures >= live.failures).then(|| Finding::Dead(format!("has failed its live check{times} ({cause})")))
    }
}
