//! A task's own signals: actions, masks, waiting and returning from handlers.

use linux_raw_sys::general::{
    O_CLOEXEC, O_NONBLOCK, SA_EXPOSE_TAGBITS, SA_NOCLDSTOP, SA_NOCLDWAIT, SA_NODEFER, SA_ONSTACK, SA_RESETHAND,
    SA_RESTART, SA_RESTORER, SA_SIGINFO, SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK,
};
use zerocopy::IntoBytes;

use crate::abi::errno::{EAGAIN, EINTR, EINVAL, ERESTARTNOHAND, ETIMEDOUT};
use crate::abi::{Address, Fd, Result, Timespec};
use crate::process::{SignalFd, Task};
use crate::signal::{Action, SigInfo, SigSet, Signal};
use crate::wait::{self, Until};

/// Linux drops the others, which is how a program learns what it supports.
const KNOWN_FLAGS: u32 = SA_NOCLDSTOP
    | SA_NOCLDWAIT
    | SA_SIGINFO
    | SA_ONSTACK
    | SA_RESTART
    | SA_NODEFER
    | SA_RESETHAND
    | SA_RESTORER
    | SA_EXPOSE_TAGBITS;

pub(super) fn rt_sigaction(task: &mut Task, signal: i32, new: Address, old: Address, size: usize) -> Result<()> {
    SigSet::check_size(size)?;
    let (new, signal) = (new.read_optional::<Action>()?, Signal::new(signal)?);
    old.write_optional(&match new {
        None => task.process.signals.action(signal),
        Some(_) if SigSet::UNBLOCKABLE.contains(signal) => return Err(EINVAL),
        Some(new) => {
            let (flags, mask) = (new.flags & u64::from(KNOWN_FLAGS), new.mask & !SigSet::UNBLOCKABLE);
            task.process.signals.set_action(signal, Action { flags, mask, ..new })
        }
    })
}

pub(super) fn rt_sigprocmask(task: &mut Task, how: u32, new: Address, old: Address, size: usize) -> Result<()> {
    SigSet::check_size(size)?;
    let before = task.caller.signals.blocked();
    if let Some(new) = new.read_optional::<SigSet>()? {
        task.caller.signals.set_blocked(match how {
            SIG_BLOCK => before | new,
            SIG_UNBLOCK => before & !new,
            SIG_SETMASK => new,
            _ => return Err(EINVAL),
        });
    }
    old.write_optional(&before)
}

pub(super) fn rt_sigpending(task: &mut Task, set: Address, size: usize) -> Result<()> {
    let pending = task.caller.signals.pending() & task.caller.signals.blocked();
    set.write(pending.as_bytes().get(..size).ok_or(EINVAL)?)
}

pub(super) fn sigaltstack(task: &mut Task, new: Address, old: Address) -> Result<()> {
    let (new, stack_pointer) = (new.read_optional()?, task.context.rsp as usize);
    let before = task.frames.alt_stack.report(stack_pointer);
    new.map_or(Ok(()), |new| task.frames.alt_stack.change(new, stack_pointer))?;
    old.write_optional(&before)
}

pub(super) fn pause(task: &mut Task) -> Result<()> {
    wait::block_until(&task.caller.thread, Until::Signal, || None).map_err(|_| ERESTARTNOHAND)
}

pub(super) fn rt_sigsuspend(task: &mut Task, mask: Address, size: usize) -> Result<()> {
    task.with_signal_mask(Some(SigSet::read(mask, size)?), pause)
}

pub(super) fn rt_sigtimedwait(
    task: &mut Task,
    set: Address,
    info: Address,
    timeout: Address,
    size: usize,
) -> Result<i32> {
    let wanted = SigSet::read(set, size)?;
    let until = Until::timeout(Timespec::read_ns(timeout)?);
    let taken =
        task.caller.signals.wait_for(wanted, until).map_err(|errno| if errno == ETIMEDOUT { EAGAIN } else { EINTR })?;
    info.write_optional(&taken.padded())?;
    Ok(taken.signal().number())
}

pub(super) fn rt_sigreturn(task: &mut Task) -> Result<u64> {
    match task.frames.pop(&mut task.context) {
        Ok(mask) => task.caller.signals.set_blocked(mask),
        Err(_) => _ = task.caller.signals.force(SigInfo::kernel(Signal::SIGSEGV)),
    }
    task.memory.enter_stub(&mut task.context);
    Ok(task.context.rax)
}

pub(super) fn signalfd(task: &mut Task, fd: Fd, mask: Address, size: usize) -> Result<Fd> {
    signalfd4(task, fd, mask, size, 0)
}

pub(super) fn signalfd4(task: &mut Task, fd: Fd, mask: Address, size: usize, flags: u32) -> Result<Fd> {
    let mask = SigSet::read(mask, size)?;
    if fd == Fd(-1) {
        return super::pipe::install_anonymous(task, SignalFd::new(mask), flags);
    }
    if flags & !(O_CLOEXEC | O_NONBLOCK) != 0 {
        return Err(EINVAL.because("unknown flags"));
    }
    task.files.get(fd)?.downcast::<SignalFd>().ok_or(EINVAL)?.set_mask(mask).map(|()| fd)
}

/// The monitor restarts a call by making it again, so there is never one for this to go on with.
pub(super) fn restart_syscall(_: &mut Task) -> Result<()> {
    Err(EINTR)
}
