//! Controlling terminals and job control.
//!
//! A space has no controlling terminal, so the host lets it use any. What depends on the caller's session is asked of
//! its stand-in, and the monitor itself stops background jobs that touch their terminal.

use linux_raw_sys::general::{O_ACCMODE, O_CLOEXEC, O_NOCTTY, O_NONBLOCK, O_PATH, S_IFCHR, TOSTOP};
use linux_raw_sys::ioctl::{
    TCFLSH, TCSBRK, TCSBRKP, TCSETA, TCSETAF, TCSETAW, TCSETS, TCSETS2, TCSETSF, TCSETSF2, TCSETSW, TCSETSW2, TCXONC,
    TIOCCBRK, TIOCGPGRP, TIOCGPTPEER, TIOCGSID, TIOCNOTTY, TIOCSBRK, TIOCSCTTY, TIOCSPGRP, TIOCSWINSZ,
};
use sinter_control::standin::{Request, TerminalCall};
use sinter_machine::HostFd;
use sinter_machine::sys::ioctl::{open_terminal_peer, terminal_settings};

use crate::abi::errno::{EIO, ENOTTY, ENXIO, ERESTARTSYS};
use crate::abi::{Address, Result};
use crate::file::OpenFile;
use crate::fs::{self, HostFile, Kind, Lookup};
use crate::identity::Caller;
use crate::process::{self, Process, Task};
use crate::signal::{SigInfo, Signal};

/// The numbers of `/dev/tty`.
const OWN_TERMINAL: (u32, u32) = (5, 0);

fn ask(process: &Process, caller: &Caller, terminal: &HostFd, call: TerminalCall) -> Result<i32> {
    process.standin.call(&caller.thread, Request::Terminal(call), &[terminal]).map(|(value, _)| value)
}

/// Linux's `__tty_check_change`: lets the call go on, or sends `signal` to a group that is in the background.
fn check_foreground(process: &Process, caller: &Caller, terminal: &HostFd, signal: Signal) -> Result<()> {
    let is_deaf = caller.signals.blocked().contains(signal) || process.signals.action(signal).is_ignored();
    if is_deaf && signal == Signal::SIGTTOU {
        return Ok(());
    }
    match ask(process, caller, terminal, TerminalCall::Foreground) {
        Ok(foreground) if foreground != 0 && foreground != process.group() => {}
        _ => return Ok(()),
    }
    if is_deaf || process.pid_namespace.is_orphaned(process.group()) {
        return Err(EIO.because("the process is in the background, and cannot be stopped"));
    }
    process.pid_namespace.group(process.group()).iter().for_each(|member| member.notify(SigInfo::kernel(signal)));
    Err(ERESTARTSYS)
}

/// The [`fs::JobControl`] of a pod.
pub fn check_transfer(caller: &Caller, terminal: &HostFd, writes: bool) -> Result<()> {
    if writes && !terminal_settings(terminal).is_ok_and(|settings| settings.c_lflag & TOSTOP != 0) {
        return Ok(());
    }
    let signal = if writes { Signal::SIGTTOU } else { Signal::SIGTTIN };
    check_foreground(&process::member_of(caller)?.process, caller, terminal, signal)
}

/// A session leader without a controlling terminal takes the first that it opens, if no other session has it.
fn offer(task: &Task, file: &OpenFile, flags: u32) {
    if task.process.session() == task.process.pid
        && flags & O_NOCTTY == 0
        && file.is_readable()
        && let Some(terminal) = file.downcast::<HostFile>().filter(|file| file.kind() == Ok(Kind::Terminal))
    {
        // The open succeeds whether or not the terminal can be had.
        let _ = ask(&task.process, &task.caller, terminal.descriptor(), TerminalCall::Acquire(0));
    }
}

/// Finishes an open that may have been of a terminal. The host has no `/dev/tty` for a space.
pub(super) fn after_open(task: &Task, lookup: &Lookup, flags: u32, opened: Result<OpenFile>) -> Result<OpenFile> {
    let is_own = |stat| fs::type_of(&stat) == S_IFCHR && fs::split_device(stat.special_device) == OWN_TERMINAL;
    match opened {
        Err(ENXIO) if lookup.stat(true).is_ok_and(is_own) => {
            let request = Request::OpenTerminal(flags & (O_ACCMODE | O_NONBLOCK));
            fs::adopt(task.process.standin.call(&task.caller.thread, request, &[])?.1.ok_or(ENXIO)?)
        }
        opened => opened.inspect(|file| offer(task, file, flags)),
    }
}

fn open_peer(task: &Task, master: &HostFd, flags: u32) -> Result<usize> {
    let peer =
        fs::as_caller(&task.caller, None, || open_terminal_peer(master, flags & !O_PATH | O_NOCTTY | O_CLOEXEC))?;
    let peer = fs::adopt(peer).inspect(|peer| offer(task, peer, flags))?;
    task.files.install(&task.caller, peer, flags & O_CLOEXEC != 0).map(|fd| fd.0 as usize)
}

/// `TIOCNOTTY`. The host hangs up a session leader's foreground group in the leader's name, and the monitor takes no
/// signal from the host that has a guest's name on it. So it tells the members in the pod itself.
fn release(task: &Task, terminal: &HostFd) -> Result<()> {
    let (process, caller) = (&task.process, &task.caller);
    let is_leader = process.session() == process.pid;
    let foreground = is_leader.then(|| ask(process, caller, terminal, TerminalCall::Foreground));
    ask(process, caller, terminal, TerminalCall::Release)?;
    let Some(Ok(group @ 1..)) = foreground else { return Ok(()) };
    let members = process.pid_namespace.group(group);
    for signal in [Signal::SIGHUP, Signal::SIGCONT] {
        let info = SigInfo::user(signal, process.pid, caller.credentials.user.real);
        // Another user's process is passed over, and the call succeeds all the same.
        members.iter().for_each(|member| _ = task.signal(member, None, Some(info)));
    }
    Ok(())
}

/// `TIOCSWINSZ`. The stand-in makes the call, so that a caller in the foreground has its SIGWINCH before it goes on.
fn resize(task: &Task, terminal: &HostFd, size: Address) -> Result<()> {
    if ask(&task.process, &task.caller, terminal, TerminalCall::Resize(size.read()?))? != 0 {
        task.process.notify(SigInfo::kernel(Signal::SIGWINCH));
    }
    Ok(())
}

/// Answers the ioctls that depend on the caller's session. `None` leaves the request to the file.
pub(super) fn ioctl(task: &Task, file: &OpenFile, request: u32, argument: Address) -> Option<Result<usize>> {
    let file = file.downcast::<HostFile>()?;
    let (kind, terminal) =
        (file.kind().ok().filter(|kind| matches!(kind, Kind::Terminal | Kind::Master))?, file.descriptor());
    let ask = |call| ask(&task.process, &task.caller, terminal, call);
    let check = || match kind {
        Kind::Terminal => check_foreground(&task.process, &task.caller, terminal, Signal::SIGTTOU),
        _ => Ok(()),
    };
    let outcome = match request {
        TIOCSCTTY => ask(TerminalCall::Acquire(argument.0 as i32)).map(drop),
        TIOCNOTTY => release(task, terminal),
        TIOCSWINSZ => resize(task, terminal, argument),
        TIOCGPGRP => ask(TerminalCall::Foreground).and_then(|group| argument.write(&group)),
        TIOCGSID => ask(TerminalCall::Session).and_then(|session| argument.write(&session)),
        TIOCSPGRP => check()
            .map_err(|errno| if errno == EIO { ENOTTY } else { errno })
            .and_then(|()| ask(TerminalCall::SetForeground(argument.read()?)).map(drop)),
        TIOCGPTPEER => return Some(open_peer(task, terminal, argument.0 as u32)),
        TCSETS | TCSETSW | TCSETSF | TCSETS2 | TCSETSW2 | TCSETSF2 | TCSETA | TCSETAW | TCSETAF | TCFLSH | TCXONC
        | TCSBRK | TCSBRKP | TIOCSBRK | TIOCCBRK => return check().err().map(Err),
        _ => return None,
    };
    Some(outcome.map(|()| 0))
}
