//! Guests' mappings in the calling space. No call here accepts a range inside the monitor's window.

use core::ops::Range;

use linux_raw_sys::general::{
    HUGETLBFS_MAGIC, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_HUGE_MASK, MAP_HUGE_SHIFT, MAP_HUGETLB, MFD_HUGETLB,
    MREMAP_FIXED, MREMAP_MAYMOVE, PROT_EXEC, PROT_NONE,
};
use sinter_seccomp::inherited;

use super::file::{self, Control};
use crate::errno::{EINVAL, ENODEV, ENOMEM};
use crate::keys::{self, Key};
use crate::raw::call;
use crate::{HostFd, Result, window};

/// What x86-64 has.
const HUGE_PAGE_SIZES: [usize; 2] = [2 << 20, 1 << 30];

fn check(range: &Range<usize>) -> Result<()> {
    window::check(range.start, range.len()).map_err(|_| ENOMEM)
}

/// The same for a call that the kernel extends to whole huge pages, if the mapping has them. It does so only from a
/// start that is aligned to them.
fn check_with_huge_pages(range: &Range<usize>) -> Result<()> {
    check(range)?;
    let mut sizes = HUGE_PAGE_SIZES.into_iter().filter(|&size| range.start.is_multiple_of(size));
    let window = window::get().start;
    if sizes.any(|size| range.start < window && window < range.end.next_multiple_of(size)) {
        Err(ENOMEM)
    } else {
        Ok(())
    }
}

/// The size of the pages that [`map`] would use. The kernel rounds a mapping's length up to it.
pub fn page_size(flags: u32, file: Option<&HostFd>) -> Result<usize> {
    let block_size = |file: &HostFd| {
        file::file_system(file).map(|words| (words[0] == HUGETLBFS_MAGIC.into()).then_some(words[1] as usize))
    };
    let huge = match file {
        // Only files in memory have seals, so no remote file system is asked for its figures.
        Some(file) if file::control(file, Control::GetSeals, 0).is_ok() => block_size(file)?,
        None if flags & MAP_HUGETLB != 0 => {
            let sample = file::create_in_memory(c"", MFD_HUGETLB | flags & MAP_HUGE_MASK << MAP_HUGE_SHIFT);
            block_size(&sample.map_err(|errno| if errno == ENODEV { EINVAL } else { ENOMEM })?)?
        }
        _ => None,
    };
    Ok(huge.unwrap_or(crate::PAGE_SIZE))
}

/// Maps `range` for the guest that has `key`. Unless `flags` has `MAP_FIXED`, the range must be free.
///
/// A new mapping has key 0, which all guests can read. So it gets its protection only together with its key, and is
/// unmapped again if that fails. Where no mapping may become executable later, code has to keep key 0.
pub fn map(range: Range<usize>, protection: u32, flags: u32, file: Option<(&HostFd, u64)>, key: Key) -> Result<()> {
    check_with_huge_pages(&range)?;
    let flags = if flags & MAP_FIXED == 0 { flags | MAP_FIXED_NOREPLACE } else { flags };
    let (descriptor, offset) = file.map_or((-1, 0), |(file, offset)| (file.number(), offset));
    let is_keyless = !keys::are_enabled() || (protection & PROT_EXEC != 0 && inherited::forbids_new_code());
    let first = if is_keyless { protection } else { PROT_NONE };
    // SAFETY: no page of Rust's may be replaced. The flags fix the address, and the range is outside the window even if
    // the kernel rounds it up.
    unsafe { call!(__NR_mmap, range.start, range.len(), first, flags, descriptor, offset) }?;
    if first == protection {
        return Ok(());
    }
    protect(range.clone(), protection, key).inspect_err(|_| _ = unmap(range))
}

/// Unmaps a range.
pub fn unmap(range: Range<usize>) -> Result<()> {
    check(&range)?;
    // SAFETY: the call must change no page of Rust's. It acts only on the range, which is outside the window.
    unsafe { call!(__NR_munmap, range.start, range.len()) }.map(drop)
}

/// Sets a range's protection and key.
pub fn protect(range: Range<usize>, protection: u32, key: Key) -> Result<()> {
    check(&range)?;
    // SAFETY: the call must change no page of Rust's. It acts only on the range, which is outside the window.
    unsafe { key.protect(range.start, range.len(), protection) }.map(drop)
}

/// `madvise`.
pub fn advise(range: Range<usize>, advice: u32) -> Result<()> {
    check(&range)?;
    // SAFETY: the call must change no page of Rust's. It acts only on the range, which is outside the window.
    unsafe { call!(__NR_madvise, range.start, range.len(), advice) }.map(drop)
}

/// Resizes a mapping where it is, or moves it over `to`. `flags` may add `MREMAP_DONTUNMAP`.
pub fn remap(from: Range<usize>, to: Range<usize>, flags: u32) -> Result<()> {
    check_with_huge_pages(&from).and(check_with_huge_pages(&to))?;
    if flags & (MREMAP_MAYMOVE | MREMAP_FIXED) != 0 {
        return Err(EINVAL);
    }
    let flags = if from.start == to.start { flags } else { flags | MREMAP_MAYMOVE | MREMAP_FIXED };
    // SAFETY: no page of Rust's may move or be replaced. Both ranges are outside the window even if the kernel rounds
    // them up, and the flags let it use no other.
    unsafe { call!(__NR_mremap, from.start, from.len(), to.len(), flags, to.start) }.map(drop)
}

/// `msync`.
pub fn sync(range: Range<usize>, flags: u32) -> Result<()> {
    check(&range)?;
    // SAFETY: the call must change no page of Rust's. It acts only on the range, which is outside the window.
    unsafe { call!(__NR_msync, range.start, range.len(), flags) }.map(drop)
}

/// `mlock2`.
pub fn lock(range: Range<usize>, flags: u32) -> Result<()> {
    check(&range)?;
    // SAFETY: the call must change no page of Rust's. It acts only on the range, which is outside the window.
    unsafe { call!(__NR_mlock2, range.start, range.len(), flags) }.map(drop)
}

/// `munlock`.
pub fn unlock(range: Range<usize>) -> Result<()> {
    check(&range)?;
    // SAFETY: the call must change no page of Rust's. It acts only on the range, which is outside the window.
    unsafe { call!(__NR_munlock, range.start, range.len()) }.map(drop)
}

/// `mincore`: one byte for each page from `start` on.
pub fn residency(start: usize, pages: &mut [u8]) -> Result<()> {
    let length = pages.len() * crate::PAGE_SIZE;
    window::check(start, length).map_err(|_| ENOMEM)?;
    // SAFETY: the kernel must write only to `pages`. It writes one byte for each page of `length`, and that many fit.
    unsafe { call!(__NR_mincore, start, length, pages.as_mut_ptr()) }.map(drop)
}

/// Makes every thread of the calling space finish its stores, and see changed code, before this returns.
pub fn synchronize_threads() -> Result<()> {
    const SYNC_CORE: u32 = 1 << 5;
    const REGISTER_SYNC_CORE: u32 = 1 << 6;
    // SAFETY: the calls must not touch Rust's memory, and they take no pointers.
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
    // SAFETY: the call must change no page of Rust's, and read only `nodes`. The range is outside the window, and the
    // kernel reads one bit fewer than it is told of.
    unsafe { call!(__NR_mbind, range.start, range.len(), mode, nodes.as_ptr(), bits, flags) }.map(drop)
}

/// `get_mempolicy`: the mode and the nodes.
pub fn policy(address: usize, flags: usize) -> Result<(i32, Nodes)> {
    let (mut mode, mut nodes) = (0, Nodes::default());
    let bits = 8 * size_of::<Nodes>() + 1;
    // SAFETY: the kernel must write only to `mode` and `nodes`. It writes an `int`, and one bit fewer than it is told of.
    // It only looks the address up.
    unsafe { call!(__NR_get_mempolicy, &raw mut mode, nodes.as_mut_ptr(), bits, address, flags) }?;
    Ok((mode, nodes))
}
