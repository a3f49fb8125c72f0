//! The entry point, the allocator and the panic handler.

use alloc::format;
use core::arch::global_asm;
use core::panic::PanicInfo;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::arena;
use sinter_machine::boot::{self, Image};
use sinter_machine::heap::Heap;
use sinter_machine::{PAGE_SIZE, spawn};
use sinter_monitor::host::link::{Link, fatal};

/// The status of a space that could not go on.
const FAILED: u8 = 125;

#[global_allocator]
static HEAP: Heap = Heap;

// No Rust code may run before the relocations are applied. A static PIE has only relative ones: an offset, a kind and
// an addend each. The dynamic section gives their address (tag 7) and their size (tag 8).
global_asm!(
    ".globl _start",
    "_start:",
    "lea rsi, [rip + __ehdr_start]",
    "lea rax, [rip + _DYNAMIC]",
    "xor edx, edx",
    "xor ecx, ecx",
    "2: cmp qword ptr [rax], 7",
    "cmove rdx, [rax + 8]",
    "cmp qword ptr [rax], 8",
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
    relocated = sym relocated,
);

/// Reads the image's own program headers.
///
/// # Safety
/// `base` must be the address of its ELF header.
unsafe fn describe(base: usize) -> Image {
    const LOAD: u32 = 1;
    const RELOCATED_CONSTANTS: u32 = 0x6474_e552;
    const WRITABLE: usize = 2 << 32;
    // SAFETY: the linker put the ELF header and the program headers, seven words each, at the start of the image.
    let headers = unsafe {
        let (offset, count) = (((base + 32) as *const usize).read(), ((base + 56) as *const u16).read());
        core::slice::from_raw_parts((base + offset) as *const [usize; 7], count.into())
    };
    let writable = || headers.iter().filter(|header| header[0] as u32 == LOAD && header[0] & WRITABLE != 0);
    let page = |address: usize| base + address / PAGE_SIZE * PAGE_SIZE;
    let start = page(writable().map(|header| header[2]).min().unwrap_or(0));
    let constants = headers.iter().find(|header| header[0] as u32 == RELOCATED_CONSTANTS && page(header[2]) == start);
    let variables = constants.map_or(start, |header| page(header[2] + header[5]));
    let end = |size: usize| base + writable().map(|header| header[2] + header[size]).max().unwrap_or(0);
    Image { text: base..start, data: start..end(5).next_multiple_of(PAGE_SIZE), variables, zeroes: end(4) }
}

unsafe extern "sysv64" fn relocated(stack: *const usize, base: usize) -> ! {
    // SAFETY: `_start` has relocated the image, and passes the kernel's stack pointer and the header's address.
    let (step, errno) = unsafe { boot::start(stack, describe(base), main) };
    if let Some(socket) = boot::take_pod_socket().filter(|_| arena::is_open()) {
        Link::for_pod(socket);
        fatal(format!("cannot {step}: {errno:?}"));
    }
    spawn::exit_space(FAILED)
}

fn main() -> ! {
    #[cfg(counting)]
    crate::counting::start();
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
