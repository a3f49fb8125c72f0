//! Direct reads and writes and `fsync`, made by a thread of the monitor's while the guest goes on.
//!
//! The bytes pass through the monitor's memory. They are taken from the guest's at the start, or put there at the end.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{O_DIRECT, RLIMIT_FSIZE, RWF_NOWAIT};
use sinter_machine::heap;
use sinter_machine::sys::file;
use sinter_machine::sys::io::{self, At};

use crate::abi::errno::{EFAULT, EINVAL};
use crate::abi::{PAGE_SIZE, Result, Sink, Source, Span};
use crate::file::OpenFile;
use crate::fs;
use crate::identity::{Caller, UNLIMITED};
use crate::sched::{Scheduler, Thread, slow_host_call};

/// Each call takes a host thread while it waits. Beyond these limits the guest makes its own.
const MOST_CALLS: usize = 64;
const MOST_BYTES: usize = 1 << 20;

static CALLS: AtomicUsize = AtomicUsize::new(0);

enum Work {
    Read(Vec<Span>, At),
    Write(At),
    Sync { only_data: bool },
}

/// A call that is ready to be made.
pub struct DiskCall {
    file: OpenFile,
    work: Work,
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
    pub fn transfer(caller: &Caller, file: &OpenFile, writes: bool, spans: &[Span], at: At) -> Option<Self> {
        let length: usize = spans.iter().map(|span| span.length).sum();
        let is_direct = file.flags() & O_DIRECT != 0 && file.file.host_fd().is_some() && file.file.is_positioned();
        // The limit on a file's size raises a signal in the writer.
        let is_plain =
            at.offset.is_some() && at.flags & RWF_NOWAIT == 0 && caller.limits.soft(RLIMIT_FSIZE) == UNLIMITED;
        if !is_direct || !is_plain || !(1..=MOST_BYTES).contains(&length) || CALLS.load(Relaxed) >= MOST_CALLS {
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
            part,
            bytes,
        })
    }

    /// `fsync` or `fdatasync`.
    pub fn sync(file: &OpenFile, only_data: bool) -> Result<Self> {
        file.file.host_fd().ok_or(EINVAL)?;
        Ok(Self { file: file.clone(), work: Work::Sync { only_data }, part: 0..0, bytes: Vec::new() })
    }

    fn make(mut self, caller: &Caller) -> Outcome {
        let Some(host) = self.file.file.host_fd() else { return Err(EFAULT).into() };
        let bytes = &mut self.bytes[self.part.clone()];
        let result = slow_host_call(|| match self.work {
            Work::Read(_, at) => io::read(host, bytes, at),
            Work::Write(at) => fs::as_caller(caller, None, || io::write(host, bytes, at)),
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
