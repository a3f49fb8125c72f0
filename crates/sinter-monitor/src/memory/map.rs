//! The record of one guest's mappings.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use rangemap::{RangeMap, RangeSet};
use serde::{Deserialize, Serialize};

use super::Footprint;
use super::defaults::Defaults;
use super::patch::Code;
use super::pins::Pins;
use super::stack::Stack;
use crate::abi::Result;
use crate::abi::errno::ENOMEM;

/// Names memory that several guests can map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Object {
    /// A file.
    File {
        /// Its device.
        device: u64,
        /// Its inode.
        inode: u64,
    },
    /// An anonymous shared mapping.
    Anonymous(u64),
    /// A System V segment.
    Segment(i32),
}

/// What a mapping is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Label {
    /// Anonymous memory.
    Anonymous,
    /// Part of a file.
    File,
    /// The heap that `brk` moves.
    Heap,
    /// The first thread's stack.
    Stack,
    /// Anonymous memory that was mapped with `MAP_STACK`.
    ThreadStack,
    /// Anonymous memory that was mapped with `MAP_GROWSDOWN`.
    GrowsDown,
}

/// What is the same throughout a run of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// The `PROT_*` bits.
    pub protection: u32,
    /// For a shared mapping, the object, and what to add to an address to get the offset in it.
    pub shared: Option<(Object, u64)>,
    /// What it is for.
    pub label: Label,
    /// Whether the guest has asked that fork leave it out.
    pub stays_behind: bool,
    /// As in its [`Request`](super::Request).
    pub is_noexec: bool,
    /// Keeps private mappings of files apart, as the kernel does. For all else it is 0.
    pub serial: u64,
    /// The size of its pages, to which the kernel rounds lengths up.
    pub page_size: usize,
}

/// How many bytes a guest has mapped. Of its first stack, only the part that it has used counts.
#[derive(Clone, Copy, Default)]
pub struct Sizes {
    /// All.
    pub total: usize,
    /// The most that there have been.
    pub peak: usize,
    /// Those of the first stack.
    pub stack: usize,
    /// Those that are locked in memory.
    pub locked: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Map {
    #[serde(with = "crate::abi::ranges::map")]
    pub(super) regions: RangeMap<usize, Region>,
    /// The same addresses, merged, for finding room.
    #[serde(with = "crate::abi::ranges::set")]
    used: RangeSet<usize>,
    pub(super) bytes: usize,
    /// The most bytes that it has had besides the first stack.
    pub(super) peak_bytes: usize,
    pub(super) stack: Stack,
    /// The addresses that are locked in memory.
    #[serde(with = "crate::abi::ranges::set")]
    pub(super) locked: RangeSet<usize>,
    #[serde(skip)]
    pub(super) footprint: Footprint,
    /// Mappings go below this, downwards.
    pub(super) ceiling: usize,
    pub(super) heap: Range<usize>,
    pub(super) code: Code,
    pub(super) defaults: Defaults,
    pub(super) pins: Pins,
}

pub(super) fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// The most mappings that one guest may have.
static MAX_REGIONS: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Says how many mappings the host allows a space. No guest gets the last eighth, which its neighbours may need.
pub fn set_mapping_limit(host_limit: usize) {
    MAX_REGIONS.store(host_limit / 8 * 7, Relaxed);
}

impl Map {
    /// Checks that the guest may have another mapping.
    pub(super) fn check_room(&self) -> Result<()> {
        sinter_machine::heap::check_room(0)?;
        let has_room = self.regions.len() < MAX_REGIONS.load(Relaxed);
        if has_room { Ok(()) } else { Err(ENOMEM.because("the process has seven eighths of vm.max_map_count")) }
    }

    pub(super) fn insert(&mut self, range: Range<usize>, region: Region) {
        self.code.forget(range.clone());
        self.bytes += range.len() - self.bytes_in(&range);
        self.used.insert(range.clone());
        self.locked.remove(range.clone());
        if region.label != Label::Stack {
            self.peak_bytes = self.peak_bytes.max(self.bytes.saturating_sub(self.stack.range.len()));
        }
        self.regions.insert(range, region);
    }

    pub(super) fn remove(&mut self, range: Range<usize>) {
        self.code.forget(range.clone());
        self.pins.forget(&range);
        self.bytes -= self.bytes_in(&range);
        self.used.remove(range.clone());
        self.locked.remove(range.clone());
        self.regions.remove(range);
    }

    /// What counts against `RLIMIT_AS`.
    pub(super) fn size(&self) -> usize {
        self.bytes - self.bytes_in(&self.stack.unused())
    }

    pub(super) fn sizes(&self) -> Sizes {
        let (total, stack) = (self.size(), self.stack.used_bytes());
        Sizes { total, peak: total.max(self.peak_bytes + stack), stack, locked: self.locked_bytes() }
    }

    pub(super) fn bytes_in(&self, range: &Range<usize>) -> usize {
        self.used.overlapping(range).map(|used| overlap(used, range).len()).sum()
    }

    pub(super) fn is_free(&self, range: &Range<usize>) -> bool {
        !self.used.overlaps(range)
    }

    /// The mapped runs within `range`.
    pub(super) fn runs(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        self.used.overlapping(range).map(|used| overlap(used, range)).collect()
    }

    /// The regions within `range`.
    pub(super) fn pieces(&self, range: &Range<usize>) -> Vec<(Range<usize>, Region)> {
        self.regions.overlapping(range).map(|(piece, region)| (overlap(piece, range), *region)).collect()
    }

    pub(super) fn update(&mut self, range: &Range<usize>, change: impl Fn(&mut Region)) {
        for (piece, mut region) in self.pieces(range) {
            change(&mut region);
            self.regions.insert(piece, region);
        }
    }

    /// The highest free range of `length` bytes in `area` that starts at a multiple of `alignment`.
    pub(super) fn find_room(&self, mut area: Range<usize>, length: usize, alignment: usize) -> Option<Range<usize>> {
        loop {
            let room = self.find_unmapped(area.clone(), length, alignment)?;
            let Some(stubs) = self.code.stubs.pages.overlapping(&room).next_back() else { return Some(room) };
            area.end = stubs.start;
        }
    }

    fn find_unmapped(&self, area: Range<usize>, length: usize, alignment: usize) -> Option<Range<usize>> {
        let mut top = area.end;
        let below = self.used.iter().rev().filter(|used| used.start < area.end).cloned();
        for used in below.chain(core::iter::once(0..0)) {
            let start = top.checked_sub(length)? & !(alignment - 1);
            if start >= used.end {
                return (start >= area.start).then_some(start..start + length);
            }
            top = used.start;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const REGION: Region = Region {
        protection: 0,
        shared: None,
        label: Label::Anonymous,
        stays_behind: false,
        is_noexec: false,
        serial: 0,
        page_size: crate::abi::PAGE_SIZE,
    };

    proptest! {
        #[test]
        fn room_is_the_highest_that_fits(
            changes in prop::collection::vec((0..60usize, 1..8usize, any::<bool>()), 0..30),
            length in 1..6usize,
            alignment in prop::sample::select(vec![1usize, 2, 4]),
        ) {
            let (mut map, mut taken) = (Map::default(), [false; 70]);
            for (start, size, maps) in changes {
                taken[start..start + size].fill(maps);
                if maps { map.insert(start..start + size, REGION) } else { map.remove(start..start + size) }
            }
            let fits = |start: &usize| start.is_multiple_of(alignment) && !taken[*start..start + length].contains(&true);
            let expected = (8..=56 - length).rev().find(fits);
            prop_assert_eq!(map.find_room(8..56, length, alignment).map(|room| room.start), expected);
            prop_assert_eq!(map.bytes, taken.iter().filter(|&&taken| taken).count());
        }
    }
}
