//! One part of the heap, with an allocator and a lock of its own.
//!
//! Giving pages back to the host makes it look at every space, so small blocks do that late and together, and never
//! under the lock.

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::AtomicIsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::MADV_REMOVE;
use talc::{ClaimOnOom, Span, Talc};

use crate::raw::call;
use crate::{Lock, PAGE_SIZE};

/// The size of the largest buffers of pipes and sockets.
pub const BUFFER_BYTES: usize = 64 << 10;
const TINY_BYTES: usize = 2 << 10;
/// A freed block of this size or more gives its pages back at once.
const RELEASE_BYTES: usize = 256 << 10;
/// Smaller blocks give theirs back once this [`weight`], and half of the most that was in use, has been freed.
const TRIM_WEIGHT: usize = 4 << 20;
/// A shard adds to [`SMALL_BYTES`] in steps of this size.
const STEP_BYTES: usize = 256 << 10;

/// Roughly how much all shards hold in blocks of up to [`BUFFER_BYTES`].
pub(super) static SMALL_BYTES: AtomicIsize = AtomicIsize::new(0);

#[repr(align(128))]
pub(super) struct Shard(Lock<State>);

struct State {
    talc: Talc<ClaimOnOom>,
    /// The weight of its blocks, and the most that there was since the last trim.
    weight: usize,
    peak_weight: usize,
    /// No block that has weight has been above this address.
    frontier: usize,
    is_trimming: bool,
    /// What it has yet to add to [`SMALL_BYTES`].
    unreported_bytes: isize,
}

/// What freeing a block counts towards a trim. A tiny one may have been all that kept its page. Streams soon want their
/// buffers again, and stacks are mostly untouched.
fn weight(layout: Layout) -> usize {
    match layout.size() {
        size @ ..TINY_BYTES => 12 * size,
        size @ ..BUFFER_BYTES => size,
        size @ ..RELEASE_BYTES => size / 4,
        _ => 0,
    }
}

/// Gives the whole pages of a block back to the host. They read as zeroes afterwards.
///
/// # Safety
/// The caller must own the block, and have no more use for its contents.
unsafe fn release(block: NonNull<u8>, layout: Layout) {
    let start = block.as_ptr() as usize;
    let (first, end) = (start.next_multiple_of(PAGE_SIZE), (start + layout.size()) & !(PAGE_SIZE - 1));
    // SAFETY: no page may hold a value that is in use. They lie inside the caller's block. A failure only leaves them.
    let _ = unsafe { call!(__NR_madvise, first, end.saturating_sub(first), MADV_REMOVE) };
}

impl State {
    fn malloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the layout must not be empty, which is checked.
        (layout.size() != 0).then(|| unsafe { self.talc.malloc(layout) }.ok())?
    }

    fn count(&mut self, layout: Layout, sign: isize) {
        self.weight = self.weight.wrapping_add_signed(sign * weight(layout) as isize);
        self.peak_weight = self.peak_weight.max(self.weight);
        self.unreported_bytes += if layout.size() <= BUFFER_BYTES { sign * layout.size() as isize } else { 0 };
        if self.unreported_bytes.unsigned_abs() >= STEP_BYTES {
            SMALL_BYTES.fetch_add(core::mem::take(&mut self.unreported_bytes), Relaxed);
        }
    }
}

impl Shard {
    /// A shard with no memory.
    pub(super) const fn new() -> Self {
        // SAFETY: the span must be the allocator's to use, and an empty one holds nothing.
        let talc = Talc::new(unsafe { ClaimOnOom::new(Span::empty()) });
        Self(Lock::new(State { talc, weight: 0, peak_weight: 0, frontier: 0, is_trimming: false, unreported_bytes: 0 }))
    }

    /// Gives it memory, which it first touches when it is first used.
    ///
    /// # Safety
    /// The range must be mapped for good, and have no other use.
    pub(super) unsafe fn claim(&self, range: Range<usize>) {
        // SAFETY: talc asks what the caller promises.
        self.0.lock().talc.oom_handler =
            unsafe { ClaimOnOom::new(Span::new(range.start as *mut u8, range.end as *mut u8)) };
    }

    pub(super) fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        let mut state = self.0.lock();
        let block = state.malloc(layout)?;
        state.count(layout, 1);
        if weight(layout) != 0 {
            state.frontier = state.frontier.max(block.as_ptr() as usize);
        }
        Some(block)
    }

    /// Whether it could allocate such a block. A trim holds free room only for a moment.
    pub(super) fn has_room(&self, layout: Layout) -> bool {
        let mut state = self.0.lock();
        // SAFETY: the block must be this allocator's, with this layout, and out of use. It has just been made so.
        state.malloc(layout).map(|block| unsafe { state.talc.free(block, layout) }).is_some()
            || (state.is_trimming && layout.size() <= TRIM_WEIGHT)
    }

    /// # Safety
    /// This shard must have allocated the block for this layout, and the caller gives it up.
    pub(super) unsafe fn free(&self, block: NonNull<u8>, layout: Layout) {
        if layout.size() >= RELEASE_BYTES {
            // SAFETY: the block must be the caller's and out of use, which the caller promises.
            unsafe { release(block, layout) };
        }
        let mut state = self.0.lock();
        // SAFETY: talc asks what the caller promises.
        unsafe { state.talc.free(block, layout) };
        state.count(layout, -1);
        if state.peak_weight - state.weight > TRIM_WEIGHT.max(state.weight) && !state.is_trimming {
            (state.peak_weight, state.is_trimming) = (state.weight, true);
            let frontier = state.frontier;
            drop(state);
            self.trim(frontier);
        }
    }

    /// Gives the pages of the larger holes back to the host. Talc cannot list its holes, so they are allocated, largest
    /// first, and freed again.
    #[cold]
    fn trim(&self, frontier: usize) {
        let mut taken: Option<(NonNull<u8>, Layout)> = None;
        for layout in
            [8 << 20, 1 << 20, 128 << 10, 16 << 10].into_iter().flat_map(|size| Layout::from_size_align(size, 8))
        {
            for block in core::iter::from_fn(|| self.0.lock().malloc(layout)) {
                // SAFETY: the block must be this call's, with aligned room for the link to the one before. It was just
                // allocated with a layout that gives that.
                unsafe {
                    release(block, layout);
                    block.cast().write(taken.replace((block, layout)));
                }
                if block.as_ptr() as usize >= frontier {
                    break;
                }
            }
        }
        while let Some((block, layout)) = taken {
            // SAFETY: the block must start with a link, and be this allocator's with this layout. The loop above saw to
            // both.
            unsafe {
                taken = block.cast().read();
                self.0.lock().talc.free(block, layout);
            }
        }
        self.0.lock().is_trimming = false;
    }
}
