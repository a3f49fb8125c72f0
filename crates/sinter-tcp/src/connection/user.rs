//! What the user does with a connection: write, read, shut down, close, and look.

use super::{Connection, Readiness, Shared, State};
use crate::{Error, Micros, Options};
use core::net::SocketAddr;

/// A connection's present figures, for `TCP_INFO` and the like. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Info {
    /// The state.
    pub state: State,
    /// Our end.
    pub local: SocketAddr,
    /// The peer's end.
    pub remote: SocketAddr,
    /// Received and not read: `SIOCINQ`.
    pub unread: usize,
    /// Written and not acknowledged: `SIOCOUTQ`.
    pub unacknowledged: usize,
    /// Written and not sent: `SIOCOUTQNSD`.
    pub unsent: usize,
    /// How much the send buffer may hold.
    pub send_buffer: usize,
    /// How much the receive buffer may hold.
    pub receive_buffer: usize,
    /// The payload of a full segment.
    pub segment_size: usize,
    /// The longest packet that is sent.
    pub mtu: usize,
    /// Sent and acknowledged.
    pub bytes_acknowledged: u64,
    /// Received in order.
    pub bytes_received: u64,
    /// The congestion window.
    pub congestion_window: usize,
    /// The slow-start threshold.
    pub slow_start_threshold: usize,
    /// The smoothed round trip, or zero if none was measured.
    pub rtt: Micros,
    /// Its mean deviation.
    pub rtt_variation: Micros,
    /// The retransmission timeout.
    pub timeout: Micros,
    /// Segments that were sent again.
    pub retransmissions: u32,
    /// When data last left.
    pub last_sent_at: Micros,
    /// When a segment last came.
    pub last_heard_at: Micros,
}

/// Passes `runs` to `copy` until it takes less than it is given. An error counts only if nothing was copied.
fn copy_runs<R: AsRef<[u8]>, E>(runs: [R; 2], mut copy: impl FnMut(R) -> Result<usize, E>) -> Result<usize, E> {
    let mut total = 0;
    for run in runs.into_iter().filter(|run| !run.as_ref().is_empty()) {
        let length = run.as_ref().len();
        match copy(run) {
            Ok(count) if count >= length => total += length,
            Ok(count) => return Ok(total + count),
            Err(error) if total == 0 => return Err(error),
            Err(_) => break,
        }
    }
    Ok(total)
}

impl Connection {
    /// Whether a third of the send buffer is free, which is when Linux calls a socket writable.
    pub(super) fn has_room(&self) -> bool {
        3 * self.sender.buffer.len() <= 2 * self.sender.capacity(&self.options) && !self.has_enough_unsent()
    }

    fn has_enough_unsent(&self) -> bool {
        self.options.unsent_limit.is_some_and(|limit| self.sender.end.saturating_sub(self.sender.next) >= limit.into())
    }

    /// Tells a user who is waiting for room that there is some, if there is.
    pub(super) fn offer_room(&mut self) {
        if self.wants_room && self.has_room() {
            self.wants_room = false;
            self.news |= Readiness::WRITABLE;
        }
    }

    pub(super) fn is_write_shut(&self) -> bool {
        self.sender.fin_queued || self.state == State::Closed
    }

    pub(super) fn is_read_shut(&self) -> bool {
        self.read_shut || self.receiver.fin_received || self.state == State::Closed
    }

    pub(super) fn low_water(&self) -> usize {
        (self.options.low_water as usize).clamp(1, self.receiver.capacity(&self.options) / 2)
    }

    pub fn readiness(&self) -> Readiness {
        let mut ready = Readiness::empty();
        if !self.state.is_opening() {
            ready.set(Readiness::READABLE, self.receiver.buffer.len() >= self.low_water() || self.is_read_shut());
            ready.set(Readiness::WRITABLE, !self.wants_room && self.has_room() || self.is_write_shut());
            ready.set(Readiness::READ_HANG_UP, self.is_read_shut());
            ready.set(Readiness::HANG_UP, self.is_read_shut() && self.is_write_shut());
            ready.set(Readiness::ERROR, self.error.is_some());
        }
        ready
    }

    /// How many bytes are unread, for a user who may leave them so.
    pub fn look(&mut self) -> usize {
        self.receiver.note_look();
        self.receiver.buffer.len()
    }

    pub fn take_error(&mut self) -> Option<Error> {
        self.error.take()
    }

    pub fn write<E: From<Error>>(
        &mut self,
        length: usize,
        more: bool,
        shared: &mut Shared,
        fill: impl FnMut(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if self.is_write_shut() {
            return Err(self.take_error().unwrap_or(Error::BrokenPipe).into());
        }
        if self.state.is_opening() {
            return Err(Error::WouldBlock.into());
        }
        let (held, capacity) = (self.sender.buffer.len(), self.sender.capacity(&self.options));
        let capacity = if self.has_enough_unsent() { held } else { capacity };
        let end = self.sender.buffer.reserve(held.saturating_add(length).min(capacity.max(held)), &mut shared.pool);
        self.append(end, length, more, shared, fill)
    }

    /// Fills the send buffer up to `end`, which has been reserved, for a write of `length` bytes.
    #[inline]
    pub(super) fn append<E: From<Error>>(
        &mut self,
        end: usize,
        length: usize,
        more: bool,
        shared: &mut Shared,
        fill: impl FnMut(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let (held, buffer) = (self.sender.buffer.len(), &mut self.sender.buffer);
        if end == held && length > 0 {
            self.wants_room = true;
            return Err(Error::WouldBlock.into());
        }
        let result = copy_runs(buffer.slices_mut(held..end), fill);
        let count = *result.as_ref().unwrap_or(&0);
        buffer.commit(count);
        // Gives back a block that was reserved in vain.
        buffer.consume(0, &mut shared.pool);
        self.sender.end += count as u64;
        self.sender.written += count as u64;
        self.sender.more = more && count == length;
        self.wants_room = held + count == end && count < length || !self.has_room();
        result
    }

    /// Passes up to `length` bytes to `drain`, after the first `skip`, and leaves them in the buffer.
    pub fn peek<E: From<Error>>(
        &mut self,
        skip: usize,
        length: usize,
        drain: impl FnMut(&[u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let held = self.look();
        if skip < held {
            return copy_runs(self.receiver.buffer.slices(skip..held.min(skip.saturating_add(length))), drain);
        }
        if self.receiver.fin_received {
            return Ok(0);
        }
        match self.take_error() {
            Some(error) => Err(error.into()),
            None if self.is_read_shut() => Ok(0),
            None => Err(Error::WouldBlock.into()),
        }
    }

    pub fn consume(&mut self, count: usize, shared: &mut Shared) {
        self.receiver.consume(count, shared.now, self.sender.rtt.smoothed, &self.options, &mut shared.pool);
    }

    pub fn shut_down_read(&mut self) {
        self.read_shut = true;
        self.news |= self.readiness();
    }

    pub fn shut_down_write(&mut self, shared: &mut Shared) {
        match self.state {
            State::SynSent | State::SynReceived => return self.abort(Some(Error::Reset), shared),
            State::Established => self.state = State::FinWait1,
            State::CloseWait => self.state = State::LastAck,
            _ => return,
        }
        self.sender.fin_queued = true;
        self.news |= self.readiness();
    }

    /// Leaves the connection to finish by itself. Unread data makes that a reset (RFC 2525, 2.17).
    pub fn close(&mut self, shared: &mut Shared) {
        (self.orphaned, self.read_shut) = (true, true);
        if self.receiver.buffer.len() > 0 {
            self.abort(None, shared);
        } else if self.state == State::FinWait2 {
            self.enter(State::FinWait2, shared.now);
        } else {
            self.shut_down_write(shared);
        }
    }

    pub fn set_options(&mut self, options: Options) {
        let released = self.options.cork && !options.cork || options.no_delay && !self.options.no_delay;
        self.sender.push |= released && self.sender.next < self.sender.end;
        let resized =
            (options.send_buffer, options.receive_buffer) != (self.options.send_buffer, self.options.receive_buffer);
        self.options = options;
        if resized && !self.state.is_opening() {
            self.receiver.reopen_window(&options);
            self.wants_room = !self.has_room();
            self.news |= self.readiness() & Readiness::WRITABLE;
        }
    }

    /// `TCP_QUICKACK`: leaves or enters the mode in which acknowledgements wait for a reply.
    pub fn set_quick_ack(&mut self, quick: bool) {
        self.receiver.interactive = !quick;
        self.receiver.ack_due |= quick && self.receiver.next > self.receiver.acked;
    }

    pub fn info(&self) -> Info {
        let sender = &self.sender;
        Info {
            state: self.state,
            local: self.flow.local_end(),
            remote: self.flow.remote_end(),
            unread: self.receiver.buffer.len(),
            unacknowledged: sender.buffer.len(),
            unsent: (sender.end.saturating_sub(sender.next) as usize).min(sender.buffer.len()),
            send_buffer: sender.capacity(&self.options),
            receive_buffer: self.receiver.capacity(&self.options),
            segment_size: sender.mss as usize,
            mtu: sender.mss as usize + usize::from(u16::MAX - self.payload_size(self.flow.segment_size(u16::MAX))),
            bytes_acknowledged: sender.written - sender.buffer.len() as u64,
            bytes_received: self.receiver.received,
            congestion_window: sender.cubic.window as usize,
            slow_start_threshold: sender.cubic.threshold as usize,
            rtt: sender.rtt.smoothed,
            rtt_variation: sender.rtt.variation,
            timeout: sender.rtt.timeout(sender.recovery.backoff),
            retransmissions: sender.recovery.retransmissions,
            last_sent_at: sender.last_sent_at,
            last_heard_at: self.last_heard_at,
        }
    }
}
