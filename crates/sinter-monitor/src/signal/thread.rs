//! One thread's signals.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::group::State;
use super::pending::Pending;
use super::{Action, Disposition, ProcessSignals, SigInfo, SigSet, Signal};
use crate::abi::Result;
use crate::abi::errno::ERESTARTNOINTR;
use crate::sched::Thread;
use crate::wait::{self, Until};

/// The signals of one thread. Unless a method says otherwise, only that thread calls it.
pub struct ThreadSignals {
    /// Its process's.
    pub process: Arc<ProcessSignals>,
    pub(super) thread: Arc<Thread>,
    blocked: AtomicU64,
    /// What it is waiting for in `sigtimedwait`.
    awaited: AtomicU64,
    /// Changed under the process's state.
    pub(super) pending: Pending,
}

/// What a thread must do before it returns to guest code.
pub enum Next {
    /// Nothing more.
    Resume,
    /// End.
    Exit,
    /// Wait, for its process is stopped.
    Pause,
    /// Stop its process.
    Stop(Signal),
    /// Run a handler.
    Handle(SigInfo, Action),
}

impl ThreadSignals {
    /// Adds a thread to a process. This fails if `creator` is being killed, so that no thread escapes an exit or exec.
    pub fn join(
        process: Arc<ProcessSignals>,
        thread: Arc<Thread>,
        blocked: SigSet,
        creator: Option<&Thread>,
    ) -> Result<Arc<Self>> {
        let (blocked, awaited) = (AtomicU64::new((blocked & !SigSet::UNBLOCKABLE).0), AtomicU64::new(0));
        let this = Arc::new(Self { process, thread, blocked, awaited, pending: Pending::default() });
        let owner: Weak<Self> = Arc::downgrade(&this);
        this.thread.owner.get_or_init(|| owner);
        let mut state = this.process.state.lock();
        if creator.is_some_and(Thread::is_killed) {
            return Err(ERESTARTNOINTR);
        }
        state.threads.push(this.clone());
        if this.has_work(&state) {
            this.thread.interrupt();
        }
        drop(state);
        Ok(this)
    }

    /// Those of a thread, unless it is one of the monitor's own.
    pub fn of(thread: &Thread) -> Option<Arc<Self>> {
        thread.owner.get()?.upgrade()?.downcast().ok()
    }

    /// Takes the thread out of its process. Signals that it was to take go to the others.
    pub fn leave(&self) {
        let mut state = self.process.state.lock();
        state.threads.retain(|thread| !core::ptr::eq(&**thread, self));
        state.alert(self.process.pending.set());
    }

    /// Kills the other threads of the process, for exec. False if this one is being killed itself.
    pub fn kill_others(&self) -> bool {
        let state = self.process.state.lock();
        let alive = !self.thread.is_killed();
        let others = state.threads.iter().filter(|thread| alive && !core::ptr::eq(&***thread, self));
        others.for_each(|other| other.thread.kill());
        alive
    }

    /// The signal mask. Anyone may ask.
    #[inline]
    pub fn blocked(&self) -> SigSet {
        SigSet(self.blocked.load(SeqCst))
    }

    /// The signals that are pending for this thread alone. Anyone may ask.
    pub fn own_pending(&self) -> SigSet {
        self.pending.set()
    }

    /// The signals that are pending for this thread or its process. Anyone may ask.
    #[inline]
    pub fn pending(&self) -> SigSet {
        self.pending.set() | self.process.pending.set()
    }

    /// The signals that should interrupt it.
    pub(super) fn accepted(&self) -> SigSet {
        !self.blocked() | SigSet(self.awaited.load(SeqCst))
    }

    fn has_work(&self, state: &State) -> bool {
        state.stopped || !(self.pending() & !self.blocked()).is_empty()
    }

    /// Sets the signal mask.
    #[inline]
    pub fn set_blocked(&self, blocked: SigSet) {
        self.blocked.store((blocked & !SigSet::UNBLOCKABLE).0, SeqCst);
        if !self.pending().is_empty() {
            self.reconsider(&self.process.state.lock());
        }
    }

    /// Makes the interrupt flag true to what is pending, and passes on what this thread will not take.
    fn reconsider(&self, state: &State) {
        self.thread.set_interrupted(self.has_work(state));
        state.alert(self.process.pending.set() & self.blocked());
    }

    fn pop(&self, wanted: SigSet) -> Option<SigInfo> {
        self.pending.pop(wanted).or_else(|| self.process.pending.pop(wanted))
    }

    /// Takes a pending signal that is in `wanted`, blocked or not.
    pub fn take(&self, wanted: SigSet) -> Option<SigInfo> {
        let state = self.process.state.lock();
        let info = self.pop(wanted & !SigSet::UNBLOCKABLE);
        self.thread.set_interrupted(self.has_work(&state));
        info
    }

    /// Waits for a signal in `wanted`, and takes it.
    pub fn wait_for(&self, wanted: SigSet, until: Until) -> Result<SigInfo> {
        self.awaited.store(wanted.0, SeqCst);
        let result = loop {
            if let Some(info) = self.take(wanted) {
                break Ok(info);
            }
            if let Err(errno) = wait::block(&self.thread, until) {
                break self.take(wanted).ok_or(errno);
            }
        };
        self.awaited.store(0, SeqCst);
        self.reconsider(&self.process.state.lock());
        result
    }

    /// Raises a signal that the thread cannot go on without. If it is blocked or ignored, it gets its default action.
    /// Says whether it will end the process.
    pub fn force(&self, info: SigInfo) -> bool {
        let signal = info.signal();
        let mut state = self.process.state.lock();
        let action = &mut state.actions[signal.index()];
        if self.blocked().contains(signal) || action.is_ignored() {
            *action = Action::default();
            self.blocked.fetch_and(!SigSet::from(signal).0, Relaxed);
        }
        // Only real-time signals are ever refused, and no fault is one.
        let _ = self.pending.push(info, u64::MAX);
        self.thread.set_interrupted(true);
        let is_fatal = action.disposition(signal) == Disposition::Terminate;
        state.shielded &= !is_fatal;
        is_fatal
    }

    /// Takes the next thing to do about signals. The interrupt flag is cleared when there is none.
    pub fn next(&self) -> Next {
        let mut state = self.process.state.lock();
        loop {
            if self.thread.is_killed() {
                return Next::Exit;
            }
            if state.stopped {
                return Next::Pause;
            }
            let Some(info) = self.pop(!self.blocked()) else {
                self.thread.set_interrupted(false);
                return if self.thread.is_killed() { Next::Exit } else { Next::Resume };
            };
            let action = state.take_action(info.signal());
            match state.disposition(&action, info.signal()) {
                Disposition::Ignore => {}
                Disposition::Terminate => state.end(info.signal().number()),
                Disposition::Stop => {
                    state.is_stopping = true;
                    return Next::Stop(info.signal());
                }
                Disposition::Handle => return Next::Handle(info, action),
            }
        }
    }
}
