//! How the backend's thread learns which of its sockets have had events.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use super::Backend;
use crate::abi::Events;
use crate::net::bypass::proxy::message::Handle;
use crate::wait::{Observer, WaitQueue};

/// Notes the events of one socket.
pub struct Marker {
    backend: Arc<Backend>,
    this: Weak<Self>,
    pub handle: Handle,
    /// Not zero while it is among the stirred.
    pub events: AtomicU32,
}

impl Observer for Marker {
    fn notify(&self, events: Events) -> bool {
        if self.events.fetch_or(events.bits(), SeqCst) == 0 {
            let mut stirred = self.backend.stirred.lock();
            let is_first = stirred.is_empty();
            stirred.extend(self.this.upgrade());
            drop(stirred);
            is_first.then(|| self.backend.thread.wake());
        }
        false
    }
}

/// A marker's place on a queue.
pub struct Watching(pub Arc<Marker>, Arc<WaitQueue>);

impl Watching {
    /// It is reported on once at the start.
    pub fn new(backend: &Arc<Backend>, handle: Handle, queue: Arc<WaitQueue>) -> Self {
        let (backend, events) = (backend.clone(), AtomicU32::new(0));
        let marker = Arc::new_cyclic(|this| Marker { backend, this: this.clone(), handle, events });
        queue.observe(marker.clone(), Events::all(), false);
        marker.notify(Events::PRI);
        Self(marker, queue)
    }
}

impl Drop for Watching {
    fn drop(&mut self) {
        self.1.forget(&*self.0);
    }
}
