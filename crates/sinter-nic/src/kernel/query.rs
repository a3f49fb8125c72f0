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
    unused: [u8; 6],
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

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { AF_INET } else { AF_INET6 }) as u8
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
                is_virtual: attributes.bytes(nl::IFLA_LINKINFO as u16).is_some(),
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
    pub fn route(&self, socket: &mut Socket, destination: IpAddr) -> Result<Option<Route>> {
        let header = RouteHeader { family: family(destination), ..Default::default() };
        let request = Request::new(nl::RTM_GETROUTE as u32, 0, &header).with_address(rta::RTA_DST as u16, destination);
        let found = socket.ask(request, |message| {
            let (header, attributes) = message.parse::<RouteHeader>()?;
            if header.kind != nl::RTN_UNICAST as u8 || attributes.value(rta::RTA_OIF as u16) != Some(self.index) {
                return None;
            }
            let other_family = || netlink::address(attributes.bytes(rta::RTA_VIA as u16)?.get(2..)?);
            let metrics = Attributes(attributes.bytes(rta::RTA_METRICS as u16).unwrap_or_default());
            Some(Route {
                source: attributes.address(rta::RTA_PREFSRC as u16)?,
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
        let request = |kind, flags, entry_flags: u32| {
            let (family, index) = (family(address).into(), self.index);
            let header = NeighbourHeader { family, index, flags: entry_flags as u8, ..Default::default() };
            Request::new(kind, flags, &header).with_address(nl::NDA_DST as u16, address)
        };
        let look = |socket: &mut Socket| match socket.ask(request(nl::RTM_GETNEIGH as u32, 0, 0), Neighbour::parse) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map(|mut found| found.pop()),
        };
        let mut entry = look(socket)?;
        if !entry.is_some_and(|entry| entry.is_certain()) {
            socket.ask(request(nl::RTM_NEWNEIGH as u32, nl::NLM_F_CREATE, nl::NTF_USE), |_| None::<()>)?;
            entry = look(socket)?;
        }
        Ok(entry.and_then(|entry| entry.mac))
    }
}

/// An entry of the kernel's neighbour table.
#[derive(Clone, Copy)]
pub struct Neighbour {
    pub index: u32,
    pub address: IpAddr,
    pub mac: Option<Mac>,
    state: u32,
}

impl Neighbour {
    pub fn parse(message: &Message) -> Option<Self> {
        let (header, attributes) = message.parse::<NeighbourHeader>()?;
        let (address, mac) = (attributes.address(nl::NDA_DST as u16)?, attributes.value(nl::NDA_LLADDR as u16));
        Some(Self { index: header.index, address, mac, state: header.state.into() })
    }

    fn is_certain(&self) -> bool {
        self.state & (nl::NUD_REACHABLE | nl::NUD_PERMANENT | nl::NUD_NOARP) != 0
    }

    pub fn has_failed(&self) -> bool {
        self.state & nl::NUD_FAILED != 0
    }
}
