//! Finding the next hop and its MTU: by the stack's own routes and neighbours, or from the owner.

use super::{Event, Stack};
use crate::neighbour::{Step, Target};
use crate::wire::{Envelope, Flow};
use crate::{Error, Mac, Micros, NextHop, Path, Resolution, State};
use core::net::IpAddr;

/// Below this, no TCP segment fits with its options.
const SMALLEST_MTU: u16 = 128;

impl Stack {
    /// Records a neighbour's hardware address, and sends on what waited for it.
    pub fn set_neighbour(&mut self, now: Micros, address: IpAddr, mac: Mac) {
        self.learn(now, Target::Neighbour(address), NextHop { mac: Some(mac), mtu: u16::MAX });
    }

    /// Answers an [`Event::Route`], or corrects an earlier answer. Connections that are being accepted wait for the
    /// MTU, so the owner answers at once even if it has no hardware address yet.
    pub fn set_route(&mut self, now: Micros, path: Path, hop: NextHop) {
        self.learn(now, Target::Path(path), NextHop { mtu: hop.mtu.max(SMALLEST_MTU), ..hop });
    }

    fn learn(&mut self, now: Micros, target: Target, hop: NextHop) {
        self.set_time(now);
        let waiting = self.neighbours.learn(target, hop, self.shared.now);
        if let Some(destination_mac) = hop.mac {
            for (envelope, header, payload) in waiting.datagrams {
                self.post_datagram(&Envelope { destination_mac, ..envelope }, &header, &payload, hop.mtu);
            }
        }
        for id in waiting.connections {
            if self.exists(id) {
                self.settle(id.index);
            }
        }
    }

    /// What has to be known in order to send packets of `flow`, if there is a route.
    pub(super) fn target_for(&self, flow: &Flow) -> Option<Target> {
        match self.config.resolution {
            Resolution::Own => self.config.interface.next_hop(flow.remote).map(Target::Neighbour),
            Resolution::Delegated => Some(Target::Path(Path { source: flow.local, destination: flow.remote })),
        }
    }

    /// The headers for packets of `flow`, but for the next hop's hardware address.
    pub(super) fn envelope_for(&self, flow: &Flow) -> Result<Envelope, Error> {
        let interface = &self.config.interface;
        if !interface.has(flow.local) || flow.local.is_ipv4() != flow.remote.is_ipv4() {
            return Err(Error::AddressNotAvailable);
        }
        if !self.is_peer(flow.remote) || self.target_for(flow).is_none() {
            return Err(Error::NetworkUnreachable);
        }
        let (source, destination) = (flow.local, flow.remote);
        Ok(Envelope {
            source_mac: interface.mac,
            destination_mac: [0; 6],
            source,
            destination,
            hop_limit: 64,
            traffic_class: 0,
        })
    }

    /// The version for a connection that has a way to its peer, but should look whether the tables know a better.
    pub(super) fn outdated_version(&self) -> u32 {
        self.neighbours.version.wrapping_sub(1)
    }

    /// Looks up the connection's next hop, and returns whether it can send.
    ///
    /// While no hardware address is known, an accepted connection sends to where its SYN came from.
    pub(super) fn resolve(&mut self, index: u32) -> bool {
        let (id, now) = (self.id_of(index), self.shared.now);
        let target = self.target_for(&self.entries[index as usize].connection.flow);
        let (entry, interface) = (&mut self.entries[index as usize], &self.config.interface);
        let hop = target.and_then(|target| self.neighbours.get(target, now));
        let mac = hop.and_then(|hop| hop.mac);
        let lacks_mac = mac.is_none() && entry.resolved_at.is_none();
        // A SYN announces a segment size. Later the connection keeps its MTU, so more peers than the cache holds cost nothing.
        let lacks_mtu =
            hop.is_none() && self.config.resolution == Resolution::Delegated && entry.connection.state.is_opening();
        if lacks_mac || lacks_mtu {
            match target.and_then(|target| self.neighbours.search(target, now)) {
                Some(waiting) => {
                    if waiting.connections.last() != Some(&id) {
                        waiting.connections.push(id);
                    }
                    return false;
                }
                None if lacks_mac => {
                    self.with_index(index, |it, shared| it.terminate(Some(Error::HostUnreachable), shared));
                    return false;
                }
                None => {}
            }
        }
        entry.connection.next_hop_mac = mac.unwrap_or(entry.connection.next_hop_mac);
        entry.connection.own_mac = interface.mac;
        entry.connection.limit_mtu(hop.map_or(interface.mtu, |hop| hop.mtu.min(interface.mtu)));
        entry.resolved_at = Some(self.neighbours.version);
        true
    }

    pub(super) fn run_searches(&mut self) {
        while let Some(step) = self.neighbours.next_step(self.shared.now) {
            match step {
                Step::Ask(Target::Neighbour(address)) => self.ask_for(address),
                Step::Ask(Target::Path(path)) => self.events.push_back(Event::Route(path)),
                Step::GiveUp(waiting) => {
                    self.shared.counters.no_neighbour += waiting.datagrams.len() as u64;
                    waiting.connections.into_iter().for_each(|id| self.give_up(id));
                }
            }
        }
    }

    /// Ends a connection whose search has failed, unless it has a way to its peer. One that is being accepted has.
    fn give_up(&mut self, id: super::ConnectionId) {
        if self.exists(id) {
            let entry = &mut self.entries[id.index()];
            if entry.connection.state == State::SynSent {
                entry.connection.terminate(Some(Error::HostUnreachable), &mut self.shared);
            } else if entry.resolved_at.is_some() {
                entry.resolved_at = Some(self.neighbours.version);
            }
            self.settle(id.index);
        }
    }
}
