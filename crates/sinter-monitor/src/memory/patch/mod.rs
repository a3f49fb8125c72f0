//! Changes to a guest's code: jumps to the gate from hot syscall sites, and what strict isolation needs.
//!
//! Everything here changes only with the layout's turn held. The record is part of the guest's map, so a fork's child
//! inherits it along with the pages.

mod copies;
mod files;
mod originals;
mod rewrite;
mod sites;
mod strict;
mod stubs;

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use linux_raw_sys::general::{PROT_EXEC, SIGILL, SIGSEGV, SIGTRAP};
use rangemap::{RangeMap, RangeSet};
use serde::{Deserialize, Serialize};
use sinter_machine::context::{Registers, Trap};
use sinter_patch::{LOOKAHEAD, Patch};

pub use self::files::{CodeFile, FileName};
pub(super) use self::strict::host_protection;
use super::{Memory, Region, page_down};
use crate::abi::{PAGE_SIZE, Result};

/// The CPU's exception number for `int3`.
const BREAKPOINT: u64 = 3;

/// Why an instruction has a stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Purpose {
    /// It is a `syscall`. Instructions that begin this many bytes after it, or more, stay in place.
    Syscall { keep: usize },
    /// It could lift the guest's keys.
    Hazard,
    /// It has to run while its page cannot, or no jump can replace it.
    Step,
}

/// The record of what has been done to one guest's code.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Code {
    /// The patches that are in the guest's pages now, by site.
    #[serde(with = "copies")]
    applied: BTreeMap<usize, (Arc<Patch>, Purpose)>,
    /// For a site or an old boundary, how many more traps it takes until something is done. 0 stands for never.
    patience: BTreeMap<usize, u32>,
    /// Counts the changes that can make another thread trap for no fault of its own.
    generation: u64,
    pub(super) stubs: stubs::Stubs,
    /// The files that were mapped as code under strict isolation, with what to add to an address to get its offset.
    #[serde(with = "crate::abi::ranges::map")]
    names: RangeMap<usize, (FileName, usize)>,
    /// The pages of files that a copy has replaced, published or not.
    #[serde(with = "crate::abi::ranges::set")]
    copied: RangeSet<usize>,
    #[serde(skip)]
    pages: strict::Pages,
}

/// What a thread remembers between traps.
#[derive(Debug, Default)]
pub struct TrapHistory {
    generation: u64,
}

fn covered(patch: &Patch) -> Range<usize> {
    patch.covered().start as usize..patch.covered().end as usize
}

/// The whole pages that `range` touches.
fn pages_of(range: &Range<usize>) -> Range<usize> {
    page_down(range.start)..page_down(range.end - 1) + PAGE_SIZE
}

fn is_private_code(region: &Region) -> bool {
    region.protection & PROT_EXEC != 0 && region.shared.is_none()
}

impl Code {
    /// The applied patches that cover any of `range`.
    fn applied_in(&self, range: &Range<usize>) -> Vec<(Arc<Patch>, Purpose)> {
        let near = self.applied.range(range.start.saturating_sub(LOOKAHEAD)..range.end.max(range.start));
        near.map(|(_, entry)| entry).filter(|(patch, _)| covered(patch).end > range.start).cloned().collect()
    }

    /// The applied patch that has displaced an instruction from `address`, and where that is now.
    fn moved(&self, address: usize) -> Option<(&(Arc<Patch>, Purpose), u64)> {
        let (_, entry) = self.applied.range(..=address).next_back()?;
        Some((entry, entry.0.moved(address as u64)?))
    }
}

impl Memory {
    /// If `registers` are in a stub, makes them what they would be in the original code, for the guest to see.
    pub fn leave_stub(&self, registers: &mut Registers) {
        let map = self.map.lock();
        let Some(origin) = map.code.stubs.at(registers.rip).and_then(|patch| patch.origin(registers.rip)) else {
            return;
        };
        registers.rip = origin.address;
        registers.rsp = registers.rsp.wrapping_add(origin.pushed.into());
        if origin.sets_rcx {
            registers.rcx = origin.address;
        }
    }

    /// If `registers` are at a displaced instruction, moves them to its copy. That saves a trap.
    pub fn enter_stub(&self, registers: &mut Registers) {
        if let Some((_, copy)) = self.map.lock().code.moved(registers.rip as usize) {
            registers.rip = copy;
        }
    }

    /// Deals with a trap that the monitor's changes to the code have caused, and says whether this was one. If not,
    /// `trap` is for the guest to see. An error says why strict isolation cannot run the instruction.
    pub fn absorb_trap(
        &self,
        registers: &mut Registers,
        trap: &mut Trap,
        history: &mut TrapHistory,
    ) -> core::result::Result<bool, String> {
        let absorbed = match trap.signal {
            SIGTRAP if trap.number == BREAKPOINT => self.redirect(registers, registers.rip.wrapping_sub(1), history),
            SIGILL if self.rewind_to_wrgsbase(registers) => return Err("it sets the GS base".into()),
            SIGILL => self.redirect(registers, registers.rip, history),
            SIGSEGV if sinter_machine::strict::is_enabled() => self.flip(registers, trap, history)?,
            _ => false,
        };
        if !absorbed && trap.address as u64 == registers.rip {
            let mut seen = *registers;
            self.leave_stub(&mut seen);
            trap.address = seen.rip as usize;
        }
        Ok(absorbed)
    }

    /// Whether the thread is at what strict isolation has put in place of a WRGSBASE. It is then moved to the original.
    fn rewind_to_wrgsbase(&self, registers: &mut Registers) -> bool {
        let stub = self.map.lock().code.stubs.at(registers.rip).is_some_and(|it| it.is_wrgsbase(registers.rip));
        if stub {
            self.leave_stub(registers);
        }
        stub
    }

    /// Sends a thread that trapped on the byte at `address` to where it should go on, if the byte is the monitor's.
    fn redirect(&self, registers: &mut Registers, address: u64, history: &mut TrapHistory) -> bool {
        let map = self.map.lock();
        if let Some(next) = map.code.stubs.at(address).and_then(|patch| patch.past_fence(address)) {
            registers.rip = next;
        } else if let Some(((patch, purpose), copy)) = map.code.moved(address as usize) {
            let (patch, is_syscall) = (patch.clone(), matches!(purpose, Purpose::Syscall { .. }));
            drop(map);
            registers.rip = copy;
            if is_syscall && address != patch.site() {
                self.note_branch(&patch, address as usize);
            }
        } else if map.code.stubs.ever_displaced(address as usize) && history.catch_up(&map.code) {
            // The patch may have been undone since the trap.
            registers.rip = address;
        } else {
            return false;
        }
        true
    }

    /// Gives `range` the guest's own bytes back, before its mapping, protection or contents change.
    pub(super) fn restore_code(&self, range: &Range<usize>) -> Result<()> {
        if sinter_machine::strict::is_enabled() {
            self.withdraw(range)?;
        } else {
            let patches = self.map.lock().code.applied_in(range);
            patches.iter().try_for_each(|(patch, _)| self.undo(patch))?;
        }
        self.map.lock().code.patience.extract_if(range.start..range.end.max(range.start), |_, _| true).for_each(drop);
        Ok(())
    }

    /// Gives all of the guest's code its own bytes back.
    pub fn restore_all_code(&self) -> Result<()> {
        let _turn = self.layout.turn.lock();
        self.withdraw_all().and_then(|()| self.restore_code(&(0..sinter_machine::window::USER_END)))
    }

    /// The bytes from `address` on that a plan may look at. They end where `is_usable` stops holding.
    fn code_at(&self, address: usize, is_usable: impl Fn(&Region) -> bool) -> Vec<u8> {
        let mut code = Vec::new();
        while code.len() < LOOKAHEAD {
            let next = address + code.len();
            let usable = self.region_at(next).is_some_and(|(_, region)| is_usable(&region));
            let length = (LOOKAHEAD - code.len()).min(PAGE_SIZE - next % PAGE_SIZE);
            if !usable || sinter_machine::guest::append(next, length, &mut code).is_err() {
                break;
            }
        }
        code
    }
}

impl TrapHistory {
    /// Whether the code has changed since the last call. If not, the thread's last trap met the code as it is now.
    fn catch_up(&mut self, code: &Code) -> bool {
        core::mem::replace(&mut self.generation, code.generation) != code.generation
    }
}
