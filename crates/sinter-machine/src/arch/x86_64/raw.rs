//! The only way into the kernel. The typed calls of [`crate::sys`] are written with these macros.
//!
//! Each use of a macro records its syscall in the `sinter_host_calls` section, so the [allow-list](crate::seccomp) is
//! derived from the code. Each call is a [checkpoint], so it may also end with `EOWNERDEAD`: see [`recovery`].

use core::arch::asm;
use core::mem::offset_of;

use crate::errno::{EINTR, EOWNERDEAD, EPERM, ERESTARTSYS, Errno, Result};
use crate::gate::label;
use crate::timers::Timer;
use crate::worker::{self, Worker};
use crate::{Once, checkpoint, recovery};

/// Puts entries on the allow-list.
macro_rules! record {
    ($($entry:expr),+) => {{$({
        #[used]
        #[unsafe(link_section = "sinter_host_calls")]
        static ENTRY: sinter_seccomp::Entry = $entry;
    })+}};
}

/// Puts operations of a syscall on the allow-list.
macro_rules! operations {
    ($name:ident $(, $value:expr)+) => {
        $crate::raw::record!($(sinter_seccomp::Entry::operation(linux_raw_sys::general::$name, $value as u32)),+)
    };
}

/// Puts a syscall on the allow-list, given its arguments, and evaluates to its number.
///
/// Of a call that has a [selector](sinter_seccomp::selector), only the operation is listed, so that argument must be a
/// constant. Where it is not, write the name in brackets, which lists nothing, and use [`operations`].
macro_rules! number {
    ([$name:ident] $($rest:tt)*) => { linux_raw_sys::general::$name as usize };
    (__NR_arch_prctl $($rest:tt)*) => { $crate::raw::number!(@first __NR_arch_prctl $($rest)*) };
    (__NR_clone $($rest:tt)*) => { $crate::raw::number!(@first __NR_clone $($rest)*) };
    (__NR_prctl $($rest:tt)*) => { $crate::raw::number!(@first __NR_prctl $($rest)*) };
    (__NR_fcntl, $file:expr, $($rest:tt)*) => { $crate::raw::number!(@first __NR_fcntl, $($rest)*) };
    (__NR_getsockopt, $file:expr, $($rest:tt)*) => { $crate::raw::number!(@first __NR_getsockopt, $($rest)*) };
    (__NR_io_uring_register, $file:expr, $($rest:tt)*) => {
        $crate::raw::number!(@first __NR_io_uring_register, $($rest)*)
    };
    (__NR_ioctl, $file:expr, $($rest:tt)*) => { $crate::raw::number!(@first __NR_ioctl, $($rest)*) };
    (__NR_setsockopt, $file:expr, $($rest:tt)*) => { $crate::raw::number!(@first __NR_setsockopt, $($rest)*) };
    (@first $name:ident, $operation:expr $(, $argument:expr)*) => {{
        $crate::raw::operations!($name, $operation);
        linux_raw_sys::general::$name as usize
    }};
    ($name:ident $(, $argument:expr)*) => {{
        $crate::raw::record!(sinter_seccomp::Entry::call(linux_raw_sys::general::$name));
        linux_raw_sys::general::$name as usize
    }};
}

/// Matches an ioctl's request against those given, and puts them all on the allow-list.
macro_rules! match_ioctl {
    ($request:expr, { $($($first:ident $(..= $last:ident)?)|+ => $result:expr,)+ }) => {{
        $crate::raw::record!($($({
            let range = [$first $(, $last)?];
            sinter_seccomp::Entry::operations(linux_raw_sys::general::__NR_ioctl, range[0], range[range.len() - 1])
        }),+),+);
        match $request {
            $($($first $(..= $last)?)|+ => Some($result),)+
            _ => None,
        }
    }};
}

/// Makes a host call that waits for nobody, again if a kick interrupts it.
macro_rules! call {
    ($name:tt $(, $argument:expr)* $(,)?) => {
        $crate::raw::retrying($crate::raw::number!($name $(, $argument)*), $crate::raw::pad([$($argument as usize),*]))
    };
}

/// Makes a host call once: a kick may end it with `EINTR`.
macro_rules! call_once {
    ($name:tt $(, $argument:expr)* $(,)?) => {
        $crate::raw::once($crate::raw::number!($name $(, $argument)*), $crate::raw::pad([$($argument as usize),*]))
    };
}

/// Makes a host call that may sleep for long. If it sleeps while the running fiber is interrupted, it ends with
/// `ERESTARTSYS`.
macro_rules! call_interruptibly {
    ($name:tt $(, $argument:expr)* $(,)?) => {
        $crate::raw::interruptibly($crate::raw::number!($name $(, $argument)*), $crate::raw::pad([$($argument as usize),*]))
    };
}

pub(crate) use {call, call_interruptibly, call_once, match_ioctl, number, operations, record};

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
    if recovery::is_refused(number) {
        return Err(EOWNERDEAD);
    }
    if sinter_seccomp::inherited::forbids(number as u32) {
        return Err(EPERM);
    }
    let result;
    // SAFETY: the caller answers for the call's effects. The registers that a checkpoint loses are declared so.
    unsafe {
        asm!(checkpoint::enter!(), "syscall", checkpoint::leave!(), checkpoint = const checkpoint::OFFSET,
            inlateout("rax") number => result, in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5], clobber_abi("sysv64"));
    }
    decode(result)
}

static BEFORE_RETRY: Once<fn() -> Result<()>> = Once::new();

/// Has `hook` called whenever a kick has interrupted a host call that is to be made again, unless the worker holds a
/// lock. If it fails, so does the call.
pub fn on_interrupted_call(hook: fn() -> Result<()>) {
    BEFORE_RETRY.get_or_init(|| hook);
}

#[cold]
fn before_retry() -> Result<()> {
    BEFORE_RETRY.get().filter(|_| !worker::current().holds_lock()).map_or(Ok(()), |hook| hook())
}

/// Points GS at `base`. It is the one call that does not use GS itself.
///
/// # Safety
/// `base` must be a worker's block that no other thread has. Until there is one, it must have room for a checkpoint.
pub(crate) unsafe fn set_gs(base: usize) -> Result<()> {
    let result;
    // SAFETY: the caller answers for the base; the kernel changes only rax, rcx and r11.
    unsafe {
        asm!("syscall", inlateout("rax") number!(__NR_arch_prctl, worker::ARCH_SET_GS) => result,
            in("rdi") worker::ARCH_SET_GS, in("rsi") base, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    decode(result).map(drop)
}

/// # Safety
/// As for [`once`].
#[inline(always)]
pub(crate) unsafe fn retrying(number: usize, arguments: [usize; 6]) -> Result<usize> {
    loop {
        // SAFETY: the caller's promise holds for each attempt.
        match unsafe { once(number, arguments) } {
            Err(EINTR) => before_retry()?,
            Err(EOWNERDEAD) if recovery::is_repeatable(number) && !recovery::is_refused(number) => {}
            result => return result,
        }
    }
}

/// The length of the code in [`interruptibly`] that compares the kick count and enters the kernel.
const GUARD_BYTES: usize = 13;

/// For a thread that a kick has stopped at `rip`: where the comparison starts, if it was about to enter the kernel in
/// [`interruptibly`], or is to enter it again. Going back there loses no kick between the look at the interrupt flag and
/// the sleep.
pub(crate) fn guard_around(rip: usize) -> Option<usize> {
    // SAFETY: this is no instruction. It makes the section exist in a unit test that has no such call.
    unsafe { asm!(".pushsection sinter_kick_guards, \"aR\"", ".popsection", options(nomem, nostack, preserves_flags)) };
    let (start, end) = (label!(__start_sinter_kick_guards), label!(__stop_sinter_kick_guards));
    // SAFETY: the linker puts these symbols around a read-only section that holds only distances of 32 bits.
    let distances = unsafe { core::slice::from_raw_parts(start as *const i32, (end - start) / 4) };
    let mut guards = distances.iter().map(|distance| (&raw const *distance as usize).wrapping_add(*distance as usize));
    guards.find(|&guard| rip.wrapping_sub(guard) < GUARD_BYTES)
}

/// # Safety
/// As for [`once`].
#[inline(always)]
pub(crate) unsafe fn interruptibly(number: usize, arguments: [usize; 6]) -> Result<usize> {
    let (worker, mut kicker) = (worker::current(), None);
    loop {
        let kicks = worker.kicks.load(core::sync::atomic::Ordering::Acquire);
        if kicker.is_none() && crate::fiber::is_interrupted() {
            core::hint::cold_path();
            // Linux interrupts only a call that sleeps. So make the call, and let a timer end it if it does.
            kicker = Some(Timer::kicking().map_err(|_| ERESTARTSYS)?);
        }
        let (result, was_kicked): (usize, u8);
        if recovery::is_refused(number) {
            return Err(EOWNERDEAD);
        }
        // It stands in line, for a return or a computed jump just after a syscall is mispredicted.
        // SAFETY: the caller answers for the call's effects. The registers that a checkpoint loses are declared so.
        unsafe {
            asm!(checkpoint::enter!(), "2: cmp r11d, dword ptr gs:[{kicks}]", ".byte 0x75, 2", "syscall", "3:",
                checkpoint::leave!(), "setne cl",
                ".if 3b - 2b - {length}", ".error \"the guard has another length\"", ".endif",
                ".pushsection sinter_kick_guards, \"aR\"", ".p2align 2", ".long 2b - .", ".popsection",
                kicks = const offset_of!(Worker, kicks), length = const GUARD_BYTES, checkpoint = const checkpoint::OFFSET,
                inlateout("rax") number => result, in("rdi") arguments[0],
                in("rsi") arguments[1], in("rdx") arguments[2], in("r10") arguments[3], in("r8") arguments[4],
                in("r9") arguments[5], out("cl") was_kicked, inlateout("r11") kicks as usize => _,
                clobber_abi("sysv64"));
        }
        if was_kicked != 0 {
            core::hint::cold_path();
            // The two bytes above, a `jne`, skipped the call. Flags tell so, since with FRED a syscall leaves rcx alone.
            continue;
        }
        let Err(errno) = decode(result) else { return Ok(result) };
        core::hint::cold_path();
        match errno {
            EINTR if crate::fiber::is_interrupted() => return Err(ERESTARTSYS),
            EINTR => before_retry()?,
            _ => return Err(errno),
        }
    }
}
