//! How many lanes the host has lately woken for peers outside the pod.
//!
//! Such a lane counts as awake only once it has a CPU. So a worker that spins cannot see whom it keeps waiting, and must
//! not spin while there are more of them than CPUs.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// Lanes are counted over spans of this length, which is several of the host's time slices.
const SPAN_NS: u64 = 1 << 24;

/// From the top: the number of a span, the count of the span before it, and its own count.
#[derive(Default)]
pub(super) struct Crowd(AtomicU64);

pub(super) static CROWD: Crowd = Crowd(AtomicU64::new(0));

fn span_of(now: u64) -> u32 {
    (now / SPAN_NS) as u32
}

/// The counts for the span before `span`, and for `span`. A record from a slightly later clock stands as it is.
fn counts(record: u64, span: u32) -> [u16; 2] {
    match span.wrapping_sub((record >> 32) as u32) {
        0 | u32::MAX => [(record >> 16) as u16, record as u16],
        1 => [record as u16, 0],
        _ => [0, 0],
    }
}

impl Crowd {
    /// Counts the caller's lane, once in each span. `counted_in` is its record of that.
    #[inline]
    pub(super) fn join(&self, counted_in: &mut Option<u32>, now: u64) {
        let span = span_of(now);
        if counted_in.replace(span) != Some(span) {
            self.0.update(Relaxed, Relaxed, |record| {
                let [before, present] = counts(record, span);
                u64::from(span) << 32 | u64::from(before) << 16 | u64::from(present.saturating_add(1))
            });
        }
    }

    #[inline]
    pub(super) fn size(&self, now: u64) -> usize {
        let [before, present] = counts(self.0.load(Relaxed), span_of(now));
        before.max(present).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lane_counts_once_and_is_forgotten_after_two_spans() {
        let (crowd, mut lanes, start) = (Crowd::default(), [None; 3], 77 * SPAN_NS);
        for moment in 0..5 {
            lanes.iter_mut().for_each(|lane| crowd.join(lane, start + moment));
        }
        assert_eq!(crowd.size(start), 3);
        crowd.join(&mut lanes[0], start + SPAN_NS);
        assert_eq!([1, 2, 3].map(|spans| crowd.size(start + spans * SPAN_NS)), [3, 1, 0]);
    }
}
