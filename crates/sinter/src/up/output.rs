//! Where a program's output goes: to a file as it is, or to standard output with the program's name on each line. Its
//! last lines are kept either way.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;

use rustix::fs::{OFlags, Uid};
use rustix::pipe::{PipeFlags, pipe_with};

use super::history::{History, lines_of};
use super::printer::{Printer, Stream};
use crate::podfile::Entry;
use crate::text::{printable, printable_line, say};
use crate::{Context, Result};

/// A longer line is cut into several.
const LINE_BYTES: usize = 64 * 1024;
/// How much of the output explains a failure.
const LAST_LINES: usize = 10;

/// What all programs' output goes to.
#[derive(Clone)]
pub struct Console {
    pub printer: Printer,
    pub history: Rc<RefCell<History>>,
}

/// One program's standard output and standard error, across its restarts.
pub struct Output {
    writer: OwnedFd,
    /// Absent if the program writes straight to a `log` that is a device or a FIFO, which could keep the supervisor waiting.
    reader: Option<OwnedFd>,
    log: Option<Log>,
    console: Console,
    name: String,
    pub prefix: String,
    unfinished: Vec<u8>,
    /// The newest piece of the history before the program was last asked to start.
    mark: u64,
}

impl Output {
    pub fn open(entry: &Entry, console: &Console) -> Result<Self> {
        let mut log = entry.log.clone().map(Log::open).transpose()?;
        let (reader, writer) = match log.take_if(|log| log.file.metadata().is_ok_and(|status| !status.is_file())) {
            Some(log) => (None, log.file.into()),
            None => pipe(entry).map(|(reader, writer)| (Some(reader), writer))?,
        };
        let (console, name) = (console.clone(), entry.name.clone());
        Ok(Self { writer, reader, log, console, name, prefix: String::new(), unfinished: Vec::new(), mark: 0 })
    }

    /// What the program writes to.
    pub fn writer(&self) -> BorrowedFd<'_> {
        self.writer.as_fd()
    }

    /// What to watch for [`Self::pump`]. While the printer is full, output for it is left in the pipe.
    pub fn reader(&self) -> Option<BorrowedFd<'_>> {
        self.reader.as_ref().filter(|_| self.log.is_some() || !self.console.printer.is_full()).map(AsFd::as_fd)
    }

    /// Passes on what has come. With `to_the_end` that includes a line that lacks its newline.
    pub fn pump(&mut self, to_the_end: bool) {
        let Some(reader) = &self.reader else { return };
        // One read of all that is there, since a process that is left could keep the pipe filled for ever.
        let mut bytes = vec![0; rustix::io::ioctl_fionread(reader).unwrap_or(0) as usize];
        let length = rustix::io::read(reader, &mut bytes).unwrap_or(0);
        if let Some(log) = self.log.as_mut().filter(|_| length > 0) {
            log.append(&bytes[..length]);
        }
        let lines = self.whole_lines(&bytes[..length], to_the_end);
        if lines.is_empty() {
            return;
        }
        self.console.history.borrow_mut().push(&self.name, &lines);
        if self.log.is_none() {
            self.print(&lines);
        }
    }

    fn whole_lines(&mut self, bytes: &[u8], to_the_end: bool) -> Vec<u8> {
        let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        let mut lines = if whole == 0 { Vec::new() } else { std::mem::take(&mut self.unfinished) };
        lines.extend(&bytes[..whole]);
        self.unfinished.extend(&bytes[whole..]);
        if self.unfinished.len() >= if to_the_end { 1 } else { LINE_BYTES } {
            lines.append(&mut self.unfinished);
            lines.push(b'\n');
        }
        lines
    }

    fn print(&self, lines: &[u8]) {
        let (mut printed, is_terminal) = (Vec::new(), io::stdout().is_terminal());
        for line in lines_of(lines) {
            printed.extend(self.prefix.as_bytes());
            if is_terminal {
                printed.extend((printable_line(line) + "\n").as_bytes());
            } else {
                printed.extend(line);
            }
        }
        self.console.printer.print(Stream::Output, printed);
    }

    /// Leaves what has come so far out of [`Self::last_lines`].
    pub fn mark(&mut self) {
        self.mark = self.console.history.borrow().newest();
    }

    /// The last lines of output, as text.
    pub fn last_lines(&mut self) -> Vec<String> {
        self.pump(true);
        let history = self.console.history.borrow();
        history.last_lines(&self.name, self.mark, LAST_LINES).into_iter().map(printable_line).collect()
    }
}

fn pipe(entry: &Entry) -> Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).context("cannot make a pipe")?;
    rustix::fs::fcntl_setfl(&reader, OFlags::NONBLOCK).context("cannot make a pipe")?;
    if let Some(user) = &entry.user {
        // Programs that log to /dev/stderr open the pipe anew, as their own user.
        rustix::fs::fchown(&writer, Some(Uid::from_raw(user.uid)), None).context("cannot hand a pipe over")?;
    }
    Ok((reader, writer))
}

/// A `log` file, which may be renamed or removed at any time.
struct Log {
    path: PathBuf,
    file: File,
    /// Whether the last write failed, which has been said.
    is_failing: bool,
}

impl Log {
    fn open(path: PathBuf) -> Result<Self> {
        let opened = match File::options().create(true).append(true).custom_flags(libc::O_NONBLOCK).open(&path) {
            // A FIFO that nobody reads yet. Opened both ways, it keeps only the program waiting.
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {
                File::options().read(true).append(true).open(&path)
            }
            opened => opened.and_then(|file| Ok(rustix::fs::fcntl_setfl(&file, OFlags::APPEND).map(|()| file)?)),
        };
        Ok(Self { file: opened.context(format_args!("cannot write {}", path.display()))?, path, is_failing: false })
    }

    fn append(&mut self, bytes: &[u8]) {
        // If no new file can be had, the old one is better than none.
        let followed = self.follow_rename();
        let written = self.file.write_all(bytes).and(followed);
        let failure = written.context(format_args!("cannot write {}", self.path.display())).err();
        if !std::mem::replace(&mut self.is_failing, failure.is_some()) {
            failure.into_iter().for_each(|error| say(printable(error.message)));
        }
    }

    fn follow_rename(&mut self) -> io::Result<()> {
        let identity = |status: io::Result<std::fs::Metadata>| status.ok().map(|status| (status.dev(), status.ino()));
        if identity(self.path.metadata()) != identity(self.file.metadata()) {
            // Whoever may write the folder could otherwise lead the supervisor to any file, or to a FIFO.
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
            self.file = File::options().create(true).append(true).custom_flags(flags).open(&self.path)?;
        }
        Ok(())
    }
}
