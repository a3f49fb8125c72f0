//! Forking a space into a monitor of its own.
//!
//! The fork keeps the image where it is, so patched sites still reach the gate. It lets go of all that it shared with
//! the old monitor, and then boots as if the kernel had just executed it. Until then it has no worker, so it makes
//! only bare syscalls.

use core::arch::asm;
use core::mem::MaybeUninit;

use linux_raw_sys::general::{
    __NR_pkey_alloc, CLONE_PARENT, MADV_DONTNEED, MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE, SIGCHLD,
};
use sinter_seccomp::inherited;

use crate::boot::{self, POD_SOCKET};
use crate::raw::{decode, number, pad};
use crate::worker::{ARCH_SET_GS, Worker};
use crate::{HostFd, Result, arena, seccomp, vdso};

/// The status of a fork that could not boot.
const FAILED: usize = 125;

/// Forks the calling space, and boots a new monitor there, which finds `socket` as its pod socket. Of the old monitor's
/// memory and descriptors it keeps nothing else. Returns its pid.
pub fn fork(socket: &HostFd) -> Result<i32> {
    const FLAGS: u32 = CLONE_PARENT | SIGCHLD;
    let result: usize;
    // SAFETY: the child must not use a stack that it shares. It runs on its private copy of the kernel's first stack, on
    // which nothing has run since the boot, and never returns. The parent's registers are as after any syscall.
    unsafe {
        asm!(
            "syscall", "test rax, rax", "jnz 2f",
            "xor ebp, ebp", "mov rdi, r12", "call {restart}", "2:",
            restart = sym restart, inlateout("rax") number!(__NR_clone, FLAGS) => result,
            in("rdi") FLAGS as usize, in("rsi") boot::host_stack() & !15, in("rdx") 0, in("r10") 0,
            in("r8") 0, in("r12") socket.number() as usize, clobber_abi("sysv64"),
        );
    }
    decode(result).map(|pid| pid as i32)
}

/// # Safety
/// The call, with these arguments, must not break what Rust assumes of its memory and descriptors.
unsafe fn bare<const N: usize>(number: usize, arguments: [usize; N]) -> Result<usize> {
    let result;
    let [first, second, third, fourth, fifth, sixth] = pad(arguments);
    // SAFETY: the caller answers for the call's effects; the kernel changes only rax, rcx and r11.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") first, in("rsi") second, in("rdx") third,
            in("r10") fourth, in("r8") fifth, in("r9") sixth, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    decode(result)
}

/// # Safety
/// It must be the first code of a process that [`fork`] has made.
unsafe extern "sysv64" fn restart(socket: usize) -> ! {
    // Even `memcpy` writes to the block that GS points at, so this stands for one until the boot has its own.
    let mut block = MaybeUninit::<Worker>::zeroed();
    // SAFETY: the block must outlive its use, and this function never returns.
    let has_block = unsafe { bare(number!(__NR_arch_prctl, ARCH_SET_GS), [ARCH_SET_GS, block.as_mut_ptr() as usize]) };
    let (stack, base, main) = (boot::host_stack(), boot::text().start, boot::main());
    let forbidden = inherited::forbidden();
    // SAFETY: the process must have one thread that uses nothing of the old monitor's again, which holds by the caller's
    // promise. `start` needs an image that is just relocated, which `forget` leaves, and the first boot's arguments.
    unsafe {
        if let (Some(main), Ok(())) = (main, has_block.and_then(|_| forget(socket))) {
            inherited::forbid(forbidden);
            seccomp::note_inherited();
            let _ = boot::start(stack as *const usize, base, main);
        }
        loop {
            let _ = bare(number!(__NR_exit_group), [FAILED]);
        }
    }
}

/// Undoes the boot. Every static has its first value afterwards.
///
/// # Safety
/// The process must have one thread, which uses no descriptor, static or heap block that it knew before.
unsafe fn forget(socket: usize) -> Result<()> {
    let (arena, vdso, (variables, first_values)) = (arena::whole(), vdso::pages(), boot::variables());
    let may_have_keys = !inherited::forbids(__NR_pkey_alloc);
    let (writable, private) = ((PROT_READ | PROT_WRITE) as usize, (MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED) as usize);
    // SAFETY: what is closed, unmapped or replaced must be out of use, which the caller promises. The first values lie in
    // a mapping of their own, and are no longer than the variables.
    unsafe {
        if socket != POD_SOCKET {
            bare(number!(__NR_dup3), [socket, POD_SOCKET, 0])?;
        }
        bare(number!(__NR_close_range), [0, POD_SOCKET - 1, 0])?;
        bare(number!(__NR_close_range), [POD_SOCKET + 1, u32::MAX as usize, 0])?;
        bare(number!(__NR_munmap), [arena.start, arena.len()])?;
        bare(number!(__NR_mmap), [variables.start, variables.len(), writable, private, usize::MAX, 0])?;
        (variables.start as *mut u8).copy_from_nonoverlapping(first_values.start as *const u8, first_values.len());
        bare(number!(__NR_munmap), [first_values.start, first_values.len()])?;
        // This takes the diversion out, which the boot puts back. A vDSO that refuses it has never been changed.
        let _ = bare(number!(__NR_madvise), [vdso.start, vdso.len(), MADV_DONTNEED as usize]);
        // The guest's pages keep their key, and the boot takes the same numbers again. Without keys the calls fail.
        (1..16).filter(|_| may_have_keys).for_each(|key| _ = bare(number!(__NR_pkey_free), [key]));
    }
    Ok(())
}
