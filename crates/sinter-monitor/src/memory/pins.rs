//! Pinned buffers, which stand for pages and not for addresses: io_uring's registered ones.
//!
//! A pin follows its pages when the guest moves them. Before the guest gives them up, they are *parked*: moved to other
//! addresses of its own, which are unmapped once no pin needs them.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{MREMAP_DONTUNMAP, MREMAP_MAYMOVE, PROT_WRITE};
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use sinter_machine::sys::process::random;
use zerocopy::IntoBytes;

use super::map::overlap;
use super::{Memory, page_down};
use crate::abi::errno::EFAULT;
use crate::abi::{PAGE_SIZE, Result, Span};

/// Keeps some buffers pinned. A fork's child has its own copy of their pages under the same pin.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pin {
    /// Random, since maps and pins travel between monitors.
    id: u64,
    #[serde(skip)]
    _life: Arc<()>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Pinned {
    /// Where the bytes of each buffer are now, in their order. Nowhere, if their pages could not be kept.
    buffers: Vec<Vec<Range<usize>>>,
    /// Absent after a move to another domain. The pages then stay until they are unpinned.
    #[serde(skip)]
    life: Option<Weak<()>>,
}

/// The record of one guest's pins.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Pins {
    pinned: BTreeMap<u64, Pinned>,
    #[serde(with = "crate::abi::ranges::set")]
    parked: RangeSet<usize>,
}

impl Pins {
    fn buffers(&mut self) -> impl Iterator<Item = &mut Vec<Range<usize>>> {
        self.pinned.retain(|_, pinned| pinned.life.as_ref().is_none_or(|life| life.strong_count() != 0));
        self.pinned.values_mut().flat_map(|pinned| &mut pinned.buffers)
    }

    /// The pinned pages in a range of pages.
    fn pages_in(&mut self, range: &Range<usize>) -> RangeSet<usize> {
        let pieces = self.buffers().flatten().map(|piece| overlap(piece, range)).filter(|it| !it.is_empty());
        pieces.map(|piece| page_down(piece.start)..piece.end.next_multiple_of(PAGE_SIZE)).collect()
    }

    /// Notes that the pages of `from` now lie at `to`.
    pub(super) fn note_move(&mut self, from: &Range<usize>, to: usize) {
        for pieces in self.buffers().filter(|pieces| pieces.iter().any(|piece| !overlap(piece, from).is_empty())) {
            let split = |piece: &Range<usize>| match overlap(piece, from) {
                moved if moved.is_empty() => [piece.clone(), 0..0, 0..0],
                Range { start, end } => {
                    [piece.start..start, start - from.start + to..end - from.start + to, end..piece.end]
                }
            };
            *pieces = pieces.iter().flat_map(split).filter(|piece| !piece.is_empty()).collect();
        }
    }

    /// Notes that some pages are gone.
    pub(super) fn forget(&mut self, range: &Range<usize>) {
        if !self.pinned.is_empty() || !self.parked.is_empty() {
            let lost = self.buffers().filter(|pieces| pieces.iter().any(|piece| !overlap(piece, range).is_empty()));
            lost.for_each(Vec::clear);
            self.parked.remove(range.clone());
        }
    }
}

impl Memory {
    /// Pins some buffers, which must be writable.
    pub fn pin(&self, buffers: &[Span]) -> Result<Pin> {
        let (mut id, life) = (0u64, Arc::new(()));
        random(id.as_mut_bytes(), 0)?;
        let (_turn, mut map) = (self.layout.turn.lock(), self.map.lock());
        let check = |&Span { address, length }| {
            let range = address..usize::checked_add(address, length).ok_or(EFAULT)?;
            let pieces = if range.is_empty() { Vec::new() } else { map.pieces(&range) };
            let writable = pieces.iter().filter(|(_, region)| region.protection & PROT_WRITE != 0);
            if writable.map(|(piece, _)| piece.len()).sum::<usize>() == length {
                Ok(alloc::vec![range])
            } else {
                Err(EFAULT)
            }
        };
        let buffers = buffers.iter().map(check).collect::<Result<_>>()?;
        map.pins.pinned.insert(id, Pinned { buffers, life: Some(Arc::downgrade(&life)) });
        Ok(Pin { id, _life: life })
    }

    /// Frees the pages at once. After a pin is merely dropped, the next `munmap` does.
    pub fn unpin(&self, pin: Pin) {
        let _turn = self.layout.turn.lock();
        self.map.lock().pins.pinned.remove(&pin.id);
        self.unmap_unpinned();
    }

    /// Where `length` bytes from `offset` on are of the buffer with this index.
    pub fn pinned(&self, pin: &Pin, index: usize, mut offset: usize, mut length: usize) -> Result<Vec<Span>> {
        let (map, mut spans) = (self.map.lock(), Vec::new());
        for piece in map.pins.pinned.get(&pin.id).and_then(|pinned| pinned.buffers.get(index)).into_iter().flatten() {
            let skipped = offset.min(piece.len());
            let span = Span { address: piece.start + skipped, length: length.min(piece.len() - skipped) };
            (offset, length) = (offset - skipped, length - span.length);
            spans.extend((span.length != 0).then_some(span));
        }
        if length == 0 { Ok(spans) } else { Err(EFAULT.because("the process does not have the buffer's pages")) }
    }

    /// Parks the pinned pages of a range that is about to lose its pages. The turn must be held.
    pub(super) fn park_pinned(&self, range: &Range<usize>) {
        let mut map = self.map.lock();
        if map.pins.pinned.is_empty() {
            return;
        }
        let pieces: Vec<_> = map.pins.pages_in(range).iter().flat_map(|run| map.pieces(run)).collect();
        drop(map);
        for (piece, _) in pieces {
            match self.remap_in_turn(piece.clone(), piece.len(), MREMAP_MAYMOVE | MREMAP_DONTUNMAP, 0, u64::MAX) {
                Ok(start) => self.map.lock().pins.parked.insert(start..start + piece.len()),
                Err(_) => self.map.lock().pins.forget(&piece),
            }
        }
    }

    /// Unmaps the parked pages that no pin needs. The turn must be held.
    pub(super) fn unmap_unpinned(&self) {
        let mut map = self.map.lock();
        if map.pins.parked.is_empty() {
            return;
        }
        let needed = map.pins.pages_in(&(0..usize::MAX));
        let unneeded: Vec<_> = map.pins.parked.iter().flat_map(|run| needed.gaps(run)).collect();
        drop(map);
        // What cannot be unmapped now is tried again.
        unneeded.into_iter().for_each(|run| _ = self.unmap_in_turn(run));
    }
}
