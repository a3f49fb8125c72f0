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

/// The exit status of the standby when a space was killed in the monitor's own code, and so cannot be replaced.
pub const KILLED_IN_MONITOR: u8 = 124;
/// The same, if the pod had no other space.
pub const ONLY_SPACE_KILLED: u8 = 121;
/// Its status when the host has made no process for a replacement.
pub const NOT_REPLACED: u8 = 120;
/// The exit status of a monitor that could not map its memory, and so had none in which to write a message.
pub const NO_MEMORY: u8 = 123;
/// The exit status of a monitor that could not start for want of FSGSBASE.
pub const NO_FSGSBASE: u8 = 122;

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
    /// In the place of `Boot`, to a monitor that was forked for a process. That comes over the socket beside this message.
    Arrive,
    /// The second message to such a monitor, from the pod's first. With `--nic`, the descriptors beside it lead to the link.
    Join {
        /// As for `Boot`.
        options: Options,
        /// The domain's number in the pod.
        number: u32,
        /// As for `Forward`.
        taps: Taps,
    },
    /// Write a core of this process to the file beside the message. Asks for [`Event::Done`] from the pod's first monitor, and
    /// for [`Event::Answer`] with this number from another.
    Dump(u64, i32),
    /// To a domain: send these records from now on, and no others.
    Forward(Taps),
    /// To a domain: a question from another, and its serial number. Asks for [`Event::Answer`].
    Ask(u64, Question),
    /// To a domain: the answer to its [`Event::Ask`] with this number.
    Answer(u64, Answer),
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
    /// The answer to [`Command::Container`] or [`Command::Dump`], with the cause of a failure.
    Done(Result<(), String>),
    /// The pod now has a standby with this pid, which replaces spaces that are killed. The pod ends when that does.
    Standby(i32),
    /// A process has left for plain Linux.
    Native(Native),
    /// The pod has a new domain. From another domain, the other end of the new one's pod socket is beside this message.
    Domain {
        /// Its first host process, which leads a group that holds the others.
        host_pid: i32,
        /// Why it was made.
        why: Separation,
        /// Those that its processes can be. `None` stands for all.
        users: Option<Vec<u32>>,
    },
    /// From a domain: a question for the others, and its serial number. Asks for [`Command::Answer`].
    Ask(u64, Question),
    /// From a domain: its answer to the [`Command::Ask`] with this number.
    Answer(u64, Answer),
}

/// A process that has left for plain Linux.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Native {
    /// Its pid.
    pub pid: i32,
    /// The program of the pod file that it belongs to.
    pub program: Option<String>,
    /// Why it has left.
    pub why: Departure,
}

/// Why a program runs on plain Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    /// The user has named it.
    Named,
    /// It gains a user, a group or capabilities.
    Privileged,
    /// It is a 32-bit program.
    Narrow,
    /// It may be executed, but not read.
    Unreadable,
    /// It, or a process that it goes with, has made a call that only the kernel can answer.
    Call,
}

impl Departure {
    /// The reason in words.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Named => "it is named as native",
            Self::Privileged => "it gains privileges",
            Self::Narrow => "it is a 32-bit program",
            Self::Unreadable => "its file cannot be read",
            Self::Call => "it or a relative made a call that only Linux can answer",
        }
    }
}

/// What a domain wants to know of the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// Which processes they have.
    Processes,
    /// What is at a place in `/proc/PID`.
    File {
        /// The process.
        pid: i32,
        /// Its real user, as the kernel has it. Only domains whose processes can be that user are asked.
        user: u32,
        /// The path from its directory.
        path: Vec<u8>,
        /// Whether the kernel lets the reader inspect the process. Only the pod's first monitor is believed.
        may_inspect: bool,
    },
    /// Which process a thread belongs to.
    Thread {
        /// Its id.
        thread: i32,
        /// A signal that is about to come for it. If the process cannot take note of that, the answer is empty.
        aim: Option<Aim>,
    },
    /// Which process, if any, runs the program in a file.
    Runner {
        /// The file's device.
        device: u64,
        /// Its inode.
        inode: u64,
    },
}

/// A signal for one thread, whose sender the kernel has yet to vouch for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aim {
    /// The sender's pid.
    pub sender: i32,
    /// Its real user, which must be one that its domain's processes can be.
    pub user: u32,
    /// The signal.
    pub signal: i32,
    /// Its `si_code`, which is below 0.
    pub code: i32,
    /// Its `si_value`.
    pub value: u64,
}

/// What is at a place in `/proc/PID`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcFile {
    /// Its type and its permissions.
    pub mode: u32,
    /// What a file holds, where a link leads, or a directory's names with a slash after each.
    pub text: Vec<u8>,
}

/// What one domain or several say to a [`Question`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    /// For `Processes` and `Thread`.
    pub pids: Vec<i32>,
    /// For `File`, if the process was found, and with nothing in it for [`Command::Dump`]. The error is an errno.
    pub file: Option<Result<ProcFile, i32>>,
}

/// Which records somebody watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taps {
    /// Those of [`Event::Trace`].
    pub trace: bool,
    /// Those of [`Event::Capture`].
    pub capture: bool,
}

/// Why a process has moved to a domain of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Separation {
    /// It can no longer get a user, a group or a capability that its neighbours have.
    Rights,
    /// Other processes of its user may no longer look into it.
    Undumpable,
    /// It may not look into its neighbours.
    Dumpable,
    /// It has code that strict isolation cannot inspect.
    Code,
}

impl Separation {
    /// The reason in words.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Rights => "it has given up rights",
            Self::Undumpable => "it is not dumpable",
            Self::Dumpable => "its former neighbours are not dumpable",
            Self::Code => "strict isolation cannot inspect its code",
        }
    }
}

/// The line that tells of the processes that a shutdown has to end.
pub fn leftovers_notice(count: usize, grace: Duration) -> String {
    let subject = if count == 1 { "process is" } else { "processes are" };
    format!("{count} {subject} left: sending SIGTERM, and SIGKILL after {grace:?} (--wait-all waits instead)")
}
