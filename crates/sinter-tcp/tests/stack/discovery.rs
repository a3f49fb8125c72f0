//! Neighbour discovery's rules for changing an address, and MLD.

use crate::hosts::*;
use sinter_tcp::*;
use smoltcp::wire::{Icmpv6Packet, IpProtocol};
use std::net::{IpAddr, Ipv6Addr};

const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;

fn v6(address: IpAddr) -> Ipv6Addr {
    let IpAddr::V6(address) = address else { panic!() };
    address
}

fn receive(stack: &mut Stack, now: Micros, source: IpAddr, hop_limit: u8, mut message: Vec<u8>) {
    Icmpv6Packet::new_unchecked(&mut message).fill_checksum(&v6(source), &v6(ip(1, true)));
    let mut frame = frame_to_us(source, IpProtocol::Icmpv6, &message);
    frame[21] = hop_limit;
    stack.receive(now, &frame);
}

/// Host 2 says that it has the hardware address of `host`.
fn advertise(stack: &mut Stack, now: Micros, flags: u8, host: u8) {
    let message = [&[136, 0, 0, 0, flags, 0, 0, 0][..], &v6(ip(2, true)).octets(), &[2, 1], &mac(host)].concat();
    receive(stack, now, ip(2, true), 255, message);
}

fn knowing_host_2() -> Stack {
    let mut stack = Stack::new(config(1));
    stack.set_neighbour(0, ip(2, true), mac(2));
    stack
}

/// Sends host 2 a datagram, and returns the frames that this causes.
fn send(stack: &mut Stack, now: Micros) -> Vec<Vec<u8>> {
    assert!(sent_by(stack, now).is_empty());
    stack.send_datagram(end(1, true, 1), end(2, true, 1), b"", &Options::default()).unwrap();
    sent_by(stack, now)
}

#[test]
fn only_the_override_flag_changes_a_known_address() {
    for (flags, host) in [(0, 2), (SOLICITED, 2), (OVERRIDE, 9), (SOLICITED | OVERRIDE, 9)] {
        let mut stack = knowing_host_2();
        advertise(&mut stack, 0, flags, 9);
        assert_eq!(send(&mut stack, 0)[0][..6], mac(host));
        let is_probed = send(&mut stack, 6 * SECOND).len() == 2;
        assert_eq!(is_probed, flags != SOLICITED | OVERRIDE);
    }
}

#[test]
fn only_an_answer_shows_that_a_neighbour_is_reachable() {
    for (flags, probes) in [(OVERRIDE, 2), (SOLICITED, 0)] {
        let mut stack = knowing_host_2();
        let probe = send(&mut stack, 30 * SECOND).remove(1);
        assert_eq!((&probe[..6], probe[54]), (&mac(2)[..], 135));
        advertise(&mut stack, 30 * SECOND, flags, 2);
        assert_eq!((31..35).flat_map(|second| sent_by(&mut stack, second * SECOND)).count(), probes);
        let is_forgotten = send(&mut stack, 35 * SECOND)[0][..2] == [0x33, 0x33];
        assert_eq!(is_forgotten, probes > 0);
    }
}

/// The type of each MLD report that is sent at `now`, all of which must be sound and name the stack's group.
fn reports(stack: &mut Stack, now: Micros) -> Vec<u8> {
    let group: Ipv6Addr = "ff02::1:ff00:1".parse().unwrap();
    let check = |frame: Vec<u8>| {
        let to = Ipv6Addr::from(*frame[38..].first_chunk::<16>().unwrap());
        assert_eq!((&frame[20..22], &frame[54..58]), (&[0, 1][..], &[58, 0, 5, 2][..]));
        assert!(Icmpv6Packet::new_unchecked(&frame[62..]).verify_checksum(&Ipv6Addr::UNSPECIFIED, &to));
        assert!(frame.ends_with(&group.octets()));
        frame[62]
    };
    sent_by(stack, now).into_iter().map(check).collect()
}

#[test]
fn groups_are_announced_twice_and_reported_in_the_version_of_a_query() {
    let mut stack = Stack::new(config(1));
    stack.join_groups(0);
    assert_eq!([0, 1, 2].map(|second| reports(&mut stack, second * SECOND)), [vec![143], vec![143], vec![]]);
    for (now, bytes, kind) in [(3 * SECOND, 28, 143), (5 * SECOND, 24, 131)] {
        let query = [vec![130], vec![0; bytes - 1]].concat();
        (0..5).for_each(|_| receive(&mut stack, now, "fe80::9".parse().unwrap(), 1, query.clone()));
        assert_eq!(reports(&mut stack, now + SECOND), [kind]);
    }
    assert_eq!(stack.deadline(), None);
}
