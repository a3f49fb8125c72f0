//! Syscalls: the table, and a small handler for each that decodes its arguments and delegates.

mod handler;
mod table;
mod trace;

mod aio;
mod clock;
mod clone;
mod compare;
mod credentials;
mod epoll;
mod exec;
mod files;
mod futex;
mod ids;
mod ioprio;
mod ipc;
mod ipc_pids;
mod kill;
mod limits;
mod memory;
mod numa;
mod peek;
mod pidfd;
mod pipe;
mod poll;
mod prctl;
mod program;
mod ptrace;
mod scheduling;
mod segment;
mod signal;
mod sockets;
mod system;
pub mod terminal;
mod timer;
pub mod uring;
mod wait;

use alloc::format;
use alloc::string::String;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

pub use exec::execute;
pub use files::owner::restore_owner;
pub use files::shortcut::shortcut;
pub use handler::Kind;
pub use table::{NUMBERS, ROWS, Row, Support, row};
pub use trace::dispatch_traced;

use crate::abi::errno::{ENOSYS, ERESTARTNOINTR};
use crate::abi::{Errno, Result};
use crate::host;
use crate::native::{self, Role};
use crate::process::Task;

/// Makes the call whose arguments are in the task's registers.
#[inline(always)]
pub fn dispatch(task: &mut Task, number: u32) -> Result<usize> {
    table::HANDLERS.get(number as usize).unwrap_or(&(unknown as fn(&mut Task) -> Result<usize>))(task)
}

/// Tells the user, once for each syscall number, that the present call asks for something that Sinter lacks.
#[cold]
pub fn unsupported(task: &Task, what: &'static str, errno: Errno) -> Errno {
    tell_once(task, || format!("asked for {what}, which is not supported; it gets {errno:?}"));
    errno.because("not supported")
}

/// Moves the process to plain Linux, where the present call is made again. If it cannot move, the call gets `errno`.
#[cold]
pub fn on_linux(task: &mut Task, what: &'static str, errno: Errno) -> Errno {
    let left = native::leave(task, Some(ERESTARTNOINTR), Role::Plain);
    after_leaving(task, left, what, errno)
}

fn after_leaving(task: &Task, left: Result<()>, what: &'static str, errno: Errno) -> Errno {
    let Err(cause) = left else { return ERESTARTNOINTR };
    let why = native::reason(cause);
    if !task.caller.thread.is_killed() {
        tell_once(task, || format!("asked for {what}, which needs plain Linux, but {why}; it gets {errno:?}"));
    }
    errno.because(why)
}

fn tell_once(task: &Task, text: impl FnOnce() -> String) {
    static REPORTED: [AtomicU64; NUMBERS / 64 + 1] = [const { AtomicU64::new(0) }; NUMBERS / 64 + 1];
    let number = (task.context.rax as u32 as usize).min(NUMBERS);
    if REPORTED[number / 64].fetch_or(1 << (number % 64), Relaxed) >> (number % 64) & 1 == 0 {
        let (name, pid) = (task.process.name(), task.process.pid);
        host::notice(format!("{name} (pid {pid}) {}", text()));
    }
}

/// A number with no row is one that Linux does not have either, as far as Sinter knows.
fn unknown(_: &mut Task) -> Result<usize> {
    Err(ENOSYS.because("no such syscall"))
}
