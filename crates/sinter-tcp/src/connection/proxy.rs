//! For an owner whose user is elsewhere, and so reads from a copy and writes ahead of the stack.

use serde::{Deserialize, Serialize};

use super::{Connection, Shared, State};
use crate::Error;

/// What it takes to work out a connection's readiness, and how a read or a write ends, away from the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The state.
    pub state: State,
    /// The error that the user has yet to take.
    pub error: Option<Error>,
    /// Whether the peer's FIN has come. A read then finds the end of the stream before any error.
    pub has_peer_finished: bool,
    /// Whether a read finds the end of the stream after the unread bytes.
    pub is_read_shut: bool,
    /// Whether a write fails.
    pub is_write_shut: bool,
    /// How many unread bytes make it readable.
    pub low_water: u32,
}

impl Connection {
    pub fn summary(&self) -> Summary {
        Summary {
            state: self.state,
            error: self.error,
            has_peer_finished: self.receiver.fin_received,
            is_read_shut: self.is_read_shut(),
            is_write_shut: self.is_write_shut(),
            low_water: self.low_water() as u32,
        }
    }

    pub fn unread(&self) -> usize {
        self.receiver.buffer.len()
    }

    pub fn promise_room(&mut self, shared: &Shared) -> usize {
        if self.state.is_opening() || self.is_write_shut() {
            return 0;
        }
        let (buffer, unsent) = (&self.sender.buffer, self.sender.end.saturating_sub(self.sender.next) as usize);
        let room = buffer.reach(self.sender.capacity(&self.options), &shared.pool).saturating_sub(buffer.len());
        // As on Linux, the write that reaches the limit may pass it by a segment.
        let limit = |limit: u32| (limit as usize).saturating_sub(unsent) + self.sender.mss as usize;
        let room = if self.has_room() { room.min(self.options.unsent_limit.map_or(room, limit)) } else { 0 };
        self.wants_room |= room == 0;
        room
    }

    pub fn write_promised<E: From<Error>>(
        &mut self,
        length: usize,
        more: bool,
        shared: &mut Shared,
        fill: impl FnMut(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if self.state.is_opening() || self.is_write_shut() {
            return Err(Error::BrokenPipe.into());
        }
        let wanted = self.sender.buffer.len().saturating_add(length);
        let end = self.sender.buffer.overdraw(wanted, &mut shared.pool);
        self.append(end, length, more, shared, fill)
    }
}
