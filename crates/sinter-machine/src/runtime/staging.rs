//! Puts new code into a guest. It is written in a part of the arena that no guest can reach, and then moved into place.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use linux_raw_sys::general::{
    MADV_WIPEONFORK, MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_EXEC,
    PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::errno::{EBUSY, EINVAL, ENOMEM, Errno, Result};
use crate::keys::Key;
use crate::raw::call;
use crate::{PAGE_SIZE, arena, window};

/// The most code that is published at once.
pub const MAX_BYTES: usize = 64 << 10;
/// The size of the staging area: a page for the flag that says it is in use, and room for the code.
pub(crate) const AREA_BYTES: usize = PAGE_SIZE + MAX_BYTES;

/// Maps the flag's page. Each space has its own, and a new space finds it clear.
///
/// # Safety
/// The arena must be reserved, and this must be the only call.
pub(crate) unsafe fn prepare() -> Result<()> {
    let flag = arena::staging().start;
    // SAFETY: the page is the staging area's first, and by the caller's promises it is reserved and unused.
    unsafe {
        call!(__NR_mprotect, flag, PAGE_SIZE, PROT_READ | PROT_WRITE)?;
        call!(__NR_madvise, flag, PAGE_SIZE, MADV_WIPEONFORK).map(drop)
    }
}

/// Replaces the pages at `start` with private, executable ones that hold `code`, in one step. No guest can write to
/// them on the way, and no alias or file is behind them.
///
/// Fails with `EBUSY` while another thread of the space is publishing.
pub fn publish(start: usize, code: &[u8], key: Key) -> Result<()> {
    window::check(start, code.len()).map_err(|_| ENOMEM.because("the code would lie in the monitor"))?;
    if code.len() > MAX_BYTES || !code.len().is_multiple_of(PAGE_SIZE) || !arena::is_open() {
        return Err(EINVAL.because("the code does not fit the staging area"));
    }
    // SAFETY: the arena is open, so `prepare` has mapped the page for good. It starts as zeroes, and is only ever
    // used as this flag.
    let is_in_use = unsafe { &*(arena::staging().start as *const AtomicBool) };
    if is_in_use.swap(true, Acquire) {
        return Err(EBUSY.because("the staging area is in use"));
    }
    // SAFETY: the flag keeps the space's other threads out, and the length and the target were checked above.
    let outcome = unsafe { stage_and_move(start, code, key) };
    is_in_use.store(false, Release);
    outcome
}

/// # Safety
/// No other thread may use the staging area, `code` must fit it, and the target must lie outside the window.
unsafe fn stage_and_move(start: usize, code: &[u8], key: Key) -> Result<()> {
    let (room, length) = (arena::staging().start + PAGE_SIZE, code.len());
    let step = |name| move |errno: Errno| errno.because(name);
    // SAFETY: the room holds no Rust value, and stays reserved when its pages move. It is writable during the copy,
    // since no other thread uses it. The target holds no Rust value either, since it is outside the window.
    unsafe {
        // Earlier uses leave several mappings here, which never merge again after a fork. An older `mremap`, such as
        // that of Linux 6.12, moves only one.
        call!(__NR_mmap, room, MAX_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1isize, 0)
            .map_err(step("cannot map the staging area"))?;
        Key::MONITOR
            .protect(room, length, PROT_READ | PROT_WRITE)
            .map_err(step("cannot make the staging area writable"))?;
        (room as *mut u8).copy_from_nonoverlapping(code.as_ptr(), length);
        key.protect(room, length, PROT_READ | PROT_EXEC).map_err(step("cannot make the staged code executable"))?;
        call!(__NR_mremap, room, length, length, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, start)
            .map_err(step("cannot move the staged code into place"))?;
    }
    Ok(())
}
