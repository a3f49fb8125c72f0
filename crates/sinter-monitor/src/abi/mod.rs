//! Linux's types and numbers, and copies to and from a guest's memory.

mod buffers;
mod events;
pub mod ranges;
mod stat;
mod time;
pub mod user;

pub use buffers::{MAX_TRANSFER_BYTES, Sink, Source, read_spans};
pub use events::Events;
pub use sinter_machine::guest::Span;
pub use sinter_machine::{Errno, PAGE_SIZE, Result, errno};
pub use stat::Stat;
pub use time::{NS_PER_SECOND, Timespec, Timeval};
pub use user::Address;

/// The id of a process, a thread, a process group or a session.
pub type Pid = i32;

/// A descriptor number of a guest's. It may be negative, or name nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fd(pub i32);
