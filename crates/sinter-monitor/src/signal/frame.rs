//! Signal frames on a guest's stack, laid out as Linux's `rt_sigframe`.

use alloc::vec::Vec;

use linux_raw_sys::general::{MINSIGSTKSZ, SA_ONSTACK, SA_RESTORER, SS_AUTODISARM, SS_DISABLE, SS_ONSTACK};
use serde::{Deserialize, Serialize};
use sinter_machine::context::{Context, Registers, Trap};
use sinter_machine::vector::{self, IMAGE_BYTES, Image, LEGACY_BYTES};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Action, SigInfo, SigSet};
use crate::abi::errno::{EFAULT, EINVAL, ENOMEM, EPERM};
use crate::abi::{Address, Result};

const RED_ZONE_BYTES: usize = 128;
/// `UC_FP_XSTATE`, `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`.
const CONTEXT_FLAGS: u64 = 7;
/// cs, gs, fs and ss.
const SEGMENTS: [u16; 4] = [0x33, 0, 0, 0x2b];
/// The flags that `sigreturn` takes from the frame (Linux's `FIX_EFLAGS`, without the resume flag).
const RESTORED_FLAGS: u64 = 0x0004_0dd5;
/// The trap and direction flags.
const FLAGS_CLEARED_FOR_HANDLERS: u64 = 0x500;
/// Where an image says that it has more than the legacy part, and the two marks that prove it.
const DESCRIPTION_OFFSET: usize = 464;
const FIRST_MAGIC: u32 = 0x4650_5853;
const SECOND_MAGIC: u32 = 0x4650_5845;

/// `stack_t`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct AltStack {
    base: usize,
    flags: u32,
    padding: u32,
    size: usize,
}

impl Default for AltStack {
    fn default() -> Self {
        Self { base: 0, flags: SS_DISABLE, padding: 0, size: 0 }
    }
}

impl AltStack {
    fn holds(&self, stack_pointer: usize) -> bool {
        stack_pointer > self.base && stack_pointer - self.base <= self.size
    }

    fn is_in_use(&self, stack_pointer: usize) -> bool {
        self.flags & SS_AUTODISARM == 0 && self.holds(stack_pointer)
    }

    /// What `sigaltstack` reports to a thread with this stack pointer.
    pub fn report(&self, stack_pointer: usize) -> Self {
        let state = if self.size == 0 { SS_DISABLE } else { u32::from(self.is_in_use(stack_pointer)) * SS_ONSTACK };
        Self { flags: state | self.flags & SS_AUTODISARM, ..*self }
    }

    /// Changes the stack as `sigaltstack` does.
    pub fn change(&mut self, new: Self, stack_pointer: usize) -> Result<()> {
        *self = match new.flags & !SS_AUTODISARM {
            _ if self.is_in_use(stack_pointer) => return Err(EPERM.because("the thread is on its signal stack")),
            SS_DISABLE => Self { flags: new.flags, ..Self::default() },
            0 | SS_ONSTACK if new.size < MINSIGSTKSZ as usize => return Err(ENOMEM.because("the stack is too small")),
            0 | SS_ONSTACK => Self { padding: 0, ..new },
            _ => return Err(EINVAL),
        };
        Ok(())
    }
}

/// `ucontext_t`, as the kernel has it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct UserContext {
    flags: u64,
    link: u64,
    stack: AltStack,
    registers: [u64; 18],
    segments: [u16; 4],
    error: u64,
    trap_number: u64,
    old_mask: SigSet,
    fault_address: u64,
    vectors: Address,
    reserved: [u64; 8],
    mask: SigSet,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Frame {
    restorer: usize,
    context: UserContext,
    info: [u8; 128],
}

/// What a thread keeps for its signal frames.
#[derive(Clone, Copy, Default)]
pub struct Frames {
    /// Its alternate stack.
    pub alt_stack: AltStack,
    /// Its last fault, which every frame describes.
    pub last_fault: Trap,
}

/// What the kernel's `rt_sigreturn` needs to give a thread its registers, its signal mask and its alternate stack.
pub struct Return(UserContext, Vec<u8>);

impl Return {
    /// Where the general registers lie in its bytes.
    pub const REGISTERS_AT: usize = core::mem::offset_of!(UserContext, registers);

    /// A return to these.
    pub fn new(registers: Registers, mut image: Image, alt_stack: AltStack, mask: SigSet) -> Self {
        // Linux takes only the legacy part of an image that claims to be larger than its own.
        let (bytes, frames) = (vector::used_bytes(), Frames { alt_stack, ..Frames::default() });
        describe_vectors(&mut image, bytes);
        Self(frames.user_context(registers, Address(0), mask), image.0[..bytes].into())
    }

    /// The general registers.
    pub fn registers(&self) -> Registers {
        Registers::from_words(self.0.registers)
    }

    /// What must lie at the stack pointer, if that is `address`.
    pub fn bytes_at(&self, address: usize) -> Vec<u8> {
        let vectors = Address((address + size_of::<Frame>()).next_multiple_of(64));
        let mut bytes = Vec::from(UserContext { vectors, ..self.0 }.as_bytes());
        bytes.resize(vectors.0 - address, 0);
        [&bytes, &self.1, SECOND_MAGIC.as_bytes()].concat()
    }
}

impl Frames {
    fn user_context(&self, registers: Registers, vectors: Address, mask: SigSet) -> UserContext {
        UserContext {
            flags: CONTEXT_FLAGS,
            link: 0,
            stack: self.alt_stack,
            registers: registers.to_words(),
            segments: SEGMENTS,
            error: self.last_fault.error,
            trap_number: self.last_fault.number,
            old_mask: mask,
            fault_address: self.last_fault.address as u64,
            vectors,
            reserved: [0; 8],
            mask,
        }
    }

    /// Makes the thread enter a handler, which returns to the present registers and to `mask`.
    pub fn push(&mut self, context: &mut Context, info: &SigInfo, action: &Action, mask: SigSet) -> Result<()> {
        let (stack, interrupted_at) = (self.alt_stack, context.rsp as usize);
        let below_red_zone = interrupted_at.wrapping_sub(RED_ZONE_BYTES);
        let switches = action.has(SA_ONSTACK) && stack.size != 0 && !stack.is_in_use(below_red_zone);
        let top = if switches { stack.base.wrapping_add(stack.size) } else { below_red_zone };
        let vectors = Address(top.wrapping_sub(IMAGE_BYTES + 4) & !63);
        let at = Address((vectors.0.wrapping_sub(size_of::<Frame>()) & !15).wrapping_sub(8));
        if !action.has(SA_RESTORER) || ((switches || stack.is_in_use(interrupted_at)) && !stack.holds(at.0)) {
            return Err(EFAULT);
        }
        let saved = self.user_context(**context, vectors, mask);
        at.write(&Frame { restorer: action.restorer, context: saved, info: info.padded() })?;
        let mut image = context.take_vectors();
        // The caller may try again.
        write_vectors(vectors, &mut image).or_else(|errno| context.set_vectors(&image).and(Err(errno)))?;
        if stack.flags & SS_AUTODISARM != 0 {
            self.alt_stack = AltStack::default();
        }
        context.rsp = at.0 as u64;
        context.rip = action.handler as u64;
        context.rax = 0;
        context.rdi = info.signal().number() as u64;
        context.rsi = at.plus(core::mem::offset_of!(Frame, info)).0 as u64;
        context.rdx = at.plus(core::mem::offset_of!(Frame, context)).0 as u64;
        context.rflags &= !FLAGS_CLEARED_FOR_HANDLERS;
        Ok(())
    }

    /// Returns from a handler, and gives the mask to restore. The frame chooses no segment and no key rights.
    pub fn pop(&mut self, context: &mut Context) -> Result<SigSet> {
        let saved: UserContext = Address(context.rsp as usize).read()?;
        context.set_vectors(&read_vectors(saved.vectors)?)?;
        let registers = Registers::from_words(saved.registers);
        let rflags = context.rflags & !RESTORED_FLAGS | registers.rflags & RESTORED_FLAGS;
        **context = Registers { rflags, ..registers };
        // Linux too goes on if the frame's stack cannot be set.
        let _ = self.alt_stack.change(saved.stack, registers.rsp as usize);
        Ok(saved.mask)
    }
}

fn describe_vectors(image: &mut Image, bytes: usize) {
    let description = [FIRST_MAGIC, bytes as u32 + 4, vector::features(), 0, bytes as u32];
    image.0[DESCRIPTION_OFFSET..][..size_of_val(&description)].copy_from_slice(description.as_bytes());
}

fn write_vectors(at: Address, image: &mut Image) -> Result<()> {
    describe_vectors(image, IMAGE_BYTES);
    at.write(&image.0)?;
    at.plus(IMAGE_BYTES).write(&SECOND_MAGIC)
}

fn read_vectors(at: Address) -> Result<Image> {
    let mut image = Image::initial();
    if at.0 == 0 {
        return Ok(image);
    }
    let [magic, _, _, _, size]: [u32; 5] = at.plus(DESCRIPTION_OFFSET).read()?;
    if magic == FIRST_MAGIC && size as usize == IMAGE_BYTES && at.plus(IMAGE_BYTES).read() == Ok(SECOND_MAGIC) {
        at.read_into(&mut image.0)?;
    } else {
        at.read_into(&mut image.0[..LEGACY_BYTES])?;
        image.keep_legacy_only();
    }
    Ok(image)
}
