//! One try at each kind of request. None waits for a socket, a pipe or a direct read or write.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    __O_TMPFILE, F_SETFL, FASYNC, O_CLOEXEC, O_CREAT, O_NONBLOCK, O_PATH, O_TRUNC, RWF_NOWAIT,
};
use linux_raw_sys::io_uring::*;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_WAITALL, SOCK_STREAM};
use sinter_machine::sys::io::At;

use super::Ring;
use super::engine::Engine;
use super::queues::Completion;
use super::request::{Copied, Entry, FIXED_FILE, Operation, Request, SELECT_BUFFER};
use super::resources::ANY_SLOT;
use crate::abi::errno::{
    EAGAIN, EALREADY, EBADF, EBADFD, EFAULT, EINPROGRESS, EINVAL, EISCONN, ENOENT, ERESTARTSYS, ETIME,
};
use crate::abi::{Address, Events, Fd, Result, Sink, Source, Span};
use crate::aio::{DiskCall, Priority};
use crate::file::{Io, OpenFile};
use crate::net::{Outgoing, Socket};
use crate::process::Task;
use crate::sched;
use crate::syscall::files::{control, descriptors, directories, open, status, storage, transfer};
use crate::syscall::memory;
use crate::syscall::sockets::{connections, messages};

/// How long a connection waits for room in the backlog of a Unix socket, which wakes nobody.
const BACKLOG_PAUSE_NS: u64 = 1_000_000;

/// What has come of a try.
pub(super) enum Step {
    /// The request's result, the flags of its completion, and whether it has done all that was asked.
    Done(Result<usize>, u32, bool),
    /// A completion that is not its last.
    More(usize, u32),
    /// It must wait for its file to have one of these.
    Await(Events),
    /// It must wait until it is woken, or for so many nanoseconds.
    Later(Option<u64>),
    /// It must wait for this.
    Disk(DiskCall),
}

fn done(result: usize) -> Step {
    Step::Done(Ok(result), 0, true)
}

/// `step`, unless the file was not ready.
fn or_await(step: Result<Step>, events: Events) -> Result<Step> {
    step.or_else(|errno| if errno == EAGAIN { Ok(Step::Await(events)) } else { Err(errno) })
}

impl Engine<'_> {
    pub(super) fn attempt(&mut self, request: &mut Request) -> Step {
        match self.try_once(request) {
            Ok(step) => step,
            // The task deals with the signal first.
            Err(errno) if errno.0 >= ERESTARTSYS.0 => Step::Later(Some(0)),
            Err(_) if request.done != 0 => Step::Done(Ok(request.done), 0, false),
            Err(errno) => Step::Done(Err(errno), 0, false),
        }
    }

    fn file_of(&self, fd: i32, is_fixed: bool) -> Result<OpenFile> {
        if is_fixed { self.state.resources.file(fd as u32) } else { self.task.files.get(Fd(fd)) }
    }

    /// The request's file, which it keeps whatever becomes of the descriptor.
    pub(super) fn file(&self, request: &mut Request) -> Result<OpenFile> {
        let Entry { fd, flags, .. } = request.entry;
        let file = request.file.take().map_or_else(|| self.file_of(fd, flags & FIXED_FILE != 0), Ok)?;
        Ok(request.file.insert(file).clone())
    }

    fn try_once(&mut self, request: &mut Request) -> Result<Step> {
        use Operation::*;
        let entry @ Entry { address, length, options, offset, .. } = request.entry;
        if let Some(wait) = request.wait.as_ref().filter(|wait| wait.is_on_disk) {
            let Some(outcome) = wait.waker.outcome.lock().take() else { return Ok(Step::Later(None)) };
            let count = outcome.deliver()?;
            return Ok(Step::Done(Ok(count), 0, request.operation == Sync || count == wanted_bytes(request)));
        }
        match request.operation {
            Nop if options == 0 => Ok(done(0)),
            Nop | LinkTimeout => Err(EINVAL),
            Read | ReadFixed | ReadVectors => self.transfer(request, false),
            Write | WriteFixed | WriteVectors => self.transfer(request, true),
            Sync if options & !IORING_FSYNC_DATASYNC != 0 => Err(EINVAL),
            Sync => DiskCall::sync(&self.file(request)?, options != 0).map(Step::Disk),
            Send | SendMessage => self.exchange(request, true),
            Receive | ReceiveMessage => self.exchange(request, false),
            Accept => self.accept(request),
            Connect => self.connect(request),
            Poll => self.poll(request),
            Timeout if request.deadlines[0] > Some(sched::now()) => Ok(Step::Later(None)),
            Timeout => Ok(Step::Done(Err(ETIME), 0, options & IORING_TIMEOUT_ETIME_SUCCESS != 0)),
            Cancel | RemovePoll | RemoveTimeout => self.remove(request).map(done),
            ProvideBuffers => self.state.resources.provide(entry).map(|()| done(0)),
            RemoveBuffers => self.state.resources.take_back(entry.buffer, entry.fd as usize).map(done),
            UpdateFiles => self.state.resources.update_files(self.task, offset as u32, address, length).map(done),
            Message if address.0 != 0 || options != 0 => Err(EINVAL.because("only data can be sent to another ring")),
            Message => {
                let other = self.file(request).and_then(|it| Ring::of(&it).map(drop).or(Err(EBADFD)).map(|()| it))?;
                self.state.messages.push((other, Completion { data: offset, result: length as i32, flags: 0 }));
                Ok(done(0))
            }
            Close if entry.slot != 0 && entry.fd != 0 => Err(EINVAL),
            Close if entry.slot != 0 => {
                self.state.resources.set_file(entry.slot - 1, None)?.ok_or(EBADF).map(|_| done(0))
            }
            Close if self.task.files.get(Fd(entry.fd)).is_ok_and(|it| Ring::of(&it).is_ok()) => Err(EBADF),
            Shutdown | Bind | Listen | SyncRange | Allocate | AdviseFile | Truncate
                if entry.flags & FIXED_FILE != 0 =>
            {
                // These calls take a descriptor, so the file has one meanwhile.
                let fd = self.task.files.install(&self.task.caller, self.file(request)?, true)?;
                let outcome = self.call(request, fd);
                self.task.files.remove(fd).and(outcome).map(done)
            }
            _ if entry.flags & FIXED_FILE != 0 => Err(EBADF),
            _ => self.call(request, Fd(entry.fd)).map(done),
        }
    }

    /// Makes a request that is just a syscall.
    fn call(&mut self, request: &Request, fd: Fd) -> Result<usize> {
        use Operation::*;
        let (Entry { address, length, options, offset, slot, .. }, task) = (request.entry, &mut *self.task);
        let (second, other) = (Address(offset as usize), Fd(length as i32));
        if let Copied::Paths(paths) = &request.copied
            && paths.iter().any(|(address, path)| address.read_path().as_ref() != Ok(path))
        {
            return Err(EFAULT.because("the path has changed since the request was submitted"));
        }
        match (request.operation, &request.copied) {
            (Open, _) if slot != 0 && options & O_CLOEXEC != 0 => Err(EINVAL),
            (Open, _) => return open_at_once(task, fd, address, options, length).and_then(|fd| self.place(fd, slot)),
            (Socket, _) => {
                return connections::socket(task, fd.0 as u32, offset as u32, length)
                    .and_then(|fd| self.place(fd, slot));
            }
            (Close, _) => descriptors::close(task, fd),
            (Shutdown, _) => connections::shutdown(task, fd, length),
            (Bind, Copied::Name(name)) => connections::bind_to(task, fd, || Ok(**name)),
            (Listen, _) => connections::listen(task, fd, length as i32),
            (SyncRange, _) => storage::sync_file_range(task, fd, offset as i64, length.into(), options),
            (Allocate, _) => storage::fallocate(task, fd, length, offset as i64, address.0 as i64),
            (AdviseFile, _) => storage::fadvise64(
                task,
                fd,
                offset as i64,
                address.non_null().map_or(length.into(), |it| it.0 as i64),
                options,
            ),
            (AdviseMemory, _) => {
                memory::madvise(task, address, second.non_null().map_or(length as usize, |it| it.0), options)
            }
            (Truncate, _) => storage::ftruncate(task, fd, offset as i64),
            (Statx, _) => status::statx(task, fd, address, options, length, second),
            (Rename, _) => directories::renameat2(task, fd, address, other, second, options),
            (Unlink, _) => directories::unlinkat(task, fd, address, options),
            (MakeDirectory, _) => directories::mkdirat(task, fd, address, length),
            (Symlink, _) => directories::symlinkat(task, address, fd, second),
            (Link, _) => directories::linkat(task, fd, address, other, second, options),
            _ => Err(EINVAL),
        }
        .map(|()| 0)
    }

    /// The result for a new descriptor. If the entry names a `slot`, the file is registered there instead.
    fn place(&mut self, fd: Fd, slot: u32) -> Result<usize> {
        if slot == 0 { Ok(fd.0 as usize) } else { self.state.resources.register_new(self.task.files.remove(fd)?, slot) }
    }

    /// The request's buffers, and the id of the provided one if it has asked for that.
    fn buffers(&mut self, request: &Request) -> Result<(Vec<Span>, Option<u16>)> {
        let Entry { address, length, buffer, flags, .. } = request.entry;
        let spans = match &request.copied {
            Copied::Spans(spans) => Some(&spans[..]),
            Copied::Message(message) => Some(&message.spans[..]),
            _ => None,
        };
        match (spans, request.operation) {
            (Some(spans), _) if flags & SELECT_BUFFER == 0 => Ok((spans.into(), None)),
            (Some([_, _, ..]), _) => Err(EINVAL.because("one provided buffer cannot stand for several")),
            (_, Operation::ReadFixed | Operation::WriteFixed) => {
                Ok((self.state.resources.part_of_buffer(&self.task.memory, buffer, address, length as usize)?, None))
            }
            _ if flags & SELECT_BUFFER != 0 => {
                let (Span { address, length: room }, id) = self.state.resources.next_provided(buffer)?;
                let most = spans.map_or(length as usize, |spans| spans.first().map_or(0, |span| span.length));
                let length = if most == 0 { room } else { room.min(most) };
                Ok((transfer::span(Address(address), length)?.into(), Some(id)))
            }
            _ => Ok((transfer::span(address, length as usize)?.into(), None)),
        }
    }

    /// The flags of a completion that has used the provided buffer with this id, if any.
    fn consume(&mut self, request: &Request, id: Option<u16>) -> u32 {
        id.inspect(|_| self.state.resources.consume_provided(request.entry.buffer));
        id.map_or(0, |id| u32::from(id) << 16 | IORING_CQE_F_BUFFER)
    }

    fn transfer(&mut self, request: &mut Request, writes: bool) -> Result<Step> {
        let (file, Entry { offset, options, modes, .. }) = (self.file(request)?, request.entry);
        if !if writes { file.is_writable() } else { file.is_readable() } {
            return Err(EBADF);
        }
        if (offset as i64) < -1 {
            return Err(EINVAL);
        }
        let at = At { offset: Some(offset).filter(|&it| it != u64::MAX && file.file.is_positioned()), flags: options };
        let ((mut spans, id), events) = (self.buffers(request)?, if writes { Events::OUT } else { Events::IN });
        if id.is_none()
            && let Some(call) = DiskCall::transfer(&self.task.caller, &file, writes, &spans, at, Priority(modes))
        {
            return Ok(Step::Disk(call));
        }
        let wanted = spans.iter().map(|span| span.length).sum();
        let (can_wait, is_hosts) = (file.file.wait_queue().is_some(), file.file.host_fd().is_some());
        // The host's descriptor for a pipe or a terminal may be one that blocks.
        let is_unready = can_wait && is_hosts && !file.file.readiness(events).intersects(events | Events::ALWAYS);
        let moved = if is_unready {
            Err(EAGAIN)
        } else {
            transfer::on_file(self.task, &file, writes, &mut spans, at, can_wait)
        };
        let step =
            moved.map(|count| Step::Done(Ok(count), self.consume(request, id.filter(|_| count != 0)), count == wanted));
        if can_wait && options & RWF_NOWAIT == 0 { or_await(step, events) } else { step }
    }

    /// Sends or receives.
    fn exchange(&mut self, request: &mut Request, sends: bool) -> Result<Step> {
        let (file, options) = (self.file(request)?, request.entry.options);
        let is_stream = Socket::of(&file)?.base.kind.style == SOCK_STREAM;
        if request.is_multishot() && (request.entry.flags & SELECT_BUFFER == 0 || options & MSG_WAITALL != 0) {
            return Err(EINVAL);
        }
        let (mut spans, id) = self.buffers(request)?;
        if let (Copied::Message(message), [buffer], true) = (&request.copied, &spans[..], request.is_multishot()) {
            let received = message.receive_framed(self.task, &file, options | MSG_DONTWAIT, *buffer);
            let step = received.map(|(count, is_end)| match self.consume(request, id) {
                flags if is_end => Step::Done(Ok(count), flags, true),
                flags => Step::More(count, flags),
            });
            return or_await(step, Events::IN);
        }
        let wanted: usize = spans.iter().map(|span| span.length).sum();
        let (task, flags, mut rest) = (&*self.task, options & !MSG_WAITALL | MSG_DONTWAIT, Source::Guest(&mut spans));
        rest.skip(request.done);
        let Source::Guest(spans) = rest else { return Err(EINVAL) };
        let moved = match (&request.copied, sends) {
            (Copied::Message(message), true) => {
                message.send(task, &file, flags | MSG_NOSIGNAL, spans, request.done == 0)
            }
            (Copied::Message(message), false) => message.receive(task, &file, flags, spans),
            (copied, true) => {
                let to = if let Copied::Name(name) = copied { Some(**name) } else { None };
                let mut extra = to.map(|to| Outgoing { to: Some(to), ..Outgoing::default() });
                messages::send(task, &file, flags | MSG_NOSIGNAL, &mut Source::Guest(spans), extra.as_mut())
            }
            (_, false) => Socket::of(&file).and_then(|it| {
                it.receive(&mut it.receiving(file.io(&task.caller), flags), &mut Sink::Guest(spans), None)
            }),
        };
        let (events, wants_all) = (if sends { Events::OUT } else { Events::IN }, options & MSG_WAITALL != 0);
        let step = moved.map(|count| {
            let (total, flags) = (request.done + count, self.consume(request, id.filter(|_| count != 0)));
            let goes_on = wants_all && is_stream && id.is_none() && options & (MSG_DONTWAIT | MSG_PEEK) == 0;
            match count {
                1.. if request.is_multishot() => Step::More(count, flags),
                1.. if goes_on && total < wanted => {
                    request.done = total;
                    Step::Await(events)
                }
                _ => Step::Done(Ok(total), flags, !wants_all || total >= wanted),
            }
        });
        if options & MSG_DONTWAIT == 0 { or_await(step, events) } else { step }
    }

    fn accept(&mut self, request: &mut Request) -> Result<Step> {
        let (file, Entry { address, offset, options, slot, modes, .. }) = (self.file(request)?, request.entry);
        if request.is_multishot() && ![0, ANY_SLOT].contains(&slot) {
            return Err(EINVAL);
        }
        let accepted = connections::accept_on(self.task, &file, [address, Address(offset as usize)], options, true);
        let step = accepted.and_then(|fd| self.place(fd, slot));
        let step = step.map(|result| if request.is_multishot() { Step::More(result, 0) } else { done(result) });
        if u32::from(modes) & IORING_ACCEPT_DONTWAIT == 0 { or_await(step, Events::IN) } else { step }
    }

    fn connect(&mut self, request: &mut Request) -> Result<Step> {
        let (file, Copied::Name(name)) = (self.file(request)?, &request.copied) else { return Err(EINVAL) };
        let (socket, io) = (Socket::of(&file)?, Io { nonblocking: true, ..file.io(&self.task.caller) });
        let mut call = socket.sending(io, 0);
        call.origin = Some(&*self.task);
        match socket.protocol.connect(&socket.base, &mut call, name) {
            Err(EINPROGRESS | EALREADY) => Ok(Step::Await(Events::OUT)),
            Err(EAGAIN) => Ok(Step::Later(Some(BACKLOG_PAUSE_NS))),
            Err(EISCONN) if request.wait.is_some() => Ok(done(0)),
            outcome => outcome.map(|()| done(0)),
        }
    }

    fn poll(&mut self, request: &mut Request) -> Result<Step> {
        if request.entry.length & !IORING_POLL_ADD_MULTI != 0 {
            return Err(EINVAL);
        }
        let (file, wanted) = (self.file(request)?, Events::from_bits_truncate(request.entry.options) | Events::RDHUP);
        let can_wait = file.file.wait_queue().is_some();
        match (file.file.readiness(wanted) & (wanted | Events::ALWAYS)).bits() as usize {
            0 if can_wait => Ok(Step::Await(wanted)),
            0 => Err(EINVAL),
            found if request.is_multishot() && can_wait => Ok(Step::More(found, 0)),
            found => Ok(done(found)),
        }
    }

    /// Cancels or changes other requests.
    fn remove(&mut self, request: &Request) -> Result<usize> {
        let Entry { address, length, options, offset, fd, .. } = request.entry;
        let is_named = |other: &Request| other.entry.data == address.0 as u64;
        let kind = if request.operation == Operation::RemovePoll { Operation::Poll } else { Operation::Timeout };
        let is_it = |other: &Request| other.operation == kind && is_named(other);
        match request.operation {
            Operation::Cancel => self.cancel_matching(address.0 as u64, fd, options, length as u8),
            Operation::RemovePoll
                if length & !(IORING_POLL_ADD_MULTI | IORING_POLL_UPDATE_EVENTS | IORING_POLL_UPDATE_USER_DATA)
                    != 0 =>
            {
                Err(EINVAL)
            }
            _ if request.deadline().is_none() && (kind == Operation::Timeout || length == 0) => {
                self.cancel(1, is_it).map(|_| 0)
            }
            _ => {
                let other = self.state.waiting.values_mut().find(|other| is_it(other)).ok_or(ENOENT)?;
                other.deadlines[0] = request.deadline();
                if kind == Operation::Poll && length & IORING_POLL_UPDATE_USER_DATA != 0 {
                    other.entry.data = offset;
                }
                if kind == Operation::Poll && length & IORING_POLL_UPDATE_EVENTS != 0 {
                    other.entry.options = options;
                    let wait = other.wait.as_ref().ok_or(ENOENT)?;
                    let queue = wait.observed.as_ref().and_then(|open| open.file.wait_queue());
                    queue.inspect(|it| {
                        it.observe(wait.waker.clone(), Events::from_bits_truncate(options) | Events::RDHUP, false)
                    });
                }
                other.wait.as_ref().inspect(|wait| wait.waker.wake());
                Ok(0)
            }
        }
    }

    /// Cancels by the `IORING_ASYNC_CANCEL_*` flags.
    fn cancel_matching(&mut self, data: u64, fd: i32, flags: u32, operation: u8) -> Result<usize> {
        let has = |wanted| flags & wanted != 0;
        if flags >> 6 != 0 || (has(IORING_ASYNC_CANCEL_ANY) && has(IORING_ASYNC_CANCEL_FD | IORING_ASYNC_CANCEL_OP)) {
            return Err(EINVAL);
        }
        let file =
            has(IORING_ASYNC_CANCEL_FD).then(|| self.file_of(fd, has(IORING_ASYNC_CANCEL_FD_FIXED))).transpose()?;
        let by_data = has(IORING_ASYNC_CANCEL_USERDATA) || !has(IORING_ASYNC_CANCEL_FD | IORING_ASYNC_CANCEL_OP);
        let picks = |other: &Request| {
            let is_on_file =
                file.as_ref().is_none_or(|file| other.file.as_ref().is_some_and(|it| Arc::ptr_eq(it, file)));
            let is_alike = (!has(IORING_ASYNC_CANCEL_OP) || other.entry.operation == operation) && is_on_file;
            has(IORING_ASYNC_CANCEL_ANY) || (is_alike && (!by_data || other.entry.data == data))
        };
        if has(IORING_ASYNC_CANCEL_ALL | IORING_ASYNC_CANCEL_ANY) {
            Ok(self.cancel(usize::MAX, picks).unwrap_or(0))
        } else {
            self.cancel(1, picks).map(|_| 0)
        }
    }
}

/// As on Linux, an open that neither creates nor truncates does not wait for the other end of a FIFO.
fn open_at_once(task: &mut Task, directory: Fd, path: Address, flags: u32, mode: u32) -> Result<Fd> {
    if flags & (O_CREAT | O_TRUNC | __O_TMPFILE | O_NONBLOCK | O_PATH) != 0 {
        return open::openat(task, directory, path, flags, mode);
    }
    match open::openat(task, directory, path, flags | O_NONBLOCK, mode) {
        // Somebody has a lease.
        Err(EAGAIN) => open::openat(task, directory, path, flags, mode),
        opened => opened.inspect(|&fd| _ = control::fcntl(task, fd, F_SETFL, (flags & !FASYNC) as usize)),
    }
}

fn wanted_bytes(request: &Request) -> usize {
    let Copied::Spans(spans) = &request.copied else { return request.entry.length as usize };
    spans.iter().map(|span| span.length).sum()
}
