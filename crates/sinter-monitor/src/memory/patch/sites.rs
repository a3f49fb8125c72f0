//! Sends syscall sites that trap often straight to the gate.

use alloc::sync::Arc;

use linux_raw_sys::general::{__NR_rt_sigreturn, PROT_WRITE};
use sinter_machine::context::Registers;
use sinter_machine::sys::memory as host;
use sinter_machine::{guest, strict};
use sinter_patch::{JUMP_LEN, LOOKAHEAD, Patch};

use super::{Code, Purpose, covered, is_private_code, pages_of};
use crate::abi::errno::EFAULT;
use crate::abi::{PAGE_SIZE, Result};
use crate::memory::Memory;
use crate::sched::host_call;

/// A patch costs about as much as this many traps.
const HOT: u32 = 16;
/// So many traps by branches to a displaced instruction have it put back.
const HOT_BRANCH: u32 = 256;
/// The most addresses whose traps are counted.
const MAX_COUNTED: usize = 8192;
const SYSCALL_LEN: usize = 2;

impl Code {
    /// Counts a trap at `address`, and says whether it is the one that exhausts the patience.
    fn loses_patience(&mut self, address: usize, patience: u32) -> bool {
        if self.patience.len() >= MAX_COUNTED {
            self.patience.clear();
        }
        let left = self.patience.entry(address).or_insert(patience);
        core::mem::replace(left, left.saturating_sub(1)) == 1
    }
}

impl Memory {
    /// Counts the syscall that has just trapped, and patches its site once that is hot.
    pub fn note_trapped_syscall(&self, registers: &Registers) {
        let site = (registers.rip as usize).wrapping_sub(SYSCALL_LEN);
        // Unwinders know a signal frame by the bytes of this call.
        if registers.rax != u64::from(__NR_rt_sigreturn) && self.map.lock().code.loses_patience(site, HOT) {
            let _turn = self.layout.turn.lock();
            // A site that cannot be patched goes on trapping, which is only slower.
            let _ = self.patch_site(site, JUMP_LEN);
        }
    }

    /// Counts a branch that has trapped on an old boundary of `patch`.
    ///
    /// If those are frequent, the site gets a patch that leaves their target in place. Failing that it takes turns at
    /// being patched and not, for the same number of traps, which costs at most twice what the better choice would.
    pub(super) fn note_branch(&self, patch: &Arc<Patch>, boundary: usize) {
        if !self.map.lock().code.loses_patience(boundary, HOT_BRANCH) {
            return;
        }
        let (_turn, site) = (self.layout.turn.lock(), patch.site() as usize);
        self.map.lock().code.pages.wanted.remove(&site);
        if self.restore_code(&covered(patch)).and_then(|()| self.patch_site(site, boundary - site)).is_err() {
            self.map.lock().code.patience.insert(site, HOT_BRANCH);
        }
    }

    fn patch_site(&self, site: usize, keep: usize) -> Result<()> {
        let purpose = Purpose::Syscall { keep };
        if strict::is_enabled() {
            // Code changes only while it cannot run, a page at a time.
            self.withdraw(&pages_of(&(site..site + 1)))?;
            let mut code = self.code_at(site, is_private_code);
            code.truncate(PAGE_SIZE - site % PAGE_SIZE);
            let patch = self.patch_for(site, purpose, &code)?;
            self.map.lock().code.pages.wanted.insert(site, (patch, purpose));
            return Ok(());
        }
        // Code that the guest can write could change under the stub.
        let mut code = self.code_at(site, |region| is_private_code(region) && region.protection & PROT_WRITE == 0);
        if let Some((next, _)) = self.map.lock().code.applied_in(&(site..site + LOOKAHEAD)).first() {
            code.truncate(covered(next).start.saturating_sub(site));
        }
        let patch = self.patch_for(site, purpose, &code)?;
        self.while_writable(&patch, || {
            self.map.lock().code.applied.insert(site, (patch.clone(), purpose));
            patch.stages()[1..].iter().try_for_each(|stage| write_stage(site, stage))
        })
    }

    /// Puts the original bytes back. The stub stays, since a thread may be waiting in it.
    pub(super) fn undo(&self, patch: &Patch) -> Result<()> {
        let site = patch.site() as usize;
        self.while_writable(patch, || {
            match patch.stages()[..3].iter().rev().try_for_each(|stage| write_stage(site, stage)) {
                // The file has been cut short, and the page has gone with it.
                Ok(()) | Err(EFAULT) => {}
                Err(errno) => return Err(errno),
            }
            let code = &mut self.map.lock().code;
            code.applied.remove(&site);
            code.generation += 1;
            Ok(())
        })
    }

    fn while_writable(&self, patch: &Patch, write: impl FnOnce() -> Result<()>) -> Result<()> {
        let pieces = self.map.lock().pieces(&pages_of(&covered(patch)));
        let protect = |extra| {
            pieces
                .iter()
                .try_for_each(|(piece, region)| host::protect(piece.clone(), region.protection | extra, self.key))
        };
        host_call(|| protect(PROT_WRITE).and_then(|()| write()).and(protect(0)))
    }
}

fn write_stage(site: usize, bytes: &[u8]) -> Result<()> {
    guest::write(site, bytes).and_then(|()| host::synchronize_threads())
}
