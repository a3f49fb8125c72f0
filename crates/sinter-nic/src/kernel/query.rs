//! The questions put to the kernel about an interface, and the layouts of its answers (rtnetlink(7)).

use super::netlink::{self, Attributes, Message, Request, Socket};
use crate::types::{Cidr, Mac, Route};
use alloc::vec::Vec;
use core::net::IpAddr;
use linux_raw_sys::net::{AF_INET, AF_INET6, net_device_flags as iff};
use linux_raw_sys::netlink::{self as nl, rtattr_type_t as rta};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkHeader {
    family: u16,
    hardware: u16,
    index: u32,
    flags: u32,
    change: u32,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AddressHeader {
    family: u8,
    prefix: u8,
    flags: u8,
    scope: u8,
    index: u32,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    destination_prefix: u8,
    source_prefix: u8,
    unused: [u8; 4],
    kind: u8,
    flags: u32,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NeighbourHeader {
    family: u32,
    index: u32,
    state: u16,
    flags: u8,
    kind: u8,
}

impl NeighbourHeader {
    fn new(index: u32, address: IpAddr) -> Self {
        Self { family: family(address).into(), index, ..Self::default() }
    }

    fn request(&self, kind: u32, flags: u32, address: IpAddr) -> Request {
        Request::new(kind, flags, self).with_address(nl::NDA_DST as u16, address)
    }
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { AF_INET } else { AF_INET6 }) as u8
}

/// Which of `kinds` an attribute of `IFLA_LINKINFO` names.
fn kind_among(link: Attributes, attribute: u16, kinds: &[&'static str]) -> Option<&'static str> {
    let kind = Attributes(link.bytes(nl::IFLA_LINKINFO as u16)?).bytes(attribute)?.strip_suffix(b"\0")?;
    kinds.iter().copied().find(|known| known.as_bytes() == kind)
}

/// An interface's own state.
#[derive(Clone, Copy)]
pub struct Interface {
    pub index: u32,
    pub mac: Mac,
    pub mtu: usize,
    pub is_ethernet: bool,
    /// Made in software, so that its frames may never have crossed a wire.
    pub is_virtual: bool,
    /// Its kind, if it is one that receives on the queues of other interfaces.
    pub stacked_kind: Option<&'static str>,
    /// The kind of the interface that takes all its frames, if one does.
    pub port_of: Option<&'static str>,
    pub is_enabled: bool,
    pub has_carrier: bool,
}

impl Interface {
    pub fn by_name(socket: &mut Socket, name: &str) -> Result<Self> {
        if name.len() > 15 || name.contains('\0') {
            return Err(Errno::NODEV);
        }
        Self::ask(socket, Self::request(0).with(nl::IFLA_IFNAME as u16, name.as_bytes()))
    }

    pub fn by_index(socket: &mut Socket, index: u32) -> Result<Self> {
        Self::ask(socket, Self::request(index))
    }

    fn request(index: u32) -> Request {
        Request::new(nl::RTM_GETLINK as u32, 0, &LinkHeader { index, ..Default::default() })
    }

    fn ask(socket: &mut Socket, request: Request) -> Result<Self> {
        const ARPHRD_ETHER: u16 = 1;
        let mut found = socket.ask(request, |message| {
            let (header, attributes) = message.parse::<LinkHeader>()?;
            Some(Self {
                index: header.index,
                mac: attributes.value(nl::IFLA_ADDRESS as u16).unwrap_or_default(),
                mtu: attributes.value::<u32>(nl::IFLA_MTU as u16)? as usize,
                is_ethernet: header.hardware == ARPHRD_ETHER,
                is_virtual: (attributes.bytes(nl::IFLA_LINKINFO as u16))
                    .is_some_and(|info| Attributes(info).bytes(nl::IFLA_INFO_KIND as u16).is_some()),
                stacked_kind: kind_among(attributes, nl::IFLA_INFO_KIND as u16, &["bond", "team", "vlan"]),
                port_of: kind_among(attributes, nl::IFLA_INFO_SLAVE_KIND as u16, &["bond", "team", "bridge"]),
                is_enabled: header.flags & iff::IFF_UP as u32 != 0,
                has_carrier: header.flags & iff::IFF_LOWER_UP as u32 != 0,
            })
        })?;
        found.pop().ok_or(Errno::NODEV)
    }

    /// The addresses that are ready for use.
    pub fn addresses(&self, socket: &mut Socket) -> Result<Vec<Cidr>> {
        socket.ask(Request::new(nl::RTM_GETADDR as u32, nl::NLM_F_DUMP, &AddressHeader::default()), |message| {
            let (header, attributes) = message.parse::<AddressHeader>()?;
            let address = attributes.address(nl::IFA_LOCAL as u16).or(attributes.address(nl::IFA_ADDRESS as u16))?;
            let ready = u32::from(header.flags) & nl::IFA_F_TENTATIVE == 0;
            (header.index == self.index && ready).then_some(Cidr { address, prefix: header.prefix })
        })
    }

    /// The kernel's own choice of a route, if that leaves through this interface.
    pub fn route(&self, socket: &mut Socket, source: Option<IpAddr>, destination: IpAddr) -> Result<Option<Route>> {
        let bits = |address: IpAddr| if address.is_ipv4() { 32 } else { 128 };
        let header = RouteHeader {
            family: family(destination),
            destination_prefix: bits(destination),
            source_prefix: source.map_or(0, bits),
            ..Default::default()
        };
        let mut request =
            Request::new(nl::RTM_GETROUTE as u32, 0, &header).with_address(rta::RTA_DST as u16, destination);
        if let Some(source) = source {
            request = request.with_address(rta::RTA_SRC as u16, source);
        }
        let found = socket.ask(request, |message| {
            let (header, attributes) = message.parse::<RouteHeader>()?;
            if header.kind != nl::RTN_UNICAST as u8 || attributes.value(rta::RTA_OIF as u16) != Some(self.index) {
                return None;
            }
            let other_family = || netlink::address(attributes.bytes(rta::RTA_VIA as u16)?.get(2..)?);
            let metrics = Attributes(attributes.bytes(rta::RTA_METRICS as u16).unwrap_or_default());
            Some(Route {
                source: source.or(attributes.address(rta::RTA_PREFSRC as u16))?,
                next_hop: attributes.address(rta::RTA_GATEWAY as u16).or_else(other_family).unwrap_or(destination),
                mtu: metrics.value::<u32>(nl::RTAX_MTU as u16).map_or(self.mtu, |mtu| self.mtu.min(mtu as usize)),
            })
        });
        match found {
            Ok(mut found) => Ok(found.pop()),
            // No route, or one of the types `unreachable`, `prohibit` and `blackhole`.
            Err(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::ACCESS | Errno::INVAL) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// A neighbour's address. Unless the kernel is sure of it, it is made to check, as if it had a packet to send.
    pub fn resolve(&self, socket: &mut Socket, address: IpAddr) -> Result<Option<Mac>> {
        let mut entry = self.neighbour(socket, address)?;
        if !entry.is_some_and(|entry| entry.is_certain()) {
            let header = NeighbourHeader { flags: nl::NTF_USE as u8, ..NeighbourHeader::new(self.index, address) };
            socket.ask(header.request(nl::RTM_NEWNEIGH as u32, nl::NLM_F_CREATE, address), |_| None::<()>)?;
            entry = self.neighbour(socket, address)?;
        }
        Ok(entry.and_then(|entry| entry.mac))
    }

    /// The kernel's entry for one neighbour.
    pub fn neighbour(&self, socket: &mut Socket, address: IpAddr) -> Result<Option<Neighbour>> {
        let request = NeighbourHeader::new(self.index, address).request(nl::RTM_GETNEIGH as u32, 0, address);
        match socket.ask(request, Neighbour::parse) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map(|mut found| found.pop()),
        }
    }

    /// The kernel's entries for all neighbours.
    pub fn neighbours(&self, socket: &mut Socket) -> Result<Vec<Neighbour>> {
        let request = Request::new(nl::RTM_GETNEIGH as u32, nl::NLM_F_DUMP, &NeighbourHeader::default());
        socket.ask(request, |message| Neighbour::parse(message).filter(|entry| entry.index == self.index))
    }
}

/// An entry of the kernel's neighbour table.
#[derive(Clone, Copy)]
pub struct Neighbour {
    pub index: u32,
    pub address: IpAddr,
    pub mac: Option<Mac>,
    state: u32,
    flags: u8,
}

impl Neighbour {
    pub fn parse(message: &Message) -> Option<Self> {
        let (header, attributes) = message.parse::<NeighbourHeader>()?;
        let (address, mac) = (attributes.address(nl::NDA_DST as u16)?, attributes.value(nl::NDA_LLADDR as u16));
        Some(Self { index: header.index, address, mac, state: header.state.into(), flags: header.flags })
    }

    /// Whether the kernel has the address from ARP or neighbour discovery, so that a probe disturbs nothing.
    pub fn is_learnt(&self) -> bool {
        self.state & (nl::NUD_REACHABLE | nl::NUD_STALE | nl::NUD_DELAY) != 0
            && u32::from(self.flags) & !nl::NTF_ROUTER == 0
    }

    /// Has the kernel ask the neighbour at once. It goes on using the address meanwhile.
    pub fn probe(&self, socket: &mut Socket) -> Result<()> {
        let (state, flags) = (nl::NUD_PROBE as u16, self.flags);
        let header = NeighbourHeader { state, flags, ..NeighbourHeader::new(self.index, self.address) };
        let request = header.request(nl::RTM_NEWNEIGH as u32, nl::NLM_F_CREATE | nl::NLM_F_REPLACE, self.address);
        socket.ask(request.with(nl::NDA_LLADDR as u16, &self.mac.unwrap_or_default()), |_| None::<()>).map(drop)
    }

    pub fn is_certain(&self) -> bool {
        self.state & (nl::NUD_REACHABLE | nl::NUD_PERMANENT | nl::NUD_NOARP) != 0
    }

    pub fn has_failed(&self) -> bool {
        self.state & nl::NUD_FAILED != 0
    }
}
