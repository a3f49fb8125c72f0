//! The resource limits of host processes, and what the calling one has used.

use linux_raw_sys::general::RUSAGE_SELF;

use crate::Result;
use crate::raw::call;

/// The soft and the hard limit of a host process, or of the calling one for a `pid` of 0.
pub fn get(pid: i32, resource: u32) -> Result<[u64; 2]> {
    let mut limit = [0; 2];
    // SAFETY: the kernel writes one `rlimit64`, which is the two words of `limit`.
    unsafe { call!(__NR_prlimit64, pid, resource, 0, limit.as_mut_ptr()) }.map(|_| limit)
}

/// Sets the soft and the hard limit of the calling space. The spaces that it forks inherit them.
pub fn set(resource: u32, limit: [u64; 2]) -> Result<()> {
    // SAFETY: the kernel reads one `rlimit64`, which is the two words of `limit`.
    unsafe { call!(__NR_prlimit64, 0, resource, limit.as_ptr(), 0) }.map(drop)
}

/// The most memory that the calling space has had resident, in KiB.
pub fn peak_resident_kib() -> Result<usize> {
    const MAXRSS: usize = 4;
    let mut usage = [0usize; 18];
    // SAFETY: the kernel writes one `rusage`, which is the 18 words of `usage`.
    unsafe { call!(__NR_getrusage, RUSAGE_SELF, usage.as_mut_ptr()) }.map(|_| usage[MAXRSS])
}
