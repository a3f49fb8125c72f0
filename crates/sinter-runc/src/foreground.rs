//! Staying with a container's process, as `run` and `exec` do without `--detach`.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};
use sinter::text::shell_status;
use sinter::{Context, Error, Result, Signals, packet, wait_readable};

/// A console socket of this process's own. Its file goes when it is dropped.
pub struct Console {
    listener: UnixListener,
    /// Where it listens.
    pub path: PathBuf,
}

impl Console {
    /// Listens in `folder`.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(format!("@@{}", std::process::id()));
        Ok(Self { listener: UnixListener::bind(&path).context("cannot make a console socket")?, path })
    }

    /// The master of the terminal that the container's process has made.
    pub fn receive(self) -> Result<File> {
        const STEP: &str = "cannot receive the container's terminal";
        let (mut master, (peer, _)) = (None, self.listener.accept().context(STEP)?);
        packet::receive(peer.as_fd(), &mut [0; 4096], |descriptor| master = Some(descriptor)).context(STEP)?;
        let master = File::from(master.ok_or_else(|| Error::new(STEP))?);
        copy_size(&master);
        Ok(master)
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Keeps this process's terminal raw.
struct Raw(Termios);

impl Raw {
    fn enter() -> Option<Self> {
        let before = tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Standard input need not be a terminal, and then there is no size to copy.
fn copy_size(master: &File) {
    let _ = tcgetwinsize(stdin()).and_then(|size| tcsetwinsize(master, size));
}

/// Copies what can be read now. False at the end.
fn copy(from: BorrowedFd<'_>, mut to: impl Write) -> bool {
    let mut bytes = [0; 4096];
    let count = rustix::io::read(from, &mut bytes).unwrap_or(0);
    count != 0 && to.write_all(&bytes[..count]).and_then(|()| to.flush()).is_ok()
}

/// Copies standard input to the terminal, on a thread, so that a program that does not read holds up nothing else.
fn feed(mut master: File) {
    std::thread::spawn(move || {
        while copy(stdin(), &master) {}
        if let Ok(settings) = tcgetattr(&master) {
            let _ = master.write_all(&[settings.special_codes[SpecialCodeIndex::VEOF]]);
        }
    });
}

/// Passes signals on to the child `pid`, and serves its terminal if it has one. Returns its status as a shell would.
pub fn attend(pid: i32, mut master: Option<File>) -> Result<u8> {
    let signals = Signals::capture()?;
    let _raw = master.as_ref().and_then(|_| Raw::enter());
    if let Some(master) = &master {
        feed(master.try_clone().context("cannot copy the terminal")?);
    }
    let mut status = None;
    loop {
        if status.is_none() {
            status = waitpid(Pid::from_raw(pid), WaitOptions::NOHANG).context("cannot wait for the container")?;
        }
        let watched: Vec<_> = [signals.as_fd()].into_iter().chain(master.as_ref().map(File::as_fd)).collect();
        let ready = wait_readable(&watched, status.map(|_| std::time::Duration::ZERO))?;
        let has_output = ready.get(1) == Some(&true);
        master.take_if(|master| has_output && !copy(master.as_fd(), std::io::stdout()));
        match (status, signals.take().map(|info| info.signal), &master) {
            (Some((_, status)), ..) if !has_output => return Ok(shell_status(status.as_raw())),
            (_, Some(libc::SIGWINCH), Some(master)) => copy_size(master),
            (None, Some(signal), _) if signal != libc::SIGCHLD => drop(sinter::kill(pid, signal)),
            _ => {}
        }
    }
}
