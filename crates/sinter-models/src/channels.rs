//! The checks of a channel's rings and doorbell. Each thread is a monitor.

use std::sync::Arc;

use loom::sync::Notify;
use loom::thread::spawn;

use crate::channel::doorbell::{Change, Mailbox, Ring};
use crate::channel::ring::{Reader, Way, Writer};
use crate::channel::{Page, Side};
use crate::checks::model;
use crate::sync::atomic::AtomicU64;

const WRITER: Side = Side::Offerer;
const READER: Side = Side::Answerer;

struct Shared {
    rings: Box<Page>,
    mailboxes: Box<Page>,
    doorbells: [Notify; 2],
}

impl Shared {
    /// A channel whose reader is ready.
    fn new() -> Arc<Self> {
        // A page of loom's atomics does not fit its threads' stacks.
        let page = || (0..512).map(|_| AtomicU64::new(0)).collect::<Box<[_]>>().try_into().ok().unwrap();
        let shared = Self { rings: page(), mailboxes: page(), doorbells: Default::default() };
        Reader::new(READER).allow_start(&shared.rings);
        Arc::new(shared)
    }

    fn tell(&self, side: Side) {
        if Mailbox(side).post(&self.mailboxes, 40, Change { is_readable: true, ..Change::default() }) != Ring::Never {
            self.doorbells[side as usize].notify();
        }
    }

    /// Waits as a worker does, whose thread runs again only when a post has been collected.
    fn await_post(&self, side: Side) {
        let mut has_come = false;
        while !has_come {
            if Mailbox(side).prepare_sleep(&self.mailboxes) {
                self.doorbells[side as usize].wait();
            }
            Mailbox(side).collect(&self.mailboxes, |number, _| has_come = number == 40);
        }
    }

    fn write_byte(&self, writer: &mut Writer) -> bool {
        assert_eq!(writer.reserve(&self.rings, 1, 2).unwrap().len(), 1);
        writer.publish(&self.rings, 1, 0).unwrap()
    }
}

#[test]
fn a_reader_that_sleeps_hears_of_each_write() {
    model(|| {
        let (shared, mut reader, mut taken) = (Shared::new(), Reader::new(READER), 0);
        let far = shared.clone();
        let writing = spawn(move || {
            let mut writer = Writer::new(WRITER);
            for _ in 0..2 {
                assert!(far.write_byte(&mut writer));
                far.tell(READER);
            }
        });
        while taken < 2 {
            match reader.look(&shared.rings, 0).unwrap().unread {
                0 => shared.await_post(READER),
                count => (_, taken) = (reader.consume(&shared.rings, count), taken + count),
            }
        }
        writing.join().unwrap();
    });
}

#[test]
fn a_mailbox_that_is_no_longer_polled_misses_no_post() {
    model(|| {
        let (shared, mailbox) = (Shared::new(), Mailbox(READER));
        let far = shared.clone();
        let change = Change { is_readable: true, ..Change::default() };
        let posting = spawn(move || mailbox.post(&far.mailboxes, 40, change));
        let is_quiet = mailbox.stop_polling(&shared.mailboxes);
        assert!(posting.join().unwrap() == Ring::Now || !is_quiet);
    });
}

#[test]
fn a_writer_that_sleeps_hears_of_room() {
    model(|| {
        let (shared, mut writer) = (Shared::new(), Writer::new(WRITER));
        assert!(shared.write_byte(&mut writer) && shared.write_byte(&mut writer));
        let far = shared.clone();
        let reading = spawn(move || {
            let mut reader = Reader::new(READER);
            for _ in 0..2 {
                if reader.consume(&far.rings, 1).has_room {
                    far.tell(WRITER);
                }
            }
        });
        while !writer.has_drained_to(&shared.rings, 0).unwrap() {
            shared.await_post(WRITER);
        }
        reading.join().unwrap();
    });
}

#[test]
fn a_writer_that_waits_for_the_start_hears_of_it() {
    model(|| {
        let (shared, reader) = (Shared::new(), Reader::new(READER));
        reader.forbid_start(&shared.rings);
        let far = shared.clone();
        let reading = spawn(move || reader.allow_start(&far.rings));
        let waits = Writer::new(WRITER).awaits_reader(&shared.rings);
        assert!(reading.join().unwrap() || !waits);
    });
}

#[test]
fn a_byte_that_races_with_a_recall_goes_one_way() {
    model(|| {
        let (shared, mut reader) = (Shared::new(), Reader::new(READER));
        let far = shared.clone();
        let writing = spawn(move || {
            let mut writer = Writer::new(WRITER);
            let mut in_kernel = usize::from(writer.way(&far.rings) != Way::Ring || !far.write_byte(&mut writer));
            writer.settle(&far.rings, |part| (in_kernel += part.len(), Some(part.len())).1);
            in_kernel
        });
        reader.recall(&shared.rings);
        let left = reader.withdraw(&shared.rings).then(|| reader.look(&shared.rings, 0).unwrap().unread);
        let (in_kernel, look) = (writing.join().unwrap(), reader.look(&shared.rings, 0).unwrap());
        assert!(!look.is_recalled && left.is_none_or(|left| left == look.unread));
        assert_eq!(in_kernel + look.unread, 1);
    });
}

#[test]
fn a_ring_does_not_start_during_a_free_read_of_the_kernel() {
    model(|| {
        let (shared, mut reader) = (Shared::new(), Reader::new(READER));
        let far = shared.clone();
        let writing = spawn(move || far.write_byte(&mut Writer::new(WRITER)));
        reader.forbid_start(&shared.rings);
        let is_started = reader.look(&shared.rings, 0).unwrap().is_started;
        assert_eq!(writing.join().unwrap(), is_started);
    });
}
