//! Waking a thread once when an epoll instance has events, without taking them.
//!
//! Another thread sets the wire again while that one sleeps on. Were it woken for that too, it would often have had its
//! due of the CPU when the event came, and the host would let it wait for a tick.

use linux_raw_sys::general::{EPOLLIN, EPOLLONESHOT, EPOLLOUT};
use sinter_machine::sys::event::{Doorbell, Epoll, Event};

use crate::abi::Result;

pub(super) struct Tripwire(Epoll);

fn once(bits: u32) -> Event {
    Event { bits: bits | EPOLLONESHOT, token: 0 }
}

impl Tripwire {
    /// A wire that is not set. The doorbell only serves as something that is always writable.
    pub(super) fn new(watched: &Epoll, doorbell: &Doorbell) -> Result<Self> {
        let epoll = Epoll::new()?;
        [watched.descriptor(), doorbell.descriptor()].into_iter().try_for_each(|target| epoll.add(target, once(0)))?;
        Ok(Self(epoll))
    }

    /// Has it trip when `watched` has events, which may be now.
    pub(super) fn set(&self, watched: &Epoll) -> Result<()> {
        self.0.modify(watched.descriptor(), once(EPOLLIN))
    }

    /// Trips it now.
    pub(super) fn trip(&self, doorbell: &Doorbell) {
        // Changing a registration does not fail.
        let _ = self.0.modify(doorbell.descriptor(), once(EPOLLOUT));
    }

    /// Sleeps until it has tripped. It may return early.
    pub(super) fn wait(&self) {
        self.0.wait(&mut [Event::default(); 2], None);
    }
}
