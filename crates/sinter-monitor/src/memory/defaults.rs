//! The default flags of a guest's mappings, which also hold for those that it has yet to make.

use core::ops::Range;

use linux_raw_sys::general::{MADV_NOHUGEPAGE, MAP_LOCKED};
use serde::{Deserialize, Serialize};
use sinter_machine::sys::memory as host;

use super::{Label, Memory, Object, Region};
use crate::abi::Result;
use crate::abi::errno::EAGAIN;
use crate::sched::host_call;

/// The host would apply these to the whole space, so the monitor applies them to each mapping.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Defaults {
    /// `mlock2`'s flags for new mappings, if they are to be locked. A fork's child does not keep this.
    pub(super) locks: Option<u32>,
    refuses_huge_pages: bool,
    /// Whether it has ever asked for something that a fork's copy lacks: locked, reserved or wiped pages.
    has_asked_for_more: bool,
}

impl Memory {
    /// Applies the defaults to a new mapping, which has these `MAP_*` flags. The caller has the turn.
    pub(super) fn apply_defaults(&self, range: &Range<usize>, flags: u32) -> Result<()> {
        let Defaults { locks, refuses_huge_pages, .. } = self.map.lock().defaults;
        if refuses_huge_pages {
            host_call(|| host::advise(range.clone(), MADV_NOHUGEPAGE))?;
        }
        match locks.or((flags & MAP_LOCKED != 0).then_some(0)) {
            Some(flags) => host_call(|| self.lock_what_can_be_filled(range.clone(), flags)).map_err(|_| EAGAIN),
            None => Ok(()),
        }
    }

    /// Notes that the guest asks for something that the host's fork does not give to the copy.
    pub fn note_uncopied(&self) {
        self.map.lock().defaults.has_asked_for_more = true;
    }

    /// Whether the guest could not tell a fork's copy from the original. A device decides itself what is copied of it.
    pub fn is_copied_whole(&self) -> bool {
        let is_device =
            |region: &Region| region.label == Label::File && matches!(region.shared, Some((Object::Anonymous(_), _)));
        let map = self.map.lock();
        !map.defaults.has_asked_for_more && !map.regions.iter().any(|(_, region)| is_device(region))
    }

    /// Says whether new mappings are locked, and with which of `mlock2`'s flags.
    pub fn lock_new(&self, flags: Option<u32>) {
        self.map.lock().defaults.locks = flags;
    }

    /// What [`Memory::lock_new`] has been told.
    pub fn locks_new(&self) -> Option<u32> {
        self.map.lock().defaults.locks
    }

    /// Whether new mappings get no transparent huge pages.
    pub fn refuses_huge_pages(&self) -> bool {
        self.map.lock().defaults.refuses_huge_pages
    }

    /// Refuses transparent huge pages for every mapping, or allows them again for new ones.
    pub fn refuse_huge_pages(&self, refuses: bool) -> Result<()> {
        if refuses {
            self.regions().into_iter().try_for_each(|(range, _)| self.advise(range, MADV_NOHUGEPAGE))?;
        }
        self.map.lock().defaults.refuses_huge_pages = refuses;
        Ok(())
    }
}
