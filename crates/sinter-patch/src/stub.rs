//! The code of a stub before its address is known, and what each of its instructions stands for.

use alloc::vec::Vec;
use core::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::decode::{Instruction, Kind};
use crate::defuse::{self, Remedy};
use crate::layout::MAX_LEN;
use crate::{INT3, Refusal, inspect};

const NOP: u8 = 0x90;

/// No instruction that begins before a fence ends after it.
const FENCE_LEN: usize = MAX_LEN;

/// Where a thread that is stopped in a stub would be in the original code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The original value of `rip`.
    pub address: u64,
    /// The thread has just come back from the gate, and `rcx` has yet to be set to `address`.
    pub sets_rcx: bool,
    /// The stub has pushed this many bytes, which have to be added to `rsp`.
    pub pushed: u8,
}

impl Origin {
    /// A thread at `address` whose other registers are right as they are.
    pub fn at(address: u64) -> Self {
        Self { address, sets_rcx: false, pushed: 0 }
    }
}

/// A 32-bit field that is relative to the end of its instruction.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Field {
    offset: usize,
    end: usize,
    target: u64,
    is_branch: bool,
}

/// A stub's code, with holes for what depends on its address.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Stub {
    code: Vec<u8>,
    fields: Vec<Field>,
    /// Offsets of the gate's address.
    gates: Vec<usize>,
    /// For each displaced instruction, its original address and the offset of its copy.
    entries: Vec<(u64, usize)>,
    /// For each instruction of the stub, its offset and what it stands for.
    origins: Vec<(usize, Origin)>,
    /// Offsets of the fences, and of the sequences that they make harmless.
    fences: Vec<usize>,
    fenced: Vec<usize>,
}

impl Stub {
    pub fn len(&self) -> usize {
        self.code.len()
    }

    /// Appends code that does what `instruction` does.
    pub fn displace(&mut self, instruction: &Instruction) -> Result<(), Refusal> {
        let (address, next) = (instruction.address, instruction.end());
        if inspect::is_open_ended(&self.code) {
            self.emit(address, &[NOP]);
        }
        self.entries.push((address, self.len()));
        match instruction.kind {
            Kind::Plain => self.copy(address, instruction.bytes, None)?,
            Kind::Relative { field, target } => self.copy(address, instruction.bytes, Some((field, target)))?,
            Kind::Jump { target } => self.branch(address, &[0xe9], target),
            Kind::Branch { condition, target } => self.branch(address, &[0x0f, 0x80 | condition], target),
            Kind::Loop { target } => {
                self.emit(address, &instruction.bytes[..instruction.bytes.len() - 1]);
                self.code.push(2);
                self.emit(next, &[0xeb, 5]);
                self.branch(target, &[0xe9], target);
            }
            Kind::Call { target } => {
                // The callee sees the original return address, as unwinders need.
                self.emit(address, &[0xff, 0x35, 5, 0, 0, 0]); // push [rip + 5]
                self.branch(target, &[0xe9], target);
                self.code.extend(next.to_le_bytes());
            }
            Kind::IndirectCall { modrm, target } => self.call_through(instruction, modrm, target)?,
            Kind::Syscall => self.enter_gate(address, next),
            Kind::Immovable => return Err(Refusal::Immovable),
        }
        Ok(())
    }

    /// Appends one instruction, with the offset and target of its relative operand if it has one.
    fn copy(&mut self, address: u64, bytes: &[u8], relative: Option<(usize, u64)>) -> Result<(), Refusal> {
        let (start, mut bytes) = (self.len(), bytes.to_vec());
        if let Some((field, target)) = relative {
            bytes[field..][..4].fill(0);
            self.fields.push(Field { offset: start + field, end: start + bytes.len(), target, is_branch: false });
        }
        if inspect::is_clean(&bytes) {
            self.emit(address, &bytes);
            return Ok(());
        }
        match defuse::remedy(&bytes).ok_or(Refusal::Forbidden)? {
            Remedy::Invert(load, invert) => {
                self.emit(address, &load);
                self.emit(address, &invert);
            }
            Remedy::Undefine => self.emit(address, &[0x0f, 0x0b]),
            Remedy::Fence => {
                self.fenced.extend(inspect::hazards(&bytes).map(|(offset, _)| start + offset));
                self.emit(address, &bytes);
                self.fences.push(self.len());
                self.code.extend([INT3; FENCE_LEN]);
            }
        }
        Ok(())
    }

    /// Pushes the callee's address twice, turns the first into the original return address, and returns to the second.
    fn call_through(&mut self, call: &Instruction, modrm: usize, target: Option<u64>) -> Result<(), Refusal> {
        let mut push = call.bytes.to_vec();
        push[modrm] |= 0x20;
        if target.is_none() && !inspect::is_clean(&push) {
            return Err(Refusal::Forbidden);
        }
        self.copy(call.address, &push, target.map(|target| (modrm + 1, target)))?;
        let [a, b, c, d, e, f, g, h] = call.end().to_le_bytes();
        let steps: [(u8, &[u8]); 4] = [
            (8, &[0xff, 0x34, 0x24]),                  // push [rsp]
            (16, &[0xc7, 0x44, 0x24, 8, a, b, c, d]),  // mov dword [rsp + 8], low half
            (16, &[0xc7, 0x44, 0x24, 12, e, f, g, h]), // mov dword [rsp + 12], high half
            (16, &[0xc3]),                             // ret
        ];
        for (pushed, bytes) in steps {
            self.origins.push((self.len(), Origin { pushed, ..Origin::at(call.address) }));
            self.code.extend(bytes);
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
        self.origins.push((self.len(), Origin { sets_rcx: true, ..Origin::at(next) }));
        self.code.extend([0x48, 0x8d, 0x0d]); // resume: lea rcx, [rip + next]
        self.field(next, false);
    }

    fn emit(&mut self, address: u64, bytes: &[u8]) {
        self.origins.push((self.len(), Origin::at(address)));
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
        let offset = self.past_fence(offset).unwrap_or(offset);
        self.origins.iter().find(|origin| origin.0 == offset).map(|origin| origin.1)
    }

    /// The offset after the fence that begins at `offset`.
    pub fn past_fence(&self, offset: usize) -> Option<usize> {
        self.fences.contains(&offset).then(|| offset + FENCE_LEN)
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
    pub fn link(&self, address: u64, gate: u64) -> Result<Vec<u8>, Refusal> {
        let mut code = self.code.clone();
        for field in &self.fields {
            let target = self.inner(field).map_or(field.target, |offset| address + offset as u64);
            let displacement = target.wrapping_sub(address + field.end as u64) as u32;
            code[field.offset..][..4].copy_from_slice(&displacement.to_le_bytes());
        }
        for &offset in &self.gates {
            code[offset..][..8].copy_from_slice(&gate.to_le_bytes());
        }
        let harmless = inspect::hazards(&code).all(|(offset, _)| self.fenced.contains(&offset));
        if harmless { Ok(code) } else { Err(Refusal::Forbidden) }
    }
}
