//! The allocator over the shared heap.
//!
//! A worker allocates from its own cache of freed blocks, then from its own shard, then from the other shards, so
//! independent workers share no lock. A block goes back to the shard whose addresses it has.
//!
//! Most of the monitor's allocations cannot fail, and a failure would end the pod. So the last eighth of the heap is a
//! reserve, for when all shards are full. Every call that makes or queues something, or allocates a size that a guest
//! chooses, first asks [`check_room`], which does not count the reserve. That is left for the small change of calls
//! that are under way, and of those that free memory.
//!
//! Lock order: a shard's lock comes after all others.

mod cache;
mod shard;

use alloc::vec::Vec;
use core::alloc::{GlobalAlloc, Layout};
use core::ops::Range;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

pub(crate) use cache::Cache;
pub use shard::BUFFER_BYTES;
use shard::{SMALL_BYTES, Shard};

use crate::errno::{ENOMEM, Result};
use crate::{PAGE_SIZE, stack, worker};

const MOST_SHARDS: usize = 14;
const SHARD_BYTES: usize = 4 << 30;
/// The shards count as full while none has a hole of this size.
const LEAST_ROOM_BYTES: usize = 256 << 10;

static SHARDS: [Shard; MOST_SHARDS] = [const { Shard::new() }; _];
static RESERVE: Shard = Shard::new();
/// Where the shards start, and how many bytes they have together. The reserve follows them.
static START: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);
/// Whether the reserve has been drawn on since the shards were last seen to have room.
static MAY_BE_FULL: AtomicBool = AtomicBool::new(false);

/// Makes `range` the heap.
///
/// # Safety
/// It must be mapped for good and have no other use, and this must be the only call.
pub(crate) unsafe fn claim(range: Range<usize>) {
    let end = range.start + (range.len() / 8 * 7).min(MOST_SHARDS * SHARD_BYTES);
    START.store(range.start, Relaxed);
    BYTES.store(end - range.start, Relaxed);
    let parts = (range.start..end).step_by(SHARD_BYTES).map(|start| start..end.min(start + SHARD_BYTES));
    for (shard, part) in SHARDS.iter().zip(parts).chain([(&RESERVE, end..range.end)]) {
        // SAFETY: each part must be mapped for good and have no other use. They are disjoint parts of the caller's range.
        unsafe { shard.claim(part) };
    }
}

/// The shards that have memory, the calling worker's first.
fn shards() -> impl Iterator<Item = &'static Shard> {
    let used = &SHARDS[..BYTES.load(Relaxed).div_ceil(SHARD_BYTES)];
    let (before, from_own) =
        used.split_at((worker::current().index() as u32).checked_rem(used.len() as u32).unwrap_or(0) as usize);
    from_own.iter().chain(before)
}

/// `ENOMEM` unless the heap has room for `bytes` more in one block, and for some small blocks, without its reserve.
#[inline]
pub fn check_room(bytes: usize) -> Result<()> {
    #[cold]
    fn probe(bytes: usize) -> Result<()> {
        let layout = Layout::from_size_align(bytes.max(LEAST_ROOM_BYTES), 1);
        if !layout.is_ok_and(|layout| shards().any(|shard| shard.has_room(layout))) {
            return Err(ENOMEM.because("the monitor has run out of memory"));
        }
        MAY_BE_FULL.store(false, Relaxed);
        Ok(())
    }
    // Unit tests use another allocator.
    if cfg!(freestanding) && (bytes > LEAST_ROOM_BYTES || MAY_BE_FULL.load(Relaxed)) { probe(bytes) } else { Ok(()) }
}

/// Makes room for `more` items in a vector whose length a guest chooses, or fails with `ENOMEM`. Up to two pages may
/// come from the reserve, so that a call can always copy a path.
#[inline]
pub fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    #[inline(never)]
    fn grow<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
        let bytes = vector.len().saturating_add(more).max(2 * vector.capacity()).saturating_mul(size_of::<T>());
        if bytes > 2 * PAGE_SIZE {
            check_room(bytes)?;
        }
        vector.try_reserve(more).map_err(|_| ENOMEM)
    }
    if more <= vector.capacity() - vector.len() { Ok(()) } else { grow(vector, more) }
}

/// Like `vec![value; length]`, for a length that a guest chooses.
pub fn filled<T: Clone>(value: T, length: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    reserve(&mut vector, length)?;
    vector.resize(length, value);
    Ok(vector)
}

/// About how much the heap holds in buffers and smaller blocks. That leaves out stacks.
#[inline]
pub fn small_bytes() -> usize {
    SMALL_BYTES.load(Relaxed).max(0) as usize
}

/// How much it can hold without its reserve.
#[inline]
pub fn total_bytes() -> usize {
    BYTES.load(Relaxed)
}

#[inline(never)]
fn take_block(layout: Layout) -> *mut u8 {
    let from_reserve = || {
        MAY_BE_FULL.store(true, Relaxed);
        RESERVE.allocate(layout)
    };
    shards().find_map(|shard| shard.allocate(layout)).or_else(from_reserve).map_or(ptr::null_mut(), NonNull::as_ptr)
}

/// # Safety
/// [`take_block`] must have returned the block for this layout, and the caller gives it up.
#[inline(never)]
unsafe fn return_block(block: *mut u8, layout: Layout) {
    let offset = block as usize - START.load(Relaxed);
    let shard = if offset < BYTES.load(Relaxed) { &SHARDS[offset / SHARD_BYTES] } else { &RESERVE };
    // SAFETY: the shard must have allocated the block, which is then not null. The caller promises that one did, and
    // `claim` gave these addresses to this one alone.
    unsafe { shard.free(NonNull::new_unchecked(block), layout) };
}

/// The monitor's global allocator.
pub struct Heap;

// SAFETY: blocks must fit their layouts and be disjoint until they are freed. Each shard's talc ensures that under its
// lock, and shards share no address. A block of a class is always taken and returned with that class's layout, which
// fits, and only a cache's own worker uses it.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        stack::check();
        let Some(class) = cache::Class::of(layout) else { return take_block(layout) };
        worker::current().cache.take(class).unwrap_or_else(|| take_block(class.layout()))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        stack::check();
        // SAFETY: the block must be given up, with the layout that it was taken for. The caller promises the first, and
        // that `layout` is the one that `alloc` had, which chose the class in the same way.
        unsafe {
            match cache::Class::of(layout) {
                Some(class) if worker::current().cache.keep(class, block) => {}
                class => return_block(block, class.map_or(layout, cache::Class::layout)),
            }
        }
    }
}
