//! A client of one of the supervisor's servers, which is never waited for.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::{Context, Result};

/// A client that sends more before its request is whole is dropped.
const REQUEST_BYTES: usize = 64 * 1024;

/// A stream socket with a buffer in each direction.
pub struct Peer {
    socket: OwnedFd,
    pub received: Vec<u8>,
    pub unsent: Vec<u8>,
    /// Whether it has hung up, or is to be hung up on.
    pub is_lost: bool,
}

impl Peer {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, received: Vec::new(), unsent: Vec::new(), is_lost: false }
    }

    /// What to wait for before the next [`Self::exchange`].
    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.unsent.is_empty() { PollFlags::IN } else { PollFlags::OUT })
    }

    /// Sends what the socket takes. Only with nothing to send does it receive, so neither buffer grows without bound.
    pub fn exchange(&mut self) {
        let (socket, mut buffer) = (self.socket.as_fd(), [0; 4096]);
        let moved = if self.unsent.is_empty() {
            let received = recv(socket, &mut buffer, RecvFlags::DONTWAIT).map(|(length, _)| length);
            received.inspect(|length| self.received.extend(&buffer[..*length]))
        } else {
            let sent = send(socket, &self.unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            sent.inspect(|length| drop(self.unsent.drain(..*length)))
        };
        self.is_lost |= !matches!(moved, Ok(1..) | Err(Errno::AGAIN)) || self.received.len() > REQUEST_BYTES;
    }
}

/// Waits for any of `watched`, at most until `deadline`, and says which have an event.
pub fn wait(mut watched: Vec<PollFd<'_>>, deadline: Option<Instant>) -> Result<Vec<bool>> {
    let timeout = deadline.and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
    retry_on_intr(|| poll(&mut watched, timeout.as_ref())).context("cannot wait for events")?;
    Ok(watched.iter().map(|entry| !entry.revents().is_empty()).collect())
}

/// The interest in reading a descriptor.
pub fn readable(descriptor: std::os::fd::BorrowedFd<'_>) -> PollFd<'_> {
    PollFd::from_borrowed_fd(descriptor, PollFlags::IN)
}
