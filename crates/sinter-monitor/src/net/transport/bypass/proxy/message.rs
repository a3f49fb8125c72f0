//! The messages between a frontend and its backend. Each may have bytes as its payload.
//!
//! A *call* gets one [`Notice::Reply`], and replies come in the order of their calls. A descriptor goes ahead of its message,
//! on the wire's socket.

use core::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use sinter_tcp::{Info, Options, Summary};

use crate::net::bypass::Ticket;

/// The backend's number for a socket, from the reply that opens it until [`Operation::Close`].
pub type Handle = u32;

/// What a listener's clients come under.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Terms {
    pub backlog: u32,
    pub options: Options,
}

/// From the frontend. All but the last two are calls.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Asks for the address from which a socket that is bound to the first reaches the second through the link.
    Route(Option<IpAddr>, SocketAddr),
    /// With a TCP socket that is about to listen: takes its port from the kernel for a moment.
    Reserve(Terms),
    /// With a TCP socket that listens.
    Listen(Terms),
    /// With a UDP socket that has a port.
    Bind,
    /// If `bound` has a port, it comes with the socket that holds that.
    Connect {
        bound: Option<SocketAddr>,
        to: SocketAddr,
        options: Options,
    },
    /// Takes a share in a connection that another domain holds.
    Join(Ticket),
    /// Does nothing.
    Sync,
    Unreserve,
    On(Handle, Operation),
}

/// What is done to one socket.
#[derive(Serialize, Deserialize)]
pub enum Operation {
    /// A call on a listener.
    Accept,
    /// For a listener.
    SetTerms(Terms),
    /// For a listener or a UDP socket: leaves what comes later to the kernel.
    GiveWay,

    /// For a connection that is streamed, within the promised room. It takes a `Consume` along.
    Write {
        more: bool,
        consumed: u32,
    },
    /// For a connection that is streamed: so many bytes have been read. For a UDP socket: so many datagrams.
    Consume(u32),
    /// For a connection.
    Configure {
        options: Options,
        quick_ack: Option<bool>,
    },
    TakeError,
    /// This and the next five are calls on a connection. A [`Report`] comes before each reply, if anything has changed.
    Send {
        more: bool,
    },
    /// With `skip` it is a peek.
    Receive {
        length: u32,
        skip: Option<u32>,
    },
    Shutdown(u32),
    Describe,
    /// Ends the streaming, and begins a new epoch.
    Share,
    /// The same, and gives the connection to the kernel. It comes with a new socket, whose owner the kernel's is to have.
    Leave,

    /// For a UDP socket.
    SetInbox {
        capacity: u32,
        ends: Option<[SocketAddr; 2]>,
    },
    SendTo {
        from: IpAddr,
        to: SocketAddr,
        options: Options,
    },
    /// A call for one datagram, which comes before the reply if there is one.
    Fetch,

    Close {
        reset: bool,
    },
}

impl Operation {
    pub fn ends_epoch(&self) -> bool {
        matches!(self, Self::Share | Self::Leave)
    }
}

/// From the backend.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// The first message, and again whenever routes may have changed. The payload has the link's addresses, 16 bytes each.
    Link {
        has_kernel: bool,
        index: u32,
    },
    /// Or an errno.
    Reply(Result<Reply, i32>),
    On(Handle, Change),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// Also for a socket that is not to use the link, and for a listener without a client.
    Nothing,
    Source(IpAddr),
    Opened(Handle),
    Connected {
        handle: Handle,
        ends: [SocketAddr; 2],
        report: Report,
    },
    Count(u32),
    Info(Info),
    Ticket(Ticket),
    /// With the kernel's socket.
    Left,
}

#[derive(Serialize, Deserialize)]
pub enum Change {
    /// The payload is the next of the unread bytes.
    Connection(Report),
    /// Whether a client waits, or a datagram that has to be fetched.
    Ready(bool),
    Datagram {
        local: SocketAddr,
        remote: SocketAddr,
    },
    /// A connected UDP socket's peer has no such port.
    Refused,
    /// The kernel no longer keeps the port for the socket, so the link does not either.
    Lapsed,
}

/// How a connection is.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// How often the frontend has ended the streaming. It ignores a report from before that.
    pub epoch: u32,
    pub summary: Summary,
    pub mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// With the total of bytes that may have been written in this epoch.
    Streamed { limit: u64 },
    /// Reads and writes are calls.
    Called { unread: u32, has_room: bool },
    /// Nothing is served until the frontend [leaves](Operation::Leave).
    Recalled,
}

impl Mode {
    /// Until the backend has said more.
    pub const UNKNOWN: Self = Self::Called { unread: 0, has_room: false };
}
