//! Carries out the monitor's requests, in root and child stand-ins alike.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use sinter_control::standin::{self, MESSAGE_BYTES, Report, Request, TerminalCall};

use super::{Native, child, epoll, filter, relay, rights, settings, sockets};
use crate::sys::{packet, raw, signals};

/// What is left to do after a request.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a stand-in must not allocate")]
pub enum Outcome<'a> {
    Served,
    Confined,
    Started,
    SpawnFailed {
        errno: i32,
        cause: &'a str,
    },
    Exit(i32),
    /// The guest goes on as a program on plain Linux.
    Execute(Native),
    /// That will come, so only requests may be read from now on.
    Prepared,
    Gone,
}

/// Waits for one request and carries it out.
pub fn serve_one<'a>(
    socket: BorrowedFd<'_>,
    signals: BorrowedFd<'_>,
    buffer: &'a mut [u8; MESSAGE_BYTES],
) -> Outcome<'a> {
    let (mut passed, mut second) = (None, None);
    let Ok(length) = packet::receive(socket, buffer, |descriptor| {
        *if passed.is_none() { &mut passed } else { &mut second } = Some(descriptor)
    }) else {
        return Outcome::Gone;
    };
    let Some(Ok(request)) = buffer.get(..length).map(standin::decode) else { return Outcome::Gone };
    match request {
        Request::Started => return Outcome::Started,
        Request::SpawnFailed { errno, cause } => return Outcome::SpawnFailed { errno, cause },
        Request::Exit(status) => return Outcome::Exit(status),
        Request::SetName(name) => set_name(name),
        Request::SetCredentials { uids, gids, capabilities } => {
            // What the guest was allowed is allowed here too, since a stand-in is permitted all that its guest is.
            let _ = rights::follow(uids, gids, capabilities);
        }
        Request::Confine { uids, gids, groups, effective, permitted, bounding, secure_bits } => {
            reply(socket, rights::confine((uids, gids), groups, [effective, permitted, bounding], secure_bits), None);
            return Outcome::Confined;
        }
        Request::BarPrivileges => reply(socket, rustix::thread::set_no_new_privs(true).map(|()| 0), None),
        Request::Seal => reply(socket, filter::install().map(|()| 0), None),
        Request::Prepare => {
            reply(socket, Ok(0), None);
            return Outcome::Prepared;
        }
        Request::Execute(sets) => {
            let received = passed.ok_or(Errno::MFILE).and_then(|file| Native::receive(socket, file, sets));
            return received.map_or(Outcome::Exit(libc::SIGKILL), Outcome::Execute);
        }
        Request::Stop(signal) => relay::stop(socket, signal),
        Request::OpenTerminal(flags) => {
            let opened = rustix::fs::open(c"/dev/tty", OFlags::from_bits_retain(flags), Mode::empty());
            reply(socket, opened.as_ref().map(|_| 0).map_err(|errno| *errno), opened.as_ref().ok());
        }
        // Linux drops a passed descriptor when the receiver has no room for it.
        Request::Fork => {
            reply(socket, passed.ok_or(Errno::AGAIN).and_then(|it| child::start(it.as_fd(), signals)), None)
        }
        Request::Terminal(call) => reply(socket, passed.ok_or(Errno::MFILE).and_then(|it| terminal(&it, call)), None),
        Request::SetSid => reply(socket, rustix::process::setsid().map(|session| session.as_raw_pid()), None),
        Request::SetPgid { pid, group } => reply(socket, call_with_integers(libc::SYS_setpgid, [pid, group, 0]), None),
        Request::Kill { target, signal, queued } => {
            let sent = match queued {
                Some((code, value)) => signals::queue(target, signal, code, value),
                None => signals::kill(target, signal),
            };
            reply(socket, sent.map(|()| 0), None);
        }
        Request::Socket(guest, call) => {
            reply(
                socket,
                passed.ok_or(Errno::MFILE).and_then(|it| sockets::serve(guest, call, &it, second.as_ref())),
                None,
            );
        }
        Request::Write(bytes) => {
            let written = passed.ok_or(Errno::MFILE).and_then(|file| rustix::io::write(file, bytes));
            reply(socket, written.map(|count| count as i32), None);
        }
        Request::Show(setting) => reply(socket, settings::show(setting), None),
        Request::Impose(pid, setting) => reply(socket, settings::apply(pid, setting), None),
        Request::KillThread { process, thread, signal } => {
            let sent = match process {
                Some(process) => call_with_integers(libc::SYS_tgkill, [process, thread, signal]),
                None => call_with_integers(libc::SYS_tkill, [thread, signal, 0]),
            };
            reply(socket, sent, None);
        }
        Request::Watch { operation, number, bits, data } => {
            let (files, event) =
                (passed.zip(second).ok_or(Errno::MFILE), libc::epoll_event { events: bits, u64: data });
            reply(socket, files.and_then(|(epoll, file)| epoll::control(epoll, operation, number, file, event)), None);
        }
        Request::SetParentDeathSignal(signal) => {
            reply(socket, call_with_integers(libc::SYS_prctl, [libc::PR_SET_PDEATHSIG, signal, 0]), None)
        }
        Request::Identify => {
            let made = packet::pair().map(|(one, _)| one);
            reply(socket, made.as_ref().map(|_| 0).map_err(|errno| *errno), made.as_ref().ok());
        }
        Request::IsSupervisor => reply(socket, Ok(rights::is_supervisor().into()), None),
        Request::EndAs(_) if rights::is_supervisor() => reply(socket, Err(Errno::PERM), None),
        Request::EndAs(status) => {
            reply(socket, Ok(0), None);
            child::end_as(status, passed)
        }
        Request::Ping => reply(socket, Ok(0), None),
    }
    Outcome::Served
}

fn reply(socket: BorrowedFd<'_>, result: Result<i32>, descriptor: Option<&OwnedFd>) {
    relay::report(socket, Report::Reply(result.map_err(Errno::raw_os_error)), descriptor.map(AsFd::as_fd));
}

/// For calls whose arguments are ids and signals.
fn call_with_integers(number: libc::c_long, [first, second, third]: [i32; 3]) -> Result<i32> {
    // SAFETY: these calls take no pointer and no descriptor.
    unsafe { raw::syscall(number, [first, second, third, 0].map(|word| word as usize)) }.map(|value| value as i32)
}

fn set_name(mut name: [u8; 16]) {
    name[15] = 0;
    if let Ok(name) = CStr::from_bytes_until_nul(&name) {
        let _ = rustix::thread::set_name(name);
    }
}

fn terminal(terminal: &OwnedFd, call: TerminalCall) -> Result<i32> {
    let mut id = if let TerminalCall::SetForeground(group) = call { group } else { 0 };
    let pointer = &raw mut id as usize;
    let (command, argument) = match call {
        TerminalCall::Acquire(steal) => (libc::TIOCSCTTY, steal as usize),
        TerminalCall::Release => (libc::TIOCNOTTY, 0),
        TerminalCall::Foreground => (libc::TIOCGPGRP, pointer),
        TerminalCall::SetForeground(_) => (libc::TIOCSPGRP, pointer),
        TerminalCall::Session => (libc::TIOCGSID, pointer),
        TerminalCall::Resize(size) => return resize(terminal, size),
    };
    // SAFETY: each of these commands takes an integer, or a pointer to one `pid_t`, which `id` is.
    unsafe { raw::syscall(libc::SYS_ioctl, [terminal.as_raw_fd() as usize, command as usize, argument, 0]) }?;
    Ok(if matches!(call, TerminalCall::SetForeground(_)) { 0 } else { id })
}

fn resize(terminal: &OwnedFd, size: [u16; 4]) -> Result<i32> {
    let arguments = [terminal.as_raw_fd() as usize, libc::TIOCSWINSZ as usize, size.as_ptr() as usize, 0];
    // SAFETY: the command reads one `winsize`, which is four 16-bit numbers.
    unsafe { raw::syscall(libc::SYS_ioctl, arguments) }?;
    let is_signalled = signals::pending() & signals::bit(libc::SIGWINCH) != 0;
    if is_signalled {
        signals::discard(libc::SIGWINCH);
    }
    Ok(is_signalled.into())
}
