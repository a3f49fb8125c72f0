//! UDP. The stack knows which ports are bound; the queues of datagrams are the owner's.

use super::{Event, Stack, bindings, fragments, plain};
use crate::secret::Secret;
use crate::wire::{ECN_BITS, Envelope, Flow, Packet};
use crate::{Error, Map, Micros, NextHop, Options, SECOND};
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use smoltcp::wire::{IpProtocol, UDP_HEADER_LEN, UdpPacket, checksum};

/// The most bytes of datagrams that wait among the events, each counted with its overhead.
const MAX_WAITING: usize = 4 << 20;
const MAX_PATHS: usize = 1024;
/// How long a path's smaller MTU is believed (RFC 1191, 6.3).
const PATH_LIFETIME: Micros = 600 * SECOND;

/// A datagram that has arrived.
#[derive(Debug, PartialEq, Eq)]
pub struct Datagram {
    /// The address that it was sent to.
    pub local: SocketAddr,
    /// Its sender.
    pub remote: SocketAddr,
    /// Its content.
    pub payload: Vec<u8>,
}

pub struct Ports {
    bound: Map<SocketAddr, ()>,
    /// MTUs that ICMP has reported, each with the time at which it lapses.
    paths: Map<IpAddr, (u16, Micros)>,
    waiting: usize,
    sent: u64,
}

impl Ports {
    pub fn new(secret: &Secret) -> Self {
        Self { bound: secret.map(), paths: secret.map(), waiting: 0, sent: 0 }
    }

    fn is_bound(&self, local: SocketAddr) -> bool {
        bindings(local).iter().any(|address| self.bound.contains_key(address))
    }

    pub fn taken(&mut self, datagram: &Datagram) {
        self.waiting -= size_of::<Event>() + datagram.payload.len();
    }

    pub fn limit_mtu(&mut self, flow: &Flow, mtu: u16, now: Micros) {
        if self.paths.len() >= MAX_PATHS {
            self.paths.clear();
        }
        if self.is_bound(flow.local_end()) {
            self.paths.insert(flow.remote, (mtu.max(flow.smallest_mtu()), now + PATH_LIFETIME));
        }
    }
}

impl Stack {
    /// Takes datagrams for `address`. An unspecified IP address stands for all of its own family.
    pub fn bind_udp(&mut self, address: SocketAddr) -> Result<(), Error> {
        self.udp.bound.try_insert(plain(address), ()).map(|_| ()).map_err(|_| Error::AddressInUse)
    }

    /// Undoes [`bind_udp`](Self::bind_udp).
    pub fn unbind_udp(&mut self, address: SocketAddr) {
        self.udp.bound.remove(&plain(address));
    }

    /// Queues a datagram, in fragments if it is long. Of the options, the hop limit and traffic class count.
    pub fn send_datagram(
        &mut self,
        local: SocketAddr,
        remote: SocketAddr,
        payload: &[u8],
        options: &Options,
    ) -> Result<(), Error> {
        let (flow, now, length) = (Flow::new(local, remote), self.shared.now, UDP_HEADER_LEN + payload.len());
        let Options { hop_limit, traffic_class, .. } = *options;
        let envelope = Envelope { hop_limit, traffic_class: traffic_class & !ECN_BITS, ..self.envelope_for(&flow)? };
        if length > fragments::max_payload(flow.local) {
            return Err(Error::TooLong);
        }
        // Twice the length leaves room for the headers of any number of fragments.
        if self.shared.outbox.room() < 2 * length + 128 {
            return Err(Error::NoBuffers);
        }
        let header = udp_header(&envelope, &flow, payload);
        let target = self.target_for(&flow).ok_or(Error::NetworkUnreachable)?;
        if let Some(NextHop { mac: Some(destination_mac), mtu }) = self.neighbours.get(target, now) {
            self.post_datagram(&Envelope { destination_mac, ..envelope }, &header, payload, mtu);
        } else {
            let waiting = self.neighbours.search(target, now).ok_or(Error::NoBuffers)?;
            self.shared.counters.no_neighbour += u64::from(!waiting.hold(envelope, header, payload));
        }
        Ok(())
    }

    /// Queues a datagram on a route that has `mtu`.
    pub(super) fn post_datagram(
        &mut self,
        envelope: &Envelope,
        header: &[u8; UDP_HEADER_LEN],
        payload: &[u8],
        mtu: u16,
    ) {
        let path = self.udp.paths.get(&envelope.destination).filter(|&&(_, lapses_at)| self.shared.now < lapses_at);
        let mtu = mtu.min(self.config.interface.mtu).min(path.map_or(u16::MAX, |&(mtu, _)| mtu));
        let id = self.next_fragment_id();
        fragments::split(envelope, IpProtocol::Udp, header, payload, mtu, id, |parts| self.shared.outbox.post(parts));
    }

    pub(super) fn next_fragment_id(&mut self) -> u32 {
        self.udp.sent += 1;
        self.secret.fragment_id(self.udp.sent)
    }

    pub(super) fn receive_udp(&mut self, packet: &Packet) -> Option<()> {
        let udp = UdpPacket::new_checked(packet.payload).ok()?;
        let trimmed = Packet { payload: &packet.payload[..udp.len().into()], ..*packet };
        let checked = udp.checksum() != 0 && trimmed.has_good_checksum(udp.checksum(), self.config.checksums);
        if !(checked || udp.checksum() == 0 && packet.envelope.source.is_ipv4()) {
            return None;
        }
        let local = SocketAddr::new(packet.envelope.destination, udp.dst_port());
        let remote = SocketAddr::new(packet.envelope.source, udp.src_port());
        if !self.udp.is_bound(local) {
            self.send_port_unreachable(packet);
        } else if self.udp.waiting < MAX_WAITING {
            self.udp.waiting += size_of::<Event>() + udp.payload().len();
            self.events.push_back(Event::Datagram(Datagram { local, remote, payload: udp.payload().to_vec() }));
        } else {
            self.shared.counters.datagram_overflows += 1;
        }
        Some(())
    }
}

fn udp_header(envelope: &Envelope, flow: &Flow, payload: &[u8]) -> [u8; UDP_HEADER_LEN] {
    let length = UDP_HEADER_LEN + payload.len();
    let mut udp = UdpPacket::new_unchecked([0; UDP_HEADER_LEN]);
    udp.set_src_port(flow.local_port);
    udp.set_dst_port(flow.remote_port);
    udp.set_len(length as u16);
    let sums = [envelope.pseudo_sum(IpProtocol::Udp, length), checksum::data(udp.as_ref()), checksum::data(payload)];
    // Zero would mean that there is no checksum.
    udp.set_checksum(Some(!checksum::combine(&sums)).filter(|&sum| sum != 0).unwrap_or(!0));
    udp.into_inner()
}
