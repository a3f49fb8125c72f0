//! What a stub holds in place of an instruction that has a sequence inside it, wherever it lies.

use crate::INT3;
use crate::inspect::{self, Hazard, SEQUENCE_LEN};
use crate::layout::{operand_len, prefix_len};

/// How an instruction is made harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    /// It loads a constant into a register: these two instructions load the complement and invert it.
    Invert([u8; 10], [u8; 3]),
    /// It is WRGSBASE, which becomes the invalid opcode that it is on older CPUs.
    Undefine,
    /// It is copied, and followed by `int3`s. Whoever runs it, or the sequence inside it, traps before the new rights
    /// can be used, and the monitor takes them away again.
    Fence,
}

/// The remedy for `bytes`, one instruction with at least one sequence in it.
pub(crate) fn remedy(bytes: &[u8]) -> Option<Remedy> {
    if Hazard::at(&bytes[prefix_len(bytes)..]) == Some(Hazard::Wrgsbase) {
        return Some(Remedy::Undefine);
    }
    let fence = || inspect::hazards(bytes).all(|(offset, hazard)| is_fenced(bytes, offset, hazard));
    invert(bytes).or_else(|| fence().then_some(Remedy::Fence))
}

fn invert(bytes: &[u8]) -> Option<Remedy> {
    let (rex, body) = match bytes {
        [rex @ 0x40..=0x4f, body @ ..] => (*rex, body),
        _ => (0x40, bytes),
    };
    let (register, value) = match *body {
        [0xc7, modrm @ 0xc0..=0xc7, a, b, c, d] if rex & 8 != 0 => (modrm & 7, i32::from_le_bytes([a, b, c, d]) as u64),
        [opcode @ 0xb8..=0xbf, a, b, c, d] => (opcode & 7, u32::from_le_bytes([a, b, c, d]).into()),
        [opcode @ 0xb8..=0xbf, ref value @ ..] => (opcode & 7, u64::from_le_bytes(value.try_into().ok()?)),
        _ => return None,
    };
    let wide = 0x48 | rex & 1;
    let mut load = [wide, 0xb8 | register, 0, 0, 0, 0, 0, 0, 0, 0];
    load[2..].copy_from_slice(&(!value).to_le_bytes());
    let is_stack_pointer = (wide, register) == (0x48, 4);
    (inspect::is_clean(&load) && !is_stack_pointer).then_some(Remedy::Invert(load, [wide, 0xf7, 0xd0 | register]))
}

/// Whether a jump to the sequence at `offset`, or to a prefix of it, is sure to end in the `int3`s after `bytes`
/// with no memory touched on the way.
fn is_fenced(bytes: &[u8], offset: usize, hazard: Hazard) -> bool {
    let mut prefixes = bytes[..offset].iter().rev().take_while(|&&byte| prefix_len(&[byte]) == 1);
    let len = match hazard {
        Hazard::Wrgsbase => return prefixes.all(|&prefix| prefix != 0xf3),
        // In 32-bit mode, which any program can enter, this prefix changes the length.
        _ if prefixes.any(|&prefix| prefix == 0x67) => return false,
        Hazard::Wrpkru => SEQUENCE_LEN,
        Hazard::Xrstor => 2 + operand_len(bytes[offset + 2], bytes.get(offset + 3).copied().unwrap_or(INT3)),
    };
    match bytes.get(offset + len..) {
        None | Some([]) => true,
        Some(&[opcode]) => only_changes_registers(opcode),
        Some(_) => false,
    }
}

/// Whether `opcode`, followed by `int3` bytes, neither branches nor touches memory, in 64-bit and 32-bit mode.
fn only_changes_registers(opcode: u8) -> bool {
    matches!(opcode, 0x00..=0x3f if opcode & 7 < 6)
        || matches!(opcode, 0x40..=0x4f | 0x80 | 0x81 | 0x83..=0x8b | 0x90..=0x99 | 0xb0..=0xbf | INT3 | 0xff)
}
