//! memif: rings in memory shared with another process, as DPDK and VPP speak it. The peer is not trusted.

mod control;
mod endpoint;
mod handshake;
mod message;
mod queue;
mod session;
mod view;

pub(crate) use control::Control;
pub(crate) use queue::{Receiver, Transmitter};

use crate::types::{Cidr, Mac, Route};
use alloc::string::String;
use alloc::vec::Vec;
use core::net::IpAddr;

/// The protocol carries no MTU, so both sides assume Ethernet's.
const MTU: usize = 1500;

/// Which end of a memif link to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Connects, and provides the memory.
    Client,
    /// Listens, for one client at a time.
    Server,
}

/// How to open a memif link.
#[derive(Clone, Debug)]
pub struct MemifOptions {
    /// Which end to be.
    pub role: Role,
    /// The Unix socket: a path, or `@NAME` for an abstract one.
    pub path: String,
    /// The link's own addresses.
    pub addresses: Vec<Cidr>,
    /// The router for destinations of its family outside those networks.
    pub gateway: Option<IpAddr>,
}

impl MemifOptions {
    /// A locally administered address that ends like the first IP address, so that it outlasts a restart.
    fn mac(&self) -> Mac {
        let [a, b, c, d] = match self.addresses.first().map(|cidr| cidr.address) {
            Some(IpAddr::V4(address)) => address.octets(),
            Some(IpAddr::V6(address)) => (address.to_bits() as u32).to_be_bytes(),
            None => [0; 4],
        };
        [0x02, 0x53, a, b, c, d]
    }

    pub(crate) fn route(&self, destination: IpAddr) -> Option<Route> {
        let is_own = self.addresses.iter().any(|cidr| cidr.address == destination);
        if is_own || destination.is_loopback() || destination.is_unspecified() || destination.is_multicast() {
            return None;
        }
        let network_of = |address| self.addresses.iter().find(|cidr| cidr.contains(address));
        if let Some(network) = network_of(destination) {
            return Some(Route { source: network.address, next_hop: destination, mtu: MTU });
        }
        let same_family = |address: IpAddr| address.is_ipv4() == destination.is_ipv4();
        let gateway = self.gateway.filter(|&gateway| same_family(gateway))?;
        let network = network_of(gateway).or_else(|| self.addresses.iter().find(|cidr| same_family(cidr.address)))?;
        Some(Route { source: network.address, next_hop: gateway, mtu: MTU })
    }
}
