//! Sockets.
//!
//! A [`Socket`] is a [`Base`], which all have, and a [`Protocol`]. Whatever a protocol does not do itself is done by a
//! host socket, which the base makes when it is first needed. So the kernel answers for every family that the monitor
//! does not know, and for most errors. The pod has one network namespace: the one that it was started in.
//!
//! Lock order: a TCP socket's phase, a listener, the descriptors in flight, a connection or an inbox, a socket's
//! options, the tables of names, a wait queue.

pub mod ancillary;
mod base;
pub mod bypass;
mod call;
mod create;
mod host;
mod name;
mod namespace;
mod netlink;
mod opening;
mod options;
mod origin;
mod protocol;
mod socket;
pub mod tcp;
mod timestamp;
pub mod unix;
mod urgent;

pub use base::{Base, Kind};
pub use call::{Call, Incoming, Outgoing};
pub use create::{adopt, open, pair};
pub use host::{await_stuck_sends, close_with_round, finish_sends, is_under_load};
pub use namespace::configure;
pub use options::{Opt, Options};
pub use origin::Origin;
pub use protocol::Protocol;
pub use sinter_machine::sys::socket::Name;
pub use socket::Socket;
