//! Room that is promised to a user who writes from elsewhere.

use crate::script::*;
use sinter_tcp::*;

fn write_promised(s: &mut Script, length: usize) -> Result<usize, Error> {
    s.stack.write_promised(s.id(), length, false, |room| Ok(room.len()))
}

fn promise(s: &mut Script) -> usize {
    s.stack.promise_room(s.id()).unwrap()
}

#[test]
fn a_promise_outlasts_a_smaller_buffer() {
    let mut s = Script::established(USUAL);
    let room = promise(&mut s);
    s.set(Options { send_buffer: Some(4096), ..Options::default() });
    assert!(room > 4096);
    assert_eq!((write_promised(&mut s, room), promise(&mut s)), (Ok(room), 0));
}

#[test]
fn an_event_follows_a_promise_of_nothing() {
    let mut s = Script::established(USUAL);
    s.set(Options { send_buffer: Some(4000), ..Options::default() });
    assert_eq!((promise(&mut s), write_promised(&mut s, 4000), promise(&mut s)), (4000, Ok(4000), 0));
    assert_eq!(s.segments(false).len(), 4);
    while s.stack.next_event().is_some() {}
    let frame = s.frame(". 1 ack=4001");
    s.stack.receive(s.now, &frame);
    assert_eq!(s.stack.next_event(), Some(Event::Connection(s.id(), Readiness::WRITABLE)));
    assert_eq!(promise(&mut s), 4000);
}

#[test]
fn a_promised_write_leaves_the_error_to_be_taken() {
    let mut s = Script::established(USUAL);
    s.stack.reset(s.id());
    assert_eq!((write_promised(&mut s, 1), promise(&mut s)), (Err(Error::BrokenPipe), 0));
    assert_eq!(s.stack.summary(s.id()).unwrap().0.error, Some(Error::Reset));
}

#[test]
fn options_that_linux_refuses_are_not_valid() {
    let keep_alive = |interval_s| Options {
        keep_alive: Some(KeepAlive { interval_s, ..KeepAlive::default() }),
        ..Options::default()
    };
    assert!(Options::default().are_valid() && keep_alive(1).are_valid());
    assert!(!keep_alive(0).are_valid() && !Options { max_segment: Some(1), ..Options::default() }.are_valid());
}
