//! Blocks that a worker has freed, kept for its next allocations. Those take no lock and few branches.

use core::alloc::Layout;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};

const ALIGNMENT: usize = 8;
/// Classes are this far apart up to `FINE_BYTES`, and `FINE_BYTES` apart from there.
const STEP_BYTES: usize = 16;
const FINE_BYTES: usize = 1024;
const LARGEST_BYTES: usize = 8 << 10;
const FINE_CLASSES: usize = FINE_BYTES / STEP_BYTES;
const CLASSES: usize = FINE_CLASSES + LARGEST_BYTES / FINE_BYTES - 1;
/// A worker keeps this many blocks of a class, or more until they take this many bytes.
const SOME_BLOCKS: u8 = 32;
const CLASS_BYTES: usize = 32 << 10;
/// The most bytes of all classes.
const MOST_BYTES: usize = 128 << 10;

/// A size to which blocks are rounded up.
#[derive(Clone, Copy)]
pub(super) struct Class(usize);

impl Class {
    /// The smallest that fits a layout which is not empty, if any does.
    #[inline]
    pub(super) fn of(layout: Layout) -> Option<Self> {
        match layout.size().wrapping_sub(1) {
            _ if layout.align() > ALIGNMENT => None,
            last @ ..FINE_BYTES => Some(Self(last / STEP_BYTES)),
            last @ ..LARGEST_BYTES => Some(Self(FINE_CLASSES + last / FINE_BYTES - 1)),
            _ => None,
        }
    }

    #[inline]
    fn bytes(self) -> usize {
        if self.0 < FINE_CLASSES { (self.0 + 1) * STEP_BYTES } else { (self.0 - FINE_CLASSES + 2) * FINE_BYTES }
    }

    #[inline]
    pub(super) fn layout(self) -> Layout {
        // SAFETY: the alignment must be a power of two, and the size must not overflow. They are 8, and at most 8 KiB.
        unsafe { Layout::from_size_align_unchecked(self.bytes(), ALIGNMENT) }
    }
}

/// One list for each class, linked through the blocks' first words. Zeroes make an empty cache. One thread uses it at a
/// time, and no signal handler does.
pub(crate) struct Cache {
    first: [AtomicPtr<u8>; CLASSES],
    counts: [AtomicU8; CLASSES],
    bytes: AtomicUsize,
}

impl Cache {
    #[inline]
    pub(super) fn take(&self, class: Class) -> Option<*mut u8> {
        let block = Some(self.first[class.0].load(Relaxed)).filter(|block| !block.is_null())?;
        // SAFETY: the block must be readable, and start with its link. It is the list's, and `keep` wrote the link.
        self.first[class.0].store(unsafe { block.cast::<*mut u8>().read() }, Relaxed);
        self.counts[class.0].store(self.counts[class.0].load(Relaxed) - 1, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) - class.bytes(), Relaxed);
        Some(block)
    }

    /// Takes over a block, unless there is no room for it.
    ///
    /// # Safety
    /// The block must have the class's layout, and be the caller's to give up.
    #[inline]
    pub(super) unsafe fn keep(&self, class: Class, block: *mut u8) -> bool {
        let (count, bytes) = (self.counts[class.0].load(Relaxed), self.bytes.load(Relaxed) + class.bytes());
        let has_enough =
            count >= SOME_BLOCKS && (count == u8::MAX || usize::from(count) * class.bytes() >= CLASS_BYTES);
        if has_enough || bytes > MOST_BYTES {
            return false;
        }
        // SAFETY: the block must be this call's, with aligned room for a link. The caller gives it up, and every class has.
        unsafe { block.cast::<*mut u8>().write(self.first[class.0].load(Relaxed)) };
        self.first[class.0].store(block, Relaxed);
        self.counts[class.0].store(count + 1, Relaxed);
        self.bytes.store(bytes, Relaxed);
        true
    }

    /// Gives every block back to the heap. The cache's worker must have ended.
    pub(crate) fn empty(&self) {
        for class in (0..CLASSES).map(Class) {
            while let Some(block) = self.take(class) {
                // SAFETY: the heap must have made the block with this layout, and nothing may use it. `keep`'s caller
                // promised both, and it has left the list.
                unsafe { super::return_block(block, class.layout()) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_has_the_smallest_class_that_fits() {
        for size in 1..=LARGEST_BYTES {
            let class = Class::of(Layout::from_size_align(size, 1).unwrap()).unwrap();
            assert_eq!(Some(class.0), (0..CLASSES).find(|&index| Class(index).bytes() >= size));
        }
        assert!(Class::of(Layout::new::<[u8; LARGEST_BYTES + 1]>()).is_none());
        assert!(Class::of(Layout::new::<u128>()).is_none());
    }
}
