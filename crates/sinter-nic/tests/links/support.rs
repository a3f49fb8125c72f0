//! Waiting for frames and events.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sinter_nic::{Area, Event, Link, Queue, Receiver};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// How long anything may take that must happen.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub fn area() -> Area {
    Area::reserve(None, None).unwrap()
}

pub fn is_readable(fd: BorrowedFd, within: Duration) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::try_from(within).unwrap())).unwrap() == 1
}

pub fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Sleeps until a frame comes.
pub fn next_frame(receiver: &mut Receiver) -> Vec<u8> {
    let mut frame = Vec::new();
    while receiver.receive(1, |bytes| frame = bytes.to_vec()) == 0 {
        assert!(!receiver.prepare_sleep() || is_readable(receiver.wake_fd(), PATIENCE), "no frame came");
    }
    frame
}

pub fn send_now(queue: &mut Queue, frame: &[u8]) {
    queue.transmitter.send(&[frame]).unwrap();
    assert!(queue.transmitter.flush());
}

/// Serves the link until a wanted event comes.
pub fn await_event(link: &mut Link, wanted: impl Fn(&Event) -> bool) -> Event {
    loop {
        assert!(is_readable(link.wake_fd(), PATIENCE), "no event came");
        if let Some(event) = link.service().unwrap().into_iter().find(&wanted) {
            return event;
        }
    }
}

/// Bytes that differ with `seed` and with their place.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (seed..seed + length).map(|index| (index % 251) as u8).collect()
}
