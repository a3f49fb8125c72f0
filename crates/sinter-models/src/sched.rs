//! What wait queues need of the scheduler's driver.

use std::cell::OnceCell;
use std::sync::Arc;

use loom::sync::Notify;

pub(crate) use crate::clock::now;
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::SeqCst;

/// A thread that is one of loom's.
#[derive(Default)]
pub struct Thread {
    parking: Notify,
    interrupted: AtomicBool,
}

impl Thread {
    pub(crate) fn wake(&self) {
        self.parking.notify();
    }

    pub(crate) fn interrupt(&self) {
        self.interrupted.store(true, SeqCst);
        self.wake();
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupted.load(SeqCst)
    }

    pub(crate) fn is_killed(&self) -> bool {
        false
    }
}

pub(crate) fn park(thread: &Thread, _: Option<u64>) {
    thread.parking.wait();
}

pub(crate) fn with_current<R>(visit: impl FnOnce(Option<&Arc<Thread>>) -> R) -> R {
    loom::thread_local!(static CURRENT: OnceCell<Arc<Thread>> = OnceCell::new());
    visit(Some(&CURRENT.with(|current| current.get_or_init(Arc::default).clone())))
}
