//! Finds the instruction that a sequence begins in, without symbols or unwind tables.
//!
//! Code that runs through the sequence from further up passes through one of any 15 neighbouring offsets. Decodings
//! from all of them soon fall into step or meet an invalid opcode, so nearly always just one is left.

use alloc::vec;

use crate::decode::{Instruction, Kind};
use crate::layout::MAX_LEN;

/// How many bytes on either side of a sequence [`locate`] can use.
pub const CONTEXT: usize = 256;

/// What a sequence is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// If it is ever run, then as part of the instruction at this offset.
    Instruction(usize),
    /// No reading of the bytes around it makes sense as code.
    Data,
    /// Several readings make sense. A later `entry` may settle it.
    Ambiguous,
}

/// Says what the byte of `code` at `offset` is part of. `entry` is an offset at which a thread is about to run.
pub fn locate(code: &[u8], offset: usize, entry: Option<usize>) -> Location {
    if let Some(start) = entry.and_then(|entry| straight_run(code, entry).find(|run| run.contains(&offset))) {
        return Location::Instruction(start.start);
    }
    let first = offset.saturating_sub(CONTEXT);
    let mut reached = vec![false; offset - first + MAX_LEN + 1];
    let mut horizon = first;
    let mut found = Location::Data;
    for start in first..=offset {
        if start >= horizon {
            // Every decoding has failed, so this was data, and code may begin anywhere after it.
            reached[start - first..][..MAX_LEN].fill(true);
            horizon = start + MAX_LEN;
        }
        let Some(instruction) = decode(code, start).filter(|_| reached[start - first]) else { continue };
        let end = start + instruction.bytes.len();
        reached[end - first] = true;
        horizon = horizon.max(end + 1);
        if end > offset && runs_on(code, start) {
            if found != Location::Data {
                return Location::Ambiguous;
            }
            found = Location::Instruction(start);
        }
    }
    found
}

fn decode(code: &[u8], offset: usize) -> Option<Instruction<'_>> {
    Instruction::decode(code.get(offset..)?, offset as u64).ok()
}

/// Whether what follows `instruction` is sure to be code. A call may never return.
fn falls_through(instruction: &Instruction) -> bool {
    !instruction.ends_flow() && !matches!(instruction.kind, Kind::Call { .. } | Kind::IndirectCall { .. })
}

/// The instructions that are sure to follow one at `entry`.
fn straight_run(code: &[u8], entry: usize) -> impl Iterator<Item = core::ops::Range<usize>> {
    let next = |last: &Instruction| decode(code, last.end() as usize).filter(|_| falls_through(last));
    core::iter::successors(decode(code, entry), next).map(|found| found.address as usize..found.end() as usize)
}

/// Whether code at `start` could run for a while without meeting an invalid opcode.
fn runs_on(code: &[u8], start: usize) -> bool {
    let limit = code.len().saturating_sub(MAX_LEN).min(start + CONTEXT / 4);
    let mut offset = start;
    while offset < limit {
        match decode(code, offset) {
            Some(instruction) if falls_through(&instruction) => offset = instruction.end() as usize,
            last => return last.is_some(),
        }
    }
    true
}
