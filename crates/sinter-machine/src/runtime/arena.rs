//! The monitor's memory.
//!
//! From the lowest address: the gate slots (private to each space, under the guests' keys), the workers' blocks (shared,
//! readable by guests), room for staging code for network devices' rings and for channels, and the heap (shared).
//!
//! Only the pages that are touched cost memory, so the arena is usually vast. It is smaller where addresses count:
//! under `ulimit -v`, and under `vm.overcommit_memory=2`. There the heap is committed when it is mapped, so that
//! touching it cannot fail later.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use linux_raw_sys::general::{
    MADV_DONTDUMP, MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::errno::{EBUSY, ENOMEM, Result};
use crate::keys::Key;
use crate::raw::call;
use crate::sys::capacity;
use crate::worker::{MAX_WORKERS, SLOT_BYTES, Worker};
use crate::{PAGE_SIZE, shared, staging};

const KEYS: usize = 16;
const MAX_HEAP_BYTES: usize = 64 << 30;
const MIN_HEAP_BYTES: usize = 16 << 20;
/// Under a lower limit the monitor might fit, but would leave next to nothing for a guest.
const MIN_ADDRESS_LIMIT_BYTES: usize = 64 << 20;
/// The heap takes one part in this many of the limit on addresses, and of the machine's memory if it is committed.
const ADDRESS_SHARE: usize = 8;
const COMMIT_SHARE: usize = 32;
/// A worker's stacks take more than this of the heap, so there is no use in blocks for more.
const WORKER_HEAP_BYTES: usize = 128 << 10;
const MIN_WORKERS: usize = 256;
/// The room for network devices, which an arena has only if its heap is as large.
const DEVICES_BYTES: usize = 128 << 20;

/// Where a part of the arena starts and ends. The signal entry reads this layout.
#[repr(C)]
pub(crate) struct Part([AtomicUsize; 2]);

impl Part {
    const fn new() -> Self {
        Self([const { AtomicUsize::new(0) }; 2])
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        self.0[0].load(Relaxed)..self.0[1].load(Relaxed)
    }
}

static SLOTS: Part = Part::new();
pub(crate) static WORKERS: Part = Part::new();
static STAGING: Part = Part::new();
static DEVICES: Part = Part::new();
static SHARED: Part = Part::new();
static HEAP: Part = Part::new();

/// Maps the arena and returns its range. Fails with `ENOMEM` if the machine's limits leave no room for the smallest.
///
/// # Safety
/// Nothing else may be running, and this must be the only call.
pub(crate) unsafe fn map() -> Result<Range<usize>> {
    let limit = capacity::raise_address_limit()?;
    if limit < MIN_ADDRESS_LIMIT_BYTES {
        return Err(ENOMEM);
    }
    let mut heap_bytes = MAX_HEAP_BYTES.min(limit / ADDRESS_SHARE);
    if capacity::is_overcommit_strict() {
        heap_bytes = heap_bytes.min(capacity::memory_bytes()? / COMMIT_SHARE);
    }
    loop {
        // SAFETY: nothing uses the arena, by the caller's promises and because a failed attempt is not used.
        match unsafe { map_with(heap_bytes.max(MIN_HEAP_BYTES).next_multiple_of(PAGE_SIZE)) } {
            // Others have committed much already.
            Err(ENOMEM) if heap_bytes > MIN_HEAP_BYTES => heap_bytes /= 4,
            outcome => return outcome,
        }
    }
}

/// # Safety
/// Nothing may be using an arena.
unsafe fn map_with(heap_bytes: usize) -> Result<Range<usize>> {
    let workers = (heap_bytes / WORKER_HEAP_BYTES).clamp(MIN_WORKERS, MAX_WORKERS);
    let parts = [
        (&SLOTS, KEYS * (workers * SLOT_BYTES).next_multiple_of(PAGE_SIZE)),
        (&WORKERS, workers * size_of::<Worker>()),
        (&STAGING, staging::AREA_BYTES),
        (&DEVICES, if heap_bytes < DEVICES_BYTES { 0 } else { DEVICES_BYTES }),
        (&SHARED, if heap_bytes < MAX_HEAP_BYTES { 0 } else { shared::AREA_BYTES }),
        (&HEAP, heap_bytes),
    ];
    let bytes: usize = parts.iter().map(|(_, bytes)| bytes.next_multiple_of(PAGE_SIZE)).sum();
    let flags = MAP_ANONYMOUS | MAP_NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
    let start = unsafe { call!(__NR_mmap, 0, bytes, PROT_NONE, flags | MAP_PRIVATE, -1isize, 0) }?;
    parts.into_iter().fold(start, |next, (Part([start, end]), bytes)| {
        start.store(next, Relaxed);
        end.store(next + bytes, Relaxed);
        next + bytes.next_multiple_of(PAGE_SIZE)
    });
    // SAFETY: every range lies in the reservation just made, which nothing uses yet.
    unsafe {
        let shared = [WORKERS.range(), HEAP.range()].into_iter().try_for_each(|part| {
            call!(
                __NR_mmap,
                part.start,
                part.len(),
                PROT_READ | PROT_WRITE,
                flags | MAP_SHARED | MAP_FIXED,
                -1isize,
                0
            )?;
            call!(__NR_madvise, part.start, part.len(), MADV_DONTDUMP).map(drop)
        });
        let prepared = shared.and_then(|()| staging::prepare()).and_then(|()| shared::prepare());
        prepared.inspect_err(|_| _ = call!(__NR_munmap, start, bytes))?;
    }
    Ok(start..start + bytes)
}

/// Gives the heap to the allocator. It takes a lock, so the first worker must exist.
pub(crate) fn open_heap() {
    let heap = heap();
    // SAFETY: the heap is mapped, writable and used by nothing else, and is claimed once.
    unsafe { crate::heap::claim(heap) }
}

/// Whether the boot has got far enough for the heap to be used.
pub fn is_open() -> bool {
    !heap().is_empty() && crate::worker::any()
}

/// How many workers have a block, and a gate slot under each key. It is at most [`MAX_WORKERS`].
pub fn max_workers() -> usize {
    workers().len() / size_of::<Worker>()
}

#[inline]
pub(crate) fn slots(key: Key) -> Range<usize> {
    let Range { start, end } = SLOTS.range();
    let bytes = (end - start) / KEYS;
    let start = start + usize::from(key.0) * bytes;
    start..start + bytes
}

#[inline]
/// Makes all gate slots of the calling process unusable, so that no guest runs before its key has been prepared anew.
///
/// # Safety
/// No guest of the process may be running.
pub(crate) unsafe fn close_slots() {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    // SAFETY: the slots must hold no Rust value and be unused. They never hold one, and the caller promises the rest.
    let _ = unsafe { call!(__NR_mmap, SLOTS.range().start, SLOTS.range().len(), PROT_NONE, flags, -1isize, 0) };
}

pub(crate) fn workers() -> Range<usize> {
    WORKERS.range()
}

/// Where new code is put together before it moves into a guest. It is private to each space.
pub(crate) fn staging() -> Range<usize> {
    STAGING.range()
}

/// Where files that other monitors share are mapped.
#[inline]
pub(crate) fn shared() -> Range<usize> {
    SHARED.range()
}

/// Unmaps `bytes` of the room for network devices and returns their address, so that a driver can map them at once.
/// It works only the first time, and fails with `ENOMEM` if the arena is too small to have that room.
pub fn vacate_devices(bytes: usize) -> Result<usize> {
    static VACATED: AtomicBool = AtomicBool::new(false);
    let room = DEVICES.range();
    if bytes > room.len() {
        return Err(ENOMEM);
    }
    if VACATED.swap(true, Relaxed) {
        return Err(EBUSY);
    }
    // SAFETY: the range lies in the room for devices, which nothing has used, since this is the first call.
    unsafe { call!(__NR_munmap, room.start, bytes) }.map(|_| room.start)
}

/// The size of the heap.
pub fn heap_bytes() -> usize {
    heap().len()
}

/// All of the arena.
pub(crate) fn whole() -> Range<usize> {
    SLOTS.range().start..HEAP.range().end
}

pub(crate) fn heap() -> Range<usize> {
    HEAP.range()
}
