//! The allocator over the shared heap.

mod cache;

use core::alloc::{GlobalAlloc, Layout};
use core::ops::Range;
use core::ptr::{self, NonNull};

pub(crate) use cache::Cache;
use linux_raw_sys::general::MADV_REMOVE;
use talc::{ErrOnOom, Span, Talc};

use crate::raw::call;
use crate::{Lock, PAGE_SIZE, worker};

/// A freed block of this size or more gives its pages back to the host.
const RELEASE_BYTES: usize = 128 << 10;
/// Smaller blocks give theirs back once this much, and half of the most that was in use, has been freed.
const TRIM_BYTES: usize = 4 << 20;

static STORE: Lock<Store> = Lock::new(Store { talc: Talc::new(ErrOnOom), small_bytes: 0, peak_bytes: 0, frontier: 0 });

/// Makes `range` the heap.
///
/// # Safety
/// It must be mapped for good, and have no other use.
pub(crate) unsafe fn claim(range: Range<usize>) -> Result<Span, ()> {
    // SAFETY: the caller's promise.
    unsafe { STORE.lock().talc.claim(Span::new(range.start as *mut u8, range.end as *mut u8)) }
}

/// Gives the whole pages of a block back to the host. They read as zeroes afterwards.
///
/// # Safety
/// The caller must own the block, and have no more use for its contents.
unsafe fn release(start: usize, length: usize) {
    let (first, end) = (start.next_multiple_of(PAGE_SIZE), (start + length) & !(PAGE_SIZE - 1));
    // SAFETY: the pages lie inside the caller's block. A failure only leaves them resident.
    let _ = unsafe { call!(__NR_madvise, first, end.saturating_sub(first), MADV_REMOVE) };
}

/// Frees a buffer and gives its whole pages back to the host, which the heap does by itself only for large blocks.
pub fn give_back(mut buffer: alloc::vec::Vec<u8>) {
    if buffer.capacity() >= 2 * PAGE_SIZE {
        // SAFETY: the vector owns the block, and is dropped without being read.
        unsafe { release(buffer.as_mut_ptr() as usize, buffer.capacity()) };
    }
}

struct Store {
    talc: Talc<ErrOnOom>,
    /// The bytes in blocks that are smaller than `RELEASE_BYTES`, and the most that there were since the last trim.
    small_bytes: usize,
    peak_bytes: usize,
    /// No such block has been above this address.
    frontier: usize,
}

impl Store {
    /// Gives the pages of the larger holes back to the host. Talc cannot list its holes, so they are allocated, largest
    /// first, and freed again.
    #[cold]
    fn trim(&mut self) {
        self.peak_bytes = self.small_bytes;
        let mut taken: Option<(NonNull<u8>, Layout)> = None;
        for layout in [1 << 20, 128 << 10, 16 << 10].into_iter().flat_map(|size| Layout::from_size_align(size, 8)) {
            // SAFETY: the layout is not empty. Each block is this call's, and has room for the link to the one before.
            unsafe {
                while let Ok(block) = self.talc.malloc(layout) {
                    release(block.as_ptr() as usize, layout.size());
                    block.cast().write(taken.replace((block, layout)));
                    if block.as_ptr() as usize >= self.frontier {
                        break;
                    }
                }
            }
        }
        while let Some((block, layout)) = taken {
            // SAFETY: the block was allocated above with this layout, and starts with its link.
            unsafe {
                taken = block.cast().read();
                self.talc.free(block, layout);
            }
        }
    }
}

/// # Safety
/// The layout must not be empty.
#[inline(never)]
unsafe fn take_block(layout: Layout) -> *mut u8 {
    let mut store = STORE.lock();
    // SAFETY: the caller's promise.
    let block = unsafe { store.talc.malloc(layout) }.map_or(ptr::null_mut(), NonNull::as_ptr);
    if layout.size() < RELEASE_BYTES && !block.is_null() {
        store.small_bytes += layout.size();
        store.peak_bytes = store.peak_bytes.max(store.small_bytes);
        store.frontier = store.frontier.max(block as usize);
    }
    block
}

/// # Safety
/// [`take_block`] must have returned the block for this layout, and the caller gives it up.
#[inline(never)]
unsafe fn return_block(block: *mut u8, layout: Layout) {
    let is_small = layout.size() < RELEASE_BYTES;
    if !is_small {
        // SAFETY: the caller gives up the block.
        unsafe { release(block as usize, layout.size()) };
    }
    let mut store = STORE.lock();
    // SAFETY: the caller's promise.
    unsafe { store.talc.free(NonNull::new_unchecked(block), layout) };
    store.small_bytes -= if is_small { layout.size() } else { 0 };
    if store.peak_bytes - store.small_bytes > TRIM_BYTES.max(store.small_bytes) {
        store.trim();
    }
}

/// The monitor's global allocator.
pub struct Heap;

// SAFETY: talc hands out disjoint blocks of the layout asked for, under its lock. A block of a class is always taken
// and returned with that class's layout, which fits, and only a cache's own worker uses it.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc`'s callers never ask for zero bytes.
        unsafe {
            let Some(class) = cache::Class::of(layout) else { return take_block(layout) };
            worker::current().cache.take(class).unwrap_or_else(|| take_block(class.layout()))
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up the block, which `alloc` made in the same way.
        unsafe {
            match cache::Class::of(layout) {
                Some(class) if worker::current().cache.keep(class, block) => {}
                class => return_block(block, class.map_or(layout, cache::Class::layout)),
            }
        }
    }
}
