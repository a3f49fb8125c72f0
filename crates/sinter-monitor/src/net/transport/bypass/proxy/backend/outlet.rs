//! Sending to the frontend, no further ahead than it reads.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::IpAddr;

use super::claim::Shown;
use crate::abi::Result;
use crate::net::bypass::Bypass;
use crate::net::bypass::proxy::message::{Change, Handle, Notice, Reply};
use crate::net::bypass::proxy::ring::RING_BYTES;
use crate::net::bypass::proxy::wire::{MOST_PAYLOAD_BYTES, OVERHEAD_BYTES, Room, Wire};
use crate::sched;

/// The most that one request or one report makes it send.
const STEP_BYTES: usize = 2 * MOST_PAYLOAD_BYTES + 4 * OVERHEAD_BYTES;
/// How many reports it sends before the frontend has to catch up. On one CPU, this bounds the time for which the frontend's
/// guests keep the first domain from the link, and lets peers work on one batch of replies while the next is made.
const REPORTS_AHEAD: usize = 256;

/// The way to the frontend.
pub struct Outlet {
    pub bypass: &'static Bypass,
    pub wire: Arc<Wire>,
    /// Whether nobody reads any more.
    pub is_deaf: bool,
    pub has_sent: bool,
    /// Whether a step is known to fit.
    has_room: bool,
    /// How many have been sent since the ring was last seen to be empty.
    messages: usize,
}

impl Outlet {
    pub fn new(bypass: &'static Bypass, wire: Arc<Wire>) -> Self {
        Self { bypass, wire, is_deaf: false, has_sent: false, has_room: false, messages: 0 }
    }

    /// Only a frontend that lies about its position can have taken back the room.
    pub fn send(&mut self, length: usize, make: impl FnOnce(&mut Room) -> Result<Notice>) -> Result<()> {
        (self.has_sent, self.has_room, self.messages) = (true, false, self.messages + 1);
        if self.is_deaf { Ok(()) } else { self.wire.send(length, make) }
    }

    /// Whether a step fits. If not, the frontend will post when it has made room.
    #[inline]
    pub fn has_room(&mut self) -> Result<bool> {
        self.has_room = self.has_room || self.wire.has_room(STEP_BYTES)?;
        Ok(self.has_room)
    }

    /// Whether it is too far ahead for another report. The frontend will then post when it has caught up.
    #[inline]
    pub fn is_ahead(&mut self) -> Result<bool> {
        if self.messages >= REPORTS_AHEAD && self.wire.has_room(RING_BYTES)? {
            self.messages = 0;
        }
        Ok(self.messages >= REPORTS_AHEAD)
    }

    pub fn tell(&mut self, handle: Handle, change: Change) -> Result<()> {
        self.send(0, |_| Ok(Notice::On(handle, change)))
    }

    pub fn reply(&mut self, outcome: Result<Reply>) -> Result<()> {
        self.send(0, |_| Ok(Notice::Reply(outcome.map_err(|errno| errno.number()))))
    }

    pub fn shown(&self) -> Result<Shown> {
        sched::host_call(|| self.wire.receive_descriptor()).map(Shown::new)
    }

    pub fn describe_link(&mut self) -> Result<()> {
        let Bypass { has_kernel, index, .. } = *self.bypass;
        let mapped = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let mut bytes = Vec::from_iter(self.bypass.link.lock().addresses().iter().flat_map(|own| mapped(own.address)));
        bytes.truncate(MOST_PAYLOAD_BYTES);
        self.send(bytes.len(), |room| room.put(&bytes).map(|()| Notice::Link { has_kernel, index }))
    }
}
