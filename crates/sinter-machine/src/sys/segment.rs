//! System V shared memory.

use core::ops::Range;

use crate::errno::{EINVAL, Result};
use crate::keys::Key;
use crate::raw::call;
use crate::window;

const IPC_STAT: u32 = 2;
const SHM_REMAP: u32 = 0o40000;
/// The index of `shm_segsz` in a [`Record`].
const SIZE_WORD: usize = 6;

/// Room for whichever struct `shmctl` uses, of which `shmid64_ds` is the largest.
pub type Record = [u64; 14];

/// `shmget`.
pub fn get(key: i32, size: usize, flags: u32) -> Result<usize> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_shmget, key, size, flags) }
}

/// `shmctl`.
pub fn control(id: i32, command: u32, record: &mut Record) -> Result<usize> {
    // SAFETY: no command uses more than a record.
    unsafe { call!(__NR_shmctl, id, command, record.as_mut_ptr()) }
}

/// The size of a segment, in bytes.
pub fn size(id: i32) -> Result<usize> {
    let mut record = Record::default();
    control(id, IPC_STAT, &mut record).map(|_| record[SIZE_WORD] as usize)
}

/// Attaches a segment at a free range, which is as large as the segment, for the guest that has `key`.
pub fn attach(id: i32, range: Range<usize>, flags: u32, protection: u32, key: Key) -> Result<()> {
    window::check(range.start, range.len()).map_err(|_| EINVAL)?;
    // SAFETY: without `SHM_REMAP` the kernel replaces nothing, whatever the segment's size is.
    unsafe { call!(__NR_shmat, id, range.start, flags & !SHM_REMAP) }?;
    super::memory::protect(range.clone(), protection, key).inspect_err(|_| _ = super::memory::unmap(range))
}
