//! What a guest asks for all of its mappings, those that it has yet to make among them.

use core::ops::Range;

use linux_raw_sys::general::{MADV_NOHUGEPAGE, MLOCK_ONFAULT};
use sinter_machine::sys::memory as host;

use super::{Label, Memory, Object, Region};
use crate::abi::Result;
use crate::abi::errno::EAGAIN;
use crate::sched::host_call;

/// The host would apply these to the whole space, so the monitor applies them to each mapping.
#[derive(Clone, Copy, Default)]
pub(super) struct Habits {
    /// `mlock2`'s flags for new mappings, if they are to be locked. A fork's child does not keep this.
    pub(super) locks: Option<u32>,
    refuses_huge_pages: bool,
    /// Whether it has ever asked for something that a fork's copy lacks: locked, reserved or wiped pages.
    has_asked_for_more: bool,
}

/// Locks a mapping. Pages that cannot be touched, and a stack that is mapped to its limit, are locked as they come.
fn lock(range: Range<usize>, region: &Region, flags: u32) -> Result<()> {
    host::lock(range, if region.protection == 0 || region.label == Label::Stack { MLOCK_ONFAULT } else { flags })
}

impl Memory {
    /// Applies the guest's habits to a new mapping. The caller has the turn.
    pub(super) fn apply_habits(&self, range: &Range<usize>, region: &Region) -> Result<()> {
        let Habits { locks, refuses_huge_pages, .. } = self.map.lock().habits;
        if refuses_huge_pages {
            host_call(|| host::advise(range.clone(), MADV_NOHUGEPAGE))?;
        }
        locks.map_or(Ok(()), |flags| host_call(|| lock(range.clone(), region, flags)).map_err(|_| EAGAIN))
    }

    /// Notes that the guest asks for something that the host's fork does not give to the copy.
    pub fn note_uncopied(&self) {
        self.map.lock().habits.has_asked_for_more = true;
    }

    /// Whether the guest could not tell a fork's copy from the original. A device decides itself what is copied of it.
    pub fn is_copied_whole(&self) -> bool {
        let is_device =
            |region: &Region| region.label == Label::File && matches!(region.shared, Some((Object::Anonymous(_), _)));
        let map = self.map.lock();
        !map.habits.has_asked_for_more && !map.regions.iter().any(|(_, region)| is_device(region))
    }

    /// Locks every mapping, with `mlock2`'s flags.
    pub fn lock_all(&self, flags: u32) -> Result<()> {
        self.regions().into_iter().try_for_each(|(range, region)| self.each_run(range, |run| lock(run, &region, flags)))
    }

    /// Says whether new mappings are locked, and with which of `mlock2`'s flags.
    pub fn lock_new(&self, flags: Option<u32>) {
        self.map.lock().habits.locks = flags;
    }

    /// Whether new mappings get no transparent huge pages.
    pub fn refuses_huge_pages(&self) -> bool {
        self.map.lock().habits.refuses_huge_pages
    }

    /// Refuses transparent huge pages for every mapping, or allows them again for new ones.
    pub fn refuse_huge_pages(&self, refuses: bool) -> Result<()> {
        if refuses {
            self.regions().into_iter().try_for_each(|(range, _)| self.advise(range, MADV_NOHUGEPAGE))?;
        }
        self.map.lock().habits.refuses_huge_pages = refuses;
        Ok(())
    }
}
