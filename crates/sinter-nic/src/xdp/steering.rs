//! The attached program and the table that tells it which packets are the pod's.

use super::assembler::Instruction;
use super::bpf::{self, Hook, Map};
use super::program::{self, Delivery, Parameters};
use super::{InterfaceOptions, ModeChoice};
use crate::error::{Error, Step};
use crate::types::{Cidr, Flow, Protocol};
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use rustix::fd::{AsRawFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

/// Room for all of Linux's default range of ephemeral ports, and for listeners.
const TABLE_ENTRIES: u32 = 32768;
const FLOW_ENTRIES: u32 = 65536;

/// The values of a port in the table: all of its packets are taken, or only those of the listed flows.
const WHOLE: u32 = 0;
const NARROWED: u32 = 1;

const IPV4_HEADER_BYTES: usize = 20;

/// An entry of the table: a port, or with protocol 0 an address of the interface. The value of an address is the
/// third word of its family's wildcard, whose other words are zero.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    /// An IPv4 address is in its mapped form.
    address: [u8; 16],
    port: [u8; 2],
    protocol: u16,
}

impl Key {
    fn address(address: IpAddr) -> Self {
        let address = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Self { address: address.octets(), port: [0; 2], protocol: 0 }
    }

    fn port(protocol: Protocol, local: SocketAddr) -> Self {
        Self { port: local.port().to_be_bytes(), protocol: protocol as u16, ..Self::address(local.ip()) }
    }
}

/// A network whose hosts may reach the pod, one host that is looked up, or a flow.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Peer {
    /// How many bits of the other fields count. A flow has its two ports here, the local one first.
    bits: u32,
    version: u32,
    /// An IPv4 address is followed by zeros.
    address: [u8; 16],
}

impl Peer {
    /// The `bits` of one host.
    pub const BITS: u32 = u32::BITS + u128::BITS;

    fn network(network: &Cidr) -> Self {
        let (version, address) = match network.address {
            IpAddr::V4(address) => (4, u128::from(address.to_bits()) << 96),
            IpAddr::V6(address) => (6, address.to_bits()),
        };
        Self { bits: u32::BITS + u32::from(network.prefix), version, address: address.to_be_bytes() }
    }

    fn flow(Flow { port, peer }: Flow) -> Self {
        let bits = (u32::from(port) << 16 | u32::from(peer.port())).to_be();
        Self { bits, ..Self::network(&Cidr { address: peer.ip(), prefix: 0 }) }
    }

    fn map(networks: &[Cidr]) -> Result<Map<Self>, Errno> {
        let map = Map::prefixes(networks.len() as u32)?;
        networks.iter().try_for_each(|network| map.insert(&Self::network(network), 0))?;
        Ok(map)
    }
}

/// The program on an interface. It leaves when this is dropped or the process dies.
pub struct Steering {
    _attachment: OwnedFd,
    pub hook: Hook,
    table: Map<Key>,
    flows: Map<Peer>,
    sockets: Map<u32>,
    addresses: Vec<Cidr>,
}

impl Steering {
    /// Attaches at the earliest hook that is free and allowed. `mtu` is the most that the sockets take, and `mark` is
    /// what the pod's packets get if the hook is traffic control.
    pub fn attach(
        name: &str,
        index: u32,
        queues: u32,
        mtu: usize,
        mark: u32,
        options: &InterfaceOptions,
    ) -> Result<Self, Error> {
        let table = Map::hash(TABLE_ENTRIES).privileged_step("create a BPF map")?;
        let flows = Map::hash(FLOW_ENTRIES).privileged_step("create a BPF map")?;
        let sockets = Map::sockets(queues).privileged_step("create a map of AF_XDP sockets")?;
        let peers = (!options.allowed.is_empty()).then(|| Peer::map(&options.allowed));
        let peers = peers.transpose().privileged_step("create a map of the allowed peers")?;
        let parameters = Parameters {
            table: table.number(),
            flows: flows.number(),
            peers: peers.as_ref().map(Map::number),
            longest_datagram: (mtu - IPV4_HEADER_BYTES) as i32,
        };
        let xdp = |hooks| attach_xdp(index, &program::build(&parameters, Delivery::Redirect(sockets.number())), hooks);
        let attached = match options.mode {
            ModeChoice::Any | ModeChoice::Copy => xdp(&[Hook::Driver, Hook::Generic])?,
            ModeChoice::Generic => Some(xdp(&[Hook::Generic])?.ok_or_else(|| Error::ProgramAttached(name.into()))?),
            ModeChoice::Shared => None,
        };
        let (_attachment, hook) = match attached {
            Some(attached) => attached,
            None => attach_classifier(name, index, &program::build(&parameters, Delivery::Mark(mark)))?,
        };
        Ok(Self { _attachment, hook, table, flows, sockets, addresses: Vec::new() })
    }

    pub fn add_socket(&self, queue: u32, socket: BorrowedFd) -> Result<(), Error> {
        self.sockets.insert(&queue, socket.as_raw_fd() as u32).privileged_step("register an AF_XDP socket")
    }

    pub fn add_port(&self, protocol: Protocol, local: SocketAddr) -> Result<(), Error> {
        insert(&self.table, &Key::port(protocol, local), WHOLE)
    }

    pub fn narrow_port(&self, local: SocketAddr) -> Result<(), Error> {
        insert(&self.table, &Key::port(Protocol::Tcp, local), NARROWED)
    }

    pub fn add_flow(&self, flow: Flow) -> Result<(), Error> {
        insert(&self.flows, &Peer::flow(flow), 0)
    }

    pub fn remove_flow(&self, flow: Flow) -> Result<(), Error> {
        remove(&self.flows, &Peer::flow(flow))
    }

    pub fn remove_port(&self, protocol: Protocol, local: SocketAddr) -> Result<(), Error> {
        remove(&self.table, &Key::port(protocol, local))
    }

    /// Says which addresses the wildcards stand for.
    pub fn set_addresses(&mut self, addresses: &[Cidr]) -> Result<(), Error> {
        if self.addresses == addresses {
            return Ok(());
        }
        for old in self.addresses.iter().filter(|old| addresses.iter().all(|new| new.address != old.address)) {
            remove(&self.table, &Key::address(old.address))?;
        }
        for new in addresses {
            insert(
                &self.table,
                &Key::address(new.address),
                if new.address.is_ipv4() { 0xffff_u32.to_be() } else { 0 },
            )?;
        }
        self.addresses = addresses.to_vec();
        Ok(())
    }
}

fn insert<K: IntoBytes + Immutable>(map: &Map<K>, key: &K, value: u32) -> Result<(), Error> {
    match map.insert(key, value) {
        Err(Errno::TOOBIG) => Err(Error::TooManyPorts),
        other => other.privileged_step("add to the steering table"),
    }
}

fn remove<K: IntoBytes + Immutable>(map: &Map<K>, key: &K) -> Result<(), Error> {
    match map.remove(key) {
        Err(Errno::NOENT) => Ok(()),
        other => other.privileged_step("remove from the steering table"),
    }
}

/// Attaches at the first of `hooks` that takes the program, unless the interface has an XDP program already.
fn attach_xdp(index: u32, code: &[Instruction], hooks: &[Hook]) -> Result<Option<(OwnedFd, Hook)>, Error> {
    let program = bpf::load_xdp(code).privileged_step("load an XDP program")?;
    let mut failure = Errno::OPNOTSUPP;
    for &hook in hooks {
        match bpf::attach(&program, index, hook) {
            Ok(attachment) => return Ok(Some((attachment, hook))),
            Err(Errno::BUSY | Errno::EXIST) => return Ok(None),
            Err(errno) => failure = errno,
        }
    }
    Err(failure).privileged_step("attach an XDP program")
}

fn attach_classifier(name: &str, index: u32, code: &[Instruction]) -> Result<(OwnedFd, Hook), Error> {
    let program = bpf::load_classifier(code).privileged_step("load a traffic-control program")?;
    match bpf::attach(&program, index, Hook::TrafficControl) {
        Err(Errno::INVAL) => Err(Error::CannotShare(name.into())),
        other => Ok((other.privileged_step("attach a traffic-control program")?, Hook::TrafficControl)),
    }
}
