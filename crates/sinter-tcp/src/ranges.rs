//! A bounded set of ranges, for data that arrives out of order.

use alloc::vec::Vec;
use core::ops::Range;

/// Sorted ranges that neither overlap nor touch.
#[derive(Default)]
pub struct Ranges(Vec<Range<u64>>);

impl Ranges {
    /// Bounds the memory and the time that a peer can claim by leaving gaps.
    const MAX: usize = 512;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds `new`, unless that needs one range too many.
    pub fn insert(&mut self, new: Range<u64>) -> bool {
        let first = self.0.partition_point(|range| range.end < new.start);
        let last = self.0.partition_point(|range| range.start <= new.end);
        if first < last {
            self.0[first] = new.start.min(self.0[first].start)..new.end.max(self.0[last - 1].end);
            self.0.drain(first + 1..last);
        } else if self.0.len() < Self::MAX {
            self.0.insert(first, new);
        } else {
            return false;
        }
        true
    }

    /// The range that holds `point`.
    pub fn around(&self, point: u64) -> Option<Range<u64>> {
        let index = self.0.partition_point(|range| range.end <= point);
        self.0.get(index).filter(|range| range.start <= point).cloned()
    }

    /// Removes the ranges that start at or before `point`, and returns how far they reach: `point` at least.
    pub fn take_through(&mut self, point: u64) -> u64 {
        let count = self.0.partition_point(|range| range.start <= point);
        let end = self.0.drain(..count).next_back().map_or(point, |range| range.end.max(point));
        if self.0.is_empty() {
            self.0 = Vec::new();
        }
        end
    }
}
