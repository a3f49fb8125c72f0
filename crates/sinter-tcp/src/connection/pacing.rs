//! Pacing: a window is spread over a part of the round trip, so that it does not overflow a short queue on the way.
//!
//! The rates are Linux's: twice the window in a round trip during slow start, and 1.2 times after it.

use super::sender::Sender;
use crate::{MILLISECOND, Micros, NEVER};

/// A burst may last this long, or have this many segments. So a round trip below the timers' resolution is not paced.
const BURST_TIME: Micros = MILLISECOND;
const BURST_SEGMENTS: u64 = 10;

pub struct Pacer {
    /// When all that has been sent would have left at the pacing rate.
    drained_at: Micros,
    /// When data that is held back may go.
    pub resume_at: Micros,
}

impl Pacer {
    pub const NEW: Self = Self { drained_at: 0, resume_at: NEVER };
}

impl Sender {
    fn time_to_send(&self, bytes: u64) -> Micros {
        let percent = if self.cubic.in_slow_start() { 200 } else { 120 };
        bytes * self.rtt.smoothed * 100 / (percent * self.cubic.window)
    }

    /// Whether data has to wait. If so, the timer is set.
    pub(super) fn is_held_by_pacing(&mut self, now: Micros) -> bool {
        if self.pacer.drained_at <= now + BURST_TIME {
            return false;
        }
        let burst = self.time_to_send(BURST_SEGMENTS * self.mss).max(BURST_TIME);
        let is_held = self.pacer.drained_at > now + burst;
        if is_held {
            // The window is what limits a paced sender, though less of it is in flight.
            self.limited_until = self.next;
            self.pacer.resume_at = self.pacer.drained_at - burst;
        }
        is_held
    }

    pub(super) fn pace(&mut self, bytes: u64, now: Micros) {
        if self.rtt.min > BURST_TIME {
            self.pacer.drained_at = self.pacer.drained_at.max(now) + self.time_to_send(bytes);
        }
    }
}
