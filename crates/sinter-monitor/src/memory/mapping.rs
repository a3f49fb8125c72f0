//! Making and removing mappings.

use core::ops::Range;

use linux_raw_sys::general::{
    MADV_POPULATE_READ, MADV_POPULATE_WRITE, MAP_ANONYMOUS, MAP_DROPPABLE, MAP_FIXED, MAP_LOCKED, MAP_POPULATE,
    MAP_PRIVATE, MAP_TYPE, PROT_READ, PROT_WRITE,
};
use sinter_machine::HostFd;
use sinter_machine::sys::memory as host;

use super::patch::host_protection;
use super::{CodeFile, Label, Memory, Object, Region, fresh_id, page_down, page_up};
use crate::abi::errno::{EEXIST, EINVAL, ENOMEM, EPERM};
use crate::abi::{PAGE_SIZE, Result};
use crate::sched::host_call;

/// Linux's usual `vm.mmap_min_addr`.
pub(super) const LOWEST_ADDRESS: usize = 0x1_0000;
const HUGE_PAGE_SIZE: usize = 2 << 20;
/// Where `MAP_32BIT` goes.
const LOW_AREA: Range<usize> = 0x4000_0000..0x8000_0000;

/// Where a mapping goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// At this address if it is free and not 0, or else anywhere.
    Near(usize),
    /// Anywhere, at a multiple of this power of two.
    Aligned(usize),
    /// In the second gigabyte.
    Low,
    /// At this address, over whatever the guest has there.
    Over(usize),
    /// At this address, which must be free.
    Exactly(usize),
}

impl Place {
    /// The same, but a hint that such pages cannot follow is dropped.
    pub(super) fn for_pages_of(self, size: usize) -> Self {
        match self {
            Self::Near(hint)
                if size != PAGE_SIZE && (hint == 0 || !hint.is_multiple_of(size) || size > HUGE_PAGE_SIZE) =>
            {
                Self::Aligned(size)
            }
            other => other,
        }
    }
}

/// A mapping to make.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// Where.
    pub place: Place,
    /// How many bytes, in whole pages.
    pub length: usize,
    /// The `PROT_*` bits.
    pub protection: u32,
    /// The `MAP_*` bits, but for those that say where.
    pub flags: u32,
    /// The file and the offset in it.
    pub file: Option<(&'a HostFd, u64)>,
    /// What names the file, for a shared mapping of one.
    pub object: Option<Object>,
    /// Whether the file's mount forbids executing it. Only strict isolation, whose code is a copy, needs to be told.
    pub is_noexec: bool,
    /// What strict isolation knows of the file, if it is mapped as code.
    pub code: Option<&'a CodeFile>,
    /// What it is for.
    pub label: Label,
    /// The most bytes that the guest may have mapped.
    pub limit: u64,
}

impl<'a> Request<'a> {
    /// Private zeroes.
    pub fn anonymous(place: Place, length: usize, protection: u32) -> Self {
        let (flags, label) = (MAP_PRIVATE | MAP_ANONYMOUS, Label::Anonymous);
        Self {
            place,
            length,
            protection,
            flags,
            file: None,
            object: None,
            is_noexec: false,
            code: None,
            label,
            limit: u64::MAX,
        }
    }

    /// A private copy of part of a file.
    pub fn file(place: Place, length: usize, protection: u32, file: &'a HostFd, offset: u64) -> Self {
        let anonymous = Self::anonymous(place, length, protection);
        Self { flags: MAP_PRIVATE, file: Some((file, offset)), label: Label::File, ..anonymous }
    }

    fn region(&self, start: usize, page_size: usize) -> Region {
        let offset = self.file.map_or(0, |(_, offset)| offset);
        let shared = (self.flags & MAP_TYPE != MAP_PRIVATE)
            .then(|| (self.object.unwrap_or_else(|| Object::Anonymous(fresh_id())), offset.wrapping_sub(start as u64)));
        let serial = if self.file.is_some() && shared.is_none() { fresh_id() } else { 0 };
        Region {
            protection: self.protection,
            shared,
            label: self.label,
            stays_behind: false,
            is_noexec: self.is_noexec,
            serial,
            page_size,
        }
    }
}

/// The range of `length` bytes at an address that a guest insists on.
pub(super) fn fixed_range(start: usize, length: usize) -> Result<Range<usize>> {
    if !start.is_multiple_of(PAGE_SIZE) {
        return Err(EINVAL.because("the address is not page-aligned"));
    }
    Ok(start..start.checked_add(length).ok_or(ENOMEM)?)
}

impl Memory {
    /// Makes a mapping, and returns its address.
    pub fn map(&self, request: Request) -> Result<usize> {
        let range = {
            let _turn = self.layout.turn.lock();
            self.map_in_turn(request)?
        };
        if request.flags & MAP_POPULATE != 0 {
            let writes = request.protection & PROT_WRITE != 0 && request.flags & MAP_TYPE == MAP_PRIVATE;
            let advice = if writes { MADV_POPULATE_WRITE } else { MADV_POPULATE_READ };
            // As in Linux, a mapping that cannot be populated is made all the same.
            let _ = host_call(|| host::advise(range.clone(), advice));
        }
        Ok(range.start)
    }

    pub(super) fn map_in_turn(&self, request: Request) -> Result<Range<usize>> {
        let Request { protection, flags, file, .. } = request;
        let protection = host_protection(protection, flags & MAP_TYPE != MAP_PRIVATE, request.is_noexec)?;
        let page_size = host::page_size(flags, file.map(|(file, _)| file))?;
        let huge = page_size != PAGE_SIZE;
        if huge || flags & MAP_LOCKED != 0 || flags & MAP_TYPE == MAP_DROPPABLE {
            self.note_uncopied();
        }
        let length = request.length.checked_next_multiple_of(page_size).ok_or(ENOMEM)?;
        if let Place::Over(start) = request.place {
            self.park_pinned(&fixed_range(start, length)?);
        }
        let range = self.take_addresses(request.place.for_pages_of(page_size), length, request.limit)?;
        let replaces = !self.map.lock().is_free(&range);
        let flags = flags & !(MAP_POPULATE | MAP_LOCKED) | if replaces { MAP_FIXED } else { 0 };
        let restored = if replaces { self.restore_code(&range) } else { Ok(()) };
        let outcome = restored.and_then(|()| host_call(|| host::map(range.clone(), protection, flags, file, self.key)));
        outcome.inspect_err(|_| self.forget_what_is_gone(&range))?;
        self.map.lock().insert(range.clone(), request.region(range.start, page_size));
        let code = request.code.zip(file).map(|(code, (_, offset))| self.adopt_code(&range, code, offset as usize));
        let outcome = code.unwrap_or(Ok(())).and_then(|()| self.apply_defaults(&range, request.flags));
        outcome.inspect_err(|_| _ = self.unmap_in_turn(range.clone()))?;
        Ok(range)
    }

    /// Chooses and claims addresses.
    pub(super) fn take_addresses(&self, place: Place, length: usize, limit: u64) -> Result<Range<usize>> {
        let map = self.map.lock();
        map.check_room()?;
        let claimed = |range: Range<usize>| {
            if map.code.stubs.pages.overlaps(&range) {
                return Err(ENOMEM.because("the monitor keeps code for patched syscalls at these addresses"));
            }
            self.layout.claim(self.key, &range).map(|()| range)
        };
        let anywhere = |alignment| {
            let room = map.find_room(self.quarter().start..map.ceiling, length, alignment);
            let room = room.or_else(|| self.layout.find_overflow(length, alignment));
            claimed(room.ok_or_else(|| ENOMEM.because("no free range of addresses is large enough"))?)
        };
        let replaced = match place {
            Place::Over(start) => map.bytes_in(&fixed_range(start, length)?),
            _ => 0,
        };
        if limit != u64::MAX && map.size().saturating_sub(replaced).saturating_add(length) as u64 > limit {
            return Err(ENOMEM.because("the process has reached RLIMIT_AS"));
        }
        match place {
            Place::Over(start) | Place::Exactly(start) => match fixed_range(start, length)? {
                _ if start < LOWEST_ADDRESS => Err(EPERM.because("the address is below vm.mmap_min_addr")),
                range if place == Place::Exactly(start) && !map.is_free(&range) => Err(EEXIST),
                range if place == Place::Exactly(start) && range.end <= sinter_machine::window::USER_END => {
                    claimed(range).map_err(|_| EEXIST.because("the addresses belong to a neighbour or to the monitor"))
                }
                range => claimed(range),
            },
            Place::Near(hint) => fixed_range(page_down(hint), length)
                .ok()
                .filter(|range| range.start >= LOWEST_ADDRESS && map.is_free(range))
                .and_then(|range| claimed(range).ok())
                .map_or_else(
                    || anywhere(if length.is_multiple_of(HUGE_PAGE_SIZE) { HUGE_PAGE_SIZE } else { PAGE_SIZE }),
                    Ok,
                ),
            Place::Aligned(alignment) => anywhere(alignment.max(PAGE_SIZE)),
            // A neighbour may have what looks free, so each step down is a large one.
            Place::Low => (LOW_AREA.start..=LOW_AREA.end)
                .rev()
                .step_by(LOW_AREA.len() / 64)
                .find_map(|top| claimed(map.find_room(LOW_AREA.start..top, length, PAGE_SIZE)?).ok())
                .ok_or(ENOMEM),
        }
    }

    /// After a failed call, which may or may not have unmapped a claimed range, makes the record match the kernel's.
    pub(super) fn forget_what_is_gone(&self, range: &Range<usize>) {
        let kept = self.map.lock().runs(range);
        self.layout.release(range.clone());
        for run in kept {
            if host::sync(run.clone(), 0).is_err() || self.layout.claim(self.key, &run).is_err() {
                self.map.lock().remove(run);
            }
        }
    }

    /// Unmaps whatever the guest has in a range. What others have there is not the guest's to see.
    pub fn unmap(&self, range: Range<usize>) -> Result<()> {
        let _turn = self.layout.turn.lock();
        self.unmap_unpinned();
        self.unmap_in_turn(range)
    }

    pub(super) fn unmap_in_turn(&self, range: Range<usize>) -> Result<()> {
        let runs = self.map.lock().runs(&range);
        for run in runs {
            if self.region_at(run.start).is_some_and(|(whole, _)| whole.start < run.start && run.end < whole.end) {
                self.map.lock().check_room()?;
            }
            self.park_pinned(&run);
            self.restore_code(&run)?;
            host_call(|| host::unmap(run.clone()))?;
            self.forget(run);
        }
        Ok(())
    }

    /// Records that a range of the guest's is no longer mapped.
    pub(super) fn forget(&self, range: Range<usize>) {
        self.map.lock().remove(range.clone());
        self.layout.release(range);
    }

    /// Drops, in a fork's child, the parent's locks and peaks, and what the parent asked to keep to itself.
    pub fn drop_what_stays_behind(&self) -> Result<()> {
        let mut map = self.map.lock();
        (map.locked, map.footprint, map.peak_bytes) = (Default::default(), Default::default(), 0);
        drop(map);
        let regions = self.regions().into_iter();
        regions.filter(|(_, region)| region.stays_behind).try_for_each(|(range, _)| self.unmap(range))
    }

    /// Unmaps what others could tell is still mapped: segments and shared files, which count their users, and with
    /// `has_locks` all files, since a mapping keeps its open file's locks.
    pub fn drop_what_shows(&self, has_locks: bool) {
        let shows = |region: &Region| region.label == Label::File && (has_locks || region.shared.is_some());
        // What stays goes with the space, a moment later.
        self.regions().into_iter().filter(|(_, region)| shows(region)).for_each(|(range, _)| _ = self.unmap(range));
    }

    /// Says where the heap starts, and below which address mappings go.
    pub fn arrange(&self, heap: usize, ceiling: usize) {
        let mut map = self.map.lock();
        (map.heap, map.ceiling) = (heap..heap, ceiling);
    }

    /// Moves the end of the heap if it can, and returns where it is.
    pub fn set_break(&self, end: usize, heap_limit: u64, limit: u64) -> usize {
        let _turn = self.layout.turn.lock();
        let heap = self.heap();
        let resize = || {
            let (old, new) = (page_up(heap.end)?, page_up(end)?);
            if new <= old {
                return if new < old { self.unmap_in_turn(new..old) } else { Ok(()) };
            }
            let growth = Request::anonymous(Place::Exactly(old), new - old, PROT_READ | PROT_WRITE);
            self.map_in_turn(Request { label: Label::Heap, limit, ..growth }).map(drop)
        };
        if end < heap.start || (end - heap.start) as u64 > heap_limit || resize().is_err() {
            return heap.end;
        }
        self.map.lock().heap.end = end;
        end
    }
}
