//! Attaching System V segments.

use core::ops::Range;

use sinter_machine::strict;
use sinter_machine::sys::process::random;
use sinter_machine::sys::{memory as host, segment};
use zerocopy::IntoBytes;

use super::{Label, Memory, Object, Place, Region, page_up};
use crate::abi::Result;
use crate::abi::errno::{EEXIST, EINVAL, ENOMEM};
use crate::sched::host_call;

impl Memory {
    /// Attaches a segment, and returns its address. `as_caller` makes a host call with the caller's credentials.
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
        if let Place::Over(start) = place {
            self.unmap_in_turn(super::mapping::fixed_range(start, length)?)?;
        }
        let range =
            self.take_addresses(place, length, limit).map_err(|errno| if errno == EEXIST { EINVAL } else { errno })?;
        let attach = |at: Range<usize>| {
            as_caller(&|| segment::attach(id, at.clone(), flags, protection, self.key).map(|()| 0))?;
            let move_it = || host::remap(at.clone(), range.clone(), 0).inspect_err(|_| _ = host::unmap(at.clone()));
            if at == range { Ok(()) } else { host_call(move_it) }
        };
        self.first_place(&range).and_then(attach).inspect_err(|_| self.layout.release(range.clone()))?;
        let shared = Some((Object::Segment(id), (range.start as u64).wrapping_neg()));
        let region =
            Region { protection, shared, label: Label::File, stays_behind: false, is_noexec: false, serial: 0 };
        self.map.lock().insert(range.clone(), region);
        Ok(range.start)
    }

    /// Where to attach a segment that belongs at `range`. Until it has its key every guest may read it, so under strict
    /// isolation it starts at an address that no neighbour can guess.
    fn first_place(&self, range: &Range<usize>) -> Result<Range<usize>> {
        if !strict::is_enabled() {
            return Ok(range.clone());
        }
        let (quarter, mut noise) = (self.quarter(), 0usize);
        random(noise.as_mut_bytes(), 0)?;
        let half = quarter.len() / 2;
        // Huge pages need the alignment that the final address has.
        let alignment = 1 << (range.start | range.len()).trailing_zeros().min(30);
        let room =
            self.map.lock().find_room(quarter.start..quarter.start + half + noise % half, range.len(), alignment);
        room.filter(|room| room.end <= range.start || range.end <= room.start).ok_or(ENOMEM)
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
