//! Inspects pages that are to be published, and makes a copy of them that cannot lift the guest's keys.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{PROT_READ, PROT_WRITE};
use sinter_machine::{guest, staging};
use sinter_patch::inspect::{self, OVERLAP, SEQUENCE_LEN};
use sinter_patch::{CONTEXT, LOOKAHEAD, Location, Patch, locate};

use super::{Purpose, covered, is_private_code};
use crate::abi::errno::{EFAULT, EINVAL};
use crate::abi::{PAGE_SIZE, Result};
use crate::memory::Memory;

/// The first and the last bytes of a page.
#[derive(Clone, Copy, Default)]
pub(super) struct Edges {
    head: [u8; OVERLAP],
    tail: [u8; OVERLAP],
}

impl Edges {
    pub(super) fn of(page: &[u8; PAGE_SIZE]) -> Self {
        Self { head: [page[0], page[1]], tail: [page[PAGE_SIZE - 2], page[PAGE_SIZE - 1]] }
    }
}

/// Whole pages as they are to be published.
pub(super) struct Draft {
    pub(super) start: usize,
    pub(super) bytes: Vec<u8>,
    pub(super) patches: Vec<(Arc<Patch>, Purpose)>,
}

impl Draft {
    fn read(pages: &Range<usize>) -> Result<Self> {
        let mut bytes = Vec::new();
        guest::append(pages.start, pages.len(), &mut bytes)?;
        Ok(Self { start: pages.start, bytes, patches: Vec::new() })
    }

    fn range(&self) -> Range<usize> {
        self.start..self.start + self.bytes.len()
    }

    /// Writes a patch, unless it overlaps another or was planned for other bytes. Says whether it did.
    fn apply(&mut self, patch: Arc<Patch>, purpose: Purpose) -> bool {
        let (new, code) = (covered(&patch), &mut self.bytes[patch.site() as usize - self.start..]);
        let is_apart = |other: Range<usize>| other.end <= new.start || new.end <= other.start;
        let applies = patch.fits(code) && self.patches.iter().all(|(other, _)| is_apart(covered(other)));
        if applies {
            code[..patch.site_bytes().len()].copy_from_slice(patch.site_bytes());
            self.patches.push((patch, purpose));
        }
        applies
    }
}

impl Memory {
    /// A clean copy of `page` and of some neighbours. None of them is published or writable afterwards, unless it fails.
    pub(super) fn draft(&self, page: usize, rip: usize) -> Result<Draft> {
        if let Some(draft) = self.plain_block(page) {
            return Ok(draft);
        }
        let mut pages = page..page + PAGE_SIZE;
        self.rewritten(&mut pages, rip).or_else(|errno| self.protect_as_data(&pages, u32::MAX).and(Err(errno)))
    }

    /// The usual case: the unpublished pages around `page` are read-only and clean, and can all go at once.
    fn plain_block(&self, page: usize) -> Option<Draft> {
        let (mapped, _) = self.region_at(page).filter(|(_, region)| region.protection & PROT_WRITE == 0)?;
        let block = page - page % staging::MAX_BYTES;
        let block = block.max(mapped.start)..mapped.end.min(block + staging::MAX_BYTES);
        let pages = self.map.lock().code.pages.published.gaps(&block).find(|gap| gap.contains(&page))?;
        let mut draft = Draft::read(&pages).ok()?;
        let dirty = self.hazards(&draft).ok()?.into_iter().flat_map(|first| [first, first + OVERLAP]);
        let clean = dirty.map(crate::memory::page_down).try_fold(pages, |clean, dirty| match dirty.cmp(&page) {
            core::cmp::Ordering::Less => Some(clean.start.max(dirty + PAGE_SIZE)..clean.end),
            core::cmp::Ordering::Greater => Some(clean.start..clean.end.min(dirty)),
            core::cmp::Ordering::Equal => None,
        })?;
        draft.bytes.truncate(clean.end - draft.start);
        draft.bytes.drain(..clean.start - draft.start);
        draft.start = clean.start;
        (!self.add_syscall_patches(&mut draft) || self.hazards(&draft).ok()?.is_empty()).then_some(draft)
    }

    /// Widens `pages` until each sequence has its context in them, and neutralises them all.
    fn rewritten(&self, pages: &mut Range<usize>, rip: usize) -> Result<Draft> {
        let is_code = |address| self.region_at(address).is_some_and(|(_, region)| is_private_code(&region));
        let (mut draft, hazards) = loop {
            self.withdraw(pages)?;
            // Another thread's write after the copy would be lost.
            self.protect_as_data(pages, PROT_READ)?;
            let draft = Draft::read(pages)?;
            let hazards = self.hazards(&draft)?;
            let down = hazards.first().is_some_and(|first| *first < pages.start + CONTEXT) && is_code(pages.start - 1);
            let up = hazards.last().is_some_and(|last| last + CONTEXT > pages.end) && is_code(pages.end);
            if !(down || up) || pages.len() + 2 * PAGE_SIZE > staging::MAX_BYTES {
                break (draft, hazards);
            }
            *pages = pages.start - usize::from(down) * PAGE_SIZE..pages.end + usize::from(up) * PAGE_SIZE;
        };
        if !hazards.is_empty() {
            let original = draft.bytes.clone();
            for hazard in hazards {
                self.neutralise(&mut draft, &original, hazard, rip)?;
            }
        }
        self.add_syscall_patches(&mut draft);
        // Safety rests on this check alone, and not on the patches being right.
        if self.hazards(&draft)?.is_empty() {
            Ok(draft)
        } else {
            Err(EINVAL.because("a sequence that could lift keys is left in its page"))
        }
    }

    fn neutralise(&self, draft: &mut Draft, original: &[u8], hazard: usize, rip: usize) -> Result<()> {
        let offset = hazard
            .checked_sub(draft.start)
            .ok_or_else(|| EINVAL.because("a sequence that could lift keys begins in the page before"))?;
        if inspect::Hazard::at(&draft.bytes[offset..]).is_none() {
            return Ok(());
        }
        let start = match locate(original, offset, rip.checked_sub(draft.start)) {
            Location::Instruction(start) => start,
            Location::Data => offset,
            Location::Ambiguous => {
                return Err(EINVAL.because("a sequence that could lift keys lies in no certain instruction"));
            }
        };
        let code = &original[start..original.len().min(start + 2 * LOOKAHEAD)];
        // A jump would be in the way of the patch for a second sequence.
        let is_alone = code.get(offset - start + SEQUENCE_LEN..).is_none_or(inspect::is_clean);
        let purposes = [Purpose::Hazard, Purpose::Step].into_iter().skip(usize::from(!is_alone));
        let mut outcome = Ok(());
        for purpose in purposes {
            outcome = self.patch_for(draft.start + start, purpose, code).and_then(|patch| {
                draft.apply(patch, purpose).then_some(()).ok_or_else(|| EINVAL.because("two patches would overlap"))
            });
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Says whether there were any.
    fn add_syscall_patches(&self, draft: &mut Draft) -> bool {
        let wanted: Vec<_> =
            self.map.lock().code.pages.wanted.range(draft.range()).map(|(_, entry)| entry.clone()).collect();
        wanted.into_iter().filter(|(patch, purpose)| draft.apply(patch.clone(), *purpose)).count() != 0
    }

    /// The addresses of the sequences that publishing `draft` would make executable, in order.
    fn hazards(&self, draft: &Draft) -> Result<Vec<usize>> {
        let Range { start, end } = draft.range();
        let (head, tail) =
            draft.bytes.first_chunk::<OVERLAP>().zip(draft.bytes.last_chunk::<OVERLAP>()).ok_or(EFAULT)?;
        let (below, above) = ([self.edges(start - PAGE_SIZE)?.tail, *head], [*tail, self.edges(end)?.head]);
        let parts =
            [(start - OVERLAP, below.as_flattened()), (start, &draft.bytes), (end - OVERLAP, above.as_flattened())];
        Ok(parts
            .into_iter()
            .flat_map(|(at, bytes)| inspect::hazards(bytes).map(move |(offset, _)| at + offset))
            .collect())
    }

    /// The edges of a page if it is published, or else zeroes, which are part of no sequence.
    fn edges(&self, page: usize) -> Result<Edges> {
        let map = self.map.lock();
        let (veiled, is_published) =
            (map.code.pages.veiled.get(&page).copied(), map.code.pages.published.contains(&page));
        drop(map);
        let mut edges = veiled.unwrap_or_default();
        if is_published && veiled.is_none() {
            guest::read(page, &mut edges.head)?;
            guest::read(page + PAGE_SIZE - OVERLAP, &mut edges.tail)?;
        }
        Ok(edges)
    }
}
