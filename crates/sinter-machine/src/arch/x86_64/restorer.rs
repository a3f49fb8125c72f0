//! The code of a program that only makes a list of syscalls. On plain Linux, such a list rebuilds a process.
//!
//! The monitor never runs these bytes, and they lie in no executable page of its own. They use no stack, so the list may unmap it, and must keep signals blocked.

use core::arch::global_asm;

/// The size of the [code].
pub const CODE_BYTES: usize = 320;
/// In a step's flags: the address of the vDSO, as the kernel has mapped it, is added to the first argument.
pub const FROM_VDSO: usize = 1;
/// In a step's flags: the list goes on if the call fails.
pub const MAY_FAIL: usize = 2;
/// In a step's flags: the second argument is the result of the thread's call before.
pub const AFTER_RESULT: usize = 4;
/// In a step's flags: the call is a `clone`, and the new thread goes on with the step at the sixth argument.
pub const STARTS_THREAD: usize = 8;
/// In a step's flags: there is no call, and the list goes on at the first argument.
pub const JUMPS: usize = 16;
/// In a step's flags: there is no call. The 32-bit word at the first argument grows by the word at the second, less the
/// third argument, times the fourth.
pub const ADDS: usize = 32;
/// As the first argument of such a step, stands for the first argument of the next.
pub const NEXT_STEP: usize = 0;
/// In a step's flags: there is no call, and the first argument becomes the GS base. `arch_prctl` would refuse some.
pub const SETS_GS: usize = 64;
/// What the end of the message must look like. It gets the digits of the syscall's number and of the errno.
pub const MESSAGE_END: &str = "000 gave errno 000\n";

/// A syscall's number, its six arguments, and the flags above.
pub type Step = [usize; 8];

global_asm!(
    ".pushsection .rodata.sinter_restorer, \"a\"",
    ".globl sinter_restorer",
    ".hidden sinter_restorer",
    "sinter_restorer:",
    // The auxiliary vector lies after the arguments and the environment.
    "mov rax, [rsp]; lea rsi, [rsp + rax * 8 + 16]",
    "2: lodsq; test rax, rax; jnz 2b",
    "3: lodsq; mov rdx, rax; lodsq; cmp rdx, {vdso}; je 4f; test rdx, rdx; jnz 3b",
    "4: mov r12, rax",
    "lea r13, [rip + 9f]; mov rbx, [r13]; mov rsp, [r13 + 8]",
    "5: mov rax, [rbx]; mov rdi, [rbx + 8]; mov rsi, [rbx + 16]; mov rdx, [rbx + 24]",
    "mov r10, [rbx + 32]; mov r8, [rbx + 40]; mov r9, [rbx + 48]",
    "mov r14, [rbx + 56]; add rbx, 64",
    "test r14b, {jumps}; cmovnz rbx, rdi; jnz 5b",
    "test r14b, {sets_gs}; jz 2f; wrgsbase rdi; jmp 5b",
    "2: test r14b, {adds}; jz 2f",
    "lea rax, [rbx + 8]; test rdi, rdi; cmovz rdi, rax",
    "mov eax, [rsi]; sub eax, edx; imul eax, r10d; lock add [rdi], eax; jmp 5b",
    "2: test r14b, {after_result}; cmovnz rsi, r15",
    "test r14b, {from_vdso}; jz 6f; add rdi, r12",
    "6: syscall; mov r15, rax",
    "test r14b, {starts_thread}; jz 3f; test rax, rax; cmovz rbx, r9",
    "3: cmp rax, -4095; jb 5b",
    "test r14b, {may_fail}; jnz 5b",
    // Three digits of the errno, and then of the number.
    "neg eax; mov rsi, [r13 + 16]; mov rdx, [r13 + 24]; lea rdi, [rsi + rdx - 2]; mov r8b, 10; mov r9b, 2",
    "7: mov ecx, 3",
    "8: div r8b; mov r10d, eax; shr r10d, 8; add [rdi], r10b; movzx eax, al; dec rdi; loop 8b",
    "mov eax, [rbx - 64]; sub rdi, {between}; dec r9b; jnz 7b",
    "mov edi, 2; mov eax, {write}; syscall",
    "mov edi, 126; mov eax, {exit}; syscall",
    ".org sinter_restorer + {bytes}, 0xcc",
    "9:",
    ".popsection",
    vdso = const linux_raw_sys::auxvec::AT_SYSINFO_EHDR,
    from_vdso = const FROM_VDSO,
    may_fail = const MAY_FAIL,
    after_result = const AFTER_RESULT,
    starts_thread = const STARTS_THREAD,
    jumps = const JUMPS,
    adds = const ADDS,
    sets_gs = const SETS_GS,
    between = const MESSAGE_END.len() - 7,
    write = const linux_raw_sys::general::__NR_write,
    exit = const linux_raw_sys::general::__NR_exit_group,
    bytes = const CODE_BYTES,
);

// SAFETY: the assembly above defines that many bytes, which nothing writes.
unsafe extern "C" {
    safe static sinter_restorer: [u8; CODE_BYTES];
}

/// The code, which runs at any address. Four words must follow it: the address of the first [`Step`], the stack pointer,
/// and the address and the length of a writable message. If a step fails, it prints that and exits with 126.
pub fn code() -> &'static [u8; CODE_BYTES] {
    &sinter_restorer
}
