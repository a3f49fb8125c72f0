//! Explicit congestion notification.

use crate::{hosts::*, script::*};

fn with_ecn() -> Script {
    let mut s = Script::listening(config(1), 8);
    s.send(&format!("SEW 0 {USUAL}")).expect(&["SE. 0 ack=1"]).wait(10 * MS).send(". 1 ack=1").accept();
    s
}

/// The ECN field of the last packet.
fn codepoint(s: &Script) -> u8 {
    s.last[15] & 3
}

#[test]
fn only_new_data_may_be_marked_and_only_if_the_peer_asked() {
    assert_eq!(codepoint(Script::established(USUAL).write(10).expect(&[". 1:11 ack=1"])), 0);
    let mut s = with_ecn();
    assert_eq!(codepoint(&s), 0);
    assert_eq!(codepoint(s.write(10).expect(&[". 1:11 ack=1"])), 2);
    assert!(!s.wait(SECOND).segments(false).is_empty());
    assert_eq!(codepoint(&s), 0);
}

#[test]
fn a_mark_is_echoed_until_the_peer_has_reduced_its_window() {
    let mut s = with_ecn();
    s.send(". 1:11 ack=1 ce").expect(&["E. 1 ack=11"]);
    s.send(". 11:21 ack=1").wait(150 * MS).expect(&["E. 1 ack=21"]);
    s.send("W. 21:31 ack=1").wait(150 * MS).expect(&[". 1 ack=31"]);
    Script::established(USUAL).send(". 1:11 ack=1 ce").wait(150 * MS).expect(&[". 1 ack=11"]);
}

#[test]
fn echoes_reduce_the_window_once_for_each_flight() {
    let mut s = with_ecn();
    assert_eq!(s.write(30_000).segments(false).len(), 10);
    s.send("E. 1 ack=1001").send("E. 1 ack=3001").expect(&[]);
    s.send("E. 1 ack=5001").expect(&["W. 10001:11001 ack=1", ". 11001:12001 ack=1"]);
    assert_eq!(s.stack.counters().retransmissions, 0);
}
