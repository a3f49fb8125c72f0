//! The attached program and the table that tells it which packets are the pod's.

use super::bpf::{self, Hook, Map};
use super::program;
use crate::error::{Error, Step};
use crate::types::{Cidr, Protocol};
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use rustix::fd::{AsRawFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

/// Room for all of Linux's default range of ephemeral ports, and for listeners.
const TABLE_ENTRIES: u32 = 32768;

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

/// The program on an interface. It leaves when this is dropped or the process dies.
pub struct Steering {
    _attachment: OwnedFd,
    pub hook: Hook,
    table: Map<Key>,
    sockets: Map<u32>,
    addresses: Vec<Cidr>,
}

impl Steering {
    /// Attaches in the driver if that can be done, else above it.
    pub fn attach(name: &str, index: u32, queues: u32) -> Result<Self, Error> {
        let table = Map::hash(TABLE_ENTRIES).privileged_step("create a BPF map")?;
        let sockets = Map::sockets(queues).privileged_step("create a map of AF_XDP sockets")?;
        let program = program::build(table.number(), sockets.number());
        let program = bpf::load(&program).privileged_step("load an XDP program")?;
        let attach = |hook| bpf::attach(&program, index, hook).map(|attachment| (attachment, hook));
        let attached = match attach(Hook::Driver) {
            Err(errno) if !matches!(errno, Errno::BUSY | Errno::EXIST) => attach(Hook::Generic),
            other => other,
        };
        let (_attachment, hook) = match attached {
            Err(Errno::BUSY | Errno::EXIST) => return Err(Error::ProgramAttached(name.into())),
            other => other.privileged_step("attach an XDP program")?,
        };
        Ok(Self { _attachment, hook, table, sockets, addresses: Vec::new() })
    }

    pub fn add_socket(&self, queue: u32, socket: BorrowedFd) -> Result<(), Error> {
        self.sockets.insert(&queue, socket.as_raw_fd() as u32).privileged_step("register an AF_XDP socket")
    }

    pub fn add_port(&self, protocol: Protocol, local: SocketAddr) -> Result<(), Error> {
        self.insert(&Key::port(protocol, local), 0)
    }

    pub fn remove_port(&self, protocol: Protocol, local: SocketAddr) -> Result<(), Error> {
        self.remove(&Key::port(protocol, local))
    }

    /// Says which addresses the wildcards stand for.
    pub fn set_addresses(&mut self, addresses: &[Cidr]) -> Result<(), Error> {
        if self.addresses == addresses {
            return Ok(());
        }
        for old in self.addresses.iter().filter(|old| addresses.iter().all(|new| new.address != old.address)) {
            self.remove(&Key::address(old.address))?;
        }
        for new in addresses {
            self.insert(&Key::address(new.address), if new.address.is_ipv4() { 0xffff_u32.to_be() } else { 0 })?;
        }
        self.addresses = addresses.to_vec();
        Ok(())
    }

    fn insert(&self, key: &Key, value: u32) -> Result<(), Error> {
        match self.table.insert(key, value) {
            Err(Errno::TOOBIG) => Err(Error::TooManyPorts),
            other => other.privileged_step("add to the steering table"),
        }
    }

    fn remove(&self, key: &Key) -> Result<(), Error> {
        match self.table.remove(key) {
            Err(Errno::NOENT) => Ok(()),
            other => other.privileged_step("remove from the steering table"),
        }
    }
}
