//! Where the parts of an instruction lie, after the opcode maps in volume 2 of Intel's manual.
//!
//! Moving code takes lengths and not meanings, and lengths follow a few rules that hold for new vector instructions
//! too. A full decoder would add its tables and its start-up time to every pod.

use crate::Refusal;

/// The longest instruction that a CPU accepts.
pub(crate) const MAX_LEN: usize = 15;

/// The parts of one instruction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    /// How many legacy and REX prefixes it begins with.
    pub prefixes: usize,
    /// The offset of its ModRM byte.
    pub modrm: Option<usize>,
    pub len: usize,
}

/// What follows an opcode: whether a ModRM byte does, and how many bytes of immediate.
type Operands = (bool, usize);

impl Layout {
    /// The layout of the instruction that `code` begins with.
    pub fn of(code: &[u8]) -> Result<Self, Refusal> {
        let mut padded = [0; 2 * MAX_LEN];
        let given = code.len().min(MAX_LEN);
        padded[..given].copy_from_slice(&code[..given]);
        let (prefixes, body) = padded.split_at(prefix_len(&padded));
        let (opcode_len, operands) = match *body {
            [0x0f, 0x38, ..] => (3, Some((true, 0))),
            [0x0f, 0x3a, ..] => (3, Some((true, 1))),
            [0x0f, opcode, ..] => (2, two_byte(opcode, prefixes)),
            [0xc5, _, opcode, ..] => (3, vector(1, opcode)),
            [0xc4, map, _, opcode, ..] => (4, vector(map & 0x1f, opcode)),
            [0x62, map, fixed, _, opcode, ..] => (5, vector(map & 0x0f, opcode).filter(|_| fixed & 4 != 0)),
            _ => (1, one_byte(body[0], body[1], prefixes)),
        };
        let after_opcode = prefixes.len() + opcode_len;
        let (has_modrm, immediate) =
            operands.ok_or(if after_opcode > code.len() { Refusal::Truncated } else { Refusal::Unknown })?;
        let operand = if has_modrm { operand_len(body[opcode_len], body[opcode_len + 1]) } else { 0 };
        match after_opcode + operand + immediate {
            len if len > MAX_LEN => Err(Refusal::Unknown),
            len if len > code.len() => Err(Refusal::Truncated),
            len => Ok(Self { prefixes: prefixes.len(), modrm: has_modrm.then_some(after_opcode), len }),
        }
    }
}

/// How many legacy and REX prefixes `bytes` begins with.
pub(crate) fn prefix_len(bytes: &[u8]) -> usize {
    let is_prefix =
        |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    bytes.iter().take_while(is_prefix).count()
}

/// Whether `prefixes` ask for 16-bit operands. REX.W overrides them, if it comes last.
pub(crate) fn is_narrow(prefixes: &[u8]) -> bool {
    prefixes.contains(&0x66) && !is_wide(prefixes)
}

fn is_wide(prefixes: &[u8]) -> bool {
    matches!(prefixes.last(), Some(0x48..=0x4f))
}

/// The length of an operand, from its ModRM byte to the end of its displacement.
pub(crate) fn operand_len(modrm: u8, sib: u8) -> usize {
    let has_sib = modrm & 7 == 4 && modrm < 0xc0;
    let base = if has_sib { sib & 7 } else { modrm & 7 };
    let displacement = match (modrm >> 6, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    1 + usize::from(has_sib) + displacement
}

fn one_byte(opcode: u8, modrm: u8, prefixes: &[u8]) -> Option<Operands> {
    let word = if is_narrow(prefixes) { 2 } else { 4 };
    let group = modrm >> 3 & 7;
    Some(match opcode {
        0x00..=0x3f => [(true, 0), (true, 0), (true, 0), (true, 0), (false, 1), (false, word)]
            .get(usize::from(opcode & 7))
            .copied()?,
        0x60 | 0x61 | 0x82 | 0x9a | 0xce | 0xd4..=0xd6 | 0xea => return None,
        0x8f if group != 0 => return None,
        0xc6 | 0xc7 if group != 0 && modrm != 0xf8 => return None,
        0xfe if group > 1 => return None,
        0xff if group == 7 => return None,
        0xf6 if group < 2 => (true, 1),
        0xf7 if group < 2 => (true, word),
        0x63 | 0x84..=0x8f | 0xd0..=0xd3 | 0xd8..=0xdf | 0xf6 | 0xf7 | 0xfe | 0xff => (true, 0),
        0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 | 0xc6 => (true, 1),
        0x69 | 0x81 | 0xc7 => (true, word),
        0x6a | 0x70..=0x7f | 0xa8 | 0xb0..=0xb7 | 0xcd | 0xe0..=0xe7 | 0xeb => (false, 1),
        0xb8..=0xbf if is_wide(prefixes) => (false, 8),
        0x68 | 0xa9 | 0xb8..=0xbf => (false, word),
        0xa0..=0xa3 => (false, if prefixes.contains(&0x67) { 4 } else { 8 }),
        0xc2 | 0xca => (false, 2),
        0xc8 => (false, 3),
        0xe8 | 0xe9 => (false, 4),
        _ => (false, 0),
    })
}

fn two_byte(opcode: u8, prefixes: &[u8]) -> Option<Operands> {
    Some(match opcode {
        0x04 | 0x0a | 0x0c | 0x20..=0x27 | 0x36 | 0x39 | 0x3b..=0x3f | 0x7a | 0x7b => return None,
        0x05..=0x0b | 0x0e | 0x30..=0x37 | 0x77 | 0xa0..=0xa2 | 0xa8..=0xaa | 0xc8..=0xcf => (false, 0),
        0x80..=0x8f => (false, 4),
        0x0f | 0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6 => (true, 1),
        0x78 if prefixes.contains(&0x66) || prefixes.contains(&0xf2) => (true, 2),
        _ => (true, 0),
    })
}

/// An instruction with a VEX or EVEX prefix.
fn vector(map: u8, opcode: u8) -> Option<Operands> {
    match (map, opcode) {
        (1, 0x77) => Some((false, 0)),
        (1, 0x70..=0x73 | 0xc2 | 0xc4..=0xc6) | (3, _) => Some((true, 1)),
        (1 | 2 | 5 | 6, _) => Some((true, 0)),
        _ => None,
    }
}
