//! CUBIC congestion control (RFC 9438) in whole numbers, with HyStart's exit from slow start on rising delay.

use super::rtt::Rtt;
use crate::{MILLISECOND, Micros, buffer};
use alloc::boxed::Box;

const INITIAL_SEGMENTS: u64 = 10;
const MAX_WINDOW: u64 = buffer::LARGEST as u64;
/// 1 / C, for time in milliseconds: the curve gains one segment for this many cubed milliseconds.
const CUBED_MS_PER_SEGMENT: u64 = 2_500_000_000;
/// Samples in a row that must show a queue before slow start ends.
const DELAYED_SAMPLES: u8 = 8;

/// One stretch of congestion avoidance.
#[derive(Clone, Copy)]
struct Epoch {
    start: Micros,
    /// K: when the curve reaches `plateau`.
    plateau_ms: u64,
    /// The window that Reno would have.
    reno: u64,
}

/// Windows are in bytes.
pub struct Cubic {
    pub window: u64,
    pub threshold: u64,
    /// W_max: the window at which the last loss came.
    plateau: u64,
    /// Boxed, since most connections never leave slow start.
    epoch: Option<Box<Epoch>>,
    /// The window and threshold before the last reduction.
    before: (u64, u64),
    delayed_samples: u8,
}

impl Cubic {
    pub fn new(mss: u64) -> Self {
        let window = INITIAL_SEGMENTS * mss;
        Self { window, threshold: MAX_WINDOW, plateau: 0, epoch: None, before: (0, 0), delayed_samples: 0 }
    }

    pub fn in_slow_start(&self) -> bool {
        self.window < self.threshold
    }

    pub fn on_rtt_sample(&mut self, sample: Micros, rtt: &Rtt, mss: u64) {
        let queued = sample > rtt.min + (rtt.min / 8).clamp(4 * MILLISECOND, 16 * MILLISECOND);
        self.delayed_samples = if queued { self.delayed_samples.saturating_add(1) } else { 0 };
        if self.delayed_samples >= DELAYED_SAMPLES && self.in_slow_start() && self.window >= 16 * mss {
            self.threshold = self.window;
        }
    }

    /// Grows the window for `acked` bytes that were delivered while the window was the limit.
    pub fn grow(&mut self, acked: u64, now: Micros, rtt: &Rtt, mss: u64) {
        if self.in_slow_start() {
            self.window = (self.window + acked).min(self.threshold);
            return;
        }
        let window = self.window;
        self.plateau = if self.epoch.is_none() { self.plateau.max(window) } else { self.plateau };
        let plateau = self.plateau;
        let epoch = self.epoch.get_or_insert_with(|| {
            Box::new(Epoch {
                start: now,
                plateau_ms: cube_root((plateau - window) * CUBED_MS_PER_SEGMENT / mss),
                reno: window,
            })
        });
        // Until it has regained the plateau, Reno with CUBIC's milder decrease adds 9/17 of a segment a round.
        let gain = if epoch.reno < plateau { 9 } else { 17 };
        epoch.reno += (acked * mss * gain).div_ceil(17 * window);

        let elapsed_ms = (now - epoch.start + rtt.min) / MILLISECOND;
        let distance = elapsed_ms.abs_diff(epoch.plateau_ms).min(100_000).pow(3) / 1000 * mss;
        let distance = distance / (CUBED_MS_PER_SEGMENT / 1000);
        let curve = if elapsed_ms < epoch.plateau_ms { plateau.saturating_sub(distance) } else { plateau + distance };
        let step = (curve.clamp(window, window * 3 / 2) - window) * acked.min(window) / window;
        self.window = (window + step).max(epoch.reno).min(MAX_WINDOW);
    }

    /// Stops the curve's clock, since time in which the window is not used says nothing about the path.
    pub fn pause(&mut self) {
        self.epoch = None;
    }

    pub fn on_loss(&mut self, mss: u64) {
        self.before = (self.window, self.threshold);
        self.plateau = if self.window < self.plateau { self.window * 17 / 20 } else { self.window };
        self.threshold = (self.window * 7 / 10).max(2 * mss);
        self.window = self.threshold;
        self.epoch = None;
    }

    pub fn on_timeout(&mut self, mss: u64) {
        self.window = mss;
        self.epoch = None;
    }

    /// Takes back the last reduction, because nothing was lost after all.
    pub fn undo(&mut self) {
        self.window = self.window.max(self.before.0);
        self.threshold = self.threshold.max(self.before.1);
        self.epoch = None;
    }

    /// Halves the window for each timeout that passed in silence, down to the initial one (RFC 7661, 4.4.3).
    pub fn after_idle(&mut self, timeouts: u64, mss: u64) {
        self.threshold = self.threshold.max(self.window * 3 / 4);
        self.window = (self.window >> timeouts.min(32)).max(self.window.min(INITIAL_SEGMENTS * mss));
        self.epoch = None;
    }
}

fn cube_root(value: u64) -> u64 {
    (0..21).rev().fold(0, |root, bit| if (root | 1u64 << bit).pow(3) <= value { root | 1 << bit } else { root })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With 1,000 segments at the loss, K is the cube root of 300 / 0.4, or 9.09 s.
    #[test]
    fn the_window_levels_off_at_the_last_loss_and_then_probes() {
        const MSS: u64 = 1000;
        let mut rtt = Rtt::default();
        rtt.sample(100 * MILLISECOND);
        let mut cubic = Cubic { window: 1000 * MSS, ..Cubic::new(MSS) };
        cubic.on_loss(MSS);
        assert_eq!(cubic.window, 700 * MSS);
        let windows: [u64; 200] = core::array::from_fn(|round| {
            cubic.grow(cubic.window, round as u64 * rtt.min, &rtt, MSS);
            cubic.window / MSS
        });
        assert_eq!([windows[44], windows[90], windows[190]], [961, 1000, 1401]);
    }
}
