//! What the kernel knows of an interface: its state, addresses, routes and neighbours.
//!
//! Routes and neighbours are asked for one at a time, so the kernel's rules and source selection apply and its
//! tables may be of any size. Answers are cached until a notification puts them in doubt.

pub mod firewall;
mod netlink;
mod probe;
mod query;
pub mod sockets;

use crate::error::{Error, Step};
use crate::sys;
use crate::types::{Cidr, Event, Mac, Route};
use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use core::net::IpAddr;
use linux_raw_sys::netlink::{self as nl, rtnetlink_groups as group};
use netlink::Socket;
use query::{Interface, Neighbour};
use rustix::fd::BorrowedFd;
use rustix::io::Errno;

/// The most routes, and the most neighbours, that are cached.
const CACHE_ENTRIES: usize = 4096;

/// The most notifications that one call takes in.
const NOTIFICATION_BATCH: usize = 256;

const GROUPS: [group; 8] = [
    group::RTNLGRP_LINK,
    group::RTNLGRP_NEIGH,
    group::RTNLGRP_IPV4_IFADDR,
    group::RTNLGRP_IPV4_ROUTE,
    group::RTNLGRP_IPV4_RULE,
    group::RTNLGRP_IPV6_IFADDR,
    group::RTNLGRP_IPV6_ROUTE,
    group::RTNLGRP_IPV6_RULE,
];

/// The kernel's view of one interface.
pub struct Kernel {
    requests: Socket,
    notifications: Socket,
    name: String,
    pub interface: Interface,
    addresses: Vec<Cidr>,
    /// By source and destination.
    routes: BTreeMap<(Option<IpAddr>, IpAddr), Option<Route>>,
    neighbours: BTreeMap<IpAddr, Cached>,
}

#[derive(Clone, Copy)]
enum Cached {
    /// The kernel's answer; `None` while it is finding out.
    Answer(Option<Mac>),
    /// The entry has changed since. Its news is still wanted.
    Outdated,
}

impl Kernel {
    pub fn open(name: &str) -> Result<Self, Error> {
        let groups = GROUPS.iter().fold(0, |mask, &group| mask | 1 << (group as u32 - 1));
        let notifications = Socket::open(None, groups).step("listen to the kernel's network changes")?;
        let mut requests = Socket::open(None, 0).step("open a netlink socket")?;
        let interface = match Interface::by_name(&mut requests, name) {
            Err(Errno::NODEV) => return Err(Error::NoInterface(name.into())),
            other => other.step("look up the interface")?,
        };
        let addresses = interface.addresses(&mut requests).step("list the interface's addresses")?;
        let (routes, neighbours) = Default::default();
        Ok(Self { requests, notifications, name: name.into(), interface, addresses, routes, neighbours })
    }

    pub fn addresses(&self) -> &[Cidr] {
        &self.addresses
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.notifications.fd()
    }

    /// A number that no other link has: the inode of a socket that lasts as long as this one.
    pub fn unique_number(&self) -> Result<u32, Error> {
        Ok(rustix::fs::fstat(self.requests.fd()).step("identify a netlink socket")?.st_ino as u32)
    }

    pub fn receive_queues(&self) -> Result<u32, Error> {
        sys::receive_queues(self.requests.fd(), &self.name).step("count the interface's queues")
    }

    pub fn route(&mut self, source: Option<IpAddr>, destination: IpAddr) -> Result<Option<Route>, Error> {
        if let Some(&route) = self.routes.get(&(source, destination)) {
            return Ok(route);
        }
        let route = self.interface.route(&mut self.requests, source, destination).step("look up a route")?;
        remember(&mut self.routes, (source, destination), route);
        Ok(route)
    }

    pub fn neighbour(&mut self, address: IpAddr) -> Result<Option<Mac>, Error> {
        if let Some(&Cached::Answer(mac)) = self.neighbours.get(&address) {
            return Ok(mac);
        }
        let mac = self.interface.resolve(&mut self.requests, address).privileged_step("resolve a neighbour")?;
        remember(&mut self.neighbours, address, Cached::Answer(mac));
        Ok(mac)
    }

    /// Takes in notifications.
    pub fn service(&mut self) -> Result<Vec<Event>, Error> {
        let mut events = Vec::new();
        let mut changed = false;
        for _ in 0..NOTIFICATION_BATCH {
            let messages = match self.notifications.read() {
                Err(Errno::AGAIN) => break,
                Err(Errno::NOBUFS) => {
                    changed = true;
                    continue;
                }
                other => other.step("read the kernel's network changes")?,
            };
            for message in messages {
                if !(nl::RTM_NEWNEIGH as u32..=nl::RTM_GETNEIGH as u32).contains(&message.kind) {
                    changed = true;
                } else if let Some(entry) = Neighbour::parse(&message)
                    && entry.index == self.interface.index
                    && let Some(cached) = self.neighbours.get_mut(&entry.address)
                {
                    *cached = Cached::Outdated;
                    if message.kind == nl::RTM_NEWNEIGH as u32 && (entry.mac.is_some() || entry.has_failed()) {
                        events.push(Event::Neighbour(entry.address, entry.mac));
                    }
                }
            }
        }
        if changed {
            self.refresh(&mut events)?;
        }
        Ok(events)
    }

    fn refresh(&mut self, events: &mut Vec<Event>) -> Result<(), Error> {
        self.routes.clear();
        self.neighbours.values_mut().for_each(|cached| *cached = Cached::Outdated);
        let old = self.interface;
        let (interface, reason) = match Interface::by_index(&mut self.requests, old.index) {
            Err(Errno::NODEV) => (Interface { has_carrier: false, ..old }, "the interface is gone"),
            other => (other.step("look up the interface")?, "the interface is down or has no carrier"),
        };
        self.interface = interface;
        self.addresses = interface.addresses(&mut self.requests).step("list the interface's addresses")?;
        events.push(Event::Changed);
        if interface.has_carrier != old.has_carrier {
            events.push(if interface.has_carrier { Event::Up } else { Event::Down(reason.into()) });
        }
        Ok(())
    }
}

fn remember<K: Ord, T>(cache: &mut BTreeMap<K, T>, key: K, value: T) {
    if cache.len() >= CACHE_ENTRIES {
        cache.pop_first();
    }
    cache.insert(key, value);
}
