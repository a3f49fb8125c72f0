//! Making, naming, connecting and configuring sockets.

use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK};
use linux_raw_sys::net::{MSG_DONTWAIT, SHUT_RDWR};

use super::{read_name, with_origin, write_name};
use crate::abi::errno::EINVAL;
use crate::abi::{Address, Fd, Result};
use crate::file::OpenFile;
use crate::net::{self, Call, Kind, Name, Socket};
use crate::process::{Service, Task};
use crate::syscall::files::owner::note_write;

const STYLE_BITS: u32 = 0xf;

/// Whether `flags` ask for close-on-exec, and the status flags that they ask for.
fn split_flags(flags: u32) -> Result<(bool, u32)> {
    if flags & !(O_CLOEXEC | O_NONBLOCK) != 0 {
        return Err(EINVAL.because("unknown flags"));
    }
    Ok((flags & O_CLOEXEC != 0, flags & O_NONBLOCK))
}

/// Gives `act` the socket of a descriptor, and a call on it that waits as a send does.
fn on_socket<T>(task: &Task, fd: Fd, act: impl FnOnce(&Socket, &mut Call) -> Result<T>) -> Result<T> {
    let file = task.files.get(fd)?;
    let socket = Socket::of(&file)?;
    act(socket, &mut with_origin(task, socket.sending(file.io(&task.caller), 0)))
}

pub fn socket(task: &mut Task, domain: u32, style: u32, protocol: u32) -> Result<Fd> {
    let (closes_on_exec, flags) = split_flags(style & !STYLE_BITS)?;
    let file = net::open(&task.caller, Kind { domain, style: style & STYLE_BITS, protocol }, flags)?;
    task.files.install(&task.caller, file, closes_on_exec)
}

pub fn socketpair(task: &mut Task, domain: u32, style: u32, protocol: u32, numbers: Address) -> Result<()> {
    let (closes_on_exec, flags) = split_flags(style & !STYLE_BITS)?;
    let files = net::pair(&task.caller, Kind { domain, style: style & STYLE_BITS, protocol }, flags)?;
    let installed = files.each_ref().map(|file| task.files.install(&task.caller, file.clone(), closes_on_exec));
    let outcome = installed[0].and_then(|first| numbers.write(&[first.0, installed[1]?.0]));
    if outcome.is_err() {
        installed.into_iter().flatten().for_each(|fd| drop(task.files.remove(fd)));
    }
    outcome
}

pub fn bind(task: &mut Task, fd: Fd, name: Address, length: i32) -> Result<()> {
    bind_to(task, fd, || read_name(name, length))
}

pub fn bind_to(task: &mut Task, fd: Fd, name: impl FnOnce() -> Result<Name>) -> Result<()> {
    let name = on_socket(task, fd, |socket, call| {
        let name = name()?;
        socket.protocol.bind(&socket.base, call, &name).map(|()| name)
    })?;
    task.service.note_bind(&name);
    Ok(())
}

pub fn connect(task: &mut Task, fd: Fd, name: Address, length: i32) -> Result<()> {
    let outcome =
        on_socket(task, fd, |socket, call| socket.protocol.connect(&socket.base, call, &read_name(name, length)?));
    if let Err(errno) = outcome {
        note_write(&task.files.get(fd)?, Err(errno), 0);
    }
    outcome
}

pub fn listen(task: &mut Task, fd: Fd, backlog: i32) -> Result<()> {
    on_socket(task, fd, |socket, call| socket.protocol.listen(&socket.base, call, backlog))?;
    task.service.note_listen();
    Ok(())
}

pub fn accept(task: &mut Task, fd: Fd, name: Address, length: Address) -> Result<Fd> {
    accept4(task, fd, name, length, 0)
}

pub fn accept4(task: &mut Task, fd: Fd, name: Address, length: Address, flags: u32) -> Result<Fd> {
    accept_on(task, &task.files.get(fd)?, [name, length], flags, false)
}

#[inline]
pub fn accept_on(
    task: &mut Task,
    listener: &OpenFile,
    [name, length]: [Address; 2],
    flags: u32,
    hurries: bool,
) -> Result<Fd> {
    let (closes_on_exec, flags) = split_flags(flags)?;
    task.files.check_room(&task.caller)?;
    let socket = Socket::of(listener)?;
    let waiting = if hurries { MSG_DONTWAIT } else { 0 };
    let (file, peer) =
        socket.protocol.accept(&socket.base, &mut socket.receiving(listener.io(&task.caller), waiting))?;
    task.service = Service::Accepting;
    file.set_flags(file.flags() | flags);
    name.non_null().map_or(Ok(()), |room| write_name(&peer, room, length))?;
    task.files.install(&task.caller, file, closes_on_exec)
}

pub fn shutdown(task: &mut Task, fd: Fd, how: u32) -> Result<()> {
    on_socket(task, fd, |socket, call| match how {
        ..=SHUT_RDWR => socket.protocol.shutdown(&socket.base, call, how),
        _ => Err(EINVAL),
    })
}

pub fn getsockname(task: &mut Task, fd: Fd, name: Address, length: Address) -> Result<()> {
    on_socket(task, fd, |socket, call| write_name(&socket.protocol.own_name(&socket.base, call)?, name, length))
}

pub fn getpeername(task: &mut Task, fd: Fd, name: Address, length: Address) -> Result<()> {
    on_socket(task, fd, |socket, call| write_name(&socket.protocol.peer_name(&socket.base, call)?, name, length))
}

pub fn setsockopt(task: &mut Task, fd: Fd, level: u32, name: u32, value: Address, length: i32) -> Result<()> {
    on_socket(task, fd, |socket, call| {
        socket.set_option(call, (level, name), value, usize::try_from(length).map_err(|_| EINVAL)?)
    })
}

pub fn getsockopt(task: &mut Task, fd: Fd, level: u32, name: u32, value: Address, length: Address) -> Result<()> {
    on_socket(task, fd, |socket, call| socket.get_option(call, (level, name), value, length))
}
