//! Finds the byte sequences with which code could lift its protection keys or move the monitor's GS base.
//!
//! A jump may land on any byte, so instruction boundaries play no part. Each sequence is three bytes long, whatever
//! prefixes come before it: to inspect across a page boundary, include [`OVERLAP`] bytes of each executable neighbour.
//! XRSTORS is not among them, because it faults outside the kernel.

/// The length of every sequence.
pub const SEQUENCE_LEN: usize = 3;

/// How far a sequence can reach into a neighbouring page.
pub const OVERLAP: usize = SEQUENCE_LEN - 1;

/// What a sequence does when it is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    /// `0f 01 ef` sets the key rights.
    Wrpkru,
    /// `0f ae /5` with a memory operand can load the key rights.
    Xrstor,
    /// `0f ae /3` with a register operand sets the GS base, after an `f3` prefix.
    Wrgsbase,
}

impl Hazard {
    /// The sequence that `bytes` begins with, if any.
    pub fn at(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x0f, 0x01, 0xef, ..] => Some(Self::Wrpkru),
            [0x0f, 0xae, 0x28..=0x2f | 0x68..=0x6f | 0xa8..=0xaf, ..] => Some(Self::Xrstor),
            [0x0f, 0xae, 0xd8..=0xdf, ..] => Some(Self::Wrgsbase),
            _ => None,
        }
    }
}

/// Every sequence in `code`, with its offset, in order.
pub fn hazards(code: &[u8]) -> impl Iterator<Item = (usize, Hazard)> {
    const BLOCK: usize = 64;
    (0..code.len())
        .step_by(BLOCK)
        .filter(|&start| code[start..].first_chunk::<{ BLOCK + 1 }>().is_none_or(may_begin_sequence))
        .flat_map(|start| start..code.len().min(start + BLOCK))
        .filter_map(|offset| Some((offset, Hazard::at(&code[offset..])?)))
}

/// Looks for the first two bytes of a sequence, without branches so that it compiles to vector code.
fn may_begin_sequence<const N: usize>(block: &[u8; N]) -> bool {
    let pairs = block.iter().zip(&block[1..]);
    pairs.fold(false, |found, (&first, &second)| found | ((first == 0x0f) & ((second == 0x01) | (second == 0xae))))
}

/// Whether `code` holds no sequence.
pub fn is_clean(code: &[u8]) -> bool {
    hazards(code).next().is_none()
}

/// Whether bytes that follow `code` could complete a sequence.
pub fn is_open_ended(code: &[u8]) -> bool {
    matches!(code, [.., 0x0f] | [.., 0x0f, 0x01 | 0xae])
}
