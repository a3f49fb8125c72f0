//! A plan with its stub's address chosen: the bytes to write, and the map between the two copies of the code.

use alloc::vec::Vec;
use core::ops::Range;

use serde::{Deserialize, Serialize};

use crate::INT3;
use crate::inspect::Hazard;
use crate::layout::prefix_len;
use crate::stub::{Origin, Stub};

/// What to write at a site and in its stub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Patch {
    pub(crate) covered: Range<u64>,
    pub(crate) original: Vec<u8>,
    pub(crate) jump: Vec<u8>,
    pub(crate) address: u64,
    pub(crate) code: Vec<u8>,
    pub(crate) stub: Stub,
}

impl Patch {
    /// The address of the first displaced instruction.
    pub fn site(&self) -> u64 {
        self.covered.start
    }

    /// The bytes that the patch replaces or relies on. No other patch may overlap them.
    pub fn covered(&self) -> Range<u64> {
        self.covered.clone()
    }

    /// Where the stub lies.
    pub fn stub_range(&self) -> Range<u64> {
        self.address..self.address + self.code.len() as u64
    }

    /// The stub's code, to be written first.
    pub fn stub_bytes(&self) -> &[u8] {
        &self.code
    }

    /// The bytes at the site once it is patched.
    pub fn site_bytes(&self) -> &[u8] {
        &self.jump
    }

    /// The bytes that [`Self::site_bytes`] replace.
    pub fn replaced_bytes(&self) -> &[u8] {
        &self.original[..self.jump.len()]
    }

    /// Whether `code`, from the site onward, is what the patch was planned for.
    pub fn fits(&self, code: &[u8]) -> bool {
        code.starts_with(&self.original)
    }

    /// The bytes at the site from unpatched to patched, for code that other threads may be running.
    ///
    /// Write each in turn, and make all cores serialize between them. A thread that sees any mix of two neighbouring
    /// stages runs a whole old instruction, runs the whole jump, or traps on an old boundary. The reverse order
    /// undoes the patch.
    pub fn stages(&self) -> [Vec<u8>; 4] {
        let mut fenced = self.replaced_bytes().to_vec();
        for boundary in self.stub.displaced() {
            fenced[(boundary - self.site()) as usize] = INT3;
        }
        let mut headless = self.jump.clone();
        headless[0] = INT3;
        [self.replaced_bytes().to_vec(), fenced, headless, self.jump.clone()]
    }

    /// Where the instruction that began at `address` is now: for a thread that trapped there, or is to resume there.
    pub fn moved(&self, address: u64) -> Option<u64> {
        Some(self.address + self.stub.entry(address)? as u64)
    }

    /// Where to go on after a trap on the `int3` at `address`, if the stub has that one on purpose.
    ///
    /// It follows an instruction that may have changed the thread's key rights. The caller has to put them back.
    pub fn past_fence(&self, address: u64) -> Option<u64> {
        Some(self.address + self.stub.past_fence(address.checked_sub(self.address)?.try_into().ok()?)? as u64)
    }

    /// Whether the instruction at `address`, in the stub, is the invalid one that stands for a WRGSBASE.
    pub fn is_wrgsbase(&self, address: u64) -> bool {
        let original = self.origin(address).and_then(|origin| origin.address.checked_sub(self.site()));
        let original = original.and_then(|offset| self.original.get(offset as usize..));
        original.is_some_and(|bytes| bytes.get(prefix_len(bytes)..).and_then(Hazard::at) == Some(Hazard::Wrgsbase))
    }

    /// Where a thread whose `rip` is `address`, in the stub, would be without the patch.
    pub fn origin(&self, address: u64) -> Option<Origin> {
        self.stub.origin(address.checked_sub(self.address)?.try_into().ok()?)
    }
}
