//! `read`, `write`, their positioned and vectored kin, and `lseek`.

use linux_raw_sys::general::{RLIMIT_FSIZE, RWF_APPEND, RWF_DSYNC, RWF_HIPRI, RWF_NOWAIT, RWF_SYNC, SEEK_MAX};
use linux_raw_sys::net::SOCK_STREAM;
use sinter_machine::sys::io::At;
use sinter_machine::window::USER_END;

use super::owner::note_write;
use crate::abi::errno::{EBADF, EFAULT, EFBIG, EINVAL, EOPNOTSUPP, EPIPE, ESPIPE};
use crate::abi::{Address, Errno, Fd, MAX_TRANSFER_BYTES, Result, Sink, Source, Span, read_spans};
use crate::file::{Description, FileUse, Io, OpenFile};
use crate::fs::HostFile;
use crate::identity::UNLIMITED;
use crate::net::Socket;
use crate::process::Task;
use crate::signal::Signal;

const RWF_NOAPPEND: u32 = 0x20;
/// The flags that any file takes. The host judges those for its own files.
const COMMON_FLAGS: u32 = RWF_HIPRI | RWF_DSYNC | RWF_SYNC | RWF_NOWAIT | RWF_APPEND | RWF_NOAPPEND;

#[inline]
pub fn span(Address(address): Address, length: usize) -> Result<[Span; 1]> {
    if address.saturating_add(length) > USER_END {
        return Err(EFAULT);
    }
    Ok([Span { address, length: length.min(MAX_TRANSFER_BYTES) }])
}

/// The file of a descriptor that is open for reading.
#[inline(always)]
pub(super) fn readable(task: &Task, fd: Fd) -> Result<FileUse<'_>> {
    task.file(fd).and_then(|file| if file.is_readable() { Ok(file) } else { Err(EBADF) })
}

/// The file of a descriptor that is open for writing.
#[inline(always)]
pub(super) fn writable(task: &Task, fd: Fd) -> Result<FileUse<'_>> {
    task.file(fd).and_then(|file| if file.is_writable() { Ok(file) } else { Err(EBADF) })
}

/// Raises the signal that goes with a write's error, if one does.
#[cold]
pub fn signal_failure(task: &Task, errno: Errno) -> Errno {
    match errno {
        EPIPE => task.raise(Signal::SIGPIPE),
        EFBIG if task.caller.limits.soft(RLIMIT_FSIZE) != UNLIMITED => task.raise(Signal::SIGXFSZ),
        _ => {}
    }
    errno
}

/// The same for a write to `file`. Of sockets, only streams raise `SIGPIPE`.
#[cold]
fn write_failure(task: &Task, file: &Description, errno: Errno) -> Errno {
    let is_silent = errno == EPIPE && Socket::of(file).is_ok_and(|socket| socket.base.kind.style != SOCK_STREAM);
    if is_silent { errno } else { signal_failure(task, errno) }
}

#[inline]
pub fn read(task: &mut Task, fd: Fd, buffer: Address, length: usize) -> Result<usize> {
    let file = readable(task, fd)?;
    task.count_transfer(false, file.file.read(file.io(&task.caller), &mut Sink::Guest(&mut span(buffer, length)?)))
}

#[inline]
pub fn write(task: &mut Task, fd: Fd, buffer: Address, length: usize) -> Result<usize> {
    let file = writable(task, fd)?;
    let written = file.file.write(file.io(&task.caller), &mut Source::Guest(&mut span(buffer, length)?));
    note_write(&file, written, length);
    task.count_transfer(true, written).map_err(|errno| write_failure(task, &file, errno))
}

/// The file and the manner of a transfer with an offset or flags. The errors come in Linux's order.
#[inline(always)]
fn prepare(task: &Task, fd: Fd, writes: bool, offset: Option<i64>, flags: u32) -> Result<(FileUse<'_>, Io<'_>)> {
    let offset = offset.map(u64::try_from).transpose().map_err(|_| EINVAL.because("the offset is negative"))?;
    let file = task.file(fd)?;
    if offset.is_some() && !file.file.is_positioned() {
        return Err(ESPIPE);
    }
    if !if writes { file.is_writable() } else { file.is_readable() } {
        return Err(EBADF);
    }
    if flags & !COMMON_FLAGS != 0 && file.downcast::<HostFile>().is_none() {
        return Err(EOPNOTSUPP);
    }
    let io = file.io(&task.caller);
    Ok((file, Io { offset, flags, nonblocking: io.nonblocking || flags & RWF_NOWAIT != 0, ..io }))
}

pub fn pread64(task: &mut Task, fd: Fd, buffer: Address, length: usize, offset: i64) -> Result<usize> {
    let (file, io) = prepare(task, fd, false, Some(offset), 0)?;
    task.count_transfer(false, file.file.read(io, &mut Sink::Guest(&mut span(buffer, length)?)))
}

pub fn pwrite64(task: &mut Task, fd: Fd, buffer: Address, length: usize, offset: i64) -> Result<usize> {
    let (file, io) = prepare(task, fd, true, Some(offset), 0)?;
    let written = file.file.write(io, &mut Source::Guest(&mut span(buffer, length)?));
    task.count_transfer(true, written).map_err(|errno| signal_failure(task, errno))
}

fn is_empty(spans: &[Span]) -> bool {
    spans.iter().all(|span| span.length == 0)
}

#[inline]
fn read_vectored(task: &Task, fd: Fd, array: Address, count: u32, offset: Option<i64>, flags: u32) -> Result<usize> {
    let (file, io) = prepare(task, fd, false, offset, flags)?;
    let read = read_spans(array, count as usize, |spans| {
        if is_empty(spans) { Ok(0) } else { file.file.read(io, &mut Sink::Guest(spans)) }
    });
    task.count_transfer(false, read)
}

#[inline]
fn write_vectored(task: &Task, fd: Fd, array: Address, count: u32, offset: Option<i64>, flags: u32) -> Result<usize> {
    let (file, io) = prepare(task, fd, true, offset, flags)?;
    let written = read_spans(array, count as usize, |spans| {
        if is_empty(spans) {
            return Ok(0);
        }
        let mut source = Source::Guest(spans);
        let (length, written) = (source.remaining(), file.file.write(io, &mut source));
        note_write(&file, written, length);
        written
    });
    task.count_transfer(true, written).map_err(|errno| write_failure(task, &file, errno))
}

/// A read or a write for an asynchronous request, whose file is open for that.
pub fn on_file(
    task: &Task,
    file: &OpenFile,
    writes: bool,
    spans: &mut [Span],
    at: At,
    nonblocking: bool,
) -> Result<usize> {
    if at.flags & !COMMON_FLAGS != 0 && file.downcast::<HostFile>().is_none() {
        return Err(EOPNOTSUPP);
    }
    let (io, At { offset, flags }) = (file.io(&task.caller), at);
    let io = Io { offset, flags, nonblocking: nonblocking || io.nonblocking || flags & RWF_NOWAIT != 0, ..io };
    match writes {
        _ if is_empty(spans) => Ok(0),
        false => file.file.read(io, &mut Sink::Guest(spans)),
        true => file.file.write(io, &mut Source::Guest(spans)).map_err(|errno| write_failure(task, file, errno)),
    }
}

pub fn readv(task: &mut Task, fd: Fd, array: Address, count: u32) -> Result<usize> {
    read_vectored(task, fd, array, count, None, 0)
}

pub fn writev(task: &mut Task, fd: Fd, array: Address, count: u32) -> Result<usize> {
    write_vectored(task, fd, array, count, None, 0)
}

pub fn preadv(task: &mut Task, fd: Fd, array: Address, count: u32, offset: i64) -> Result<usize> {
    read_vectored(task, fd, array, count, Some(offset), 0)
}

pub fn pwritev(task: &mut Task, fd: Fd, array: Address, count: u32, offset: i64) -> Result<usize> {
    write_vectored(task, fd, array, count, Some(offset), 0)
}

pub fn preadv2(
    task: &mut Task,
    fd: Fd,
    array: Address,
    count: u32,
    offset: i64,
    _: usize,
    flags: u32,
) -> Result<usize> {
    read_vectored(task, fd, array, count, (offset != -1).then_some(offset), flags)
}

pub fn pwritev2(
    task: &mut Task,
    fd: Fd,
    array: Address,
    count: u32,
    offset: i64,
    _: usize,
    flags: u32,
) -> Result<usize> {
    write_vectored(task, fd, array, count, (offset != -1).then_some(offset), flags)
}

pub fn lseek(task: &mut Task, fd: Fd, offset: i64, whence: u32) -> Result<usize> {
    let file = task.files.get(fd)?;
    if whence > SEEK_MAX {
        return Err(EINVAL);
    }
    file.file.seek(offset, whence).map(|position| position as usize)
}
