//! What is sent when: Nagle, the cork, windows, and recovery from loss.

use crate::{hosts::*, script::*};
use sinter_tcp::*;

/// A connection with five segments in flight.
fn busy(options: &str) -> Script {
    let mut s = Script::established(options);
    assert_eq!(s.write(5000).segments(false).len(), 5);
    s
}

#[test]
fn nagle_allows_one_partial_segment_in_flight() {
    let mut s = Script::established(USUAL);
    s.write(1).expect(&[". 1:2 ack=1"]).write(1).write(1).expect(&[]).send(". 1 ack=2").expect(&[". 2:4 ack=1"]);
    s.write(1).expect(&[]).set(Options { no_delay: true, ..Options::default() }).expect(&[". 4:5 ack=1"]);
    s.write(1).expect(&[". 5:6 ack=1"]);
}

#[test]
fn the_cork_holds_a_partial_segment_until_it_is_lifted_or_200_ms_pass() {
    let mut s = Script::established(USUAL);
    s.set(Options { cork: true, ..Options::default() }).write(1500).expect(&[". 1:1001 ack=1"]).send(". 1 ack=1001");
    s.expect_after(200 * MS, &[". 1001:1501 ack=1"]).write(1).expect(&[]);
    s.set(Options::default()).expect(&[". 1501:1502 ack=1"]);
}

#[test]
fn slow_start_doubles_ten_segments() {
    let mut s = Script::established(USUAL);
    assert_eq!(s.write(100_000).segments(false).len(), 10);
    assert_eq!(s.wait(10 * MS).send(". 1 ack=10001").wait(5 * MS).segments(false).len(), 20);
}

#[test]
fn three_sacked_segments_repair_a_hole_at_once() {
    let mut s = busy(USUAL);
    s.wait(10 * MS).send(". 1 ack=1 sack=1001:4001").expect(&[". 1:1001 ack=1"]);
    assert_eq!(s.info().congestion_window, 7000);
}

#[test]
fn one_sacked_segment_waits_a_quarter_of_a_round_trip() {
    busy(USUAL).wait(10 * MS).send(". 1 ack=1 sack=1001:2001").expect_after(2500, &[". 1:1001 ack=1"]);
}

#[test]
fn a_lost_retransmission_is_found_without_a_timeout() {
    let mut s = busy(USUAL);
    s.wait(10 * MS).send(". 1 ack=1 sack=1001:5001").expect(&[". 1:1001 ack=1"]);
    s.wait(MS).write(1000).expect(&[". 5001:6001 ack=1"]);
    s.wait(10 * MS).send(". 1 ack=1 sack=1001:6001").expect(&[". 1:1001 ack=1"]);
    s.expect_after(21 * MS, &[". 1:1001 ack=1"]);
}

#[test]
fn a_probe_finds_a_lost_tail() {
    let mut s = busy(USUAL);
    s.wait(10 * MS).send(". 1 ack=2001").expect_after(21 * MS, &[". 4001:5001 ack=1"]);
    s.wait(10 * MS).send(". 1 ack=2001 sack=4001:5001").expect(&[". 2001:3001 ack=1", ". 3001:4001 ack=1"]);
}

#[test]
fn a_duplicate_report_undoes_a_needless_reduction() {
    let mut s = busy(USUAL);
    s.wait(10 * MS).send(". 1 ack=1 sack=1001:5001").expect(&[". 1:1001 ack=1"]);
    assert_eq!(s.send(". 1 ack=5001").send(". 1 ack=5001 sack=1:1001").info().congestion_window, 10_000);
}

#[test]
fn without_sack_three_duplicates_and_each_partial_ack_retransmit() {
    let mut s = busy("mss=1000");
    s.send(". 1 ack=1").send(". 1 ack=1").expect(&[]).send(". 1 ack=1").expect(&[". 1:1001 ack=1"]);
    s.send(". 1 ack=2001").expect(&[". 2001:3001 ack=1"]);
}

#[test]
fn timeouts_double_and_end_after_about_a_quarter_of_an_hour() {
    let mut s = busy("mss=1000");
    s.expect_after(210 * MS, &[". 1:1001 ack=1"]).expect_after(420 * MS, &[". 1:1001 ack=1"]);
    assert_eq!(s.wait(900 * SECOND).read(), Err(Error::WouldBlock));
    assert_eq!(s.wait(60 * SECOND).read(), Err(Error::TimedOut));
}

#[test]
fn a_user_timeout_ends_it_sooner_and_names_what_icmp_said() {
    let mut s = busy(USUAL);
    s.set(Options { user_timeout_ms: Some(3000), ..Options::default() }).send_icmp(1, 0);
    assert_eq!(s.wait(2900 * MS).read(), Err(Error::WouldBlock));
    assert_eq!(s.wait(200 * MS).read(), Err(Error::HostUnreachable));
}

#[test]
fn a_closed_window_is_probed_for_as_long_as_the_peer_answers() {
    let mut s = Script::established(USUAL);
    s.send(". 1 ack=1 win=0").write(1500).expect_after(210 * MS, &[". 0 ack=1"]);
    for _ in 0..40 {
        assert!(!s.send(". 1 ack=1 win=0").wait(121 * SECOND).segments(false).is_empty());
    }
    s.send(". 1 ack=1 win=300").expect(&[". 1:301 ack=1"]);
}

#[test]
fn a_window_that_shrinks_over_sent_data_does_not_hang() {
    let mut s = busy("mss=1000");
    s.send(". 1 ack=1001 win=0").wait(SECOND).expect(&[". 1000 ack=1"; 2]);
    s.send(". 1 ack=1001").expect(&[". 1001:2001 ack=1"]);
}

#[test]
fn a_peer_that_drops_what_it_sacked_gets_it_again() {
    let mut s = busy(USUAL);
    s.send(". 1 ack=1 sack=1001:5001").send(". 1 ack=1001").segments(false);
    s.wait(300 * MS).expect(&[". 1001:2001 ack=1"]);
}

#[test]
fn a_smaller_path_mtu_resends_at_once_and_keeps_the_window() {
    let mut s = Script::established(USUAL);
    s.write(1000).expect(&[". 1:1001 ack=1"]).send_icmp(4, 640).expect(&[". 1:601 ack=1", ". 601:1001 ack=1"]);
    assert_eq!(s.send_icmp(4, 68).info().segment_size, 512);
    assert_eq!(s.info().congestion_window, 10_000);
}

#[test]
fn a_full_buffer_becomes_writable_when_a_third_is_free() {
    let mut s = Script::established(USUAL);
    s.set(Options { send_buffer: Some(6000), ..Options::default() }).write(6000).segments(false);
    events(&mut s.stack);
    assert_eq!(write(&mut s.stack, s.id.unwrap(), b"x"), Err(Error::WouldBlock));
    assert_eq!(s.send(". 1 ack=1001").stack.next_event(), None);
    assert_eq!(s.send(". 1 ack=2001").stack.next_event(), Some(Event::Connection(s.id(), Readiness::WRITABLE)));
}

#[test]
fn a_limit_on_unsent_bytes_blocks_writes_before_the_buffer_is_full() {
    let mut s = Script::established(USUAL);
    s.set(Options { unsent_limit: Some(2000), ..Options::default() }).write(13_000).segments(false);
    assert_eq!(write(&mut s.stack, s.id.unwrap(), b"x"), Err(Error::WouldBlock));
    s.wait(10 * MS).send(". 1 ack=2001").segments(false);
    assert_eq!(s.send(". 1 ack=4001").stack.next_event(), Some(Event::Connection(s.id(), Readiness::WRITABLE)));
    assert_eq!((s.info().bytes_acknowledged, s.info().mtu), (4000, 1040));
}

#[test]
fn a_lone_segment_is_probed_for_early_only_soon_after_a_loss() {
    let mut s = busy(USUAL);
    s.wait(10 * MS).send(". 1 ack=1 sack=1001:5001").expect(&[". 1:1001 ack=1"]).wait(10 * MS).send(". 1 ack=5001");
    s.write(10).expect(&[". 5001:5011 ack=1"]).expect_after(21 * MS, &[". 5001:5011 ack=1"]).send(". 1 ack=5011");
    s.wait(SECOND).write(10).expect(&[". 5011:5021 ack=1"]).wait(200 * MS).expect(&[]);
}

/// With a round trip of 100 ms and a window of 20 segments, slow start sends one every 2.5 ms.
#[test]
fn a_window_beyond_ten_segments_is_paced() {
    let mut s = Script::listening(config(1), 8);
    s.send(&format!("S 0 {USUAL}")).expect(&["S. 0 ack=1"]).wait(100 * MS).send(". 1 ack=1").accept();
    assert_eq!(s.write(60_000).segments(false).len(), 10);
    assert_eq!(s.wait(100 * MS).send(". 1 ack=10001").segments(false).len(), 11);
    assert_eq!(s.wait(11 * MS).segments(false).len(), 4);
    assert_eq!(s.wait(20 * MS).segments(false).len(), 5);
}
