//! Pipes that are made inside the pod: pipe(7).
//!
//! As in Linux, readers and writers are woken one at a time. Whoever leaves bytes or room behind wakes the next.
//!
//! Lock order: a pipe's state, then the scheduler's locks.

mod buffer;
mod handover;

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use buffer::Buffer;
pub use handover::Contents;
use linux_raw_sys::general::{
    CAP_SYS_RESOURCE, CLOCK_REALTIME_COARSE, O_ACCMODE, O_DIRECT, O_NONBLOCK, O_RDONLY, O_RDWR, O_WRONLY, S_IFIFO,
};
use linux_raw_sys::ioctl::FIONREAD;
use sinter_machine::{Guard, HostFd, Lock, Once, clock};

use super::{Description, File, Io, OpenFile};
use crate::abi::errno::{EAGAIN, EBUSY, EINVAL, ENOTTY, EPERM, EPIPE, ERESTARTNOINTR};
use crate::abi::{Address, Events, PAGE_SIZE, Result, Sink, Source, Stat, Timespec};
use crate::identity::Caller;
use crate::wait::{Sleepers, Until, WaitQueue};

/// Linux's default `fs.pipe-max-size`.
const MAX_UNPRIVILEGED_BYTES: usize = 1 << 20;
const MAX_BYTES: usize = 1 << 31;
const DEVICE: u64 = 0xf;

/// Above the numbers that the host gives its own pipes.
static NEXT_INODE: AtomicU64 = AtomicU64::new(3 << 30);

struct State {
    buffer: Buffer,
    readers: usize,
    writers: usize,
    waiting_readers: Sleepers,
    waiting_writers: Sleepers,
    /// The last status flags of a reading end, and of a writing one.
    flags: [u32; 2],
    /// The ends of the kernel's pipe that has taken its place, each for as long as it has such ends itself.
    successors: [Option<OpenFile>; 2],
}

struct Pipe {
    state: Lock<State>,
    queue: Arc<WaitQueue>,
    /// Whether it has successors. Set under `state`.
    has_moved: AtomicBool,
    stat: Lock<Stat>,
}

/// One open end of a pipe, or both.
pub struct PipeEnd {
    pipe: Arc<Pipe>,
    reads: bool,
    writes: bool,
    makes_packets: AtomicBool,
    successors: [Once<OpenFile>; 2],
}

impl State {
    #[inline(always)]
    fn wake_next_reader(&mut self) {
        if self.buffer.used_pages() != 0 {
            self.waiting_readers.wake_first();
        }
    }

    #[inline(always)]
    fn wake_next_writer(&mut self) {
        if !self.waiting_writers.is_empty() && self.buffer.free_pages() != 0 {
            self.waiting_writers.wake_first();
        }
    }
}

impl Pipe {
    fn open(self: &Arc<Self>, flags: u32) -> OpenFile {
        let mode = flags & O_ACCMODE;
        let (reads, writes) = (matches!(mode, O_RDONLY | O_RDWR), matches!(mode, O_WRONLY | O_RDWR));
        let mut state = self.state.lock();
        state.readers += usize::from(reads);
        state.writers += usize::from(writes);
        state.flags[usize::from(writes)] = flags;
        let makes_packets = AtomicBool::new(flags & O_DIRECT != 0);
        Description::open(
            PipeEnd { pipe: self.clone(), reads, writes, makes_packets, successors: Default::default() },
            flags,
        )
    }

    /// Locks the pipe once `suits` holds, and waits among the sleepers that `choose` picks until then.
    #[inline(always)]
    fn lock_when(
        &self,
        io: Io,
        choose: impl Fn(&mut State) -> &mut Sleepers,
        mut suits: impl FnMut(&mut State) -> bool,
    ) -> Result<Guard<'_, State>> {
        let (mut state, mut outcome) = (self.state.lock(), if io.nonblocking { Err(EAGAIN) } else { Ok(()) });
        loop {
            if self.has_moved.load(Relaxed) {
                return Err(ERESTARTNOINTR);
            }
            if suits(&mut state) {
                return Ok(state);
            }
            outcome?;
            (state, outcome) = Sleepers::sleep(&self.state, state, &choose, &io.caller.thread, Until::Signal);
        }
    }

    #[inline(always)]
    fn lock_when_readable(&self, io: Io) -> Result<Guard<'_, State>> {
        self.lock_when(
            io,
            |state| &mut state.waiting_readers,
            |state| state.buffer.used_pages() != 0 || state.writers == 0,
        )
    }

    /// Runs `change`, which may make room, and tells the writers if the pipe was full.
    #[inline(always)]
    fn make_room<T>(&self, mut state: Guard<State>, change: impl FnOnce(&mut Buffer) -> T) -> T {
        let was_full = state.buffer.free_pages() == 0;
        let result = change(&mut state.buffer);
        state.wake_next_reader();
        if was_full && state.buffer.free_pages() != 0 {
            state.waiting_writers.wake_first();
            drop(state);
            self.queue.wake(Events::WRITABLE);
        }
        result
    }

    /// Waits until some of `source` fits, and takes that much.
    #[inline(always)]
    fn write_some(&self, io: Io, source: &mut Source, is_packet: bool) -> Result<usize> {
        let mut result = Ok(0);
        let attempt = |state: &mut State| {
            result = if state.readers == 0 { Err(EPIPE) } else { state.buffer.write(source, is_packet) };
            result != Ok(0)
        };
        let mut state = self.lock_when(io, |state| &mut state.waiting_writers, attempt)?;
        state.wake_next_writer();
        let count = result?;
        state.wake_next_reader();
        drop(state);
        self.queue.wake(Events::READABLE);
        Ok(count)
    }
}

impl PipeEnd {
    /// The reading and the writing end of a new pipe. `flags` may have `O_NONBLOCK` and `O_DIRECT`.
    pub fn pair(caller: &Caller, flags: u32) -> [OpenFile; 2] {
        let now = Timespec::from_ns(clock::read(CLOCK_REALTIME_COARSE as i32).unwrap_or(0));
        let stat = Stat {
            device: DEVICE,
            inode: NEXT_INODE.fetch_add(1, Relaxed),
            links: 1,
            mode: S_IFIFO | 0o600,
            uid: caller.credentials.user.filesystem,
            gid: caller.credentials.group.filesystem,
            block_size: PAGE_SIZE as i64,
            accessed: now,
            modified: now,
            changed: now,
            ..Stat::default()
        };
        let (waiting_readers, waiting_writers, flags_of_ends, successors) = Default::default();
        let state = Lock::new(State {
            buffer: Buffer::new(),
            readers: 0,
            writers: 0,
            waiting_readers,
            waiting_writers,
            flags: flags_of_ends,
            successors,
        });
        let pipe = Arc::new(Pipe { state, queue: Arc::default(), has_moved: false.into(), stat: Lock::new(stat) });
        [pipe.open(O_RDONLY | flags & O_NONBLOCK), pipe.open(O_WRONLY | flags & (O_NONBLOCK | O_DIRECT))]
    }

    /// Opens the same pipe again, with an access mode and status flags, as opening `/proc/self/fd/N` does.
    pub fn reopen(&self, flags: u32) -> OpenFile {
        self.pipe.open(flags)
    }

    /// Whether both are ends of one pipe.
    pub fn is_same_pipe(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pipe, &other.pipe)
    }

    /// Lets `change` set the pipe's mode, owner or times.
    pub fn change_stat(&self, change: impl FnOnce(&mut Stat) -> Result<()>) -> Result<()> {
        change(&mut self.pipe.stat.lock())
    }

    /// `F_GETPIPE_SZ`.
    pub fn size(&self) -> usize {
        self.pipe.state.lock().buffer.most_pages * PAGE_SIZE
    }

    /// `F_SETPIPE_SZ`. Returns the size after rounding.
    pub fn set_size(&self, caller: &Caller, bytes: usize) -> Result<usize> {
        if bytes > MAX_BYTES {
            return Err(EINVAL.because("a pipe holds at most 2 GiB"));
        }
        let bytes = bytes.max(PAGE_SIZE).next_power_of_two();
        let (pages, state) = (bytes / PAGE_SIZE, self.pipe.state.lock());
        let grows = pages > state.buffer.most_pages;
        if grows && bytes > MAX_UNPRIVILEGED_BYTES && !caller.credentials.has(CAP_SYS_RESOURCE) {
            return Err(EPERM);
        }
        if pages < state.buffer.used_pages() {
            return Err(EBUSY);
        }
        self.pipe.make_room(state, |buffer| buffer.most_pages = pages);
        Ok(bytes)
    }

    /// Like a read, but it leaves the bytes in the pipe. For `tee` and `splice`.
    pub fn peek(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        let mut state = self.pipe.lock_when_readable(io)?;
        state.wake_next_reader();
        state.buffer.bytes().peek(0, sink, usize::MAX)
    }

    /// Drops up to `count` of the oldest bytes.
    pub fn discard(&self, count: usize) {
        self.pipe.make_room(self.pipe.state.lock(), |buffer| buffer.discard(count));
    }

    /// Waits for room, and returns how many bytes a write could add without waiting.
    pub fn await_room(&self, io: Io) -> Result<usize> {
        let suits = |state: &mut State| state.buffer.free_pages() != 0 || state.readers == 0;
        let mut state = self.pipe.lock_when(io, |state| &mut state.waiting_writers, suits)?;
        state.wake_next_writer();
        if state.readers == 0 { Err(EPIPE) } else { Ok(state.buffer.free_pages() * PAGE_SIZE) }
    }
}

impl File for PipeEnd {
    fn read(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        if sink.remaining() == 0 {
            return Ok(0);
        }
        if let Some(successor) = self.successor_for(false) {
            return successor.file.read(io, sink);
        }
        self.pipe.make_room(self.pipe.lock_when_readable(io)?, |buffer| buffer.read(sink))
    }

    fn write(&self, io: Io, source: &mut Source) -> Result<usize> {
        let (total, mut done) = (source.remaining(), 0);
        while done < total {
            if let Some(successor) = self.successor_for(true) {
                return successor
                    .file
                    .write(io, source)
                    .map(|count| done + count)
                    .or_else(|errno| if done == 0 { Err(errno) } else { Ok(done) });
            }
            match self.pipe.write_some(io, source, self.makes_packets.load(Relaxed)) {
                Ok(count) => done += count,
                Err(ERESTARTNOINTR) if self.successor_for(true).is_some() => {}
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(done)
    }

    fn readiness(&self, wanted: Events) -> Events {
        if self.successor().is_some() {
            let ends = [self.reads.then_some(false), self.writes.then_some(true)].into_iter().flatten();
            return ends
                .filter_map(|writes| self.successor_for(writes))
                .map(|end| end.file.readiness(wanted))
                .fold(Events::empty(), Events::union);
        }
        let (state, mut events) = (self.pipe.state.lock(), Events::empty());
        events.set(Events::READABLE, self.reads && state.buffer.used_pages() != 0);
        events.set(Events::HUP, self.reads && state.writers == 0);
        events.set(Events::WRITABLE, self.writes && state.buffer.free_pages() != 0);
        events.set(Events::ERR, self.writes && state.readers == 0);
        events
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.pipe.queue)
    }

    fn stat(&self) -> Result<Stat> {
        self.successor().map_or_else(|| Ok(*self.pipe.stat.lock()), |successor| successor.file.stat())
    }

    fn link_text(&self) -> Vec<u8> {
        format!("pipe:[{}]", self.stat().map_or(0, |stat| stat.inode)).into_bytes()
    }

    fn ioctl(&self, caller: &Caller, request: u32, argument: Address) -> Result<usize> {
        if let Some(successor) = self.successor() {
            return successor.file.ioctl(caller, request, argument);
        }
        if request != FIONREAD {
            return Err(ENOTTY);
        }
        let length = self.pipe.state.lock().buffer.bytes().len();
        argument.write(&(length as u32)).map(|()| 0)
    }

    fn set_status_flags(&self, caller: &Caller, flags: u32) -> Result<()> {
        self.makes_packets.store(flags & O_DIRECT != 0, Relaxed);
        self.pipe.state.lock().flags[usize::from(self.writes)] = flags;
        self.successor().map_or(Ok(()), |successor| successor.file.set_status_flags(caller, flags))
    }

    fn host_fd(&self) -> Option<&HostFd> {
        self.successor().filter(|_| self.reads != self.writes)?.file.host_fd()
    }
}

impl Drop for PipeEnd {
    fn drop(&mut self) {
        let mut state = self.pipe.state.lock();
        state.readers -= usize::from(self.reads);
        state.writers -= usize::from(self.writes);
        if (self.reads && state.readers == 0) || (self.writes && state.writers == 0) {
            state.waiting_readers.wake_all();
            state.waiting_writers.wake_all();
            let counts = [state.readers, state.writers];
            let closed = [0, 1].map(|index| state.successors[index].take_if(|_| counts[index] == 0));
            drop(state);
            drop(closed);
            self.pipe.queue.wake_all();
        }
    }
}
