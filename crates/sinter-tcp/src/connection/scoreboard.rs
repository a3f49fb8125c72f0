//! What is in flight, when it was sent, and which of it RACK (RFC 8985) takes for lost.

use crate::{Micros, NEVER};
use alloc::collections::VecDeque;
use core::ops::Range;

/// Bounds the memory and the time that a peer can claim with tiny acknowledgements.
const MAX_RUNS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    InFlight,
    Lost,
    Sacked,
}

/// Sequence numbers that were sent together and have fared alike.
#[derive(Clone, Copy)]
struct Run {
    start: u64,
    end: u64,
    sent_at: Micros,
    fate: Fate,
    resent: bool,
}

impl Run {
    fn len(&self) -> u64 {
        self.end - self.start
    }
}

/// What one acknowledgement delivered.
pub struct Delivery {
    pub now: Micros,
    pub min_rtt: Micros,
    pub bytes: u64,
    /// The round trip of the oldest delivered run that was sent only once.
    pub sample: Option<Micros>,
}

/// The runs cover all that is sent and not cumulatively acknowledged, in order.
#[derive(Default)]
pub struct Scoreboard {
    runs: VecDeque<Run>,
    pub sacked: u64,
    pub lost: u64,
    /// The time and end of the most recently sent run that was delivered, and its round trip.
    newest: (Micros, u64),
    newest_rtt: Micros,
    highest_delivered: u64,
    pub reordering_seen: bool,
}

impl Scoreboard {
    pub fn is_full(&self) -> bool {
        self.runs.len() >= MAX_RUNS
    }

    /// Whether memory is held with nothing in flight.
    pub fn is_oversized(&self) -> bool {
        self.runs.capacity() > 0 && self.runs.is_empty()
    }

    pub fn shrink(&mut self) {
        self.runs.shrink_to_fit();
    }

    /// Records the first transmission of `range`.
    pub fn push(&mut self, Range { start, end }: Range<u64>, now: Micros) {
        if self.runs.capacity() == 0 {
            // Most connections never have a second.
            self.runs.reserve_exact(1);
        }
        match self.runs.back_mut() {
            Some(last) if last.sent_at == now && last.fate == Fate::InFlight && !last.resent => last.end = end,
            _ => self.runs.push_back(Run { start, end, sent_at: now, fate: Fate::InFlight, resent: false }),
        }
    }

    /// Makes `point` a boundary between runs, and returns the index of the run after it.
    fn split(&mut self, point: u64) -> usize {
        let index = self.runs.partition_point(|run| run.end <= point);
        let Some(run) = self.runs.get_mut(index).filter(|run| run.start < point) else { return index };
        let tail = Run { start: point, ..*run };
        run.end = point;
        self.runs.insert(index + 1, tail);
        index + 1
    }

    fn counter(&mut self, fate: Fate) -> Option<&mut u64> {
        match fate {
            Fate::InFlight => None,
            Fate::Lost => Some(&mut self.lost),
            Fate::Sacked => Some(&mut self.sacked),
        }
    }

    fn set_fate(&mut self, index: usize, fate: Fate) {
        let run = self.runs[index];
        self.counter(run.fate).into_iter().for_each(|bytes| *bytes -= run.len());
        self.counter(fate).into_iter().for_each(|bytes| *bytes += run.len());
        self.runs[index].fate = fate;
    }

    /// Records that `range`, which holds nothing selectively acknowledged, was sent again.
    pub fn resend(&mut self, range: Range<u64>, now: Micros) {
        for index in self.split(range.start)..self.split(range.end) {
            self.set_fate(index, Fate::InFlight);
            self.runs[index].sent_at = now;
            self.runs[index].resent = true;
        }
    }

    fn deliver(&mut self, run: Run, delivery: &mut Delivery) {
        if run.fate == Fate::Sacked {
            return;
        }
        delivery.bytes += run.len();
        let rtt = delivery.now - run.sent_at;
        if !run.resent {
            delivery.sample.get_or_insert(rtt);
            self.reordering_seen |= run.end < self.highest_delivered;
        }
        self.highest_delivered = self.highest_delivered.max(run.end);
        // An answer faster than the path is for an earlier transmission.
        if (!run.resent || rtt >= delivery.min_rtt) && (run.sent_at, run.end) > self.newest {
            (self.newest, self.newest_rtt) = ((run.sent_at, run.end), rtt);
        }
    }

    /// Removes all before `ack`.
    pub fn acknowledge(&mut self, ack: u64, delivery: &mut Delivery) {
        let mut ambiguous = false;
        while let Some(front) = self.runs.front_mut().filter(|run| run.start < ack) {
            let run = Run { end: front.end.min(ack), ..*front };
            front.start = run.end;
            if front.len() == 0 {
                self.runs.pop_front();
            }
            ambiguous |= run.resent;
            self.counter(run.fate).into_iter().for_each(|bytes| *bytes -= run.len());
            self.deliver(run, delivery);
        }
        if ambiguous {
            delivery.sample = None;
        }
    }

    /// Marks `range` as received, and joins it with its received neighbours so that walks stay short.
    pub fn sack(&mut self, range: Range<u64>, delivery: &mut Delivery) {
        if self.is_full() {
            return;
        }
        let (mut first, mut last) = (self.split(range.start), self.split(range.end));
        for index in first..last {
            self.deliver(self.runs[index], delivery);
            self.set_fate(index, Fate::Sacked);
        }
        let is_sacked = |index| self.runs.get(index).is_some_and(|run: &Run| run.fate == Fate::Sacked);
        first -= usize::from(is_sacked(first.wrapping_sub(1)));
        last += usize::from(is_sacked(last));
        if first + 1 < last {
            self.runs[first].end = self.runs[last - 1].end;
            self.runs.drain(first + 1..last);
        }
    }

    /// Marks what was sent before a delivered run and is `slack` overdue. Returns when to look again.
    pub fn detect_losses(&mut self, now: Micros, slack: Micros) -> Micros {
        let mut again = NEVER;
        for index in 0..self.runs.len() {
            let run = self.runs[index];
            let overtaken = (run.sent_at, run.end) < self.newest;
            if run.fate == Fate::InFlight && overtaken {
                match run.sent_at + self.newest_rtt + slack {
                    due if due <= now => self.set_fate(index, Fate::Lost),
                    due => again = again.min(due),
                }
            } else if run.fate == Fate::InFlight && !run.resent {
                // All that follows was sent later still.
                break;
            }
        }
        again
    }

    /// Marks the first `bytes` as lost, for a peer that cannot say more than that.
    pub fn lose_front(&mut self, bytes: u64) {
        if let Some(front) = self.runs.front() {
            self.split(front.start + bytes);
            self.set_fate(0, Fate::Lost);
        }
    }

    /// Marks all as lost that the peer does not hold. If it claims the very front, it has dropped what it claimed.
    pub fn lose_all(&mut self) {
        let reneged = self.runs.front().is_some_and(|run| run.fate == Fate::Sacked);
        for index in 0..self.runs.len() {
            if reneged || self.runs[index].fate != Fate::Sacked {
                self.runs[index].resent |= reneged;
                self.set_fate(index, Fate::Lost);
            }
        }
    }

    /// Takes back all marks of loss.
    pub fn forgive(&mut self) {
        self.runs.iter_mut().filter(|run| run.fate == Fate::Lost).for_each(|run| run.fate = Fate::InFlight);
        self.lost = 0;
    }

    /// The first stretch that is lost, followed no further than is needed to find `wanted` bytes.
    pub fn first_lost(&self, wanted: u64) -> Option<Range<u64>> {
        if self.lost == 0 {
            return None;
        }
        let mut runs = self.runs.iter().skip_while(|run| run.fate != Fate::Lost);
        let first = runs.next()?;
        let more = runs.take_while(|run| run.fate == Fate::Lost && run.start < first.start + wanted);
        Some(first.start..more.last().unwrap_or(first).end)
    }

    /// The last run that the peer is not known to hold.
    pub fn last_missing(&self) -> Option<Range<u64>> {
        self.runs.iter().rfind(|run| run.fate != Fate::Sacked).map(|run| run.start..run.end)
    }
}
