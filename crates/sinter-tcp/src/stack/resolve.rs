//! Finding the next hop: routes, ARP (RFC 826) and neighbour discovery (RFC 4861).

use super::{Event, Stack};
use crate::neighbour::Step;
use crate::wire::{Envelope, Flow, Packet};
use crate::{Error, Mac, Micros, Resolution, State};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr, Icmpv6Message, Icmpv6Packet, IpProtocol, NdiscNeighborFlags, NdiscRepr,
};

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// Discovery messages have this hop limit, which proves that no router passed them on.
const ON_LINK: u8 = 255;

impl Stack {
    /// Records a neighbour's hardware address, and sends on what waited for it.
    pub fn set_neighbour(&mut self, now: Micros, address: IpAddr, mac: Mac) {
        self.set_time(now);
        let Some(search) = self.neighbours.learn(address, mac, self.shared.now) else { return };
        for frame in search.frames {
            self.shared.outbox.post([&mac, &frame[mac.len()..], &[]]);
        }
        for id in search.connections {
            // Nothing is to be done for one that has been closed meanwhile.
            let _ = self.with(id, |_, _| ());
        }
    }

    /// The headers for packets of `flow`, but for the next hop's hardware address.
    pub(super) fn envelope_for(&self, flow: &Flow) -> Result<Envelope, Error> {
        let interface = &self.config.interface;
        if !interface.has(flow.local) || flow.local.is_ipv4() != flow.remote.is_ipv4() {
            return Err(Error::AddressNotAvailable);
        }
        if !self.is_peer(flow.remote) || interface.next_hop(flow.remote).is_none() {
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
    /// While the tables have no answer, an accepted connection sends to where its SYN came from.
    pub(super) fn resolve(&mut self, index: u32) -> bool {
        let (id, now) = (self.id_of(index), self.shared.now);
        let (entry, interface) = (&mut self.entries[index as usize], &self.config.interface);
        let next_hop = interface.next_hop(entry.connection.flow.remote);
        if let Some(mac) = next_hop.and_then(|address| self.neighbours.get(address, now)) {
            entry.connection.next_hop_mac = mac;
        } else if entry.resolved_at.is_none() {
            match next_hop.and_then(|address| self.neighbours.search(address, now)) {
                Some(search) if search.connections.last() == Some(&id) => {}
                Some(search) => search.connections.push(id),
                None => self.with_index(index, |it, shared| it.terminate(Some(Error::HostUnreachable), shared)),
            }
            return false;
        }
        entry.connection.own_mac = interface.mac;
        entry.connection.limit_mtu(interface.mtu);
        entry.resolved_at = Some(self.neighbours.version);
        true
    }

    pub(super) fn run_searches(&mut self) {
        while let Some(step) = self.neighbours.next_step(self.shared.now) {
            match step {
                Step::Ask(address) if self.config.resolution == Resolution::Own => self.ask_for(address),
                Step::Ask(address) => self.events.push_back(Event::Neighbour(address)),
                Step::GiveUp(search) => search.connections.into_iter().for_each(|id| {
                    let _ = self.with(id, |connection, shared| {
                        if connection.state == State::SynSent {
                            connection.terminate(Some(Error::HostUnreachable), shared);
                        }
                    });
                }),
            }
        }
    }

    fn ask_for(&mut self, address: IpAddr) {
        match (self.config.interface.source_for(address), address) {
            (Some(IpAddr::V4(own)), IpAddr::V4(target)) => self.send_arp(ArpOperation::Request, own, target, None),
            (Some(IpAddr::V6(own)), IpAddr::V6(target_addr)) => {
                let group = Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | target_addr.to_bits() & 0xff_ffff);
                let lladdr = Some(EthernetAddress(self.config.interface.mac).into());
                self.send_discovery(NdiscRepr::NeighborSolicit { target_addr, lladdr }, own, group, group_mac(group));
            }
            _ => {}
        }
    }

    fn send_arp(&mut self, operation: ArpOperation, own: Ipv4Addr, target: Ipv4Addr, to: Option<EthernetAddress>) {
        let src_addr = EthernetAddress(self.config.interface.mac);
        let dst_addr = to.unwrap_or(EthernetAddress::BROADCAST);
        let mut bytes = [0; ETHERNET_HEADER_LEN + 28];
        let mut frame = EthernetFrame::new_unchecked(&mut bytes[..]);
        EthernetRepr { src_addr, dst_addr, ethertype: EthernetProtocol::Arp }.emit(&mut frame);
        let arp = ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: src_addr,
            source_protocol_addr: own,
            target_hardware_addr: to.unwrap_or(EthernetAddress([0; 6])),
            target_protocol_addr: target,
        };
        arp.emit(&mut ArpPacket::new_unchecked(frame.payload_mut()));
        self.shared.outbox.post([&bytes, &[], &[]]);
    }

    pub(super) fn receive_arp(&mut self, bytes: &[u8]) -> Option<()> {
        let ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: mac,
            source_protocol_addr: sender,
            target_protocol_addr: target,
            ..
        } = ArpRepr::parse(&ArpPacket::new_checked(bytes).ok()?).ok()?
        else {
            return None;
        };
        let asks_us = operation == ArpOperation::Request && self.config.interface.has(target.into());
        self.overhear(sender.into(), mac, asks_us);
        if asks_us && mac.is_unicast() {
            self.send_arp(ArpOperation::Reply, target, sender, Some(mac));
        }
        Some(())
    }

    /// Learns from a neighbour that asks for us, or one that the cache has or wants.
    fn overhear(&mut self, address: IpAddr, mac: EthernetAddress, asks_us: bool) {
        if mac.is_unicast() && self.is_peer(address) && (asks_us || self.neighbours.is_of_interest(address)) {
            self.set_neighbour(self.shared.now, address, mac.0);
        }
    }

    fn send_discovery(&mut self, message: NdiscRepr, from: Ipv6Addr, to: Ipv6Addr, destination_mac: Mac) {
        let (source_mac, source, destination) = (self.config.interface.mac, from.into(), to.into());
        let envelope =
            Envelope { source_mac, destination_mac, source, destination, hop_limit: ON_LINK, traffic_class: 0 };
        let mut headers = envelope.headers(IpProtocol::Icmpv6, message.buffer_len(), None);
        let mut icmp = Icmpv6Packet::new_unchecked(headers.grow(message.buffer_len()));
        message.emit(&mut icmp);
        icmp.fill_checksum(&from, &to);
        self.shared.outbox.post([headers.bytes(), &[], &[]]);
    }

    /// Takes the packet if it is a neighbour solicitation or advertisement.
    pub(super) fn receive_discovery(&mut self, packet: &Packet) -> Option<()> {
        let envelope = &packet.envelope;
        let (IpAddr::V6(source), IpAddr::V6(destination)) = (envelope.source, envelope.destination) else {
            return None;
        };
        let icmp = Icmpv6Packet::new_checked(packet.payload).ok()?;
        let wanted = matches!(icmp.msg_type(), Icmpv6Message::NeighborSolicit | Icmpv6Message::NeighborAdvert);
        let genuine = envelope.hop_limit == ON_LINK && packet.fragment.is_none() && icmp.msg_code() == 0;
        if !wanted || !genuine || !icmp.verify_checksum(&source, &destination) {
            return None;
        }
        let (target_addr, sender_mac) = (icmp.target_addr(), EthernetAddress(envelope.source_mac));
        if let NdiscRepr::NeighborAdvert { lladdr, .. } = NdiscRepr::parse(&icmp).ok()? {
            let stated = lladdr.and_then(|raw| Mac::try_from(raw.as_bytes()).ok());
            self.overhear(target_addr.into(), stated.map_or(sender_mac, EthernetAddress), false);
        } else if self.config.interface.has(target_addr.into()) {
            self.overhear(source.into(), sender_mac, true);
            // A host that is checking whether the address is free has none to be answered at.
            let solicited = !source.is_unspecified();
            let (to, mac) = if solicited { (source, sender_mac.0) } else { (ALL_NODES, group_mac(ALL_NODES)) };
            let mut flags = NdiscNeighborFlags::OVERRIDE;
            flags.set(NdiscNeighborFlags::SOLICITED, solicited);
            let lladdr = Some(EthernetAddress(self.config.interface.mac).into());
            self.send_discovery(NdiscRepr::NeighborAdvert { flags, target_addr, lladdr }, target_addr, to, mac);
        }
        Some(())
    }
}

/// The hardware address of a multicast group (RFC 2464).
fn group_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}
