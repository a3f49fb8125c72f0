//! Decides what a jump displaces, and where its stub may lie.
//!
//! Only bytes from the site onward are used: what comes before cannot be decoded with certainty.

use alloc::vec::Vec;
use core::ops::Range;

use crate::decode::{Instruction, Kind};
use crate::inspect::{self, OVERLAP};
use crate::layout::MAX_LEN;
use crate::reach::{Rule, Traps, next_displacement};
use crate::stub::Stub;
use crate::{INT3, Patch, Refusal};

/// The length of `jmp rel32`.
pub const JUMP_LEN: usize = 5;

/// No plan looks at more bytes than this.
pub const LOOKAHEAD: usize = JUMP_LEN - 1 + MAX_LEN + OVERLAP;

/// How many addresses [`Plan::place_in`] tries. Nearly always the first will do.
const ATTEMPTS: usize = 8;

/// The step between them, which changes the two low bytes of every displacement.
const STRIDE: u64 = 0x101;

/// A way to replace the code at a site with a jump to a stub, whose address is still open.
#[derive(Clone, Debug)]
pub struct Plan {
    site: u64,
    /// How many bytes the plan covers.
    len: usize,
    /// The covered bytes, and up to [`OVERLAP`] after them.
    original: Vec<u8>,
    rules: [Rule; 4],
    stub: Stub,
    entry: Entry,
}

/// What is written at the site.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Entry {
    /// The jump, and nothing else.
    Jump,
    /// The jump, then `int3` to the end of the last displaced instruction.
    JumpOverAll,
    /// Only `int3`.
    Trap,
}

impl Plan {
    /// Plans to send the `syscall` at the start of `code`, which lies at `site`, to the gate.
    ///
    /// `code` should be [`LOOKAHEAD`] bytes long, but has to end where the mapping ends or where the bytes that
    /// another patch covers begin.
    ///
    /// The stub jumps to the gate with the address to resume at in `rcx`. It changes `r11`, and nothing else. Resuming
    /// two bytes before that address makes the call again.
    pub fn for_syscall(code: &[u8], site: u64) -> Result<Self, Refusal> {
        Self::for_syscall_keeping(code, site, JUMP_LEN)
    }

    /// Like [`Self::for_syscall`], but instructions that begin `keep` or more bytes into `code` stay where they are.
    ///
    /// Their bytes double as the top of the jump's displacement, so a branch to them does not trap. The price is that
    /// few addresses are left for the stub: 256 in a row, when only the `syscall` is displaced.
    pub fn for_syscall_keeping(code: &[u8], site: u64, keep: usize) -> Result<Self, Refusal> {
        match Instruction::decode(code, site) {
            Ok(Instruction { kind: Kind::Syscall, .. }) => Self::new(code, site, keep.clamp(1, JUMP_LEN)),
            _ => Err(Refusal::NotSyscall),
        }
    }

    /// Plans to move the instruction at the start of `code`, which a sequence begins in, and to leave none of its
    /// bytes behind. `code` is as for [`Self::for_syscall`]. No thread may run the site while it is written.
    ///
    /// The stub may trap on purpose: see [`Patch::past_fence`].
    pub fn for_hazard(code: &[u8], site: u64) -> Result<Self, Refusal> {
        let plan = Self::new(code, site, JUMP_LEN)?;
        Ok(Self { entry: Entry::JumpOverAll, ..plan })
    }

    /// Plans a stub for just the instruction at the start of `code`, with no jump to it: the site is filled with
    /// `int3`. This serves where [`Self::for_hazard`] does not, and to run one instruction away from its page.
    pub fn for_step(code: &[u8], site: u64) -> Result<Self, Refusal> {
        let (instruction, mut stub) = (Instruction::decode(code, site)?, Stub::default());
        stub.displace(&instruction)?;
        stub.finish(instruction.end());
        let (len, original) = (instruction.bytes.len(), instruction.bytes.to_vec());
        Ok(Self { site, len, original, rules: [Rule::Free; 4], stub, entry: Entry::Trap })
    }

    fn new(code: &[u8], site: u64, keep: usize) -> Result<Self, Refusal> {
        if code.len() < JUMP_LEN || site.checked_add(LOOKAHEAD as u64).is_none() {
            return Err(Refusal::Truncated);
        }
        let (mut stub, mut rules) = (Stub::default(), [Rule::Free; 4]);
        let (mut moved, mut flow_ended) = (0, false);
        while moved < keep {
            let next = Instruction::decode(&code[moved..], site + moved as u64);
            if flow_ended && !next.is_ok_and(|next| next.is_padding()) {
                break;
            }
            let next = next?;
            stub.displace(&next)?;
            if moved > 0 {
                rules[moved - 1] = Rule::Trap;
            }
            moved += next.bytes.len();
            flow_ended |= next.ends_flow();
        }
        for offset in moved..JUMP_LEN {
            rules[offset - 1] = Rule::Keep(code[offset]);
        }
        stub.finish(site + moved as u64);
        if stub.branches_into(&(site..site + moved as u64)) {
            return Err(Refusal::SplitInstruction);
        }
        let len = moved.max(JUMP_LEN);
        Ok(Self {
            site,
            len,
            original: code[..code.len().min(len + OVERLAP)].to_vec(),
            rules,
            stub,
            entry: Entry::Jump,
        })
    }

    /// The bytes that the patch replaces or relies on. No other patch may overlap them.
    pub fn covered(&self) -> Range<u64> {
        self.site..self.site + self.len as u64
    }

    /// Where the displaced instructions begin, the site first.
    pub fn boundaries(&self) -> impl Iterator<Item = u64> {
        self.stub.displaced()
    }

    /// The size of the stub in bytes.
    pub fn stub_len(&self) -> usize {
        self.stub.len()
    }

    /// The first address at or after `from` that the stub can have.
    pub fn next_stub(&self, from: u64, traps: Traps) -> Option<u64> {
        let (reach, base) = (self.stub.reach(), i128::from(self.site) + JUMP_LEN as i128);
        let least = (i128::from(from).max(*reach.start()) - base).max(i32::MIN.into());
        let address = base + i128::from(next_displacement(&self.rules, traps, least.try_into().ok()?)?);
        reach.contains(&address).then_some(address as u64)
    }

    /// The patch with its stub at `address`.
    pub fn place(&self, address: u64, gate: u64) -> Result<Patch, Refusal> {
        if self.next_stub(address, Traps::Any) != Some(address) {
            return Err(Refusal::BadAddress);
        }
        let (code, jump) = (self.stub.link(address, gate)?, self.site_bytes(address)?);
        let original = self.original.clone();
        Ok(Patch { covered: self.covered(), original, jump, address, code, stub: self.stub.clone() })
    }

    fn site_bytes(&self, stub: u64) -> Result<Vec<u8>, Refusal> {
        let len = if self.entry == Entry::Jump { JUMP_LEN } else { self.len };
        let mut text = self.original.clone();
        text.truncate(len + OVERLAP);
        text[..len].fill(INT3);
        if self.entry != Entry::Trap {
            let displacement = stub.wrapping_sub(self.site + JUMP_LEN as u64) as u32;
            text[0] = 0xe9;
            text[1..JUMP_LEN].copy_from_slice(&displacement.to_le_bytes());
        }
        if !inspect::is_clean(&text) || (text.len() < len + OVERLAP && inspect::is_open_ended(&text)) {
            return Err(Refusal::Forbidden);
        }
        text.truncate(len);
        Ok(text)
    }

    /// The patch with its stub as low in `free` as it can be.
    pub fn place_in(&self, free: Range<u64>, traps: Traps, gate: u64) -> Option<Patch> {
        let last = free.end.checked_sub(self.stub_len() as u64)?;
        core::iter::successors(self.next_stub(free.start, traps), |at| self.next_stub(at.checked_add(STRIDE)?, traps))
            .take_while(|&address| address <= last)
            .take(ATTEMPTS)
            .find_map(|address| self.place(address, gate).ok())
    }
}
