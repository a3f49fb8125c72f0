//! The first thread's stack, other mappings that grow down, and `RLIMIT_STACK`.
//!
//! Linux grows that stack as it is touched, up to the limit. The monitor maps it to the limit at once, and maps more or
//! less of it when the limit changes. Only the part that has been used counts in a guest's size.

use core::ops::Range;

use linux_raw_sys::general::{MAP_NORESERVE, MAP_STACK};
use serde::{Deserialize, Serialize};
use sinter_machine::arena;
use sinter_machine::sys::memory as host;

use super::{Label, Memory, Place, Request, page_down};
use crate::abi::{PAGE_SIZE, Result};
use crate::sched::host_call;

const MAX_BYTES: u64 = 2 << 30;
const USUAL_BYTES: u64 = 8 << 20;
/// What Linux maps below a new program's arguments, if the limit allows.
const FIRST_BYTES: usize = 128 << 10;
/// Linux's `stack_guard_gap`.
const GAP_BYTES: usize = 1 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Stack {
    pub(super) range: Range<usize>,
    /// The lowest address that is known to have been used.
    used_from: usize,
    /// The `RLIMIT_STACK` that it was last fitted to.
    limit: u64,
}

impl Stack {
    pub(super) fn unused(&self) -> Range<usize> {
        self.range.start..self.used_from
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.range.end - self.used_from
    }

    fn bottom_for(&self, limit: u64) -> usize {
        // Where addresses count the monitor's heap is small, and a stack without a limit has to be modest too.
        let modest = (arena::heap_bytes() as u64 / 4).max(USUAL_BYTES);
        let limit = if limit == u64::MAX { modest } else { limit };
        self.range.end - page_down(limit.min(MAX_BYTES) as usize)
    }
}

impl Memory {
    /// Maps a new program's stack below `top`. It holds `argument_bytes` whatever the limit is.
    pub fn map_stack(&self, top: usize, argument_bytes: usize, limit: u64, protection: u32) -> Result<()> {
        let mut stack = Stack { range: top..top, used_from: top, limit };
        let arguments = page_down(top - argument_bytes) - PAGE_SIZE;
        let bottom = stack.bottom_for(limit).min(arguments);
        self.map_stack_part(bottom..top, protection)?;
        (stack.range.start, stack.used_from) = (bottom, bottom.max(arguments + PAGE_SIZE - FIRST_BYTES));
        self.map.lock().stack = stack;
        Ok(())
    }

    fn map_stack_part(&self, range: Range<usize>, protection: u32) -> Result<()> {
        let part = Request::anonymous(Place::Exactly(range.start), range.len(), protection);
        let _turn = self.layout.turn.lock();
        self.map_in_turn(Request { flags: part.flags | MAP_STACK | MAP_NORESERVE, label: Label::Stack, ..part })
            .map(drop)
    }

    /// Extends a `MAP_GROWSDOWN` mapping to an address below it, if the limits allow. Says whether that is mapped now.
    pub fn grow_down(&self, address: usize, stack_limit: u64, limit: u64) -> bool {
        let (_turn, start) = (self.layout.turn.lock(), page_down(address));
        let map = self.map.lock();
        let above = map.regions.overlapping(start..usize::MAX).next().map(|(range, region)| (range.clone(), *region));
        let Some((above, region)) = above.filter(|(_, region)| region.label == Label::GrowsDown) else { return false };
        let below = map.regions.overlapping(start.saturating_sub(GAP_BYTES)..start).next_back();
        let is_crowded = below.is_some_and(|(_, below)| below.protection != 0 && below.label != Label::GrowsDown);
        drop(map);
        let part = Request::anonymous(Place::Exactly(start), above.start.saturating_sub(start), region.protection);
        // Another thread may have been first.
        above.start <= start
            || (!is_crowded
                && (above.end - start) as u64 <= stack_limit
                && self.map_in_turn(Request { label: Label::GrowsDown, limit, ..part }).is_ok())
    }

    /// Notes that the guest has used `address`, if that is in its stack.
    pub fn note_stack_use(&self, address: usize) {
        let stack = &mut self.map.lock().stack;
        if stack.unused().contains(&address) {
            stack.used_from = page_down(address);
        }
    }

    /// Finds out how far the stack has been used.
    pub(super) fn measure_stack(&self) {
        let (unused, mut room) = (self.map.lock().stack.unused(), [0; PAGE_SIZE]);
        let runs = self.map.lock().runs(&unused);
        let mut steps =
            runs.into_iter().flat_map(|run| run.clone().step_by(PAGE_SIZE * PAGE_SIZE).map(move |at| at..run.end));
        let lowest = steps.find_map(|step| {
            let pages = &mut room[..(step.len() / PAGE_SIZE).min(PAGE_SIZE)];
            host_call(|| host::residency(step.start, pages)).ok()?;
            pages.iter().position(|page| page & 1 != 0).map(|index| step.start + index * PAGE_SIZE)
        });
        lowest.into_iter().for_each(|address| self.note_stack_use(address));
    }

    /// Lets the stack reach to `limit` and no further. As in Linux it keeps what it has used, and does not grow into
    /// another mapping.
    pub fn fit_stack(&self, limit: u64) {
        let mut map = self.map.lock();
        if core::mem::replace(&mut map.stack.limit, limit) == limit || map.stack.range.is_empty() {
            return;
        }
        let stack = map.stack.clone();
        drop(map);
        let mut bottom = stack.bottom_for(limit);
        if bottom < stack.range.start {
            let protection = self.region_at(stack.range.end - 1).map(|(_, region)| region.protection);
            if protection.is_none_or(|protection| self.map_stack_part(bottom..stack.range.start, protection).is_err()) {
                bottom = stack.range.start;
            }
        } else {
            self.measure_stack();
            bottom = bottom.min(self.map.lock().stack.used_from);
            let pieces = self.map.lock().pieces(&(stack.range.start..bottom));
            let own = pieces.into_iter().filter(|(piece, region)| region.label == Label::Stack && !piece.is_empty());
            own.for_each(|(piece, _)| _ = self.unmap(piece));
        }
        let stack = &mut self.map.lock().stack;
        (stack.range.start, stack.used_from) = (bottom, stack.used_from.max(bottom));
    }
}
