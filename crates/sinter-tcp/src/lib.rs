//! TCP/IP with no I/O of its own: frames and time go in, frames and events come out.
//!
//! A [`Stack`] serves one queue of one Ethernet interface. Its owner
//!
//! 1. hands it each frame that arrives ([`Stack::receive`]),
//! 2. takes the readiness changes ([`Stack::next_event`]) and calls the socket methods,
//! 3. lets it send ([`Stack::transmit`]), at the latest by [`Stack::deadline`].
//!
//! Nothing leaves before step 3, so a reply carries the acknowledgement of its request, and a batch of segments is
//! acknowledged once. No step's cost depends on the number of connections.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod buffer;
mod config;
mod connection;
mod error;
mod interface;
mod link;
mod neighbour;
mod ranges;
mod secret;
mod stack;
mod timers;
mod wire;

pub use config::{Checksums, Config, KeepAlive, Options, Resolution};
pub use connection::{Fin, Info, Readiness, Snapshot, State, Summary};
pub use error::Error;
pub use interface::{Interface, Mac, Prefix, Route};
pub use link::{Frame, Link, LinkFull, Segmentation};
pub use neighbour::{NextHop, Path};
pub use stack::{ConnectionId, Counters, Datagram, Event, ListenerId, Stack};

/// A point in time or a span of it, in microseconds. The clock may start anywhere and must not go back.
pub type Micros = u64;

const MILLISECOND: Micros = 1000;
const SECOND: Micros = 1000 * MILLISECOND;
/// The deadline of a timer that is not running.
const NEVER: Micros = Micros::MAX;

/// A hash table with a secret seed, since peers choose the keys.
type Map<K, V> = hashbrown::HashMap<K, V, foldhash::fast::FixedState>;
