//! The pages that hold a guest's stubs. They have its key and go with it through fork, but its map does not show them.
//!
//! A stub is never freed, because a thread may wait in it for any length of time. It is used again if the same code
//! comes back at the same address.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use sinter_machine::{gate, guest, staging};
use sinter_patch::inspect::OVERLAP;
use sinter_patch::{INT3, JUMP_LEN, Patch, Plan, Traps};

use super::Purpose;
use crate::abi::errno::{EINVAL, ENOMEM};
use crate::abi::{PAGE_SIZE, Result};
use crate::memory::mapping::LOWEST_ADDRESS;
use crate::memory::{Memory, page_down};
use crate::sched::host_call;

const MAX_STUBS: usize = 1 << 16;
/// How far a 32-bit displacement reaches.
const REACH: usize = 1 << 31;
/// How many pages are tried from each starting point.
const ATTEMPTS: usize = 8;

/// A guest's stubs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::memory) struct Stubs {
    /// The addresses that are taken.
    #[serde(with = "crate::abi::ranges::set")]
    pub(in crate::memory) pages: RangeSet<usize>,
    /// The unused bytes in them. Those at the ends of a page stay unused, so that no sequence spans two.
    #[serde(with = "crate::abi::ranges::set")]
    free: RangeSet<usize>,
    #[serde(with = "super::copies")]
    by_address: BTreeMap<u64, Arc<Patch>>,
    /// The latest for each site and purpose.
    #[serde(with = "super::copies")]
    by_site: BTreeMap<(usize, Purpose), Arc<Patch>>,
}

impl Stubs {
    /// The patch whose stub holds `address`.
    pub(super) fn at(&self, address: u64) -> Option<&Patch> {
        let (_, patch) = self.by_address.range(..=address).next_back()?;
        patch.stub_range().contains(&address).then_some(patch)
    }

    /// Whether any patch, applied or not, displaces an instruction from `address`.
    pub(super) fn ever_displaced(&self, address: usize) -> bool {
        let near = (address.saturating_sub(JUMP_LEN), Purpose::Step)..=(address, Purpose::Step);
        self.by_site.range(near).any(|(_, patch)| patch.moved(address as u64).is_some())
    }
}

fn usable(page: usize) -> Range<usize> {
    page + OVERLAP..page + PAGE_SIZE - OVERLAP
}

fn place(plan: &Plan, free: &Range<usize>, traps: Traps) -> Option<Patch> {
    plan.place_in(free.start as u64..free.end as u64, traps, gate::address() as u64)
}

impl Memory {
    /// A patch for `code` at `site`, with its stub in place. The site is left as it is.
    pub(super) fn patch_for(&self, site: usize, purpose: Purpose, code: &[u8]) -> Result<Arc<Patch>> {
        let known = self.map.lock().code.stubs.by_site.get(&(site, purpose)).cloned();
        if let Some(known) = known.filter(|known| known.fits(code)) {
            return Ok(known);
        }
        let plan = match purpose {
            Purpose::Syscall { keep } => Plan::for_syscall_keeping(code, site as u64, keep),
            Purpose::Hazard => Plan::for_hazard(code, site as u64),
            Purpose::Step => Plan::for_step(code, site as u64),
        };
        let plan = plan.map_err(|_| EINVAL.because("the instruction cannot run from a stub"))?;
        let find = |traps| self.in_old_page(&plan, traps).or_else(|| self.in_new_page(&plan, traps));
        let has_room = self.map.lock().code.stubs.by_address.len() < MAX_STUBS;
        let patch = [Traps::Int3, Traps::Any].into_iter().filter(|_| has_room).find_map(find);
        let patch = Arc::new(patch.ok_or_else(|| ENOMEM.because("there is no room for a stub within reach"))?);
        self.write_stub(&patch)?;
        let stubs = &mut self.map.lock().code.stubs;
        stubs.by_address.insert(patch.stub_range().start, patch.clone());
        stubs.by_site.insert((site, purpose), patch.clone());
        Ok(patch)
    }

    fn in_old_page(&self, plan: &Plan, traps: Traps) -> Option<Patch> {
        let (site, map) = (plan.covered().start as usize, self.map.lock());
        let near = site.saturating_sub(REACH)..site + REACH;
        let roomy = map.code.stubs.free.overlapping(&near).filter(|free| free.len() >= plan.stub_len());
        roomy.into_iter().find_map(|free| place(plan, free, traps))
    }

    /// Claims a page far from the site, where neither the heap nor the next mappings will want it soon.
    fn in_new_page(&self, plan: &Plan, traps: Traps) -> Option<Patch> {
        let site = plan.covered().start as usize;
        let starts = [site.checked_sub(REACH / 2), Some(site + REACH / 4 * 3), Some(site), Some(0)];
        starts.into_iter().flatten().find_map(|start| {
            let mut from = start.max(LOWEST_ADDRESS);
            for _ in 0..ATTEMPTS {
                let page = page_down(plan.next_stub(from as u64, traps)? as usize);
                let (range, map) = (page..page + PAGE_SIZE, self.map.lock());
                let taken =
                    map.regions.get_key_value(&page).map(|(taken, _)| taken).or(map.code.stubs.pages.get(&page));
                from = taken.map_or(range.end, |taken| taken.end);
                let patch = taken.is_none().then(|| place(plan, &usable(page), traps)).flatten();
                if patch.is_some() && self.layout.claim(self.key, &range).is_ok() {
                    return patch;
                }
            }
            None
        })
    }

    /// Replaces the stub's page with one that has the stub too. Threads may be running the others meanwhile.
    fn write_stub(&self, patch: &Patch) -> Result<()> {
        let (start, bytes) = (patch.stub_range().start as usize, patch.stub_bytes());
        let page = page_down(start);
        let mut image: Vec<u8> = alloc::vec![INT3; PAGE_SIZE];
        let is_new = !self.map.lock().code.stubs.pages.contains(&page);
        if !is_new {
            guest::read(page, &mut image)?;
        }
        image[start - page..][..bytes.len()].copy_from_slice(bytes);
        self.layout.claim(self.key, &(page..page + PAGE_SIZE))?;
        host_call(|| staging::publish(page, &image, self.key))?;
        let stubs = &mut self.map.lock().code.stubs;
        if is_new {
            stubs.pages.insert(page..page + PAGE_SIZE);
            stubs.free.insert(usable(page));
        }
        stubs.free.remove(start..start + bytes.len());
        Ok(())
    }
}
