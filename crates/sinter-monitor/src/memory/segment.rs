//! Attaching System V segments.

use sinter_machine::strict;
use sinter_machine::sys::segment;

use super::{Label, Memory, Object, Place, Region, page_up};
use crate::abi::Result;
use crate::abi::errno::{EBUSY, EEXIST, EINVAL};

impl Memory {
    /// Attaches a segment, and returns its address. `as_caller` makes a host call with the caller's credentials.
    ///
    /// Until a second host call gives the segment its key, every guest of the space can read it. So under strict
    /// isolation this gives `EBUSY` beside a neighbour. One that comes later cannot map its code meanwhile.
    pub fn attach(
        &self,
        (id, flags): (i32, u32),
        place: Place,
        protection: u32,
        limit: u64,
        as_caller: impl Fn(&dyn Fn() -> Result<usize>) -> Result<usize>,
    ) -> Result<usize> {
        super::patch::host_protection(protection, true, false)?;
        let length = page_up(as_caller(&|| segment::size(id))?)?;
        let _turn = self.layout.turn.lock();
        if strict::is_enabled() && self.layout.guest_count() > 1 {
            return Err(EBUSY);
        }
        if let Place::Over(start) = place {
            self.unmap_in_turn(super::mapping::fixed_range(start, length)?)?;
        }
        let range =
            self.take_addresses(place, length, limit).map_err(|errno| if errno == EEXIST { EINVAL } else { errno })?;
        as_caller(&|| segment::attach(id, range.clone(), flags, protection, self.key).map(|()| 0))
            .inspect_err(|_| self.layout.release(range.clone()))?;
        let shared = Some((Object::Segment(id), (range.start as u64).wrapping_neg()));
        let region = Region {
            protection,
            shared,
            label: Label::File,
            stays_behind: false,
            is_noexec: false,
            serial: 0,
            page_size: crate::abi::PAGE_SIZE,
        };
        self.map.lock().insert(range.clone(), region);
        Ok(range.start)
    }

    /// Unmaps what is left of the segment that was attached at `address`.
    pub fn detach(&self, address: usize) -> Result<()> {
        let bias = (address as u64).wrapping_neg();
        let mut parts = self.regions();
        parts.retain(|(_, region)| matches!(region.shared, Some((Object::Segment(_), own)) if own == bias));
        if parts.is_empty() {
            return Err(EINVAL.because("no segment is attached there"));
        }
        parts.into_iter().try_for_each(|(range, _)| self.unmap(range))
    }
}
