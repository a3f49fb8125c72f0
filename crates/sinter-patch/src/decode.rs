//! One instruction, and what in it depends on its address.

use crate::layout::{Layout, is_narrow};
use crate::{INT3, Refusal};

/// What moving an instruction has to take care of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Nothing: the bytes mean the same anywhere.
    Plain,
    /// A memory operand at `target`, whose 32-bit displacement begins at byte `field`.
    Relative { field: usize, target: u64 },
    /// `jmp target`.
    Jump { target: u64 },
    /// A conditional jump. `condition` is the low half of its opcode.
    Branch { condition: u8, target: u64 },
    /// `call target`.
    Call { target: u64 },
    /// A call through the operand whose ModRM byte is at `modrm`, and which lies at `target` if it is relative.
    IndirectCall { modrm: usize, target: Option<u64> },
    /// `loop` and its kin, and `jrcxz`, which have no long form.
    Loop { target: u64 },
    /// `syscall`.
    Syscall,
    /// Far calls, `xbegin`, `sysenter`, and what has 16-bit or 32-bit instruction pointers.
    Immovable,
}

/// A decoded instruction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction<'a> {
    pub address: u64,
    pub bytes: &'a [u8],
    pub kind: Kind,
    /// The bytes after the prefixes.
    body: &'a [u8],
}

impl<'a> Instruction<'a> {
    /// Decodes the instruction at the start of `code`, which lies at `address`.
    pub fn decode(code: &'a [u8], address: u64) -> Result<Self, Refusal> {
        let layout = Layout::of(code)?;
        let end = address.checked_add(layout.len as u64).ok_or(Refusal::Truncated)?;
        let bytes = &code[..layout.len];
        Ok(Self { address, bytes, kind: classify(bytes, layout, end), body: &bytes[layout.prefixes..] })
    }

    /// The address of the next instruction.
    pub fn end(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }

    /// Whether what follows may be anything, another function or data: a return, a jump or a trap.
    pub fn ends_flow(&self) -> bool {
        match *self.body {
            [0xff, modrm, ..] => matches!(modrm >> 3 & 7, 4 | 5),
            [0xc2 | 0xc3 | 0xca | 0xcb | 0xcf | 0xe9 | 0xeb | 0xf4 | INT3, ..] | [0x0f, 0x0b | 0xb9 | 0xff, ..] => true,
            _ => false,
        }
    }

    /// Whether this is what assemblers and linkers put between functions.
    pub fn is_padding(&self) -> bool {
        matches!(self.bytes, [0x90 | INT3] | [0x66, 0x90]) || self.body.starts_with(&[0x0f, 0x1f])
    }
}

fn classify(bytes: &[u8], layout: Layout, end: u64) -> Kind {
    let (prefixes, body) = bytes.split_at(layout.prefixes);
    let short = |offset: u8| end.wrapping_add_signed((offset as i8).into());
    let near = |offset: [u8; 4]| end.wrapping_add_signed(i32::from_le_bytes(offset).into());
    let field = layout.modrm.filter(|&modrm| bytes[modrm] & 0xc7 == 0x05).map(|modrm| modrm + 1);
    let target = field.and_then(|field| Some(near(*bytes[field..].first_chunk()?)));
    let branch = match *body {
        [0x0f, 0x05] if prefixes.is_empty() => return Kind::Syscall,
        [0x0f, 0x05 | 0x34] | [0xc7, 0xf8, ..] => return Kind::Immovable,
        _ if target.is_some() && prefixes.contains(&0x67) => return Kind::Immovable,
        [0xff, modrm, ..] if modrm >> 3 & 7 == 3 => return Kind::Immovable,
        [0xff, modrm, ..] if modrm >> 3 & 7 == 2 => Kind::IndirectCall { modrm: prefixes.len() + 1, target },
        [0xeb, offset] => Kind::Jump { target: short(offset) },
        [0xe9, a, b, c, d] => Kind::Jump { target: near([a, b, c, d]) },
        [0xe8, a, b, c, d] => Kind::Call { target: near([a, b, c, d]) },
        [0xe0..=0xe3, offset] => Kind::Loop { target: short(offset) },
        [opcode @ 0x70..=0x7f, offset] => Kind::Branch { condition: opcode & 15, target: short(offset) },
        [0x0f, opcode @ 0x80..=0x8f, a, b, c, d] => Kind::Branch { condition: opcode & 15, target: near([a, b, c, d]) },
        _ => return field.zip(target).map_or(Kind::Plain, |(field, target)| Kind::Relative { field, target }),
    };
    // Intel and AMD disagree on what 16-bit operands do to a branch.
    if is_narrow(prefixes) { Kind::Immovable } else { branch }
}
