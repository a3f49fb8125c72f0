//! A socket on which commands go to a monitor and events come back.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt;
use sinter_control::frame::{self, Assembler, PACKET_BYTES};
use sinter_control::pod::{Command, Event};
use sinter_control::report::{Status, Syscall};

use crate::sys::packet;
use crate::{Context, Error, Result};

/// The pod socket, or a connection attached to it.
#[derive(Debug)]
pub struct Connection(OwnedFd);

/// What a monitor says to a command that asks for one event.
pub trait Answer: Sized {
    /// `None` if the event is of another kind.
    fn of(event: Event) -> Option<Result<Self>>;
}

impl Answer for Status {
    fn of(event: Event) -> Option<Result<Self>> {
        if let Event::Status(status) = event { Some(Ok(*status)) } else { None }
    }
}

impl Answer for Vec<Syscall> {
    fn of(event: Event) -> Option<Result<Self>> {
        if let Event::Syscalls(syscalls) = event { Some(Ok(syscalls)) } else { None }
    }
}

impl Answer for () {
    fn of(event: Event) -> Option<Result<Self>> {
        if let Event::Done(outcome) = event { Some(outcome.map_err(Error::new)) } else { None }
    }
}

impl Connection {
    /// Speaks to the monitor at the other end of `socket`.
    pub fn new(socket: OwnedFd) -> Self {
        Self(socket)
    }

    /// Makes [`Self::receive`] give up after this long.
    pub fn set_patience(&self, patience: Option<Duration>) -> Result<()> {
        sockopt::set_socket_timeout(&self.0, sockopt::Timeout::Recv, patience).context("cannot set a timeout")
    }

    /// Sends a command. A monitor that has gone is no error here: [`Self::receive`] still has its last words.
    pub fn send(&self, command: &Command, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        const STEP: &str = "cannot write to the pod";
        for packet in frame::split(command, descriptors).context(STEP)? {
            match packet::send(self.as_fd(), &packet.bytes, packet.descriptors) {
                Err(Errno::PIPE | Errno::CONNRESET) => break,
                other => other.context(STEP)?,
            }
        }
        Ok(())
    }

    /// Sends a command, and waits for its answer. `None` means that the monitor has hung up.
    pub fn ask<T: Answer>(&self, command: &Command, descriptors: &[BorrowedFd<'_>]) -> Result<Option<T>> {
        self.send(command, descriptors)?;
        self.answer()
    }

    /// The second half of [`Self::ask`].
    pub(crate) fn answer<T: Answer>(&self) -> Result<Option<T>> {
        let read = |event| T::of(event).unwrap_or_else(|| Err(Error::new("the pod answered another question")));
        self.receive()?.map(read).transpose()
    }

    /// Waits for the next event. `None` is end of file, and [`Event::Fatal`] becomes an error.
    pub fn receive(&self) -> Result<Option<Event>> {
        const STEP: &str = "cannot read from the pod";
        let mut buffer = vec![0; PACKET_BYTES];
        let mut assembler = Assembler::<OwnedFd>::default();
        loop {
            let length = match packet::receive(self.as_fd(), &mut buffer, drop) {
                Ok(0) => return Ok(None),
                Err(Errno::AGAIN) => return Err(Error::no_answer()),
                other => other.context(STEP)?,
            };
            match assembler.push(&buffer[..length], []).context(STEP)? {
                Some((Event::Fatal(reason), _)) => return Err(Error::new(reason)),
                Some((event, _)) => return Ok(Some(event)),
                None => {}
            }
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
