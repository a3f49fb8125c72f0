//! What Linux's two interfaces for asynchronous I/O share. `docs/asynchronous-io.md` tells the whole.
//!
//! | File | Holds |
//! | --- | --- |
//! | `disk` | Calls that wait for a disk, made by a thread of the monitor's |
//! | `context` | The completions of libaio |
//! | `inbox` | How a task hears that a request on an io_uring can go on |
//!
//! Only a guest's own tasks touch its memory, so no request outlives the keys and the mappings that it depends on.

mod context;
mod disk;
mod inbox;

pub use context::{Context, Contexts, Event};
pub use disk::{DiskCall, Outcome, Priority};
pub use inbox::{Inbox, Waker};

use crate::abi::Source;
use crate::file::{Io, OpenFile};
use crate::identity::Caller;

/// Adds 1 to an eventfd.
pub fn signal(eventfd: &OpenFile, caller: &Caller) {
    // A counter that is full is readable already.
    let _ =
        eventfd.file.write(Io { nonblocking: true, ..eventfd.io(caller) }, &mut Source::Monitor(&1u64.to_ne_bytes()));
}

/// Whether a file is an eventfd, of the monitor's or of the host's.
pub fn is_eventfd(open: &OpenFile) -> bool {
    open.file.link_text() == crate::file::anonymous::link_text("eventfd")
}
