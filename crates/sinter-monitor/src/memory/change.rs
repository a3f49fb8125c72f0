//! Calls on what is already mapped. To each, a neighbour's pages are a hole.

use core::ops::Range;

use linux_raw_sys::general::{
    MADV_COLD, MADV_COLLAPSE, MADV_DODUMP, MADV_DOFORK, MADV_DONTDUMP, MADV_DONTFORK, MADV_DONTNEED,
    MADV_DONTNEED_LOCKED, MADV_FREE, MADV_GUARD_INSTALL, MADV_GUARD_REMOVE, MADV_HUGEPAGE, MADV_KEEPONFORK,
    MADV_MERGEABLE, MADV_NOHUGEPAGE, MADV_NORMAL, MADV_PAGEOUT, MADV_POPULATE_READ, MADV_POPULATE_WRITE, MADV_RANDOM,
    MADV_REMOVE, MADV_SEQUENTIAL, MADV_UNMERGEABLE, MADV_WILLNEED, MADV_WIPEONFORK, PROT_WRITE,
};
use sinter_machine::sys::memory as host;

use super::Memory;
use super::patch::host_protection;
use crate::abi::Result;
use crate::abi::errno::{EINVAL, ENOMEM};
use crate::sched::host_call;

const HOLE: &str = "part of the range is not mapped";

impl Memory {
    /// Makes a host call on each mapped run of a range, and then fails if the range has holes, as Linux does.
    pub fn each_run(&self, range: Range<usize>, mut call: impl FnMut(Range<usize>) -> Result<()>) -> Result<()> {
        let _turn = self.layout.turn.lock();
        let runs = self.map.lock().runs(&range);
        let mapped: usize = runs.iter().map(Range::len).sum();
        runs.into_iter().try_for_each(|run| host_call(|| call(run)))?;
        if mapped == range.len() { Ok(()) } else { Err(ENOMEM.because(HOLE)) }
    }

    /// `mprotect`. It changes what is mapped up to the first hole.
    pub fn protect(&self, range: Range<usize>, protection: u32) -> Result<()> {
        let _turn = self.layout.turn.lock();
        let pieces = self.map.lock().pieces(&range);
        let mut done = range.start;
        for (piece, region) in pieces {
            if piece.start != done {
                break;
            }
            if self.region_at(piece.start).is_some_and(|(whole, _)| whole != piece) {
                self.map.lock().check_room()?;
            }
            let for_host = host_protection(protection, region.shared.is_some(), region.is_noexec)?;
            self.restore_code(&piece)?;
            if protection & PROT_WRITE != 0 {
                self.map.lock().code.note_writable(piece.clone());
            }
            host_call(|| host::protect(piece.clone(), for_host, self.key))?;
            self.map.lock().update(&piece, |region| region.protection = protection);
            done = piece.end;
        }
        if done == range.end { Ok(()) } else { Err(ENOMEM.because(HOLE)) }
    }

    /// `madvise`.
    pub fn advise(&self, range: Range<usize>, advice: u32) -> Result<()> {
        if advice == MADV_WIPEONFORK {
            self.note_uncopied();
        }
        if matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_GUARD_INSTALL) {
            let _turn = self.layout.turn.lock();
            self.park_pinned(&range);
        }
        match advice {
            // The host's marks are the layout's to set, so the child unmaps these itself.
            MADV_DONTFORK | MADV_DOFORK => self.each_run(range, |run| {
                self.map.lock().update(&run, |region| region.stays_behind = advice == MADV_DONTFORK);
                Ok(())
            }),
            MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE | MADV_WIPEONFORK | MADV_GUARD_INSTALL => {
                self.each_run(range, |run| {
                    self.restore_code(&run)?;
                    self.discardable(&run).into_iter().try_for_each(|part| host::advise(part, advice))
                })
            }
            MADV_NORMAL | MADV_RANDOM | MADV_SEQUENTIAL | MADV_WILLNEED | MADV_REMOVE | MADV_MERGEABLE
            | MADV_UNMERGEABLE | MADV_HUGEPAGE | MADV_NOHUGEPAGE | MADV_DONTDUMP | MADV_DODUMP | MADV_KEEPONFORK
            | MADV_COLD | MADV_PAGEOUT | MADV_POPULATE_READ | MADV_POPULATE_WRITE | MADV_COLLAPSE
            | MADV_GUARD_REMOVE => self.each_run(range, |run| host::advise(run, advice)),
            _ => Err(EINVAL.because("unknown advice")),
        }
    }
}
