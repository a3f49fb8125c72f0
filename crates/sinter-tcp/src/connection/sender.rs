//! The sending half: its buffer, and the choice of what to send next. `recovery` takes the acknowledgements.

use super::recovery::Recovery;
use super::{cubic::Cubic, pacing::Pacer, rtt::Rtt, scoreboard::Scoreboard};
use crate::buffer::{self, Ring};
use crate::{MILLISECOND, Micros, NEVER, Options};
use core::ops::Range;

/// The most payload in a segment that the link cuts up: what fits an IP packet with any headers.
const MAX_OFFLOAD: u64 = 65535 - 120;
/// Below this, a peer could make the stack send mostly headers.
const MIN_SEGMENT: u64 = 48;
const MIN_AUTOMATIC_BUFFER: u64 = 128 << 10;
const MAX_AUTOMATIC_BUFFER: u64 = 4 << 20;
const CORK_TIME: Micros = 200 * MILLISECOND;

pub struct Sender {
    /// Holds the bytes from the first that is unacknowledged up to `end`.
    pub buffer: Ring,
    /// SND.UNA.
    pub unacked: u64,
    /// SND.NXT.
    pub next: u64,
    /// The sequence number after the last byte written, which the FIN takes.
    pub end: u64,
    /// How many bytes have ever been written.
    pub written: u64,
    pub fin_queued: bool,
    /// The first sequence number beyond the peer's window.
    pub window_edge: u64,
    /// SND.WL1: the sequence number of the segment that set the window.
    pub window_set_by: u64,
    pub max_window: u64,
    pub window_scale: u8,
    /// The payload of a full segment.
    pub mss: u64,
    pub sack: bool,
    /// Whether the last write said that more is coming.
    pub more: bool,
    /// Whether a partial segment is to go out in spite of Nagle and the cork.
    pub push: bool,
    pub cork_at: Micros,
    /// The end of the last partial segment.
    partial_end: u64,
    pub last_sent_at: Micros,
    /// Up to which sequence number the congestion window was in full use.
    pub limited_until: u64,
    pub board: Scoreboard,
    pub cubic: Cubic,
    pub pacer: Pacer,
    pub rtt: Rtt,
    pub recovery: Recovery,
}

impl Sender {
    /// A sender whose SYN has the number `initial`.
    pub fn new(initial: u64) -> Self {
        Self {
            buffer: Ring::default(),
            unacked: initial,
            next: initial + 1,
            end: initial + 1,
            written: 0,
            fin_queued: false,
            window_edge: initial,
            window_set_by: 0,
            max_window: 0,
            window_scale: 0,
            mss: MIN_SEGMENT,
            sack: false,
            more: false,
            push: false,
            cork_at: NEVER,
            partial_end: 0,
            last_sent_at: 0,
            limited_until: 0,
            board: Scoreboard::default(),
            cubic: Cubic::new(MIN_SEGMENT),
            pacer: Pacer::NEW,
            rtt: Rtt::default(),
            recovery: Recovery::new(),
        }
    }

    pub fn set_mss(&mut self, mss: u16) {
        self.mss = u64::from(mss).max(MIN_SEGMENT);
    }

    /// How many bytes the buffer may hold.
    pub fn capacity(&self, options: &Options) -> usize {
        let automatic = || (2 * self.cubic.window).clamp(MIN_AUTOMATIC_BUFFER, MAX_AUTOMATIC_BUFFER);
        (options.send_buffer.map_or_else(automatic, u64::from) as usize).clamp(2048, buffer::LARGEST)
    }

    /// The sequence number after all that there is to send.
    pub fn final_end(&self) -> u64 {
        self.end + u64::from(self.fin_queued)
    }

    pub fn is_done(&self) -> bool {
        self.fin_queued && self.unacked > self.end
    }

    /// Whether anything waits for its first or a further transmission.
    pub fn has_backlog(&self) -> bool {
        self.next < self.final_end() || self.board.lost > 0 || self.recovery.probe_due
    }

    /// The bytes that are thought to be in the network.
    pub fn in_flight(&self) -> u64 {
        let gone = self.board.sacked + self.board.lost + u64::from(self.recovery.duplicate_acks) * self.mss;
        (self.next - self.unacked).saturating_sub(gone)
    }

    /// The payload for `range`, which may end with the FIN.
    pub fn payload(&self, range: &Range<u64>) -> [&[u8]; 2] {
        let first = self.end - self.buffer.len() as u64;
        self.buffer.slices((range.start - first) as usize..(range.end.min(self.end) - first) as usize)
    }

    /// The sequence numbers to send now, if any.
    pub fn choose(&mut self, now: Micros, options: &Options, offload: bool) -> Option<Range<u64>> {
        if !self.has_backlog() {
            return None;
        }
        if self.unacked == self.next && now - self.last_sent_at > self.rtt.timeout(0) {
            self.cubic.after_idle((now - self.last_sent_at) / self.rtt.timeout(0), self.mss);
            self.last_sent_at = now;
        }
        let forced = self.recovery.probe_due || self.recovery.retransmit_due;
        if !forced && self.is_held_by_pacing(now) {
            return None;
        }
        let room = self.cubic.window.saturating_sub(self.in_flight()).max(if forced { self.mss } else { 0 });
        let room = room.min(if offload && !self.recovery.probe_due { MAX_OFFLOAD } else { self.mss });
        if let Some(lost) = self.board.first_lost(room) {
            return self.fit(lost, room);
        }
        let fresh = self.choose_fresh(now, options, room);
        if fresh.is_some() || !self.recovery.probe_due {
            return fresh;
        }
        let last = self.board.last_missing()?;
        self.fit(last.start.max(last.end.min(self.end).saturating_sub(self.mss))..last.end, room)
    }

    /// The front of `wanted` that the peer's window and `room` allow. A FIN needs neither.
    fn fit(&self, wanted: Range<u64>, room: u64) -> Option<Range<u64>> {
        let room = room.min(self.window_edge.saturating_sub(wanted.start));
        if wanted.end.min(self.end) - wanted.start <= room {
            return Some(wanted);
        }
        // A sliver is sent only if no acknowledgement is on its way to open the window further.
        let length = if room < self.mss && self.in_flight() == 0 { room } else { room - room % self.mss };
        (length > 0).then_some(wanted.start..wanted.start + length)
    }

    fn choose_fresh(&mut self, now: Micros, options: &Options, room: u64) -> Option<Range<u64>> {
        if self.next >= self.final_end() || self.board.is_full() {
            return None;
        }
        let mut range = self.fit(self.next..self.final_end(), room)?;
        let length = range.end - range.start;
        if range.end < self.end {
            return (!self.should_wait_for_room(length, room)).then_some(range);
        }
        if self.fin_queued || self.push || self.recovery.probe_due || length.is_multiple_of(self.mss) {
            return Some(range);
        }
        let corked = options.cork || self.more;
        // Nagle's rule as Minshall put it: one partial segment in flight at a time.
        if corked || !options.no_delay && self.partial_end > self.unacked {
            range.end -= length % self.mss;
            if corked && self.cork_at == NEVER {
                self.cork_at = now + CORK_TIME;
            }
        }
        (!range.is_empty()).then_some(range)
    }

    /// Whether to let acknowledgements make room for a longer segment, since each costs the same to offload.
    fn should_wait_for_room(&self, length: u64, room: u64) -> bool {
        room > self.mss && length + self.mss <= MAX_OFFLOAD && 2 * length < self.in_flight() && self.recovery.is_calm()
    }

    /// Records that `range` went out.
    pub fn sent(&mut self, range: Range<u64>, now: Micros) {
        let fresh = range.start == self.next;
        if fresh {
            self.next = range.end;
            if range.end >= self.end {
                (self.push, self.cork_at) = (false, NEVER);
                if !(range.end - range.start).is_multiple_of(self.mss) {
                    self.partial_end = range.end;
                }
            }
            self.board.push(range.clone(), now);
        } else {
            self.board.resend(range.clone(), now);
        }
        self.last_sent_at = now;
        self.pace(range.end - range.start, now);
        // Slow start doubles the window in a round, so half of it in flight is full use.
        if self.in_flight() * if self.cubic.in_slow_start() { 4 } else { 3 } >= 2 * self.cubic.window {
            self.limited_until = self.next;
        }
        self.after_sending(range, fresh, now);
    }
}
