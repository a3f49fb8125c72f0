//! `TCP_DEFER_ACCEPT` for local connections: one joins the backlog only when its client has spoken, or time is up.

use alloc::sync::{Arc, Weak};

use sinter_machine::Lock;

use super::{Arrival, Listener};
use crate::abi::Events;
use crate::sched::{self, Expire, Timer};
use crate::wait::Observer;

/// A connection that is held back. Its queue keeps this alive.
struct Deferred {
    held: Lock<Option<(Arrival, Arc<Listener>)>>,
    timer: Timer,
}

/// Holds `arrival` back from `listener` for up to `patience_ns`.
pub(super) fn defer(arrival: Arrival, listener: Arc<Listener>, patience_ns: u64) {
    let queue = arrival.queue.clone();
    let deferred = Arc::new_cyclic(|this: &Weak<Deferred>| Deferred {
        held: Lock::new(Some((arrival, listener))),
        timer: Timer::new(this.clone()),
    });
    deferred.timer.set(sched::now() + patience_ns);
    queue.observe(deferred, Events::IN, false);
}

impl Deferred {
    fn release(&self) {
        let Some((arrival, listener)) = self.held.lock().take() else { return };
        self.timer.cancel();
        listener.requeue((arrival, None));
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
