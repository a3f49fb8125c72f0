//! Frames for the tests to send.

use crate::network::{FAR_MAC, NEAR_MAC};
use std::net::{IpAddr, SocketAddr};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

pub fn at(host: &str, port: u16) -> SocketAddr {
    format!("{host}:{port}").parse().unwrap()
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u64 = bytes.chunks(2).map(|pair| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0))).sum();
    (!((sum - 1) % 0xffff + 1) as u16).to_be_bytes()
}

/// The Ethernet and IP headers before `length` bytes, on the way from near to far.
pub fn headers(from: IpAddr, to: IpAddr, protocol: u8, length: usize) -> Vec<u8> {
    let (kind, ip) = if from.is_ipv4() {
        let [high, low] = (20 + length as u16).to_be_bytes();
        let mut ip = [vec![0x45, 0, high, low, 0, 0, 0x40, 0, 64, protocol, 0, 0], octets(from), octets(to)].concat();
        let sum = checksum(&ip);
        ip[10..12].copy_from_slice(&sum);
        ([0x08, 0x00], ip)
    } else {
        let [high, low] = (length as u16).to_be_bytes();
        ([0x86, 0xdd], [vec![0x60, 0, 0, 0, high, low, protocol, 64], octets(from), octets(to)].concat())
    };
    [&FAR_MAC[..], &NEAR_MAC, &kind, &ip].concat()
}

fn frame(from: SocketAddr, to: SocketAddr, protocol: u8, rest: &[u8], checksum_offset: usize) -> Vec<u8> {
    let mut body = [&from.port().to_be_bytes()[..], &to.port().to_be_bytes(), rest].concat();
    let length = (body.len() as u16).to_be_bytes();
    let sum = checksum(&[&octets(from.ip())[..], &octets(to.ip()), &[0, protocol], &length, &body].concat());
    body[checksum_offset..][..2].copy_from_slice(&sum);
    [headers(from.ip(), to.ip(), protocol, body.len()), body].concat()
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    frame(from, to, UDP, &[&(8 + payload.len() as u16).to_be_bytes()[..], &[0, 0], payload].concat(), 6)
}

pub fn tcp(from: SocketAddr, to: SocketAddr, sequence: u32, ack: u32, flags: u8, payload: &[u8]) -> Vec<u8> {
    let fixed = [0x50, flags, 0xff, 0xff, 0, 0, 0, 0];
    frame(from, to, TCP, &[&sequence.to_be_bytes()[..], &ack.to_be_bytes(), &fixed, payload].concat(), 16)
}

/// What follows a frame's IP header.
pub fn transport(frame: &[u8]) -> &[u8] {
    &frame[if frame[12] == 0x08 { 34 } else { 54 }..]
}
