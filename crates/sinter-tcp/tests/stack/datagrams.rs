//! UDP, fragments, echo, and the search for neighbours.

use crate::hosts::*;
use sinter_tcp::*;
use smoltcp::wire::{Icmpv4Packet, Icmpv6Packet, IpAddress, IpProtocol};

fn pair() -> [Stack; 2] {
    [Stack::new(config(1)), Stack::new(config(2))]
}

#[test]
fn datagrams_of_every_size_arrive_after_the_neighbour_is_found() {
    for (ipv6, size) in [(false, 0), (false, 1472), (false, 1473), (false, 65507), (true, 1), (true, 65527)] {
        let (mut stacks, remote, local) = (pair(), end(1, ipv6, 999), end(2, ipv6, 53));
        let payload: Vec<u8> = (0..size).map(|n| (n % 251) as u8).collect();
        stacks[1].bind_udp(local).unwrap();
        stacks[0].send_datagram(remote, local, &payload, &Options::default()).unwrap();
        assert!(exchange(&mut stacks, 0).iter().all(|frame| frame.len() <= 1514));
        assert_eq!(events(&mut stacks[1]), [Event::Datagram(Datagram { local, remote, payload })]);
    }
}

#[test]
fn an_unbound_port_is_reported_to_the_sender() {
    for ipv6 in [false, true] {
        let (mut stacks, local, remote) = (pair(), end(1, ipv6, 999), end(2, ipv6, 53));
        stacks[0].send_datagram(local, remote, b"x", &Options::default()).unwrap();
        exchange(&mut stacks, 0);
        assert_eq!(events(&mut stacks[0]), [Event::DatagramError { local, remote, error: Error::Refused }]);
    }
}

#[test]
fn what_cannot_be_sent_says_why() {
    let send = |local, remote, size| pair()[0].send_datagram(local, remote, &vec![0; size], &Options::default());
    let (local, remote) = (end(1, false, 1), end(2, false, 1));
    assert_eq!(send(local, remote, 65508), Err(Error::TooLong));
    assert_eq!(send(remote, remote, 1), Err(Error::AddressNotAvailable));
    assert_eq!(send(local, "10.0.0.1:1".parse().unwrap(), 1), Err(Error::NetworkUnreachable));
}

#[test]
fn echo_requests_are_answered() {
    let mut stack = Stack::new(config(1));
    let mut request = *b"\x08\0\0\0\0\x01\0\x02ping!";
    Icmpv4Packet::new_unchecked(&mut request).fill_checksum();
    stack.receive(0, &frame_to_us(ip(2, false), IpProtocol::Icmp, &request));
    let (IpAddress::Ipv6(us), IpAddress::Ipv6(peer)) = (ip(1, true).into(), ip(2, true).into()) else { panic!() };
    request[0] = 128;
    Icmpv6Packet::new_unchecked(&mut request).fill_checksum(&peer, &us);
    stack.receive(0, &frame_to_us(ip(2, true), IpProtocol::Icmpv6, &request));

    let replies = sent_by(&mut stack, 0);
    let (v4, v6) = (&replies[0][34..], &replies[1][54..]);
    assert_eq!((v4[0], &v4[4..], v6[0], &v6[4..]), (0, &request[4..], 129, &request[4..]));
    assert!(Icmpv4Packet::new_unchecked(v4).verify_checksum());
    assert!(Icmpv6Packet::new_unchecked(v6).verify_checksum(&us, &peer));
}

#[test]
fn a_silent_neighbour_is_asked_three_times() {
    let mut stack = Stack::new(config(1));
    let id = stack.connect(0, end(1, false, 1), end(2, false, 1), Options::default()).unwrap();
    assert_eq!([0, 1, 2, 3].map(|second| sent_by(&mut stack, second * SECOND).len()), [1, 1, 1, 0]);
    assert_eq!(stack.take_error(id), Ok(Some(Error::HostUnreachable)));
}

#[test]
fn only_allowed_peers_are_heard() {
    for (host, is_heard) in [(1, true), (9, false)] {
        let allowed = vec![Prefix { address: ip(host, false), length: 32 }];
        let mut stacks = [Stack::new(config(1)), Stack::new(Config { allowed, ..config(2) })];
        let (client, server) = (end(1, false, 999), end(2, false, 53));
        stacks[1].bind_udp(server).unwrap();
        stacks[1].listen(server, 1, Options::default()).unwrap();
        stacks[0].send_datagram(client, server, b"x", &Options::default()).unwrap();
        stacks[0].connect(0, client, server, Options::default()).unwrap();
        exchange(&mut stacks, 0);
        let outcome = (events(&mut stacks[1]).len(), stacks[1].counters().peers_refused);
        assert_eq!(outcome, if is_heard { (2, 0) } else { (0, 2) });
    }
}
