//! Sorting the frames that arrive.

use super::Stack;
use super::table::Holder;
use crate::wire::{Flags, Packet, Segment};
use crate::{Micros, Resolution};
use core::net::IpAddr;
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol};

/// What to do with a packet of a connection that this stack does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strays {
    Answer,
    Leave,
}

/// Why a packet was not used.
pub enum Unused {
    Rejected,
    Stray,
}

impl Stack {
    /// Takes an Ethernet frame. Whatever it holds, it costs bounded time and memory.
    pub fn receive(&mut self, now: Micros, frame: &[u8]) {
        self.take(now, frame, Strays::Answer);
    }

    /// Like [`receive`](Self::receive), but returns false and does nothing if the frame is about a TCP connection
    /// that this stack does not have.
    ///
    /// With one stack for each queue, a frame may come up on the wrong one. The owner then offers it to the others,
    /// and lets the first receive it if none wants it.
    pub fn offer(&mut self, now: Micros, frame: &[u8]) -> bool {
        self.take(now, frame, Strays::Leave)
    }

    fn take(&mut self, now: Micros, frame: &[u8], strays: Strays) -> bool {
        self.set_time(now);
        self.last_frame_at = self.shared.now;
        match self.receive_frame(frame, strays) {
            Ok(()) => {}
            Err(Unused::Rejected) => self.shared.counters.frames_rejected += 1,
            Err(Unused::Stray) => return false,
        }
        true
    }

    fn receive_frame(&mut self, frame: &[u8], strays: Strays) -> Result<(), Unused> {
        let frame = EthernetFrame::new_checked(frame).map_err(|_| Unused::Rejected)?;
        let own_resolution = self.config.resolution == Resolution::Own;
        let to_us = frame.dst_addr().0 == self.config.interface.mac;
        if !frame.src_addr().is_unicast() || !to_us && frame.dst_addr().is_unicast() {
            return Err(Unused::Rejected);
        }
        if frame.ethertype() == EthernetProtocol::Arp && own_resolution {
            return self.receive_arp(frame.payload()).ok_or(Unused::Rejected);
        }
        let packet = Packet::parse(&frame).ok_or(Unused::Rejected)?;
        if packet.protocol == IpProtocol::Icmpv6
            && own_resolution
            && self.receive_discovery(&packet).or_else(|| self.receive_query(&packet)).is_some()
        {
            return Ok(());
        }
        if !to_us || !self.config.interface.has(packet.envelope.destination) || !self.is_peer(packet.envelope.source) {
            return Err(Unused::Rejected);
        }
        if matches!(packet.protocol, IpProtocol::Tcp | IpProtocol::Udp) && !self.config.allows(packet.envelope.source) {
            self.shared.counters.peers_refused += 1;
            return Ok(());
        }
        let Some(fragment) = packet.fragment else { return self.receive_packet(&packet, strays) };
        match self.fragments.add(&packet, fragment, self.shared.now) {
            Some(payload) => self.receive_packet(&Packet { payload: &payload, ..packet }, Strays::Answer),
            None => Ok(()),
        }
    }

    /// Whether `address` can be that of one other host.
    pub(super) fn is_peer(&self, address: IpAddr) -> bool {
        let special = match address {
            IpAddr::V4(address) => address.is_broadcast(),
            IpAddr::V6(address) => address.to_ipv4_mapped().is_some(),
        };
        let anonymous = address.is_multicast() || address.is_unspecified() || address.is_loopback();
        !special && !anonymous && !self.config.interface.has(address)
    }

    fn receive_packet(&mut self, packet: &Packet, strays: Strays) -> Result<(), Unused> {
        match (packet.protocol, packet.envelope.source) {
            (IpProtocol::Tcp, _) => self.receive_tcp(packet, strays),
            (IpProtocol::Udp, _) => self.receive_udp(packet).ok_or(Unused::Rejected),
            (IpProtocol::Icmp, IpAddr::V4(_)) | (IpProtocol::Icmpv6, IpAddr::V6(_)) => {
                self.receive_icmp(packet, strays)
            }
            _ => Err(Unused::Rejected),
        }
    }

    fn receive_tcp(&mut self, packet: &Packet, strays: Strays) -> Result<(), Unused> {
        let segment = Segment::parse(packet, self.config.checksums).ok_or(Unused::Rejected)?;
        let Some(index) = self.find(&segment.flow) else {
            if strays == Strays::Leave {
                return Err(Unused::Stray);
            }
            self.receive_unmatched(&segment, packet.envelope.reversed(), None);
            return Ok(());
        };
        let (entry, header) = (&self.entries[index as usize], &segment.header);
        if header.has(Flags::SYN) && entry.connection.yields_to(header) {
            let sequence = self.succeed(index);
            self.receive_unmatched(&segment, packet.envelope.reversed(), Some(sequence));
        } else if let Holder::Handshake(listener) = entry.holder
            && self.listeners[listener.index()].is_full()
            && !header.has(Flags::RST)
        {
            // Our SYN will be repeated, and the peer will answer again.
            self.shared.counters.listen_overflows += 1;
        } else {
            self.with_index(index, |connection, shared| connection.receive(&segment, shared));
        }
        Ok(())
    }
}
