//! Which guest of a space owns which addresses, and forking one guest without the others.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::auxvec::AT_SYSINFO_EHDR;
use linux_raw_sys::general::{MADV_DOFORK, MADV_DONTFORK};
use rangemap::{RangeMap, RangeSet};
use sinter_machine::keys::{GUEST_KEYS, Key};
use sinter_machine::standby::HostProcess;
use sinter_machine::sys::memory as host;
use sinter_machine::{Lock, boot, strict, window};

use super::location::Location;
use super::{Memory, fresh_id};
use crate::abi::errno::ENOMEM;
use crate::abi::{PAGE_SIZE, Result};
use crate::sched::host_call;
use crate::wait::Mutex;

const QUARTER_BYTES: usize = 3 << 40;
/// Clear of where fixed-address programs go, Go's heap, and the fixed ranges of its race detector and AddressSanitizer.
const QUARTERS: Range<usize> = 0x3200_0000_0000..0x3200_0000_0000 + GUEST_KEYS * QUARTER_BYTES;
/// For what a guest's quarter has no room for. It is clear of the same.
const OVERFLOW: Range<usize> = 0x6500_0000_0000..0x7d00_0000_0000;
/// The vDSO and its data pages lie within this distance of its header.
const VDSO_REACH: usize = 1 << 20;
/// The kernel's stack for the first host thread lies within this distance of the boot's stack pointer.
const HOST_STACK_REACH: usize = 16 << 20;

pub(super) fn quarter(key: Key) -> Range<usize> {
    let start = QUARTERS.start + key.index() * QUARTER_BYTES;
    start..start + QUARTER_BYTES
}

fn overlaps(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

/// `range`, and the pages beside it that no other guest may have. Under strict isolation each guest's code is
/// inspected by itself, so no instruction may span the pages of two.
fn with_margin(range: &Range<usize>) -> Range<usize> {
    let margin = usize::from(strict::is_enabled()) * PAGE_SIZE;
    range.start.saturating_sub(margin)..range.end.saturating_add(margin)
}

/// What every space has mapped besides its guests.
fn monitors() -> [Range<usize>; 4] {
    let around =
        |address: usize, reach| if address == 0 { 0..0 } else { address.saturating_sub(reach)..address + reach };
    let (vdso, (_, copy)) = (around(boot::auxiliary(AT_SYSINFO_EHDR), VDSO_REACH), boot::variables());
    let copy = copy.start..copy.end.next_multiple_of(PAGE_SIZE);
    let whole_pages = |range: Range<usize>| super::page_down(range.start)..super::page_down(range.end);
    [window::get(), vdso, whole_pages(around(boot::host_stack(), HOST_STACK_REACH)), copy]
}

fn is_the_monitors(range: &Range<usize>) -> bool {
    window::check(range.start, range.len()).is_err() || monitors().iter().any(|own| overlaps(range, own))
}

/// Why a space cannot take a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conflict {
    /// Another guest is at the addresses that the program must have.
    Addresses,
    /// Every protection key is in use.
    Keys,
}

/// How a guest's mappings are marked for the host's fork. Marks are changed only when a fork needs it.
#[derive(Clone, Copy, Default)]
struct Marks {
    some_copied: bool,
    some_left_out: bool,
}

#[derive(Default)]
struct Claims {
    guests: [Option<Marks>; GUEST_KEYS],
    /// Addresses outside the quarters, with their owner's index.
    outlying: RangeMap<usize, usize>,
}

impl Claims {
    fn is_open(&self, index: usize, range: &Range<usize>) -> bool {
        !is_the_monitors(range) && self.outlying.overlapping(with_margin(range)).all(|(_, &owner)| owner == index)
    }

    /// Few ranges that cover all of a guest's addresses, and nobody else's.
    fn cover(&self, key: Key) -> Vec<Range<usize>> {
        let mut ranges = alloc::vec![quarter(key)];
        let mut continues = false;
        for (range, &owner) in self.outlying.iter() {
            let joins = |last: &&mut Range<usize>| {
                let joined = last.start..range.end;
                continues && !overlaps(&joined, &QUARTERS) && !is_the_monitors(&joined)
            };
            match ranges.last_mut().filter(joins) {
                _ if owner != key.index() => {}
                Some(last) => last.end = range.end,
                None => ranges.push(range.clone()),
            }
            continues = owner == key.index();
        }
        ranges
    }
}

/// A new space's process and layout, and the copy of the guest that was kept.
type Forked = (Arc<HostProcess>, Arc<Layout>, Option<Arc<Memory>>);

/// The addresses of one space.
#[derive(Default)]
pub struct Layout {
    /// Held while any guest's mappings change, and during a fork.
    pub(super) turn: Mutex<()>,
    claims: Lock<Claims>,
    process: Option<Arc<HostProcess>>,
}

impl Layout {
    /// That of a space with no guest.
    pub fn of(process: Arc<HostProcess>) -> Self {
        Self { process: Some(process), ..Self::default() }
    }

    /// How often the space has been killed.
    pub(super) fn kills(&self) -> u32 {
        self.process.as_ref().map_or(0, |process| process.kills())
    }

    /// Reserves a key, a quarter and the `fixed` addresses for a new guest. It may be called from any space.
    pub fn admit(self: &Arc<Self>, fixed: Option<&Range<usize>>) -> core::result::Result<Arc<Memory>, Conflict> {
        let mut claims = self.claims.lock();
        let mut keys = (0..GUEST_KEYS).filter_map(Key::for_guest);
        let key = keys
            .find(|&key| claims.guests[key.index()].is_none() && !is_the_monitors(&quarter(key)))
            .ok_or(Conflict::Keys)?;
        if let Some(fixed) = fixed {
            if overlaps(fixed, &QUARTERS) || !claims.is_open(key.index(), fixed) {
                return Err(Conflict::Addresses);
            }
            claims.outlying.insert(fixed.clone(), key.index());
        }
        claims.guests[key.index()] = Some(Marks::default());
        Ok(Arc::new(Memory { id: fresh_id(), key, layout: Location::new(self.clone(), false), map: Lock::default() }))
    }

    /// How many guests have a key.
    pub(super) fn guest_count(&self) -> usize {
        self.claims.lock().guests.iter().flatten().count()
    }

    /// Takes addresses for the guest with `key`, which is about to map them. The caller has the turn.
    pub(super) fn claim(&self, key: Key, range: &Range<usize>) -> Result<()> {
        let (own, mut claims) = (quarter(key), self.claims.lock());
        if with_margin(range).start < own.start || range.end > own.end {
            if overlaps(&with_margin(range), &QUARTERS) || !claims.is_open(key.index(), range) {
                return Err(ENOMEM.because("the addresses belong to a neighbour or to the monitor"));
            }
            claims.outlying.insert(range.clone(), key.index());
        }
        claims.guests[key.index()].get_or_insert_default().some_copied = true;
        Ok(())
    }

    /// Finds addresses outside the quarters that no guest has. The caller has the turn.
    pub(super) fn find_overflow(&self, length: usize, alignment: usize) -> Option<Range<usize>> {
        /// The host may have put the monitor in a gap. It is passed in steps of this size.
        const STEP_BYTES: usize = 64 << 30;
        self.claims.lock().outlying.gaps(&OVERFLOW).find_map(|gap| {
            let highest = gap.end.checked_sub(length)?.checked_sub(PAGE_SIZE)?;
            let starts = (gap.start..=highest).rev().step_by(STEP_BYTES).map(|start| start & !(alignment - 1));
            starts.map(|start| start..start + length).find(|range| range.start > gap.start && !is_the_monitors(range))
        })
    }

    /// Gives up addresses that their owner has unmapped. The caller has the turn.
    pub(super) fn release(&self, range: Range<usize>) {
        if !overlaps(&range, &QUARTERS) {
            self.claims.lock().outlying.remove(range);
        }
    }

    /// Calls `fork` with every guest marked to be left out.
    pub fn fork_empty<T>(&self, fork: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = self.turn.lock();
        self.mark_all(None).and_then(|()| host_call(fork))
    }

    /// Calls `fork` with every guest but `kept` marked to be left out.
    pub fn fork(&self, kept: Option<&Memory>, fork: impl FnOnce() -> Result<Arc<HostProcess>>) -> Result<Forked> {
        let _turn = self.turn.lock();
        let kept_key = kept.map(Memory::key);
        self.mark_all(kept_key)?;
        let child = host_call(fork)?;
        let mut claims = Claims::default();
        if let Some(index) = kept_key.map(Key::index) {
            claims.guests[index] = Some(Marks { some_copied: true, some_left_out: false });
            let own = self.claims.lock();
            let outlying = own.outlying.iter().filter(|&(_, &owner)| owner == index);
            claims.outlying = outlying.map(|(range, _)| (range.clone(), index)).collect();
        }
        let layout = Arc::new(Self { claims: Lock::new(claims), ..Self::of(child.clone()) });
        let copy = |memory: &Memory| {
            let map = Lock::new(memory.map.lock().clone());
            Arc::new(Memory {
                id: fresh_id(),
                key: memory.key,
                layout: Location::new(layout.clone(), memory.is_lost()),
                map,
            })
        };
        let memory = kept.map(copy).inspect(|memory| memory.lock_new(None));
        Ok((child, layout, memory))
    }

    /// Calls `fork` with every guest but one marked to be left out. Returns its result, and that guest's addresses outside its
    /// quarter. The caller has the turn.
    pub(super) fn fork_keeping<T>(&self, key: Key, fork: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Range<usize>>)> {
        let forked = self.mark_all(Some(key)).and_then(|()| host_call(fork))?;
        let claims = self.claims.lock();
        let own = claims.outlying.iter().filter(|&(_, &owner)| owner == key.index());
        Ok((forked, own.map(|(range, _)| range.clone()).collect()))
    }

    /// Admits the guest whose pages a new monitor finds in the caller's space, and unmaps whatever else has come along.
    pub(super) fn admit_alone(self: &Arc<Self>, key: Key, outlying: &[Range<usize>]) -> Result<Arc<Memory>> {
        let own = || outlying.iter().cloned().chain([quarter(key)]);
        if own().any(|range| is_the_monitors(&range)) {
            return Err(ENOMEM.because("the new monitor lies where the guest does"));
        }
        let kept: RangeSet<usize> = own().chain(monitors()).filter(|range| !range.is_empty()).collect();
        kept.gaps(&(0..window::USER_END)).try_for_each(host::unmap)?;
        let mut claims = self.claims.lock();
        claims.outlying = outlying.iter().map(|range| (range.clone(), key.index())).collect();
        claims.guests[key.index()] = Some(Marks { some_copied: true, some_left_out: false });
        Ok(Arc::new(Memory { id: fresh_id(), key, layout: Location::new(self.clone(), false), map: Lock::default() }))
    }

    fn mark_all(&self, kept: Option<Key>) -> Result<()> {
        (0..GUEST_KEYS).filter_map(Key::for_guest).try_for_each(|key| self.mark(key, Some(key) == kept))
    }

    fn mark(&self, key: Key, copied: bool) -> Result<()> {
        let mut claims = self.claims.lock();
        let Some(marks) = &mut claims.guests[key.index()] else { return Ok(()) };
        if !(if copied { marks.some_left_out } else { marks.some_copied }) {
            return Ok(());
        }
        *marks = Marks { some_copied: true, some_left_out: true };
        let cover = claims.cover(key);
        drop(claims);
        for range in cover {
            // The kernel marks what is mapped, and then reports the holes.
            match host::advise(range, if copied { MADV_DOFORK } else { MADV_DONTFORK }) {
                Ok(()) | Err(ENOMEM) => {}
                Err(errno) => return Err(errno),
            }
        }
        self.claims.lock().guests[key.index()] = Some(Marks { some_copied: copied, some_left_out: !copied });
        Ok(())
    }

    /// Unmaps all that the guest with `key` has, and frees the key and the addresses for another.
    pub(super) fn remove(&self, key: Key) {
        let _turn = self.turn.lock();
        let cover = self.claims.lock().cover(key);
        // If anything stays mapped, so does the claim: a later guest must not find it under its key.
        if host_call(|| cover.iter().cloned().try_for_each(host::unmap)).is_ok() {
            let mut claims = self.claims.lock();
            // A newcomer may have been admitted between this guest's ranges meanwhile.
            let own = claims.outlying.iter().filter(|&(_, &owner)| owner == key.index());
            let own: Vec<_> = own.map(|(range, _)| range.clone()).collect();
            own.into_iter().for_each(|range| claims.outlying.remove(range));
            claims.guests[key.index()] = None;
        }
    }
}
