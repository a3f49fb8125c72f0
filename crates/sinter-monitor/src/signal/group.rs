//! The signal state that a process's threads share: actions, pending signals, stopping and ending together.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::cell::Cell;

use linux_raw_sys::general::{SA_RESETHAND, SI_KERNEL, SI_TIMER};
use sinter_machine::Lock;

use super::pending::{Pending, Queued, TimerOwner};
use super::{Action, Disposition, SigInfo, SigSet, Signal, ThreadSignals};
use crate::abi::{Events, Result};
use crate::sched;
use crate::wait::WaitQueue;

/// The bit of a wait status that says that a core was written.
pub const CORE_FLAG: i32 = 0x80;

pub(super) struct State {
    pub(super) actions: Box<[Action; 64]>,
    /// By serial number, so the oldest is first.
    pub(super) threads: BTreeMap<u64, Arc<ThreadSignals>>,
    /// The thread that was last chosen to take a signal. The next search starts there, as with Linux's `curr_target`.
    last_taker: Cell<u64>,
    /// A thread has taken a stop signal and not yet acted on it, and no `SIGCONT` has come since.
    pub(super) is_stopping: bool,
    pub(super) stopped: bool,
    /// Whether its threads are to stay still, since one of them is moving the process to another domain.
    pub(super) is_frozen: bool,
    /// Whether it runs in another domain.
    pub(super) has_moved: bool,
    /// Whether it is the first process of a pid namespace, and no fault has doomed it.
    pub(super) shielded: bool,
    /// The wait status, once the whole process is ending.
    pub(super) exit_status: Option<i32>,
    /// Why, if that calls for a core, until a SIGKILL comes.
    crash: Option<Crash>,
}

/// A signal that ends a process with a core.
#[derive(Clone, Copy)]
pub struct Crash {
    /// The serial number of the thread that took it.
    pub taker: u64,
    /// The signal.
    pub info: SigInfo,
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
    /// Nothing, since the process runs in another domain. Its stand-in must be sent the signal.
    Moved,
}

impl State {
    /// Kills every thread, unless the process is ending already.
    pub(super) fn end(&mut self, status: i32) {
        if self.exit_status.is_none() {
            self.exit_status = Some(status);
            self.threads.values().for_each(|thread| thread.thread.kill());
        }
    }

    /// The same for a signal that the thread with this serial number has taken.
    pub(super) fn end_by(&mut self, info: SigInfo, taker: u64) {
        if self.exit_status.is_none() && SigSet::DUMPING.contains(info.signal()) {
            self.crash = Some(Crash { taker, info });
        }
        self.end(info.signal().number());
    }

    /// A thread that would take any of `signals`: the oldest if it would.
    fn taker(&self, signals: SigSet) -> Option<&ThreadSignals> {
        let takes = |thread: &&Arc<ThreadSignals>| thread.would_take(signals);
        let found = self.threads.values().next().filter(takes).or_else(|| {
            let last = self.last_taker.get();
            let others = self.threads.range(last..).chain(self.threads.range(..last));
            others.map(|(_, thread)| thread).find(takes).inspect(|thread| self.last_taker.set(thread.serial))
        });
        found.map(|thread| &**thread)
    }

    /// Makes sure that some thread will take each of `signals` that any thread can.
    pub(super) fn alert(&self, mut signals: SigSet) {
        while !signals.is_empty()
            && self.exit_status.is_none()
            && let Some(taker) = self.taker(signals)
        {
            signals = signals & !taker.accepted();
            taker.thread.interrupt();
        }
    }

    /// Like [`State::alert`], for a signal that CPU time has earned. Profilers rely on a running thread getting it.
    fn alert_running(&self, signal: Signal) {
        let own = sched::with_current(|own| ThreadSignals::of(own?)).and_then(|own| self.threads.get(&own.serial));
        let mut running = own.into_iter().chain(self.threads.values().filter(|it| !it.thread.is_parked()));
        match running.find(|it| it.would_take(signal.into())) {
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
            threads: BTreeMap::new(),
            last_taker: Cell::new(0),
            is_stopping: false,
            stopped: false,
            is_frozen: false,
            has_moved: false,
            shielded: false,
            exit_status: None,
            crash: None,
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
        let (mut state, mut discarded) = (self.state.lock(), Vec::new());
        if action.disposition(signal) == Disposition::Ignore {
            self.discard(&state, signal.into(), &mut discarded);
        }
        let old = core::mem::replace(&mut state.actions[signal.index()], action);
        drop(state);
        discarded.into_iter().for_each(|queued| _ = queued.finish());
        old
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

    fn discard(&self, state: &State, signals: SigSet, discarded: &mut Vec<Queued>) {
        self.pending.discard(signals, discarded);
        state.threads.values().for_each(|thread| thread.pending.discard(signals, discarded));
    }

    fn queue_of<'a>(&'a self, target: Option<&'a ThreadSignals>) -> &'a Pending {
        target.map_or(&self.pending, |thread| &thread.pending)
    }

    /// Sends a signal to one thread, or to whichever will take it. At most `limit` signals are queued there.
    pub fn send(&self, target: Option<&ThreadSignals>, info: SigInfo, limit: u64) -> Result<Effect> {
        let mut discarded = Vec::new();
        let result = self.post(target, info, limit, &mut discarded);
        discarded.into_iter().for_each(|queued| _ = queued.finish());
        result
    }

    fn post(
        &self,
        target: Option<&ThreadSignals>,
        info: SigInfo,
        limit: u64,
        discarded: &mut Vec<Queued>,
    ) -> Result<Effect> {
        let signal = info.signal();
        let mut state = self.state.lock();
        let mut effect = Effect::None;
        if state.has_moved {
            return Ok(Effect::Moved);
        }
        if state.exit_status.is_some() {
            state.crash.take_if(|_| signal == Signal::SIGKILL);
            return Ok(effect);
        }
        if SigSet::STOPPING.contains(signal) {
            self.discard(&state, Signal::SIGCONT.into(), discarded);
        } else if signal == Signal::SIGCONT {
            self.discard(&state, SigSet::STOPPING, discarded);
            state.is_stopping = false;
            if core::mem::take(&mut state.stopped) {
                state.threads.values().for_each(|thread| thread.thread.wake());
                effect = Effect::Continued;
            }
        }
        let unblocked = |thread: &ThreadSignals| !thread.blocked().contains(signal);
        let first = target.or(state.threads.values().next().map(|thread| &**thread));
        match state.disposition(&state.actions[signal.index()], signal) {
            Disposition::Ignore if first.is_none_or(unblocked) => return Ok(effect),
            Disposition::Terminate
                if signal == Signal::SIGKILL
                    || !state.stopped && target.or_else(|| state.taker(signal.into())).is_some_and(unblocked) =>
            {
                let taker = target.or_else(|| state.taker(signal.into())).map_or(0, |thread| thread.serial);
                state.end_by(info, taker);
                return Ok(effect);
            }
            _ => {}
        }
        let is_earned =
            [Signal::SIGPROF, Signal::SIGVTALRM].contains(&signal) && [SI_KERNEL as i32, SI_TIMER].contains(&info.code);
        self.queue_of(target).push(info, limit)?;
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

    /// If a timer's signal is pending, calls `change` on it and has `owner` told when it leaves. Says whether it is.
    pub fn suspend_timer(
        &self,
        (target, timer): (Option<&ThreadSignals>, i32),
        owner: Weak<dyn TimerOwner>,
        change: impl FnOnce(&mut SigInfo),
    ) -> bool {
        self.queue_of(target).suspend(timer, owner, change)
    }

    /// Whether a timer's signal is pending.
    pub fn has_timer(&self, (target, timer): (Option<&ThreadSignals>, i32)) -> bool {
        self.queue_of(target).has_timer(timer)
    }

    /// Drops the pending signal of a timer that has been changed.
    pub fn withdraw_timer(&self, (target, timer): (Option<&ThreadSignals>, i32)) {
        let _state = self.state.lock();
        self.queue_of(target).withdraw(timer);
    }

    /// Ends the whole process with a wait status, unless it is ending already.
    pub fn end(&self, status: i32) {
        self.state.lock().end(status);
    }

    /// The wait status, if the whole process is ending.
    pub fn exit_status(&self) -> Option<i32> {
        self.state.lock().exit_status
    }

    /// The signal that is ending it, if that calls for a core and no SIGKILL has come since.
    pub fn crash(&self) -> Option<Crash> {
        self.state.lock().crash
    }

    /// Has its wait status say that a core was written.
    pub fn note_core(&self) {
        self.state.lock().exit_status.iter_mut().for_each(|status| *status |= CORE_FLAG);
    }

    /// Stops the process, unless a `SIGCONT` has overtaken the signal. Says whether it did.
    pub fn stop(&self) -> bool {
        let mut state = self.state.lock();
        if !core::mem::take(&mut state.is_stopping) || state.stopped || state.exit_status.is_some() {
            return false;
        }
        state.stopped = true;
        state.threads.values().for_each(|thread| thread.thread.interrupt());
        true
    }

    /// Whether the process is stopped.
    pub fn is_stopped(&self) -> bool {
        self.state.lock().stopped
    }
}
