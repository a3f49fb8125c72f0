//! Reassembly, acknowledgements and the receive window.

use crate::{hosts::*, script::*};
use sinter_tcp::*;

#[test]
fn early_data_is_reported_newest_first_and_read_in_order() {
    let mut s = Script::established(USUAL);
    s.send(". 11:21 ack=1").expect(&[". 1 ack=1 sack=11:21"]);
    s.send("F. 31:41 ack=1").expect(&[". 1 ack=1 sack=31:41,11:21"]);
    s.send(". 11:21 ack=1").expect(&[". 1 ack=1 sack=11:21,11:21,31:41"]);
    assert_eq!(s.read(), Err(Error::WouldBlock));
    s.send(". 1:15 ack=1").expect(&[". 1 ack=21 sack=31:41"]).send(". 21:31 ack=1").expect(&[". 1 ack=42"]);
    assert_eq!((s.read(), s.read()), (Ok((1..41).collect()), Ok(vec![])));
    s.send(". 1:11 ack=1").expect(&[". 1 ack=42 sack=1:11"]);
}

#[test]
fn acknowledgements_wait_for_the_reply_once_the_user_has_answered() {
    let mut s = Script::established(USUAL);
    s.send(". 1:11 ack=1").expect(&[". 1 ack=11"]).write(5).expect(&[". 1:6 ack=11"]);
    s.send(". 11:21 ack=6").expect(&[]).write(5).expect(&[". 6:11 ack=21"]);
    s.send(". 21:1021 ack=11").expect(&[]).send(". 1021:2021 ack=11").expect(&[". 11 ack=2021"]);
    s.send(". 2021:2031 ack=11").read().unwrap();
    s.expect_after(40 * MS, &[". 11 ack=2031"]);
    s.send(". 2031:2041 ack=11").expect(&[". 11 ack=2041"]);
}

#[test]
fn an_acknowledgement_waits_longer_for_a_reader_that_is_behind() {
    let mut s = Script::established(USUAL);
    s.send(". 1:11 ack=1").expect(&[". 1 ack=11"]).expect_after(100 * MS, &[]).read().unwrap();
    s.write(5).expect(&[". 1:6 ack=11"]);
    s.send(". 11:21 ack=6").expect_after(100 * MS, &[]).read().unwrap();
    s.write(5).expect(&[". 6:11 ack=21"]);
    s.send(". 21:31 ack=11").expect_after(120 * MS, &[". 11 ack=31"]);
}

#[test]
fn it_does_not_for_one_that_waits_for_more_bytes() {
    let waits: [fn(&mut Script) -> &mut Script; 3] = [
        |s| s.set(Options { low_water: 100, ..Options::default() }),
        |s| s.call(|stack, id| stack.peek(id, 0, 100, |run| Ok(run.len())).map(drop)),
        |s| s.call(|stack, id| stack.look(id).map(drop)),
    ];
    for wait in waits {
        let mut s = Script::established(USUAL);
        s.send(". 1:11 ack=1").expect(&[". 1 ack=11"]).read().unwrap();
        s.write(5).expect(&[". 1:6 ack=11"]);
        wait(s.send(". 11:21 ack=6")).expect_after(40 * MS, &[". 6 ack=21"]);
    }
}

#[test]
fn the_window_closes_and_reading_opens_it() {
    let mut s = Script::listening(config(1), 8);
    let options = Options { receive_buffer: Some(3000), ..Options::default() };
    s.stack.configure_listener(s.listener, 8, options).unwrap();
    s.send("S 0").expect(&["S. 0 ack=1 win=3000"]).send(". 1:1401 ack=1").accept().expect(&[". 1 ack=1401 win=1600"]);
    s.send(". 1401:2801 ack=1").send(". 2801:4001 ack=1").expect(&[". 1 ack=3001 win=0"]);
    assert_eq!(read(&mut s.stack, s.id.unwrap(), 100).unwrap().len(), 100);
    assert_eq!(s.expect(&[]).read().unwrap().len(), 2900);
    s.expect(&[". 1 ack=3001 win=3000"]);
}

#[test]
fn an_old_timestamp_is_refused() {
    let mut s = Script::established("mss=1000 ts=100");
    s.send(". 1:3 ack=1 ts=99").expect(&[". 1 ack=1"]).send(". 1:3 ack=1 ts=101").expect(&[". 1 ack=3"]);
}

#[test]
fn an_unfinished_checksum_passes_only_where_it_is_allowed() {
    use smoltcp::wire::{IpProtocol, checksum};
    for (checksums, connections) in [(Checksums::Finished, 0), (Checksums::MaybeUnfinished, 1)] {
        let mut s = Script::listening(Config { checksums, ..config(1) }, 8);
        let mut frame = s.frame("S 0");
        let (source, destination) = addresses(&frame);
        let sum = checksum::pseudo_header(&source, &destination, IpProtocol::Tcp, 20);
        for (field, expected) in [(sum ^ 1, 0), (sum, connections)] {
            frame[50..52].copy_from_slice(&field.to_be_bytes());
            s.stack.receive(0, &frame);
            assert_eq!(s.stack.connection_count(), expected);
        }
    }
}

#[test]
fn a_failed_copy_loses_nothing() {
    let mut s = Script::established(USUAL);
    let id = s.send(". 1:5 ack=1").id();
    assert_eq!(s.stack.read(id, 9, |_| Err(Error::NoBuffers)), Err(Error::NoBuffers));
    assert_eq!(s.stack.write(id, 9, false, |_| Err(Error::NoBuffers)), Err(Error::NoBuffers));
    assert_eq!(s.stack.peek(id, 1, 2, |run| Ok::<_, Error>(usize::from(run == [2, 3]))), Ok(1));
    assert_eq!(s.expect(&[". 1 ack=5"]).read(), Ok(vec![1, 2, 3, 4]));
}

#[test]
fn readiness_waits_for_the_low_water_mark() {
    let mut s = Script::established(USUAL);
    s.set(Options { low_water: 5, ..Options::default() }).send(". 1:5 ack=1");
    assert_eq!(s.stack.readiness(s.id()), Ok(Readiness::WRITABLE));
    s.send(". 5:6 ack=1");
    assert_eq!(s.stack.readiness(s.id()), Ok(Readiness::READABLE | Readiness::WRITABLE));
}
