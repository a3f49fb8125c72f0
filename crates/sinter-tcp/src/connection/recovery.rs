//! The sender's answer to acknowledgements and to their absence: fast recovery, tail-loss probes and timeouts.
//!
//! Unlike RFC 8985, probes are also sent during fast recovery. A lost retransmission at the end of a reply then
//! costs a few round trips instead of a timeout.

use super::{scoreboard::Delivery, sender::Sender};
use crate::buffer::Pool;
use crate::wire::widen;
use crate::{MILLISECOND, Micros, NEVER};
use core::ops::Range;

const DUPLICATE_THRESHOLD: u16 = 3;
/// What a probe waits beyond two round trips, and what it waits if the peer may be delaying its acknowledgement.
const PROBE_MARGIN: Micros = MILLISECOND;
const DELAYED_ACK_MARGIN: Micros = 200 * MILLISECOND;
/// For this long after a loss, a needless probe is a better risk than that wait.
const LOSSY_TIME: Micros = 1000 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    Fast,
    Timeout,
}

pub struct Recovery {
    phase: Phase,
    /// The phase ends when this is acknowledged.
    until: u64,
    /// What was sent before the window was last reduced for a mark. Its marks and losses cause no second reduction.
    marked_until: u64,
    started_at: Micros,
    /// Bytes resent since the last reduction that the peer has not reported as duplicates, while undoing is possible.
    unconfirmed: Option<u64>,
    /// The end of a probe that was a retransmission, until it is known whether it repaired a loss.
    probe_end: Option<u64>,
    /// Whether a probe has been sent since anything was last delivered.
    probed: bool,
    /// Quarters of the shortest round trip that a segment may be late.
    slack_quarters: u8,
    /// Counted only for a peer without SACK.
    pub duplicate_acks: u16,
    pub probe_due: bool,
    /// Whether the first retransmission of a recovery is still to go out, whatever the congestion window.
    pub retransmit_due: bool,
    /// Timeouts in a row.
    pub backoff: u8,
    /// Since when the sender has waited without progress.
    pub stalled_since: Micros,
    pub timeout_at: Micros,
    pub probe_at: Micros,
    pub reorder_at: Micros,
    pub retransmissions: u32,
}

impl Recovery {
    pub fn new() -> Self {
        Self {
            phase: Phase::Open,
            until: 0,
            marked_until: 0,
            started_at: 0,
            unconfirmed: None,
            probe_end: None,
            probed: false,
            slack_quarters: 1,
            duplicate_acks: 0,
            probe_due: false,
            retransmit_due: false,
            backoff: 0,
            stalled_since: NEVER,
            timeout_at: NEVER,
            probe_at: NEVER,
            reorder_at: NEVER,
            retransmissions: 0,
        }
    }

    pub fn is_calm(&self) -> bool {
        self.phase == Phase::Open && !self.probe_due
    }
}

/// What a segment says to the sender.
pub struct Ack<'a> {
    /// No greater than `Sender::next`.
    pub number: u64,
    pub sacks: &'a [Option<(u32, u32)>; 3],
    /// When the segment that it echoes was sent, rounded down to a millisecond.
    pub echoed_at: Option<Micros>,
    /// Whether it carries no data and leaves the window as it was.
    pub is_bare: bool,
}

impl Sender {
    pub fn on_ack(&mut self, ack: &Ack, now: Micros, pool: &mut Pool) {
        let advanced = ack.number > self.unacked;
        let mut delivery = Delivery { now, min_rtt: self.rtt.min, bytes: 0, sample: None };
        let was_limited = self.unacked < self.limited_until;
        if advanced {
            self.advance(ack, &mut delivery, pool);
        }
        if !self.sack {
            self.count_duplicates(ack, advanced, now);
        } else if ack.sacks[0].is_some() {
            self.take_sacks(ack, &mut delivery);
        }
        if delivery.bytes == 0 && !advanced {
            return;
        }
        if let Some(sample) = delivery.sample {
            self.rtt.sample(sample);
            self.cubic.on_rtt_sample(sample, &self.rtt, self.mss);
        }
        if self.recovery.probe_end.take_if(|end| ack.number > *end).is_some() && self.recovery.phase == Phase::Open {
            self.cubic.on_loss(self.mss);
        }
        let was_recovering = self.recovery.phase == Phase::Fast;
        if self.unacked >= self.recovery.until {
            self.recovery.phase = Phase::Open;
            self.recovery.retransmit_due = false;
        }
        self.detect_losses(now);
        if !was_limited {
            self.cubic.pause();
        } else if !was_recovering && self.recovery.phase != Phase::Fast && self.unacked > self.recovery.marked_until {
            self.cubic.grow(delivery.bytes, now, &self.rtt, self.mss);
        }
        self.restart_timers(advanced, now);
    }

    /// Takes an acknowledgement of `ack` that echoes a mark, and returns whether it is about new congestion.
    pub fn on_congestion_echo(&mut self, ack: u64) -> bool {
        let recovery = &mut self.recovery;
        if ack <= recovery.marked_until {
            return false;
        }
        if recovery.phase == Phase::Open {
            self.cubic.on_loss(self.mss);
        }
        (recovery.marked_until, recovery.unconfirmed) = (self.next, None);
        true
    }

    fn advance(&mut self, ack: &Ack, delivery: &mut Delivery, pool: &mut Pool) {
        self.board.acknowledge(ack.number, delivery);
        self.buffer.consume((ack.number.min(self.end) - self.unacked) as usize, pool);
        self.unacked = ack.number;
        let Some(echoed_at) = ack.echoed_at else { return };
        // RFC 3522: the first acknowledgement after a timeout echoes the original, so that was only late.
        let recovery = &mut self.recovery;
        if recovery.phase == Phase::Timeout && recovery.backoff > 0 && echoed_at + MILLISECOND <= recovery.started_at {
            (recovery.phase, recovery.unconfirmed) = (Phase::Open, None);
            self.cubic.undo();
            self.board.forgive();
        }
        // Karn's rule would leave a path that has become slower than the timeout without any sample.
        if delivery.sample.is_none() && self.recovery.backoff > 0 {
            delivery.sample = Some(delivery.now - echoed_at);
        }
    }

    fn take_sacks(&mut self, ack: &Ack, delivery: &mut Delivery) {
        let blocks = ack.sacks.map(|block| block.map(|(from, to)| widen(from, self.next)..widen(to, self.next)));
        // RFC 2883: a first block below the acknowledgement or within the second reports a duplicate.
        if let [Some(first), second, _] = &blocks
            && !first.is_empty()
            && (first.end <= ack.number
                || second.as_ref().is_some_and(|it| it.start <= first.start && first.end <= it.end))
        {
            self.on_duplicate_report(first);
        }
        for block in blocks.into_iter().flatten() {
            let block = block.start.max(self.unacked)..block.end;
            if !block.is_empty() && block.end <= self.next {
                self.board.sack(block, delivery);
            }
        }
    }

    fn on_duplicate_report(&mut self, block: &Range<u64>) {
        let recovery = &mut self.recovery;
        // A peer that has the FIN may report only the data before it.
        if recovery.probe_end.take_if(|end| block.start < *end && *end <= block.end + 1).is_some() {
            return;
        }
        let Some(bytes) = &mut recovery.unconfirmed else { return };
        *bytes = bytes.saturating_sub(block.end - block.start);
        if *bytes == 0 {
            recovery.unconfirmed = None;
            recovery.slack_quarters = recovery.slack_quarters.saturating_add(1);
            self.board.reordering_seen = true;
            self.cubic.undo();
        }
    }

    /// NewReno (RFC 6582), for a peer without SACK.
    fn count_duplicates(&mut self, ack: &Ack, advanced: bool, now: Micros) {
        let recovery = &mut self.recovery;
        if advanced {
            recovery.duplicate_acks = 0;
            if recovery.phase == Phase::Fast && self.unacked < recovery.until {
                recovery.retransmit_due = true;
                self.board.lose_front(self.mss);
            }
        } else if ack.is_bare && ack.number == self.unacked && self.unacked < self.next {
            recovery.duplicate_acks = recovery.duplicate_acks.saturating_add(1);
            if recovery.duplicate_acks == DUPLICATE_THRESHOLD && recovery.phase == Phase::Open {
                self.board.lose_front(self.mss);
                self.begin_recovery(Phase::Fast, now);
            }
        }
    }

    pub fn detect_losses(&mut self, now: Micros) {
        self.recovery.reorder_at = NEVER;
        let open = self.recovery.phase == Phase::Open;
        if !self.sack || open && self.board.sacked == 0 {
            return;
        }
        let certain = !open || self.board.sacked >= u64::from(DUPLICATE_THRESHOLD) * self.mss;
        let slack = (self.rtt.min * u64::from(self.recovery.slack_quarters) / 4).min(self.rtt.smoothed);
        let slack = if certain && !self.board.reordering_seen { 0 } else { slack };
        self.recovery.reorder_at = self.board.detect_losses(now, slack);
        if open && self.board.lost > 0 {
            self.begin_recovery(Phase::Fast, now);
        }
    }

    fn begin_recovery(&mut self, phase: Phase, now: Micros) {
        let recovery = &mut self.recovery;
        if recovery.phase == Phase::Open {
            let is_reduced = self.unacked < recovery.marked_until;
            if !is_reduced {
                self.cubic.on_loss(self.mss);
            }
            (recovery.unconfirmed, recovery.started_at) = ((!is_reduced).then_some(0), now);
        }
        (recovery.phase, recovery.until) = (phase, self.next);
        (recovery.retransmit_due, recovery.probe_end) = (true, None);
    }

    fn restart_timers(&mut self, advanced: bool, now: Micros) {
        let recovery = &mut self.recovery;
        (recovery.probed, recovery.probe_due) = (false, false);
        if self.unacked == self.next {
            (recovery.backoff, recovery.stalled_since, recovery.timeout_at) = (0, NEVER, NEVER);
        } else if advanced {
            (recovery.backoff, recovery.stalled_since, recovery.timeout_at) = (0, now, now + self.rtt.timeout(0));
        }
        self.schedule_probe(now);
    }

    fn schedule_probe(&mut self, now: Micros) {
        let in_flight = self.in_flight();
        let recovery = &mut self.recovery;
        let wanted = self.sack && in_flight > 0 && !recovery.probed && recovery.phase != Phase::Timeout;
        let may_be_delayed = in_flight <= self.mss && recovery.phase == Phase::Open && self.board.sacked == 0;
        let is_lossy = recovery.until != 0 && now - recovery.started_at < LOSSY_TIME;
        let margin = if may_be_delayed && !is_lossy { DELAYED_ACK_MARGIN } else { PROBE_MARGIN };
        recovery.probe_at = if wanted && self.rtt.smoothed > 0 { now + 2 * self.rtt.smoothed + margin } else { NEVER };
    }

    pub(super) fn after_sending(&mut self, range: Range<u64>, fresh: bool, now: Micros) {
        let recovery = &mut self.recovery;
        if !fresh {
            recovery.retransmissions = recovery.retransmissions.wrapping_add(1);
            if recovery.probe_due && recovery.phase == Phase::Open {
                recovery.probe_end = Some(range.end);
            } else if let Some(bytes) = &mut recovery.unconfirmed {
                *bytes += range.end - range.start;
            }
        }
        (recovery.probe_due, recovery.retransmit_due) = (false, false);
        recovery.stalled_since = recovery.stalled_since.min(now);
        if recovery.timeout_at == NEVER || range.start == self.unacked {
            recovery.timeout_at = now + self.rtt.timeout(recovery.backoff);
        }
        self.schedule_probe(now);
    }

    pub fn on_probe_timer(&mut self) {
        let recovery = &mut self.recovery;
        (recovery.probe_at, recovery.probe_due, recovery.probed) = (NEVER, true, true);
    }

    pub fn on_timeout(&mut self, now: Micros) {
        self.begin_recovery(Phase::Timeout, now);
        self.cubic.on_timeout(self.mss);
        self.board.lose_all();
        let recovery = &mut self.recovery;
        recovery.backoff = recovery.backoff.saturating_add(1);
        (recovery.duplicate_acks, recovery.probe_due) = (0, false);
        (recovery.timeout_at, recovery.probe_at, recovery.reorder_at) = (NEVER, NEVER, NEVER);
    }
}
