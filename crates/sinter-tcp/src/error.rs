//! Why a socket call failed or a connection ended.

/// A failure. Each variant names the errno that Linux gives for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// `EAGAIN`. An [`Event`](crate::Event) follows when the call is worth repeating.
    #[error("the call would block")]
    WouldBlock,
    /// `ECONNREFUSED`.
    #[error("the peer refused the connection")]
    Refused,
    /// `ECONNRESET`.
    #[error("the peer reset the connection")]
    Reset,
    /// `ETIMEDOUT`.
    #[error("the peer stopped answering")]
    TimedOut,
    /// `EPIPE`.
    #[error("the connection is closed for sending")]
    BrokenPipe,
    /// `EHOSTUNREACH`.
    #[error("the host cannot be reached")]
    HostUnreachable,
    /// `ENETUNREACH`.
    #[error("there is no route to the network")]
    NetworkUnreachable,
    /// `EADDRINUSE`.
    #[error("the address is in use")]
    AddressInUse,
    /// `EADDRNOTAVAIL`.
    #[error("the address is not one of the interface's")]
    AddressNotAvailable,
    /// `EMSGSIZE`.
    #[error("the datagram is too long")]
    TooLong,
    /// `ENOBUFS`.
    #[error("the queue of frames to send is full")]
    NoBuffers,
    /// `EBADF`.
    #[error("the socket has been closed")]
    Closed,
}
