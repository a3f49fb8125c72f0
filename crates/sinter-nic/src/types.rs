//! The plain values of the interface.

use alloc::string::String;
use core::fmt;
use core::net::{IpAddr, SocketAddr};

/// An Ethernet address.
pub type Mac = [u8; 6];

/// The length of an Ethernet header.
pub(crate) const ETHERNET_BYTES: usize = 14;

/// The longest frame that is put together from several buffers.
pub(crate) const MAX_FRAME_BYTES: usize = ETHERNET_BYTES + 65535;

/// An address with the length of its network's prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cidr {
    /// The address.
    pub address: IpAddr,
    /// How many of its leading bits name the network.
    pub prefix: u8,
}

impl Cidr {
    /// Whether `other` lies in this network.
    pub fn contains(&self, other: IpAddr) -> bool {
        let common_bits = match (self.address, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_bits >= self.prefix.into()
    }
}

/// How to reach a destination through the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The address to send from.
    pub source: IpAddr,
    /// The neighbour that gets the frames: a gateway, or the destination itself.
    pub next_hop: IpAddr,
    /// The longest IP packet for this route.
    pub mtu: usize,
}

/// A transport whose ports can be steered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// TCP.
    Tcp = 6,
    /// UDP.
    Udp = 17,
}

/// One TCP connection on a local port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    /// The local port.
    pub port: u16,
    /// The other end.
    pub peer: SocketAddr,
}

/// A TCP socket of the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelSocket {
    /// One that listens.
    Listener {
        /// Its address.
        local: IpAddr,
        /// Whether it has `IPV6_V6ONLY`.
        is_ipv6_only: bool,
    },
    /// One that still has something to send or to receive.
    Connection {
        /// Its address.
        local: IpAddr,
        /// The other end's.
        peer: IpAddr,
    },
}

/// How frames travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// AF_XDP in the driver, and the device reads and writes the pod's buffers.
    XdpZeroCopy,
    /// AF_XDP in the driver, with a copy.
    XdpNative,
    /// AF_XDP above the driver, with a copy.
    XdpGeneric,
    /// Packet sockets behind the traffic-control hook, which any number of pods can use at once.
    Packet,
    /// Memory shared with another process.
    Memif,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::XdpZeroCopy => "AF_XDP, native, zero-copy",
            Self::XdpNative => "AF_XDP, native, copy",
            Self::XdpGeneric => "AF_XDP, generic, copy",
            Self::Packet => "AF_PACKET, shared, copy",
            Self::Memif => "memif",
        })
    }
}

/// What a stack needs to know of its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Properties {
    /// How frames travel.
    pub mode: Mode,
    /// The interface's index, or 0 if the kernel does not know the link.
    pub index: u32,
    /// The source address for frames.
    pub mac: Mac,
    /// The longest IP packet that the link carries, which may be less than the interface does.
    pub mtu: usize,
    /// Whether frames can pass now.
    pub up: bool,
    /// Whether a kernel shares the link. If not, ARP, neighbour discovery and ICMP echo are the stack's job.
    pub has_kernel: bool,
    /// Whether [`Transmitter::send_segmented`](crate::Transmitter::send_segmented) works.
    pub segmentation: bool,
    /// Whether a TCP or UDP checksum may arrive unfinished, holding just the sum of the pseudo-header. A kernel on
    /// the same machine sends these, and the stack must take them as good.
    pub unfinished_checksums: bool,
}

/// A change that [`Link::service`](crate::Link::service) found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Frames can pass.
    Up,
    /// Frames can no longer pass, for the reason given.
    Down(String),
    /// The link must no longer be used, for the reason given: give its traffic back to the kernel. This comes once.
    Unfit(String),
    /// A memif peer was turned away, for the reason given.
    Refused(String),
    /// Properties, addresses, routes or neighbours may be different: ask again for those in use.
    Changed,
    /// News of a neighbour that was asked for: its address, or `None` if it does not answer.
    Neighbour(IpAddr, Option<Mac>),
}
