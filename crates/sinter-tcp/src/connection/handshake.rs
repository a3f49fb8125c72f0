//! Opening a connection: actively, passively, simultaneously, and from a SYN cookie.

use super::receiver::{Receiver, WINDOW_SCALE};
use super::{Connection, Readiness, Shared, State, Timestamps, cubic::Cubic, sender::Sender};
use crate::wire::{
    EcnFlags, Envelope, Flags, Flow, Header, Segment, SynOptions, TIMESTAMP_BYTES, widen, widen_initial,
};
use crate::{Error, MILLISECOND, Micros, NEVER, Options, SECOND};

impl Connection {
    /// A connection that is about to send its SYN. `numbers` are its first sequence number and its timestamp offset.
    pub fn new(flow: Flow, envelope: Envelope, options: Options, mtu: u16, numbers: (u32, u32), now: Micros) -> Self {
        Self {
            state: State::SynSent,
            flow,
            own_mac: envelope.source_mac,
            next_hop_mac: envelope.destination_mac,
            news: Readiness::empty(),
            orphaned: false,
            options,
            sender: Sender::new(widen_initial(numbers.0)),
            receiver: Receiver::new(flow.segment_size(mtu).min(options.max_segment.unwrap_or(u16::MAX))),
            timestamps: Some(Timestamps { offset: numbers.1, recent: 0, recent_at: now }),
            ecn: None,
            error: None,
            soft_error: None,
            read_shut: false,
            wants_room: false,
            syn_due: true,
            poke_due: false,
            unanswered_pokes: 0,
            window_probes: 0,
            window_probe_at: NEVER,
            last_heard_at: now,
            quiet_until: 0,
            expires_at: NEVER,
        }
    }

    /// Takes the peer's SYN, and settles on the options that both sides have.
    pub fn take_syn(&mut self, syn: &Header, now: Micros) {
        self.state = State::SynReceived;
        let both = self.timestamps.zip(syn.timestamp);
        self.timestamps = both.map(|(ours, theirs)| Timestamps { recent: theirs.value, recent_at: now, ..ours });
        if let Some(scale) = syn.syn.window_scale {
            (self.sender.window_scale, self.receiver.window_scale) = (scale, WINDOW_SCALE);
        }
        self.sender.sack = syn.syn.sack;
        self.sender.set_mss(self.payload_size(syn.syn.segment_size(&self.flow).min(self.receiver.mss as u16)));
        self.sender.cubic = Cubic::new(self.sender.mss);
        self.receiver.start(widen_initial(syn.sequence), &self.options);
    }

    /// The payload that fits beside the options in a segment of `size`.
    pub(super) fn payload_size(&self, size: u16) -> u16 {
        size.saturating_sub(self.timestamps.map_or(0, |_| TIMESTAMP_BYTES))
    }

    /// Our SYN, or our answer to the peer's.
    pub fn syn_header(&self, now: Micros) -> Header {
        let first = self.state == State::SynSent;
        Header {
            flags: if first { Flags::SYN } else { Flags::SYN | Flags::ACK },
            ecn: if self.ecn.is_some() { EcnFlags::ECE } else { EcnFlags::empty() },
            window: self.receiver.syn_window(&self.options),
            syn: SynOptions {
                max_segment: Some(self.receiver.mss as u16),
                window_scale: (first || self.receiver.window_scale > 0).then_some(WINDOW_SCALE),
                sack: first || self.sender.sack,
            },
            ..self.header(self.sender.unacked, now)
        }
    }

    pub(super) fn syn_sent(&mut self, now: Micros) {
        self.syn_due = false;
        self.sender.last_sent_at = now;
        let recovery = &mut self.sender.recovery;
        recovery.retransmissions += u32::from(recovery.stalled_since != NEVER);
        recovery.stalled_since = recovery.stalled_since.min(now);
        recovery.timeout_at = recovery.timeout_at.min(now + self.sender.rtt.timeout(recovery.backoff));
    }

    /// Whether `header` acknowledges our SYN and nothing else.
    pub fn is_syn_acked_by(&self, header: &Header) -> bool {
        header.has(Flags::ACK) && header.ack == self.sender.next as u32
    }

    /// Whether `TCP_DEFER_ACCEPT` still holds the handshake back. As on Linux, it holds none that came with a cookie.
    pub(super) fn awaits_first_data(&self, now: Micros) -> bool {
        let since = self.sender.recovery.stalled_since;
        let patience = u64::from(self.options.defer_accept_s) * SECOND;
        self.state == State::SynReceived && since != NEVER && now < since + patience
    }

    pub(super) fn receive_in_syn_sent(&mut self, segment: &Segment, shared: &mut Shared) {
        let header = &segment.header;
        let acked = self.is_syn_acked_by(header);
        if header.has(Flags::ACK) && !acked {
            self.refuse(segment, shared);
        } else if header.has(Flags::RST) {
            if acked {
                self.terminate(Some(Error::Refused), shared);
            }
        } else if header.has(Flags::SYN) {
            self.take_syn(header, shared.now);
            if acked {
                self.establish(header, shared.now);
                self.receiver.ack_due = true;
            } else {
                self.syn_due = true;
            }
        }
    }

    /// Starts carefully after a handshake that timed out, as Linux does (RFC 6298, 5.7, and RFC 6928, 2).
    fn recover_from_lost_syn(&mut self, header: &Header, now: Micros) {
        let first_sent_at = self.sender.recovery.stalled_since;
        match self.echoed_at(header, now).filter(|&at| at + MILLISECOND > first_sent_at) {
            Some(sent_at) => self.sender.rtt.sample(now - sent_at),
            None => self.sender.rtt.lost_syn = true,
        }
        if self.sender.recovery.backoff > 1 {
            self.sender.cubic.on_timeout(self.sender.mss);
        }
    }

    /// Completes the handshake with the segment that acknowledges our SYN.
    pub(super) fn establish(&mut self, header: &Header, now: Micros) {
        if self.sender.recovery.backoff > 0 && self.options.defer_accept_s == 0 {
            self.recover_from_lost_syn(header, now);
        }
        let sender = &mut self.sender;
        let is_prompt = sender.recovery.retransmissions == 0 && self.options.defer_accept_s == 0;
        if is_prompt && sender.recovery.stalled_since != NEVER {
            sender.rtt.sample(now - sender.last_sent_at);
        }
        (sender.recovery.backoff, sender.recovery.timeout_at, sender.recovery.stalled_since) = (0, NEVER, NEVER);
        sender.unacked = sender.next;
        let scale = if header.has(Flags::SYN) { 0 } else { sender.window_scale };
        sender.max_window = u64::from(header.window) << scale;
        sender.window_edge = sender.unacked + sender.max_window;
        sender.window_set_by = widen(header.sequence, self.receiver.next);
        (self.state, self.syn_due, self.last_heard_at) = (State::Established, false, now);
        self.news |= Readiness::WRITABLE;
    }

    /// Whether `header` is a SYN that may open a new connection in place of this one (RFC 6191).
    pub fn yields_to(&self, header: &Header) -> bool {
        let newer = match self.timestamps.zip(header.timestamp) {
            Some((ours, theirs)) if theirs.value != ours.recent => theirs.value.wrapping_sub(ours.recent) as i32 > 0,
            _ => widen(header.sequence, self.receiver.next) >= self.receiver.next,
        };
        self.state == State::TimeWait && header.flags - Flags::PSH == Flags::SYN && newer
    }

    /// A first sequence number for a successor, beyond all that this connection has used.
    pub fn successor_sequence(&self) -> u32 {
        (self.sender.next as u32).wrapping_add(1 << 16)
    }
}
