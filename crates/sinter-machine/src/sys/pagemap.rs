//! Which pages of a process are in memory, by `PAGEMAP_SCAN` (Linux 6.7).

use core::ops::Range;

use crate::raw::call;
use crate::{HostFd, Result};

const PAGEMAP_SCAN: u32 = 0xc060_6610;
const FILE: u64 = 1 << 2;
const PRESENT: u64 = 1 << 3;
const SWAPPED: u64 = 1 << 4;
const ZERO_PAGE: u64 = 1 << 5;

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
    const WALK_END: usize = 4;
    let mut runs = [[0u64; 3]; 128];
    while !range.is_empty() {
        let (start, end, room) = (range.start as u64, range.end as u64, runs.as_mut_ptr() as u64);
        let (any_of, told) = (PRESENT | SWAPPED, FILE | SWAPPED);
        let mut request = [96, 0, start, end, 0, room, runs.len() as u64, 0, ZERO_PAGE, ZERO_PAGE, any_of, told];
        // SAFETY: the request has the layout of `pm_scan_arg`. The kernel writes only to it, and to `runs`.
        let count = unsafe { call!(__NR_ioctl, pagemap.number(), PAGEMAP_SCAN, request.as_mut_ptr()) }?;
        for &[start, end, kind] in runs.iter().take(count) {
            let backing = match kind {
                0 => Backing::Anonymous,
                FILE => Backing::File,
                _ => Backing::Swap,
            };
            visit(start as usize..end as usize, backing);
        }
        range.start = if count < runs.len() { range.end } else { request[WALK_END] as usize };
    }
    Ok(())
}
