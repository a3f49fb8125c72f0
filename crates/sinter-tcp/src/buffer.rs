//! Byte rings that grow and shrink, and the pool that lends them their memory.
//!
//! An empty ring owns nothing. So an idle connection costs no buffer, and thousands of busy ones share the few blocks
//! that are warm in the cache.

use alloc::{boxed::Box, vec, vec::Vec};
use core::{mem, ops::Range};

const SMALLEST: usize = 2048;
const CLASSES: usize = 13;
/// The most that one ring holds.
pub const LARGEST: usize = SMALLEST << (CLASSES - 1);
/// The most bytes of unused blocks that a pool keeps.
const MAX_SPARE: usize = 32 << 20;

/// Blocks whose sizes are powers of two.
pub struct Pool {
    spare: [Vec<Box<[u8]>>; CLASSES],
    spare_bytes: usize,
    lent_bytes: usize,
    budget: usize,
}

impl Pool {
    pub fn new(budget: usize) -> Self {
        Self { spare: Default::default(), spare_bytes: 0, lent_bytes: 0, budget }
    }

    /// The bytes of all blocks, lent or spare.
    pub fn bytes(&self) -> usize {
        self.spare_bytes + self.lent_bytes
    }

    /// Whether half of the budget is gone. The rest is not for data that nobody can read yet.
    pub fn is_tight(&self) -> bool {
        self.lent_bytes > self.budget / 2
    }

    /// Whether enough lies unused to be worth a timer.
    pub fn is_worth_trimming(&self) -> bool {
        self.spare_bytes > 64 << 10
    }

    /// Frees the unused blocks.
    pub fn trim(&mut self) {
        self.spare = Default::default();
        self.spare_bytes = 0;
    }

    /// The largest block, up to one that holds `wanted`, that the budget allows.
    fn affordable(&self, wanted: usize) -> usize {
        let left = self.budget.saturating_sub(self.lent_bytes).max(SMALLEST);
        wanted.clamp(SMALLEST, LARGEST).next_power_of_two().min(1 << left.ilog2())
    }

    fn class(&mut self, size: usize) -> &mut Vec<Box<[u8]>> {
        &mut self.spare[(size / SMALLEST).ilog2() as usize]
    }

    fn take(&mut self, size: usize) -> Box<[u8]> {
        self.lent_bytes += size;
        let Some(block) = self.class(size).pop() else { return vec![0; size].into() };
        self.spare_bytes -= size;
        block
    }

    fn give(&mut self, block: Box<[u8]>) {
        self.lent_bytes -= block.len();
        if !block.is_empty() && self.spare_bytes + block.len() <= MAX_SPARE {
            self.spare_bytes += block.len();
            self.class(block.len()).push(block);
        }
    }
}

/// A queue of bytes. Offsets count from its oldest byte, and bytes may be placed beyond its end ahead of time.
#[derive(Default)]
pub struct Ring {
    block: Box<[u8]>,
    head: u32,
    len: u32,
    /// The end of the furthest byte placed.
    extent: u32,
    /// The greatest extent since the ring was last empty.
    peak: u32,
    /// A fading maximum of earlier peaks, which sizes the next block so that it need not grow step by step.
    last_peak: u32,
}

impl Ring {
    pub fn len(&self) -> usize {
        self.len as usize
    }

    fn extent(&self) -> usize {
        self.extent as usize
    }

    /// Tries to make room for offsets below `end`, and returns how far the room goes, up to `end`.
    pub fn reserve(&mut self, end: usize, pool: &mut Pool) -> usize {
        if end > self.block.len() {
            let size = pool.affordable(if pool.is_tight() { end } else { end.max(self.last_peak as usize) });
            if size > self.block.len() {
                self.move_to(size, pool);
            }
        }
        end.min(self.block.len())
    }

    /// How far [`Ring::reserve`] would make room now.
    pub fn reach(&self, end: usize, pool: &Pool) -> usize {
        end.min(pool.affordable(end).max(self.block.len()))
    }

    /// Like [`Ring::reserve`], whatever the budget.
    pub fn overdraw(&mut self, end: usize, pool: &mut Pool) -> usize {
        let end = end.min(LARGEST);
        if self.reserve(end, pool) < end {
            self.move_to(end.next_power_of_two(), pool);
        }
        end
    }

    fn move_to(&mut self, size: usize, pool: &mut Pool) {
        let mut block = pool.take(size);
        let [first, second] = self.slices(0..self.extent());
        block[..first.len()].copy_from_slice(first);
        block[first.len()..self.extent()].copy_from_slice(second);
        pool.give(mem::replace(&mut self.block, block));
        self.head = 0;
    }

    /// Where `range` starts in the block, and its lengths before and after the block's end.
    fn locate(&self, range: Range<usize>) -> (usize, usize, usize) {
        let start = (self.head as usize + range.start) & self.block.len().saturating_sub(1);
        let first = range.len().min(self.block.len() - start);
        (start, first, range.len() - first)
    }

    /// The bytes at `range`, which must have been reserved.
    pub fn slices(&self, range: Range<usize>) -> [&[u8]; 2] {
        let (start, first, second) = self.locate(range);
        [&self.block[start..start + first], &self.block[..second]]
    }

    /// The same, to be written.
    pub fn slices_mut(&mut self, range: Range<usize>) -> [&mut [u8]; 2] {
        let (start, first, second) = self.locate(range);
        let (low, high) = self.block.split_at_mut(start);
        [&mut high[..first], &mut low[..second]]
    }

    /// Copies `data` to `offset`, which must have been reserved, without making it part of the queue.
    pub fn place(&mut self, offset: usize, data: &[u8]) {
        let [first, second] = self.slices_mut(offset..offset + data.len());
        let (front, back) = data.split_at(first.len());
        first.copy_from_slice(front);
        if !back.is_empty() {
            second.copy_from_slice(back);
        }
        self.extent = self.extent.max((offset + data.len()) as u32);
    }

    /// Makes the `count` bytes after the end part of the queue.
    pub fn commit(&mut self, count: usize) {
        self.len += count as u32;
        self.extent = self.extent.max(self.len);
        self.peak = self.peak.max(self.extent);
    }

    /// Drops the oldest `count` bytes. If that leaves nothing, the block goes back.
    pub fn consume(&mut self, count: usize, pool: &mut Pool) {
        self.head = self.locate(count..count).0 as u32;
        self.len -= count as u32;
        self.extent -= count as u32;
        if self.extent == 0 && !self.block.is_empty() {
            self.clear(pool);
        }
    }

    pub fn clear(&mut self, pool: &mut Pool) {
        let old = mem::take(self);
        self.last_peak = old.peak.max(old.last_peak - old.last_peak / 8);
        pool.give(old.block);
    }

    /// Whether the block is far larger than what is left in it.
    pub fn is_oversized(&self) -> bool {
        self.block.len() > (4 * self.extent()).max(SMALLEST)
    }

    /// Moves to the smallest block that holds the content.
    pub fn shrink(&mut self, pool: &mut Pool) {
        if self.is_oversized() {
            self.move_to(self.extent().max(SMALLEST).next_power_of_two(), pool);
            (self.peak, self.last_peak) = (self.extent, 0);
        }
    }
}
