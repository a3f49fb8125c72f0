//! One thread's signals.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

use sinter_machine::Lock;

use super::group::State;
use super::pending::{Pending, Queued};
use super::{Action, Disposition, ProcessSignals, SigInfo, SigSet, Signal};
use crate::abi::Result;
use crate::abi::errno::ERESTARTNOINTR;
use crate::sched::Thread;
use crate::wait::{self, Until};

/// The signals of one thread. Unless a method says otherwise, only that thread calls it.
pub struct ThreadSignals {
    /// Its process's.
    pub process: Arc<ProcessSignals>,
    /// No other thread of the pod has had this number, and later ones have higher numbers.
    pub serial: u64,
    pub(super) thread: Arc<Thread>,
    blocked: AtomicU64,
    /// What it is waiting for in `sigtimedwait`.
    awaited: AtomicU64,
    /// Changed under the process's state.
    pub(super) pending: Pending,
    /// What another thread has [left for it](wait::run_work). Set under the process's state.
    work: Lock<Option<Box<dyn FnOnce() + Send>>>,
    /// Whether it has been [notified](ThreadSignals::notify). Set under the process's state.
    is_notified: AtomicBool,
}

/// What a thread must do before it returns to guest code.
pub enum Next {
    /// Nothing more.
    Resume,
    /// Do the work that was left for it.
    Work,
    /// Look after its asynchronous requests.
    Requests,
    /// End.
    Exit,
    /// Wait, for its process is stopped.
    Pause,
    /// Stay still, for its process is moving to another domain.
    Freeze,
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
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = SERIALS.fetch_add(1, Relaxed);
        let this = Arc::new(Self {
            process,
            serial,
            thread,
            blocked,
            awaited,
            pending: Pending::default(),
            work: Lock::new(None),
            is_notified: false.into(),
        });
        let owner: Weak<Self> = Arc::downgrade(&this);
        this.thread.owner.get_or_init(|| owner);
        let mut state = this.process.state.lock();
        if creator.is_some_and(Thread::is_killed) {
            return Err(ERESTARTNOINTR);
        }
        state.threads.insert(serial, this.clone());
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
        state.threads.remove(&self.serial);
        state.alert(self.process.pending.set() & self.accepted());
    }

    /// Kills the other threads of the process, for exec. False if this one is being killed itself.
    pub fn kill_others(&self) -> bool {
        let state = self.process.state.lock();
        let alive = !self.thread.is_killed();
        let others = state.threads.values().filter(|thread| alive && thread.serial != self.serial);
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

    pub(super) fn would_take(&self, signals: SigSet) -> bool {
        !(signals & self.accepted()).is_empty() && !self.thread.is_killed()
    }

    fn has_work(&self, state: &State) -> bool {
        let has_deferred = self.is_notified.load(Relaxed) || self.work.lock().is_some();
        state.stopped || state.is_frozen || !(self.pending() & !self.blocked()).is_empty() || has_deferred
    }

    /// Ends the thread's call as a signal with no handler does, and has it [look](Next::Requests) after its requests.
    pub fn notify(&self) {
        let _state = self.process.state.lock();
        self.is_notified.store(true, Relaxed);
        self.thread.interrupt();
    }

    /// Undoes [`ThreadSignals::notify`], for a thread that looks after its requests anyway.
    pub fn forget_notification(&self) {
        if self.is_notified.swap(false, Relaxed) {
            self.reconsider(SigSet::EMPTY);
        }
    }

    /// Has the thread call `work` soon, in place of any that it has not yet begun. Anyone may ask.
    pub fn add_work(&self, work: Box<dyn FnOnce() + Send>) {
        let _state = self.process.state.lock();
        *self.work.lock() = Some(work);
        self.thread.interrupt();
    }

    /// Does that work, and says whether there was any.
    pub fn run_work(&self) -> bool {
        let Some(work) = self.work.lock().take() else { return false };
        work();
        self.reconsider(SigSet::EMPTY);
        true
    }

    /// Sets the signal mask.
    #[inline]
    pub fn set_blocked(&self, blocked: SigSet) {
        let before = SigSet(self.blocked.swap((blocked & !SigSet::UNBLOCKABLE).0, SeqCst));
        if !self.pending().is_empty() {
            self.reconsider(!before);
        }
    }

    /// Makes the interrupt flag true to what is pending, and passes on those of the signals that it has `accepted` so
    /// far which it will not take now.
    fn reconsider(&self, accepted: SigSet) {
        let state = self.process.state.lock();
        self.thread.set_interrupted(self.has_work(&state));
        state.alert(self.process.pending.set() & accepted & self.blocked());
    }

    fn pop(&self, wanted: SigSet) -> Option<Queued> {
        self.pending.pop(wanted).or_else(|| self.process.pending.pop(wanted))
    }

    /// Takes a pending signal that is in `wanted`, blocked or not.
    pub fn take(&self, wanted: SigSet) -> Option<SigInfo> {
        let state = self.process.state.lock();
        let queued = self.pop(wanted & !SigSet::UNBLOCKABLE);
        self.thread.set_interrupted(self.has_work(&state));
        drop(state);
        queued.map(Queued::finish)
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
        self.reconsider(wanted);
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
        loop {
            let mut state = self.process.state.lock();
            if self.thread.is_killed() {
                return Next::Exit;
            }
            if self.work.lock().is_some() {
                return Next::Work;
            }
            if state.is_frozen {
                return Next::Freeze;
            }
            if state.stopped {
                return Next::Pause;
            }
            let Some(queued) = self.pop(!self.blocked()) else {
                if self.is_notified.swap(false, Relaxed) {
                    return Next::Requests;
                }
                self.thread.set_interrupted(false);
                return if self.thread.is_killed() { Next::Exit } else { Next::Resume };
            };
            let signal = queued.info.signal();
            let action = state.take_action(signal);
            let disposition = state.disposition(&action, signal);
            state.is_stopping |= disposition == Disposition::Stop;
            if disposition == Disposition::Terminate {
                state.end_by(queued.info, self.serial);
            }
            drop(state);
            let info = queued.finish();
            match disposition {
                Disposition::Ignore | Disposition::Terminate => {}
                Disposition::Stop => return Next::Stop(signal),
                Disposition::Handle => return Next::Handle(info, action),
            }
        }
    }
}
