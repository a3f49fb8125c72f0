//! One instruction: its length, and what in it depends on its address.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{DecodeError, InstDecoder, Opcode, Operand, RegSpec};

use crate::Refusal;

/// The longest instruction that a CPU accepts.
pub(crate) const MAX_LEN: usize = 15;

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
    /// `syscall`.
    Syscall,
    /// Indirect calls, `loop`, `jrcxz`, `xbegin` and the 32-bit ways into the kernel.
    Immovable,
}

/// A decoded instruction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction<'a> {
    pub address: u64,
    pub bytes: &'a [u8],
    pub kind: Kind,
    opcode: Opcode,
}

impl<'a> Instruction<'a> {
    /// Decodes the instruction at the start of `code`, which lies at `address`.
    pub fn decode(code: &'a [u8], address: u64) -> Result<Self, Refusal> {
        let decoded = InstDecoder::default().decode_slice(code).map_err(|error| match error {
            DecodeError::ExhaustedInput => Refusal::Truncated,
            _ => Refusal::Unknown,
        })?;
        let len = decoded.len().to_const() as usize;
        let bytes = code.get(..len).ok_or(Refusal::Truncated)?;
        let end = address.checked_add(len as u64).ok_or(Refusal::Truncated)?;
        let base = (0..decoded.operand_count()).find_map(|index| base_register(&decoded.operand(index)));
        let kind = match decoded.opcode() {
            Opcode::SYSCALL if len == 2 => Kind::Syscall,
            Opcode::SYSCALL | Opcode::SYSENTER | Opcode::INT if bytes != [crate::INT3] => Kind::Immovable,
            Opcode::CALLF | Opcode::XBEGIN => Kind::Immovable,
            opcode => match branch(bytes, end) {
                Some(kind) => kind,
                None if opcode == Opcode::CALL || base == Some(RegSpec::eip()) => Kind::Immovable,
                None if base == Some(RegSpec::rip()) => relative(bytes, end).ok_or(Refusal::Unknown)?,
                None => Kind::Plain,
            },
        };
        Ok(Self { address, bytes, kind, opcode: decoded.opcode() })
    }

    /// The address of the next instruction.
    pub fn end(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }

    /// Whether what follows may be anything: another function, or data.
    pub fn ends_flow(&self) -> bool {
        use Opcode::{HLT, INT, IRETQ, JMP, JMPF, RETF, RETURN, UD0, UD1, UD2};
        matches!(self.opcode, RETURN | RETF | IRETQ | JMP | JMPF | HLT | INT | UD0 | UD1 | UD2)
    }

    /// Whether this is what assemblers and linkers put between functions.
    pub fn is_padding(&self) -> bool {
        match self.bytes.get(prefix_len(self.bytes)..) {
            Some([0x90]) => self.opcode == Opcode::NOP,
            Some([0x0f, 0x1f, ..] | [crate::INT3]) => true,
            _ => false,
        }
    }
}

fn base_register(operand: &Operand) -> Option<RegSpec> {
    match *operand {
        Operand::MemDeref { base }
        | Operand::Disp { base, .. }
        | Operand::MemDerefMasked { base, .. }
        | Operand::DispMasked { base, .. } => Some(base),
        _ => None,
    }
}

/// How many legacy and REX prefixes `bytes` begins with.
pub(crate) fn prefix_len(bytes: &[u8]) -> usize {
    let is_prefix =
        |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    bytes.iter().take_while(is_prefix).count()
}

/// Where the ModRM byte is, in an instruction that has one.
pub(crate) fn modrm_offset(bytes: &[u8]) -> usize {
    let prefixes = prefix_len(bytes);
    prefixes
        + match bytes[prefixes..] {
            [0x62, ..] => 5,
            [0xc4, ..] => 4,
            [0xc5, ..] | [0x0f, 0x38 | 0x3a, ..] => 3,
            [0x0f, ..] => 2,
            _ => 1,
        }
}

/// Describes an instruction with an operand relative to `rip`.
fn relative(bytes: &[u8], end: u64) -> Option<Kind> {
    let modrm = modrm_offset(bytes);
    let (&mode, rest) = bytes.get(modrm..)?.split_first()?;
    let displacement = i32::from_le_bytes(*rest.first_chunk()?);
    (mode & 0xc7 == 0x05)
        .then(|| Kind::Relative { field: modrm + 1, target: end.wrapping_add_signed(displacement.into()) })
}

/// Describes a relative branch, if `bytes` is one.
fn branch(bytes: &[u8], end: u64) -> Option<Kind> {
    let (prefixes, body) = bytes.split_at(prefix_len(bytes));
    let short = |offset: u8| end.wrapping_add_signed((offset as i8).into());
    let near = |offset: [u8; 4]| end.wrapping_add_signed(i32::from_le_bytes(offset).into());
    let kind = match *body {
        [0xeb, offset] => Kind::Jump { target: short(offset) },
        [0xe9, a, b, c, d] => Kind::Jump { target: near([a, b, c, d]) },
        [0xe8, a, b, c, d] => Kind::Call { target: near([a, b, c, d]) },
        [opcode @ 0x70..=0x7f, offset] => Kind::Branch { condition: opcode & 15, target: short(offset) },
        [0x0f, opcode @ 0x80..=0x8f, a, b, c, d] => Kind::Branch { condition: opcode & 15, target: near([a, b, c, d]) },
        [0xe0..=0xe3 | 0xe8 | 0xe9, ..] | [0x0f, 0x80..=0x8f, ..] => Kind::Immovable,
        _ => return None,
    };
    // Intel and AMD disagree on what an operand-size prefix does to a branch, unless REX.W overrides it.
    let narrow = prefixes.contains(&0x66) && !matches!(prefixes.last(), Some(0x48..=0x4f));
    Some(if narrow { Kind::Immovable } else { kind })
}
