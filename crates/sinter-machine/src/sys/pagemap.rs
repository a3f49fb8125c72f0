//! Which pages of a process are in memory, by `PAGEMAP_SCAN` (Linux 6.7).

use core::ops::Range;

use linux_raw_sys::general::{
    PAGE_IS_FILE, PAGE_IS_PFNZERO, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, page_region, pm_scan_arg,
};

use crate::raw::call;
use crate::{HostFd, Result};

const PAGEMAP_SCAN: u32 = 0xc060_6610;

/// What holds a run of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// The process's own memory.
    Anonymous,
    /// The cache of a file, or shared memory.
    File,
    /// Swap.
    Swap,
}

/// Gives `visit` each run of pages in `range` that takes memory or swap. `pagemap` is that file of a process.
pub fn scan(pagemap: &HostFd, mut range: Range<usize>, mut visit: impl FnMut(Range<usize>, Backing)) -> Result<()> {
    let mut runs = [page_region { start: 0, end: 0, categories: 0 }; 128];
    while !range.is_empty() {
        let mut request = pm_scan_arg {
            size: size_of::<pm_scan_arg>() as u64,
            flags: 0,
            start: range.start as u64,
            end: range.end as u64,
            walk_end: 0,
            vec: runs.as_mut_ptr() as u64,
            vec_len: runs.len() as u64,
            max_pages: 0,
            category_inverted: PAGE_IS_PFNZERO.into(),
            category_mask: PAGE_IS_PFNZERO.into(),
            category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
            return_mask: (PAGE_IS_FILE | PAGE_IS_SWAPPED).into(),
        };
        // SAFETY: the kernel writes only to the request, and to as many of `runs` as that counts.
        let count = unsafe { call!(__NR_ioctl, pagemap.number(), PAGEMAP_SCAN, &raw mut request) }?;
        for run in runs.iter().take(count) {
            let backing = match run.categories as u32 {
                0 => Backing::Anonymous,
                PAGE_IS_FILE => Backing::File,
                _ => Backing::Swap,
            };
            visit(run.start as usize..run.end as usize, backing);
        }
        range.start = if count < runs.len() { range.end } else { request.walk_end as usize };
    }
    Ok(())
}
