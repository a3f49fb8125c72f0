//! Guests' mappings in the calling space. No call here accepts a range inside the monitor's window.

use core::ops::Range;

use linux_raw_sys::general::{
    MAP_FIXED, MAP_FIXED_NOREPLACE, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_NONE, PROT_READ, PROT_WRITE,
};

use crate::errno::{EINVAL, ENOMEM};
use crate::keys::{self, Key};
use crate::raw::call;
use crate::{HostFd, Result, arena, window};

fn check(range: &Range<usize>) -> Result<()> {
    window::check(range.start, range.len()).map_err(|_| ENOMEM)
}

/// Maps `range` for the guest that has `key`. Unless `flags` has `MAP_FIXED`, the range must be free.
///
/// A new mapping has key 0, which all guests can read. So it gets its protection only together with its key, and is
/// unmapped again if that fails.
pub fn map(range: Range<usize>, protection: u32, flags: u32, file: Option<(&HostFd, u64)>, key: Key) -> Result<()> {
    check(&range)?;
    let flags = if flags & MAP_FIXED == 0 { flags | MAP_FIXED_NOREPLACE } else { flags };
    let (descriptor, offset) = file.map_or((-1, 0), |(file, offset)| (file.number(), offset));
    let first = if keys::are_enabled() { PROT_NONE } else { protection };
    // SAFETY: the range is outside the window, so no Rust value is replaced.
    unsafe { call!(__NR_mmap, range.start, range.len(), first, flags, descriptor, offset) }?;
    if first == protection {
        return Ok(());
    }
    protect(range.clone(), protection, key).inspect_err(|_| _ = unmap(range))
}

/// Unmaps a range.
pub fn unmap(range: Range<usize>) -> Result<()> {
    check(&range)?;
    // SAFETY: the range is outside the window.
    unsafe { call!(__NR_munmap, range.start, range.len()) }.map(drop)
}

/// Sets a range's protection and key.
pub fn protect(range: Range<usize>, protection: u32, key: Key) -> Result<()> {
    check(&range)?;
    // SAFETY: the range is outside the window.
    unsafe { call!(__NR_pkey_mprotect, range.start, range.len(), protection, key.host_number()) }.map(drop)
}

/// Replaces the pages at `start` with private ones that hold `bytes`, in one step. No guest can write to them on the way,
/// and no alias or file is behind them. Only one thread of a space may call this at a time.
pub fn publish(start: usize, bytes: &[u8], protection: u32, key: Key) -> Result<()> {
    check(&(start..start.saturating_add(bytes.len())))?;
    let (staging, length) = (arena::staging(), bytes.len());
    if length > staging.len() || !length.is_multiple_of(crate::PAGE_SIZE) {
        return Err(EINVAL);
    }
    let flags = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP;
    // SAFETY: the staging area holds no Rust value, is long enough, and stays reserved when its pages move. It is
    // writable during the copy, since no other thread uses it. The target is outside the window.
    unsafe {
        call!(__NR_pkey_mprotect, staging.start, staging.len(), PROT_READ | PROT_WRITE, Key::MONITOR.host_number())?;
        (staging.start as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), length);
        call!(__NR_pkey_mprotect, staging.start, length, protection, key.host_number())?;
        call!(__NR_mremap, staging.start, length, length, flags, start).map(drop)
    }
}

/// `madvise`.
pub fn advise(range: Range<usize>, advice: u32) -> Result<()> {
    check(&range)?;
    // SAFETY: the range is outside the window.
    unsafe { call!(__NR_madvise, range.start, range.len(), advice) }.map(drop)
}

/// Resizes a mapping where it is, or moves it over `to`. `flags` may add `MREMAP_DONTUNMAP`.
pub fn remap(from: Range<usize>, to: Range<usize>, flags: u32) -> Result<()> {
    check(&from).and(check(&to))?;
    if flags & (MREMAP_MAYMOVE | MREMAP_FIXED) != 0 {
        return Err(EINVAL);
    }
    let flags = if from.start == to.start { flags } else { flags | MREMAP_MAYMOVE | MREMAP_FIXED };
    // SAFETY: both ranges are outside the window, and the flags let the kernel use no other.
    unsafe { call!(__NR_mremap, from.start, from.len(), to.len(), flags, to.start) }.map(drop)
}

/// `msync`.
pub fn sync(range: Range<usize>, flags: u32) -> Result<()> {
    check(&range)?;
    // SAFETY: the range is outside the window.
    unsafe { call!(__NR_msync, range.start, range.len(), flags) }.map(drop)
}

/// `mlock2`.
pub fn lock(range: Range<usize>, flags: u32) -> Result<()> {
    check(&range)?;
    // SAFETY: the range is outside the window.
    unsafe { call!(__NR_mlock2, range.start, range.len(), flags) }.map(drop)
}

/// `munlock`.
pub fn unlock(range: Range<usize>) -> Result<()> {
    check(&range)?;
    // SAFETY: the range is outside the window.
    unsafe { call!(__NR_munlock, range.start, range.len()) }.map(drop)
}

/// `mincore`: one byte for each page from `start` on.
pub fn residency(start: usize, pages: &mut [u8]) -> Result<()> {
    let length = pages.len() * crate::PAGE_SIZE;
    window::check(start, length).map_err(|_| ENOMEM)?;
    // SAFETY: the kernel writes one byte for each page.
    unsafe { call!(__NR_mincore, start, length, pages.as_mut_ptr()) }.map(drop)
}

/// Makes every thread of the calling space finish its stores, and see changed code, before this returns.
pub fn synchronize_threads() -> Result<()> {
    const SYNC_CORE: u32 = 1 << 5;
    const REGISTER_SYNC_CORE: u32 = 1 << 6;
    // SAFETY: the calls take no pointers.
    unsafe {
        call!(__NR_membarrier, SYNC_CORE, 0)
            .or_else(|_| {
                call!(__NR_membarrier, REGISTER_SYNC_CORE, 0).and_then(|_| call!(__NR_membarrier, SYNC_CORE, 0))
            })
            .map(drop)
    }
}

/// A set of NUMA nodes.
pub type Nodes = [u64; 16];

/// `mbind`.
pub fn bind(range: Range<usize>, mode: u32, nodes: &Nodes, flags: u32) -> Result<()> {
    check(&range)?;
    let bits = 8 * size_of::<Nodes>() + 1;
    // SAFETY: the range is outside the window, and the kernel reads one bit fewer than it is told of.
    unsafe { call!(__NR_mbind, range.start, range.len(), mode, nodes.as_ptr(), bits, flags) }.map(drop)
}

/// `get_mempolicy`: the mode and the nodes.
pub fn policy(address: usize, flags: usize) -> Result<(i32, Nodes)> {
    let (mut mode, mut nodes) = (0, Nodes::default());
    let bits = 8 * size_of::<Nodes>() + 1;
    // SAFETY: the kernel writes the mode and one bit fewer than it is told of, and only looks the address up.
    unsafe { call!(__NR_get_mempolicy, &raw mut mode, nodes.as_mut_ptr(), bits, address, flags) }?;
    Ok((mode, nodes))
}

/// Makes every thread of every space finish its stores before this returns. It takes milliseconds.
pub fn synchronize_machine() -> Result<()> {
    const GLOBAL: u32 = 1;
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_membarrier, GLOBAL, 0) }.map(drop)
}
