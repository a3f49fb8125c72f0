//! Ethernet, IPv4 and IPv6 headers.

use crate::{Checksums, Mac};
use core::net::IpAddr;
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol, IPV4_HEADER_LEN, IPV6_HEADER_LEN,
    IpProtocol, Ipv4Packet, Ipv6Packet, checksum,
};

const FRAGMENT_HEADER_BYTES: usize = 8;
/// The part of the traffic class that is ECN's. Both bits are set where a packet has met congestion.
pub const ECN_BITS: u8 = 0b11;

pub fn header_bytes(address: IpAddr) -> usize {
    if address.is_ipv4() { IPV4_HEADER_LEN } else { IPV6_HEADER_LEN }
}

/// The place of a packet's payload in a longer one.
#[derive(Clone, Copy)]
pub struct Fragment {
    pub id: u32,
    pub offset: usize,
    pub more: bool,
}

/// An IP packet that has arrived.
#[derive(Clone, Copy)]
pub struct Packet<'a> {
    pub envelope: Envelope,
    pub protocol: IpProtocol,
    pub fragment: Option<Fragment>,
    pub payload: &'a [u8],
    /// The packet from its IP header on, for quoting in ICMP errors.
    pub whole: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn parse(frame: &EthernetFrame<&'a [u8]>) -> Option<Self> {
        let macs = (frame.src_addr().0, frame.dst_addr().0);
        match frame.ethertype() {
            EthernetProtocol::Ipv4 => Self::parse_v4(macs, frame.payload()),
            EthernetProtocol::Ipv6 => Self::parse_v6(macs, frame.payload()),
            _ => None,
        }
    }

    fn parse_v4((source_mac, destination_mac): (Mac, Mac), whole: &'a [u8]) -> Option<Self> {
        let ip = Ipv4Packet::new_checked(whole).ok().filter(|ip| ip.version() == 4 && ip.verify_checksum())?;
        let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
        let (hop_limit, traffic_class) = (ip.hop_limit(), ip.dscp() << 2 | ip.ecn());
        let fragment = Fragment { id: ip.ident().into(), offset: ip.frag_offset().into(), more: ip.more_frags() };
        Some(Self {
            envelope: Envelope { source_mac, destination_mac, source, destination, hop_limit, traffic_class },
            protocol: ip.next_header(),
            fragment: (fragment.more || fragment.offset != 0).then_some(fragment),
            payload: ip.payload(),
            whole,
        })
    }

    fn parse_v6((source_mac, destination_mac): (Mac, Mac), whole: &'a [u8]) -> Option<Self> {
        let ip = Ipv6Packet::new_checked(whole).ok().filter(|ip| ip.version() == 6)?;
        let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
        let (hop_limit, traffic_class) = (ip.hop_limit(), ip.traffic_class());
        let (mut protocol, mut payload, mut fragment) = (ip.next_header(), ip.payload(), None);
        while matches!(protocol, IpProtocol::HopByHop | IpProtocol::Ipv6Opts) {
            let &[next, length] = payload.first_chunk()?;
            (protocol, payload) = (next.into(), payload.get(8 + 8 * usize::from(length)..)?);
        }
        if protocol == IpProtocol::Ipv6Frag {
            let (&[next, _, high, low, id @ ..], rest) = payload.split_first_chunk::<FRAGMENT_HEADER_BYTES>()?;
            let offset = usize::from(u16::from_be_bytes([high, low & !7]));
            fragment = Some(Fragment { id: u32::from_be_bytes(id), offset, more: low & 1 != 0 });
            (protocol, payload) = (next.into(), rest);
        }
        let envelope = Envelope { source_mac, destination_mac, source, destination, hop_limit, traffic_class };
        Some(Self { envelope, protocol, fragment, payload, whole })
    }

    /// Whether the payload, whose checksum field holds `field`, passes.
    pub fn has_good_checksum(&self, field: u16, accepted: Checksums) -> bool {
        let pseudo = self.envelope.pseudo_sum(self.protocol, self.payload.len());
        accepted == Checksums::MaybeUnfinished && field == pseudo
            || checksum::combine(&[pseudo, checksum::data(self.payload)]) == !0
    }
}

/// What the Ethernet and IP headers say of a packet's way. Both addresses are of one family.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub source_mac: Mac,
    pub destination_mac: Mac,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

impl Envelope {
    /// The way back.
    pub fn reversed(&self) -> Self {
        Self {
            source_mac: self.destination_mac,
            destination_mac: self.source_mac,
            source: self.destination,
            destination: self.source,
            hop_limit: 64,
            traffic_class: 0,
        }
    }

    pub fn pseudo_sum(&self, protocol: IpProtocol, length: usize) -> u16 {
        checksum::pseudo_header(&self.source.into(), &self.destination.into(), protocol, length as u32)
    }

    /// The most payload in a packet of `mtu` bytes: if it is whole, and if it is a fragment.
    pub fn room(&self, mtu: u16) -> (usize, usize) {
        let whole = usize::from(mtu).saturating_sub(header_bytes(self.source));
        let extra = if self.source.is_ipv4() { 0 } else { FRAGMENT_HEADER_BYTES };
        (whole, (whole.saturating_sub(extra) & !7).max(8))
    }

    /// The headers that go before `length` bytes of `protocol`.
    pub fn headers(&self, protocol: IpProtocol, length: usize, fragment: Option<Fragment>) -> Headers {
        let mut headers = Headers { bytes: [0; _], length: 0 };
        let mut ethernet = EthernetFrame::new_unchecked(headers.grow(ETHERNET_HEADER_LEN));
        ethernet.set_src_addr(EthernetAddress(self.source_mac));
        ethernet.set_dst_addr(EthernetAddress(self.destination_mac));
        ethernet.set_ethertype(if self.source.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 });
        if self.source.is_ipv4() {
            self.write_v4(&mut headers, protocol, length, fragment);
        } else {
            self.write_v6(&mut headers, protocol, length, fragment);
        }
        headers
    }

    fn write_v4(&self, headers: &mut Headers, protocol: IpProtocol, length: usize, fragment: Option<Fragment>) {
        let mut ip = Ipv4Packet::new_unchecked(headers.grow(IPV4_HEADER_LEN));
        ip.set_version(4);
        ip.set_header_len(IPV4_HEADER_LEN as u8);
        ip.set_dscp(self.traffic_class >> 2);
        ip.set_ecn(self.traffic_class & ECN_BITS);
        ip.set_total_len((IPV4_HEADER_LEN + length) as u16);
        ip.set_dont_frag(fragment.is_none());
        if let Some(Fragment { id, offset, more }) = fragment {
            ip.set_ident(id as u16);
            ip.set_frag_offset(offset as u16);
            ip.set_more_frags(more);
        }
        ip.set_hop_limit(self.hop_limit);
        ip.set_next_header(protocol);
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
        }
        ip.fill_checksum();
    }

    fn write_v6(&self, headers: &mut Headers, protocol: IpProtocol, length: usize, fragment: Option<Fragment>) {
        let mut ip = Ipv6Packet::new_unchecked(headers.grow(IPV6_HEADER_LEN));
        ip.set_version(6);
        ip.set_traffic_class(self.traffic_class);
        ip.set_payload_len((length + fragment.map_or(0, |_| FRAGMENT_HEADER_BYTES)) as u16);
        ip.set_next_header(fragment.map_or(protocol, |_| IpProtocol::Ipv6Frag));
        ip.set_hop_limit(self.hop_limit);
        if let (IpAddr::V6(source), IpAddr::V6(destination)) = (self.source, self.destination) {
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
        }
        if let Some(Fragment { id, offset, more }) = fragment {
            let header = headers.grow(FRAGMENT_HEADER_BYTES);
            header[0] = protocol.into();
            header[2..4].copy_from_slice(&(offset as u16 | u16::from(more)).to_be_bytes());
            header[4..].copy_from_slice(&id.to_be_bytes());
        }
    }
}

/// The headers of one frame, built front to back.
pub struct Headers {
    bytes: [u8; 128],
    length: usize,
}

impl Headers {
    /// Appends `count` zeros, to be filled in.
    pub fn grow(&mut self, count: usize) -> &mut [u8] {
        self.length += count;
        &mut self.bytes[self.length - count..self.length]
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}
