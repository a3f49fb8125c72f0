//! Random schedules of two honest ends, and random words and messages from a hostile one.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sinter_channel::doorbell::{Change, Mailbox, NUMBERS, Ring};
use sinter_channel::handshake::{Answer, Handshake, Offer, Phase};
use sinter_channel::proof::{Claim, NAME};
use sinter_channel::ring::{Corrupt, FILE_BYTES, RING_BYTES, Reader, Way, Writer};
use sinter_channel::{Page, Side};

fn page() -> Page {
    std::array::from_fn(|_| AtomicU64::new(0))
}

/// One direction. A byte's value is its offset in the stream, and runs of them stand for the bytes themselves.
struct Stream {
    page: Page,
    writer: Writer,
    reader: Reader,
    /// The runs in the file, each with where it starts there.
    file: Vec<(usize, Range<u64>)>,
    kernel: VecDeque<Range<u64>>,
    written: u64,
    sent: u64,
    read: u64,
    received: u64,
}

/// The bytes in a part of the file, which must be one run.
fn run_in(file: &[(usize, Range<u64>)], part: Range<usize>) -> Range<u64> {
    let value_at = |at: usize| {
        let has = |(start, run): &&(usize, Range<u64>)| (*start..start + (run.end - run.start) as usize).contains(&at);
        file.iter().rfind(has).map(|(start, run)| run.start + (at - start) as u64).expect("the byte was written")
    };
    let run = value_at(part.start)..value_at(part.end - 1) + 1;
    assert_eq!(run.end - run.start, part.len() as u64);
    run
}

impl Stream {
    fn settle(&mut self, mut room: usize) {
        self.writer.settle(&self.page, |part| {
            let count = part.len().min(room);
            room -= count;
            self.kernel.extend((count != 0).then(|| run_in(&self.file, part.start..part.start + count)));
            Some(count)
        });
    }

    /// `between` runs after the copy and before it is published.
    fn write(&mut self, count: usize, between: impl FnOnce(&mut Self)) {
        if self.writer.way(&self.page) == Way::Ring {
            let part = self.writer.reserve(&self.page, count, RING_BYTES).unwrap();
            if part.is_empty() {
                return;
            }
            self.file.push((part.start, self.written..self.written + part.len() as u64));
            between(self);
            if self.writer.publish(&self.page, part.len(), self.sent).unwrap() {
                return self.written += part.len() as u64;
            }
        }
        if self.writer.way(&self.page) == Way::Sealed {
            self.settle(count);
        }
        self.kernel.push_back(self.written..self.written + count as u64);
        (self.written, self.sent) = (self.written + count as u64, self.sent + count as u64);
    }

    /// `between` runs after the look and before the kernel is read.
    fn read(&mut self, room: usize, between: impl FnOnce(&mut Self)) {
        self.reader.forbid_start(&self.page);
        let look = self.reader.look(&self.page, self.received).unwrap();
        between(self);
        let limit = if look.is_kernels() { u64::MAX } else { look.before };
        if look.is_recalled {
        } else if let Some(run) = self.kernel.front_mut().filter(|_| limit != 0) {
            let count = (run.end - run.start).min(limit).min(room as u64);
            assert_eq!(run.start, self.read);
            (run.start, self.read, self.received) = (run.start + count, self.read + count, self.received + count);
            self.kernel.retain(|run| !run.is_empty());
        } else if limit == 0 && look.unread != 0 {
            let part = self.reader.piece(&self.page, 0, look.unread.min(room));
            let run = run_in(&self.file, part.clone());
            assert_eq!(run.start, self.read);
            self.read = run.end;
            self.reader.consume(&self.page, part.len());
        }
        self.reader.allow_start(&self.page);
    }
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![1..10usize, 1..RING_BYTES]
}

fn word() -> impl Strategy<Value = u64> {
    prop_oneof![
        any::<u64>(),
        0..64u64,
        (0..2 * RING_BYTES as u64, 0..64u64).prop_map(|(tail, flags)| tail << 32 | flags)
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_byte_arrives_once_and_in_order(steps in vec((0..60u8, size(), size()), 0..80)) {
        let (writer, reader, (file, kernel, written, sent, read, received)) =
            (Writer::new(Side::Offerer), Reader::new(Side::Answerer), Default::default());
        let mut stream = Stream { page: page(), writer, reader, file, kernel, written, sent, read, received };
        for (step, first, second) in steps {
            match step {
                0 => stream.reader.seal(&stream.page),
                1 => _ = stream.reader.recall(&stream.page),
                2 => _ = stream.reader.withdraw(&stream.page),
                3 => stream.settle(first),
                4 => stream.write(first, |it| _ = it.reader.recall(&it.page)),
                5..15 => stream.write(first, |it| it.read(second, |_| {})),
                15..35 => stream.write(first, |_| {}),
                35..45 => stream.read(first, |it| it.write(second, |_| {})),
                45 => stream.read(first, |it| (it.write(second, |_| {}), it.settle(0), it.write(second, |_| {})).0),
                _ => stream.read(first, |_| {}),
            }
        }
        stream.reader.withdraw(&stream.page);
        (0..200).for_each(|_| stream.read(usize::MAX, |_| {}));
        prop_assert_eq!(stream.read, stream.written);
    }

    #[test]
    fn a_scribbled_page_gives_no_range_outside_its_ring(steps in vec((0..8u8, 0..2usize, 0..11usize, word(), size()), 0..80)) {
        let (page, mut writer, mut reader) = (page(), Writer::new(Side::Offerer), Reader::new(Side::Offerer));
        let (outbound, inbound) = (writer.memory(), reader.memory());
        let lies_in = |part: Range<usize>, ring: &Range<usize>| ring.start <= part.start && part.end <= ring.end.min(FILE_BYTES);
        for (step, direction, index, word, size) in steps {
            page[direction * 64 + [0, 0, 1, 2, 3, 16, 32, 33, 34, 35, 36][index]].store(word, Relaxed);
            match step {
                0..3 => if let Ok(part) = writer.reserve(&page, size, writer.window(&page).unwrap_or(size)) {
                    prop_assert!(part.len() <= size && lies_in(part.clone(), &outbound));
                    let _ = (writer.publish(&page, part.len(), 0), writer.has_drained_to(&page, size));
                },
                3 => writer.settle(&page, |part| (assert!(lies_in(part.clone(), &outbound)), Some(part.len())).1),
                4 => _ = reader.recall(&page),
                _ => if let Ok(look) = reader.look(&page, size as u64 % 3) {
                    let part = reader.piece(&page, 0, look.unread);
                    prop_assert!(look.unread <= RING_BYTES && lies_in(part.clone(), &inbound));
                    reader.consume(&page, part.len());
                },
            }
        }
    }

    #[test]
    fn a_mailbox_gives_what_was_posted_and_rings_once(posts in vec((0..NUMBERS, 0..3usize), 1..50), junk in vec(any::<u64>(), 256)) {
        let (page, mailbox) = (page(), Mailbox(Side::Answerer));
        prop_assert!(mailbox.prepare_sleep(&page));
        let change = |kind| Change { is_readable: kind == 0, is_writable: kind == 1, needs_monitor: kind == 2 };
        let rings = posts.iter().map(|&(number, kind)| mailbox.post(&page, number, change(kind)));
        prop_assert_eq!(rings.filter(|&ring| ring != Ring::Never).collect::<Vec<_>>(), [Ring::Soon]);
        let mut found = std::collections::BTreeSet::new();
        mailbox.collect(&page, |number, it| {
            found.extend((0..3).filter(|&kind| [it.is_readable, it.is_writable, it.needs_monitor][kind]).map(|kind| (number, kind)));
        });
        prop_assert!(mailbox.stop_polling(&page));
        prop_assert!(posts.iter().all(|&(number, kind)| mailbox.post(&page, number, change(kind)) == Ring::Now));
        prop_assert_eq!(found, posts.into_iter().collect());
        page.iter().zip(junk).for_each(|(word, junk)| word.store(junk, Relaxed));
        mailbox.collect(&page, |number, _| assert!(number < NUMBERS));
    }

    #[test]
    fn only_whole_messages_are_taken(words in any::<[u64; 3]>(), at in 0..32usize, flip in 1..=255u8, length in 0..40usize) {
        let offer = Offer { key: words[0], space: words[2] };
        let answer = Answer { link: words[0], number: words[1] as usize % NUMBERS };
        prop_assert_eq!(Offer::from_bytes(&offer.to_bytes()), Some(offer));
        prop_assert_eq!(Answer::from_bytes(&answer.to_bytes()), Some(answer));
        let mut bytes = answer.to_bytes().to_vec();
        bytes[at] ^= flip;
        prop_assert!(Answer::from_bytes(&bytes).is_none_or(|it| at >= 8 && it != answer && it.number < NUMBERS));
        bytes.resize(length, 0);
        prop_assert!(length == 32 || Offer::from_bytes(&bytes).is_none());
    }

    #[test]
    fn a_proof_holds_for_one_claim_of_one_socket(inode in any::<u32>(), claimed in any::<u32>(), junk in vec(any::<u8>(), 0..60)) {
        let (inode, claim) = (u64::from(inode), Claim::File(claimed.into()));
        let line = |data: u64, inode: u64| format!("tfd: {:8} events: {:8x} data: {data:16x}  pos:0 ino:{inode:x} sdev:9\n", 7, 0x18);
        let (start, entries) = ("pos:\t0\nflags:\t02\nmnt_id:\t17\nino:\t1\n", line(claim.data(), inode) + &line(claim.data() + 4, inode + 1));
        let info = [start, &line(NAME, 5), &entries].concat().into_bytes();
        prop_assert_eq!(claim.maker(&info, 9, inode), Some(5));
        prop_assert_eq!(Claim::ReplySocket(claimed.into()).maker(&info, 9, inode), None);
        let (nameless, of_another_kind) = ([start, &entries].concat(), [start, "name:\t\n", &line(NAME, 5), &entries].concat());
        for (info, device, inode) in [(&info[..], 9, inode + 1), (&info, 8, inode), (&junk, 9, inode), (nameless.as_bytes(), 9, inode), (of_another_kind.as_bytes(), 9, inode)] {
            prop_assert_eq!(claim.maker(info, device, inode), None);
        }
    }

    /// Messages are delayed, reordered and lost. An answer that an offer has been given up for joins nobody.
    #[test]
    fn an_end_has_one_channel_at_most_and_none_after_it_closes(steps in vec((0..7u8, 0..2usize, any::<usize>()), 0..60)) {
        let (mut ends, mut channels, mut made) = (<[Handshake; 2]>::default(), [None; 2], 0);
        let (mut offers, mut answers, mut is_closed) = (Vec::new(), Vec::new(), [false; 2]);
        for (step, side, pick) in steps {
            match step {
                0 | 1 => offers.extend(ends[side].offer().map(|attempt| (side, attempt))),
                2 | 3 if !offers.is_empty() => {
                    let (from, attempt) = offers.swap_remove(pick % offers.len());
                    let is_answered = step == 2 && ends[1 - from].answer(from == 0);
                    if is_answered {
                        made += 1;
                        channels[1 - from] = Some(made);
                    }
                    answers.push((from, attempt, is_answered.then_some(made)));
                }
                4 | 5 if !answers.is_empty() => {
                    let (to, attempt, channel) = answers.swap_remove(pick % answers.len());
                    let had = channels[to];
                    if ends[to].conclude(attempt, channel.is_some()) {
                        prop_assert_eq!(had, None);
                        channels[to] = channel;
                    }
                    prop_assert!(!ends[to].awaits(attempt));
                }
                6 if pick % 4 == 0 => (_, is_closed[side]) = (ends[side].close(), true),
                6 => (_, channels[side]) = (ends[side].discard(), None),
                _ => {}
            }
            for side in 0..2 {
                prop_assert_eq!(ends[side].phase() == Phase::Closed, is_closed[side]);
                prop_assert!(is_closed[side] || (ends[side].phase() == Phase::Joined) == channels[side].is_some());
            }
        }
    }
}

#[test]
fn a_writer_cannot_take_back_what_the_reader_has_seen() {
    let (page, mut writer, mut reader) = (page(), Writer::new(Side::Offerer), Reader::new(Side::Answerer));
    reader.allow_start(&page);
    assert_eq!(writer.publish(&page, 5, 0), Ok(true));
    let (look, state) = (reader.look(&page, 0), page[0].load(Relaxed));
    page[2].store(100, Relaxed);
    assert_eq!(reader.look(&page, 0), look);
    page[0].store(state - (1 << 32), Relaxed);
    assert_eq!(reader.look(&page, 0), Err(Corrupt));
}

#[test]
fn offers_become_rare_and_short_connections_make_none() {
    let mut end = Handshake::default();
    let offers: Vec<u64> = (1..=100_000).filter(|calls| end.count(calls * 10).is_some()).collect();
    assert!(offers[0] == 128 && offers.len() == 10, "{offers:?}");
}

#[test]
fn of_two_offers_that_cross_the_clients_stands() {
    let [mut client, mut server] = <[Handshake; 2]>::default();
    let (own, other) = (client.offer().unwrap(), server.offer().unwrap());
    assert!(!client.answer(false) && server.answer(true));
    assert!(client.conclude(own, true) && !server.conclude(other, false));
}
