//! A task's life between exec and exit: run guest code, and answer what it needs.

use alloc::format;
use alloc::string::String;
use core::hint::cold_path;

use linux_raw_sys::general::{
    ILL_ILLOPC, RLIMIT_AS, RLIMIT_STACK, SEGV_ACCERR, SEGV_MAPERR, SEGV_PKUERR, SIGILL, SIGSEGV, SIGSYS,
};
use linux_raw_sys::ptrace::AUDIT_ARCH_X86_64;
use sinter_machine::context::{Exit, Registers, Trap};

use super::deliver::{Interrupted, deliver};
use crate::abi::errno::{EFAULT, ENOSYS, ERESTARTNOINTR, ERESTARTSYS};
use crate::abi::{Errno, Result};
use crate::native::{self, Role};
use crate::observe::TRACE;
use crate::process::{Container, Filter, Task};
use crate::sched;
use crate::signal::{SigInfo, Signal};
use crate::syscall;

/// Runs a task until it must end.
pub(super) fn run(task: &mut Task) {
    follow_gs_base(task, None);
    if task.process.container().is_some() || task.process.filter().is_some() {
        run_contained(task);
    } else {
        run_in(task, None, None);
    }
}

/// The same for a task of a container. It is a copy of the loop, so that other tasks pay nothing for its checks.
#[inline(never)]
fn run_contained(task: &mut Task) {
    let process = task.process.clone();
    run_in(task, process.container(), process.filter());
}

#[inline(always)]
fn run_in(task: &mut Task, container: Option<&Container>, filter: Option<&Filter>) {
    let mut interrupted = None;
    loop {
        if task.epoch.is_over() {
            task.catch_up();
        }
        if interrupted.is_some() || task.caller.thread.is_interrupted() {
            cold_path();
            if !deliver(task, interrupted.take()) {
                return;
            }
        }
        if let Some(container) = container.filter(|container| container.is_paused()) {
            container.await_resumption(&task.caller.thread);
            continue;
        }
        match task.context.run() {
            Exit::Syscall => task.caller.thread.count_syscall(false),
            Exit::Interrupt => {
                cold_path();
                sched::tick(&task.caller.thread);
                follow_gs_base(task, None);
                continue;
            }
            Exit::Trap if is_syscall(task) => task.caller.thread.count_syscall(true),
            Exit::Trap => {
                follow_gs_base(task, None);
                continue;
            }
        }
        if filter.is_none_or(|filter| filter.admits(task)) {
            interrupted = call(task);
        }
    }
}

/// Makes the syscall that is in the task's registers. Returns it if a signal has kept it from finishing.
#[inline(always)]
fn call(task: &mut Task) -> Option<Interrupted> {
    let number = task.context.rax;
    let result = if TRACE.is_on() {
        cold_path();
        syscall::dispatch_traced(task, number as u32)
    } else {
        match syscall::shortcut(task, number as u32) {
            Some(Ok(count)) => {
                task.resumed_deadline = None;
                task.context.rax = count as u64;
                return None;
            }
            Some(failure) => failure,
            None => syscall::dispatch(task, number as u32),
        }
    };
    task.context.rax = match result.or_else(|errno| retry(task, number as u32, errno)) {
        Ok(value) => value as u64,
        Err(errno) if errno.0 >= ERESTARTSYS.0 => return Some(Interrupted { errno }),
        Err(errno) => errno.0.wrapping_neg(),
    };
    task.resumed_deadline = None;
    if task.saved_mask.is_some() { Some(Interrupted::FINISHED) } else { None }
}

/// Makes a failed call again, if strict isolation may have kept it from memory that is the guest's to use.
#[inline(always)]
fn retry(task: &mut Task, number: u32, errno: Errno) -> Result<usize> {
    #[cold]
    fn after_fault(task: &mut Task, number: u32, errno: Errno) -> Result<usize> {
        // A call may have had its effect before the fault, so a pointer that is plainly bad must not repeat it.
        let Registers { rdi, rsi, rdx, r10, r8, r9, .. } = *task.context;
        let arguments = [rdi, rsi, rdx, r10, r8, r9];
        let pointers = (!has_inner_pointers(number)).then_some(&arguments[..]);
        if task.memory.withdraw_for_syscall(pointers) { syscall::dispatch(task, number) } else { Err(errno) }
    }
    if errno == EFAULT { after_fault(task, number, errno) } else { Err(errno) }
}

/// Whether a syscall's arguments lead to more pointers.
fn has_inner_pointers(number: u32) -> bool {
    use linux_raw_sys::general as linux;
    let reads = [linux::__NR_readv, linux::__NR_preadv, linux::__NR_preadv2, linux::__NR_recvmsg, linux::__NR_recvmmsg];
    let writes =
        [linux::__NR_writev, linux::__NR_pwritev, linux::__NR_pwritev2, linux::__NR_sendmsg, linux::__NR_sendmmsg];
    let copies = [linux::__NR_vmsplice, linux::__NR_process_vm_readv, linux::__NR_process_vm_writev];
    let others =
        [linux::__NR_execve, linux::__NR_execveat, linux::__NR_ioctl, linux::__NR_setsockopt, linux::__NR_pselect6];
    [&reads[..], &writes, &copies, &others].iter().any(|calls| calls.contains(&number))
}

/// Deals with a trap, unless it is a syscall to be made.
#[inline(never)]
fn is_syscall(task: &mut Task) -> bool {
    let mut trap = task.context.trap();
    let signal = trap.signal;
    match signal {
        SIGSYS if trap.architecture == AUDIT_ARCH_X86_64 && follow_gs_base(task, Some(ERESTARTNOINTR)) => {}
        SIGSYS if trap.architecture == AUDIT_ARCH_X86_64 => {
            task.memory.note_trapped_syscall(&task.context);
            return true;
        }
        SIGSYS => task.context.rax = syscall::unsupported(task, "a 32-bit syscall", ENOSYS).0.wrapping_neg(),
        _ => match task.memory.absorb_trap(&mut task.context, &mut trap, &mut task.traps) {
            Ok(true) => {}
            Ok(false) if grows_down(task, &trap) => {}
            Ok(false) => fault(task, trap),
            Err(causes) => cannot_run(task, trap, &causes),
        },
    }
    false
}

/// Moves the process to plain Linux if the thread has set its GS base, since under a monitor GS points at the worker. If it
/// cannot move, it ends as on a CPU that lacks the instruction. False if the thread has no base.
#[inline(never)]
fn follow_gs_base(task: &mut Task, interrupted: Option<Errno>) -> bool {
    let has_base = task.context.gs_base() != 0;
    if has_base
        && !task.caller.thread.is_killed()
        && let Err(errno) = native::leave(task, interrupted, Role::Plain)
        && !task.caller.thread.is_killed()
    {
        let (name, pid, why) = (task.process.name(), task.process.pid, native::reason(errno));
        crate::host::notice(format!("{name} (pid {pid}) has set its GS base, which needs plain Linux, but {why}"));
        task.process.signals.end(SIGILL as i32);
    }
    has_base
}

fn grows_down(Task { memory, caller, .. }: &Task, trap: &Trap) -> bool {
    (trap.signal, trap.code as u32) == (SIGSEGV, SEGV_MAPERR)
        && memory.grow_down(trap.address, caller.limits.soft(RLIMIT_STACK), caller.limits.soft(RLIMIT_AS))
}

/// Finds another way for an instruction that strict isolation cannot run, or else makes it an illegal one.
#[cold]
fn cannot_run(task: &mut Task, trap: Trap, causes: &str) {
    let stays = match task.leave_strict_for_instruction() {
        Ok(true) => return,
        Ok(false) => String::new(),
        Err(errno) => format!("; it cannot have a domain of its own: {}", errno.take_reason().unwrap_or_default()),
    };
    let address = task.context.rip as usize;
    crate::host::notice(format!("strict isolation cannot run the instruction at {address:#x}: {causes}{stays}"));
    fault(task, Trap { signal: SIGILL, code: ILL_ILLOPC as i32, address, ..trap });
}

fn fault(task: &mut Task, mut trap: Trap) {
    // To a guest, what is its neighbour's or the monitor's is not mapped.
    if trap.signal == SIGSEGV && matches!(trap.code as u32, SEGV_PKUERR | SEGV_ACCERR) {
        trap.code = if task.memory.region_at(trap.address).is_some() { SEGV_ACCERR } else { SEGV_MAPERR } as i32;
    }
    task.frames.last_fault = trap;
    task.fault_site = Some(task.context.rip as usize);
    let signal = Signal::new(trap.signal as i32).unwrap_or(Signal::SIGSEGV);
    task.caller.signals.force(SigInfo::fault(signal, trap.code, trap.address));
}
