//! Direct reads and writes and `fsync`, made by a thread of the monitor's while the guest goes on.
//!
//! The bytes pass through the monitor's memory. They are taken from the guest's at the start, or put there at the end.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{CAP_SYS_ADMIN, CAP_SYS_NICE, O_DIRECT, RLIMIT_FSIZE, RWF_NOWAIT};
use sinter_machine::heap;
use sinter_machine::sys::file;
use sinter_machine::sys::io::{self, At};

use crate::abi::errno::{EFAULT, EINVAL, EPERM};
use crate::abi::{PAGE_SIZE, Result, Sink, Source, Span};
use crate::file::OpenFile;
use crate::fs;
use crate::identity::{self, Caller, UNLIMITED};
use crate::sched::{Scheduler, Thread, slow_host_call};

/// Each call takes a host thread while it waits. Beyond these limits the guest makes its own.
const MOST_CALLS: usize = 64;
const MOST_BYTES: usize = 1 << 20;

static CALLS: AtomicUsize = AtomicUsize::new(0);

/// A request's I/O priority, as ioprio_set(2) has it, or 0 for that of the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Priority(pub u16);

impl Priority {
    const NONE: Self = Self(0);

    /// Linux's `ioprio_check_cap`.
    pub fn check(self, caller: &Caller) -> Result<Self> {
        const REAL_TIME: u16 = 1;
        let may_hurry = || caller.credentials.has(CAP_SYS_ADMIN) || caller.credentials.has(CAP_SYS_NICE);
        match (self.0 >> 13, self.0 & 7) {
            (REAL_TIME, _) if !may_hurry() => Err(EPERM.because("the real-time class needs CAP_SYS_NICE")),
            (0, 0) | (1..=3, _) => Ok(self),
            _ => Err(EINVAL.because("no such I/O priority")),
        }
    }

    /// Makes a host call with it.
    fn apply<T>(self, caller: &Caller, call: impl FnOnce() -> Result<T>) -> Result<T> {
        if self == Self::NONE {
            return call();
        }
        let usual = fs::as_caller(caller, None, || io::swap_priority(self.0))?;
        let outcome = call();
        identity::assume_pod().and_then(|()| io::swap_priority(usual)).and(outcome)
    }
}

enum Work {
    Read(Vec<Span>, At),
    Write(At),
    Sync { only_data: bool },
}

/// A call that is ready to be made.
pub struct DiskCall {
    file: OpenFile,
    work: Work,
    priority: Priority,
    /// The part of `bytes` that is read or written. It starts where the guest's buffer does in its page.
    part: Range<usize>,
    bytes: Vec<u8>,
}

/// What has come of a request.
pub struct Outcome(Result<usize>, Option<DiskCall>);

impl From<Result<usize>> for Outcome {
    fn from(result: Result<usize>) -> Self {
        Self(result, None)
    }
}

impl Outcome {
    /// Gives the running guest what has been read, and returns the result.
    pub fn deliver(self) -> Result<usize> {
        let Self(Ok(count), Some(DiskCall { work: Work::Read(mut spans, _), part, bytes, .. })) = self else {
            return self.0;
        };
        Sink::Guest(&mut spans).put(&bytes[part][..count])
    }
}

impl DiskCall {
    /// A read or a write, if it is one that should not be made on the spot.
    pub fn transfer(
        caller: &Caller,
        file: &OpenFile,
        writes: bool,
        spans: &[Span],
        at: At,
        priority: Priority,
    ) -> Option<Self> {
        let length: usize = spans.iter().map(|span| span.length).sum();
        let is_direct = file.flags() & O_DIRECT != 0 && file.file.host_fd().is_some() && file.file.is_positioned();
        // The limit on a file's size raises a signal in the writer.
        let is_unlimited = !writes || caller.limits.soft(RLIMIT_FSIZE) == UNLIMITED;
        let is_plain = at.offset.is_some() && at.flags & RWF_NOWAIT == 0;
        let is_worth_it = is_plain && length <= MOST_BYTES && CALLS.load(Relaxed) < MOST_CALLS;
        // As on Linux, only a direct transfer has a priority of its own.
        if !is_direct || !is_unlimited || length == 0 || (!is_worth_it && priority == Priority::NONE) {
            return None;
        }
        let mut bytes = heap::filled(0, length + PAGE_SIZE).ok()?;
        let start = spans.first()?.address.wrapping_sub(bytes.as_ptr().addr()) % PAGE_SIZE;
        let (part, mut spans) = (start..start + length, spans.to_vec());
        if writes {
            Source::Guest(&mut spans).take(&mut bytes[part.clone()]).ok().filter(|&count| count == length)?;
        }
        Some(Self {
            file: file.clone(),
            work: if writes { Work::Write(at) } else { Work::Read(spans, at) },
            priority,
            part,
            bytes,
        })
    }

    /// `fsync` or `fdatasync`.
    pub fn sync(file: &OpenFile, only_data: bool) -> Result<Self> {
        file.file.host_fd().ok_or(EINVAL)?;
        Ok(Self {
            file: file.clone(),
            work: Work::Sync { only_data },
            priority: Priority::NONE,
            part: 0..0,
            bytes: Vec::new(),
        })
    }

    fn make(mut self, caller: &Caller) -> Outcome {
        let Some(host) = self.file.file.host_fd() else { return Err(EFAULT).into() };
        let bytes = &mut self.bytes[self.part.clone()];
        let result = slow_host_call(|| match self.work {
            Work::Read(_, at) => self.priority.apply(caller, || io::read(host, bytes, at)),
            Work::Write(at) => {
                self.priority.apply(caller, || fs::as_caller(caller, None, || io::write(host, bytes, at)))
            }
            Work::Sync { only_data: true } => file::sync_data(host).map(|()| 0),
            Work::Sync { only_data: false } => file::sync(host).map(|()| 0),
        });
        Outcome(result, matches!(self.work, Work::Read(..)).then_some(self))
    }

    /// Has a thread of `scheduler` make it and call `then`. If there is none to be had, the caller does.
    pub fn start(
        self,
        caller: &Caller,
        scheduler: &'static Scheduler,
        then: impl FnOnce(&Caller, Outcome) + Send + 'static,
    ) {
        let thread = Thread::new();
        let Some(launch) = (CALLS.load(Relaxed) < MOST_CALLS).then(|| thread.prepare().ok()).flatten() else {
            return then(caller, self.make(caller));
        };
        let caller = caller.on(thread);
        CALLS.fetch_add(1, Relaxed);
        launch.start(scheduler, move || {
            let outcome = self.make(&caller);
            CALLS.fetch_sub(1, Relaxed);
            then(&caller, outcome);
        });
    }
}
