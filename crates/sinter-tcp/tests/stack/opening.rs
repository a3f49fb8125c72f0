//! Handshakes, the backlog and SYN cookies.

use crate::{hosts::*, script::*};
use sinter_tcp::*;
use std::net::SocketAddr;

#[test]
fn an_active_open_becomes_writable() {
    let mut s = Script::connecting();
    assert_eq!(s.stack.readiness(s.id()), Ok(Readiness::empty()));
    s.send("S. 0 ack=1 mss=1200 ts=5").expect(&[". 1 ack=1"]);
    assert_eq!(events(&mut s.stack), [Event::Connection(s.id(), Readiness::WRITABLE)]);
    assert_eq!(s.info().segment_size, 1188);
}

#[test]
fn only_a_reset_that_acknowledges_the_syn_refuses() {
    let mut s = Script::connecting();
    s.send("R 0").send("R. 0 ack=7").send("S. 0 ack=9").expect(&["R 9"]);
    assert_eq!(s.info().state, State::SynSent);
    assert_eq!(s.send("R. 0 ack=1").read(), Err(Error::Refused));
}

#[test]
fn a_syn_is_repeated_six_times_in_127_seconds() {
    let mut s = Script::connecting();
    s.expect_after(SECOND, &["S 0"]).wait(125 * SECOND).expect(&["S 0"; 5]);
    assert_eq!(s.read(), Err(Error::WouldBlock));
    assert_eq!(s.wait(2 * SECOND).read(), Err(Error::TimedOut));
}

#[test]
fn icmp_ends_a_handshake() {
    assert_eq!(Script::connecting().send_icmp(1, 0).read(), Err(Error::HostUnreachable));
}

#[test]
fn both_sides_may_open_at_once() {
    let mut s = Script::connecting();
    s.send("S 0").expect(&["S. 0 ack=1"]).send("S. 0 ack=1").expect(&[". 1 ack=1"]);
    assert_eq!(s.info().state, State::Established);
}

#[test]
fn a_closed_port_answers_with_a_reset() {
    let mut s = Script::listening(config(1), 8);
    s.stack.stop_listening(s.listener).unwrap();
    s.send("S 0").expect(&["R. 0 ack=1"]).send(". 1 ack=55").expect(&["R 55"]).send("R 1").expect(&[]);
}

#[test]
fn a_half_open_connection_is_retried_and_then_forgotten() {
    let mut s = Script::listening(config(1), 8);
    s.send("S 0").expect(&["S. 0 ack=1"]).send("S 0").expect(&["S. 0 ack=1"]);
    s.send(". 1 ack=2").expect(&["R 2"]).wait(64 * SECOND).expect(&["S. 0 ack=1"; 5]);
    assert_eq!((s.stack.connection_count(), s.stack.deadline()), (0, None));
}

fn deferring(defer_accept_s: u16) -> Script {
    let mut s = Script::listening(config(1), 8);
    s.stack.configure_listener(s.listener, 8, Options { defer_accept_s, ..Options::default() }).unwrap();
    s.send("S 0").expect(&["S. 0 ack=1"]).send(". 1 ack=1");
    assert_eq!(s.stack.acceptable(s.listener), 0);
    s
}

#[test]
fn a_deferred_connection_is_accepted_with_its_first_data() {
    assert_eq!(deferring(5).send(". 1:4 ack=1").accept().read().map(|bytes| bytes.len()), Ok(3));
}

#[test]
fn a_deferred_connection_is_accepted_when_its_time_is_up() {
    let mut s = deferring(100);
    s.wait(99 * SECOND).expect(&["S. 0 ack=1"; 6]).send(". 1 ack=1");
    assert_eq!(s.stack.acceptable(s.listener), 0);
    s.wait(28 * SECOND).expect(&["S. 0 ack=1"]).send(". 1 ack=1").accept();
}

#[test]
fn a_full_queue_holds_handshakes_back_until_there_is_room() {
    let mut s = Script::listening(config(1), 1);
    let mut open = |port| {
        s.peer.set_port(port);
        s.send("S 0").expect(&["S. 0 ack=1"]);
        s.frame(". 1 ack=1")
    };
    let acks = [open(1), open(2), open(3)];
    acks.iter().for_each(|ack| s.stack.receive(s.now, ack));
    assert_eq!((s.stack.acceptable(s.listener), s.stack.counters().listen_overflows), (2, 1));
    s.accept().stack.receive(SECOND, &acks[2]);
    assert_eq!(s.stack.acceptable(s.listener), 2);
}

#[test]
fn closing_a_listener_resets_what_was_not_accepted() {
    let mut s = Script::listening(config(1), 8);
    s.send("S 0").expect(&["S. 0 ack=1"]).send(". 1 ack=1");
    s.stack.stop_listening(s.listener).unwrap();
    s.expect(&["R. 1 ack=1"]);
    assert_eq!((s.stack.connection_count(), s.stack.next_event()), (0, None));
}

#[test]
fn a_syn_flood_costs_no_memory_and_stops_nobody() {
    let mut s = Script::established(USUAL);
    let (client, client_syn) = (s.peer, s.our_syn);
    for n in 0..5000u16 {
        s.peer = SocketAddr::from(([10, 0, (n >> 8) as u8, n as u8], 1024 + n));
        s.send("S 0").expect(&["S. 0 ack=1"]);
    }
    assert_eq!((s.stack.connection_count(), s.stack.counters().cookies_sent), (10, 4991));
    (s.peer, s.our_syn) = (client, client_syn);
    assert_eq!(s.send(". 1:3 ack=1").read(), Ok(vec![1, 2]));
    s.write(5).expect(&[". 1:6 ack=3"]);
    events(&mut s.stack);

    s.peer.set_port(6000);
    s.send("S 0 mss=1460 sackok ws=4").expect(&["S. 0 ack=1"]).send(". 1 ack=257").send(". 2 ack=1").expect(&[]);
    assert_eq!(s.stack.acceptable(s.listener), 0);
    s.send(". 1 ack=1 win=100").accept().write(3000).expect(&[". 1:1461 ack=1"]);
    s.send(". 11:21 ack=1 win=100").expect(&[". 1461 ack=1 sack=11:21"]);
}

#[test]
fn an_old_cookie_is_refused() {
    let mut s = Script::listening(config(1), 0);
    s.send("S 0").segments(false);
    s.peer.set_port(6000);
    s.send("S 0").expect(&["S. 0 ack=1"]);
    let ack = s.frame(". 1 ack=1");
    s.wait(130 * SECOND).stack.receive(131 * SECOND, &ack);
    assert_eq!(s.stack.acceptable(s.listener), 0);
}

#[test]
fn initial_sequence_numbers_depend_on_the_secret_and_the_ports() {
    let first = |secret, port| {
        let mut s = Script::listening(Config { secret: [secret; 16], ..config(1) }, 8);
        s.peer.set_port(port);
        s.send("S 0").expect(&["S. 0 ack=1"]).our_syn
    };
    assert_eq!(first(1, 1), first(1, 1));
    assert!(first(1, 1).abs_diff(first(2, 1)) > 1 << 16 && first(1, 1).abs_diff(first(1, 2)) > 1 << 16);
}

#[test]
fn a_stray_segment_is_left_for_another_queue() {
    let mut s = Script::established(USUAL);
    assert!(s.stack.offer(s.now, &s.frame(". 1 ack=1")));
    s.peer.set_port(6000);
    assert!(!s.stack.offer(s.now, &s.frame(". 1 ack=1")));
    s.expect(&[]);
}

#[test]
fn after_a_lost_syn_the_timeout_is_three_seconds() {
    let mut s = Script::connecting();
    s.expect_after(SECOND, &["S 0"]).send("S. 0 ack=1 mss=1000").expect(&[". 1 ack=1"]);
    s.write(2000).expect(&[". 1:1001 ack=1", ". 1001:2001 ack=1"]).expect_after(3 * SECOND, &[". 1:1001 ack=1"]);
}

#[test]
fn a_timestamp_measures_a_handshake_whose_syn_was_lost() {
    let mut s = Script::connecting();
    let echo = s.expect_after(SECOND, &["S 0"]).last_options().1.unwrap();
    s.wait(9 * MS).send(&format!("S. 0 ack=1 ts=5 echo={echo}")).expect(&[". 1 ack=1"]);
    s.write(10).expect(&[". 1:11 ack=1"]).expect_after(210 * MS, &[". 1:11 ack=1"]);
}

#[test]
fn after_two_lost_syns_the_window_is_one_segment() {
    let mut s = Script::listening(config(1), 8);
    s.send("S 0 mss=1000").wait(4 * SECOND).expect(&["S. 0 ack=1"; 3]).send(". 1 ack=1").accept();
    s.write(3000).expect(&[". 1:1001 ack=1"]).send(". 1 ack=1001").expect(&[". 1001:2001 ack=1", ". 2001:3001 ack=1"]);
}
