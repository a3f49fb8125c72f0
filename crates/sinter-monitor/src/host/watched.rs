//! A host descriptor that threads can wait for.

use alloc::sync::{Arc, Weak};

use sinter_machine::HostFd;
use sinter_machine::sys::event::poll_now;

use super::reactor::{Listener, Watch};
use crate::abi::errno::EAGAIN;
use crate::abi::{Events, Result};
use crate::sched::Thread;
use crate::wait::{Until, WaitQueue};

impl Listener for WaitQueue {
    fn notify(&self, events: Events) {
        self.wake(events);
    }
}

/// A host descriptor whose events go to a wait queue.
pub struct Watched {
    watch: Arc<Watch>,
    descriptor: Arc<HostFd>,
    queue: Arc<WaitQueue>,
}

impl Watched {
    /// With a queue of its own. Nothing is asked of the host until somebody waits.
    pub fn new(descriptor: impl Into<Arc<HostFd>>) -> Self {
        Self::with_queue(descriptor, Arc::default())
    }

    /// With a queue that other sources may share.
    pub fn with_queue(descriptor: impl Into<Arc<HostFd>>, queue: Arc<WaitQueue>) -> Self {
        let (descriptor, listener): (_, Weak<WaitQueue>) = (descriptor.into(), Arc::downgrade(&queue));
        Self { watch: Watch::new(descriptor.clone(), listener), descriptor, queue }
    }

    /// The descriptor.
    #[inline]
    pub fn descriptor(&self) -> &Arc<HostFd> {
        &self.descriptor
    }

    /// Where its events are told.
    #[inline]
    pub fn queue(&self) -> &WaitQueue {
        &self.queue
    }

    /// Has `wanted` told to the queue from now on. `EPERM` if the host cannot watch such a file.
    #[inline]
    pub fn arm(&self, wanted: Events) -> Result<()> {
        self.watch.arm(wanted)
    }

    /// Arms the watch, and asks the host what holds now. An error is reported if events could go unseen.
    pub fn readiness(&self, wanted: Events) -> Events {
        let armed = self.arm(wanted);
        let events = Events::from_bits_truncate(poll_now(&self.descriptor, wanted.bits()));
        if armed.is_err() && events.is_empty() { Events::ERR } else { events }
    }

    /// Makes a non-blocking host call until it gives something other than `EAGAIN`, waiting for `wanted` in between.
    pub fn retry<T>(
        &self,
        thread: &Arc<Thread>,
        wanted: Events,
        until: Until,
        mut call: impl FnMut(&HostFd) -> Result<T>,
    ) -> Result<T> {
        self.arm(wanted)?;
        let attempt = || Some(call(&self.descriptor)).filter(|result| !matches!(result, Err(EAGAIN)));
        self.queue.wait(thread, wanted, until, attempt)?
    }
}
