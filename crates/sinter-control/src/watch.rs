//! The records that `sinter trace` and `sinter capture` receive.

use alloc::string::String;
use alloc::vec::Vec;
use core::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// Traffic, and when it passed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Captured {
    /// Since 1970.
    pub time_ns: u64,
    /// What passed.
    pub traffic: Traffic,
}

/// Traffic that the kernel did not see.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Traffic {
    /// An Ethernet frame of the bypass link.
    Frame(Vec<u8>),
    /// A step of a local TCP connection, which has no packets.
    Stream {
        /// The end that took the step.
        from: SocketAddr,
        /// Its peer.
        to: SocketAddr,
        /// Whether `from` is the end that connected.
        from_client: bool,
        /// The step.
        segment: Segment,
    },
}

/// A step of a local TCP connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Segment {
    /// The connection was made.
    Connect,
    /// Bytes were sent.
    Data(Vec<u8>),
    /// No more will be. This may repeat.
    Finish,
}

/// A step of one guest thread.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traced {
    /// Since 1970.
    pub time_ns: u64,
    /// The process.
    pub pid: i32,
    /// The thread.
    pub tid: i32,
    /// The step.
    pub step: Step,
}

/// A part of a line of a trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// A syscall began.
    Enter {
        /// Its name.
        name: String,
        /// The arguments that can be shown before it has run.
        arguments: String,
    },
    /// It ended.
    Leave {
        /// The other arguments.
        arguments: String,
        /// How.
        outcome: Outcome,
    },
    /// The handler of this signal is entered.
    Signal(i32),
    /// The process ended with this wait status.
    Ended(i32),
}

/// How a syscall ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It does not return.
    None,
    /// With a number.
    Number(i64),
    /// With an address.
    Address(u64),
    /// A signal came. The call is made again, or fails with `EINTR`.
    Interrupted,
    /// With an error.
    Failed {
        /// Its number.
        errno: i32,
        /// Its name.
        name: String,
        /// What the monitor says of the cause.
        reason: Option<String>,
    },
}

impl Step {
    /// About how much memory it holds besides itself.
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Enter { name, arguments } => name.len() + arguments.len(),
            Self::Leave { arguments, outcome: Outcome::Failed { name, reason, .. } } => {
                arguments.len() + name.len() + reason.as_ref().map_or(0, String::len)
            }
            Self::Leave { arguments, .. } => arguments.len(),
            Self::Signal(_) | Self::Ended(_) => 0,
        }
    }
}

impl Traffic {
    /// How much memory it holds besides itself.
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Frame(bytes) | Self::Stream { segment: Segment::Data(bytes), .. } => bytes.len(),
            Self::Stream { .. } => 0,
        }
    }
}
