//! Points from which a new host thread can go on for one that was killed.
//!
//! Linux keeps no register of a killed thread, but its stack is in the arena. So around each host call and each long copy
//! a worker pushes a [`Checkpoint`], and names it in its block. That is nine stores before and one after.

use core::arch::{asm, naked_asm};
use core::mem::offset_of;

use crate::errno::EOWNERDEAD;
use crate::recovery::Recovery;
use crate::worker::Worker;

/// Where a worker's block names its checkpoint.
pub(crate) const OFFSET: usize = offset_of!(Worker, recovery) + offset_of!(Recovery, checkpoint);

/// What the assembly of `enter!` pushes.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Checkpoint {
    rip: usize,
    /// What was in rax: the number of the host call.
    pub(crate) number: usize,
    r12_to_r15: [usize; 4],
    rbx: usize,
    rbp: usize,
}

/// Assembly that starts a checkpoint. It changes rcx, and needs the operand `checkpoint = const OFFSET`. All registers
/// that a function may change must count as lost at the matching `leave!`, and so must the red zone.
#[cfg(freestanding)]
macro_rules! enter {
    () => {
        "push rbp; push rbx; push r15; push r14; push r13; push r12; push rax
        lea rcx, [rip + 88f]; push rcx; mov gs:[{checkpoint}], rsp"
    };
}

/// Assembly that ends it, and keeps the flags. A new thread arrives here with `-EOWNERDEAD` in rax and the zero flag set.
#[cfg(freestanding)]
macro_rules! leave {
    () => {
        "88: mov qword ptr gs:[{checkpoint}], 0; lea rsp, [rsp + 64]"
    };
}

/// Unit tests run without a worker.
#[cfg(not(freestanding))]
macro_rules! enter {
    () => {
        "/* {checkpoint} */"
    };
}

#[cfg(not(freestanding))]
macro_rules! leave {
    () => {
        ""
    };
}

pub(crate) use {enter, leave};

impl Checkpoint {
    /// Writes a checkpoint below `top` that leads to a call of `function`, and returns its address.
    ///
    /// # Safety
    /// The memory below `top` must be an unused part of a stack.
    pub(crate) unsafe fn calling(
        top: usize,
        function: unsafe extern "sysv64" fn(usize) -> !,
        argument: usize,
    ) -> usize {
        let (rip, rbx) = (call_rbx as *const () as usize, function as usize);
        let address = (top & !15) - size_of::<Self>();
        // SAFETY: the place must be aligned, writable and unused. It is rounded here, and the caller promises the rest.
        unsafe { (address as *mut Self).write(Self { rip, number: !0, r12_to_r15: [argument; 4], rbx, rbp: 0 }) };
        address
    }
}

#[unsafe(naked)]
extern "sysv64" fn call_rbx() -> ! {
    naked_asm!("mov qword ptr gs:[{checkpoint}], 0", "mov rdi, r12", "call rbx", checkpoint = const OFFSET)
}

/// Goes on from the checkpoint at `address`, and clears `pending` once the block names that.
///
/// # Safety
/// The checkpoint must be the calling worker's, and no other thread may have gone on from it. Nothing on the caller's
/// stack is dropped.
pub(crate) unsafe fn resume(address: usize, pending: *mut usize) -> ! {
    // SAFETY: the code at the checkpoint must find the registers that it relies on. It has declared all others lost.
    unsafe {
        asm!(
            "mov rsp, rdi", "mov gs:[{checkpoint}], rsp", "mov qword ptr [rsi], 0",
            "mov r12, [rsp + 16]", "mov r13, [rsp + 24]", "mov r14, [rsp + 32]", "mov r15, [rsp + 40]",
            "mov rbx, [rsp + 48]", "mov rbp, [rsp + 56]", "xor ecx, ecx", "jmp [rsp]",
            checkpoint = const OFFSET, in("rdi") address, in("rsi") pending, in("rax") EOWNERDEAD.0.wrapping_neg(),
            options(noreturn),
        )
    }
}

/// Spins for a fraction of a microsecond, or until `is_over` says so. That must only read: if the space is killed
/// meanwhile, it is dropped half-way.
#[inline]
pub fn spin_briefly<F: Fn() -> bool>(is_over: F) {
    const PAUSES: usize = 16;
    extern "sysv64" fn spin<F: Fn() -> bool>(is_over: &F) {
        (0..PAUSES).take_while(|_| !is_over()).for_each(|_| core::hint::spin_loop());
    }
    // SAFETY: the call must follow the ABI. A checkpoint keeps the stack aligned, and the registers that either loses
    // are declared so.
    unsafe {
        asm!(enter!(), "call {spin}", leave!(), checkpoint = const OFFSET, spin = sym spin::<F>,
            in("rdi") &raw const is_over, inout("rax") usize::MAX => _, clobber_abi("sysv64"));
    }
}
