//! Under strict isolation, the code of a file that no guest can change is published where it is, so that its pages stay
//! shared. What one guest's inspection has found clean is executable at once for all that map it later.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use sinter_machine::Lock;
use sinter_machine::keys::Key;
use sinter_machine::sys::memory as host;
use sinter_patch::inspect;

use super::rewrite::Draft;
use super::{Code, covered, pages_of};
use crate::abi::{PAGE_SIZE, Result};
use crate::memory::Memory;
use crate::memory::map::overlap;
use crate::sched::host_call;

/// Whether every guest that can change root's files has all the rights of the monitor, and so nothing to gain.
static ARE_TRUSTED: AtomicBool = AtomicBool::new(true);

/// A file as `/proc/PID/maps` shows it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileName {
    /// Its device and its inode.
    pub numbers: String,
    /// Its path.
    pub path: String,
}

/// The offsets of the pages of a file in which no sequence begins, whatever follows them.
#[derive(Default)]
pub struct CleanPages(Lock<RangeSet<usize>>);

/// A file whose code is mapped.
pub struct CodeFile {
    /// Its name, which a copy of its pages loses.
    pub name: FileName,
    /// `None` if a guest might change it.
    pub clean: Option<Arc<CleanPages>>,
}

/// Marks pages that hold what an unchanging file does, at their address plus `bias`.
#[derive(Clone)]
pub(super) struct InPlace {
    clean: Arc<CleanPages>,
    bias: usize,
}

impl PartialEq for InPlace {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.clean, &other.clean) && self.bias == other.bias
    }
}

impl Eq for InPlace {}

fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start.wrapping_add(by)..range.end.wrapping_add(by)
}

impl InPlace {
    /// Remembers a draft that needed no patch.
    pub(super) fn learn(&self, Draft { start, bytes, .. }: &Draft) {
        let length = bytes.len() - usize::from(inspect::is_open_ended(bytes)) * PAGE_SIZE;
        if length != 0 && !inspect::is_open_ended(&bytes[..length]) {
            self.clean.0.lock().insert(shifted(&(*start..start + length), self.bias));
        }
    }
}

impl Code {
    /// The file behind all of `range`, if it can be published where it is.
    pub(super) fn in_place(&self, range: &Range<usize>) -> Option<InPlace> {
        let (whole, file) = self.pages.in_place.get_key_value(&range.start)?;
        (range.end <= whole.end).then(|| file.clone())
    }

    /// Notes that the guest can write to `range`.
    pub(in crate::memory) fn note_writable(&mut self, range: Range<usize>) {
        self.pages.in_place.remove(range);
    }
}

impl Memory {
    /// Takes in a new private mapping of `file` from `offset` on, and publishes what is known to be clean.
    pub(in crate::memory) fn adopt_code(&self, range: &Range<usize>, file: &CodeFile, offset: usize) -> Result<()> {
        let (bias, mut map) = (offset.wrapping_sub(range.start), self.map.lock());
        map.code.names.insert(range.clone(), (file.name.clone(), bias));
        let is_read_only = map.regions.get(&range.start).is_some_and(|region| region.protection & PROT_WRITE == 0);
        let Some(clean) = file.clean.as_ref().filter(|_| is_read_only && ARE_TRUSTED.load(SeqCst)) else {
            return Ok(());
        };
        map.code.pages.in_place.insert(range.clone(), InPlace { clean: clean.clone(), bias });
        // A sequence might begin in the mapping below.
        let first = offset + usize::from(map.code.pages.published.contains(&(range.start - PAGE_SIZE))) * PAGE_SIZE;
        drop(map);
        let offsets = first..offset + range.len();
        let addresses = |run| shifted(&overlap(run, &offsets), bias.wrapping_neg());
        let mut runs: Vec<_> = clean.0.lock().overlapping(&offsets).map(addresses).collect();
        runs.retain(|run| !run.is_empty());
        self.map.lock().code.pages.published.extend(runs.iter().cloned());
        host_call(|| runs.into_iter().try_for_each(|run| host::protect(run, PROT_READ | PROT_EXEC, self.key)))
    }

    /// Writes the patches of a draft to its own pages, which the guest cannot use afterwards until they are protected anew.
    pub(super) fn patch_in_place(&self, draft: &Draft) -> Result<()> {
        draft.patches.iter().try_for_each(|(patch, _)| {
            host::protect(pages_of(&covered(patch)), PROT_READ | PROT_WRITE, Key::MONITOR)?;
            sinter_machine::guest::write(patch.site() as usize, patch.site_bytes())
        })
    }

    /// Has this guest run only copies of its code from now on, and all mappings that any guest makes later.
    pub fn distrust_files(&self) -> Result<()> {
        ARE_TRUSTED.store(false, SeqCst);
        let _turn = self.layout.turn.lock();
        let in_place = core::mem::take(&mut self.map.lock().code.pages.in_place);
        in_place.iter().try_for_each(|(range, _)| self.withdraw(range))
    }

    /// The file that was mapped as code at `address`, and the offset there.
    pub fn code_name(&self, address: usize) -> Option<(FileName, usize)> {
        self.map.lock().code.names.get(&address).map(|(name, bias)| (name.clone(), address.wrapping_add(*bias)))
    }
}
