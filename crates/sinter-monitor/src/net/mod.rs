//! Sockets.
//!
//! A [`Socket`] is a [`Base`], which all have, and a [`Protocol`]. Whatever a protocol does not do itself is done by a
//! host socket, which the base makes when it is first needed. So the kernel answers for every family that the monitor
//! does not know, and for most errors. The pod has one network namespace: the one that it was started in.
//!
//! [`tcp`], [`unix`] and `udp` are the protocols that choose among the [transports](transport).
//!
//! Lock order: a TCP socket's phase, a listener, the descriptors in flight, a connection or an inbox, a socket's
//! options, the tables of names, a wait queue.

mod base;
mod create;
mod handover;
mod netlink;
mod options;
mod protocol;
mod socket;
pub mod tcp;
mod transport;
mod udp;
pub mod unix;

pub use base::{Base, Kind};
pub use create::{adopt, open, pair};
pub use handover::{Exported, descriptor_for_linux, host_descriptor, import};
pub use options::{Opt, Options};
pub use protocol::Protocol;
pub use sinter_machine::sys::socket::Name;
pub use socket::Socket;
use transport::bypass::Ticket;
pub use transport::call::{Call, Incoming, Outgoing};
pub use transport::namespace::{configure, hand_over_passed_files};
pub use transport::origin::Origin;
pub use transport::{ancillary, bypass};
use transport::{host, name, namespace, opening, timestamp};
