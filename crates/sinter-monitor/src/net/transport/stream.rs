//! What a transport does for a connected TCP socket.

use alloc::sync::Arc;
use core::net::SocketAddr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use sinter_control::report::Transport;
use sinter_machine::HostFd;

use super::status::{State, Status};
use crate::abi::errno::{ECONNABORTED, EOPNOTSUPP};
use crate::abi::{Errno, Events, Result, Sink, Source};
use crate::identity::Caller;
use crate::net::{Base, Call, Incoming, Kind, Options, Outgoing};
use crate::wait::WaitQueue;

/// A connection that is ready to be accepted.
pub struct Arrival {
    /// The server's end.
    pub stream: Arc<dyn Stream>,
    /// Where the stream tells of changes.
    pub queue: Arc<WaitQueue>,
    /// The client's address.
    pub peer: SocketAddr,
}

/// What another transport has put in the place of an end.
pub type Successor = Arc<dyn core::any::Any + Send + Sync>;

/// Whether any connection has been handed over. Until then no socket looks for a successor.
static HAS_HANDOVERS: AtomicBool = AtomicBool::new(false);

/// Call this before an end gets a successor.
pub fn note_handover() {
    HAS_HANDOVERS.store(true, SeqCst);
}

/// Whether any end may have one.
#[inline]
pub fn has_handovers() -> bool {
    HAS_HANDOVERS.load(SeqCst)
}

/// Given two ends, returns what carries on for each.
pub type MakeSuccessors<'a> = dyn FnMut([Leaving; 2]) -> Result<[Option<Successor>; 2]> + 'a;

/// An end of a connection that is being handed over.
pub struct Leaving<'a> {
    pub queue: &'a Arc<WaitQueue>,
    /// What it has yet to read.
    pub unread: &'a crate::file::ByteQueue,
    pub has_finished: bool,
    /// Whether its socket is gone.
    pub is_orphan: bool,
    pub was_reset: bool,
}

/// One end of a connection. It tells of changes to the wait queue that it was made with.
pub trait Stream: Send + Sync {
    /// What carries its bytes.
    fn transport(&self) -> Transport;

    /// As [`Protocol::send`](crate::net::Protocol::send).
    fn send(&self, call: &mut Call, source: &mut Source, extra: Option<&mut Outgoing>) -> Result<usize>;

    /// As [`Protocol::send_cached`](crate::net::Protocol::send_cached).
    fn send_cached(&self, _call: &mut Call, _file: &HostFd, _offset: u64, _length: usize) -> Option<Result<usize>> {
        None
    }

    /// As [`Protocol::receive`](crate::net::Protocol::receive). It honours `MSG_PEEK`, `MSG_TRUNC` and `MSG_OOB`.
    fn receive(&self, call: &mut Call, sink: &mut Sink, extra: Option<&mut Incoming>) -> Result<usize>;

    /// As [`File::readiness`](crate::file::File::readiness).
    fn readiness(&self, wanted: Events) -> Events;

    /// `shutdown`.
    fn shutdown(&self, how: u32) -> Result<()>;

    /// Its own address and its peer's, or `None` if the socket's host socket knows them.
    fn ends(&self) -> Option<[SocketAddr; 2]>;

    /// `SO_ORIGINAL_DST` of a local connection: what its client named, if the kernel tracks such connections.
    fn original_destination(&self) -> Option<SocketAddr> {
        None
    }

    /// The name of its congestion control, if that cannot be chosen.
    fn congestion(&self) -> Option<&'static [u8]> {
        None
    }

    /// Its state and figures, or `None` if the socket's host socket knows them.
    fn status(&self) -> Option<Status>;

    /// Like [`Stream::status`], for a caller that may wait. Only this is sure to have more than the state and the unread bytes.
    fn figures(&self) -> Option<Status> {
        self.status()
    }

    /// Takes the pending error, for `SO_ERROR`. It is called only if there is a [status](Stream::status).
    fn take_error(&self) -> Option<Errno>;

    /// Whether the handshake is still going on. Its end is told to the queue.
    fn is_connecting(&self) -> bool {
        self.status().is_some_and(|status| matches!(status.state, State::SynSent | State::SynReceived))
    }

    /// How the handshake ended.
    fn outcome(&self, _call: &Call) -> Result<()> {
        match self.status().map(|status| status.state) {
            Some(State::Closed) => Err(self.take_error().unwrap_or(ECONNABORTED)),
            _ => Ok(()),
        }
    }

    /// Ends a connection of the monitor's. `make` is given this end and its peer, must not wait, and returns what carries on
    /// for each.
    fn hand_over(&self, _make: &mut MakeSuccessors) -> Result<()> {
        Err(EOPNOTSUPP.because("the connection cannot be handed over to the kernel"))
    }

    /// Lets a new domain hold a connection on the link too.
    fn share_on_link(&self) -> Result<crate::net::Ticket> {
        Err(EOPNOTSUPP.because("the connection is not on the link"))
    }

    /// Has a kernel socket of `kind` carry on for a connection on the link, and returns that.
    fn leave_link(&self, _kind: Kind) -> Result<Successor> {
        Err(EOPNOTSUPP.because("the connection is not on the link"))
    }

    /// What carries on for this end, once it has been handed over. Until then, calls end with `ERESTARTNOINTR`.
    fn successor(&self) -> Option<Successor> {
        None
    }

    /// A socket has been made for it, by `connect` or `accept`.
    fn attach(&self, base: &Base, caller: &Caller);

    /// The socket's options have changed.
    fn configure(&self, options: &Options);

    /// The socket is done with it: it sends what is left and ends, or with `reset` ends at once. It must not wait.
    fn close(&self, reset: bool);
}
