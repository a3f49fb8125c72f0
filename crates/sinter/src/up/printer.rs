//! Writes the supervisor's standard output and standard error from a thread, so that a reader that stalls holds up only
//! the programs that print.
//!
//! The thread shares no lock with a forked child, which never uses the printer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use crate::{Context, Result};

/// With so much unwritten, programs' output is left in their pipes.
const FULL_BYTES: usize = 256 * 1024;
const STACK_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Output,
    Error,
}

/// Readable when the thread has written something. All signals must be blocked before it starts.
#[derive(Clone)]
pub struct Printer {
    jobs: Sender<(Stream, Vec<u8>)>,
    progress: Arc<Progress>,
}

struct Progress {
    unwritten: AtomicUsize,
    /// Why standard output cannot be written.
    failure: OnceLock<Errno>,
    news: OwnedFd,
}

impl Printer {
    pub fn start() -> Result<Self> {
        let news = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).context("cannot make an eventfd")?;
        let progress = Arc::new(Progress { unwritten: 0.into(), failure: OnceLock::new(), news });
        let ((jobs, taken), shared) = (channel::<(Stream, Vec<u8>)>(), progress.clone());
        let print = move || taken.into_iter().for_each(|(stream, bytes)| shared.write(stream, &bytes));
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(print).context("cannot start a thread")?;
        Ok(Self { jobs, progress })
    }

    /// Queues bytes, behind all that are queued for either stream.
    pub fn print(&self, stream: Stream, bytes: Vec<u8>) {
        self.progress.unwritten.fetch_add(bytes.len(), SeqCst);
        self.jobs.send((stream, bytes)).expect("the thread lasts as long as any printer");
    }

    pub fn unwritten(&self) -> usize {
        self.progress.unwritten.load(SeqCst)
    }

    pub fn is_full(&self) -> bool {
        self.unwritten() >= FULL_BYTES
    }

    /// Takes the news, and fails if standard output cannot be written.
    pub fn check(&self) -> Result<()> {
        let _ = rustix::io::read(&self.progress.news, &mut [0; 8]);
        let failure = self.progress.failure.get().map(|&errno| io::Error::from(errno));
        failure.map_or(Ok(()), Err).context("cannot write the programs' output")
    }
}

impl AsFd for Printer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.progress.news.as_fd()
    }
}

impl Progress {
    fn write(&self, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Output => _ = write_all(stdout(), bytes).inspect_err(|&errno| _ = self.failure.set(errno)),
            // There is nobody to tell of a failure.
            Stream::Error => _ = write_all(stderr(), bytes),
        }
        self.unwritten.fetch_sub(bytes.len(), SeqCst);
        let _ = rustix::io::write(&self.news, &1u64.to_ne_bytes());
    }
}

/// Whether standard error takes a line without waiting.
pub fn can_say() -> bool {
    poll(&mut [PollFd::new(&stderr(), PollFlags::OUT)], Some(&Default::default())) == Ok(1)
}

/// Waits for room even if whoever shares the stream has made it non-blocking.
fn write_all(stream: BorrowedFd<'_>, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(stream, bytes) {
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None)),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}
