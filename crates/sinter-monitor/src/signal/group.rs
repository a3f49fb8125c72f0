//! The signal state that a process's threads share: actions, pending signals, stopping and ending together.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{SA_RESETHAND, SI_KERNEL, SI_TIMER};
use sinter_machine::Lock;

use super::pending::Pending;
use super::{Action, Disposition, SigInfo, SigSet, Signal, ThreadSignals};
use crate::abi::{Events, Result};
use crate::sched;
use crate::wait::WaitQueue;

pub(super) struct State {
    pub(super) actions: Box<[Action; 64]>,
    pub(super) threads: Vec<Arc<ThreadSignals>>,
    /// A thread has taken a stop signal and not yet acted on it, and no `SIGCONT` has come since.
    pub(super) is_stopping: bool,
    pub(super) stopped: bool,
    /// Whether it is the first process of a pid namespace, and no fault has doomed it.
    pub(super) shielded: bool,
    /// The wait status, once the whole process is ending.
    pub(super) exit_status: Option<i32>,
}

/// The signals of one process.
pub struct ProcessSignals {
    pub(super) state: Lock<State>,
    /// Changed under `state`.
    pub(super) pending: Pending,
    /// Woken as readable whenever a signal is queued for the process or one of its threads.
    pub arrivals: Arc<WaitQueue>,
}

/// What sending a signal did that the process's parent must hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Effect {
    /// Nothing.
    None,
    /// The process was stopped, and runs again.
    Continued,
}

impl State {
    /// Kills every thread, unless the process is ending already.
    pub(super) fn end(&mut self, status: i32) {
        if self.exit_status.is_none() {
            self.exit_status = Some(status);
            self.threads.iter().for_each(|thread| thread.thread.kill());
        }
    }

    /// Makes sure that some thread will take each of `signals` that any thread can.
    pub(super) fn alert(&self, mut signals: SigSet) {
        for thread in self.threads.iter().filter(|thread| !thread.thread.is_killed()) {
            if !(signals & thread.accepted()).is_empty() {
                signals = signals & !thread.accepted();
                thread.thread.interrupt();
            }
        }
    }

    /// Like [`State::alert`], for a signal that CPU time has earned. Profilers rely on a running thread getting it.
    fn alert_running(&self, signal: Signal) {
        let takers = || self.threads.iter().filter(|it| it.accepted().contains(signal) && !it.thread.is_killed());
        let here = sched::with_current(|own| takers().find(|it| own.is_some_and(|own| Arc::ptr_eq(own, &it.thread))));
        match here.or_else(|| takers().find(|it| !it.thread.is_parked())) {
            Some(taker) => taker.thread.interrupt(),
            None => self.alert(signal.into()),
        }
    }

    /// What `action` does with a signal in this process.
    pub(super) fn disposition(&self, action: &Action, signal: Signal) -> Disposition {
        match action.disposition(signal) {
            Disposition::Terminate | Disposition::Stop if self.shielded && !SigSet::UNBLOCKABLE.contains(signal) => {
                Disposition::Ignore
            }
            other => other,
        }
    }

    /// The action for a signal that is about to be handled.
    pub(super) fn take_action(&mut self, signal: Signal) -> Action {
        let action = self.actions[signal.index()];
        if action.has(SA_RESETHAND) && action.disposition(signal) == Disposition::Handle {
            self.actions[signal.index()].handler = Action::default().handler;
        }
        action
    }
}

impl ProcessSignals {
    fn with_actions(actions: Box<[Action; 64]>) -> Arc<Self> {
        let state = Lock::new(State {
            actions,
            threads: Vec::new(),
            is_stopping: false,
            stopped: false,
            shielded: false,
            exit_status: None,
        });
        Arc::new(Self { state, pending: Pending::default(), arrivals: Arc::default() })
    }

    /// For a process that ignores some signals and has no handlers.
    pub fn new(ignored: SigSet) -> Arc<Self> {
        let mut actions = Box::new([Action::default(); 64]);
        (ignored & !SigSet::UNBLOCKABLE).iter().for_each(|signal| actions[signal.index()] = Action::IGNORED);
        Self::with_actions(actions)
    }

    /// For a child: the same actions, and nothing pending.
    pub fn inherit(&self) -> Arc<Self> {
        Self::with_actions(self.state.lock().actions.clone())
    }

    /// Makes the process ignore the signals for which it has no handler, as pid 1 does.
    pub fn shield(&self) {
        self.state.lock().shielded = true;
    }

    /// Forgets every handler, as exec does.
    pub fn forget_handlers(&self) {
        for action in self.state.lock().actions.iter_mut() {
            *action = if action.is_ignored() { Action::IGNORED } else { Action::default() };
        }
    }

    /// The action for a signal.
    pub fn action(&self, signal: Signal) -> Action {
        self.state.lock().actions[signal.index()]
    }

    /// Replaces an action, and returns the old one. A signal that is now ignored is no longer pending.
    pub fn set_action(&self, signal: Signal, action: Action) -> Action {
        let mut state = self.state.lock();
        if action.disposition(signal) == Disposition::Ignore {
            self.discard(&state, signal.into());
        }
        core::mem::replace(&mut state.actions[signal.index()], action)
    }

    /// The signals that are set to `SIG_IGN`, and those that have handlers.
    pub fn ignored_and_caught(&self) -> (SigSet, SigSet) {
        let state = self.state.lock();
        let those = |test: fn(&Action, Signal) -> bool| {
            let chosen = (!SigSet::EMPTY).iter().filter(|&signal| test(&state.actions[signal.index()], signal));
            chosen.fold(SigSet::EMPTY, |set, signal| set | signal.into())
        };
        (
            those(|action, _| action.is_ignored()),
            those(|action, signal| action.disposition(signal) == Disposition::Handle),
        )
    }

    /// The signals that are pending for the process as a whole.
    pub fn pending(&self) -> SigSet {
        self.pending.set()
    }

    fn discard(&self, state: &State, signals: SigSet) {
        self.pending.discard(signals);
        state.threads.iter().for_each(|thread| thread.pending.discard(signals));
    }

    /// Sends a signal to one thread, or to whichever will take it. At most `limit` signals are queued there.
    pub fn send(&self, target: Option<&ThreadSignals>, info: SigInfo, limit: u64) -> Result<Effect> {
        let signal = info.signal();
        let mut state = self.state.lock();
        let mut effect = Effect::None;
        if state.exit_status.is_some() {
            return Ok(effect);
        }
        if SigSet::STOPPING.contains(signal) {
            self.discard(&state, Signal::SIGCONT.into());
        } else if signal == Signal::SIGCONT {
            self.discard(&state, SigSet::STOPPING);
            state.is_stopping = false;
            if core::mem::take(&mut state.stopped) {
                state.threads.iter().for_each(|thread| thread.thread.wake());
                effect = Effect::Continued;
            }
        }
        let unblocked = |thread: &ThreadSignals| !thread.blocked().contains(signal);
        let first = target.or(state.threads.first().map(|thread| &**thread));
        match state.disposition(&state.actions[signal.index()], signal) {
            Disposition::Ignore if first.is_none_or(unblocked) => return Ok(effect),
            Disposition::Terminate
                if signal == Signal::SIGKILL
                    || !state.stopped
                        && target.map_or_else(|| state.threads.iter().any(|thread| unblocked(thread)), unblocked) =>
            {
                state.end(signal.number());
                return Ok(effect);
            }
            _ => {}
        }
        let is_earned =
            [Signal::SIGPROF, Signal::SIGVTALRM].contains(&signal) && [SI_KERNEL as i32, SI_TIMER].contains(&info.code);
        target.map_or(&self.pending, |thread| &thread.pending).push(info, limit)?;
        match target {
            Some(thread) if thread.accepted().contains(signal) => thread.thread.interrupt(),
            Some(_) => {}
            None if is_earned => state.alert_running(signal),
            None => state.alert(signal.into()),
        }
        drop(state);
        self.arrivals.wake(Events::READABLE);
        Ok(effect)
    }

    /// Calls `change` on a pending signal that `matches`, and says whether there was one. For a timer's overruns.
    pub fn amend(
        &self,
        target: Option<&ThreadSignals>,
        matches: impl Fn(&SigInfo) -> bool,
        change: impl FnOnce(&mut SigInfo),
    ) -> bool {
        target.map_or(&self.pending, |thread| &thread.pending).amend(matches, change)
    }

    /// Drops the pending signals that `matches`, for a timer that has been changed.
    pub fn withdraw(&self, target: Option<&ThreadSignals>, matches: impl Fn(&SigInfo) -> bool) {
        let _state = self.state.lock();
        target.map_or(&self.pending, |thread| &thread.pending).withdraw(matches);
    }

    /// Ends the whole process with a wait status, unless it is ending already.
    pub fn end(&self, status: i32) {
        self.state.lock().end(status);
    }

    /// The wait status, if the whole process is ending.
    pub fn exit_status(&self) -> Option<i32> {
        self.state.lock().exit_status
    }

    /// Stops the process, unless a `SIGCONT` has overtaken the signal. Says whether it did.
    pub fn stop(&self) -> bool {
        let mut state = self.state.lock();
        if !core::mem::take(&mut state.is_stopping) || state.stopped || state.exit_status.is_some() {
            return false;
        }
        state.stopped = true;
        state.threads.iter().for_each(|thread| thread.thread.interrupt());
        true
    }

    /// Whether the process is stopped.
    pub fn is_stopped(&self) -> bool {
        self.state.lock().stopped
    }
}
