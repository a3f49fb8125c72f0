//! The settings of a stack and of a connection. Defaults are Linux's.

use crate::{Interface, Prefix};
use alloc::vec::Vec;
use core::net::IpAddr;
use serde::{Deserialize, Serialize};

/// What is fixed when a [`Stack`](crate::Stack) is made.
#[derive(Clone, Debug)]
pub struct Config {
    /// Addresses and routes, until [`Stack::set_interface`](crate::Stack::set_interface) changes them.
    pub interface: Interface,
    /// Random bytes that key sequence numbers, SYN cookies and hash tables. The stacks of one interface share them.
    pub secret: [u8; 16],
    /// The only networks whose TCP and UDP is taken. With none, all is.
    pub allowed: Vec<Prefix>,
    /// Who finds the next hops.
    pub resolution: Resolution,
    /// Which TCP and UDP checksums are accepted.
    pub checksums: Checksums,
    /// Whether the link takes segments of up to 64 KiB and cuts them up. See [`Segmentation`](crate::Segmentation).
    pub segmentation_offload: bool,
    /// The most bytes of buffer for all connections together. Each can have its smallest buffers beyond that.
    pub buffer_budget: usize,
    /// The most connections that may linger after being closed, TIME-WAIT included.
    pub max_orphans: usize,
}

impl Config {
    /// Settings for a link with no offloads and no kernel beside it.
    pub fn new(interface: Interface, secret: [u8; 16]) -> Self {
        Self {
            interface,
            secret,
            allowed: Vec::new(),
            resolution: Resolution::Own,
            checksums: Checksums::Finished,
            segmentation_offload: false,
            buffer_budget: 256 << 20,
            max_orphans: 65536,
        }
    }

    pub(crate) fn allows(&self, peer: IpAddr) -> bool {
        self.allowed.is_empty() || self.allowed.iter().any(|network| network.contains(peer))
    }
}

/// Who picks routes, and speaks ARP and neighbour discovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// The stack does.
    Own,
    /// A kernel on the same interface does. The stack asks by [`Event::Route`](crate::Event::Route).
    Delegated,
}

/// What the TCP or UDP checksum of an arriving frame must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksums {
    /// Right.
    Finished,
    /// Right, or the sum of the pseudo-header alone, which is what a kernel sends over a virtual link.
    MaybeUnfinished,
}

/// The socket options of a connection. Accepted connections start with their listener's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// `TCP_NODELAY`: turns Nagle's algorithm off.
    pub no_delay: bool,
    /// `TCP_CORK`: holds a partial segment back, for 200 ms at most.
    pub cork: bool,
    /// `SO_KEEPALIVE` and its timings.
    pub keep_alive: Option<KeepAlive>,
    /// `TCP_USER_TIMEOUT`: how long data may stay unacknowledged.
    pub user_timeout_ms: Option<u32>,
    /// `TCP_SYNCNT`: how often our SYN is repeated.
    pub syn_retries: Option<u8>,
    /// `TCP_DEFER_ACCEPT`: for how many seconds only data or a FIN completes a passive handshake.
    pub defer_accept_s: u16,
    /// `TCP_NOTSENT_LOWAT`: how many bytes may wait for their first transmission before writes block.
    pub unsent_limit: Option<u32>,
    /// `SO_RCVLOWAT`: how many bytes make the connection readable.
    pub low_water: u32,
    /// `SO_SNDBUF`, in bytes of data. Without it the buffer follows the congestion window.
    pub send_buffer: Option<u32>,
    /// `SO_RCVBUF`, in bytes of data. Without it the buffer follows the reader's pace.
    pub receive_buffer: Option<u32>,
    /// `TCP_MAXSEG`. It counts only before the handshake.
    pub max_segment: Option<u16>,
    /// `IP_TTL` or `IPV6_UNICAST_HOPS`.
    pub hop_limit: u8,
    /// `IP_TOS` or `IPV6_TCLASS`.
    pub traffic_class: u8,
}

impl Options {
    /// Whether `setsockopt` can give these on Linux. The stack must be given no others.
    pub fn are_valid(&self) -> bool {
        let is_time = |seconds: u16| (1..=32767).contains(&seconds);
        let is_count = |count: u8| (1..=127).contains(&count);
        self.keep_alive.is_none_or(|it| is_time(it.idle_s) && is_time(it.interval_s) && is_count(it.count))
            && self.syn_retries.is_none_or(is_count)
            && self.max_segment.is_none_or(|bytes| (88..=32767).contains(&bytes))
            && ![self.user_timeout_ms, self.unsent_limit].contains(&Some(0))
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            no_delay: false,
            cork: false,
            keep_alive: None,
            user_timeout_ms: None,
            syn_retries: None,
            defer_accept_s: 0,
            unsent_limit: None,
            low_water: 1,
            send_buffer: None,
            receive_buffer: None,
            max_segment: None,
            hop_limit: 64,
            traffic_class: 0,
        }
    }
}

/// When a silent peer is probed, and when it is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeepAlive {
    /// `TCP_KEEPIDLE`: the silence before the first probe.
    pub idle_s: u16,
    /// `TCP_KEEPINTVL`: the time between probes.
    pub interval_s: u16,
    /// `TCP_KEEPCNT`: the unanswered probes that end the connection.
    pub count: u8,
}

impl Default for KeepAlive {
    fn default() -> Self {
        Self { idle_s: 7200, interval_s: 75, count: 9 }
    }
}
