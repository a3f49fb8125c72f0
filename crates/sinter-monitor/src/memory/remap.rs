//! Resizing and moving a mapping.

use core::ops::Range;

use linux_raw_sys::general::{MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE};
use sinter_machine::sys::memory as host;

use super::mapping::fixed_range;
use super::{Memory, Place, Region};
use crate::abi::Result;
use crate::abi::errno::{EFAULT, EINVAL, ENOMEM};
use crate::sched::host_call;

impl Memory {
    /// `mremap`, with lengths in whole pages. Returns the new address.
    pub fn remap(&self, old: Range<usize>, length: usize, flags: u32, target: usize, limit: u64) -> Result<usize> {
        let _turn = self.layout.turn.lock();
        let (_, region) = self.region_at(old.start).ok_or(EFAULT)?;
        let must_move = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) != 0;
        if flags & MREMAP_FIXED != 0 && target < old.end && old.start < fixed_range(target, length)?.end {
            return Err(EINVAL.because("the old and the new range overlap"));
        }
        self.restore_code(&old)?;
        let kept = old.start..old.start + old.len().min(length);
        if kept.end < old.end {
            self.unmap_in_turn(kept.end..old.end)?;
        }
        if !must_move && length <= old.len() {
            return Ok(old.start);
        }
        if !kept.is_empty() && self.map.lock().bytes_in(&kept) != kept.len() {
            return Err(EFAULT.because("part of the old range is not mapped"));
        }
        if !must_move && !kept.is_empty() && self.grow(&kept, length, region, limit).is_ok() {
            return Ok(old.start);
        }
        if flags & MREMAP_MAYMOVE == 0 {
            return Err(ENOMEM.because("the mapping cannot grow where it is"));
        }
        let place = match flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) {
            0 => Place::Near(0),
            MREMAP_DONTUNMAP => Place::Near(target),
            _ => Place::Over(target),
        };
        let new = self.take_addresses(place, length, limit.saturating_add(kept.len() as u64))?;
        self.restore_code(&new)
            .and_then(|()| host_call(|| host::remap(kept.clone(), new.clone(), flags & MREMAP_DONTUNMAP)))
            .inspect_err(|_| self.forget_what_is_gone(&new))?;
        if flags & MREMAP_DONTUNMAP == 0 && !kept.is_empty() {
            self.forget(kept);
        }
        let moved_by = new.start.wrapping_sub(old.start) as u64;
        let shared = region.shared.map(|(object, bias)| (object, bias.wrapping_sub(moved_by)));
        self.map.lock().insert(new.clone(), Region { shared, ..region });
        Ok(new.start)
    }

    fn grow(&self, old: &Range<usize>, length: usize, region: Region, limit: u64) -> Result<()> {
        let added = self.take_addresses(Place::Exactly(old.end), length - old.len(), limit)?;
        host_call(|| host::remap(old.clone(), old.start..added.end, 0))
            .inspect_err(|_| self.layout.release(added.clone()))?;
        self.map.lock().insert(added, region);
        Ok(())
    }
}
