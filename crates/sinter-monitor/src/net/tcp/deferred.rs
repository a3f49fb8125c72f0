//! `TCP_DEFER_ACCEPT` for local connections: one joins the backlog only when its client has spoken, or time is up.

use alloc::sync::{Arc, Weak};

use sinter_machine::Lock;

use super::Listener;
use super::backlog::Queued;
use crate::abi::Events;
use crate::sched::{self, Expire, Timer};
use crate::wait::Observer;

/// A connection that is held back. Its queue keeps this alive.
struct Deferred {
    held: Lock<Option<(Queued, Arc<Listener>)>>,
    timer: Timer,
}

/// Holds a connection back from `listener` for up to `patience_ns`.
pub(super) fn defer(queued: Queued, listener: Arc<Listener>, patience_ns: u64) {
    let queue = queued.arrival.queue.clone();
    let deferred = Arc::new_cyclic(|this: &Weak<Deferred>| Deferred {
        held: Lock::new(Some((queued, listener))),
        timer: Timer::new(this.clone()),
    });
    deferred.timer.set(sched::now() + patience_ns);
    queue.observe(deferred, Events::IN, false);
}

impl Deferred {
    fn release(&self) {
        let Some((queued, listener)) = self.held.lock().take() else { return };
        self.timer.cancel();
        listener.requeue(queued);
    }
}

impl Observer for Deferred {
    fn notify(&self, _events: Events) -> bool {
        self.release();
        false
    }
}

impl Expire for Deferred {
    fn expire(&self, _now: u64) {
        self.release();
    }
}
