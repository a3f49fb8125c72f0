//! The two ends of a local connection, and the rules by which they change. Nothing here waits or reads a clock.

use linux_raw_sys::net::{MSG_PEEK, MSG_TRUNC};

use super::side::{HeldPort, Side, capacity, has_room, unsent, window};
use super::tuning::Tuning;
use super::{CLIENT, SERVER};
use crate::abi::errno::{EAGAIN, ECONNRESET, EPIPE};
use crate::abi::{Events, Result, Sink, Source};
use crate::file::ByteQueue;
use crate::net::Incoming;
use crate::net::transport::status::{Direction, State, Status};
use crate::net::transport::timestamp::Arrivals;
use crate::net::transport::urgent::Urgent;
use crate::observe::capture;

/// A writer that gets this far ahead lets the reader run, while the bytes are still in the cache.
const LEAD_BYTES: usize = 256 << 10;
const MTU: u32 = 65535;
pub(super) const SEGMENT_BYTES: u32 = 65483;
pub(super) const NS_PER_MS: u64 = 1_000_000;

/// What a write did.
pub struct Sent {
    pub count: usize,
    /// What to tell the writer's waiters, and the reader's.
    pub events: [Events; 2],
    /// How many bytes now wait.
    pub queued: usize,
    pub is_far_ahead: bool,
    /// When [`Ends::expire`] is due.
    pub deadline: Option<u64>,
}

/// Both ends. Methods take the index of the one that acts.
#[derive(Default)]
pub struct Ends {
    pub sides: [Side; 2],
    pub(super) is_established: bool,
}

impl Ends {
    /// The end that acts, and its peer.
    #[inline]
    pub(super) fn pair(&mut self, own: usize) -> (&mut Side, &mut Side) {
        let [client, server] = &mut self.sides;
        if own == CLIENT { (client, server) } else { (server, client) }
    }

    /// False if the client has given up.
    pub fn establish(&mut self, server: Tuning, now: u64) -> bool {
        self.sides.iter_mut().for_each(|side| side.received_at = now);
        self.is_established = !self.sides[CLIENT].is_dead;
        self.tune(SERVER, server);
        self.is_established
    }

    /// Returns what to tell this end's waiters, and the peer's.
    pub fn tune(&mut self, own: usize, tuning: Tuning) -> [Events; 2] {
        let (side, peer) = self.pair(own);
        let had_enough = side.has_enough();
        (side.tuning, side.urgent.is_inline) = (tuning, tuning.is_urgent_inline);
        Arrivals::follow(&mut side.arrivals, tuning.timestamp, side.bytes_received);
        let mut events =
            [(side.wants_room, &*side, &*peer), (peer.wants_room, &*peer, &*side)].map(|(wants, writer, reader)| {
                if wants && has_room(writer, reader) { Events::WRITABLE } else { Events::empty() }
            });
        if side.has_enough() && !had_enough {
            side.reader.wake();
            events[0] |= Events::READABLE;
        }
        events
    }

    /// A FIN follows the bytes that were written before it, so it has not arrived while any of those is unsent.
    pub fn state(&self, own: usize) -> State {
        let (side, peer) = (&self.sides[own], &self.sides[own ^ 1]);
        match (side.has_finished, side.peer_has_finished) {
            _ if side.is_closed() => State::Closed,
            _ if !self.is_established => State::SynSent,
            (true, _) if unsent(side, peer) != 0 => State::FinWait1,
            (true, _) => State::FinWait2,
            (_, true) if unsent(peer, side) == 0 => State::CloseWait,
            _ => State::Established,
        }
    }

    /// Takes the ports of the ends that are closed.
    pub fn take_free_ports(&mut self) -> [Option<HeldPort>; 2] {
        self.sides.each_mut().map(|side| if side.is_closed() { side.port.take() } else { None })
    }

    pub fn status(&self, own: usize, now: u64) -> Status {
        /// What TCP's timestamps take of each segment.
        const OPTION_BYTES: u32 = 12;
        let (side, peer) = (&self.sides[own], &self.sides[own ^ 1]);
        let (unsent, undelivered) = (unsent(side, peer), unsent(peer, side));
        let direction = |writer: &Side, reader: &Side| Direction {
            idle_ms: (now.saturating_sub(reader.received_at) / NS_PER_MS) as u32,
            data_segments: reader.segments_received,
            window_bytes: window(writer, reader).saturating_sub(reader.incoming.len()) as u32,
        };
        let limits = self.sides.iter().map(|side| u32::from(side.tuning.most_segment_bytes)).filter(|&it| it != 0);
        let bytes_sent = peer.bytes_received - unsent as u64;
        Status {
            state: self.state(own),
            unread: side.urgent.before_mark(side.incoming.len() - undelivered),
            unacknowledged: unsent,
            unsent,
            is_at_mark: side.urgent.is_at_mark(),
            mtu: MTU,
            segment_bytes: limits.min().map_or(SEGMENT_BYTES, |limit| limit.saturating_sub(OPTION_BYTES)),
            round_trip_us: 1,
            congestion_window: 10,
            retransmissions: 0,
            // The client's SYN counts as a byte.
            bytes_acknowledged: bytes_sent + u64::from(own == CLIENT && self.is_established),
            bytes_sent,
            bytes_received: side.bytes_received - undelivered as u64,
            outgoing: direction(side, peer),
            incoming: direction(peer, side),
            most_rate: Some(side.tuning.most_rate).filter(|&rate| rate != 0),
        }
    }

    /// As Linux's `tcp_poll`.
    #[inline]
    pub fn readiness(&mut self, own: usize) -> Events {
        let is_established = self.is_established;
        let (side, peer) = self.pair(own);
        let is_read_over = side.is_dead || side.peer_has_finished && unsent(peer, side) == 0 || side.is_read_shut;
        let is_write_over = side.is_dead || side.has_finished;
        let is_writable = is_write_over || is_established && has_room(side, peer);
        side.wants_room |= !is_writable;
        let mut events = Events::empty();
        events.set(Events::READABLE, is_read_over || side.has_enough());
        events.set(Events::WRITABLE, is_writable);
        events.set(Events::PRI, side.urgent.is_pending());
        events.set(Events::RDHUP, is_read_over);
        events.set(Events::HUP, is_read_over && is_write_over);
        events.set(Events::ERR, side.error.is_some());
        if side.has_moved { Events::empty() } else { events }
    }

    /// The readiness of an end that is open both ways and has room, or else nothing.
    #[inline]
    pub fn plain_readiness(&self, own: usize) -> Events {
        let (side, peer) = (&self.sides[own], &self.sides[own ^ 1]);
        let is_ending = side.is_dead | side.has_finished | side.peer_has_finished | side.is_read_shut | side.is_orphan;
        if is_ending
            || !self.is_established
            || side.urgent.is_pending()
            || side.error.is_some()
            || !has_room(side, peer)
        {
            return Events::empty();
        }
        if side.has_enough() { Events::READABLE | Events::WRITABLE } else { Events::WRITABLE }
    }

    #[inline]
    pub fn send(&mut self, own: usize, source: &mut Source, is_urgent: bool, now: u64) -> Result<Sent> {
        let is_established = self.is_established;
        let (side, peer) = self.pair(own);
        if side.is_dead || side.has_finished {
            if side.has_moved {
                return Err(crate::abi::errno::ERESTARTNOINTR);
            }
            return Err(side.error.take().unwrap_or(EPIPE));
        }
        if peer.is_orphan || peer.is_read_shut && peer.has_finished {
            return Ok(provoke_reset(side, peer, source));
        }
        let (wanted, before) = (source.remaining(), peer.incoming.len());
        let room = capacity(side, peer, wanted).saturating_sub(before).min(side.paced_room());
        side.wants_room |= room < wanted;
        if !is_established || room == 0 && wanted != 0 {
            return Err(EAGAIN);
        }
        let count = peer.incoming.push(source, room)?;
        peer.bytes_received += count as u64;
        peer.segments_received = peer.segments_received.wrapping_add((count as u32).div_ceil(SEGMENT_BYTES));
        peer.received_at = now;
        if let Some(arrivals) = &mut peer.arrivals {
            arrivals.note(peer.bytes_received, before + count);
        }
        if let Some(flow) = &side.flow {
            flow.sent(count);
            if capture::TAP.is_on() {
                peer.incoming.pieces(before).for_each(|piece| flow.capture_sent(piece));
            }
        }
        let mut events = Events::empty();
        if is_urgent && count != 0 {
            // An urgent byte that the reader has reached is lost to the next one.
            let lost = peer.incoming.discard(peer.urgent.window(0).0);
            peer.urgent.set(before + count - lost);
            events = Events::PRI;
        }
        if count != 0 && peer.has_enough() {
            peer.reader.wake();
            events |= Events::READABLE;
        }
        let is_far_ahead = before / LEAD_BYTES != (before + count) / LEAD_BYTES;
        let deadline = if side.tuning.is_timed() { self.note_sent(own, count, now) } else { None };
        Ok(Sent { count, events: [Events::empty(), events], queued: before + count, is_far_ahead, deadline })
    }

    /// Returns how many bytes, and what to tell the reader's waiters and the writer's.
    #[inline]
    pub fn receive(
        &mut self,
        own: usize,
        sink: &mut Sink,
        (flags, offset): (u32, usize),
        extra: Option<&mut Incoming>,
        now: impl FnOnce() -> u64,
    ) -> Result<(usize, [Events; 2])> {
        let (side, peer) = self.pair(own);
        let (nothing, had_unsent) = ([Events::empty(); 2], unsent(peer, side) != 0);
        let (mut skip, most) = side.urgent.window(offset);
        if skip != 0 && sink.remaining() == 0 {
            return Ok((0, nothing));
        }
        if skip != 0 && flags & MSG_PEEK == 0 {
            let count = side.incoming.discard(core::mem::take(&mut skip));
            side.consumed(count);
        }
        let available = side.incoming.len().saturating_sub(offset + skip);
        if available == 0 {
            return side.without_bytes().map(|count| (count, nothing));
        }
        let count = match flags & (MSG_PEEK | MSG_TRUNC) {
            0 => side.incoming.pop(sink, most)?,
            MSG_PEEK => side.incoming.peek(offset + skip, sink, most)?,
            _ => {
                let count = available.min(most).min(sink.remaining());
                sink.skip(count);
                if flags & MSG_PEEK == 0 { side.incoming.discard(count) } else { count }
            }
        };
        if flags & MSG_PEEK == 0 {
            side.consumed(count);
        }
        if let Some(arrivals) = &side.arrivals
            && let Some(extra) = extra.filter(|_| count != 0)
        {
            let peeked = if flags & MSG_PEEK == 0 { 0 } else { offset + skip + count };
            extra.control.extend(arrivals.message(side.bytes_received - (side.incoming.len() - peeked) as u64));
        }
        let mut events = nothing;
        if had_unsent && flags & MSG_PEEK == 0 {
            // More has arrived in the receive buffer, which a reader that trusts `FIONREAD` waits to hear.
            events[0] = Events::READABLE | Events::RDHUP;
            peer.timers.note_progress(now());
        }
        if peer.wants_room && has_room(peer, side) {
            (peer.wants_room, events[1]) = (false, Events::WRITABLE);
        }
        Ok((count, events))
    }

    /// Returns whether the peer has news.
    pub fn shut_down(&mut self, own: usize, read: bool, write: bool) -> bool {
        let (side, peer) = self.pair(own);
        side.is_read_shut |= read;
        side.reader.wake();
        let sends_fin = write && !side.has_finished && !side.is_dead;
        if sends_fin {
            side.has_finished = true;
            side.flow.as_ref().inspect(|flow| flow.capture_finish());
            peer.peer_has_finished = !peer.is_dead;
            peer.reader.wake();
        }
        sends_fin
    }

    /// Returns whether the peer has news. A close that leaves bytes unread is a reset.
    pub fn close(&mut self, own: usize, reset: bool) -> bool {
        let resets = reset || !self.is_established || !self.sides[own].incoming.is_empty();
        let has_news = if resets { !self.sides[own].is_closed() } else { self.shut_down(own, true, true) };
        let (side, peer) = self.pair(own);
        let resets = if resets { has_news } else { side.tuning.skips_fin_wait && !side.is_closed() };
        if resets {
            side.fail(ECONNRESET);
            peer.reset();
        }
        (side.is_orphan, side.incoming, side.flow) = (true, ByteQueue::new(), None);
        (side.urgent, side.identity.inode) = (Urgent::default(), 0);
        has_news || resets
    }
}

/// A write to a peer that will read no more succeeds, and is answered with a reset.
#[cold]
fn provoke_reset(side: &mut Side, peer: &mut Side, source: &mut Source) -> Sent {
    let count = source.remaining().min(side.tuning.send_bytes as usize);
    source.skip(count);
    if count != 0 {
        peer.fail(ECONNRESET);
        side.reset();
    }
    Sent { count, events: [Events::all(); 2], queued: 0, is_far_ahead: false, deadline: None }
}
