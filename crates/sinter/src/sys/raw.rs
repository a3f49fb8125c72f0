//! Syscalls by number.

use std::arch::asm;
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::io::{Errno, Result};
use rustix::thread::{CapabilitySets, capabilities};
use sinter_seccomp::inherited;

fn result(value: isize) -> Result<usize> {
    if (-4095..0).contains(&value) { Err(Errno::from_raw_os_error(-value as i32)) } else { Ok(value as usize) }
}

/// Makes a syscall with up to four arguments, unless an inherited filter forbids it.
///
/// # Safety
///
/// The call must touch only memory that it may, and close only descriptors that nothing will use again.
pub unsafe fn syscall(number: libc::c_long, [first, second, third, fourth]: [usize; 4]) -> Result<usize> {
    if inherited::forbids(number as u32) {
        return Err(Errno::PERM);
    }
    let value: isize;
    // SAFETY: the caller answers for the call's effects. The instruction changes only rax, rcx and r11.
    unsafe {
        asm!("syscall", inlateout("rax") number => value, in("rdi") first, in("rsi") second, in("rdx") third,
            in("r10") fourth, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result(value)
}

/// `capset`. Where an inherited filter forbids that, only sets that are in force already can be had.
pub fn set_capabilities(sets: CapabilitySets) -> Result<()> {
    if !inherited::forbids(libc::SYS_capset as u32) {
        return rustix::thread::set_capabilities(None, sets);
    }
    if capabilities(None)? == sets { Ok(()) } else { Err(Errno::PERM) }
}

/// Ends this process at once.
pub fn exit(status: i32) -> ! {
    // SAFETY: `exit_group` takes no pointer and does not return.
    unsafe { asm!("syscall", in("rax") libc::SYS_exit_group, in("edi") status, options(noreturn, nostack)) }
}

/// Closes every descriptor but those in `keep`, which ascend.
///
/// # Safety
///
/// Nothing in this process may use or drop one of the others afterwards.
pub unsafe fn close_all_but(keep: &[RawFd]) {
    let mut first = 0;
    for &kept in keep.iter().chain(&[RawFd::MAX]) {
        if kept > first {
            // SAFETY: the caller has given these up. The call cannot fail for a range in order.
            let _ = unsafe { syscall(libc::SYS_close_range, [first as usize, kept as usize - 1, 0, 0]) };
        }
        first = kept.saturating_add(1);
    }
}

/// Starts a process that shares this one's memory and runs `entry(argument)`. Returns its pid.
///
/// `released` is for `CLONE_CHILD_CLEARTID`.
///
/// # Safety
///
/// `stack_top` must be 16-byte aligned and the end of memory that only the child uses, and `released` must stay valid,
/// until the child exits or executes. `entry` must not allocate, panic or touch thread-local storage.
pub unsafe fn clone_vm(
    flags: libc::c_int,
    stack_top: *mut u8,
    released: *mut u32,
    entry: unsafe extern "C" fn(usize) -> !,
    argument: usize,
) -> Result<i32> {
    let value: isize;
    // SAFETY: the child leaves this block only into `entry`, on the stack that the caller vouches for. In the parent
    // the instruction changes only rax, rcx and r11.
    unsafe {
        asm!("syscall", "test rax, rax", "jnz 2f", "xor ebp, ebp", "mov rdi, r13", "call r12", "2:",
            inlateout("rax") libc::SYS_clone => value, in("rdi") (flags | libc::CLONE_VM | libc::SIGCHLD) as usize,
            in("rsi") stack_top, in("rdx") 0, in("r10") released, in("r8") 0, in("r12") entry, in("r13") argument,
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    result(value).map(|pid| pid as i32)
}

/// Executes `path` in `directory`, or with an empty path the file that is open as that. Returns only a failure.
///
/// # Safety
///
/// `argv` and `env` must be null-ended arrays of C strings.
pub unsafe fn execute_at(
    directory: BorrowedFd<'_>,
    path: &CStr,
    argv: *const *const u8,
    env: *const *const u8,
) -> Errno {
    let value: isize;
    // SAFETY: the kernel only reads the arrays and the path. The instruction changes only rax, rcx and r11.
    unsafe {
        asm!("syscall", inlateout("rax") libc::SYS_execveat => value, in("rdi") directory.as_raw_fd() as isize,
            in("rsi") path.as_ptr(), in("rdx") argv, in("r10") env, in("r8") libc::AT_EMPTY_PATH as usize,
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    Errno::from_raw_os_error(-value as i32)
}
