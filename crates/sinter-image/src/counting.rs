//! Saves the counts of an image that `scripts/train-monitor` has had instrumented. No other build has this module.

use core::arch::asm;
use core::ffi::c_void;

use linux_raw_sys::general::{self as linux, O_CREAT, O_TRUNC, O_WRONLY, SIGKILL};
use linux_raw_sys::prctl::PR_SET_PDEATHSIG;

const FOLDER: &str = env!("SINTER_COUNTS");
const PERIOD_NS: usize = 200_000_000;
/// For the profile, which takes about 1 MiB, and the stack of the process that saves it.
const ROOM_BYTES: usize = 64 << 20;
const READ_WRITE: u32 = linux::PROT_READ | linux::PROT_WRITE;
const PRIVATE: u32 = linux::MAP_PRIVATE | linux::MAP_ANONYMOUS;

/// With this defined, the linker leaves out the part of LLVM's runtime that needs a libc.
#[unsafe(no_mangle)]
static __llvm_profile_runtime: i32 = 0;

// The part that is left names these. With the counters that the compiler reserves, it needs none but the last.
core::arch::global_asm!(
    ".irp name, __assert_fail, calloc, fprintf, free, getenv, stderr, strtol",
    ".globl \\name",
    "\\name:",
    ".endr",
    "xor eax, eax",
    "ret",
    ".globl getpagesize",
    "getpagesize:",
    "mov eax, 4096",
    "ret",
);

#[repr(C)]
struct Writer {
    function: *const c_void,
    cursor: usize,
}

unsafe extern "C" {
    fn initBufferWriter(writer: *mut Writer, buffer: usize);
    fn lprofGetVPDataReader() -> *mut c_void;
    fn lprofWriteData(writer: *mut Writer, values: *mut c_void, skips_names: i32) -> i32;
}

/// # Safety
/// The call must not break what Rust assumes of its memory.
unsafe fn call(number: u32, arguments: [usize; 4]) -> usize {
    let result;
    // SAFETY: the caller answers for the call's effects; the kernel changes only rax, rcx and r11.
    unsafe {
        asm!("syscall", inlateout("rax") number as usize => result, in("rdi") arguments[0], in("rsi") arguments[1],
            in("rdx") arguments[2], in("r10") arguments[3], in("r8") 0, in("r9") 0, lateout("rcx") _, lateout("r11") _);
    }
    result
}

/// Starts a process that shares the counts and keeps writing them to a file, however the pod may end.
pub fn start() {
    // SAFETY: the child runs only `save`, on the top of a new private mapping, for the monitor's stacks are shared.
    unsafe {
        let room = call(linux::__NR_mmap, [0, ROOM_BYTES, READ_WRITE as usize, PRIVATE as usize]);
        asm!("syscall", "test eax, eax", "jnz 2f", "mov rdi, rdx", "call {save}", "2:", save = sym save,
            inlateout("rax") linux::__NR_clone => _, in("rdi") 0, in("rsi") room + ROOM_BYTES, in("rdx") room,
            lateout("rcx") _, lateout("r11") _);
    }
}

extern "sysv64" fn save(buffer: usize) -> ! {
    // The monitor's heap is not this process's to use, so the files' names are made on the stack.
    let mut whole = [0; FOLDER.len() + 18];
    let (folder, name) = whole.split_at_mut(FOLDER.len());
    folder.copy_from_slice(FOLDER.as_bytes());
    let now = sinter_machine::clock::now();
    name[0] = b'/';
    (0..16).for_each(|digit| name[1 + digit] = b'a' + (now >> (4 * digit) & 15) as u8);
    let mut partial = whole;
    partial[FOLDER.len() + 1] = b'.';
    let [whole, partial] = [&whole, &partial].map(|path| path.as_ptr() as usize);
    // SAFETY: the runtime writes only to the writer and the buffer, and the calls only read.
    unsafe {
        call(linux::__NR_prctl, [PR_SET_PDEATHSIG as usize, SIGKILL as usize, 0, 0]);
        call(linux::__NR_close_range, [0, u32::MAX as usize, 0, 0]);
        loop {
            call(linux::__NR_nanosleep, [[0, PERIOD_NS].as_ptr() as usize, 0, 0, 0]);
            let mut writer = Writer { function: core::ptr::null(), cursor: 0 };
            initBufferWriter(&raw mut writer, buffer);
            lprofWriteData(&raw mut writer, lprofGetVPDataReader(), 0);
            let file = call(linux::__NR_open, [partial, (O_WRONLY | O_CREAT | O_TRUNC) as usize, 0o644, 0]);
            if call(linux::__NR_write, [file, buffer, writer.cursor - buffer, 0]) == writer.cursor - buffer {
                call(linux::__NR_rename, [partial, whole, 0, 0]);
            }
            call(linux::__NR_close, [file, 0, 0, 0]);
        }
    }
}
