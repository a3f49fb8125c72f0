//! Holding a process's threads still, and taking its signals to another monitor.

use alloc::sync::Arc;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use sinter_control::native::SignalSets;

use super::pending::Pending;
use super::{Action, ProcessSignals, SigInfo, SigSet, Signal, ThreadSignals};
use crate::sched::Thread;

/// A process's signals.
#[derive(Serialize, Deserialize)]
pub struct Exported {
    /// Its actions, from signal 1 on.
    pub actions: Vec<Action>,
    /// Whether it is stopped.
    pub is_stopped: bool,
    /// What is pending for the whole process.
    pub pending: Vec<SigInfo>,
    /// What is pending for each of its threads.
    pub directed: Vec<Vec<SigInfo>>,
}

impl Exported {
    /// What a program inherits of them at an exec by a thread with this mask.
    pub fn at_exec(&self, blocked: SigSet) -> SignalSets {
        let ignored =
            (0..).zip(&self.actions).filter(|(_, action)| action.is_ignored()).map(|(index, _)| 1 << index).sum();
        let pending = self.pending.iter().chain(self.directed.iter().flatten());
        let pending = pending.fold(SigSet::EMPTY, |set, info| set | info.signal().into());
        SignalSets { blocked: blocked.0, ignored, pending: pending.0 }
    }
}

fn drain(pending: &Pending) -> Vec<SigInfo> {
    core::iter::from_fn(|| pending.pop(!SigSet::EMPTY)).map(|queued| queued.info).collect()
}

impl ProcessSignals {
    /// Ends the waits of its threads as a stop does, and has each [freeze](super::Next::Freeze).
    pub fn freeze(&self, caller: &Thread) {
        let mut state = self.state.lock();
        state.is_frozen = true;
        state.threads.values().filter(|it| !core::ptr::eq(&*it.thread, caller)).for_each(|it| it.thread.interrupt());
    }

    /// Lets its threads take signals again.
    pub fn thaw(&self) {
        self.state.lock().is_frozen = false;
    }

    /// Whether its threads are to freeze.
    pub fn is_frozen(&self) -> bool {
        self.state.lock().is_frozen
    }

    /// Unless the process is ending, calls `commit`, takes all its signals, and kills its threads. Whoever sends one later
    /// is told that it has [moved](super::Effect::Moved).
    pub fn export(&self, threads: &[Arc<ThreadSignals>], commit: impl FnOnce()) -> Option<Exported> {
        let mut state = self.state.lock();
        if state.exit_status.is_some() || threads.iter().any(|it| it.thread.is_killed()) {
            return None;
        }
        commit();
        let exported = Exported {
            actions: state.actions.to_vec(),
            is_stopped: core::mem::take(&mut state.stopped),
            pending: drain(&self.pending),
            directed: threads.iter().map(|thread| drain(&thread.pending)).collect(),
        };
        state.has_moved = true;
        state.end(Signal::SIGKILL.number());
        Some(exported)
    }

    /// Says that the process runs in another domain.
    pub fn mark_moved(&self) {
        self.state.lock().has_moved = true;
    }

    /// The reverse, for the same threads in the same order. None of them has started.
    pub fn import(&self, threads: &[Arc<ThreadSignals>], exported: Exported) {
        let mut state = self.state.lock();
        state.actions.iter_mut().zip(exported.actions).for_each(|(own, action)| *own = action);
        state.stopped = exported.is_stopped;
        let queues = threads.iter().map(|thread| &thread.pending).zip(exported.directed);
        for (queue, signals) in queues.chain([(&self.pending, exported.pending)]) {
            // They have fitted in such a queue before.
            signals.into_iter().for_each(|info| _ = queue.push(info, u64::MAX));
        }
    }
}
