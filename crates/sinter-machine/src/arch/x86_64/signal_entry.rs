//! Where the kernel enters for a real signal, and how that is told from a guest's jump to the same place.
//!
//! While a guest runs, a true frame lies on the worker's own signal stack, which guests cannot write. An old frame, or
//! a fake one made of registers that the kernel saved there, lacks the cookie: a secret that is registered as the
//! handler's return address, and wiped on entry. Only its negative is ever loaded, so no saved register holds it.
//!
//! A guest can clear GS by loading a selector, and unless isolation is strict it can set it. The worker's block is then
//! found by the thread's id.

use core::arch::global_asm;
use core::mem::offset_of;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::errno::Result;
use crate::gate::label;
use crate::raw::call;
use crate::spawn::SIGNAL_STACK_BYTES;
use crate::strict::guarded;
use crate::worker::Worker;
use crate::{arena, keys, trap};

static NEGATED_COOKIE: AtomicUsize = AtomicUsize::new(0);

global_asm!(
    ".globl sinter_keyed_signal_entry, sinter_signal_entry, sinter_undispatched",
    // The kernel enters with rights to key 0 only, so the stack is out of reach until WRPKRU.
    "sinter_keyed_signal_entry:",
    "mov eax, {monitor_only}",
    "xor ecx, ecx",
    "xor edx, edx",
    guarded!("wrpkru"),
    "cmp eax, {monitor_only}",
    "jne 9f",
    "sinter_signal_entry:",
    "mov rsi, [rip + {workers}]",
    "rdgsbase rdi",
    "cmp rdi, rsi",
    "jb 4f",
    "cmp rdi, [rip + {workers} + 8]",
    "jae 4f",
    "2: cmp byte ptr [rdi + {in_guest}], 0",
    "je 3f",
    "mov rax, rsp",
    "sub rax, [rdi + {stacks}]",
    "cmp rax, {stack_bytes}",
    "jae 9f",
    "test al, 7",
    "jnz 9f",
    "mov rax, [rip + {negated_cookie}]",
    "add rax, [rsp]",
    "jnz 9f",
    "3: mov byte ptr [rdi + {selector}], 0",
    "mov qword ptr [rsp], 0x202",
    "popfq",
    "mov rsi, rsp",
    "call {handle}",
    "mov eax, 15", // rt_sigreturn
    "syscall",
    "4: mov eax, 186", // gettid
    "syscall",
    "sinter_undispatched:",
    "lea rdi, [rsi - {worker_bytes}]",
    "5: add rdi, {worker_bytes}",
    "cmp [rdi + {tid}], eax",
    "jne 5b",
    "jmp 2b",
    "9: xor eax, eax",
    "ud2",
    monitor_only = const keys::MONITOR_ONLY,
    workers = sym arena::WORKERS,
    worker_bytes = const size_of::<Worker>(),
    in_guest = const offset_of!(Worker, in_guest),
    selector = const offset_of!(Worker, selector),
    stacks = const offset_of!(Worker, stacks),
    tid = const offset_of!(Worker, tid),
    stack_bytes = const SIGNAL_STACK_BYTES,
    negated_cookie = sym NEGATED_COOKIE,
    handle = sym trap::handle,
);

/// The handler and the return address to register.
pub(crate) fn handler_and_cookie() -> (usize, usize) {
    let handler = if keys::are_enabled() { label!(sinter_keyed_signal_entry) } else { label!(sinter_signal_entry) };
    (handler, NEGATED_COOKIE.load(Relaxed).wrapping_neg())
}

/// Makes the cookie a secret. The handlers have to be registered again before a guest runs.
pub(crate) fn choose_cookie() -> Result<()> {
    // SAFETY: the kernel writes one word, which no other thread exists to read. So few bytes always come whole.
    unsafe { call!(__NR_getrandom, NEGATED_COOKIE.as_ptr(), size_of::<usize>(), 0) }.map(drop)
}
