//! The pages of files that strict isolation has replaced with copies, and how the files' own come back.
//!
//! A copy has no file behind it, so the host would discard it for zeroes, and grow it with them.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use sinter_machine::sys::memory as host;
use sinter_machine::{HostFd, guest};

use super::{Code, FileName, host_protection};
use crate::abi::Result;
use crate::memory::map::overlap;
use crate::memory::{Label, Memory};
use crate::sched::host_call;

impl Memory {
    /// The parts of `range` whose pages the host may throw away.
    pub(in crate::memory) fn discardable(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        self.map.lock().code.copied.gaps(range).collect()
    }

    /// Whether any of `range` is of a file that was not mapped as code, so that a copy could not find its way back.
    pub fn has_unnamed_file(&self, range: &Range<usize>) -> bool {
        let map = self.map.lock();
        let mut files = map.pieces(range).into_iter().filter(|(_, region)| region.label == Label::File);
        files.any(|(piece, _)| map.code.names.gaps(&piece).next().is_some())
    }

    /// Puts the files' own pages in the place of the copies in `range`, where `open` finds the file. With `keeps_bytes` they
    /// get the copies' contents.
    pub fn restore_originals(
        &self,
        range: &Range<usize>,
        keeps_bytes: bool,
        open: impl Fn(&FileName) -> Option<HostFd>,
    ) -> Result<()> {
        if !self.map.lock().code.copied.overlaps(range) {
            return Ok(());
        }
        let _turn = self.layout.turn.lock();
        let map = self.map.lock();
        let copies = map.code.copied.overlapping(range).flat_map(|copy| map.pieces(&overlap(copy, range)));
        let named =
            copies.filter_map(|(piece, region)| Some((map.code.names.get(&piece.start)?.clone(), piece, region)));
        let named: Vec<_> = named.collect();
        drop(map);
        for ((name, bias), piece, region) in named {
            let Some(file) = open(&name) else { continue };
            self.restore_code(&piece)?;
            let mut bytes = vec![0; if keeps_bytes { piece.len() } else { 0 }];
            guest::read(piece.start, &mut bytes)?;
            let (place, protection) = ((&file, piece.start.wrapping_add(bias) as u64), region.protection);
            host_call(|| {
                host::map(piece.clone(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, Some(place), self.key)?;
                let written = guest::write(piece.start, &bytes);
                host::protect(piece.clone(), host_protection(protection, false, false)?, self.key).and(written)
            })?;
            self.map.lock().code.copied.remove(piece);
        }
        Ok(())
    }
}

impl Code {
    /// Whether a copy has replaced the file's page at `address`.
    pub(in crate::memory) fn is_copy(&self, address: usize) -> bool {
        self.copied.contains(&address)
    }
}
