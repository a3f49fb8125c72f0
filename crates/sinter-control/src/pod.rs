//! The protocol of the pod socket, and of the connections attached to it.
//!
//! End of file on the pod socket ends the pod at once. End of file on an attached connection ends only what that
//! connection asked to watch.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::container::Order;
use crate::options::Options;
use crate::report::{Counters, Status, Syscall};
use crate::spawn::Spawn;
use crate::watch::{Captured, Traced};

/// The exit status of a space that was waiting for a lock whose holder had been killed, and so could not say so.
pub const ABANDONED_LOCK: u8 = 124;

/// To the monitor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// The first message on the pod socket, and only there.
    Boot(Options),
    /// Starts a program.
    Spawn(Box<Spawn>),
    /// Serve the socket beside this message too. Its peer is the pod's owner or root.
    Attach,
    /// Ends the pod: SIGTERM for the processes that are left and SIGKILL after the grace time, or with `wait_all` a
    /// wait for them. Then [`Event::Finished`], and every space exits.
    Shutdown,
    /// As `Shutdown`, but whatever `wait_all` says. It may follow a `Shutdown` that waits.
    Terminate,
    /// During a shutdown: pass this signal on to every process that has no parent in the pod.
    SignalOrphans(i32),
    /// Asks for [`Event::Status`].
    Status {
        /// With the list of processes.
        processes: bool,
        /// With the list of connections.
        connections: bool,
    },
    /// Asks for [`Event::Syscalls`].
    Syscalls,
    /// Asks for [`Event::Trace`] until the connection is shut. It then takes no other command.
    Trace,
    /// Likewise for [`Event::Capture`].
    Capture,
    /// An order about the container with this id. Asks for [`Event::Done`].
    Container(String, Order),
}

/// From the monitor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// A line for the user, without the leading `sinter: `.
    Notice(String),
    /// The pod cannot go on, for this reason. Every space exits.
    Fatal(String),
    /// The answer to [`Command::Status`].
    Status(Box<Status>),
    /// The last message of a shutdown, with the final counters.
    Finished(Box<Counters>),
    /// The syscall table.
    Syscalls(Vec<Syscall>),
    /// Steps of guests, and how many after them were dropped. The first is empty, and says that tracing is on.
    Trace(Vec<Traced>, u64),
    /// Likewise for traffic.
    Capture(Vec<Captured>, u64),
    /// The answer to [`Command::Container`], with the cause of a failure.
    Done(Result<(), String>),
}

/// The line that tells of the processes that a shutdown has to end.
pub fn leftovers_notice(count: usize, grace: Duration) -> String {
    let subject = if count == 1 { "process is" } else { "processes are" };
    format!("{count} {subject} left: sending SIGTERM, and SIGKILL after {grace:?} (--wait-all waits instead)")
}
