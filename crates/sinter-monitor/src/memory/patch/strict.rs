//! Under strict isolation, a page that the guest may execute is in one of two states.
//!
//! It starts as data: the guest's own bytes, with the guest's protection but not executable. A fetch from it has it
//! *published*: an inspected copy takes its place, which is executable and not writable. If the copy had to be changed,
//! it is *veiled* too: not readable. A write, or a read of a veiled page, has it *withdrawn*, and it is data again.
//! [`files`](super::files) has the pages that need no copy.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{BUS_ADRERR, PROT_EXEC, PROT_READ, PROT_WRITE, SEGV_ACCERR, SEGV_PKUERR, SIGBUS};
use rangemap::{RangeMap, RangeSet};
use sinter_machine::context::{Registers, Trap};
use sinter_machine::keys::Key;
use sinter_machine::sys::memory as host;
use sinter_machine::{Errno, guest, staging, strict};
use sinter_patch::Patch;

use super::files::InPlace;
use super::rewrite::{Draft, Edges};
use super::{Purpose, TrapHistory, covered, is_private_code, pages_of};
use crate::abi::errno::{EACCES, EFAULT};
use crate::abi::{PAGE_SIZE, Result};
use crate::memory::{Label, Memory, page_down};
use crate::sched::host_call;

/// Bits of a page fault's error code.
const BY_WRITE: u64 = 1 << 1;
const BY_FETCH: u64 = 1 << 4;

/// The state of a guest's executable pages.
#[derive(Clone, Default)]
pub(super) struct Pages {
    pub(super) published: RangeSet<usize>,
    /// The veiled pages among them, with the bytes that a neighbour's inspection needs.
    pub(super) veiled: BTreeMap<usize, Edges>,
    /// The pages that need no copy.
    pub(super) in_place: RangeMap<usize, InPlace>,
    /// Syscall patches to apply whenever their page is published.
    pub(super) wanted: BTreeMap<usize, (Arc<Patch>, Purpose)>,
}

/// The protection to ask the host for, when a guest asks for `protection`.
pub(in crate::memory) fn host_protection(protection: u32, is_shared: bool, is_noexec: bool) -> Result<u32> {
    if protection & PROT_EXEC == 0 || !strict::is_enabled() {
        Ok(protection)
    } else if is_shared {
        Err(EACCES.because("strict isolation allows no shared mapping to be executable"))
    } else if is_noexec {
        Err(EACCES.because("the file's mount forbids executing it"))
    } else {
        Ok(as_data(protection))
    }
}

fn as_data(protection: u32) -> u32 {
    protection & !PROT_EXEC | PROT_READ
}

/// The step that has just failed with `errno`.
fn describe(errno: Errno) -> String {
    format!("{} ({errno:?})", errno.take_reason().unwrap_or("cannot change its page's protection"))
}

impl Memory {
    /// Changes the state of the page that a fault was on, if the guest has the right to that access.
    pub(super) fn flip(
        &self,
        registers: &mut Registers,
        trap: &mut Trap,
        history: &mut TrapHistory,
    ) -> core::result::Result<bool, String> {
        let allows =
            |needed| self.region_at(trap.address).is_some_and(|(_, region)| region.protection & needed == needed);
        let needed = if trap.error & BY_WRITE == 0 { PROT_EXEC } else { PROT_EXEC | PROT_WRITE };
        if ![SEGV_ACCERR, SEGV_PKUERR].contains(&(trap.code as u32)) || !allows(needed) {
            return Ok(false);
        }
        let _turn = self.layout.turn.lock();
        let (page, rip) = (page_down(trap.address), registers.rip as usize);
        let (is_published, is_veiled) = {
            let pages = &self.map.lock().code.pages;
            (pages.published.contains(&page), pages.veiled.contains_key(&page))
        };
        let mut causes = Vec::new();
        let outcome = match trap.error & (BY_FETCH | BY_WRITE) {
            _ if !allows(needed) => return Ok(false),
            BY_FETCH if !is_published => self.publish(page, rip).or_else(|errno| {
                causes.push(describe(errno));
                self.step(registers)
            }),
            BY_WRITE if is_published => self.make_way(page, registers),
            0 if is_veiled => self.make_way(page, registers),
            // Another thread may have flipped the page since the fault.
            _ => return Ok(history.catch_up(&self.map.lock().code)),
        };
        match outcome {
            Ok(()) => Ok(true),
            Err(EFAULT) => {
                (trap.signal, trap.code) = (SIGBUS, BUS_ADRERR as i32);
                Ok(false)
            }
            Err(errno) => {
                causes.push(describe(errno));
                causes.dedup();
                Err(causes.join(", and "))
            }
        }
    }

    /// Withdraws a page for an instruction that needs it as data. If that takes the instruction away too, it is stepped.
    fn make_way(&self, page: usize, registers: &mut Registers) -> Result<()> {
        self.withdraw(&(page..page + PAGE_SIZE))?;
        let rip = registers.rip as usize;
        let (own, map) = (pages_of(&(rip..rip + sinter_patch::LOOKAHEAD)), self.map.lock());
        let is_gone = map.code.stubs.at(rip as u64).is_none() && map.code.pages.published.gaps(&own).next().is_some();
        drop(map);
        if is_gone { self.step(registers) } else { Ok(()) }
    }

    /// Has the thread run its next instruction from a stub.
    fn step(&self, registers: &mut Registers) -> Result<()> {
        let rip = registers.rip as usize;
        self.withdraw(&pages_of(&(rip..rip + sinter_patch::LOOKAHEAD)))?;
        let code = self.code_at(rip, is_private_code);
        if code.is_empty() {
            return Err(EFAULT);
        }
        registers.rip = self.patch_for(rip, Purpose::Step, &code)?.stub_range().start;
        Ok(())
    }

    /// Publishes `page`, which a thread at `rip` wants to run, and such neighbours as go with it.
    fn publish(&self, page: usize, rip: usize) -> Result<()> {
        let draft = self.draft(page, rip)?;
        let Draft { start, ref bytes, ref patches } = draft;
        let range = start..start + bytes.len();
        let is_changed = |page: usize| {
            let hides = |patch: &Patch| pages_of(&covered(patch)).contains(&page);
            patches.iter().any(|(patch, purpose)| !matches!(purpose, Purpose::Syscall { .. }) && hides(patch))
        };
        let veils: Vec<bool> = range.clone().step_by(PAGE_SIZE).map(is_changed).collect();
        self.layout.claim(self.key, &range)?;
        // The record comes first, so that withdrawing undoes whatever a failure leaves.
        let in_place = self.map.lock().code.in_place(&range);
        self.record(&draft, &veils, in_place.is_none());
        in_place.iter().filter(|_| patches.is_empty()).for_each(|file| file.learn(&draft));
        let mut done = 0;
        let put = |run: &[bool]| {
            let (from, key) = (done, if run[0] { Key::NOBODY } else { self.key });
            done += run.len() * PAGE_SIZE;
            match in_place {
                Some(_) => host::protect(start + from..start + done, PROT_READ | PROT_EXEC, key),
                None => staging::publish(start + from, &bytes[from..done], key),
            }
        };
        let outcome = host_call(|| {
            in_place.iter().try_for_each(|_| self.patch_in_place(&draft))?;
            veils.chunk_by(PartialEq::eq).try_for_each(put)
        });
        outcome.or_else(|errno| self.withdraw(&range).and(Err(errno)))
    }

    fn record(&self, Draft { start, bytes, patches }: &Draft, veils: &[bool], is_copy: bool) {
        let (range, mut map) = (&(*start..start + bytes.len()), self.map.lock());
        let files = map.pieces(range).into_iter().filter(|(_, region)| is_copy && region.label == Label::File);
        let code = &mut map.code;
        code.copied.extend(files.map(|(piece, _)| piece));
        code.pages.published.insert(range.clone());
        let pages = range.clone().step_by(PAGE_SIZE).zip(bytes.as_chunks().0).zip(veils);
        code.pages
            .veiled
            .extend(pages.filter(|(_, veiled)| **veiled).map(|((page, bytes), _)| (page, Edges::of(bytes))));
        code.applied.extend(patches.iter().map(|entry| (entry.0.site() as usize, entry.clone())));
        code.generation += 1;
    }

    /// Makes the pages of `range` data, and any other that shares a patch with them.
    pub(super) fn withdraw(&self, range: &Range<usize>) -> Result<()> {
        if range.is_empty() || !self.map.lock().code.pages.published.overlaps(range) {
            return Ok(());
        }
        let mut range = pages_of(range);
        let patches = loop {
            let patches = self.map.lock().code.applied_in(&range);
            let spans = patches.iter().map(|(patch, _)| pages_of(&covered(patch)));
            match spans.fold(range.clone(), |all, span| all.start.min(span.start)..all.end.max(span.end)) {
                wider if wider == range => break patches,
                wider => range = wider,
            }
        };
        // Whatever fails below, no page that the record calls data is left executable.
        for (patch, _) in &patches {
            host::protect(pages_of(&covered(patch)), PROT_READ | PROT_WRITE, Key::MONITOR)?;
            guest::write(patch.site() as usize, patch.replaced_bytes())?;
        }
        self.protect_as_data(&range, u32::MAX)?;
        let code = &mut self.map.lock().code;
        patches.iter().for_each(|(patch, _)| drop(code.applied.remove(&(patch.site() as usize))));
        code.pages.veiled.extract_if(range.clone(), |_, _| true).for_each(drop);
        code.pages.published.remove(range);
        Ok(())
    }

    /// Gives the executable pages of `range` their protection as data, or the part of it that is in `mask`.
    pub(super) fn protect_as_data(&self, range: &Range<usize>, mask: u32) -> Result<()> {
        self.map.lock().code.generation += 1;
        let mut pieces = self.map.lock().pieces(range).into_iter().filter(|(_, region)| is_private_code(region));
        host_call(|| {
            pieces.try_for_each(|(piece, region)| host::protect(piece, as_data(region.protection) & mask, self.key))
        })
    }

    /// After a syscall has failed with `EFAULT`: withdraws every page whose state may be the cause, and says if any was.
    /// `pointers` are all that the call may have followed, if that is known.
    pub fn withdraw_for_syscall(&self, pointers: Option<&[u64]>) -> bool {
        if !strict::is_enabled() {
            return false;
        }
        let _turn = self.layout.turn.lock();
        let map = self.map.lock();
        let published = map.code.pages.published.iter().flat_map(|range| map.pieces(range));
        let writable = published.filter(|(_, region)| region.protection & PROT_WRITE != 0).map(|(piece, _)| piece);
        let suspects: Vec<_> =
            writable.chain(map.code.pages.veiled.keys().map(|&page| page..page + PAGE_SIZE)).collect();
        drop(map);
        // What a pointer leads to may begin in the page before.
        let leads_to =
            |range: &Range<usize>, at: u64| (range.start.saturating_sub(PAGE_SIZE)..range.end).contains(&(at as usize));
        let is_reached = |range| pointers.is_none_or(|pointers| pointers.iter().any(|&at| leads_to(range, at)));
        suspects.iter().any(is_reached) && suspects.iter().all(|range| self.withdraw(range).is_ok())
    }

    /// Makes every page data, for a monitor that is not strict and has no record of their states.
    pub(in crate::memory) fn withdraw_all(&self) -> Result<()> {
        let published = self.map.lock().code.pages.published.clone();
        published.iter().try_for_each(|range| self.withdraw(range))
    }

    /// Gives the guest's code the protection that it has asked for, in that monitor.
    pub(in crate::memory) fn make_executable(&self) -> Result<()> {
        let mut code = self.regions().into_iter().filter(|(_, region)| is_private_code(region));
        code.try_for_each(|(range, region)| host::protect(range, region.protection, self.key))
    }
}

impl super::Code {
    /// Notes that the pages of `from` now lie at `to`.
    pub(in crate::memory) fn note_move(&mut self, from: &Range<usize>, to: usize) {
        let moved = |address: usize| address.clamp(from.start, from.end) - from.start + to;
        let copies: Vec<_> = self.copied.overlapping(from).map(|it| moved(it.start)..moved(it.end)).collect();
        self.copied.extend(copies);
        let rebased = |bias: usize| bias.wrapping_add(from.start).wrapping_sub(to);
        let names = self.names.overlapping(from).map(|(it, name)| (moved(it.start)..moved(it.end), name.clone()));
        let names: Vec<_> = names.map(|(range, (name, bias))| (range, (name, rebased(bias)))).collect();
        self.names.extend(names);
    }

    /// Forgets what was known of pages that are gone.
    pub(in crate::memory) fn forget(&mut self, range: Range<usize>) {
        self.pages.wanted.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.pages.in_place.remove(range.clone());
        self.names.remove(range.clone());
        self.copied.remove(range);
    }
}
