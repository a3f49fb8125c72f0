//! The only way into the kernel. The typed calls of [`crate::sys`] are written with these macros.
//!
//! Each use of a macro records its syscall's number in the `sinter_host_calls` section, so the list of host calls is
//! derived from the code.

use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;

use crate::errno::{EINTR, ERESTARTSYS, Errno, Result};
use crate::worker::{self, Worker};

/// Records a syscall's number, and evaluates to it.
macro_rules! number {
    ($name:ident) => {{
        #[used]
        #[unsafe(link_section = "sinter_host_calls")]
        static NUMBER: u32 = linux_raw_sys::general::$name;
        linux_raw_sys::general::$name as usize
    }};
}

/// Makes a host call that waits for nobody, again if a tick interrupts it.
macro_rules! call {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        $crate::raw::retrying($crate::raw::number!($name), $crate::raw::pad([$($argument as usize),*]))
    };
}

/// Makes a host call once: a tick may end it with `EINTR`.
macro_rules! call_once {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        $crate::raw::once($crate::raw::number!($name), $crate::raw::pad([$($argument as usize),*]))
    };
}

/// Makes a host call that may sleep for long. If it sleeps while the running fiber is interrupted, it ends with
/// `ERESTARTSYS`.
macro_rules! call_interruptibly {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        $crate::raw::interruptibly($crate::raw::number!($name), $crate::raw::pad([$($argument as usize),*]))
    };
}

pub(crate) use {call, call_interruptibly, call_once, number};

#[inline(always)]
pub(crate) fn pad<const N: usize>(given: [usize; N]) -> [usize; 6] {
    core::array::from_fn(|index| if index < N { given[index] } else { 0 })
}

#[inline(always)]
pub(crate) fn decode(result: usize) -> Result<usize> {
    if result > -4096isize as usize { Err(Errno(result.wrapping_neg() as u64)) } else { Ok(result) }
}

/// # Safety
/// The call, with these arguments, must not break what Rust assumes of its memory and descriptors.
#[inline(always)]
pub(crate) unsafe fn once(number: usize, arguments: [usize; 6]) -> Result<usize> {
    let result;
    // SAFETY: the caller answers for the call's effects; the kernel changes only rax, rcx and r11.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") arguments[0], in("rsi") arguments[1],
            in("rdx") arguments[2], in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
            lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    decode(result)
}

/// # Safety
/// As for [`once`].
#[inline(always)]
pub(crate) unsafe fn retrying(number: usize, arguments: [usize; 6]) -> Result<usize> {
    loop {
        // SAFETY: the caller's promise holds for each attempt.
        match unsafe { once(number, arguments) } {
            Err(EINTR) => {}
            result => return result,
        }
    }
}

/// What the guarded call returns if a kick came before the kernel was entered. No syscall returns it.
const KICKED: Errno = Errno(4095);

// Enters the kernel unless the worker's kick count differs from r11d. A kick that lands between the two labels
// restarts the check, so none is lost between looking at the interrupt flag and going to sleep. It goes on at r12, and
// not by `ret`, which the kernel's mitigations leave to be mispredicted.
global_asm!(
    ".globl sinter_guarded_call, sinter_guarded_call_end",
    "sinter_guarded_call:",
    "cmp r11d, dword ptr gs:[{kicks}]",
    "jne 2f",
    "syscall",
    "sinter_guarded_call_end:",
    "jmp r12",
    "2: mov rax, -{kicked}",
    "jmp r12",
    kicks = const offset_of!(Worker, kicks),
    kicked = const KICKED.0,
);

/// # Safety
/// As for [`once`].
#[inline(always)]
pub(crate) unsafe fn interruptibly(number: usize, arguments: [usize; 6]) -> Result<usize> {
    let worker = worker::current();
    loop {
        let kicks = worker.kicks.load(core::sync::atomic::Ordering::Acquire);
        if crate::fiber::is_interrupted() {
            // Linux interrupts only a call that sleeps. So make the call, and let a tick end it if it does.
            worker.set_tick(worker::TICK_NS);
        }
        let result;
        // SAFETY: the caller answers for the call's effects; the routine changes only rax, rcx and r11.
        unsafe {
            asm!("lea r12, [rip + 2f]", "jmp sinter_guarded_call", "2:",
                inlateout("rax") number => result, in("rdi") arguments[0],
                in("rsi") arguments[1], in("rdx") arguments[2], in("r10") arguments[3], in("r8") arguments[4],
                in("r9") arguments[5], lateout("rcx") _, inlateout("r11") kicks as usize => _, out("r12") _,
                options(nostack));
        }
        match decode(result) {
            Err(KICKED) => {}
            Err(EINTR) if crate::fiber::is_interrupted() => return Err(ERESTARTSYS),
            Err(EINTR) => {
                // The call sleeps, so ticks serve nothing. The pending one makes the scheduler start them again.
                worker.set_tick(0);
                worker.attention.store(true, Relaxed);
            }
            result => return result,
        }
    }
}
