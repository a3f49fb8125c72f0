//! The settings of a whole pod.

use alloc::string::String;
use alloc::vec::Vec;
use core::net::IpAddr;
use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::container::Enclosure;

/// What [`Boot`](crate::pod::Command::Boot) carries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// The pod's name.
    pub name: String,
    /// The most workers that run at once. At least 1.
    pub workers: u32,
    /// What a worker does with nothing to run.
    pub idle: Idle,
    /// How guests are kept apart.
    pub isolation: Isolation,
    /// The user asked for `isolation`, so that its absence is fatal.
    pub isolation_required: bool,
    /// Which connections inside the pod skip the kernel.
    pub local: Local,
    /// Which connections between monitors go through shared memory.
    pub channels: Channels,
    /// The link on which the kernel is bypassed.
    pub nic: Option<Nic>,
    /// The programs that run on plain Linux: each a file's name, or an absolute path without links.
    pub native: Vec<Vec<u8>>,
    /// A shutdown waits for every process to end by itself.
    pub wait_all: bool,
    /// The time between SIGTERM and SIGKILL in a shutdown.
    pub grace: Duration,
    /// The set of optional host calls that an inherited seccomp filter forbids.
    pub forbidden_calls: u32,
    /// Present if the whole pod is inside one container.
    pub enclosure: Option<Enclosure>,
}

impl Options {
    /// Whether a process can move to a monitor of its own. Nothing leaves a `Strict` that the user has asked for.
    pub fn has_domains(&self) -> bool {
        self.isolation == Isolation::Domains || (self.isolation == Isolation::Strict && !self.isolation_required)
    }
}

/// What a worker does with nothing to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Idle {
    /// It sleeps in the kernel.
    #[default]
    Sleep,
    /// It spins.
    Poll,
}

/// How guests are kept apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    /// Guests share fate.
    None,
    /// Protection keys stop stray loads and stores.
    Keys,
    /// Guests cannot lift their keys either.
    Strict,
    /// A process that gives up rights moves to a monitor that has no more. Keys, if there are any, stop stray accesses.
    #[default]
    Domains,
}

/// Which connections inside the pod skip the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Local {
    /// Those to a loopback address.
    #[default]
    Loopback,
    /// Those to any address of the machine.
    All,
    /// None.
    Off,
}

/// Which connections between monitors go through shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channels {
    /// Those that have carried enough to be worth it.
    #[default]
    Auto,
    /// All that can, from their first byte, and those inside the pod too. This is for tests.
    Always,
    /// None.
    Off,
}

/// The link on which the kernel is bypassed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nic {
    /// Where frames come from.
    pub link: Link,
    /// The pod's address and prefix length. Always there for memif.
    pub address: Option<(IpAddr, u8)>,
    /// The router for other networks.
    pub gateway: Option<IpAddr>,
    /// The only networks that reach the pod through the link. With none, all do.
    pub allow: Vec<(IpAddr, u8)>,
    /// Which modes of an interface may be used.
    pub mode: NicMode,
}

/// Which modes of an interface may be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum NicMode {
    /// Any.
    #[default]
    Auto,
    /// Those with a copy.
    Copy,
    /// Only the one above the driver.
    Generic,
    /// Only the one that leaves XDP to others.
    Shared,
}

/// Where frames come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    /// AF_XDP on the interface of this name.
    Interface(String),
    /// A memif client, with the absolute path of the server's socket.
    MemifClient(Vec<u8>),
    /// A memif server, with the absolute path on which to listen.
    MemifServer(Vec<u8>),
}
