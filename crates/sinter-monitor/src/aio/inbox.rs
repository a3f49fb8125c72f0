//! How a task hears that one of its requests on an io_uring can go on.
//!
//! As with Linux's `task_work`, the task that has submitted a request tries it again. It is interrupted for that as by a
//! signal with no handler, unless it is in `io_uring_enter`.
//!
//! Lock order: a file's wait queue, an inbox, the process's signals.

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use sinter_machine::Lock;

use super::Outcome;
use crate::abi::Events;
use crate::file::{Description, OpenFile};
use crate::identity::Caller;
use crate::sched::{Expire, Thread};
use crate::signal::ThreadSignals;
use crate::wait::{self, Observer, Until};

#[derive(Default)]
struct State {
    ready: VecDeque<Arc<Waker>>,
    /// Whether the task will look here before it returns to the guest.
    is_attentive: bool,
    /// The rings that it has submitted to.
    rings: Vec<Weak<Description>>,
}

/// One task's.
pub struct Inbox {
    thread: Arc<Thread>,
    signals: Arc<ThreadSignals>,
    state: Lock<State>,
    /// How many of its requests wait for a disk.
    on_disk: AtomicUsize,
}

impl Inbox {
    /// For the caller's task.
    pub fn new(Caller { thread, signals, .. }: &Caller) -> Arc<Self> {
        Arc::new(Self { thread: thread.clone(), signals: signals.clone(), state: Lock::default(), on_disk: 0.into() })
    }

    /// Notes a ring that the task uses.
    pub fn note_ring(&self, ring: &OpenFile) {
        let rings = &mut self.state.lock().rings;
        if !rings.iter().any(|known| core::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(ring))) {
            rings.retain(|known| known.strong_count() != 0);
            rings.push(Arc::downgrade(ring));
        }
    }

    /// Those that are still open.
    pub fn rings(&self) -> Vec<OpenFile> {
        self.state.lock().rings.iter().filter_map(Weak::upgrade).collect()
    }

    /// Calls `look`, during which news only wakes the task. What is left afterwards interrupts it.
    pub fn attentively<T>(&self, look: impl FnOnce() -> T) -> T {
        let mut state = self.state.lock();
        state.is_attentive = true;
        if !state.ready.is_empty() {
            self.signals.forget_notification();
        }
        drop(state);
        let (outcome, mut state) = (look(), self.state.lock());
        state.is_attentive = false;
        if !state.ready.is_empty() {
            self.signals.notify();
        }
        outcome
    }

    /// Whether there is news.
    pub fn has_news(&self) -> bool {
        !self.state.lock().ready.is_empty()
    }

    /// Takes the news that there is now.
    pub fn take(&self) -> VecDeque<Arc<Waker>> {
        let ready = core::mem::take(&mut self.state.lock().ready);
        ready.iter().for_each(|waker| waker.is_queued.store(false, SeqCst));
        ready
    }

    /// Waits until none of the task's requests waits for a disk.
    pub fn await_disk(&self) {
        let _ = wait::block_until(&self.thread, Until::Done, || (self.on_disk.load(SeqCst) == 0).then_some(()));
    }
}

/// What tells a task of one request.
pub struct Waker {
    /// The task's inbox.
    pub inbox: Arc<Inbox>,
    /// The request's ring.
    pub ring: Weak<Description>,
    /// Its number there.
    pub serial: u64,
    /// What the disk has answered.
    pub outcome: Lock<Option<Outcome>>,
    is_queued: AtomicBool,
    this: Weak<Self>,
}

impl Waker {
    /// One for the request with this number on `ring`.
    pub fn new(inbox: Arc<Inbox>, ring: &OpenFile, serial: u64) -> Arc<Self> {
        let (ring, outcome, is_queued) = (Arc::downgrade(ring), Lock::default(), false.into());
        Arc::new_cyclic(|this| Self { inbox, ring, serial, outcome, is_queued, this: this.clone() })
    }

    /// Has the task try the request again.
    pub fn wake(&self) {
        let Some(this) = self.this.upgrade().filter(|_| !self.is_queued.swap(true, SeqCst)) else { return };
        let mut state = self.inbox.state.lock();
        state.ready.push_back(this);
        match (state.ready.len(), state.is_attentive) {
            (1, true) => self.inbox.thread.wake(),
            (1, false) => self.inbox.signals.notify(),
            _ => {}
        }
    }

    /// What a [`DiskCall`](super::DiskCall) for the request must do at its end.
    pub fn for_disk(self: Arc<Self>) -> impl FnOnce(&Caller, Outcome) + Send + 'static {
        self.inbox.on_disk.fetch_add(1, SeqCst);
        move |_, outcome| {
            *self.outcome.lock() = Some(outcome);
            self.wake();
            self.inbox.on_disk.fetch_sub(1, SeqCst);
            self.inbox.thread.wake();
        }
    }
}

impl Observer for Waker {
    fn notify(&self, _: Events) -> bool {
        self.wake();
        true
    }
}

impl Expire for Waker {
    fn expire(&self, _now: u64) {
        self.wake();
    }
}
