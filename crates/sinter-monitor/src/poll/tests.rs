//! What each call reports without waiting, held to epoll(7), epoll_ctl(2), poll(2) and select(2).
//!
//! A unit test has no window, so its own variables can stand for a guest's memory.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{EPOLLET, EPOLLEXCLUSIVE, EPOLLHUP, EPOLLIN, EPOLLONESHOT, EPOLLOUT, O_RDWR};
use sinter_control::spawn::{self, Capabilities};

use super::scan::Entry;
use super::{Epoll, EpollEvent, Patience, poll, select};
use crate::abi::errno::{EBADF, EEXIST, EINVAL, ELOOP, ENOENT, EPERM};
use crate::abi::{Address, Events, Fd, Result, Stat};
use crate::file::{Description, Descriptors, File, OpenFile, anonymous};
use crate::identity::{Caller, Credentials, Limits, Namespaces};
use crate::sched::Thread;
use crate::signal::{ProcessSignals, SigSet, ThreadSignals};
use crate::wait::WaitQueue;

const MAX_DESCRIPTORS: u64 = 8;

/// A file whose readiness the test sets. Without a queue it is like a regular file.
struct Fake {
    events: AtomicU32,
    queue: Option<WaitQueue>,
}

impl File for Fake {
    fn readiness(&self, _wanted: Events) -> Events {
        Events::from_bits_truncate(self.events.load(Relaxed))
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        self.queue.as_ref()
    }

    fn stat(&self) -> Result<Stat> {
        Ok(anonymous::stat())
    }

    fn link_text(&self) -> Vec<u8> {
        anonymous::link_text("fake")
    }
}

fn open(events: Events) -> OpenFile {
    Description::open(Fake { events: events.bits().into(), queue: Some(WaitQueue::new()) }, O_RDWR)
}

fn set(file: &OpenFile, events: Events) {
    let fake = file.downcast::<Fake>().unwrap();
    fake.events.store(events.bits(), Relaxed);
    fake.queue.as_ref().unwrap().wake(events);
}

fn caller() -> Caller {
    let thread = Thread::new();
    let signals = ThreadSignals::join(ProcessSignals::new(SigSet::EMPTY), thread.clone(), SigSet::EMPTY, None).unwrap();
    let nobody =
        spawn::Credentials { uids: [1; 3], gids: [1; 3], groups: vec![], capabilities: Capabilities::default() };
    let credentials = Arc::new(Credentials::new(nobody, Namespaces::default(), false));
    let limits = Arc::new(Limits::new([(MAX_DESCRIPTORS, MAX_DESCRIPTORS); _]));
    Caller { thread, signals, credentials, limits, pid: 1, tid: 1 }
}

fn address_of<T: ?Sized>(value: &mut T) -> Address {
    Address(core::ptr::from_mut(value).expose_provenance())
}

/// Adds a file, with its descriptor as the data.
fn add(epoll: &Epoll, fd: i32, file: &OpenFile, bits: u32) -> Result<()> {
    epoll.add(Fd(fd), file, EpollEvent { bits, data: fd as u64 })
}

/// The data and the bits of up to `room` events.
fn wait_for(epoll: &Epoll, room: usize) -> Vec<(u64, u32)> {
    let mut events = vec![EpollEvent { bits: 0, data: 0 }; room];
    let count = epoll.wait(&caller(), address_of(&mut events[..]), room, Patience::None).unwrap();
    events[..count].iter().map(|event| (event.data, event.bits)).collect()
}

fn wait(epoll: &Epoll) -> Vec<(u64, u32)> {
    wait_for(epoll, 8)
}

#[test]
fn a_level_is_reported_while_it_holds_and_an_edge_once() {
    let (epoll, file) = (Epoll::default(), open(Events::IN | Events::OUT));
    add(&epoll, 1, &file, EPOLLIN).and(add(&epoll, 2, &file, EPOLLIN | EPOLLET)).unwrap();
    assert_eq!(wait(&epoll), [(1, EPOLLIN), (2, EPOLLIN)]);
    assert_eq!(wait(&epoll), [(1, EPOLLIN)]);
    set(&file, Events::IN);
    set(&file, Events::IN);
    assert_eq!(wait(&epoll), [(1, EPOLLIN), (2, EPOLLIN)], "events between two waits are combined");
    set(&file, Events::IN);
    set(&file, Events::empty());
    assert_eq!(wait(&epoll), []);
}

#[test]
fn a_hang_up_is_reported_unasked_but_not_after_the_one_shot() {
    let (epoll, file) = (Epoll::default(), open(Events::empty()));
    add(&epoll, 1, &file, EPOLLONESHOT).unwrap();
    set(&file, Events::IN | Events::HUP);
    assert_eq!(wait(&epoll), [(1, EPOLLHUP)]);
    set(&file, Events::IN | Events::HUP);
    assert_eq!(wait(&epoll), []);
    assert_eq!(add(&epoll, 1, &file, EPOLLIN), Err(EEXIST));
    epoll.modify(Fd(1), &file, EpollEvent { bits: EPOLLIN, data: 7 }).unwrap();
    assert_eq!(wait(&epoll), [(7, EPOLLIN | EPOLLHUP)]);
}

#[test]
fn waits_with_too_little_room_go_round_the_ready_files() {
    let (epoll, files) = (Epoll::default(), [(); 3].map(|()| open(Events::IN)));
    (0..).zip(&files).for_each(|(fd, file)| add(&epoll, fd, file, EPOLLIN).unwrap());
    let order: Vec<_> = (0..3).flat_map(|_| wait_for(&epoll, 2)).map(|(data, _)| data).collect();
    assert_eq!(order, [0, 1, 2, 0, 1, 2]);
}

#[test]
fn an_entry_lasts_until_it_is_deleted_or_its_last_descriptor_closes() {
    let (epoll, file) = (Epoll::default(), open(Events::OUT));
    add(&epoll, 1, &file, EPOLLOUT).and(epoll.delete(Fd(1), &file)).unwrap();
    assert_eq!((wait(&epoll), epoll.delete(Fd(1), &file).map(drop)), (vec![], Err(ENOENT)));
    assert_eq!(epoll.modify(Fd(1), &file, EpollEvent { bits: EPOLLOUT, data: 0 }), Err(ENOENT));
    add(&epoll, 1, &file, EPOLLOUT).unwrap();
    let duplicate = file.clone();
    drop(file);
    assert_eq!(wait(&epoll), [(1, EPOLLOUT)]);
    drop(duplicate);
    assert_eq!(wait(&epoll), []);
}

#[test]
fn epoll_ctl_refuses_regular_files_and_misuses_of_epollexclusive() {
    let (epoll, file) = (Epoll::default(), open(Events::empty()));
    assert_eq!(Epoll::check_watchable(&Description::open(Fake { events: 0.into(), queue: None }, O_RDWR)), Err(EPERM));
    assert_eq!(add(&epoll, 1, &file, EPOLLEXCLUSIVE | EPOLLONESHOT), Err(EINVAL));
    assert_eq!(add(&epoll, 1, &Description::open(Epoll::default(), O_RDWR), EPOLLEXCLUSIVE), Err(EINVAL));
    add(&epoll, 1, &file, EPOLLEXCLUSIVE | EPOLLIN).unwrap();
    assert_eq!(epoll.modify(Fd(1), &file, EpollEvent { bits: EPOLLIN, data: 0 }), Err(EINVAL));
}

#[test]
fn instances_nest_five_deep_and_in_no_loop() {
    let (chain, file) = ([(); 6].map(|()| Description::open(Epoll::default(), O_RDWR)), open(Events::empty()));
    let epoll = |index: usize| chain[index].downcast::<Epoll>().unwrap();
    (0..4).for_each(|index| add(epoll(index), 1, &chain[index + 1], EPOLLIN).unwrap());
    assert_eq!(add(epoll(4), 1, &chain[5], EPOLLIN), Err(ELOOP));
    assert_eq!(add(epoll(2), 2, &chain[1], EPOLLIN), Err(ELOOP));
    add(epoll(4), 3, &file, EPOLLIN | EPOLLET).unwrap();
    assert_eq!(wait(epoll(0)), []);
    set(&file, Events::IN);
    assert_eq!(wait(epoll(0)), [(1, EPOLLIN)]);
    assert_eq!(wait(epoll(4)), [(3, EPOLLIN)], "the outer instance takes no event away");
    assert_eq!(wait(epoll(0)), []);
}

/// Descriptors 0 to 3 are readable and writable, hung up, in error, and urgent. Others are closed.
fn descriptors() -> Descriptors {
    let states = [Events::IN | Events::OUT, Events::HUP, Events::ERR, Events::PRI];
    Descriptors::inherit((0..).map(Fd).zip(states.map(open)))
}

#[test]
fn poll_reports_what_was_asked_and_all_trouble_and_skips_negative_descriptors() {
    let (caller, files) = (caller(), descriptors());
    let mut entries = [0, 1, 2, 3, 4, -1].map(|fd| Entry { fd, wanted: Events::IN.bits() as u16, found: !0 });
    let array = address_of(&mut entries);
    assert_eq!(poll(&caller, &files, array, 6, Patience::None), Ok(4));
    let expected = [Events::IN, Events::HUP, Events::ERR, Events::empty(), Events::NVAL, Events::empty()];
    assert_eq!(entries.map(|entry| u32::from(entry.found)), expected.map(|events| events.bits()));
    assert_eq!(poll(&caller, &files, array, MAX_DESCRIPTORS as u32 + 1, Patience::None), Err(EINVAL));
}

#[test]
fn select_counts_bits_and_takes_trouble_for_readiness() {
    let (caller, files) = (caller(), descriptors());
    let select = |limit, mut sets: [u64; 3]| {
        select(&caller, &files, limit, sets.each_mut().map(address_of), Patience::None).map(|count| (count, sets))
    };
    assert_eq!(select(4, [0b1111; 3]), Ok((6, [0b0111, 0b0101, 0b1000])));
    assert_eq!(select(1, [0b1_0011, 0, 0]), Ok((1, [1, 0, 0])));
    assert_eq!(select(5, [0b1_0001, 0, 0]), Err(EBADF));
    assert_eq!(select(-1, [0; 3]), Err(EINVAL));
}
