//! The settings of a whole pod.

use alloc::string::String;
use alloc::vec::Vec;
use core::net::IpAddr;
use core::time::Duration;

use serde::{Deserialize, Serialize};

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
    /// The user asked for `isolation`, so that its absence is fatal. Otherwise it is a notice, and then `None`.
    pub isolation_required: bool,
    /// Which connections inside the pod skip the kernel.
    pub local: Local,
    /// The link on which the kernel is bypassed.
    pub nic: Option<Nic>,
    /// A shutdown waits for every process to end by itself.
    pub wait_all: bool,
    /// The time between SIGTERM and SIGKILL in a shutdown.
    pub grace: Duration,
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
    #[default]
    Keys,
    /// Guests cannot lift their keys either.
    Strict,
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

/// The link on which the kernel is bypassed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nic {
    /// Where frames come from.
    pub link: Link,
    /// The pod's address and prefix length. Always there for memif.
    pub address: Option<(IpAddr, u8)>,
    /// The router for other networks.
    pub gateway: Option<IpAddr>,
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
