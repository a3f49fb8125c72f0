//! Being a stand-in: the host process that lends a guest its pid, group, session and terminal.
//!
//! The process that starts a program becomes its root stand-in. When a guest forks, its stand-in clones a child that
//! shares its memory. A child runs only [`child`] and what that calls, which must never allocate, panic or
//! touch thread-local storage.

mod attach;
mod child;
mod epoll;
pub(crate) mod filter;
mod native;
mod relay;
mod requests;
mod rights;
mod settings;
mod sockets;
mod stacks;
mod successor;

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use sinter_control::standin::MESSAGE_BYTES;

pub use self::native::Native;
use self::requests::Outcome;
use crate::sys::{raw, signals};
use crate::{Context, Error, Pod, Result, Signals};

/// This process, as the stand-in of a program that it started.
#[derive(Debug)]
pub struct StandIn {
    socket: OwnedFd,
    file: Vec<u8>,
    /// Whether the program has moved to a domain of its own.
    is_confined: Cell<bool>,
    /// What the program has become, if that is to replace this process once its pod has ended.
    successor: RefCell<Option<Native>>,
    /// Absent without `/proc` or `F_NOTIFY`. A write is then noticed when a guest next runs.
    _watch: Option<OwnedFd>,
}

/// A turn in the life of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It has been loaded.
    Started,
    /// It ended with this wait status.
    Ended(i32),
}

impl StandIn {
    pub(crate) fn new(socket: OwnedFd, file: Vec<u8>) -> Self {
        filter::compile();
        Self {
            socket,
            file,
            is_confined: Cell::new(false),
            successor: RefCell::default(),
            // A guest would leave for plain Linux to have one.
            _watch: (!filter::is_guest()).then(|| settings::watch().ok()).flatten(),
        }
    }

    /// After the program's end: what it has become on plain Linux, if it was the last of the pod that this process launched.
    pub fn into_successor(self) -> Option<Native> {
        self.successor.into_inner()
    }

    /// Stands in until the program ends, and returns its wait status. `pod` is the one that this process launched, if
    /// it did, and is looked after meanwhile.
    pub fn serve(&self, signals: &Signals, mut pod: Option<&mut Pod>) -> Result<i32> {
        loop {
            if let Step::Ended(status) = self.step(signals, pod.as_deref_mut())? {
                return Ok(status);
            }
        }
    }

    /// As [`Self::serve`], but it also returns when the program has been loaded.
    pub fn step(&self, signals: &Signals, mut pod: Option<&mut Pod>) -> Result<Step> {
        if pod.is_some() {
            rights::keep_for_supervisor();
        }
        let mut hears_signals = true;
        loop {
            let mut watched =
                vec![self.socket.as_fd(), if hears_signals { signals.as_fd() } else { self.socket.as_fd() }];
            watched.extend(pod.iter().flat_map(|pod| pod.descriptors()));
            let ready = wait_readable(&watched, None)?;
            if let Some(pod) = &mut pod {
                pod.attend(&ready[2..])?;
            }
            if ready[1] && hears_signals {
                let reaped = |pid, status| pod.iter_mut().for_each(|pod| pod.child_ended(pid, status));
                relay::signal(self.socket.as_fd(), signals.as_fd(), reaped);
            }
            if !ready[0] {
                continue;
            }
            match requests::serve_one(self.socket.as_fd(), signals.as_fd(), &mut [0; MESSAGE_BYTES]) {
                Outcome::Served => {}
                Outcome::Confined => self.is_confined.set(true),
                Outcome::Prepared => hears_signals = false,
                Outcome::Execute(program) => {
                    let Some(pod) = pod else { program.execute() };
                    if !program.resumes() && pod.has_other_than(rustix::process::getpid().as_raw_pid())? {
                        return successor::run_as_child(program, signals, pod).map(Step::Ended);
                    }
                    self.successor.replace(Some(program));
                    return Ok(Step::Ended(0));
                }
                Outcome::Started => return Ok(Step::Started),
                Outcome::Exit(status) => return Ok(Step::Ended(status)),
                Outcome::SpawnFailed { errno, cause } => return Err(Error::cannot_execute(&self.file, errno, cause)),
                // Only the program's own domain has died.
                Outcome::Gone if self.is_confined.get() => return Ok(Step::Ended(libc::SIGKILL)),
                Outcome::Gone => return Err(pod.map_or_else(Error::pod_ended, Pod::cause_of_end)),
            }
        }
    }
}

/// Waits until some of `descriptors` can be read or have been hung up, or for `timeout`, and says which.
pub fn wait_readable(descriptors: &[BorrowedFd<'_>], timeout: Option<std::time::Duration>) -> Result<Vec<bool>> {
    let mut watched: Vec<_> = descriptors.iter().map(|descriptor| PollFd::new(descriptor, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
    retry_on_intr(|| poll(&mut watched, timeout.as_ref())).context("cannot wait for events")?;
    Ok(watched.iter().map(|entry| !entry.revents().is_empty()).collect())
}

/// Ends this process with a wait status: by the same signal, though with no core of its own, or with the same code.
pub fn end_with(status: i32) -> ! {
    if !libc::WIFSIGNALED(status) {
        raw::exit(libc::WEXITSTATUS(status));
    }
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    signals::die_of(libc::WTERMSIG(status))
}
