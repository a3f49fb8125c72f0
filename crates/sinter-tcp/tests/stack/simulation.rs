//! Every byte arrives in order, whatever the network does, and nothing is left behind.
//!
//! `SINTER_TCP_SEEDS=N` tries N seeds in place of the usual few.

use crate::{hosts::*, network::*};
use sinter_tcp::*;

pub fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SINTER_TCP_SEEDS").map_or(4, |count| count.parse().unwrap())
}

/// Runs until all has been said, and then until the stacks are idle. Returns how long the talking took.
fn run(mut network: Network, ends: usize) -> Micros {
    let start = network.now;
    while network.finished < ends {
        assert!(network.step(), "hung at {} of {ends} ends", network.finished);
        assert!(network.now - start < 20_000 * SECOND, "no end in sight");
    }
    let took = network.now - start;
    while network.step() {}
    for stack in &network.stacks {
        assert_eq!(stack.connection_count(), 0);
        assert!(stack.buffer_bytes() <= 64 << 10);
    }
    took
}

fn endure(weather: Weather) {
    for seed in seeds() {
        println!("seed {seed}");
        run(Network::new(seed, Weather { delay: 50 << (3 * seed % 11), ..weather }, 3, 150_000, seed * SECOND), 6);
    }
}

#[test]
fn loss() {
    endure(Weather { loss: 80, ..Weather::default() });
}

#[test]
fn reordering_and_duplication() {
    endure(Weather { reordering: 200, duplication: 100, ..Weather::default() });
}

#[test]
fn slow_readers_and_shrinking_windows() {
    endure(Weather { shrinking: 100, dawdling: 300, ..Weather::default() });
}

#[test]
fn a_peer_without_options() {
    endure(Weather { plain: true, loss: 30, reordering: 30, ..Weather::default() });
}

#[test]
fn all_at_once() {
    endure(Weather { loss: 30, duplication: 30, reordering: 100, shrinking: 30, dawdling: 100, ..Weather::default() });
}

/// The first sequence number follows the clock, so a start can be picked that puts it just below the wrap.
#[test]
fn sequence_numbers_wrap() {
    let weather = Weather { loss: 30, reordering: 50, delay: MS, ..Weather::default() };
    let first_sequence = |seed, start| {
        let mut network = Network::new(seed, weather, 1, 0, start);
        let syn = exchange(&mut network.stacks, start).remove(2);
        smoltcp::wire::TcpPacket::new_unchecked(&syn[syn.len() - 44..]).seq_number().0 as u32
    };
    for seed in seeds() {
        let start = u64::from((u32::MAX - 50_000).wrapping_sub(first_sequence(seed, 0))) * 64 / 1000;
        assert!(first_sequence(seed, start) > u32::MAX - 51_000);
        run(Network::new(seed, weather, 1, 150_000, start), 2);
    }
}

/// On the virtual clock, speed is a property of the algorithms and not of the machine.
#[test]
fn windows_grow_to_fill_a_long_path() {
    let weather = Weather { delay: 25 * MS, ..Weather::default() };
    assert!(run(Network::new(0, weather, 1, 8 << 20, 0), 2) < 16 * 50 * MS);
}

#[test]
fn one_loss_in_a_hundred_rarely_needs_a_timeout() {
    let weather = Weather { delay: 50, loss: 10, ..Weather::default() };
    let mut times: Vec<_> = (0..5).map(|seed| run(Network::new(seed, weather, 1, 2 << 20, 0), 2)).collect();
    times.sort();
    assert!(times[2] < 100 * MS, "{times:?}");
}
