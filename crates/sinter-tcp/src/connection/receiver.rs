//! The receiving half: reassembly, the window, and when and what to acknowledge.

use crate::buffer::{self, Pool, Ring};
use crate::ranges::Ranges;
use crate::{MILLISECOND, Micros, NEVER, Options};
use core::ops::Range;

/// The scale that is offered: enough for the largest buffer.
pub const WINDOW_SCALE: u8 = 7;
const INITIAL_BUFFER: usize = 128 << 10;
const MAX_AUTOMATIC_BUFFER: usize = 4 << 20;
const ACK_DELAY: Micros = 40 * MILLISECOND;
/// How often that is granted again while a request is unread. In all it stays well below a peer's least timeout, 200 ms.
const MORE_ACK_DELAYS: u8 = 2;

/// What became of a segment's data.
#[derive(PartialEq, Eq)]
pub enum Arrival {
    /// It extended the stream, and nothing is missing.
    InOrder,
    /// It was early, repeated or without room, or a gap remains. The sender needs to hear of each such segment.
    Irregular,
}

pub struct Receiver {
    /// Holds what the user has not read, and beyond that what came early.
    pub buffer: Ring,
    /// RCV.NXT.
    pub next: u64,
    /// How many bytes have ever come in order.
    pub received: u64,
    /// The last acknowledgement that was sent.
    pub acked: u64,
    /// The furthest window edge that was advertised.
    pub window_edge: u64,
    pub window_scale: u8,
    /// The largest payload that the peer may send, and the largest that it has.
    pub mss: usize,
    largest_seen: usize,
    early: Ranges,
    /// A point in each of the early ranges that changed last, newest first.
    recent: [u64; 3],
    /// Sequence numbers, as on the wire, that came twice and have not been reported.
    duplicate: Option<(u32, u32)>,
    /// The sequence number of the FIN, or the greatest there is until one has come.
    fin_at: u64,
    pub fin_received: bool,
    pub ack_due: bool,
    pub ack_at: Micros,
    /// How often `ack_at` has been moved since the last acknowledgement.
    ack_delays: u8,
    /// Whether the user tends to answer, so that an acknowledgement can wait for a ride.
    pub interactive: bool,
    /// Until when data that goes out counts as an answer.
    answer_by: Micros,
    automatic_capacity: usize,
    /// The start of the current measurement of the reader's pace, and the bytes read since.
    pace: (Micros, usize),
}

impl Receiver {
    pub fn new(mss: u16) -> Self {
        Self {
            buffer: Ring::default(),
            next: 0,
            received: 0,
            acked: 0,
            window_edge: 0,
            window_scale: 0,
            mss: mss.into(),
            largest_seen: 536,
            early: Ranges::default(),
            recent: [0; 3],
            duplicate: None,
            fin_at: u64::MAX,
            fin_received: false,
            ack_due: false,
            ack_at: NEVER,
            ack_delays: 0,
            interactive: false,
            answer_by: 0,
            automatic_capacity: INITIAL_BUFFER,
            pace: (0, 0),
        }
    }

    /// Starts the stream after the peer's SYN.
    pub fn start(&mut self, syn: u64, options: &Options) {
        (self.next, self.acked) = (syn + 1, syn + 1);
        self.window_edge = self.next + u64::from(self.syn_window(options));
    }

    pub fn capacity(&self, options: &Options) -> usize {
        options.receive_buffer.map_or(self.automatic_capacity, |bytes| bytes as usize).clamp(2048, buffer::LARGEST)
    }

    /// The window of a SYN, which is never scaled.
    pub fn syn_window(&self, options: &Options) -> u16 {
        self.capacity(options).try_into().unwrap_or(u16::MAX)
    }

    pub fn promised(&self) -> usize {
        self.window_edge.saturating_sub(self.next) as usize
    }

    /// The window to advertise. It does not open by slivers (RFC 9293, 3.8.6.2.2).
    pub fn window(&self, options: &Options) -> u16 {
        let capacity = self.capacity(options);
        let free = capacity.saturating_sub(self.buffer.len());
        let free = if free < self.mss.min(capacity / 2) { 0 } else { free };
        (free.max(self.promised()) >> self.window_scale).try_into().unwrap_or(u16::MAX)
    }

    /// Records that a segment with `window` and the present acknowledgement went out.
    pub fn advertised(&mut self, window: u16) {
        self.window_edge = self.window_edge.max(self.next + (u64::from(window) << self.window_scale));
        (self.acked, self.ack_due, self.ack_at, self.ack_delays) = (self.next, false, NEVER, 0);
    }

    /// No answer has come for an acknowledgement to ride on. If the user has yet to read the request, it is only behind
    /// with its work, and a segment more for each request would set it back further.
    pub fn on_ack_timer(&mut self, now: Micros, options: &Options) {
        let is_unread = self.buffer.len() >= options.low_water.max(1) as usize;
        if self.interactive && is_unread && self.ack_delays < MORE_ACK_DELAYS {
            (self.ack_at, self.ack_delays) = (now + ACK_DELAY, self.ack_delays + 1);
        } else {
            (self.ack_at, self.ack_due, self.interactive) = (NEVER, true, false);
        }
    }

    /// Records that the user has looked at what is unread, and left it. It may wait for bytes that the peer holds back
    /// until it has an acknowledgement.
    pub fn note_look(&mut self) {
        self.ack_delays = MORE_ACK_DELAYS;
    }

    /// Records that data went out, which is an answer if data came in, or was read, a moment ago.
    pub fn note_sending(&mut self, now: Micros) {
        self.interactive |= now < self.answer_by;
    }

    pub fn note_duplicate(&mut self, range: Range<u64>) {
        self.duplicate = (!range.is_empty()).then_some((range.start as u32, range.end as u32));
    }

    /// The SACK blocks for the next acknowledgement: a duplicate first (RFC 2883), then the latest changes.
    pub fn take_sacks(&mut self) -> [Option<(u32, u32)>; 3] {
        let mut blocks = [self.duplicate.take(), None, None];
        let mut count = usize::from(blocks[0].is_some());
        let first_early = count;
        for range in self.recent.iter().filter_map(|&point| self.early.around(point)) {
            let block = Some((range.start as u32, range.end as u32));
            if count < blocks.len() && !blocks[first_early..count].contains(&block) {
                blocks[count] = block;
                count += 1;
            }
        }
        blocks
    }

    /// Takes the data and the FIN of a segment that starts at `start`.
    pub fn accept(&mut self, start: u64, data: &[u8], fin: bool, now: Micros, pool: &mut Pool) -> Arrival {
        let end = start + data.len() as u64;
        let regular = start == self.next && self.early.is_empty();
        if start < self.next {
            self.note_duplicate(start..(end + u64::from(fin)).min(self.next));
        }
        if self.fin_received {
            return Arrival::Irregular;
        }
        let wanted = start.max(self.next)..end.min(self.window_edge).min(self.fin_at);
        if !wanted.is_empty() {
            self.store(wanted.start, &data[(wanted.start - start) as usize..(wanted.end - start) as usize], pool);
        }
        if fin && self.fin_at == u64::MAX && (self.next..=self.window_edge.max(self.next)).contains(&end) {
            self.fin_at = end;
        }
        let whole = self.next == end;
        if self.fin_at <= self.next {
            (self.fin_received, self.ack_due) = (true, true);
            self.next += 1;
        }
        self.answer_by = now + ACK_DELAY;
        self.largest_seen = self.largest_seen.max(data.len()).min(self.mss);
        self.ack_due |= !self.interactive || self.next - self.acked > self.largest_seen as u64;
        self.ack_at = self.ack_at.min(now + ACK_DELAY);
        if regular && whole { Arrival::InOrder } else { Arrival::Irregular }
    }

    fn store(&mut self, start: u64, data: &[u8], pool: &mut Pool) {
        if start > self.next && pool.is_tight() {
            return;
        }
        let offset = self.buffer.len() + (start - self.next) as usize;
        let length = self.buffer.reserve(offset + data.len(), pool).saturating_sub(offset);
        let end = start + length as u64;
        if length > 0 && (start == self.next || self.note_early(start..end)) {
            self.buffer.place(offset, &data[..length]);
        }
        if start == self.next {
            let end = if self.early.is_empty() { end } else { self.early.take_through(end) };
            self.buffer.commit((end - self.next) as usize);
            self.received += end - self.next;
            self.next = end;
        }
        // Gives back a block that was reserved in vain.
        self.buffer.consume(0, pool);
    }

    /// Notes a range beyond a gap, and returns whether its data is to be kept.
    fn note_early(&mut self, range: Range<u64>) -> bool {
        let known = self.early.around(range.start).is_some_and(|held| held.end >= range.end);
        if known {
            self.note_duplicate(range.clone());
        } else if !self.early.insert(range.clone()) {
            return false;
        }
        let block = self.early.around(range.start).unwrap_or_default();
        let replaced = self.recent.iter().position(|point| block.contains(point)).unwrap_or(self.recent.len() - 1);
        self.recent[..=replaced].rotate_right(1);
        self.recent[0] = range.start;
        !known
    }

    /// Drops `count` bytes that the user has read, lets the buffer follow the pace, and reopens the window.
    pub fn consume(&mut self, count: usize, now: Micros, rtt: Micros, options: &Options, pool: &mut Pool) {
        self.buffer.consume(count, pool);
        if count != 0 {
            self.answer_by = now + ACK_DELAY;
        }
        self.pace.1 += count;
        let (elapsed, round) = (now - self.pace.0, rtt.max(MILLISECOND));
        if elapsed >= round {
            // Twice for a sender that doubles its window each round, and twice again for recovery from a loss.
            let needed = (4 * self.pace.1 as u64).saturating_mul(round) / elapsed;
            self.automatic_capacity = (needed as usize).clamp(self.automatic_capacity, MAX_AUTOMATIC_BUFFER);
            self.pace = (now, 0);
        }
        self.reopen_window(options);
    }

    /// Asks for an acknowledgement if it would at least double the window that the peer knows of.
    pub fn reopen_window(&mut self, options: &Options) {
        let window = usize::from(self.window(options)) << self.window_scale;
        let known = self.promised() >> self.window_scale << self.window_scale;
        self.ack_due |= !self.fin_received && window > 0 && window >= 2 * known && known <= self.capacity(options) / 4;
    }
}
