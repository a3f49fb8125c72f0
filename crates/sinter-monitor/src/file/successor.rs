//! A file of the kernel's that has taken the place of one of the monitor's, since another domain holds it too.
//!
//! A call that finds the change in mid-wait ends with `ERESTARTNOINTR`, and goes to the successor when it is made again.

use alloc::sync::Arc;

use super::OpenFile;
use crate::abi::Events;
use crate::wait::{Observer, WaitQueue};

struct Relay(Arc<WaitQueue>);

impl Observer for Relay {
    fn notify(&self, events: Events) -> bool {
        self.0.wake(events);
        false
    }
}

/// Has the successor's events told to the queue that the file has always had, and has those who watch that look again.
pub fn follow(successor: &OpenFile, queue: &Arc<WaitQueue>) {
    successor.file.wait_queue().inspect(|own| own.observe(Arc::new(Relay(queue.clone())), Events::all(), false));
    successor.file.readiness(queue.interest());
    queue.wake_all();
}
