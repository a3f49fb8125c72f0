//! Ethernet frames in and out, past the kernel's network stack: AF_XDP and memif behind one interface.
//!
//! [`Nic::interface`] and [`Nic::memif`] open a link. The result comes apart into values that can be locked one by
//! one: a [`Link`] for all that is not frames, and a [`Receiver`] and a [`Transmitter`] for each queue. Only
//! opening blocks.
//!
//! Open the link before forking. From then on every operation works in every address space that shares the heap (at
//! one address) and the descriptor table with the first.

#![no_std]

extern crate alloc;

mod area;
mod calls;
mod error;
mod kernel;
mod link;
mod memif;
mod prefetch;
mod queue;
mod sys;
mod types;
mod xdp;

pub use area::Area;
pub use calls::HOST_CALLS;
pub use error::{Error, SendError};
pub use link::{Link, Nic};
pub use memif::{MemifOptions, Role};
pub use queue::{Queue, Receiver, Transmitter};
pub use rustix::fd::AsRawFd;
pub use types::{Cidr, Event, Flow, KernelSocket, Mac, Mode, Properties, Protocol, Route};
pub use xdp::{InterfaceOptions, ModeChoice};
