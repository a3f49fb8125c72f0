//! The messages between supervisor, stand-ins and monitor. This crate does no I/O.
//!
//! The monitor is executed with an empty environment, the arguments `["sinter-space"]` and the pod socket as
//! descriptor [`POD_SOCKET`]. Every socket is `SOCK_SEQPACKET`, and there are two protocols:
//!
//! - [`pod`], on the pod socket and on connections attached to it. Messages have any size and any number of
//!   descriptors, so [`frame`] cuts them into packets.
//! - [`standin`], on each stand-in's socket. A message is one small packet with at most one descriptor, and needs no
//!   heap.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod container;
pub mod frame;
pub mod native;
pub mod options;
pub mod pod;
pub mod report;
pub mod signal;
pub mod spawn;
pub mod standin;
pub mod watch;

/// The descriptor on which a new monitor finds the pod socket.
pub const POD_SOCKET: i32 = 3;

/// The `prctl` option that hands a monitor a call program, "SINT". Linux answers it with `EINVAL`.
pub const CALL_PROGRAMS_OPTION: u32 = 0x5349_4e54;

/// Why a message could not be written or read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The packet's header names another version of the protocol.
    #[error("the other end is another version of Sinter")]
    Version,
    /// The message does not fit its buffer or its limit.
    #[error("the message is too large")]
    TooLarge,
    /// The bytes are not a message of the expected type.
    #[error("the message is malformed")]
    Malformed,
}
