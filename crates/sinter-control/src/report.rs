//! What the monitor tells about a running pod. The fields' names are those of the commands' JSON.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::options::{Idle, Isolation, Local};
use crate::spawn::Class;

/// A pod at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// The pod's name.
    pub name: String,
    /// How long it has run.
    pub uptime_ns: u64,
    /// The most workers that run at once.
    pub workers: u32,
    /// What idle workers do.
    pub idle: Idle,
    /// The isolation in force.
    pub isolation: Isolation,
    /// Which connections skip the kernel.
    pub local: Local,
    /// Its totals.
    pub counters: Counters,
    /// Its processes, if they were asked for.
    pub processes: Vec<Process>,
    /// The ends of its open connections, if they were asked for.
    pub connections: Vec<Connection>,
}

/// One guest process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its pid.
    pub pid: i32,
    /// Its parent's.
    pub parent: i32,
    /// Its name, as `ps` has it.
    pub name: String,
    /// The program of the pod file, or the container, that it belongs to.
    pub program: Option<String>,
    /// Its arguments.
    pub command: Vec<String>,
    /// Its scheduling class.
    pub class: Class,
    /// Its space; 0 is the home space.
    pub space: u32,
    /// The host pid of that space, for `perf` and `gdb`.
    pub space_pid: i32,
    /// Why it is not in the home space.
    pub not_fused: Option<String>,
    /// How many threads it has.
    pub threads: u32,
    /// How long they have run.
    pub cpu_ns: u64,
    /// Its resident memory.
    pub memory_bytes: u64,
    /// Its syscalls.
    pub syscalls: Syscalls,
}

/// Totals since the pod started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Guests' syscalls.
    pub syscalls: Syscalls,
    /// Their connections.
    pub transports: Transports,
    /// How many connections went through the kernel, for each reason.
    pub host_reasons: BTreeMap<String, u64>,
    /// The host calls that can be gathered.
    pub host_calls: HostCalls,
}

/// Sends, receives and closes on host TCP connections, and the gathered rounds of call programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostCalls {
    /// How many guests made.
    pub calls: u64,
    /// How often the kernel was entered for them.
    pub kernel_entries: u64,
    /// Whether the host gave the pod an io_uring, once it has asked for one.
    pub io_uring: Option<bool>,
}

/// Syscalls, by the path on which they reached the monitor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Syscalls {
    /// From a patched site, by the gate.
    pub patched: u64,
    /// By a trap through the kernel.
    pub trapped: u64,
}

/// Which way bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Inside the pod.
    Local,
    /// Through a kernel socket.
    Host,
    /// Through Sinter's own TCP.
    Bypass,
}

/// The totals of each [`Transport`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transports {
    /// Each of its bytes is counted as sent at one end and as received at the other.
    pub local: Totals,
    /// Kernel sockets.
    pub host: Totals,
    /// Sinter's own TCP.
    pub bypass: Totals,
}

/// One transport's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Connections made or accepted.
    pub connections: u64,
    /// Those of them that are open.
    pub open: u64,
    /// Bytes that guests sent.
    pub bytes_sent: u64,
    /// Bytes that guests received.
    pub bytes_received: u64,
}

impl Totals {
    /// Those of a new pod.
    pub const ZERO: Self = Self { connections: 0, open: 0, bytes_sent: 0, bytes_received: 0 };
}

/// What a socket speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// A Unix socket of any type.
    Unix,
}

/// A guest's end of an open connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    /// The process that made or accepted it.
    pub pid: i32,
    /// What it speaks.
    pub protocol: Protocol,
    /// The client's address, or nothing.
    pub client: String,
    /// The server's address, or nothing.
    pub server: String,
    /// Whether this is the server's end.
    pub accepted: bool,
    /// Which way it goes.
    pub transport: Transport,
    /// Why it goes through the kernel.
    pub reason: Option<String>,
    /// Bytes that this end sent.
    pub bytes_sent: u64,
    /// Bytes that this end received.
    pub bytes_received: u64,
}

/// One row of the syscall table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Syscall {
    /// Its number on x86-64.
    pub number: u32,
    /// Its name.
    pub name: String,
    /// How well it works.
    pub support: Level,
    /// The errno with which it always fails, if it does.
    pub errno: Option<String>,
    /// What differs from Linux, or why it fails.
    pub caveat: String,
}

/// How well a syscall works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// As on Linux.
    Full,
    /// As on Linux, but for the caveat.
    Partial,
    /// It fails in a way that programs expect.
    Declined,
    /// It fails, and the user is told.
    Unsupported,
}
