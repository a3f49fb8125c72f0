//! The only ways from guest code into the monitor and back.
//!
//! Neither direction touches the guest's stack. WRPKRU needs rax, rcx and rdx, so their values wait in the worker's
//! slot, which lies under the guest's key. Each WRPKRU is followed by a check of the rights that it loaded.
//!
//! A slot holds rax, rdx, rcx, and then a frame for `iretq`.
//!
//! Unless isolation is strict, a guest can set the GS base, and nothing traps. So the gate first looks for the worker's
//! mark, and faults if that is missing. The signal handler then finds the block and notes the guest's base.

use core::arch::global_asm;
use core::mem::offset_of;

use crate::context::{Registers, State};
use crate::strict::guarded;
use crate::worker::{MARK, Worker};

/// Flags that the monitor cannot run with, and that only `iretq` brings back: trap, direction, nested task, alignment
/// check and identification.
pub(crate) const RARE_FLAGS: u64 = 0x0024_4500;

/// What the gate leaves in eax when a stub has called it.
pub(crate) const EXIT_SYSCALL: u32 = 0;
/// What it leaves when a tick or a kick has come.
pub(crate) const EXIT_INTERRUPT: u32 = 1;
/// What it leaves when the guest has trapped. The details are in the context.
pub(crate) const EXIT_TRAP: u32 = 2;

global_asm!(
    ".macro sinter_plain_registers op",
    "\\op r8, 0; \\op r9, 8; \\op r10, 16; \\op r12, 32; \\op r13, 40; \\op r14, 48; \\op r15, 56",
    "\\op rdi, 64; \\op rsi, 72; \\op rbp, 80; \\op rbx, 88",
    ".endm",
    ".macro sinter_store register, offset",
    "mov [rcx + \\offset], \\register",
    ".endm",
    ".macro sinter_load register, offset",
    "mov \\register, [rcx + \\offset]",
    ".endm",
    ".globl sinter_gate, sinter_gate_end, sinter_enter, sinter_enter_end, sinter_leave",
    ".globl sinter_gate_checking, sinter_gate_checked, sinter_gate_asking, sinter_gate_inside",
    // From a stub: rcx is where to resume, r11 is free, and the flags are still the guest's.
    ".p2align 6",
    "sinter_gate:",
    "mov r11, rcx",
    "sinter_gate_checking:",
    "mov ecx, gs:[{mark}]",
    "lea ecx, [rcx - {expected_mark}]",
    "jrcxz 2f",
    "ud2",
    "sinter_gate_checked:",
    "2: mov rcx, gs:[{slot}]",
    "mov [rcx], rax",
    "mov [rcx + 8], rdx",
    "sinter_gate_asking:",
    "mov eax, gs:[{monitor_rights}]",
    "mov ecx, gs:[{keyed}]",
    "jrcxz 2f",
    "mov ecx, 0",
    "mov edx, 0",
    guarded!("wrpkru"),
    "sinter_gate_inside:",
    "2: mov rcx, gs:[{context}]",
    "mov [rcx + {rsp}], rsp",
    "mov rsp, [rcx + {monitor_rsp}]",
    "pushfq",
    "pop rdx",
    "cmp eax, gs:[{monitor_rights}]",
    "jne 9f",
    "mov [rcx + {rip}], r11",
    "mov [rcx + {rcx}], r11",
    "mov [rcx + {rflags}], rdx",
    "mov [rcx + {r11}], rdx",
    "test edx, {rare_flags}",
    "jnz 4f",
    "3: mov r11, gs:[{slot}]",
    "mov rax, [r11]",
    "mov rdx, [r11 + 8]",
    "mov [rcx + {rax}], rax",
    "mov [rcx + {rdx}], rdx",
    "sinter_plain_registers sinter_store",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    "movaps [rcx + {xmm} + 16 * \\n], xmm\\n",
    ".endr",
    "mov word ptr gs:[{selector}], 0",
    "mov eax, {exit_syscall}",
    "jmp [rcx + {resume}]",
    "4: push 0x202",
    "popfq",
    "jmp 3b",
    "9: ud2",
    "sinter_gate_end:",
    // To the guest whose context is in rcx. This changes nothing in the context, so a signal may abandon it anywhere.
    ".p2align 6",
    "sinter_enter:",
    "cmp byte ptr gs:[{attention}], 0",
    "jne 7f",
    "mov word ptr gs:[{selector}], 0x0101",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    "movaps xmm\\n, [rcx + {xmm} + 16 * \\n]",
    ".endr",
    "mov r11, gs:[{slot}]",
    "mov rax, [rcx + {rax}]",
    "mov rdx, [rcx + {rdx}]",
    "mov [r11], rax",
    "mov [r11 + 8], rdx",
    "mov rsi, [rcx + {rip}]",
    "mov rdi, [rcx + {rflags}]",
    "mov [r11 + 24], rsi",
    "mov [r11 + 40], rdi",
    // As in Linux, the short way serves when rcx and r11 are what `syscall` makes them.
    "cmp rsi, [rcx + {rcx}]",
    "jne 5f",
    "cmp rdi, [rcx + {r11}]",
    "jne 5f",
    "test edi, {rare_flags}",
    "jnz 5f",
    "sinter_plain_registers sinter_load",
    "mov rsp, [rcx + {rsp}]",
    "cmp dword ptr gs:[{keyed}], 0",
    "je 2f",
    "mov eax, gs:[{guest_rights}]",
    "xor ecx, ecx",
    "xor edx, edx",
    guarded!("wrpkru"),
    "cmp eax, gs:[{guest_rights}]",
    "jne 9f",
    "2: mov rcx, [r11 + 24]",
    "mov rdx, [r11 + 40]",
    // Adding 0x7c to the overflow flag's bit, shifted to bit 3, overflows just when it is set. `sahf` does the rest.
    "movzx eax, dh",
    "and eax, 8",
    "add al, 0x7c",
    "mov ah, dl",
    "sahf",
    "mov rax, [r11]",
    "xchg rdx, r11",
    "mov rdx, [rdx + 8]",
    "jmp rcx",
    "5: mov rax, [rcx + {rcx}]",
    "mov [r11 + 16], rax",
    "mov qword ptr [r11 + 32], 0x33",
    "mov rax, [rcx + {rsp}]",
    "mov [r11 + 48], rax",
    "mov qword ptr [r11 + 56], 0x2b",
    "mov rsp, r11",
    "mov r11, [rcx + {r11}]",
    "sinter_plain_registers sinter_load",
    "cmp dword ptr gs:[{keyed}], 0",
    "je 6f",
    "mov eax, gs:[{guest_rights}]",
    "xor ecx, ecx",
    "xor edx, edx",
    guarded!("wrpkru"),
    "cmp eax, gs:[{guest_rights}]",
    "jne 9f",
    "6: pop rax",
    "pop rdx",
    "pop rcx",
    "iretq",
    "9: ud2",
    "7: mov eax, {exit_interrupt}",
    "jmp [rcx + {resume}]",
    "sinter_enter_end:",
    // From the signal handler, with the monitor's rights: `Context::run` of the context in rdi returns esi.
    "sinter_leave:",
    "mov eax, esi",
    "mov rsp, [rdi + {monitor_rsp}]",
    "jmp [rdi + {resume}]",
    mark = const offset_of!(Worker, mark),
    expected_mark = const MARK,
    slot = const offset_of!(Worker, slot),
    selector = const offset_of!(Worker, selector),
    attention = const offset_of!(Worker, attention),
    keyed = const offset_of!(Worker, keyed),
    context = const offset_of!(Worker, context),
    guest_rights = const offset_of!(Worker, guest_rights),
    monitor_rights = const offset_of!(Worker, monitor_rights),
    rax = const offset_of!(Registers, rax),
    rcx = const offset_of!(Registers, rcx),
    rdx = const offset_of!(Registers, rdx),
    r11 = const offset_of!(Registers, r11),
    rsp = const offset_of!(Registers, rsp),
    rip = const offset_of!(Registers, rip),
    rflags = const offset_of!(Registers, rflags),
    monitor_rsp = const offset_of!(State, monitor_rsp),
    resume = const offset_of!(State, resume),
    xmm = const offset_of!(State, xmm),
    rare_flags = const RARE_FLAGS,
    exit_syscall = const EXIT_SYSCALL,
    exit_interrupt = const EXIT_INTERRUPT,
);

/// The address of an assembly label.
macro_rules! label {
    ($name:ident) => {{
        let address: usize;
        // SAFETY: this only computes an address.
        unsafe {
            core::arch::asm!(concat!("lea {}, [rip + ", stringify!($name), "]"), out(reg) address,
                options(pure, nomem, nostack, preserves_flags));
        }
        address
    }};
}
pub(crate) use label;

/// For a thread that is stopped in the gate before its WRPKRU: an instruction boundary from which it can go on, and
/// has to reach the WRPKRU, even if it had jumped into the middle of an instruction.
pub(crate) fn restart_point(rip: usize) -> Option<usize> {
    let stages = [
        (label!(sinter_gate), label!(sinter_gate_checking)),
        (label!(sinter_gate_checking), label!(sinter_gate_asking) + 1),
        (label!(sinter_gate_asking), label!(sinter_gate_inside)),
    ];
    stages.into_iter().find(|&(start, end)| (start..end).contains(&rip)).map(|(start, _)| start)
}

/// Where a patched site's stub jumps, with the address to resume at in rcx.
pub fn address() -> usize {
    label!(sinter_gate)
}
