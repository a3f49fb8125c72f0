//! Real signals, all of which are the monitor's.
//!
//! One that finds guest code running ends [`Context::run`](crate::context::Context::run), and its handler never
//! returns. So no handler may change the signal mask. One that finds the monitor running only leaves a note.

use core::arch::global_asm;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{Relaxed, Release};

use linux_raw_sys::general::{
    SA_NODEFER, SA_ONSTACK, SA_RESTORER, SA_SIGINFO, SIG_SETMASK, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS,
    SIGTRAP, SIGURG, SIGXFSZ,
};
use linux_raw_sys::prctl::{PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON};

use crate::context::{Registers, State, Trap};
use crate::errno::Result;
use crate::gate::{EXIT_INTERRUPT, EXIT_TRAP, label};
use crate::raw::{call, number};
use crate::worker::{self, Worker};
use crate::{boot, vector};

/// The signal of ticks and kicks.
pub(crate) const KICK: u32 = SIGURG;
const HANDLED: [u32; 7] = [KICK, SIGSYS, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP];
const TRAP_FLAG: u64 = 0x100;
const RESUME_FLAG: u64 = 0x1_0000;

#[repr(C)]
struct Info {
    signal: u32,
    errno: i32,
    code: i32,
    address: usize,
    syscall: i32,
    architecture: u32,
}

#[repr(C)]
struct Frame {
    flags_link_and_stack: [u64; 5],
    registers: Registers,
    segments: u64,
    error: u64,
    trap_number: u64,
    old_mask: u64,
    fault_address: u64,
    vectors: *mut u8,
}

// The kernel enters with rights to key 0 only, so the stack is out of reach until WRPKRU.
global_asm!(
    ".globl sinter_signal_entry, sinter_signal_return",
    "sinter_signal_entry:",
    "cmp dword ptr gs:[{keyed}], 0",
    "je 2f",
    "mov r8, rdx",
    "mov eax, gs:[{monitor_rights}]",
    "xor ecx, ecx",
    "xor edx, edx",
    "wrpkru",
    "cmp eax, gs:[{monitor_rights}]",
    "jne 9f",
    "mov rdx, r8",
    "2: mov byte ptr gs:[{selector}], 0",
    "push 0x202",
    "popfq",
    "jmp {handle}",
    "9: ud2",
    "sinter_signal_return:",
    "mov eax, 15",
    "syscall",
    keyed = const offset_of!(Worker, keyed),
    selector = const offset_of!(Worker, selector),
    monitor_rights = const offset_of!(Worker, monitor_rights),
    handle = sym handle,
);

unsafe extern "sysv64" {
    fn sinter_leave(state: *mut State, exit: u32) -> !;
}

extern "sysv64" fn handle(signal: u32, info: &Info, frame: &mut Frame) {
    let worker = worker::current();
    let rip = frame.registers.rip as usize;
    let entering = (label!(sinter_enter)..label!(sinter_enter_end)).contains(&rip);
    let in_guest = worker.in_guest.load(Relaxed);
    // A fault's signal that some process sent has no code above zero. It counts as a kick.
    if signal == KICK || info.code <= 0 {
        worker.attention.store(true, Relaxed);
        worker.kicks.store(worker.kicks.load(Relaxed).wrapping_add(1), Release);
        if entering || (in_guest && !boot::text().contains(&rip)) {
            leave_guest(worker, frame, entering, EXIT_INTERRUPT);
        }
        if (label!(sinter_guarded_call)..label!(sinter_guarded_call_end)).contains(&rip) {
            frame.registers.rip = label!(sinter_guarded_call) as u64;
            // After a restart by the kernel r11 holds flags. Either way it must now differ from the count.
            frame.registers.r11 = (!worker.kicks.load(Relaxed)).into();
        }
    } else if signal == SIGTRAP && (label!(sinter_gate)..label!(sinter_gate_end)).contains(&rip) {
        frame.registers.rflags &= !TRAP_FLAG;
    } else if in_guest {
        let Info { code, address, architecture, .. } = *info;
        let trap = Trap { signal, code, address, architecture, number: frame.trap_number, error: frame.error };
        // SAFETY: while a guest runs, the worker points at its state, and its fiber is inside `Context::run`.
        unsafe { (*(worker.context.load(Relaxed) as *mut State)).trap = trap };
        leave_guest(worker, frame, entering, EXIT_TRAP);
    } else if (label!(sinter_copy)..label!(sinter_access_failed)).contains(&rip) {
        frame.registers.rip = label!(sinter_access_failed) as u64;
    } else {
        let offset = rip.wrapping_sub(boot::text().start);
        panic!("signal {signal} (code {}) for address {:#x} at image offset {offset:#x}", info.code, info.address);
    }
}

/// Makes `Context::run` return. While `entering`, the context still has the guest's registers and the frame does not.
fn leave_guest(worker: &Worker, frame: &Frame, entering: bool, exit: u32) -> ! {
    worker.in_guest.store(false, Relaxed);
    let state = worker.context.load(Relaxed) as *mut State;
    // SAFETY: the state's fiber is inside `Context::run`, which lends it to the gate. The frame is the kernel's. The
    // handler's own frames hold nothing that needs dropping.
    unsafe {
        let xmm = vector::load_frame(frame.vectors);
        if !entering {
            (*state).registers = frame.registers;
            (*state).registers.rflags &= !RESUME_FLAG;
            (*state).xmm = xmm;
        }
        sinter_leave(state, exit)
    }
}

/// Sets the actions and the mask that every host thread of the pod inherits.
pub(crate) fn install() -> Result<()> {
    let _ = number!(__NR_rt_sigreturn);
    let flags = (SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTORER) as usize;
    let handled = [label!(sinter_signal_entry), flags, label!(sinter_signal_return), 0];
    let ignored = [1, 0, 0, 0];
    let actions = HANDLED.map(|signal| (signal, &handled)).into_iter();
    for (signal, action) in actions.chain([(SIGPIPE, &ignored), (SIGXFSZ, &ignored)]) {
        // SAFETY: the action has the kernel's layout, and the handler above is written for any moment.
        unsafe { call!(__NR_rt_sigaction, signal, action.as_ptr(), 0, 8) }?;
    }
    let blocked = HANDLED.iter().fold(u64::MAX, |mask, signal| mask & !(1 << (signal - 1)));
    // SAFETY: the kernel only reads the mask.
    unsafe { call!(__NR_rt_sigprocmask, SIG_SETMASK, &raw const blocked, 0, 8) }.map(drop)
}

/// Gives the calling thread its signal stack, and turns on Syscall User Dispatch for it.
///
/// # Safety
/// The stack must belong to this thread for as long as it lives.
pub(crate) unsafe fn attach(worker: &'static Worker, stack: usize, stack_bytes: usize) -> Result<()> {
    let description = [stack, 0, stack_bytes];
    // SAFETY: the caller gives the stack. The selector lives for good, and allows calls until a guest runs.
    unsafe {
        call!(__NR_sigaltstack, description.as_ptr(), 0)?;
        call!(__NR_prctl, PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0, worker.selector.as_ptr()).map(drop)
    }
}
