//! ARP (RFC 826) and neighbour discovery (RFC 4861), for a link with no kernel beside the stack.

use super::Stack;
use crate::Mac;
use crate::neighbour::Target;
use crate::wire::{Envelope, Packet};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr, Icmpv6Message, Icmpv6Packet, IpProtocol, NdiscNeighborFlags, NdiscRepr,
};

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// Discovery messages have this hop limit, which proves that no router passed them on.
const ON_LINK: u8 = 255;

impl Stack {
    pub(super) fn ask_for(&mut self, address: IpAddr) {
        match (self.config.interface.source_for(address), address) {
            (Some(IpAddr::V4(own)), IpAddr::V4(target)) => self.send_arp(ArpOperation::Request, own, target, None),
            (Some(IpAddr::V6(own)), IpAddr::V6(target_addr)) => {
                // A neighbour whose address is known is probed there (RFC 4861, 7.3.3).
                let (known, group) = (self.neighbours.mac(Target::Neighbour(address)), solicited_node(target_addr));
                let (to, mac) = known.map_or((group, group_mac(group)), |mac| (target_addr, mac));
                let lladdr = Some(EthernetAddress(self.config.interface.mac).into());
                self.send_discovery(NdiscRepr::NeighborSolicit { target_addr, lladdr }, own, to, mac);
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
        if self.is_worth_learning(sender.into(), mac, asks_us) {
            self.set_neighbour(self.shared.now, sender.into(), mac.0);
        }
        if asks_us && mac.is_unicast() {
            self.send_arp(ArpOperation::Reply, target, sender, Some(mac));
        }
        Some(())
    }

    /// The stack learns from a neighbour that asks for it, and from one that the cache has or wants.
    fn is_worth_learning(&self, address: IpAddr, mac: EthernetAddress, asks_us: bool) -> bool {
        mac.is_unicast()
            && self.is_peer(address)
            && (asks_us || self.neighbours.is_of_interest(Target::Neighbour(address)))
    }

    /// Takes a neighbour's word for its hardware address. Only an answer shows that it hears us (RFC 4861, 7.2.5).
    fn update_neighbour(&mut self, address: IpAddr, mac: Mac, flags: NdiscNeighborFlags) {
        let (target, now) = (Target::Neighbour(address), self.shared.now);
        let (cached, is_answer) = (self.neighbours.mac(target), flags.contains(NdiscNeighborFlags::SOLICITED));
        if cached.is_some_and(|cached| cached != mac) && !flags.contains(NdiscNeighborFlags::OVERRIDE) {
            self.neighbours.doubt(target, now);
        } else if is_answer {
            self.set_neighbour(now, address, mac);
        } else if cached != Some(mac) {
            self.set_neighbour(now, address, mac);
            self.neighbours.doubt(target, now);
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
        if let NdiscRepr::NeighborAdvert { lladdr, flags, .. } = NdiscRepr::parse(&icmp).ok()? {
            let stated = lladdr.and_then(|raw| Mac::try_from(raw.as_bytes()).ok());
            let mac = stated.or(self.neighbours.mac(Target::Neighbour(target_addr.into())))?;
            if flags.contains(NdiscNeighborFlags::SOLICITED) && destination.is_multicast() {
                return None;
            }
            if self.is_worth_learning(target_addr.into(), EthernetAddress(mac), false) {
                self.update_neighbour(target_addr.into(), mac, flags);
            }
        } else if self.config.interface.has(target_addr.into()) {
            if self.is_worth_learning(source.into(), sender_mac, true) {
                self.update_neighbour(source.into(), sender_mac.0, NdiscNeighborFlags::OVERRIDE);
            }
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

/// The group in which `address` is asked for (RFC 4291, 2.7.1).
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | address.to_bits() & 0xff_ffff)
}

/// The hardware address of a multicast group (RFC 2464).
pub fn group_mac(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}
