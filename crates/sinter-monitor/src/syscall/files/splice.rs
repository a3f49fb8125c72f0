//! Moving bytes from one file to another: `sendfile`, `copy_file_range`, `splice`, `tee` and `vmsplice`.
//!
//! Between stored files the host copies. Otherwise the bytes pass through a buffer, and leave their source only as far
//! as the target took them, so that a short write loses nothing.

use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    O_APPEND, SEEK_CUR, SEEK_SET, SPLICE_F_GIFT, SPLICE_F_MORE, SPLICE_F_MOVE, SPLICE_F_NONBLOCK,
};
use sinter_machine::sys::io as host;

use super::check_flags;
use super::transfer::{readable, signal_failure, writable};
use crate::abi::errno::{EAGAIN, EBADF, EINVAL, EISDIR, ESPIPE};
use crate::abi::{Address, Events, Fd, MAX_TRANSFER_BYTES, PAGE_SIZE, Result, Sink, Source, read_spans};
use crate::file::PipeEnd;
use crate::file::{Io, OpenFile};
use crate::fs::{self, HostFile, Kind};
use crate::identity::Caller;
use crate::net::Socket;
use crate::process::Task;
use crate::wait::Until;

const FLAGS: u32 = SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT;
const BUFFER_BYTES: usize = 64 << 10;
/// Copying this much costs less than asking for a file's position and setting it again.
const LITTLE_BYTES: usize = 16 << 10;

/// One side of a move.
struct End<'a> {
    file: OpenFile,
    io: Io<'a>,
    /// Where the guest keeps the offset, if it gave one.
    offset_at: Address,
}

impl<'a> End<'a> {
    fn new(caller: &'a Caller, file: OpenFile, offset_at: Address, flags: u32) -> Result<Self> {
        let mut end = Self { io: file.io(caller), file, offset_at };
        end.io.nonblocking |= flags & SPLICE_F_NONBLOCK != 0 && end.is_pipe();
        if offset_at.0 != 0 {
            if end.is_pipe() {
                return Err(ESPIPE);
            }
            let offset = u64::try_from(offset_at.read::<i64>()?).ok().filter(|_| end.file.file.is_positioned());
            end.io.offset = Some(offset.ok_or(EINVAL)?);
        }
        Ok(end)
    }

    fn host(&self, kind: Kind) -> Option<&HostFile> {
        let successor = self.file.downcast::<PipeEnd>().and_then(PipeEnd::successor);
        successor
            .map_or_else(|| self.file.downcast::<HostFile>(), |it| it.downcast())
            .filter(|file| file.kind() == Ok(kind))
    }

    fn own_pipe(&self) -> Option<&PipeEnd> {
        self.file.downcast::<PipeEnd>().filter(|pipe| pipe.successor().is_none())
    }

    fn is_pipe(&self) -> bool {
        self.own_pipe().is_some() || self.host(Kind::Pipe).is_some()
    }

    fn advance(&mut self, count: usize) {
        self.io.offset = self.io.offset.map(|offset| offset + count as u64);
    }

    fn store_offset(&self) -> Result<()> {
        self.io.offset.map_or(Ok(()), |offset| self.offset_at.write(&offset))
    }

    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let count = if bytes.is_empty() { 0 } else { self.file.file.write(self.io, &mut Source::Monitor(bytes))? };
        self.advance(count);
        Ok(count)
    }

    /// Waits until this pipe has room, and returns how many bytes it is sure to take.
    fn await_room(&self) -> Result<usize> {
        if let Some(pipe) = self.own_pipe() {
            return pipe.await_room(self.io);
        }
        let is_ready = || (!self.file.file.readiness(Events::OUT).is_empty()).then_some(PAGE_SIZE);
        match (is_ready(), self.file.file.wait_queue()) {
            (Some(room), _) => Ok(room),
            (None, Some(queue)) if !self.io.nonblocking => {
                queue.wait(&self.io.caller.thread, Events::OUT, Until::Signal, is_ready)
            }
            _ => Err(EAGAIN),
        }
    }

    /// Copies what this pipe holds to `to`, and leaves it in the pipe.
    fn tee(&self, to: &mut End, length: usize) -> Result<usize> {
        let length = if to.is_pipe() { length.min(to.await_room()?) } else { length };
        let mut buffer = vec![0; length.min(BUFFER_BYTES)];
        let count = match self.own_pipe() {
            Some(pipe) => pipe.peek(self.io, &mut Sink::Monitor(&mut buffer)),
            None => self.host(Kind::Pipe).ok_or(EINVAL)?.peek(self.io, &mut buffer),
        }?;
        to.write(&buffer[..count])
    }

    fn drain_pipe(&self, to: &mut End, length: usize) -> Result<usize> {
        let count = self.tee(to, length)?;
        match self.own_pipe() {
            Some(pipe) => pipe.discard(count),
            None => _ = self.file.file.read(self.io, &mut Sink::Monitor(&mut vec![0; count]))?,
        }
        Ok(count)
    }

    fn fill_pipe(&mut self, to: &mut End, length: usize) -> Result<usize> {
        let length = length.min(to.await_room()?);
        if self.host(Kind::Stored).is_some() {
            return self.send_stored(to, length);
        }
        let mut buffer = vec![0; length.min(BUFFER_BYTES)];
        let count = self.file.file.read(self.io, &mut Sink::Monitor(&mut buffer))?;
        // The bytes cannot go back, so wait if another writer has taken the room.
        to.io.nonblocking = false;
        to.write(&buffer[..count]).inspect(|&count| self.advance(count))
    }

    /// Sends up to `length` bytes from `offset`. Returns how many, and whether no more can follow now.
    fn send_some(&self, to: &mut End, offset: u64, length: usize, buffer: &mut Vec<u8>) -> Result<(usize, bool)> {
        if let Some((file, socket)) = self.host(Kind::Stored).zip(Socket::of(&to.file).ok())
            && let Some(sent) =
                socket.protocol.send_cached(&mut socket.sending(to.io, 0), file.descriptor(), offset, length)
        {
            return sent.map(|count| (count, count == 0));
        }
        buffer.resize(length.min(BUFFER_BYTES), 0);
        let count = self.file.file.read(Io { offset: Some(offset), ..self.io }, &mut Sink::Monitor(buffer))?;
        to.write(&buffer[..count]).map(|count| (count, count < buffer.len()))
    }

    /// Sends a little from the file's position. Reading moves that, so it is set only if the target takes less.
    fn send_next(&self, to: &mut End, length: usize) -> Result<usize> {
        let mut buffer = vec![0; length];
        let count = self.file.file.read(self.io, &mut Sink::Monitor(&mut buffer))?;
        let sent = to.write(&buffer[..count]);
        match count - sent.unwrap_or(0) {
            0 => sent,
            left => {
                // This fails only if another holder of the open file has moved its position meanwhile, which then stands.
                let _ = self.file.file.seek(-(left as i64), SEEK_CUR);
                sent
            }
        }
    }

    /// Sends from a file that can be read at an offset, until the target takes less than it is given.
    fn send_stored(&mut self, to: &mut End, length: usize) -> Result<usize> {
        let is_regular = self.file.downcast().is_some_and(HostFile::is_regular);
        if is_regular && self.io.offset.is_none() && (1..=LITTLE_BYTES).contains(&length) {
            return self.send_next(to, length);
        }
        let start = self.io.offset.map_or_else(|| self.file.file.seek(0, SEEK_CUR), Ok)?;
        let (mut buffer, mut done) = (vec![], 0);
        while done < length {
            match self.send_some(to, start + done as u64, length - done, &mut buffer) {
                Err(errno) if done == 0 => return Err(errno),
                Err(_) => break,
                Ok((count, is_last)) => {
                    done += count;
                    if is_last || crate::wait::is_signalled(&self.io.caller.thread) {
                        break;
                    }
                }
            }
        }
        self.advance(done);
        if self.io.offset.is_none() {
            self.file.file.seek((start + done as u64) as i64, SEEK_SET)?;
        }
        Ok(done)
    }
}

/// Has the host copy between stored files. It stops at any real signal, so `step` is repeated.
fn copy_on_host(to: &HostFile, io: Io, length: usize, mut step: impl FnMut(usize) -> Result<usize>) -> Result<usize> {
    let length = length.min(MAX_TRANSFER_BYTES).min(to.room_within_limit(io.caller, io.offset, 0)?);
    let mut left = length;
    fs::complete(io.caller, length, || fs::as_caller(io.caller, None, || step(left)).inspect(|count| left -= count))
}

pub fn sendfile(task: &mut Task, to: Fd, from: Fd, offset_at: Address, length: usize) -> Result<usize> {
    let mut from = End::new(&task.caller, readable(task, from)?.clone(), offset_at, 0)?;
    let mut to = End::new(&task.caller, writable(task, to)?.clone(), Address(0), 0)?;
    let length = isize::try_from(length).map(|_| length.min(MAX_TRANSFER_BYTES)).map_err(|_| EINVAL)?;
    let sent = match (from.host(Kind::Stored).map(|file| file.descriptor().clone()), to.host(Kind::Stored)) {
        _ if from.is_pipe() || from.host(Kind::Directory).is_some() => Err(EINVAL),
        _ if to.is_pipe() => from.fill_pipe(&mut to, length),
        _ if to.file.flags() & O_APPEND != 0 || !from.file.file.is_positioned() => Err(EINVAL),
        (Some(source), Some(target)) => copy_on_host(target, to.io, length, |left| {
            host::send_file((&source, from.io.offset.as_mut()), target.descriptor(), left)
        }),
        _ => from.send_stored(&mut to, length),
    };
    super::owner::note_write(&to.file, sent, length);
    let sent = task.count_transfer(true, task.count_transfer(false, sent));
    from.store_offset().and(sent.map_err(|errno| signal_failure(task, errno)))
}

pub fn copy_file_range(
    task: &mut Task,
    from: Fd,
    from_at: Address,
    to: Fd,
    to_at: Address,
    length: usize,
    flags: u32,
) -> Result<usize> {
    let files = [task.files.get(from)?, task.files.get(to)?];
    let (mut from_offset, mut to_offset) = (from_at.read_optional::<u64>()?, to_at.read_optional::<u64>()?);
    check_flags(flags, 0)?;
    let [Some(source), Some(target)] = files.each_ref().map(|file| file.downcast::<HostFile>()) else {
        let is_directory =
            |file: &OpenFile| file.downcast().is_some_and(|file: &HostFile| file.kind() == Ok(Kind::Directory));
        return Err(if files.iter().any(is_directory) { EISDIR } else { EINVAL });
    };
    let io = Io { offset: to_offset, ..files[1].io(&task.caller) };
    let step = |left| {
        host::copy_range((source.descriptor(), from_offset.as_mut()), (target.descriptor(), to_offset.as_mut()), left)
    };
    let copied = task.count_transfer(false, copy_on_host(target, io, length, step));
    let count = task.count_transfer(true, copied).map_err(|errno| signal_failure(task, errno))?;
    from_offset.map_or(Ok(()), |offset| from_at.write(&offset))?;
    to_offset.map_or(Ok(()), |offset| to_at.write(&offset)).map(|()| count)
}

/// The two ends of a `splice` or a `tee`.
fn ends(task: &Task, from: (Fd, Address), to: (Fd, Address), flags: u32) -> Result<[End<'_>; 2]> {
    check_flags(flags, FLAGS)?;
    let (source, target) = (readable(task, from.0)?.clone(), writable(task, to.0)?.clone());
    let mut ends = [End::new(&task.caller, source, from.1, flags)?, End::new(&task.caller, target, to.1, flags)?];
    if ends.iter().all(End::is_pipe) {
        let [source, target] = [ends[0].file.file.stat()?, ends[1].file.file.stat()?];
        if (source.device, source.inode) == (target.device, target.inode) {
            return Err(EINVAL.because("both ends are the same pipe"));
        }
    }
    // As in Linux, a non-blocking pipe or socket makes the call not wait for any pipe.
    let nonblocking = ends.iter().any(|end| end.io.nonblocking && end.host(Kind::Stored).is_none());
    ends.iter_mut().filter(|end| end.is_pipe()).for_each(|end| end.io.nonblocking = nonblocking);
    Ok(ends)
}

pub fn splice(
    task: &mut Task,
    from: Fd,
    from_at: Address,
    to: Fd,
    to_at: Address,
    length: usize,
    flags: u32,
) -> Result<usize> {
    if length == 0 {
        return Ok(0);
    }
    let [mut from, mut to] = ends(task, (from, from_at), (to, to_at), flags)?;
    let moved = match (from.is_pipe(), to.is_pipe()) {
        (true, false) if to.file.flags() & O_APPEND != 0 => Err(EINVAL),
        (true, _) => from.drain_pipe(&mut to, length),
        (false, true) => from.fill_pipe(&mut to, length),
        (false, false) => Err(EINVAL.because("neither end is a pipe")),
    };
    super::owner::note_write(&to.file, moved, 0);
    let count = moved.map_err(|errno| signal_failure(task, errno))?;
    from.store_offset().and(to.store_offset()).map(|()| count)
}

pub fn tee(task: &mut Task, from: Fd, to: Fd, length: usize, flags: u32) -> Result<usize> {
    if length == 0 {
        return check_flags(flags, FLAGS).map(|()| 0);
    }
    let [from, mut to] = ends(task, (from, Address(0)), (to, Address(0)), flags)?;
    if !from.is_pipe() || !to.is_pipe() {
        return Err(EINVAL.because("both ends must be pipes"));
    }
    from.tee(&mut to, length).map_err(|errno| signal_failure(task, errno))
}

pub fn vmsplice(task: &mut Task, fd: Fd, array: Address, count: usize, flags: u32) -> Result<usize> {
    check_flags(flags, FLAGS)?;
    let mut pipe = End::new(&task.caller, task.files.get(fd)?, Address(0), 0)?;
    pipe.io.nonblocking = flags & SPLICE_F_NONBLOCK != 0;
    let moved = read_spans(array, count, |spans| match () {
        () if spans.iter().all(|span| span.length == 0) => Ok(0),
        () if !pipe.is_pipe() => Err(EBADF),
        () if !pipe.file.is_writable() => pipe.file.file.read(pipe.io, &mut Sink::Guest(spans)),
        () => {
            let mut source = Source::Guest(spans);
            source.truncate(pipe.await_room()?);
            pipe.file.file.write(pipe.io, &mut source)
        }
    });
    moved.map_err(|errno| signal_failure(task, errno))
}
