//! Where a program's output goes: to a file as it is, or to standard output with the program's name on each line.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, Uid};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::podfile::Entry;
use crate::text::printable;
use crate::{Context, Result};

/// A longer line is cut into several.
const LINE_BYTES: usize = 64 * 1024;
/// How much of the output explains a failure.
const LAST_LINES: usize = 10;

/// One program's standard output and standard error, across its restarts.
pub struct Output {
    writer: OwnedFd,
    sink: Sink,
}

enum Sink {
    /// `start` is the file's length before the pod started.
    Log {
        path: PathBuf,
        start: u64,
    },
    Prefixed {
        reader: OwnedFd,
        lines: Lines,
    },
}

impl Output {
    pub fn open(entry: &Entry, prefix: String) -> Result<Self> {
        if let Some(path) = entry.log.clone() {
            let opened = File::options().create(true).append(true).open(&path);
            let file = opened.context(format_args!("cannot write {}", path.display()))?;
            let start = file.metadata().map_or(0, |status| status.len());
            return Ok(Self { writer: file.into(), sink: Sink::Log { path, start } });
        }
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).context("cannot make a pipe")?;
        rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK).context("cannot make a pipe")?;
        if let Some(user) = &entry.user {
            // Programs that log to /dev/stderr open the pipe anew, as their own user.
            rustix::fs::fchown(&writer, Some(Uid::from_raw(user.uid)), None).context("cannot hand a pipe over")?;
        }
        Ok(Self { writer, sink: Sink::Prefixed { reader, lines: Lines { prefix, ..Lines::default() } } })
    }

    /// What the program writes to.
    pub fn writer(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }

    /// What to watch for [`Self::pump`].
    pub fn reader(&self) -> Option<BorrowedFd<'_>> {
        if let Sink::Prefixed { reader, .. } = &self.sink { Some(reader.as_fd()) } else { None }
    }

    /// Prints the whole lines that have come. With `to_the_end` it also prints one that lacks its newline.
    pub fn pump(&mut self, to_the_end: bool) -> io::Result<()> {
        let Sink::Prefixed { reader, lines } = &mut self.sink else { return Ok(()) };
        // One read of all that is there, since a process that is left could keep the pipe filled for ever.
        let mut bytes = vec![0; rustix::io::ioctl_fionread(&*reader)? as usize];
        let length = rustix::io::read(&*reader, &mut bytes).unwrap_or(0);
        let printed = lines.push(&bytes[..length], to_the_end);
        write_all(&printed)
    }

    /// The last lines of output, as text.
    pub fn last_lines(&self) -> Vec<String> {
        match &self.sink {
            Sink::Prefixed { lines, .. } => lines.last.iter().map(printable).collect(),
            Sink::Log { path, start } => {
                let mut lines = Lines::default();
                lines.push(&tail(path, *start).unwrap_or_default(), true);
                lines.last.iter().map(printable).collect()
            }
        }
    }
}

/// Writes to standard output, even if whoever shares it has made it non-blocking.
fn write_all(mut bytes: &[u8]) -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, poll};
    let stdout = io::stdout();
    while !bytes.is_empty() {
        match rustix::io::write(&stdout, bytes) {
            Err(rustix::io::Errno::AGAIN) => drop(poll(&mut [PollFd::new(&stdout, PollFlags::OUT)], None)),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

fn tail(path: &Path, start: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if path.is_file() {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LINE_BYTES as u64).max(start)))?;
        file.take(LINE_BYTES as u64).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

#[derive(Default)]
struct Lines {
    prefix: String,
    unfinished: Vec<u8>,
    last: VecDeque<Vec<u8>>,
}

impl Lines {
    /// Takes more output, and returns what to print.
    fn push(&mut self, bytes: &[u8], to_the_end: bool) -> Vec<u8> {
        let mut printed = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.unfinished.extend_from_slice(piece);
            if self.unfinished.pop_if(|byte| *byte == b'\n').is_some() || self.unfinished.len() >= LINE_BYTES {
                self.end_line(&mut printed);
            }
        }
        if to_the_end && !self.unfinished.is_empty() {
            self.end_line(&mut printed);
        }
        printed
    }

    fn end_line(&mut self, printed: &mut Vec<u8>) {
        printed.extend([self.prefix.as_bytes(), &self.unfinished, b"\n"].concat());
        self.last.push_back(std::mem::take(&mut self.unfinished));
        if self.last.len() > LAST_LINES {
            self.last.pop_front();
        }
    }
}
