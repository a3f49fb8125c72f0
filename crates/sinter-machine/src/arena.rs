//! The monitor's memory, and the heap in it.
//!
//! From the lowest address: the gate slots (private to each space, under the guests' keys), the workers' blocks (shared,
//! readable by guests), room for staging code and for network devices' rings, and the heap (shared).

use core::alloc::{GlobalAlloc, Layout};
use core::ops::Range;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use linux_raw_sys::general::{
    MADV_DONTDUMP, MADV_REMOVE, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ,
    PROT_WRITE,
};
use talc::{ErrOnOom, Span, Talc};

use crate::errno::{ENOMEM, Result};
use crate::keys::Key;
use crate::raw::call;
use crate::worker::{MAX_LANES, MAX_WORKERS, SLOT_BYTES, Worker};
use crate::{Lock, PAGE_SIZE};

pub(crate) const SLOTS_PER_KEY_BYTES: usize = MAX_LANES * SLOT_BYTES;
pub(crate) const SLOTS_BYTES: usize = 16 * SLOTS_PER_KEY_BYTES;
pub(crate) const WORKERS_BYTES: usize = MAX_WORKERS * size_of::<Worker>();
const DEVICES_BYTES: usize = 1 << 30;
/// The most code that is published at once.
pub const STAGING_BYTES: usize = 64 << 10;
const HEAP_OFFSET: usize = SLOTS_BYTES + WORKERS_BYTES + STAGING_BYTES + DEVICES_BYTES;
/// The heap takes the first of these that the address-space limit allows. Only touched pages cost memory.
const HEAP_BYTES: [usize; 3] = [64 << 30, 4 << 30, 256 << 20];
/// A freed block of this size or more gives its pages back to the host.
const RELEASE_BYTES: usize = 128 << 10;
/// Smaller blocks give theirs back once this much, and half of the most that was in use, has been freed.
const TRIM_BYTES: usize = 4 << 20;

pub(crate) static START: AtomicUsize = AtomicUsize::new(0);
static END: AtomicUsize = AtomicUsize::new(0);
static STORE: Lock<Store> = Lock::new(Store { talc: Talc::new(ErrOnOom), small_bytes: 0, peak_bytes: 0, frontier: 0 });

/// Maps the arena and returns its range.
pub(crate) fn map() -> Result<Range<usize>> {
    let reserve = |heap_bytes| {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let start = unsafe { call!(__NR_mmap, 0, HEAP_OFFSET + heap_bytes, PROT_NONE, flags, -1isize, 0) }.ok()?;
        Some(start..start + HEAP_OFFSET + heap_bytes)
    };
    let arena = HEAP_BYTES.into_iter().find_map(reserve).ok_or(ENOMEM)?;
    START.store(arena.start, Relaxed);
    END.store(arena.end, Relaxed);
    for part in [workers(), heap()] {
        let flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
        // SAFETY: the part lies in the reservation just made, which nothing uses yet.
        unsafe {
            call!(__NR_mmap, part.start, part.len(), PROT_READ | PROT_WRITE, flags, -1isize, 0)?;
            call!(__NR_madvise, part.start, part.len(), MADV_DONTDUMP)?;
        }
    }
    Ok(arena)
}

/// Gives the heap to the allocator. It takes a lock, so the first worker must exist.
pub(crate) fn open_heap() -> Result<()> {
    let heap = heap();
    // SAFETY: the heap is mapped, writable and used by nothing else, and is claimed once.
    unsafe { STORE.lock().talc.claim(Span::new(heap.start as *mut u8, heap.end as *mut u8)) }
        .map(drop)
        .map_err(|()| ENOMEM)
}

/// Whether the boot has got far enough for the heap to be used.
pub fn is_open() -> bool {
    END.load(Relaxed) != 0 && crate::worker::any()
}

#[inline]
pub(crate) fn slots(key: Key) -> Range<usize> {
    let start = START.load(Relaxed) + usize::from(key.0) * SLOTS_PER_KEY_BYTES;
    start..start + SLOTS_PER_KEY_BYTES
}

pub(crate) fn workers() -> Range<usize> {
    let start = START.load(Relaxed) + SLOTS_BYTES;
    start..start + WORKERS_BYTES
}

/// Where new code is put together before it moves into a guest. It is private to each space.
pub(crate) fn staging() -> Range<usize> {
    workers().end..workers().end + STAGING_BYTES
}

/// Unmaps `bytes` of the room for network devices and returns their address, so that a driver can map them at once.
/// It works only the first time.
pub fn vacate_devices(bytes: usize) -> Result<usize> {
    static VACATED: AtomicBool = AtomicBool::new(false);
    if bytes > DEVICES_BYTES || VACATED.swap(true, Relaxed) {
        return Err(ENOMEM);
    }
    // SAFETY: the range lies in the room for devices, which nothing has used, since this is the first call.
    unsafe { call!(__NR_munmap, staging().end, bytes) }.map(|_| staging().end)
}

pub(crate) fn heap() -> Range<usize> {
    START.load(Relaxed) + HEAP_OFFSET..END.load(Relaxed)
}

/// Gives the whole pages of a block back to the host. They read as zeroes afterwards.
///
/// # Safety
/// The caller must own the block, and have no more use for its contents.
pub(crate) unsafe fn release(start: usize, length: usize) {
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

/// The allocator over the shared heap.
pub struct Heap;

// SAFETY: talc hands out disjoint blocks of the layout asked for, and the lock serialises it.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut store = STORE.lock();
        // SAFETY: `GlobalAlloc`'s callers never ask for zero bytes.
        let block = unsafe { store.talc.malloc(layout) }.map_or(ptr::null_mut(), NonNull::as_ptr);
        if layout.size() < RELEASE_BYTES && !block.is_null() {
            store.small_bytes += layout.size();
            store.peak_bytes = store.peak_bytes.max(store.small_bytes);
            store.frontier = store.frontier.max(block as usize);
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let is_small = layout.size() < RELEASE_BYTES;
        if !is_small {
            // SAFETY: the caller gives up the block.
            unsafe { release(block as usize, layout.size()) };
        }
        let mut store = STORE.lock();
        // SAFETY: `alloc` returned the block for this layout.
        unsafe { store.talc.free(NonNull::new_unchecked(block), layout) };
        store.small_bytes -= if is_small { layout.size() } else { 0 };
        if store.peak_bytes - store.small_bytes > TRIM_BYTES.max(store.small_bytes) {
            store.trim();
        }
    }
}
