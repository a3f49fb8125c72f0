//! The segments that a connection sends.

use super::{Connection, Shared, State};
use crate::wire::{Envelope, Flags, Flow, Header, Segment, Timestamp};
use crate::{Error, Link, LinkFull, MILLISECOND, Micros, NEVER};
use core::ops::Range;

impl Connection {
    /// Whether [`transmit`](Self::transmit) may have something to send.
    pub fn wants_to_transmit(&self) -> bool {
        match self.state {
            State::Closed => false,
            State::SynSent | State::SynReceived => self.syn_due,
            _ => self.receiver.ack_due || self.poke_due || self.sender.has_backlog(),
        }
    }

    /// Sends all that is due and that the windows allow.
    pub fn transmit(&mut self, shared: &mut Shared, link: &mut impl Link) -> Result<(), LinkFull> {
        let now = shared.now;
        if !self.wants_to_transmit() {
            return Ok(());
        }
        if self.state.is_opening() {
            self.syn_header(now).send_bare(&self.envelope(), &self.flow, link)?;
            self.syn_sent(now);
            return Ok(());
        }
        while let Some(range) = self.sender.choose(now, &self.options, shared.segmentation_offload) {
            self.send_data(range, shared, link)?;
        }
        self.sender.recovery.probe_due = false;
        self.watch_window(now);
        if self.poke_due {
            // A number that the peer has already acknowledged makes it say where it stands.
            self.send_ack(self.sender.unacked - 1, now, link)?;
            (self.poke_due, self.receiver.ack_due) = (false, self.receiver.next > self.receiver.acked);
        }
        if self.receiver.ack_due {
            self.send_ack(self.acceptable_sequence(), now, link)?;
        }
        Ok(())
    }

    pub(super) fn timestamp(&self, now: Micros) -> Option<Timestamp> {
        let clock = (now / MILLISECOND) as u32;
        self.timestamps.map(|state| Timestamp { value: clock.wrapping_add(state.offset), echo: state.recent })
    }

    pub(super) fn header(&self, sequence: u64, now: Micros) -> Header {
        Header {
            flags: Flags::ACK,
            ecn: self.ecn_flags(),
            sequence: sequence as u32,
            ack: self.receiver.next as u32,
            window: self.receiver.window(&self.options),
            timestamp: self.timestamp(now),
            ..Header::default()
        }
    }

    /// The next sequence number, unless the peer has drawn its window back behind that.
    fn acceptable_sequence(&self) -> u64 {
        let sender = &self.sender;
        let rounding = 1 << sender.window_scale;
        if sender.next <= sender.window_edge + rounding { sender.next } else { sender.window_edge.max(sender.unacked) }
    }

    fn send_data(&mut self, range: Range<u64>, shared: &mut Shared, link: &mut impl Link) -> Result<(), LinkFull> {
        let mut header = self.header(range.start, shared.now);
        header.flags.set(Flags::FIN, range.end > self.sender.end);
        header.flags.set(Flags::PSH, range.end >= self.sender.end && range.start < self.sender.end);
        let mut envelope = self.envelope();
        if range.start == self.sender.next && range.start < self.sender.end {
            let (codepoint, flags) = self.ecn_for_new_data();
            envelope.traffic_class |= codepoint;
            header.ecn |= flags;
        }
        header.send(&envelope, &self.flow, self.sender.payload(&range), self.sender.mss as usize, link)?;
        self.note_ecn_sent(header.ecn);
        shared.counters.retransmissions += u64::from(range.start < self.sender.next);
        self.receiver.advertised(header.window);
        self.receiver.note_sending(shared.now);
        self.sender.sent(range, shared.now);
        (self.window_probes, self.window_probe_at) = (0, NEVER);
        Ok(())
    }

    /// Only these bare segments carry SACK blocks, so that the size of a full segment never changes.
    fn send_ack(&mut self, sequence: u64, now: Micros, link: &mut impl Link) -> Result<(), LinkFull> {
        let mut header = self.header(sequence, now);
        if self.sender.sack {
            header.sacks = self.receiver.take_sacks();
        }
        header.send_bare(&self.envelope(), &self.flow, link)?;
        if sequence >= self.sender.unacked {
            self.receiver.advertised(header.window);
        }
        Ok(())
    }

    /// Acknowledges the present state, which later segments of the same batch would hide from the peer.
    pub(super) fn ack_at_once(&mut self, shared: &mut Shared) {
        if self.state == State::SynReceived {
            self.syn_due = true;
        } else if self.send_ack(self.acceptable_sequence(), shared.now, &mut shared.outbox).is_err() {
            self.receiver.ack_due = true;
        } else if self.acceptable_sequence() < self.sender.next {
            // The peer may have taken the data beyond its window after all, and then heeds only this number.
            let _ = self.send_ack(self.sender.next, shared.now, &mut shared.outbox);
        }
    }

    /// Answers a segment that belongs to some other connection between the same ports.
    pub(super) fn refuse(&self, segment: &Segment, shared: &mut Shared) {
        if let Some(reset) = segment.refusal() {
            shared.send_reset(&reset, &self.envelope(), &self.flow);
        }
    }

    /// Ends the connection at once, and tells the peer.
    pub fn abort(&mut self, error: Option<Error>, shared: &mut Shared) {
        if !self.state.is_over() && self.state != State::SynSent {
            let sequence = if self.state.is_opening() { self.sender.next } else { self.acceptable_sequence() };
            let reset = Header { flags: Flags::RST | Flags::ACK, ..self.header(sequence, shared.now) };
            shared.send_reset(&reset, &self.envelope(), &self.flow);
        }
        self.terminate(error, shared);
    }
}

impl Shared {
    /// Queues a reset. If it is lost, the peer's next segment draws another.
    pub fn send_reset(&mut self, reset: &Header, envelope: &Envelope, flow: &Flow) {
        self.counters.resets_sent += u64::from(reset.send_bare(envelope, flow, &mut self.outbox).is_ok());
    }
}
