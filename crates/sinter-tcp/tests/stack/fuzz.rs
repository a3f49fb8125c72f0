//! Mangled copies of real traffic, fed to stacks that are in mid-conversation.

use crate::{hosts::*, network::*, simulation::seeds};
use fastrand::Rng;
use sinter_tcp::*;
use smoltcp::wire::{IpProtocol, Ipv4Packet, checksum};

/// Changes a few bytes, mostly in the headers, and the length.
fn mangle(rng: &mut Rng, frame: &[u8]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(12..frame.len().min(110));
        frame[at] = match rng.u8(..4) {
            0 => frame[at] ^ 1 << rng.u8(..8),
            1 => frame[at].wrapping_add_signed(rng.i8(-8..8)),
            2 => [0, 1, 2, 6, 17, 44, 58, 255][rng.usize(..8)],
            _ => rng.u8(..),
        };
    }
    if rng.u8(..10) == 0 {
        frame.resize(rng.usize(..frame.len() + 50), 0);
    }
    repair(&mut frame);
    frame
}

/// Makes the checksums right again, so that the frame gets past them.
fn repair(frame: &mut [u8]) -> Option<()> {
    let ipv6 = *frame.get(12)? == 0x86;
    let (protocol, offset) = if ipv6 { (frame.get(..54)?[20], 54) } else { (frame.get(..34)?[23], 34) };
    if !ipv6 && frame[13..15] == [0, 0x45] {
        Ipv4Packet::new_unchecked(&mut frame[14..]).fill_checksum();
    }
    let ((source, destination), protocol) = (addresses(frame), IpProtocol::from(protocol));
    let body = &mut frame[offset..];
    let field = match protocol {
        IpProtocol::Tcp => 16..18,
        IpProtocol::Udp => 6..8,
        IpProtocol::Icmp | IpProtocol::Icmpv6 => 2..4,
        _ => return None,
    };
    body.get_mut(field.clone())?.fill(0);
    let pseudo = checksum::pseudo_header(&source, &destination, protocol, body.len() as u32);
    let sum = checksum::combine(&[if protocol == IpProtocol::Icmp { 0 } else { pseudo }, checksum::data(body)]);
    body[field].copy_from_slice(&(!sum).to_be_bytes());
    Some(())
}

#[test]
fn forged_segments_cause_no_panic_and_no_growth() {
    for seed in seeds() {
        println!("seed {seed}");
        let weather = Weather { loss: 50, reordering: 100, delay: MS, plain: seed % 4 == 3, ..Weather::default() };
        let (mut network, mut rng) = (Network::new(seed, weather, 12, 30_000, 0), Rng::with_seed(seed));
        network.hostile = true;
        network.tap = Box::new(move |stack, now, frame| {
            (0..rng.u64(..=seed % 4 + 1)).for_each(|_| stack.receive(now, &mangle(&mut rng, frame)));
            assert!(stack.buffer_bytes() < 16 << 20 && stack.connection_count() < 200);
        });
        assert!((0..3000).take_while(|_| network.step()).count() > 10);
    }
}

#[test]
fn forged_datagrams_fragments_errors_and_discovery_cause_no_panic_and_no_growth() {
    let mut stacks = [1, 2].map(|host| Stack::new(config(host)));
    for (ipv6, port, size) in [(false, 53, 3000), (true, 53, 3000), (false, 9, 10), (true, 9, 10)] {
        stacks[1].send_datagram(end(2, ipv6, 7), end(1, ipv6, port), &vec![1; size], &Options::default()).unwrap();
        stacks[0].send_datagram(end(1, ipv6, 53), end(2, ipv6, 9), b"x", &Options::default()).unwrap();
        let _ = stacks[0].bind_udp(end(1, ipv6, 53));
    }
    let (corpus, mut rng) = (exchange(&mut stacks, 0), Rng::with_seed(1));
    let [stack, _] = &mut stacks;
    let used = allocation_counter::measure(|| {
        for now in 0..seeds().end * 10_000 {
            let original = &corpus[rng.usize(..corpus.len())];
            stack.receive(now, &mangle(&mut rng, original));
        }
    });
    assert!(used.bytes_max < 10 << 20, "{used:?}");
    assert!(stack.counters().frames_rejected > 0 && !events(stack).is_empty());
}
