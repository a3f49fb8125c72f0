//! ICMP for both families: echo, and errors in both directions.

use super::input::{Strays, Unused};
use super::{Event, Stack};
use crate::wire::{Envelope, Flow, Packet};
use crate::{Error, MILLISECOND};
use core::net::IpAddr;
use smoltcp::wire::{IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet, checksum};

const HEADER_BYTES: usize = 8;
/// How much of a packet an error quotes: what keeps it within the smallest IPv4 MTU.
const QUOTED_BYTES: usize = 548;
/// Errors are dropped while this many events wait.
const MAX_EVENTS: usize = 4096;

enum Message {
    EchoRequest,
    TooBig(u16),
    Unreachable(Error),
}

impl Message {
    fn parse(header: &[u8; HEADER_BYTES], ipv6: bool) -> Option<Self> {
        let &[kind, code, _, _, rest @ ..] = header;
        Some(match (ipv6, kind, code) {
            (false, 8, 0) | (true, 128, 0) => Self::EchoRequest,
            (false, 3, 4) => Self::TooBig(u32::from_be_bytes(rest) as u16),
            (true, 2, _) => Self::TooBig(u32::from_be_bytes(rest).try_into().ok()?),
            (false, 3, 3) | (true, 1, 4) => Self::Unreachable(Error::Refused),
            (false, 3, 0 | 6 | 9 | 11) | (true, 1, 0) => Self::Unreachable(Error::NetworkUnreachable),
            (false, 3 | 11, _) | (true, 1 | 3, _) => Self::Unreachable(Error::HostUnreachable),
            _ => return None,
        })
    }
}

/// The start of a packet of ours that an error quotes.
struct Quote {
    protocol: IpProtocol,
    flow: Flow,
    /// Meaningful for TCP only.
    sequence: u32,
}

impl Quote {
    fn parse(bytes: &[u8], ipv6: bool) -> Option<Self> {
        let (protocol, local, remote, length): (_, IpAddr, IpAddr, _) = if ipv6 {
            let ip = Ipv6Packet::new_unchecked(bytes.get(..IPV6_HEADER_LEN)?);
            (ip.next_header(), ip.src_addr().into(), ip.dst_addr().into(), IPV6_HEADER_LEN)
        } else {
            let ip = Ipv4Packet::new_unchecked(bytes.get(..IPV4_HEADER_LEN)?);
            (ip.next_header(), ip.src_addr().into(), ip.dst_addr().into(), ip.header_len().into())
        };
        let &[a, b, c, d, sequence @ ..] = bytes.get(length..)?.first_chunk::<8>()?;
        let flow =
            Flow { local, remote, local_port: u16::from_be_bytes([a, b]), remote_port: u16::from_be_bytes([c, d]) };
        Some(Self { protocol, flow, sequence: u32::from_be_bytes(sequence) })
    }
}

/// The family's ICMP, and what its checksum covers besides a message of `length` bytes.
fn protocol_and_sum(envelope: &Envelope, length: usize) -> (IpProtocol, u16) {
    match envelope.source {
        IpAddr::V4(_) => (IpProtocol::Icmp, 0),
        IpAddr::V6(_) => (IpProtocol::Icmpv6, envelope.pseudo_sum(IpProtocol::Icmpv6, length)),
    }
}

impl Stack {
    pub(super) fn receive_icmp(&mut self, packet: &Packet, strays: Strays) -> Result<(), Unused> {
        let ipv6 = packet.envelope.source.is_ipv6();
        let (header, body) = packet.payload.split_first_chunk().ok_or(Unused::Rejected)?;
        let (_, pseudo) = protocol_and_sum(&packet.envelope, packet.payload.len());
        if checksum::combine(&[pseudo, checksum::data(packet.payload)]) != !0 {
            return Err(Unused::Rejected);
        }
        let message = Message::parse(header, ipv6).ok_or(Unused::Rejected)?;
        if let Message::EchoRequest = message {
            let mut header = *header;
            header[0] = if ipv6 { 129 } else { 0 };
            self.send_icmp(&packet.envelope.reversed(), header, body);
            return Ok(());
        }
        let Quote { protocol, flow, sequence } = Quote::parse(body, ipv6).ok_or(Unused::Rejected)?;
        match (protocol, self.find(&flow), message) {
            (IpProtocol::Tcp, None, _) if strays == Strays::Leave => return Err(Unused::Stray),
            (IpProtocol::Tcp, Some(index), Message::TooBig(mtu)) => {
                self.with_index(index, |connection, _| connection.receive_too_big(sequence, mtu));
            }
            (IpProtocol::Tcp, Some(index), Message::Unreachable(error)) => {
                self.with_index(index, |connection, shared| connection.receive_unreachable(sequence, error, shared));
            }
            (IpProtocol::Udp, _, Message::TooBig(mtu)) => self.udp.limit_mtu(&flow, mtu, self.shared.now),
            (IpProtocol::Udp, _, Message::Unreachable(error)) if self.events.len() < MAX_EVENTS => {
                let (local, remote) = (flow.local_end(), flow.remote_end());
                self.events.push_back(Event::DatagramError { local, remote, error });
            }
            _ => {}
        }
        Ok(())
    }

    fn send_icmp(&mut self, envelope: &Envelope, mut header: [u8; HEADER_BYTES], body: &[u8]) {
        let (protocol, pseudo) = protocol_and_sum(envelope, HEADER_BYTES + body.len());
        header[2..4].fill(0);
        let sum = !checksum::combine(&[pseudo, checksum::data(&header), checksum::data(body)]);
        header[2..4].copy_from_slice(&sum.to_be_bytes());
        let (mtu, id) = (self.config.interface.mtu, self.next_fragment_id());
        super::fragments::split(envelope, protocol, &header, body, mtu, id, |parts| self.shared.outbox.post(parts));
    }

    /// Says that nothing is bound to the packet's port, a thousand times a second at most.
    pub(super) fn send_port_unreachable(&mut self, packet: &Packet) {
        if self.shared.now >= self.icmp_quiet_until && packet.fragment.is_none() {
            self.icmp_quiet_until = self.shared.now + MILLISECOND;
            let (kind, code) = if packet.envelope.source.is_ipv6() { (1, 4) } else { (3, 3) };
            let quoted = &packet.whole[..packet.whole.len().min(QUOTED_BYTES)];
            self.send_icmp(&packet.envelope.reversed(), [kind, code, 0, 0, 0, 0, 0, 0], quoted);
        }
    }
}
