//! An assembler for the part of eBPF (RFC 9669) that the steering program uses.

use alloc::vec::Vec;
use zerocopy::{Immutable, IntoBytes};

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

#[derive(Clone, Copy)]
pub struct Register(pub u8);

/// The second operand of an instruction.
#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    Number(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(number: i32) -> Self {
        Self::Number(number)
    }
}

/// Arithmetic on 64 bits.
#[derive(Clone, Copy)]
pub enum Operation {
    Add = 0x07,
    And = 0x57,
    ShiftLeft = 0x67,
    Move = 0xb7,
}

/// Comparisons without sign.
#[derive(Clone, Copy)]
pub enum Condition {
    Equal = 0x15,
    Above = 0x25,
    AnyBit = 0x45,
    Unequal = 0x55,
    Below = 0xa5,
}

#[derive(Clone, Copy)]
pub enum Width {
    Word = 0x00,
    Half = 0x08,
    Byte = 0x10,
}

/// A place further on in the program: the jumps that wait for it.
#[derive(Default)]
pub struct Label(Vec<usize>);

#[derive(Default)]
pub struct Assembler(Vec<Instruction>);

impl Assembler {
    fn emit(&mut self, opcode: u8, target: Register, source: Register, offset: i16, immediate: i32) {
        self.0.push(Instruction { opcode, registers: target.0 | source.0 << 4, offset, immediate });
    }

    fn emit_binary(&mut self, opcode: u8, target: Register, operand: Operand) {
        match operand {
            Operand::Register(source) => self.emit(opcode | 0x08, target, source, 0, 0),
            Operand::Number(number) => self.emit(opcode, target, Register(0), 0, number),
        }
    }

    pub fn compute(&mut self, operation: Operation, target: Register, operand: impl Into<Operand>) {
        self.emit_binary(operation as u8, target, operand.into());
    }

    pub fn load(&mut self, width: Width, target: Register, base: Register, offset: i16) {
        self.emit(0x61 | width as u8, target, base, offset, 0);
    }

    pub fn store(&mut self, width: Width, base: Register, offset: i16, value: impl Into<Operand>) {
        match value.into() {
            Operand::Register(source) => self.emit(0x63 | width as u8, base, source, offset, 0),
            Operand::Number(number) => self.emit(0x62 | width as u8, base, Register(0), offset, number),
        }
    }

    pub fn load_map(&mut self, target: Register, descriptor: i32) {
        const PSEUDO_MAP_FD: Register = Register(1);
        self.emit(0x18, target, PSEUDO_MAP_FD, 0, descriptor);
        self.emit_binary(0, Register(0), 0.into());
    }

    pub fn jump_if(&mut self, left: Register, condition: Condition, right: impl Into<Operand>, to: &mut Label) {
        to.0.push(self.0.len());
        self.emit_binary(condition as u8, left, right.into());
    }

    pub fn jump(&mut self, to: &mut Label) {
        to.0.push(self.0.len());
        self.emit_binary(0x05, Register(0), 0.into());
    }

    /// Makes the next instruction the target of a label's jumps.
    pub fn place(&mut self, label: Label) {
        for jump in label.0 {
            self.0[jump].offset = (self.0.len() - jump - 1) as i16;
        }
    }

    pub fn call(&mut self, helper: i32) {
        self.emit_binary(0x85, Register(0), helper.into());
    }

    pub fn exit(&mut self) {
        self.emit_binary(0x95, Register(0), 0.into());
    }

    pub fn finish(self) -> Vec<Instruction> {
        self.0
    }
}
