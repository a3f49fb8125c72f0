//! SIGSTOP from outside, which a stand-in cannot catch and pass on. It stays stopped with its guest, and reports the
//! SIGCONT that continues both.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::host;
use crate::abi::Pid;
use crate::process::Process;
use crate::sched::Thread;
use crate::signal::{SigInfo, Signal};
use crate::space;

impl Process {
    /// Stops the process if somebody has stopped its stand-in. The same look shows whether a parent outside has ended.
    pub(in crate::process) fn pull_state(&self, host_pid: Pid) {
        let was_awake = self.standin.is_awake();
        let Some((is_stopped, parent)) = host::state(host_pid) else { return };
        if self.is_root && !self.pid_namespace.is_nested && parent != self.parent() {
            let _tree = self.pid_namespace.tree.lock();
            self.parent.store(parent, Relaxed);
        }
        if !(was_awake && is_stopped && self.standin.note_stopped_outside(host_pid)) {
            return;
        }
        self.notify(SigInfo::kernel(Signal::SIGSTOP));
        // The report of a SIGCONT may have overtaken that signal.
        if host::state(host_pid).is_some_and(|(is_stopped, _)| !is_stopped) {
            self.notify(SigInfo::kernel(Signal::SIGCONT));
        }
    }

    /// Stops the process if its stand-in is stopped, as its parent's domain has hinted. Hints do not pile up.
    pub(in crate::process) fn look_for_stop(self: &Arc<Self>) {
        if !self.mirror.is_look_due.swap(true, SeqCst) {
            let process = self.clone();
            pull_soon(move || {
                process.mirror.is_look_due.store(false, SeqCst);
                process.pull_state(process.pid);
            });
        }
    }

    /// Stops a process whose stand-in that of `reporter` has seen stop.
    pub(in crate::process) fn hear_of_stop(self: Arc<Self>, reporter: &Self) {
        match self.mirror.host_pid.load(Relaxed) {
            // The monitor could not wake this stand-in later, so it must run on.
            0 => {
                self.notify(SigInfo::kernel(Signal::SIGSTOP));
                reporter.standin.wake_child(self.pid);
            }
            host_pid => pull_soon(move || self.pull_state(host_pid)),
        }
    }

    /// Takes the `oom_score_adj` that its stand-in has seen written, even if the process sleeps.
    pub(in crate::process) fn hear_of_write(&self) {
        self.this.upgrade().into_iter().for_each(|process| pull_soon(move || process.pull_oom_adjustment()));
    }
}

/// A pull may wait, which the listener of a stand-in must not. If no thread can be had, the next epoch's pull serves.
fn pull_soon(pull: impl FnOnce() + Send + 'static) {
    if let Ok(launch) = Thread::new().prepare() {
        launch.start(space::home().scheduler(), pull);
    }
}
