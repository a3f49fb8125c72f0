//! A pressure file's trigger: the kernel's Documentation/accounting/psi.rst.
//!
//! The trigger belongs to the guest's open file, and gives each event to the first poll, which may be the reactor's. But
//! the file is always readable, so an edge-triggered epoll instance of its own keeps every wake-up until it is read.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{EPOLLET, EPOLLIN, EPOLLPRI};
use sinter_machine::HostFd;
use sinter_machine::sys::event::{Epoll, Event, poll_now};

use super::own;
use crate::abi::{Events, Result};

pub(super) struct Trigger {
    /// Readable once the trigger has fired.
    pub(super) epoll: Epoll,
    is_added: AtomicBool,
}

impl Trigger {
    /// `None` unless the file is like `/proc/pressure/cpu`, or like a cgroup's `cpu.pressure`.
    pub(super) fn of(file: &HostFd) -> Result<Option<Self>> {
        let is_pressure = own::path_of(file).is_ok_and(|path| {
            path.ends_with(b".pressure") || path.rsplit(|&byte| byte == b'/').nth(1) == Some(b"pressure")
        });
        is_pressure.then(|| Epoll::new().map(|epoll| Self { epoll, is_added: AtomicBool::new(false) })).transpose()
    }

    /// What holds for the file now. As on Linux, that takes the trigger's event.
    pub(super) fn readiness(&self, file: &HostFd) -> Events {
        let events = Events::from_bits_truncate(poll_now(file, Events::all().bits()));
        if events.contains(Events::ERR) {
            // It has no trigger yet, and so nothing to wait on.
            return events;
        }
        let is_new = !self.is_added.swap(true, SeqCst);
        if is_new && self.epoll.add(file, Event { bits: EPOLLIN | EPOLLPRI | EPOLLET, token: 0 }).is_err() {
            self.is_added.store(false, SeqCst);
            return events | Events::ERR;
        }
        let mut room = [Event::default()];
        // Adding it gives an event too.
        let has_fired = self.epoll.wait(&mut room, Some(0)).iter().any(|event| !is_new || event.bits & EPOLLPRI != 0);
        if has_fired { events | Events::PRI } else { events }
    }
}
