//! The monitor's memory.
//!
//! From the lowest address: the gate slots (private to each space, under the guests' keys), the workers' blocks (shared,
//! readable by guests), room for staging code and for network devices' rings, and the heap (shared).

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use linux_raw_sys::general::{
    MADV_DONTDUMP, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::errno::{ENOMEM, Result};
use crate::keys::Key;
use crate::raw::call;
use crate::worker::{MAX_LANES, MAX_WORKERS, SLOT_BYTES, Worker};

pub(crate) const SLOTS_PER_KEY_BYTES: usize = MAX_LANES * SLOT_BYTES;
pub(crate) const SLOTS_BYTES: usize = 16 * SLOTS_PER_KEY_BYTES;
pub(crate) const WORKERS_BYTES: usize = MAX_WORKERS * size_of::<Worker>();
const DEVICES_BYTES: usize = 1 << 30;
/// The most code that is published at once.
pub const STAGING_BYTES: usize = 64 << 10;
const HEAP_OFFSET: usize = SLOTS_BYTES + WORKERS_BYTES + STAGING_BYTES + DEVICES_BYTES;
/// The heap takes the first of these that the address-space limit allows. Only touched pages cost memory.
const HEAP_BYTES: [usize; 3] = [64 << 30, 4 << 30, 256 << 20];

pub(crate) static START: AtomicUsize = AtomicUsize::new(0);
static END: AtomicUsize = AtomicUsize::new(0);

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
    unsafe { crate::heap::claim(heap) }.map(drop).map_err(|()| ENOMEM)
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
