//! One end of a local connection, and how much may wait between two.
//!
//! One queue stands for the writer's send buffer and the reader's receive buffer. Its oldest bytes, as many as the
//! receive buffer holds, count as delivered, and the rest as not yet sent.

use alloc::boxed::Box;
use alloc::sync::Arc;

use super::timers::Timers;
use super::tuning::Tuning;
use crate::abi::errno::{EAGAIN, ECONNRESET, EPIPE};
use crate::abi::{Errno, Result};
use crate::file::ByteQueue;
use crate::net::transport::call::Sleeper;
use crate::net::transport::local::budget::{self, LEAST_BYTES, SCANT_BYTES};
use crate::net::transport::local::ports::Lease;
use crate::net::transport::status::Identity;
use crate::net::transport::stream::Successor;
use crate::net::transport::timestamp::Arrivals;
use crate::net::transport::urgent::Urgent;
use crate::observe::Flow;

/// What makes the kernel keep a port for an end. It is dropped with no lock held.
#[expect(dead_code, reason = "it acts by being dropped")]
pub enum HeldPort {
    /// The port was picked for this connection.
    Leased(Lease),
    /// A host socket that is bound to it: the client's own, or the listener's.
    Bound(Arc<dyn Send + Sync>),
}

/// One end.
#[derive(Default)]
pub struct Side {
    pub incoming: ByteQueue,
    pub reader: Sleeper,
    pub urgent: Urgent,
    pub error: Option<Errno>,
    pub flow: Option<Flow>,
    pub identity: Identity,
    /// What keeps its port from being bound by others.
    pub port: Option<HeldPort>,
    /// The connection has been handed over. Both its ends are dead then.
    pub(super) has_moved: bool,
    pub(super) successor: Option<Successor>,
    pub(super) tuning: Tuning,
    pub(super) timers: Timers,
    /// All that has ever entered `incoming`.
    pub(super) bytes_received: u64,
    /// How many segments those bytes would have taken.
    pub(super) segments_received: u32,
    /// When the last of them came, or else when the connection was made.
    pub(super) received_at: u64,
    /// Kept while it asks for timestamps.
    pub(super) arrivals: Option<Box<Arrivals>>,
    /// It has sent its FIN.
    pub(super) has_finished: bool,
    /// It has the peer's FIN, behind what `incoming` holds.
    pub(super) peer_has_finished: bool,
    pub(super) is_read_shut: bool,
    /// Its socket is gone.
    pub(super) is_orphan: bool,
    /// It was reset, or its handshake failed.
    pub(super) is_dead: bool,
    /// It has found the peer's queue full, and is to be told when there is room.
    pub(super) wants_room: bool,
}

impl Side {
    /// Ends this side with an error.
    pub fn fail(&mut self, errno: Errno) {
        if !self.is_closed() {
            (self.is_dead, self.error) = (true, Some(errno));
            self.reader.wake();
        }
    }

    /// Takes a reset.
    pub(super) fn reset(&mut self) {
        self.fail(if self.peer_has_finished { EPIPE } else { ECONNRESET });
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_dead || self.has_finished && self.peer_has_finished
    }

    #[inline]
    pub(super) fn has_enough(&self) -> bool {
        self.incoming.len() >= self.tuning.low_water as usize + self.urgent.window(0).0
    }

    /// What a read gives when there are no bytes for it.
    pub(super) fn without_bytes(&mut self) -> Result<usize> {
        if self.has_moved {
            return Err(crate::abi::errno::ERESTARTNOINTR);
        }
        if self.peer_has_finished {
            return Ok(0);
        }
        self.error.take().map_or(if self.is_dead || self.is_read_shut { Ok(0) } else { Err(EAGAIN) }, Err)
    }

    #[inline]
    pub(super) fn consumed(&mut self, count: usize) {
        self.urgent.advance(count);
        self.flow.as_ref().inspect(|flow| flow.received(count));
    }
}

/// How many bytes may wait between a writer and its reader, if `wanted` more are to be written.
#[inline]
pub(super) fn capacity(writer: &Side, reader: &Side, wanted: usize) -> usize {
    let granted = writer.tuning.send_bytes as usize + reader.tuning.receive_bytes as usize;
    if reader.incoming.len() + wanted <= LEAST_BYTES {
        return granted;
    }
    granted.min(budget::most_queued().max(reader.tuning.low_water as usize))
}

/// Linux calls a socket writable while a third of its buffer is free.
#[inline]
pub(super) fn has_room(writer: &Side, reader: &Side) -> bool {
    let (most, receive_bytes) = (capacity(writer, reader, 1), reader.tuning.receive_bytes as usize);
    let always = SCANT_BYTES.max(reader.tuning.low_water as usize).min(receive_bytes).min(most);
    !writer.timers.is_paced
        && reader.incoming.len() < most.saturating_sub(writer.tuning.send_bytes as usize / 3).max(always)
}

/// How many bytes the reader's receive buffer holds. Linux's grows as its reader proves able to keep up.
pub(super) fn window(writer: &Side, reader: &Side) -> usize {
    let bytes_read = reader.bytes_received - reader.incoming.len() as u64;
    let growth =
        if reader.tuning.is_receive_fixed { 0 } else { bytes_read.min(u64::from(writer.tuning.send_bytes) / 2) };
    reader.tuning.receive_bytes as usize + growth as usize
}

/// How many of the waiting bytes Linux would still have in the writer's send buffer.
#[inline]
pub(super) fn unsent(writer: &Side, reader: &Side) -> usize {
    if reader.incoming.len() <= reader.tuning.receive_bytes as usize || reader.is_closed() {
        return 0;
    }
    reader.incoming.len().saturating_sub(window(writer, reader))
}
