//! An open file of the host.
//!
//! Opening one is a single host call, so what kind of file it is comes out only when that first matters.

use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{
    FASYNC, O_APPEND, RLIMIT_FSIZE, RWF_APPEND, S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG, S_ISGID, S_ISUID,
    SEEK_CUR,
};
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::io::{self, At};
use sinter_machine::sys::ioctl;
use sinter_machine::{HostFd, Once};

use super::changes::Changes;
use super::stream::Stream;
use super::{as_caller, is_in_proc, path_of, split_device, type_of};
use crate::abi::errno::{EFBIG, EINVAL, EIO, EPERM};
use crate::abi::{Address, Events, PAGE_SIZE, Result, Sink, Source, Stat};
use crate::file::{File, Io};
use crate::identity::{Caller, UNLIMITED};
use crate::sched::host_call;
use crate::wait::WaitQueue;

/// The major number of `/dev/null`, `/dev/zero`, `/dev/urandom` and their kin.
const MEMORY_MAJOR: u32 = 1;
const PROC_ROOT_INODE: u64 = 1;
const KERNEL_LOG_MINOR: u32 = 11;
/// The numbers of `/dev/ptmx`.
const MASTER_DEVICE: (u32, u32) = (5, 2);

/// How a host file behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A regular file or a block device. No tick shortens a transfer.
    Stored,
    /// A directory.
    Directory,
    /// A device that is always ready, and that a tick can cut short.
    Memory,
    /// A pipe or a FIFO.
    Pipe,
    /// A terminal.
    Terminal,
    /// The master of a pseudoterminal.
    Master,
    /// Anything else that can make a reader wait.
    Other,
}

struct Facts {
    kind: Kind,
    in_proc: bool,
    /// Whether it matters who writes: to a set-id file, or a file of the kernel's.
    writer_matters: bool,
    inode: (u64, u64),
    device: Option<(bool, (u32, u32))>,
    stream: Option<Stream>,
    /// For a file that may be the kernel's own. The host is asked whether it can watch it when that first matters.
    changes: Option<Once<Option<Arc<Changes>>>>,
}

/// A host descriptor as a guest's file.
pub struct HostFile {
    descriptor: Arc<HostFd>,
    facts: Once<Facts>,
}

#[inline(always)]
pub(super) fn read_once(file: &HostFd, sink: &mut Sink, at: At) -> Result<usize> {
    let count = match sink {
        Sink::Guest(spans) => io::read_to_guest(file, spans, at),
        Sink::Monitor(room) => io::read(file, room, at),
    }?;
    sink.skip(count);
    Ok(count)
}

#[inline(always)]
pub(super) fn write_once(file: &HostFd, source: &mut Source, at: At) -> Result<usize> {
    let count = match source {
        Source::Guest(spans) => io::write_from_guest(file, spans, at),
        Source::Monitor(bytes) => io::write(file, bytes, at),
    }?;
    source.skip(count);
    Ok(count)
}

/// Repeats `step` until `length` bytes have moved. It stops early at the end, an error, or a signal for the guest.
pub fn complete(caller: &Caller, length: usize, mut step: impl FnMut() -> Result<usize>) -> Result<usize> {
    let mut done = step()?;
    while 0 < done && done < length && !crate::wait::is_signalled(&caller.thread) {
        match step() {
            Err(crate::abi::errno::ERESTARTSYS) => {}
            Ok(0) | Err(_) => break,
            Ok(count) => done += count,
        }
    }
    Ok(done)
}

impl HostFile {
    /// Takes over a descriptor.
    pub fn new(descriptor: HostFd) -> Self {
        Self { descriptor: Arc::new(descriptor), facts: Once::new() }
    }

    /// Takes over a descriptor whose readiness changes, though `stat` calls it a regular file.
    pub fn pollable(descriptor: HostFd) -> Result<Self> {
        let file = Self::new(descriptor);
        file.learn_kind(&super::stat(&file.descriptor)?, Kind::Other)?;
        Ok(file)
    }

    /// The descriptor.
    #[inline]
    pub fn descriptor(&self) -> &Arc<HostFd> {
        &self.descriptor
    }

    /// Whether it is known to be a regular file whose contents are stored, and not made up as it is read.
    #[inline]
    pub fn is_regular(&self) -> bool {
        let is_stored = |facts: &Facts| facts.kind == Kind::Stored && facts.changes.is_none() && !facts.in_proc;
        self.facts.get().is_some_and(|facts| is_stored(facts) && facts.device.is_none())
    }

    /// How it behaves.
    pub fn kind(&self) -> Result<Kind> {
        self.facts().map(|facts| facts.kind)
    }

    /// Whether it can make a reader or a writer wait.
    pub fn is_stream(&self) -> bool {
        self.facts_now().is_some_and(|facts| facts.stream.is_some())
    }

    /// Whether it is in a proc file system.
    pub fn is_in_proc(&self) -> Result<bool> {
        self.facts().map(|facts| facts.in_proc)
    }

    /// Whether it is the top directory of a proc file system.
    pub fn is_proc_top(&self) -> Result<bool> {
        self.facts().map(|facts| facts.in_proc && facts.inode.1 == PROC_ROOT_INODE)
    }

    /// Its device and inode numbers.
    pub fn inode(&self) -> Result<(u64, u64)> {
        self.facts().map(|facts| facts.inode)
    }

    /// If it is a device: whether it is a block device, and its major and minor number.
    pub fn device(&self) -> Result<Option<(bool, (u32, u32))>> {
        self.facts().map(|facts| facts.device)
    }

    /// The status flags as the host has them, which processes outside the pod may have changed.
    pub fn host_flags(&self) -> Result<u32> {
        file::control(&self.descriptor, Control::GetFlags, 0).map(|flags| flags as u32)
    }

    /// Reads from a pipe, and leaves the bytes in it.
    pub fn peek(&self, io: Io, room: &mut [u8]) -> Result<usize> {
        self.facts()?.stream.as_ref().ok_or(EINVAL)?.peek(io, room)
    }

    #[inline]
    fn facts(&self) -> Result<&Facts> {
        self.facts.get().map_or_else(|| self.learn(&super::stat(&self.descriptor)?), Ok)
    }

    /// For callers that must not wait, and so cannot let the thread move to another worker.
    fn facts_now(&self) -> Option<&Facts> {
        let stat = || file::stat(&self.descriptor).map(|words| zerocopy::transmute!(words));
        self.facts.get().or_else(|| self.learn(&stat().ok()?).ok())
    }

    fn changes(&self) -> Option<&Changes> {
        let facts = self.facts_now()?;
        let changes = facts.changes.as_ref()?;
        let ask = || match Changes::of(&self.descriptor, facts.in_proc) {
            // Any other failure may pass.
            made @ (Ok(_) | Err(EPERM)) => Some(changes.get_or_init(|| made.ok())),
            Err(_) => None,
        };
        changes.get().or_else(ask)?.as_deref()
    }

    #[cold]
    fn learn(&self, stat: &Stat) -> Result<&Facts> {
        let kind = match (type_of(stat), split_device(stat.special_device)) {
            (S_IFREG | S_IFBLK | S_IFLNK, _) => Kind::Stored,
            (S_IFDIR, _) => Kind::Directory,
            (S_IFIFO, _) => Kind::Pipe,
            (S_IFCHR, (MEMORY_MAJOR, minor)) if minor != KERNEL_LOG_MINOR => Kind::Memory,
            (S_IFCHR, MASTER_DEVICE) => Kind::Master,
            // A terminal that has been hung up gives `EIO`.
            (S_IFCHR, _) if matches!(ioctl::terminal_settings(&self.descriptor), Ok(_) | Err(EIO)) => Kind::Terminal,
            _ => Kind::Other,
        };
        self.learn_kind(stat, kind)
    }

    fn learn_kind(&self, stat: &Stat, kind: Kind) -> Result<&Facts> {
        let in_proc = is_in_proc(&self.descriptor, stat)?;
        let waits = matches!(kind, Kind::Pipe | Kind::Terminal | Kind::Master | Kind::Other);
        let has_no_storage =
            stat.blocks == 0 && [0, PAGE_SIZE as i64].contains(&stat.size) && split_device(stat.device).0 == 0;
        Ok(self.facts.get_or_init(|| Facts {
            kind,
            in_proc,
            writer_matters: in_proc || stat.mode & (S_ISUID | S_ISGID) != 0,
            inode: (stat.device, stat.inode),
            device: matches!(type_of(stat), S_IFBLK | S_IFCHR)
                .then(|| (type_of(stat) == S_IFBLK, split_device(stat.special_device))),
            stream: waits.then(|| Stream::new(self.descriptor.clone(), kind)),
            changes: (kind == Kind::Memory || kind == Kind::Stored && has_no_storage).then(Once::new),
        }))
    }

    /// How many bytes `RLIMIT_FSIZE` lets a write add at `offset`, or else at the file's position. `EFBIG` if none.
    pub fn room_within_limit(&self, caller: &Caller, offset: Option<u64>, flags: u32) -> Result<usize> {
        let limit = caller.limits.soft(RLIMIT_FSIZE);
        if limit == UNLIMITED {
            return Ok(usize::MAX);
        }
        let stat = super::stat(&self.descriptor)?;
        let start = match offset {
            _ if type_of(&stat) != S_IFREG => return Ok(usize::MAX),
            _ if flags & RWF_APPEND != 0 || self.host_flags()? & O_APPEND != 0 => stat.size as u64,
            Some(offset) => offset,
            None => io::seek(&self.descriptor, 0, SEEK_CUR)?,
        };
        if start < limit { Ok((limit - start) as usize) } else { Err(EFBIG.because("RLIMIT_FSIZE is reached")) }
    }

    #[cold]
    fn write_with_care(&self, io: Io, source: &mut Source) -> Result<usize> {
        let at = At { offset: io.offset, flags: io.flags };
        let length = source.remaining();
        let room = if length == 0 { 0 } else { self.room_within_limit(io.caller, io.offset, io.flags)? };
        if length > room {
            source.truncate(room);
        }
        as_caller(io.caller, None, || write_once(&self.descriptor, source, at))
    }
}

impl File for HostFile {
    fn read(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        let (facts, at) = (self.facts()?, At { offset: io.offset, flags: io.flags });
        match &facts.stream {
            Some(stream) => stream.read(io, sink),
            None if facts.kind == Kind::Memory => {
                complete(io.caller, sink.remaining(), || host_call(|| read_once(&self.descriptor, sink, at)))
            }
            None if facts.in_proc => as_caller(io.caller, None, || read_once(&self.descriptor, sink, at)),
            None => host_call(
                #[inline(always)]
                || read_once(&self.descriptor, sink, at),
            ),
        }
    }

    fn write(&self, io: Io, source: &mut Source) -> Result<usize> {
        let (facts, at) = (self.facts()?, At { offset: io.offset, flags: io.flags });
        match &facts.stream {
            Some(stream) => stream.write(io, source),
            None if facts.kind == Kind::Memory => {
                complete(io.caller, source.remaining(), || host_call(|| write_once(&self.descriptor, source, at)))
            }
            // Where set-id bits count, a write must clear those that were set after the facts were learnt.
            None if facts.writer_matters
                || io.caller.credentials.new_privileges
                || io.caller.limits.soft(RLIMIT_FSIZE) != UNLIMITED =>
            {
                self.write_with_care(io, source)
            }
            None => host_call(
                #[inline(always)]
                || write_once(&self.descriptor, source, at),
            ),
        }
    }

    fn stored(&self) -> Option<&HostFd> {
        self.facts
            .get()
            .is_some_and(|facts| facts.kind == Kind::Stored && !facts.writer_matters)
            .then_some(&self.descriptor)
    }

    fn is_positioned(&self) -> bool {
        self.facts.get().is_none_or(|facts| !matches!(facts.kind, Kind::Pipe | Kind::Terminal | Kind::Master))
    }

    fn seek(&self, offset: i64, whence: u32) -> Result<u64> {
        host_call(|| io::seek(&self.descriptor, offset, whence))
    }

    fn readiness(&self, wanted: Events) -> Events {
        match self.facts_now().and_then(|facts| facts.stream.as_ref()) {
            Some(stream) => stream.readiness(wanted),
            None => self.changes().map_or(Events::READABLE | Events::WRITABLE, |changes| changes.readiness(wanted)),
        }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        self.facts_now()?.stream.as_ref().map(Stream::queue).or_else(|| Some(&self.changes()?.queue))
    }

    fn stat(&self) -> Result<Stat> {
        let stat = super::stat(&self.descriptor)?;
        if self.facts.get().is_none() {
            self.learn(&stat)?;
        }
        Ok(stat)
    }

    fn link_text(&self) -> Vec<u8> {
        path_of(&self.descriptor).unwrap_or_default()
    }

    fn ioctl(&self, caller: &Caller, request: u32, argument: Address) -> Result<usize> {
        as_caller(caller, None, || ioctl::for_guest(&self.descriptor, request, argument.0))
    }

    fn set_status_flags(&self, caller: &Caller, flags: u32) -> Result<()> {
        // The monitor sends SIGIO itself. On the host the flag stays as outsiders have it.
        let flags = flags & !FASYNC | self.host_flags()? & FASYNC;
        as_caller(caller, None, || file::control(&self.descriptor, Control::SetFlags, flags as usize)).map(drop)
    }

    fn closes_on_host(&self) -> Option<&Arc<HostFd>> {
        Some(&self.descriptor)
    }

    fn host_fd(&self) -> Option<&HostFd> {
        Some(&self.descriptor)
    }
}
