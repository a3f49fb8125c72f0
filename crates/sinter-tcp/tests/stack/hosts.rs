//! Two hosts on one link, and a link that keeps what it is given.

use sinter_tcp::*;
use smoltcp::wire::{IpAddress, IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, TcpPacket};
use std::net::{IpAddr, SocketAddr};

pub const MS: Micros = 1000;
pub const SECOND: Micros = 1000 * MS;

pub fn mac(host: u8) -> Mac {
    [2, 0, 0, 0, 0, host]
}

pub fn ip(host: u8, ipv6: bool) -> IpAddr {
    if ipv6 { [0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into()].into() } else { [192, 0, 2, host].into() }
}

pub fn end(host: u8, ipv6: bool, port: u16) -> SocketAddr {
    SocketAddr::new(ip(host, ipv6), port)
}

pub fn config(host: u8) -> Config {
    let addresses =
        vec![Prefix { address: ip(host, false), length: 24 }, Prefix { address: ip(host, true), length: 64 }];
    Config::new(Interface { mac: mac(host), mtu: 1500, addresses, routes: Vec::new() }, [host; 16])
}

/// The frames that a stack sent, with large segments cut up as a NIC would.
#[derive(Default)]
pub struct Tape {
    pub frames: Vec<Vec<u8>>,
    /// How many frames it takes before it is full.
    pub capacity: Option<usize>,
}

impl Link for Tape {
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), LinkFull> {
        if self.capacity.is_some_and(|capacity| self.frames.len() >= capacity) {
            return Err(LinkFull);
        }
        match frame.segmentation {
            None => self.frames.push(frame.parts.concat()),
            Some(how) => self.frames.extend(cut(&frame.parts.concat(), how)),
        }
        Ok(())
    }
}

fn cut(frame: &[u8], how: Segmentation) -> Vec<Vec<u8>> {
    let (headers, payload) = frame.split_at(how.payload_offset.into());
    let (transport, size) = (usize::from(how.transport_offset), usize::from(how.segment_size));
    let (source, destination) = addresses(frame);
    assert!(TcpPacket::new_unchecked(&frame[transport..]).verify_partial_checksum(&source, &destination));
    let piece = |(index, chunk): (usize, &[u8])| {
        let mut piece = [headers, chunk].concat();
        let length = piece.len() as u16;
        if how.ipv6 {
            Ipv6Packet::new_unchecked(&mut piece[14..]).set_payload_len(length - 54);
        } else {
            let mut ip = Ipv4Packet::new_unchecked(&mut piece[14..]);
            ip.set_total_len(length - 14);
            ip.fill_checksum();
        }
        let mut tcp = TcpPacket::new_unchecked(&mut piece[transport..]);
        tcp.set_seq_number(tcp.seq_number() + index * size);
        tcp.set_fin(tcp.fin() && (index + 1) * size >= payload.len());
        tcp.fill_checksum(&source, &destination);
        piece
    };
    payload.chunks(size).enumerate().map(piece).collect()
}

/// The source and destination of an IP frame.
pub fn addresses(frame: &[u8]) -> (IpAddress, IpAddress) {
    if frame[12] == 0x86 {
        let ip = Ipv6Packet::new_unchecked(&frame[14..]);
        (ip.src_addr().into(), ip.dst_addr().into())
    } else {
        let ip = Ipv4Packet::new_unchecked(&frame[14..]);
        (ip.src_addr().into(), ip.dst_addr().into())
    }
}

/// A frame from host 2's hardware address to host 1.
pub fn frame_to_us(source: IpAddr, protocol: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let ip = IpRepr::new(source.into(), ip(1, source.is_ipv6()).into(), protocol, payload.len(), 64);
    let kind = if source.is_ipv6() { [0x86, 0xdd] } else { [8, 0] };
    let mut frame = [&mac(1)[..], &mac(2), &kind, &vec![0; ip.header_len()], payload].concat();
    ip.emit(&mut frame[14..], &Default::default());
    frame
}

pub fn sent_by(stack: &mut Stack, now: Micros) -> Vec<Vec<u8>> {
    let mut tape = Tape::default();
    stack.transmit(now, &mut tape).unwrap();
    tape.frames
}

/// Passes frames between two stacks until both fall silent, and returns them all.
pub fn exchange(stacks: &mut [Stack; 2], now: Micros) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    loop {
        let before = all.len();
        for from in 0..2 {
            for frame in sent_by(&mut stacks[from], now) {
                stacks[1 - from].receive(now, &frame);
                all.push(frame);
            }
        }
        if all.len() == before {
            return all;
        }
    }
}

pub fn events(stack: &mut Stack) -> Vec<Event> {
    std::iter::from_fn(|| stack.next_event()).collect()
}

pub fn write(stack: &mut Stack, id: ConnectionId, mut data: &[u8]) -> Result<usize, Error> {
    stack.write(id, data.len(), false, |room| Ok(std::io::Read::read(&mut data, room).unwrap()))
}

pub fn read(stack: &mut Stack, id: ConnectionId, length: usize) -> Result<Vec<u8>, Error> {
    let mut data = Vec::new();
    stack.read(id, length, |run| Ok(std::io::Write::write(&mut data, run).unwrap())).map(|_| data)
}
