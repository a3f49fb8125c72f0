//! What an arriving segment does to a connection (RFC 9293, 3.10.7, with the checks of RFC 5961 and RFC 7323).

use super::cubic::Cubic;
use super::receiver::Arrival;
use super::recovery::Ack;
use super::{Connection, Readiness, Shared, State};
use crate::wire::{Flags, Header, Segment, widen};
use crate::{Error, MILLISECOND, Micros, NEVER, SECOND};

/// The least time between answers to segments that do not belong, so that two confused ends cannot keep each other busy.
const CHALLENGE_INTERVAL: Micros = 500 * MILLISECOND;
/// After this long a peer's timestamp clock may have wrapped.
const TIMESTAMP_LIFE: Micros = 24 * 24 * 3600 * SECOND;

impl Connection {
    pub fn receive(&mut self, segment: &Segment, shared: &mut Shared) {
        let header = &segment.header;
        match self.state {
            State::Closed => return,
            State::SynSent => return self.receive_in_syn_sent(segment, shared),
            _ => {}
        }
        let start = widen(header.sequence, self.receiver.next);
        if header.has(Flags::RST) {
            return self.receive_reset(start, shared);
        }
        if header.has(Flags::SYN) {
            return self.receive_late_syn(header, start, shared);
        }
        if !header.has(Flags::ACK) || !self.admit(segment, start, shared) {
            return;
        }
        if self.state == State::SynReceived {
            if !self.is_syn_acked_by(header) {
                return self.refuse(segment, shared);
            }
            if segment.length() == 0 && self.awaits_first_data(shared.now) {
                return;
            }
            self.establish(header, shared.now);
        }
        let ack = widen(header.ack, self.sender.next);
        if ack > self.sender.next || ack + self.sender.max_window < self.sender.unacked {
            return self.challenge(shared);
        }
        (self.last_heard_at, self.unanswered_pokes, self.soft_error) = (shared.now, 0, None);
        if let Some((ours, theirs)) = self.timestamps.as_mut().zip(header.timestamp)
            && start <= self.receiver.acked
        {
            (ours.recent, ours.recent_at) = (theirs.value, shared.now);
        }
        self.receive_ecn(segment, ack);
        self.receive_ack(segment, start, ack, shared);
        if segment.length() > 0 && self.state != State::Closed {
            self.receive_data(segment, start, shared);
        }
    }

    /// Checks that the segment is neither old nor beyond the window, and answers it if it is.
    fn admit(&mut self, segment: &Segment, start: u64, shared: &mut Shared) -> bool {
        let end = start + u64::from(segment.length());
        let stale = self.timestamps.zip(segment.header.timestamp).is_some_and(|(ours, theirs)| {
            (theirs.value.wrapping_sub(ours.recent) as i32) < 0 && shared.now - ours.recent_at < TIMESTAMP_LIFE
        });
        if !stale && end >= self.receiver.acked && start <= self.receiver.window_edge.max(self.receiver.next) {
            return true;
        }
        if start == end || self.state == State::SynReceived {
            self.challenge(shared);
        } else {
            if end <= self.receiver.next {
                self.receiver.note_duplicate(start..end);
            }
            self.ack_at_once(shared);
        }
        false
    }

    fn challenge(&mut self, shared: &mut Shared) {
        if shared.now >= self.quiet_until {
            self.quiet_until = shared.now + CHALLENGE_INTERVAL;
            self.ack_at_once(shared);
        }
    }

    /// Only a reset at exactly the next sequence number counts. TIME-WAIT ignores even that (RFC 1337).
    fn receive_reset(&mut self, start: u64, shared: &mut Shared) {
        let receiver = &self.receiver;
        // A peer that aborts right after its FIN may number the reset like the FIN.
        let exact = start == receiver.next || receiver.fin_received && start + 1 == receiver.next;
        let error = match self.state {
            State::TimeWait => return,
            State::SynReceived => Error::Refused,
            State::CloseWait => Error::BrokenPipe,
            _ => Error::Reset,
        };
        if exact {
            self.terminate(Some(error), shared);
        } else if (receiver.acked..=receiver.window_edge).contains(&start) {
            self.challenge(shared);
        }
    }

    fn receive_late_syn(&mut self, header: &Header, start: u64, shared: &mut Shared) {
        if self.state != State::SynReceived || start + 1 != self.receiver.next {
            self.challenge(shared);
        } else if self.is_syn_acked_by(header) {
            self.establish(header, shared.now);
            self.receiver.ack_due = true;
        } else {
            self.syn_due = true;
        }
    }

    fn receive_ack(&mut self, segment: &Segment, start: u64, number: u64, shared: &mut Shared) {
        let header = &segment.header;
        let echoed_at = self.echoed_at(header, shared.now);
        let sender = &mut self.sender;
        let window = u64::from(header.window) << sender.window_scale;
        let is_bare = segment.length() == 0 && number + window == sender.window_edge;
        if number > sender.unacked || number == sender.unacked && start >= sender.window_set_by {
            (sender.window_edge, sender.window_set_by) = (number + window, start);
            sender.max_window = sender.max_window.max(window);
        }
        if sender.unacked == sender.next && header.sacks[0].is_none() {
            return;
        }
        sender.on_ack(&Ack { number, sacks: &header.sacks, echoed_at, is_bare }, shared.now, &mut shared.pool);
        self.offer_room();
        if self.sender.is_done() {
            match self.state {
                State::FinWait1 => self.enter(State::FinWait2, shared.now),
                State::Closing => self.enter(State::TimeWait, shared.now),
                State::LastAck => self.terminate(None, shared),
                _ => {}
            }
        }
    }

    pub(super) fn echoed_at(&self, header: &Header, now: Micros) -> Option<Micros> {
        let age_ms = self.timestamp(now)?.value.wrapping_sub(header.timestamp?.echo);
        (now / MILLISECOND).checked_sub(age_ms.into()).map(|ms| ms * MILLISECOND)
    }

    fn receive_data(&mut self, segment: &Segment, start: u64, shared: &mut Shared) {
        let is_news = !segment.payload.is_empty() && start + segment.payload.len() as u64 > self.receiver.next;
        if is_news && self.read_shut && self.sender.fin_queued && !self.receiver.fin_received {
            // Nobody will read it (RFC 1122, 4.2.2.13).
            return self.abort(Some(Error::Reset), shared);
        }
        let (readable, finished) = (self.receiver.buffer.len(), self.receiver.fin_received);
        let fin = segment.header.has(Flags::FIN);
        if self.receiver.accept(start, segment.payload, fin, shared.now, &mut shared.pool) == Arrival::Irregular {
            self.ack_at_once(shared);
        }
        if self.receiver.buffer.len() > readable {
            self.news |= Readiness::READABLE;
        }
        if self.receiver.fin_received && (!finished || self.state == State::TimeWait) {
            let state = match self.state {
                State::Established => State::CloseWait,
                State::FinWait1 => State::Closing,
                _ => State::TimeWait,
            };
            self.enter(state, shared.now);
            self.news |= self.readiness();
        }
    }

    /// Changes state, and starts the clock of those states that end by themselves.
    pub(super) fn enter(&mut self, state: State, now: Micros) {
        let lingers = state == State::TimeWait || state == State::FinWait2 && self.orphaned;
        self.state = state;
        self.expires_at = if lingers { now + 60 * SECOND } else { NEVER };
    }

    /// Whether an ICMP error that quotes `sequence` is about a segment in flight (RFC 5927).
    fn is_in_flight(&self, sequence: u32) -> bool {
        !self.state.is_over() && (self.sender.unacked..self.sender.next).contains(&widen(sequence, self.sender.next))
    }

    /// Takes an ICMP report that the segment at `sequence` exceeded a link's `mtu` (RFC 1191, RFC 8201).
    pub fn receive_too_big(&mut self, sequence: u32, mtu: u16) {
        if self.is_in_flight(sequence) {
            self.limit_mtu(mtu.max(self.flow.smallest_mtu()));
        }
    }

    /// Sends no packet longer than `mtu` from now on.
    pub fn limit_mtu(&mut self, mtu: u16) {
        if self.state.is_opening() {
            self.receiver.mss = self.receiver.mss.min(self.flow.segment_size(mtu).into());
        }
        let mss = self.payload_size(self.flow.segment_size(mtu));
        if u64::from(mss) < self.sender.mss {
            self.sender.set_mss(mss);
            // What is in flight was too large for the path, which is no sign of congestion.
            self.sender.board.lose_all();
            if self.state.is_opening() {
                self.sender.cubic = Cubic::new(self.sender.mss);
            }
        }
    }

    /// Takes an ICMP report that the segment at `sequence` could not be delivered. Only a handshake ends by it.
    pub fn receive_unreachable(&mut self, sequence: u32, error: Error, shared: &mut Shared) {
        match self.is_in_flight(sequence) {
            true if self.state.is_opening() => self.terminate(Some(error), shared),
            true => self.soft_error = Some(error),
            false => {}
        }
    }
}
