//! Real signals, all of which are the monitor's.
//!
//! One that finds guest code running ends [`Context::run`](crate::context::Context::run), and its handler never
//! returns. One that finds the monitor running only leaves a note. Only a kick is blocked while it is handled, or a
//! flood of them would overflow the signal stack.

use core::arch::asm;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, Release};

use linux_raw_sys::general::{
    SA_NODEFER, SA_ONSTACK, SA_RESTORER, SA_SIGINFO, SIG_SETMASK, SIG_UNBLOCK, SIGALRM, SIGBUS, SIGFPE, SIGILL,
    SIGPIPE, SIGPWR, SIGSEGV, SIGSYS, SIGTRAP, SIGURG, SIGXFSZ, SS_AUTODISARM,
};
use linux_raw_sys::prctl::{PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON};
use linux_raw_sys::ptrace::AUDIT_ARCH_X86_64;

use crate::context::{Registers, State, Trap};
use crate::errno::Result;
use crate::gate::{EXIT_INTERRUPT, EXIT_TRAP, label};
use crate::raw::{call, number};
use crate::spawn::SIGNAL_STACK_BYTES;
use crate::worker::{self, Worker};
use crate::{arena, boot, gate, keys, signal_entry, strict, vector};

/// The signal of kicks.
pub(crate) const KICK: u32 = SIGURG;
/// The signal of ticks and alarms. Like any that no fault has caused, it counts as a kick.
pub(crate) const TICK: u32 = SIGALRM;
/// The signal that says that the launcher has died.
pub(crate) const ORPHANED: u32 = SIGPWR;
const HANDLED: [u32; 9] = [KICK, TICK, ORPHANED, SIGSYS, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP];
const TRAP_FLAG: u64 = 0x100;
const RESUME_FLAG: u64 = 0x1_0000;

static IS_EXEMPT: AtomicBool = AtomicBool::new(false);

#[repr(C)]
struct Info {
    signal: u32,
    errno: i32,
    code: i32,
    address: usize,
    syscall: i32,
    architecture: u32,
}

/// The kernel's `rt_sigframe`, after the return address.
#[repr(C)]
pub(crate) struct Frame {
    flags_link_and_stack: [u64; 5],
    registers: Registers,
    segments: u64,
    error: u64,
    trap_number: u64,
    old_mask: u64,
    fault_address: u64,
    vectors: *mut u8,
    reserved_and_mask: [u64; 9],
    info: Info,
}

unsafe extern "sysv64" {
    pub(crate) fn sinter_leave(state: *mut State, exit: u32) -> !;
}

/// Whether the signal found the guest's own code running, or a part of the monitor that the guest has jumped to.
fn is_guests_doing(worker: &Worker, frame: &Frame) -> bool {
    let rip = frame.registers.rip as usize;
    // SAFETY: the frame is the kernel's.
    let rights = || unsafe { strict::rights_in(frame.vectors) };
    !boot::text().contains(&rip)
        || (gate::restart_point(rip).is_none() && rights() == Some(worker.guest_rights.load(Relaxed)))
}

/// Handles a signal, with the monitor's own keys but not the guest's. Syscalls stay allowed when it returns, so it
/// returns only to code that leads into the monitor.
pub(crate) extern "sysv64" fn handle(worker: &'static Worker, frame: &mut Frame) {
    let gs_base: usize;
    // SAFETY: FSGSBASE is enabled, which boot checks.
    unsafe { asm!("rdgsbase {}", out(reg) gs_base, options(nomem, nostack, preserves_flags)) };
    // Only while a guest runs does the worker surely point at its state.
    let state = worker.context.load(Relaxed) as *mut State;
    if gs_base != core::ptr::from_ref(worker) as usize {
        if worker.in_guest.load(Relaxed) && !arena::workers().contains(&gs_base) {
            // SAFETY: a guest runs, so its fiber is inside `Context::run`, which lends the state to the gate.
            unsafe { (*state).gs_base = gs_base };
        }
        worker.point_gs().expect("a block's address is a valid base");
    }
    let (info, signal) = (&frame.info, frame.info.signal);
    let rip = frame.registers.rip as usize;
    let entering = (label!(sinter_enter)..label!(sinter_enter_end)).contains(&rip);
    let in_guest = worker.in_guest.load(Relaxed);
    let by_guest = in_guest && is_guests_doing(worker, frame);
    let restart_point = gate::restart_point(rip).unwrap_or(rip) as u64;
    if signal == ORPHANED {
        crate::spawn::note_orphaned();
    }
    // A fault's signal that some process sent has no code above zero. It counts as a kick.
    let is_kick = signal == KICK || signal == ORPHANED || info.code <= 0;
    if is_kick {
        worker.attention.store(true, Relaxed);
        worker.kicks.store(worker.kicks.load(Relaxed).wrapping_add(1), Release);
    }
    let is_checking = in_guest && (label!(sinter_gate)..label!(sinter_gate_checked)).contains(&rip);
    // SAFETY: as above.
    if is_checking && unsafe { (*state).gs_base } != 0 {
        // The call becomes one that has trapped, so that the monitor looks at the base first.
        let Registers { rcx, r11, rflags, .. } = frame.registers;
        let resume = if rip < label!(sinter_gate_checking) { rcx } else { r11 };
        frame.registers = Registers { rip: resume, rcx: resume, r11: rflags & !RESUME_FLAG, ..frame.registers };
        // SAFETY: as above.
        unsafe { (*state).trap = Trap { signal: SIGSYS, architecture: AUDIT_ARCH_X86_64, ..Trap::default() } };
        leave_guest(worker, frame, false, EXIT_TRAP);
    } else if is_kick {
        if entering || by_guest {
            leave_guest(worker, frame, entering, EXIT_INTERRUPT);
        }
        frame.registers.rip = restart_point;
        if !in_guest && let Some(guard) = crate::raw::guard_around(rip) {
            frame.registers.rip = guard as u64;
            // After a restart by the kernel r11 holds flags. Either way it must now differ from the count.
            frame.registers.r11 = (!worker.kicks.load(Relaxed)).into();
        }
    } else if is_checking
        || (signal == SIGTRAP && !by_guest && (label!(sinter_gate)..label!(sinter_gate_end)).contains(&rip))
    {
        frame.registers.rflags &= !TRAP_FLAG;
        frame.registers.rip = restart_point;
    } else if in_guest {
        let Info { code, address, architecture, .. } = *info;
        let trap = Trap { signal, code, address, architecture, number: frame.trap_number, error: frame.error };
        // SAFETY: while a guest runs, the worker points at its state, and its fiber is inside `Context::run`.
        unsafe { (*state).trap = trap };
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
    keys::load_monitor_rights(worker);
    if frame.info.signal == KICK {
        // SAFETY: the kernel only reads the mask, so the call cannot fail. A kick that nests now only leaves a note.
        let _ = unsafe { call!(__NR_rt_sigprocmask, SIG_UNBLOCK, core::ptr::from_ref(&(1u64 << (KICK - 1))), 0, 8) };
    }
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
    let (handler, cookie) = signal_entry::handler_and_cookie();
    let handled = [handler, flags, cookie, 0];
    let kicked = [handler, flags & !(SA_NODEFER as usize), cookie, 0];
    let ignored = [1, 0, 0, 0];
    let actions = HANDLED.map(|signal| (signal, if signal == KICK { &kicked } else { &handled })).into_iter();
    for (signal, action) in actions.chain([(SIGPIPE, &ignored), (SIGXFSZ, &ignored)]) {
        // SAFETY: the action has the kernel's layout, and the handler above is written for any moment.
        unsafe { call!(__NR_rt_sigaction, signal, action.as_ptr(), 0, 8) }?;
    }
    let blocked = HANDLED.iter().fold(u64::MAX, |mask, signal| mask & !(1 << (signal - 1)));
    // SAFETY: the kernel only reads the mask.
    unsafe { call!(__NR_rt_sigprocmask, SIG_SETMASK, &raw const blocked, 0, 8) }.map(drop)
}

/// Gives the calling thread its signal stack.
///
/// The kernel takes a stack pointer inside that stack for a nested signal, and ends the process if too little room is
/// left. A guest can put its stack pointer anywhere, so strict isolation has the stack disarmed while in use instead.
pub(crate) fn arm_stack(worker: &'static Worker) -> Result<()> {
    let flags = if strict::is_enabled() { SS_AUTODISARM as usize } else { 0 };
    let description = [worker.stacks.load(Relaxed), flags, SIGNAL_STACK_BYTES];
    // SAFETY: the stack stays with the thread's block for good, and the thread is not on it.
    unsafe { call!(__NR_sigaltstack, description.as_ptr(), 0) }.map(drop)
}

/// Does what a handler that never returned has left undone.
#[cold]
pub(crate) fn after_leaving() {
    if strict::is_enabled() {
        arm_stack(worker::current()).expect("the signal stack was accepted before");
    }
}

/// Arms the calling thread's signal stack, and turns on Syscall User Dispatch for it.
pub(crate) fn attach(worker: &'static Worker) -> Result<()> {
    arm_stack(worker)?;
    dispatch(worker)
}

/// Spares the monitor's own syscalls the kernel's look at the selector. So it must be trusted that no guest jumps to
/// one. It fails once a second worker has started.
pub fn exempt_own_calls() -> Result<()> {
    worker::check_alone()?;
    IS_EXEMPT.store(true, Relaxed);
    dispatch(worker::current())
}

fn dispatch(worker: &'static Worker) -> Result<()> {
    let one_call = label!(sinter_undispatched)..label!(sinter_undispatched) + 1;
    let (exempt, selector) = (if IS_EXEMPT.load(Relaxed) { boot::text() } else { one_call }, worker.selector.as_ptr());
    // SAFETY: the selector lives for good, and allows calls until a guest runs.
    unsafe { call!(__NR_prctl, PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, exempt.start, exempt.len(), selector) }
        .map(drop)
}
