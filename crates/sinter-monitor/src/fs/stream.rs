//! Host files that can make a reader or a writer wait: pipes, FIFOs, terminals and other devices.
//!
//! Processes outside the pod may share such a file's `O_NONBLOCK`, so the monitor neither sets it for its own ends nor
//! trusts its copy. It asks the host not to wait with `RWF_NOWAIT`, and where the file has no such mode it polls first.

use alloc::sync::Arc;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{ICANON, O_NONBLOCK, RWF_NOWAIT, VMIN};
use sinter_machine::sys::event::poll_now;
use sinter_machine::sys::file::{self, Control};
use sinter_machine::sys::io::{self as sys, At};
use sinter_machine::sys::ioctl;
use sinter_machine::{HostFd, Once};

use super::Kind;
use super::host_file::{complete, read_once, write_once};
use crate::abi::errno::{EAGAIN, EIO, EOPNOTSUPP, EPERM, ESPIPE};
use crate::abi::{Events, Result, Sink, Source};
use crate::file::Io;
use crate::host::Watched;
use crate::identity::Caller;
use crate::sched::{host_call, slow_host_call};
use crate::wait::{Until, WaitQueue};

/// Decides whether a process may now read a terminal or, if the flag is set, write to it. It may signal the process.
pub type JobControl = fn(&Caller, &HostFd, bool) -> Result<()>;

static JOB_CONTROL: Once<JobControl> = Once::new();

/// Has `check` asked before each transfer on a terminal.
pub fn set_job_control(check: JobControl) {
    JOB_CONTROL.get_or_init(|| check);
}

pub(super) struct Stream {
    watched: Watched,
    kind: Kind,
    /// Cleared once the host has refused `RWF_NOWAIT`.
    has_nowait: AtomicBool,
    has_had_writer: AtomicBool,
}

impl Stream {
    pub(super) fn new(descriptor: Arc<HostFd>, kind: Kind) -> Self {
        Self {
            watched: Watched::new(descriptor),
            kind,
            has_nowait: AtomicBool::new(kind == Kind::Pipe),
            has_had_writer: AtomicBool::new(false),
        }
    }

    pub(super) fn queue(&self) -> &WaitQueue {
        self.watched.queue()
    }

    pub(super) fn readiness(&self, wanted: Events) -> Events {
        self.watched.readiness(wanted)
    }

    pub(super) fn read(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        let file = self.watched.descriptor();
        if sink.remaining() == 0 || self.has_timed_reads() {
            self.admit(io, false)?;
            return slow_host_call(|| read_once(file, sink, At { offset: io.offset, flags: io.flags }));
        }
        self.transfer(io, Events::IN, |at| read_once(file, sink, at))
    }

    pub(super) fn write(&self, io: Io, source: &mut Source) -> Result<usize> {
        let (file, length) = (self.watched.descriptor(), source.remaining());
        if length == 0 || io.offset.is_some() {
            self.admit(io, true)?;
            return host_call(|| write_once(file, source, At { offset: io.offset, flags: io.flags }));
        }
        complete(io.caller, length, || self.transfer(io, Events::OUT, |at| write_once(file, source, at)))
    }

    /// Reads from a pipe, and leaves the bytes in it.
    pub(super) fn peek(&self, io: Io, room: &mut [u8]) -> Result<usize> {
        let (file, [reader, writer]) = (self.watched.descriptor(), sys::pipe()?);
        let copy = |file: &HostFd| sys::tee(file, &writer, room.len());
        let count = match copy(file) {
            Err(EAGAIN) if !io.nonblocking => self.watched.retry(&io.caller.thread, Events::IN, Until::Signal, copy),
            result => result,
        }?;
        sys::read(&reader, &mut room[..count], At::default())
    }

    /// Whether this is a terminal whose reads end by a count or a time, which `poll` does not follow.
    fn has_timed_reads(&self) -> bool {
        self.kind == Kind::Terminal
            && ioctl::terminal_settings(self.watched.descriptor())
                .is_ok_and(|settings| settings.c_lflag & ICANON == 0 && settings.c_cc[VMIN as usize] != 1)
    }

    fn admit(&self, io: Io, writes: bool) -> Result<()> {
        match (self.kind, JOB_CONTROL.get()) {
            (Kind::Pipe | Kind::Terminal | Kind::Master, _) if io.offset.is_some() => Err(ESPIPE),
            (Kind::Other, _) if io.offset.is_some() && self.lacks_positions() => Err(ESPIPE),
            (Kind::Terminal, Some(check)) => check(io.caller, self.watched.descriptor(), writes),
            _ => Ok(()),
        }
    }

    /// Asks the host with an empty read, which has no effect and cannot wait.
    fn lacks_positions(&self) -> bool {
        sys::read(self.watched.descriptor(), &mut [], At { offset: Some(0), flags: RWF_NOWAIT }) == Err(ESPIPE)
    }

    /// Makes one transfer, after waiting for `wanted` if the file is a blocking one.
    fn transfer(&self, io: Io, wanted: Events, mut call: impl FnMut(At) -> Result<usize>) -> Result<usize> {
        let (file, at) = (self.watched.descriptor(), At { offset: io.offset, flags: io.flags });
        let is_ready = || (poll_now(file, wanted.bits()) != 0).then_some(());
        loop {
            self.admit(io, wanted == Events::OUT)?;
            if self.has_nowait.load(Relaxed) {
                match host_call(|| call(At { flags: at.flags | RWF_NOWAIT, ..at })) {
                    Err(EOPNOTSUPP) if at.flags == 0 => {
                        self.has_nowait.store(false, Relaxed);
                        continue;
                    }
                    Err(EAGAIN) if self.blocks(io)? => {}
                    result => return result,
                }
            } else if is_ready().is_some() || !self.blocks(io)? || (wanted == Events::IN && self.lacks_writer()) {
                return host_call(|| io.caller.credentials.assume().and_then(|()| call(at)));
            }
            match self.watched.arm(wanted) {
                Err(EPERM) => return slow_host_call(|| call(at)),
                armed => armed?,
            }
            self.queue().wait(&io.caller.thread, wanted, Until::Signal, is_ready)?;
            if self.has_lost_master() {
                return Err(EIO.because("the pseudoterminal's master was closed"));
            }
        }
    }

    /// Whether this is a pseudoterminal whose master has gone. A read that waits at that moment fails, though later
    /// ones give the end of the file. The host first marks the terminal, then removes its name, and then hangs it up.
    fn has_lost_master(&self) -> bool {
        let file = self.watched.descriptor();
        self.kind == Kind::Terminal
            && poll_now(file, 0) & Events::HUP.bits() != 0
            && super::stat(file).is_ok_and(|stat| stat.links == 0 || ioctl::terminal_settings(file).is_ok())
    }

    /// A FIFO that has had no writer since it was opened reads as ended, though `poll` reports nothing.
    fn lacks_writer(&self) -> bool {
        if self.kind != Kind::Pipe || self.has_had_writer.load(Relaxed) {
            return false;
        }
        let lacks = sys::pipe().and_then(|[_reader, writer]| sys::tee(self.watched.descriptor(), &writer, 1)) == Ok(0);
        self.has_had_writer.store(!lacks, Relaxed);
        lacks
    }

    fn blocks(&self, io: Io) -> Result<bool> {
        let flags = file::control(self.watched.descriptor(), Control::GetFlags, 0)? as u32;
        Ok(flags & O_NONBLOCK == 0 && io.flags & RWF_NOWAIT == 0)
    }
}
