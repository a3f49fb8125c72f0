//! The kernel's own files that never make a reader wait, but tell `poll` of changes: a mount table, `cgroup.events`,
//! an attribute in sysfs, a pressure file, `/dev/random`.

use alloc::sync::{Arc, Weak};

use linux_raw_sys::general::{O_NONBLOCK, O_RDONLY};
use sinter_machine::HostFd;
use sinter_machine::sys::event::poll_now;
use sinter_machine::sys::file;
use sinter_machine::sys::path::How;

use super::own;
use super::pressure::Trigger;
use crate::abi::{Events, Result};
use crate::host::reactor::{Listener, Watch};
use crate::wait::WaitQueue;

pub(super) struct Changes {
    watch: Arc<Watch>,
    descriptor: Arc<HostFd>,
    trigger: Option<Trigger>,
    pub(super) queue: WaitQueue,
}

impl Changes {
    /// `EPERM` if the host cannot watch the file either.
    ///
    /// A file in `/proc` reports a change to one poll only, which must be the guest's. So the reactor watches it
    /// through an open file of its own, and for being readable, which holds at every wake-up.
    pub(super) fn of(descriptor: &Arc<HostFd>, in_proc: bool) -> Result<Arc<Self>> {
        let reopen = || own::reopen(descriptor, How { flags: (O_RDONLY | O_NONBLOCK).into(), ..How::default() });
        let trigger = Trigger::of(descriptor)?;
        let watched = Arc::new(match &trigger {
            Some(trigger) => file::duplicate(trigger.epoll.descriptor()),
            None if in_proc => reopen(),
            None => file::duplicate(descriptor),
        }?);
        let this = Arc::new_cyclic(|this: &Weak<Self>| Self {
            watch: Watch::new(watched, this.clone()),
            descriptor: descriptor.clone(),
            trigger,
            queue: WaitQueue::new(),
        });
        this.watch.arm(Events::IN).map(|()| this)
    }

    pub(super) fn readiness(&self, wanted: Events) -> Events {
        let armed = self.watch.arm(wanted | Events::IN).map_or(Events::ERR, |()| Events::empty());
        armed
            | match &self.trigger {
                Some(trigger) => trigger.readiness(&self.descriptor),
                None => Events::from_bits_truncate(poll_now(&self.descriptor, wanted.bits())),
            }
    }
}

impl Listener for Changes {
    fn notify(&self, events: Events) {
        self.queue.wake(events | Events::PRI);
    }
}
