//! The entry point, the allocator and the panic handler.

use alloc::format;
use core::arch::global_asm;
use core::panic::PanicInfo;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::elf::{DT_RELA, DT_RELASZ};
use sinter_control::pod::{NO_FSGSBASE, NO_MEMORY};
use sinter_machine::errno::{ENOMEM, ENOSYS};
use sinter_machine::heap::Heap;
use sinter_machine::{arena, boot, spawn};
use sinter_monitor::host::link::{Link, fatal};

/// The status of a space that could not go on.
const FAILED: u8 = 125;

#[global_allocator]
static HEAP: Heap = Heap;

// No Rust code may run before the relocations are applied. A static PIE has only relative ones: an offset, a kind and
// an addend each. The dynamic section gives their address and their size.
global_asm!(
    ".globl _start",
    "_start:",
    "lea rsi, [rip + __ehdr_start]",
    "lea rax, [rip + _DYNAMIC]",
    "xor edx, edx",
    "xor ecx, ecx",
    "2: cmp qword ptr [rax], {address_tag}",
    "cmove rdx, [rax + 8]",
    "cmp qword ptr [rax], {size_tag}",
    "cmove rcx, [rax + 8]",
    "add rax, 16",
    "cmp qword ptr [rax], 0",
    "jne 2b",
    "add rdx, rsi",
    "3: mov rax, [rdx + 16]",
    "mov rdi, [rdx]",
    "add rax, rsi",
    "mov [rsi + rdi], rax",
    "add rdx, 24",
    "sub rcx, 24",
    "ja 3b",
    "mov rdi, rsp",
    "xor ebp, ebp",
    "call {relocated}",
    // `core` and `alloc` come compiled for unwinding, and name these. Nothing here unwinds.
    ".globl rust_eh_personality, _Unwind_Resume",
    "rust_eh_personality:",
    "_Unwind_Resume:",
    "ud2",
    address_tag = const DT_RELA,
    size_tag = const DT_RELASZ,
    relocated = sym relocated,
);

unsafe extern "sysv64" fn relocated(stack: *const usize, base: usize) -> ! {
    // SAFETY: `_start` has relocated the image, and passes the kernel's stack pointer and the header's address.
    let (step, errno) = unsafe { boot::start(stack, base, main) };
    if let Some(socket) = boot::take_pod_socket().filter(|_| arena::is_open()) {
        Link::for_pod(socket);
        fatal(format!("cannot {step}: {errno:?}"));
    }
    spawn::exit_space(match errno {
        ENOMEM => NO_MEMORY,
        ENOSYS => NO_FSGSBASE,
        _ => FAILED,
    })
}

fn main() -> ! {
    match boot::take_pod_socket() {
        Some(socket) => sinter_monitor::control::main(socket),
        None => spawn::exit_space(FAILED),
    }
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    static PANICKING: AtomicBool = AtomicBool::new(false);
    if PANICKING.swap(true, Relaxed) {
        spawn::exit_space(FAILED);
    }
    fatal(format!("the monitor has a bug: {info}"))
}
