//! Sending and receiving.

use alloc::vec::Vec;
use core::mem::offset_of;

use linux_raw_sys::net::{MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_DONTWAIT, MSG_EOR, MSG_NOSIGNAL, MSG_OOB, SOCK_STREAM};
use sinter_machine::sys::socket::Control;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{read_name, with_origin, write_name};
use crate::abi::errno::{EAGAIN, EFAULT, EINTR, EINVAL, EMSGSIZE, EPIPE, ERESTARTSYS};
use crate::abi::{Address, Fd, Result, Sink, Source, Span, Timespec, read_spans};
use crate::file::{FileUse, OpenFile};
use crate::net::{Incoming, Name, Outgoing, Socket, ancillary};
use crate::process::{Task, domain};
use crate::sched;
use crate::syscall::files::owner::note_write;
use crate::syscall::files::transfer::{signal_failure, span};

/// The most buffers in a message, and messages in a call (`UIO_MAXIOV`).
const MOST_PARTS: usize = 1024;
const MSG_WAITFORONE: u32 = 0x1_0000;
const MSG_CMSG_COMPAT: u32 = 0x8000_0000;

/// `struct msghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    name: Address,
    name_length: i32,
    padding: u32,
    buffers: Address,
    buffer_count: usize,
    control: Address,
    control_length: usize,
    flags: u32,
    end_padding: u32,
}

/// The size of `struct mmsghdr`: a header, and then a length.
const ENTRY_BYTES: usize = size_of::<Header>() + 8;

impl Header {
    fn read(address: Address) -> Result<Self> {
        let mut header: Self = address.read()?;
        if header.name.0 == 0 {
            header.name_length = 0;
        }
        match header {
            Self { name_length: ..0, .. } => Err(EINVAL.because("the address's length is negative")),
            _ if header.buffer_count > MOST_PARTS => Err(EMSGSIZE.because("more than 1024 buffers")),
            _ => Ok(header),
        }
    }

    #[inline]
    fn read_name(&self) -> Result<Option<Name>> {
        let length = self.name_length.min(Name::MAX_BYTES as i32);
        (length != 0).then(|| read_name(self.name, length)).transpose()
    }
}

/// A message's header and what it points at, copied for a call that is made later.
pub struct Message {
    address: Address,
    header: Header,
    /// The header's length of the name, even if it has no address for one.
    name_room: usize,
    to: Option<Name>,
    pub spans: Vec<Span>,
}

impl Message {
    pub fn read(address: Address, is_outgoing: bool) -> Result<Self> {
        let header = Header::read(address)?;
        let to = if is_outgoing { header.read_name()? } else { None };
        let spans = read_spans(header.buffers, header.buffer_count, |spans| Ok(spans.into()))?;
        let name_room = address.plus(offset_of!(Header, name_length)).read::<u32>()? as usize;
        Ok(Self { address, header, name_room, to, spans })
    }

    /// Sends `spans`. Only the first part of a message has its ancillary data.
    pub fn send(&self, task: &Task, file: &OpenFile, flags: u32, spans: &mut [Span], is_first: bool) -> Result<usize> {
        let control =
            ancillary::read(&task.files, self.header.control, if is_first { self.header.control_length } else { 0 })?;
        send(task, file, flags, &mut Source::Guest(spans), Some(&mut Outgoing { to: self.to, control }))
    }

    pub fn receive(&self, task: &Task, file: &OpenFile, flags: u32, spans: &mut [Span]) -> Result<usize> {
        receive_into(task, file, (self.address, &self.header), flags, spans).map(|(count, _)| count)
    }

    /// Receives into one buffer: a `struct io_uring_recvmsg_out`, and then the name, the ancillary data and the bytes, with
    /// as much room for the first two as the header gives. Returns how much of it is used, and whether no byte has come.
    pub fn receive_framed(&self, task: &Task, file: &OpenFile, flags: u32, buffer: Span) -> Result<(usize, bool)> {
        const HEAD_BYTES: usize = size_of::<[u32; 4]>();
        let (socket, start, name_room) = (Socket::of(file)?, Address(buffer.address), self.name_room);
        let frame = (HEAD_BYTES + name_room).saturating_add(self.header.control_length);
        let mut payload = span(start.plus(frame), buffer.length.checked_sub(frame).ok_or(EFAULT)?)?;
        let (call, room) = (&mut socket.receiving(file.io(&task.caller), flags), payload[0].length);
        let mut extra = Incoming::new(self.header.control_length.min(ancillary::MOST_BYTES));
        let count = socket.receive(call, &mut Sink::Guest(&mut payload), Some(&mut extra))?;
        let control = ancillary::write(call, &task.files, &mut extra, start.plus(HEAD_BYTES + name_room));
        let name = extra.from.as_bytes();
        start.plus(HEAD_BYTES).write(&name[..name.len().min(name_room)])?;
        start.write(&[name.len() as u32, control as u32, count as u32, extra.flags])?;
        Ok((frame + count.min(room), count == 0))
    }
}

fn open_for_messages(task: &Task, fd: Fd, flags: u32) -> Result<FileUse<'_>> {
    if flags & MSG_CMSG_COMPAT == 0 { task.file(fd) } else { Err(EINVAL) }
}

#[inline]
pub fn send(
    task: &Task,
    file: &OpenFile,
    flags: u32,
    source: &mut Source,
    extra: Option<&mut Outgoing>,
) -> Result<usize> {
    let socket = Socket::of(file)?;
    let length = source.remaining();
    let sent = socket.send(&mut with_origin(task, socket.sending(file.io(&task.caller), flags)), source, extra);
    note_write(file, sent, length);
    match sent {
        Err(EPIPE) if flags & MSG_NOSIGNAL == 0 && socket.base.kind.style == SOCK_STREAM => {
            Err(signal_failure(task, EPIPE))
        }
        result => result,
    }
}

pub fn sendto(
    task: &mut Task,
    fd: Fd,
    buffer: Address,
    length: usize,
    flags: u32,
    to: Address,
    to_length: i32,
) -> Result<usize> {
    let (mut spans, file) = (span(buffer, length)?, task.file(fd)?);
    let source = &mut Source::Guest(&mut spans);
    if to.0 == 0 {
        return send(task, &file, flags, source, None);
    }
    Socket::of(&file)?;
    send(task, &file, flags, source, Some(&mut Outgoing { to: Some(read_name(to, to_length)?), ..Outgoing::default() }))
}

/// Sends one message. Returns how many bytes, and whether that was all of them.
fn send_message(task: &Task, file: &OpenFile, header: Address, flags: u32, own_flags: u32) -> Result<(usize, bool)> {
    Socket::of(file)?;
    let header = Header::read(header)?;
    let to = header.read_name()?;
    read_spans(header.buffers, header.buffer_count, |spans| {
        let mut extra = Outgoing { to, control: ancillary::read(&task.files, header.control, header.control_length)? };
        let source = &mut Source::Guest(spans);
        let count = send(task, file, flags | header.flags & own_flags, source, Some(&mut extra))?;
        Ok((count, source.remaining() == 0))
    })
}

pub fn sendmsg(task: &mut Task, fd: Fd, header: Address, flags: u32) -> Result<usize> {
    send_message(task, &*open_for_messages(task, fd, flags)?, header, flags, 0).map(|(count, _)| count)
}

pub fn sendmmsg(task: &mut Task, fd: Fd, entries: Address, count: u32, flags: u32) -> Result<usize> {
    let file = open_for_messages(task, fd, flags)?;
    Socket::of(&file)?;
    let count = MOST_PARTS.min(count as usize);
    for index in 0..count {
        let entry = entries.plus(index * ENTRY_BYTES);
        let sent = send_message(task, &file, entry, flags, MSG_EOR)
            .and_then(|(bytes, is_whole)| entry.plus(size_of::<Header>()).write(&(bytes as u32)).map(|()| is_whole));
        match sent {
            Ok(true) => {}
            Ok(false) => return Ok(index + 1),
            Err(errno) => return if index == 0 { Err(errno) } else { Ok(index) },
        }
    }
    Ok(count)
}

pub fn recvfrom(
    task: &mut Task,
    fd: Fd,
    buffer: Address,
    length: usize,
    flags: u32,
    from: Address,
    from_length: Address,
) -> Result<usize> {
    let (mut spans, file) = (span(buffer, length)?, task.file(fd)?);
    let socket = Socket::of(&file)?;
    let (call, sink) = (&mut socket.receiving(file.io(&task.caller), flags), &mut Sink::Guest(&mut spans));
    if from.0 == 0 {
        return socket.receive(call, sink, None);
    }
    let mut extra = Incoming::new(0);
    let count = socket.receive(call, sink, Some(&mut extra))?;
    write_name(&extra.from, from, from_length).map(|()| count)
}

/// Gives the files that have come from the kernel their own kinds. One that fails is lost, as for lack of a number.
fn import_event_files(task: &Task, incoming: &mut Incoming) {
    for message in &mut incoming.control {
        let Control::Rights(files) = message else { continue };
        let (count, import) = (files.len(), |open| domain::import_event_file(open, &task.process.pid_namespace).ok());
        *files = core::mem::take(files).into_iter().map_while(import).collect();
        incoming.flags |= if files.len() < count { MSG_CTRUNC } else { 0 };
    }
}

/// Receives one message. Returns how many bytes, and its flags.
fn receive_message(task: &Task, file: &OpenFile, address: Address, flags: u32) -> Result<(usize, u32)> {
    let header = Socket::of(file).and_then(|_| Header::read(address))?;
    read_spans(header.buffers, header.buffer_count, |spans| receive_into(task, file, (address, &header), flags, spans))
}

#[inline]
fn receive_into(
    task: &Task,
    file: &OpenFile,
    (address, header): (Address, &Header),
    flags: u32,
    spans: &mut [Span],
) -> Result<(usize, u32)> {
    let socket = Socket::of(file)?;
    let call = &mut socket.receiving(file.io(&task.caller), flags);
    let room = header.control.non_null().map_or(0, |_| header.control_length.min(ancillary::MOST_BYTES));
    let mut extra = Incoming::new(room);
    let count = socket.receive(call, &mut Sink::Guest(spans), Some(&mut extra))?;
    import_event_files(task, &mut extra);
    let used = ancillary::write(call, &task.files, &mut extra, header.control);
    if header.name.0 != 0 {
        write_name(&extra.from, header.name, address.plus(offset_of!(Header, name_length)))?;
    }
    address.plus(offset_of!(Header, flags)).write(&(extra.flags | flags & MSG_CMSG_CLOEXEC))?;
    address.plus(offset_of!(Header, control_length)).write(&used)?;
    Ok((count, extra.flags))
}

pub fn recvmsg(task: &mut Task, fd: Fd, header: Address, flags: u32) -> Result<usize> {
    receive_message(task, &*open_for_messages(task, fd, flags)?, header, flags).map(|(count, _)| count)
}

/// As on Linux, the timeout is looked at only after each message.
pub fn recvmmsg(task: &mut Task, fd: Fd, entries: Address, count: u32, flags: u32, timeout: Address) -> Result<usize> {
    let deadline = timeout.read_optional()?.map(Timespec::to_ns).transpose()?.map(|ns| sched::now().saturating_add(ns));
    let file = open_for_messages(task, fd, flags)?;
    let socket = Socket::of(&file)?;
    let mut done = 0;
    while done < count as usize {
        let entry = entries.plus(done * ENTRY_BYTES);
        let hurry = if done != 0 && flags & MSG_WAITFORONE != 0 { MSG_DONTWAIT } else { 0 };
        let received = receive_message(task, &file, entry, flags & !MSG_WAITFORONE | hurry)
            .and_then(|(bytes, flags)| entry.plus(size_of::<Header>()).write(&(bytes as u32)).map(|()| flags));
        let message_flags = match received {
            Ok(flags) => flags,
            Err(errno) if done == 0 => return Err(errno),
            Err(EAGAIN | EINTR | ERESTARTSYS) => break,
            Err(errno) => {
                socket.base.keep_error(errno);
                break;
            }
        };
        done += 1;
        if message_flags & MSG_OOB != 0 || deadline.is_some_and(|deadline| sched::now() >= deadline) {
            break;
        }
    }
    if let Some(deadline) = deadline.filter(|_| done != 0) {
        timeout.write(&Timespec::from_ns(deadline.saturating_sub(sched::now())))?;
    }
    Ok(done)
}
