//! The interface's addresses and routes.

use alloc::vec::Vec;
use core::net::IpAddr;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// An address and the length of its network part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    /// The address.
    pub address: IpAddr,
    /// How many of its leading bits name the network.
    pub length: u8,
}

impl Prefix {
    /// Whether `other` is in the same network.
    pub fn contains(&self, other: IpAddr) -> bool {
        let common = match (self.address, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= u32::from(self.length)
    }
}

/// A way to a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The network.
    pub destination: Prefix,
    /// The router, or none if the network is on the link.
    pub gateway: Option<IpAddr>,
}

/// What the stack knows of its interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The hardware address.
    pub mac: Mac,
    /// The longest IP packet.
    pub mtu: u16,
    /// The stack's own addresses. Their networks are on the link.
    pub addresses: Vec<Prefix>,
    /// Further routes. The longest prefix wins, and the first among equals.
    pub routes: Vec<Route>,
}

impl Interface {
    /// Whether `address` is one of the interface's.
    pub fn has(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.address == address)
    }

    /// The neighbour that takes packets for `destination`.
    pub fn next_hop(&self, destination: IpAddr) -> Option<IpAddr> {
        let on_link = self.addresses.iter().map(|&destination| Route { destination, gateway: None });
        let matching = on_link.chain(self.routes.iter().copied()).filter(|it| it.destination.contains(destination));
        let best = matching.min_by_key(|route| u8::MAX - route.destination.length)?;
        Some(best.gateway.unwrap_or(destination))
    }

    /// The address to send from to `destination`: of the same scope, and in the next hop's network if possible.
    pub fn source_for(&self, destination: IpAddr) -> Option<IpAddr> {
        let next_hop = self.next_hop(destination)?;
        let family = self.addresses.iter().filter(|own| own.address.is_ipv4() == destination.is_ipv4());
        let rank = |own: &&Prefix| (is_link_local(own.address) != is_link_local(destination), !own.contains(next_hop));
        family.min_by_key(rank).map(|own| own.address)
    }
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}
