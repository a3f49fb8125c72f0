//! The code of a stub before its address is known, and what each of its instructions stands for.

use alloc::vec::Vec;
use core::ops::{Range, RangeInclusive};

use crate::decode::{Instruction, Kind};
use crate::{INT3, Refusal};

/// Where a thread that is stopped in a stub would be in the original code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The original value of `rip`.
    pub address: u64,
    /// The thread has just come back from the gate, and `rcx` has yet to be set to `address`.
    pub sets_rcx: bool,
}

/// A 32-bit field that is relative to the end of its instruction.
#[derive(Clone, Copy, Debug)]
struct Field {
    offset: usize,
    end: usize,
    target: u64,
    is_branch: bool,
}

/// A stub's code, with holes for what depends on its address.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stub {
    code: Vec<u8>,
    fields: Vec<Field>,
    /// Offsets of the gate's address.
    gates: Vec<usize>,
    /// For each displaced instruction, its original address and the offset of its copy.
    entries: Vec<(u64, usize)>,
    /// For each instruction of the stub, its offset and what it stands for.
    origins: Vec<(usize, Origin)>,
}

impl Stub {
    pub fn len(&self) -> usize {
        self.code.len()
    }

    /// Appends code that does what `instruction` does.
    pub fn displace(&mut self, instruction: &Instruction) -> Result<(), Refusal> {
        let address = instruction.address;
        self.entries.push((address, self.len()));
        match instruction.kind {
            Kind::Plain => self.emit(address, instruction.bytes),
            Kind::Relative { field, target } => {
                let offset = self.len() + field;
                self.emit(address, instruction.bytes);
                self.fields.push(Field { offset, end: self.len(), target, is_branch: false });
            }
            Kind::Jump { target } => self.branch(address, &[0xe9], target),
            Kind::Branch { condition, target } => self.branch(address, &[0x0f, 0x80 | condition], target),
            Kind::Call { target } => {
                // The callee sees the original return address, as unwinders need.
                self.emit(address, &[0xff, 0x35, 5, 0, 0, 0]); // push [rip + 5]
                self.branch(target, &[0xe9], target);
                self.code.extend(instruction.end().to_le_bytes());
            }
            Kind::Syscall => self.enter_gate(address, instruction.end()),
            Kind::Immovable => return Err(Refusal::Immovable),
        }
        Ok(())
    }

    /// Appends the jump back to `address`. The last byte keeps the stub from forming a sequence with the next.
    pub fn finish(&mut self, address: u64) {
        self.branch(address, &[0xe9], address);
        self.code.push(INT3);
    }

    fn enter_gate(&mut self, address: u64, next: u64) {
        self.emit(address, &[0x48, 0x8d, 0x0d, 15, 0, 0, 0]); // lea rcx, [rip + resume]
        self.gates.push(self.len() + 2);
        self.emit(address, &[0x49, 0xbb, 0, 0, 0, 0, 0, 0, 0, 0]); // mov r11, gate
        self.emit(address, &[0x41, 0xff, 0xe3]); // jmp r11
        // A call is restarted by going back two bytes, as if there were a `syscall` here.
        self.emit(address, &[0xeb, -22i8 as u8]);
        self.origins.push((self.len(), Origin { address: next, sets_rcx: true }));
        self.code.extend([0x48, 0x8d, 0x0d]); // resume: lea rcx, [rip + next]
        self.field(next, false);
    }

    fn emit(&mut self, address: u64, bytes: &[u8]) {
        self.origins.push((self.len(), Origin { address, sets_rcx: false }));
        self.code.extend(bytes);
    }

    fn branch(&mut self, address: u64, opcode: &[u8], target: u64) {
        self.emit(address, opcode);
        self.field(target, true);
    }

    fn field(&mut self, target: u64, is_branch: bool) {
        self.fields.push(Field { offset: self.len(), end: self.len() + 4, target, is_branch });
        self.code.extend([0; 4]);
    }

    /// The original addresses of the displaced instructions.
    pub fn displaced(&self) -> impl Iterator<Item = u64> {
        self.entries.iter().map(|&(address, _)| address)
    }

    /// The offset of the copy of the instruction at `address`.
    pub fn entry(&self, address: u64) -> Option<usize> {
        self.entries.iter().find(|entry| entry.0 == address).map(|entry| entry.1)
    }

    /// What the instruction at `offset` stands for.
    pub fn origin(&self, offset: usize) -> Option<Origin> {
        self.origins.iter().find(|origin| origin.0 == offset).map(|origin| origin.1)
    }

    /// Whether a branch leads into `range`, other than to a displaced instruction.
    pub fn branches_into(&self, range: &Range<u64>) -> bool {
        self.fields.iter().any(|field| field.is_branch && range.contains(&field.target) && self.inner(field).is_none())
    }

    /// The offset that `field` leads to, if it stays in the stub.
    fn inner(&self, field: &Field) -> Option<usize> {
        self.entry(field.target).filter(|_| field.is_branch)
    }

    /// The addresses from which every field reaches its target.
    pub fn reach(&self) -> RangeInclusive<i128> {
        let centres = || self.fields.iter().map(|field| i128::from(field.target) - field.end as i128);
        let low = centres().map(|centre| centre - i128::from(i32::MAX)).fold(0, i128::max);
        let last = i128::from(u64::MAX) - self.len() as i128;
        low..=centres().map(|centre| centre - i128::from(i32::MIN)).fold(last, i128::min)
    }

    /// The finished code for `address`, which is within [`Self::reach`].
    pub fn link(&self, address: u64, gate: u64) -> Vec<u8> {
        let mut code = self.code.clone();
        for field in &self.fields {
            let target = self.inner(field).map_or(field.target, |offset| address + offset as u64);
            let displacement = target.wrapping_sub(address + field.end as u64) as u32;
            code[field.offset..][..4].copy_from_slice(&displacement.to_le_bytes());
        }
        for &offset in &self.gates {
            code[offset..][..8].copy_from_slice(&gate.to_le_bytes());
        }
        code
    }
}
