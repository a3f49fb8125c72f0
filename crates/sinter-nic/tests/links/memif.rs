//! Our memif client against our memif server. The tests of sinter-dpdk put both against DPDK's driver.

use crate::support::{area, await_event, eventually, is_readable, next_frame, pattern, send_now};
use sinter_nic::{Cidr, Event, Link, MemifOptions, Nic, Role, SendError};
use std::time::Duration;
use tempfile::{TempDir, tempdir};

pub fn options(role: Role, folder: &TempDir) -> MemifOptions {
    let address = [192, 0, 2, if role == Role::Server { 1 } else { 2 }].into();
    let path = folder.path().join("link").to_str().unwrap().into();
    MemifOptions { role, path, addresses: vec![Cidr { address, prefix: 24 }], gateway: Some([192, 0, 2, 9].into()) }
}

pub fn listen(folder: &TempDir) -> Nic {
    Nic::memif(options(Role::Server, folder), area()).unwrap()
}

pub fn connect(server: &mut Link, folder: &TempDir) -> Nic {
    std::thread::scope(|scope| {
        let client = scope.spawn(|| Nic::memif(options(Role::Client, folder), area()).unwrap());
        await_event(server, |event| *event == Event::Up);
        client.join().unwrap()
    })
}

/// Runs a test from client to server, and from server to client.
fn both_ways(test: impl Fn(&mut sinter_nic::Queue, &mut sinter_nic::Queue)) {
    let folder = tempdir().unwrap();
    let mut server = listen(&folder);
    let mut client = connect(&mut server.link, &folder);
    assert_ne!(client.link.properties().mac, server.link.properties().mac);
    test(&mut client.queues[0], &mut server.queues[0]);
    test(&mut server.queues[0], &mut client.queues[0]);
}

/// Enough frames to wrap the 16-bit indices, some in several buffers, between threads that sleep when they can.
pub fn frames_pass_both_ways_in_order() {
    let bytes = pattern(0, 66_000);
    let frame =
        |index: usize| &bytes[index % 251..][..if index.is_multiple_of(999) { index % 65_000 + 14 } else { 60 }];
    both_ways(|from, to| {
        std::thread::scope(|scope| {
            scope.spawn(|| (0..70_000).for_each(|index| assert!(next_frame(&mut to.receiver) == frame(index))));
            for index in 0..70_000 {
                let (front, back) = frame(index).split_at(10);
                eventually(|| from.transmitter.send(&[front, back]).is_ok());
                assert!(index % 33 != 0 || from.transmitter.flush());
            }
            from.transmitter.flush();
        });
    });
}

pub fn a_full_ring_loses_nothing() {
    both_ways(|from, to| {
        let sent = (0..).take_while(|&index| from.transmitter.send(&[&pattern(index, 4000)]).is_ok()).count();
        assert_eq!((sent, from.transmitter.send(&[&[0; 4000]])), (341, Err(SendError::Full)));
        assert_eq!(from.transmitter.send(&[&[0; 13]]), Err(SendError::Invalid));
        send_now(from, &pattern(0, 1536));
        (0..sent).for_each(|index| assert!(next_frame(&mut to.receiver) == pattern(index, 4000)));
        assert!(next_frame(&mut to.receiver) == pattern(0, 1536));
    });
}

pub fn only_a_sleeper_is_woken() {
    both_ways(|from, to| {
        let is_woken = |to: &sinter_nic::Queue| is_readable(to.receiver.wake_fd(), Duration::ZERO);
        assert!(to.receiver.prepare_sleep() && !is_woken(to));
        assert_eq!(to.receiver.receive(9, |_| ()), 0);
        send_now(from, &[1; 60]);
        assert!(!is_woken(to) && !to.receiver.prepare_sleep());
        assert_eq!(to.receiver.receive(9, |_| ()), 1);
        assert!(to.receiver.prepare_sleep());
        send_now(from, &[2; 60]);
        assert!(is_woken(to));
        assert_eq!(to.receiver.receive(9, |_| ()), 1);
        assert!(to.receiver.prepare_sleep() && !is_woken(to));
    });
}

pub fn a_client_finds_a_restarted_server() {
    let folder = tempdir().unwrap();
    let mut client = connect(&mut listen(&folder).link, &folder);
    let event = await_event(&mut client.link, |_| true);
    assert!(matches!(event, Event::Down(_)), "{event:?}");
    assert_eq!(client.queues[0].transmitter.send(&[&[0; 60]]), Err(SendError::Down));
    let mut server = listen(&folder);
    eventually(|| server.link.service().is_ok() && client.link.service() == Ok(vec![Event::Up]));
    send_now(&mut server.queues[0], &[1; 60]);
    assert_eq!(next_frame(&mut client.queues[0].receiver), [1; 60]);
}

pub fn errors_name_the_cause() {
    let folder = tempdir().unwrap();
    let error = |role| Nic::memif(options(role, &folder), area()).err().unwrap().to_string();
    let path = folder.path().join("link");
    std::fs::write(&path, "precious").unwrap();
    assert!(error(Role::Server).contains("in use"));
    std::fs::remove_file(&path).unwrap();
    drop(std::os::unix::net::UnixDatagram::bind(&path).unwrap());
    assert!(error(Role::Client).contains("start the server first"));

    let mut server = listen(&folder);
    assert!(error(Role::Server).contains("in use"));
    let _client = connect(&mut server.link, &folder);
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(error(Role::Client).contains("busy with another client")));
        await_event(&mut server.link, |event| matches!(event, Event::Refused(_)));
    });
    assert!(server.link.properties().up);
}

pub fn routes_follow_the_options() {
    let link = &mut listen(&tempdir().unwrap()).link;
    let mut next_hop =
        |to: &str| link.route(None, to.parse().unwrap()).unwrap().map(|route| route.next_hop.to_string());
    assert_eq!(next_hop("192.0.2.7").unwrap(), "192.0.2.7");
    assert_eq!(next_hop("192.0.3.7").unwrap(), "192.0.2.9");
    assert_eq!(["192.0.2.1", "127.0.0.1", "2001:db8::1"].map(next_hop), [None, None, None]);
}
