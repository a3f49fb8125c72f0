//! Resizing and moving a mapping.

use core::ops::Range;

use linux_raw_sys::general::{MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE};
use sinter_machine::strict;
use sinter_machine::sys::memory as host;

use super::mapping::fixed_range;
use super::{Memory, Place, Region, page_down};
use crate::abi::errno::{EFAULT, EINVAL, ENOMEM};
use crate::abi::{PAGE_SIZE, Result};
use crate::sched::host_call;

impl Memory {
    /// `mremap`, with lengths in whole pages. Returns the new address.
    pub fn remap(&self, old: Range<usize>, length: usize, flags: u32, target: usize, limit: u64) -> Result<usize> {
        let _turn = self.layout.turn.lock();
        self.remap_in_turn(old, length, flags, target, limit)
    }

    pub(super) fn remap_in_turn(
        &self,
        old: Range<usize>,
        length: usize,
        flags: u32,
        target: usize,
        limit: u64,
    ) -> Result<usize> {
        let (_, region) = self.region_at(old.start).ok_or(EFAULT)?;
        let whole_pages = |length: usize| length.checked_next_multiple_of(region.page_size).ok_or(EINVAL);
        let (old, length) = (fixed_range(old.start, whole_pages(old.len())?)?, whole_pages(length)?);
        let is_locked = self.map.lock().locked.contains(&old.start);
        let must_move = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) != 0;
        if flags & MREMAP_FIXED != 0 && target < old.end && old.start < fixed_range(target, length)?.end {
            return Err(EINVAL.because("the old and the new range overlap"));
        }
        if length > old.len() && !old.is_empty() && self.map.lock().code.is_copy(old.end - PAGE_SIZE) {
            return Err(ENOMEM
                .because("under strict isolation, the mapping of a deleted file cannot grow once its end has run"));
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
        if flags & MREMAP_FIXED != 0 {
            self.park_pinned(&fixed_range(target, length)?);
        }
        let new =
            self.take_addresses(place.for_pages_of(region.page_size), length, limit.saturating_add(kept.len() as u64))?;
        self.restore_code(&new)
            .and_then(|()| self.move_pages(&kept, &new, flags & MREMAP_DONTUNMAP))
            .inspect_err(|_| self.forget_what_is_gone(&new))?;
        let moved_by = new.start.wrapping_sub(old.start) as u64;
        let shared = region.shared.map(|(object, bias)| (object, bias.wrapping_sub(moved_by)));
        self.map.lock().insert(new.clone(), Region { shared, ..region });
        self.map.lock().locked.extend(is_locked.then(|| new.clone()));
        self.map.lock().code.note_move(&kept, new.start);
        self.map.lock().pins.note_move(&kept, new.start);
        if flags & MREMAP_DONTUNMAP == 0 && !kept.is_empty() {
            self.forget(kept);
        }
        Ok(new.start)
    }

    /// Whether `range` is one mapping to the guest, and may be several to the host. Under strict isolation the pages
    /// that have run have been replaced with copies, and `mremap` fails with `EFAULT` across their boundaries.
    fn may_be_split(&self, range: &Range<usize>) -> bool {
        (strict::is_enabled() || self.discardable(range) != [range.clone()])
            && range.len() > PAGE_SIZE
            && self.region_at(range.start).is_some_and(|(whole, _)| range.end <= whole.end)
    }

    fn move_pages(&self, from: &Range<usize>, to: &Range<usize>, flags: u32) -> Result<()> {
        match host_call(|| host::remap(from.clone(), to.clone(), flags)) {
            Err(EFAULT) if self.may_be_split(from) => {
                let half = page_down(from.len() / 2);
                self.move_pages(&(from.start..from.start + half), &(to.start..to.start + half), flags)?;
                self.move_pages(&(from.start + half..from.end), &(to.start + half..to.end), flags)
            }
            outcome => outcome,
        }
    }

    fn grow(&self, old: &Range<usize>, length: usize, region: Region, limit: u64) -> Result<()> {
        let added = self.take_addresses(Place::Exactly(old.end), length - old.len(), limit)?;
        let grow_from = |start| host_call(|| host::remap(start..old.end, start..added.end, 0));
        grow_from(old.start)
            .or_else(|errno| {
                if errno == EFAULT && self.may_be_split(old) { grow_from(old.end - PAGE_SIZE) } else { Err(errno) }
            })
            .inspect_err(|_| self.layout.release(added.clone()))?;
        let mut map = self.map.lock();
        map.insert(added.clone(), region);
        if map.locked.contains(&old.start) {
            map.locked.insert(added);
        }
        Ok(())
    }
}
