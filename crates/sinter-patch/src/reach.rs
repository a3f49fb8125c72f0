//! Which displacements the jump to a stub may have.

use crate::INT3;

/// One-byte opcodes that are invalid in 64-bit mode. They raise SIGILL with `rip` on the byte itself.
const INVALID: [u8; 14] = [0x06, 0x07, 0x0e, 0x16, 0x17, 0x1e, 0x1f, 0x27, 0x2f, 0x37, 0x3f, 0x60, 0x61, 0xce];

/// Which opcodes may stand on an old instruction boundary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traps {
    /// Only `int3`, which no future CPU will give another meaning.
    Int3,
    /// Invalid opcodes too. As the top byte of a displacement, `int3` leads 800 MiB down, which is below zero for a
    /// program at a low fixed address.
    Any,
}

/// What one byte of the displacement has to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// Anything.
    Free,
    /// A trap, because an instruction began here.
    Trap,
    /// What is there already, because it may be data or the entry of another function.
    Keep(u8),
}

impl Rule {
    fn allows(self, byte: u8, traps: Traps) -> bool {
        match self {
            Self::Free => true,
            Self::Trap => byte == INT3 || (traps == Traps::Any && INVALID.contains(&byte)),
            Self::Keep(kept) => byte == kept,
        }
    }
}

/// The least displacement, not below `from`, whose little-endian bytes follow `rules`.
pub(crate) fn next_displacement(rules: &[Rule; 4], traps: Traps, from: i32) -> Option<i32> {
    // With the sign bit flipped, displacements sort as their bytes do.
    let mut digits = (from ^ i32::MIN).to_le_bytes();
    let least = |place: usize, floor: u8| {
        let sign = if place == 3 { 0x80 } else { 0 };
        (floor..=u8::MAX).find(|digit| rules[place].allows(digit ^ sign, traps))
    };
    let Some(wrong) = (0..4).rfind(|&place| least(place, digits[place]) != Some(digits[place])) else {
        return Some(from);
    };
    let (raised, digit) = (wrong..4).find_map(|place| Some((place, least(place, digits[place].checked_add(1)?)?)))?;
    digits[raised] = digit;
    for (place, digit) in digits.iter_mut().enumerate().take(raised) {
        *digit = least(place, 0)?;
    }
    Some(i32::from_le_bytes(digits) ^ i32::MIN)
}
