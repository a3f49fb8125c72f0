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
    /// The pids of the guests among them, and of those that are between two spaces and so cannot be described.
    pub pids: Vec<i32>,
    /// Their threads.
    pub threads: Vec<Thread>,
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
    /// How long they have waited for a core.
    pub wait_ns: u64,
    /// Its resident memory.
    pub memory_bytes: u64,
    /// Its syscalls.
    pub syscalls: Syscalls,
    /// Its domain; 0 is the pod's first.
    pub domain: u32,
    /// Why its domain was made, unless that is the first.
    pub domain_reason: Option<String>,
}

/// One guest thread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    /// Its process.
    pub pid: i32,
    /// Its id.
    pub tid: i32,
    /// Its name, as `ps` has it.
    pub name: String,
    /// What it has used in its present domain.
    pub usage: Usage,
}

/// What threads have used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// How long they have run.
    pub cpu_ns: u64,
    /// How long they have waited for a core.
    pub wait_ns: u64,
    /// Their syscalls.
    pub syscalls: u64,
}

impl Usage {
    /// Replaces each total by what `combine` makes of it and the other's.
    pub fn merge(&mut self, other: Self, combine: impl Fn(u64, u64) -> u64) {
        self.cpu_ns = combine(self.cpu_ns, other.cpu_ns);
        self.wait_ns = combine(self.wait_ns, other.wait_ns);
        self.syscalls = combine(self.syscalls, other.syscalls);
    }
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
    /// The host calls that can be batched.
    pub host_calls: HostCalls,
    /// The link of `--nic`, which only the first domain has.
    pub nic: Option<Nic>,
    /// What each program of the pod file has used, in all its runs and processes.
    pub programs: BTreeMap<String, Usage>,
}

impl Counters {
    /// Adds those of another domain, which may have made them up.
    pub fn add(&mut self, Self { syscalls, transports, host_reasons, host_calls, programs, nic: _ }: &Self) {
        const MOST_REASONS: usize = 64;
        const MOST_PROGRAMS: usize = 4096;
        const NAME_BYTES: usize = 255;
        const REASON_BYTES: usize = 256;
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more).min(u64::MAX >> 8);
        add(&mut self.syscalls.patched, syscalls.patched);
        add(&mut self.syscalls.trapped, syscalls.trapped);
        for (sum, more) in self.transports.each().into_iter().zip({ *transports }.each()) {
            add(&mut sum.connections, more.connections);
            add(&mut sum.open, more.open);
            add(&mut sum.bytes_sent, more.bytes_sent);
            add(&mut sum.bytes_received, more.bytes_received);
        }
        for (reason, count) in host_reasons.iter().filter(|(reason, _)| reason.len() <= REASON_BYTES) {
            if self.host_reasons.len() < MOST_REASONS || self.host_reasons.contains_key(reason) {
                add(self.host_reasons.entry(reason.clone()).or_default(), *count);
            }
        }
        for (name, usage) in programs.iter().filter(|(name, _)| name.len() <= NAME_BYTES) {
            if self.programs.len() < MOST_PROGRAMS || self.programs.contains_key(name) {
                self.programs.entry(name.clone()).or_default().merge(*usage, u64::saturating_add);
            }
        }
        add(&mut self.host_calls.calls, host_calls.calls);
        add(&mut self.host_calls.kernel_entries, host_calls.kernel_entries);
        self.host_calls.io_uring = self.host_calls.io_uring.or(host_calls.io_uring);
    }

    /// What is left of them once their domain has ended.
    pub fn closed(mut self) -> Self {
        self.transports.each().into_iter().for_each(|totals| totals.open = 0);
        self
    }
}

/// The link of `--nic`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nic {
    /// How frames travel.
    pub mode: String,
    /// How many queues it has.
    pub queues: u32,
    /// The longest IP packet that the pod uses on it.
    pub mtu: u32,
    /// What was dropped.
    pub drops: NicDrops,
    /// The TCP ports whose listeners have gone back to the kernel.
    #[serde(default)]
    pub kernel_ports: Vec<u16>,
    /// Why all traffic has, if it has.
    #[serde(default)]
    pub withdrawn: Option<String>,
}

/// How many packets were dropped on the link, for each reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicDrops {
    /// A queue had no buffer for the frame.
    pub receive_overflow: u64,
    /// The frame was malformed, corrupt or meant for another host.
    pub invalid: u64,
    /// The sender is not among `--nic-allow`, and the link has no kernel.
    pub not_allowed: u64,
    /// A listener's backlog was full.
    pub listen_overflow: u64,
    /// A UDP socket's receive buffer was full.
    pub datagram_overflow: u64,
    /// A datagram's next hop was not found.
    pub no_neighbour: u64,
    /// The link was down or full.
    pub send_failed: u64,
}

/// The opens, reads and closes of call programs.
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
    /// Through memory that another monitor shares.
    Shared,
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
    /// Channels. Each connection has begun in the kernel, and is among those that `host` has made too.
    pub shared: Totals,
}

impl Transports {
    fn each(&mut self) -> impl IntoIterator<Item = &mut Totals> {
        let Self { local, host, bypass, shared } = self;
        [local, host, bypass, shared]
    }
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
    /// Why it is not on a channel, if it goes through the kernel.
    pub no_channel: Option<String>,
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
    /// The process goes on to plain Linux for it, or else it fails and the user is told.
    Native,
    /// It fails in a way that programs expect.
    Declined,
    /// It fails, and the user is told.
    Unsupported,
}
