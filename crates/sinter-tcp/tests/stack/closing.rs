//! FINs, resets, TIME-WAIT and keep-alive.

use crate::{hosts::*, script::*};
use sinter_tcp::*;

fn in_time_wait() -> Script {
    let mut s = Script::established(USUAL);
    s.write(10).call(Stack::close).expect(&["F. 1:11 ack=1"]).send("F. 1 ack=12").expect(&[". 12 ack=2"]);
    s
}

#[test]
fn time_wait_answers_a_repeated_fin_ignores_resets_and_lasts_a_minute() {
    let mut s = in_time_wait();
    s.send("R 2").send("F. 1 ack=12").expect(&[". 12 ack=2 sack=1:2"]);
    assert_eq!(s.wait(59 * SECOND).stack.connection_count(), 1);
    assert_eq!(s.wait(2 * SECOND).stack.connection_count(), 0);
}

#[test]
fn only_a_newer_syn_ends_time_wait() {
    let mut s = in_time_wait();
    let old = s.our_syn;
    s.send("S -5").expect(&[". 12 ack=2"]).send("S 100").expect(&["S. 0 ack=101"]);
    assert!(s.our_syn.wrapping_sub(old) as i32 > 12);
}

#[test]
fn a_half_closed_connection_still_sends() {
    let mut s = Script::established(USUAL);
    s.send("F. 1:4 ack=1").expect(&[". 1 ack=5"]);
    assert_eq!((s.read(), s.read()), (Ok(vec![1, 2, 3]), Ok(vec![])));
    assert_eq!(s.stack.readiness(s.id()), Ok(Readiness::READABLE | Readiness::WRITABLE | Readiness::READ_HANG_UP));
    s.write(2).expect(&[". 1:3 ack=5"]).call(Stack::close).expect(&["F. 3 ack=5"]).send(". 5 ack=4");
    assert_eq!((s.stack.connection_count(), s.stack.info(s.id())), (0, Err(Error::Closed)));
}

#[test]
fn both_sides_may_close_at_once() {
    let mut s = Script::established(USUAL);
    s.call(Stack::shut_down_write).expect(&["F. 1 ack=1"]).send("F. 1 ack=1").expect(&[". 2 ack=2"]);
    assert_eq!(s.info().state, State::Closing);
    assert_eq!(s.send(". 2 ack=2").info().state, State::TimeWait);
}

#[test]
fn data_that_nobody_will_read_draws_a_reset() {
    Script::established(USUAL).send(". 1:5 ack=1").call(Stack::close).expect(&["R. 1 ack=5"]);
    Script::established(USUAL).call(Stack::close).expect(&["F. 1 ack=1"]).send(". 1:5 ack=2").expect(&["R. 2 ack=1"]);
}

#[test]
fn an_orphan_waits_a_minute_for_the_peers_fin() {
    let mut s = Script::established(USUAL);
    s.call(Stack::close).expect(&["F. 1 ack=1"]).send(". 1 ack=2").wait(61 * SECOND);
    assert_eq!(s.stack.connection_count(), 0);
}

#[test]
fn orphans_beyond_the_limit_push_time_wait_out() {
    let mut s = Script::listening(Config { max_orphans: 4, ..config(1) }, 8);
    for port in 1..20 {
        s.peer.set_port(port);
        s.send("S 0").expect(&["S. 0 ack=1"]).send(". 1 ack=1").accept();
        s.call(Stack::close).expect(&["F. 1 ack=1"]);
        assert_eq!((s.stack.undelivered(), s.stack.next_event()), ((1, 0), None));
        s.send("F. 1 ack=2").expect(&[". 2 ack=2"]);
        assert_eq!((s.stack.undelivered(), events(&mut s.stack)), ((0, 0), vec![Event::Finished(s.id())]));
    }
    assert_eq!(s.stack.connection_count(), 4);
}

#[test]
fn a_reset_is_reported_once_and_after_the_data() {
    let mut s = Script::established(USUAL);
    s.send(". 1:2 ack=1").send("R 2");
    assert_eq!([s.read(), s.read(), s.read()], [Ok(vec![1]), Err(Error::Reset), Ok(vec![])]);
    assert_eq!(write(&mut s.stack, s.id.unwrap(), b"x"), Err(Error::BrokenPipe));
}

#[test]
fn blind_resets_syns_and_acks_are_challenged_at_a_limited_rate() {
    for forged in ["R 100", "S 100", ". 1:5 ack=99", ". 1:5 ack=-100000"] {
        let mut s = Script::established(USUAL);
        s.send(forged).expect(&[". 1 ack=1"]).send(forged).send("R 10000000").expect(&[]);
        assert_eq!(s.read(), Err(Error::WouldBlock));
    }
}

#[test]
fn keep_alive_probes_a_silent_peer_and_then_gives_up() {
    let mut s = Script::established(USUAL);
    let keep_alive = Some(KeepAlive { idle_s: 10, interval_s: 1, count: 2 });
    s.set(Options { keep_alive, ..Options::default() }).expect_after(10 * SECOND, &[". 0 ack=1"]).send(". 1 ack=1");
    s.expect_after(10 * SECOND, &[". 0 ack=1"])
        .wait(SECOND)
        .expect(&[". 0 ack=1"])
        .wait(SECOND)
        .expect(&["R. 1 ack=1"]);
    assert_eq!(s.read(), Err(Error::TimedOut));
}

#[test]
fn the_peers_keep_alive_is_answered() {
    Script::established(USUAL).send(". 0 ack=1").expect(&[". 1 ack=1"]);
}

#[test]
fn a_connection_that_another_tcp_takes_over_says_nothing_more() {
    let mut s = Script::established(USUAL);
    s.write(10).expect(&[". 1:11 ack=1"]).send(". 1:4 ack=5").write(2).call(Stack::shut_down_write);
    let (id, snapshot) = (s.id(), s.stack.snapshot(0, s.id()).unwrap());
    let lengths = [snapshot.in_flight, snapshot.unsent, snapshot.unread].map(|runs| runs.concat().len());
    assert_eq!((lengths, snapshot.fin, snapshot.send_sequence), ([6, 2, 3], Fin::Queued, s.our_syn.wrapping_add(5)));

    let local = snapshot.local;
    s.stack.set_silent(local, true);
    s.stack.forget(id);
    s.send(". 4:6 ack=11").send("S 100").wait(SECOND).expect(&[]);
    assert_eq!(s.stack.connection_count(), 0);
    s.stack.set_silent(local, false);
    s.send(". 4:6 ack=11").expect(&["R 11"]);
}
