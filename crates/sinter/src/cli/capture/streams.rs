//! Makes up the TCP segments that would have carried a local connection.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use sinter_control::watch::Segment;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const TCP: u8 = 6;
/// Twice this stays inside a window that needs no scaling.
const SEGMENT_BYTES: usize = 32_000;
const WINDOW_BYTES: u16 = u16::MAX;

/// The connections that have been seen, by client and server.
#[derive(Default)]
pub struct Streams {
    open: HashMap<[SocketAddr; 2], [End; 2]>,
    /// Each connection starts at other numbers, so that one that reuses a port is not taken for a repeat.
    last_start: u32,
}

#[derive(Clone, Copy)]
struct End {
    address: SocketAddr,
    next: u32,
    unacknowledged: usize,
    finished: bool,
}

impl Streams {
    /// The Ethernet frames for one step.
    pub fn frames(&mut self, from: SocketAddr, to: SocketAddr, from_client: bool, segment: &Segment) -> Vec<Vec<u8>> {
        let [from, to] = [from, to].map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()));
        let key = if from_client { [from, to] } else { [to, from] };
        if *segment == Segment::Connect || (*segment != Segment::Finish && !self.open.contains_key(&key)) {
            self.last_start = self.last_start.wrapping_add(0x0100_0001);
            let end = |address| End { address, next: self.last_start, unacknowledged: 0, finished: false };
            self.open.insert(key, key.map(end));
        }
        let Some([client, server]) = self.open.get_mut(&key) else { return Vec::new() };
        let (sender, peer) = if from_client { (client, server) } else { (server, client) };
        let mut frames = Vec::new();
        match segment {
            Segment::Connect => {
                frames.extend([
                    send(sender, peer, SYN, &[]),
                    send(peer, sender, SYN | ACK, &[]),
                    send(sender, peer, ACK, &[]),
                ]);
            }
            Segment::Data(bytes) => {
                for piece in bytes.chunks(SEGMENT_BYTES) {
                    frames.push(send(sender, peer, PSH | ACK, piece));
                    frames.extend((sender.unacknowledged >= SEGMENT_BYTES).then(|| send(peer, sender, ACK, &[])));
                }
            }
            Segment::Finish if sender.finished => {}
            Segment::Finish => {
                frames.extend([send(sender, peer, FIN | ACK, &[]), send(peer, sender, ACK, &[])]);
                sender.finished = true;
                if peer.finished {
                    self.open.remove(&key);
                }
            }
        }
        frames
    }

    /// Leaves a hole in every stream, so that a reader does not join up the bytes around some that were dropped.
    pub fn mark_gap(&mut self) {
        self.open.values_mut().flatten().for_each(|end| end.next = end.next.wrapping_add(1));
    }
}

/// One segment, in its frame.
fn send(sender: &mut End, peer: &mut End, flags: u8, payload: &[u8]) -> Vec<u8> {
    let [high, low] = (SEGMENT_BYTES as u16).to_be_bytes();
    let options: &[u8] = if flags & SYN == 0 { &[] } else { &[2, 4, high, low] };
    let acknowledged = if flags & ACK == 0 { 0 } else { peer.next };
    let mut tcp = [
        &sender.address.port().to_be_bytes()[..],
        &peer.address.port().to_be_bytes(),
        &sender.next.to_be_bytes(),
        &acknowledged.to_be_bytes(),
        &[(5 + options.len() as u8 / 4) << 4, flags],
        &WINDOW_BYTES.to_be_bytes(),
        &[0; 4],
        options,
        payload,
    ]
    .concat();
    sender.next = sender.next.wrapping_add(payload.len() as u32 + u32::from(flags & (SYN | FIN) != 0));
    sender.unacknowledged += payload.len();
    peer.unacknowledged = 0;
    let (addresses, header) = ip_header(sender.address.ip(), peer.address.ip(), tcp.len() as u16);
    let sum = checksum(&[&addresses[..], &[0, TCP], &(tcp.len() as u16).to_be_bytes(), &tcp].concat());
    tcp[16..18].copy_from_slice(&sum);
    // Loopback has no hardware addresses.
    [&[0; 12][..], &header, &tcp].concat()
}

/// The two addresses, and the EtherType with the IP header.
fn ip_header(from: IpAddr, to: IpAddr, payload_bytes: u16) -> (Vec<u8>, Vec<u8>) {
    const HOPS: u8 = 64;
    if let (IpAddr::V4(from), IpAddr::V4(to)) = (from, to) {
        let addresses = [from.octets(), to.octets()].concat();
        let [high, low] = (20 + payload_bytes).to_be_bytes();
        let start = [0x45, 0, high, low, 0, 0, 0x40, 0, HOPS, TCP];
        let sum = checksum(&[&start[..], &addresses].concat());
        let header = [&[0x08, 0x00][..], &start, &sum, &addresses].concat();
        return (addresses, header);
    }
    let wide = |address| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    let addresses = [wide(from), wide(to)].concat();
    let header = [&[0x86, 0xdd, 0x60, 0, 0, 0][..], &payload_bytes.to_be_bytes(), &[TCP, HOPS], &addresses].concat();
    (addresses, header)
}

/// RFC 1071.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u64::from(u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]));
    let mut sum: u64 = bytes.chunks(2).map(word).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (!(sum as u16)).to_be_bytes()
}
