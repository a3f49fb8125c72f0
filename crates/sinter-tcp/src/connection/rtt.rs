//! The round-trip estimate and the retransmission timeout (RFC 6298, with Linux's bounds).

use crate::{MILLISECOND, Micros, SECOND};

const INITIAL_TIMEOUT: Micros = SECOND;
const TIMEOUT_AFTER_LOST_SYN: Micros = 3 * SECOND;
const MIN_MARGIN: Micros = 200 * MILLISECOND;
const MAX_TIMEOUT: Micros = 120 * SECOND;

/// All zero until the first sample.
#[derive(Default)]
pub struct Rtt {
    pub smoothed: Micros,
    pub variation: Micros,
    pub min: Micros,
    /// Whether the handshake timed out and gave no sample, so that the initial timeout may be too short.
    pub lost_syn: bool,
}

impl Rtt {
    pub fn sample(&mut self, rtt: Micros) {
        let rtt = rtt.clamp(1, MAX_TIMEOUT);
        if self.smoothed == 0 {
            *self = Self { smoothed: rtt, variation: rtt / 2, min: rtt, lost_syn: false };
        } else {
            self.variation = (3 * self.variation + self.smoothed.abs_diff(rtt)) / 4;
            self.smoothed = (7 * self.smoothed + rtt) / 8;
            self.min = self.min.min(rtt);
        }
    }

    /// The timeout after it has been doubled `backoff` times.
    pub fn timeout(&self, backoff: u8) -> Micros {
        let base = match self.smoothed {
            0 if self.lost_syn => TIMEOUT_AFTER_LOST_SYN,
            0 => INITIAL_TIMEOUT,
            smoothed => smoothed + (4 * self.variation).max(MIN_MARGIN),
        };
        (base << backoff.min(16)).min(MAX_TIMEOUT)
    }
}
