//! One direction of a channel.
//!
//! A stream is three runs of bytes, any of which may be empty: those that the kernel carried before the ring, those of
//! the ring, and those that the kernel carries after it. One shared word has the ring's tail and its state, so each
//! change of way is a single atomic step.
//!
//! | Flag | Set by | Meaning |
//! | --- | --- | --- |
//! | Ready | The reader | It is in no read of the kernel's that could run past the start of the ring |
//! | Started | The writer, in the place of Ready | The ring has had bytes, and the length of the first run is published |
//! | Sealed | Either | The ring takes no more bytes. A write that loses the race goes to the kernel |
//! | Recalled | The reader, as it seals | It asks for the unread bytes to be sent through the kernel |
//! | Settled | The writer | It has seen the seal, and may use the kernel again, so a recall comes too late |
//! | Moved | The writer | It has answered a recall, and published how many bytes the kernel took |

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Page, Side};

/// The most that a ring holds. It divides 2^32, at which offsets wrap.
pub const RING_BYTES: usize = 4 << 20;
/// The size of a channel's file: a page of words, and two rings.
pub const FILE_BYTES: usize = PAGE_BYTES + 2 * RING_BYTES;
const PAGE_BYTES: usize = 4096;

const READY: u64 = 1;
const STARTED: u64 = 2;
const SEALED: u64 = 4;
const RECALLED: u64 = 8;
const SETTLED: u64 = 16;
const MOVED: u64 = 32;

/// The words of a direction. Those that change with each message have a pair of cache lines for each side.
#[derive(Clone, Copy)]
enum Word {
    /// The tail, above the flags.
    State = 0,
    /// The offset that lies at the start of the ring's memory. It changes only while the ring is empty.
    Origin = 1,
    /// The length of the first run.
    Start = 2,
    MovedBytes = 3,
    /// The time of the last write, for the reader's figures.
    WrittenAt = 4,
    Head = 16,
    /// One more than the number of unread bytes at which the writer wants to be woken, or 0.
    WantsRoom = 32,
    /// Whether the writer's monitor wants to know when the ring is empty.
    WantsEmpty = 33,
    /// The size of the reader's receive buffer, or 0 until it has joined.
    Window = 34,
    Farewell = 35,
    /// Whether the writer asks the reader for a recall.
    WantsRecall = 36,
}

/// The peer has written something that no correct one would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// How a reader has left the channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Farewell {
    /// It has not, or it has died.
    None,
    /// The kernel tells the writer all that there is to tell.
    Orderly,
    /// It has closed with unread bytes, and the kernel cannot be made to say so.
    Reset,
}

/// A direction, by the side that writes it.
#[derive(Clone, Copy)]
struct Direction(Side);

impl Direction {
    #[inline]
    fn word(self, page: &Page, word: Word) -> &AtomicU64 {
        &page[self.0 as usize * 64 + word as usize]
    }

    #[inline]
    fn memory(self) -> Range<usize> {
        let start = PAGE_BYTES + self.0 as usize * RING_BYTES;
        start..start + RING_BYTES
    }

    /// The part of the file that has up to `length` bytes from `offset` on in one piece.
    #[inline]
    fn piece(self, origin: u32, offset: u32, length: usize) -> Range<usize> {
        let at = offset.wrapping_sub(origin) as usize % RING_BYTES;
        let start = self.memory().start + at;
        start..start + length.min(RING_BYTES - at)
    }
}

#[inline]
fn distance(head: u32, tail: u32) -> Result<usize, Corrupt> {
    Some(tail.wrapping_sub(head) as usize).filter(|&bytes| bytes <= RING_BYTES).ok_or(Corrupt)
}

/// Where a writer's next bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Through the kernel.
    Kernel,
    /// Into the ring.
    Ring,
    /// Through the kernel, once the writer has [settled](Writer::settle).
    Sealed,
}

/// The writing end.
pub struct Writer {
    direction: Direction,
    tail: u32,
    origin: u32,
    is_started: bool,
    is_settled: bool,
    /// How many bytes a recall has taken out of the ring, until the reader's head shows that.
    moved: Option<(u32, usize)>,
}

impl Writer {
    /// The end that `side` has.
    pub fn new(side: Side) -> Self {
        Self { direction: Direction(side), tail: 0, origin: 0, is_started: false, is_settled: false, moved: None }
    }

    /// Whether the ring has had bytes.
    #[inline]
    pub fn is_started(&self) -> bool {
        self.is_started
    }

    /// The ring's part of the file.
    pub fn memory(&self) -> Range<usize> {
        self.direction.memory()
    }

    /// Where the next bytes go. The ring must not be started while a write of the kernel's is under way.
    #[inline]
    pub fn way(&self, page: &Page) -> Way {
        match self.direction.word(page, Word::State).load(SeqCst) {
            _ if self.is_settled => Way::Kernel,
            state if state & SEALED != 0 => Way::Sealed,
            READY => Way::Ring,
            _ if self.is_started => Way::Ring,
            _ => Way::Kernel,
        }
    }

    /// Whether the reader has yet to let the ring start. If so, it says when it does.
    pub fn awaits_reader(&self, page: &Page) -> bool {
        self.direction.word(page, Word::WantsRoom).store(1, SeqCst);
        self.way(page) == Way::Kernel
    }

    /// How many bytes of the ring the reader has yet to take.
    #[inline]
    pub fn unread(&self, page: &Page) -> Result<usize, Corrupt> {
        let head = self.direction.word(page, Word::Head).load(SeqCst) as u32;
        let moved = self.moved.filter(|&(from, _)| from == head).map_or(0, |(_, bytes)| bytes);
        distance(head, self.tail).map(|bytes| bytes.saturating_sub(moved))
    }

    /// The size of the reader's receive buffer, if it has joined.
    #[inline]
    pub fn window(&self, page: &Page) -> Option<usize> {
        let bytes = self.direction.word(page, Word::Window).load(Relaxed).min(RING_BYTES as u64);
        (bytes != 0).then_some(bytes as usize)
    }

    /// Where to put up to `wanted` bytes, so that no more than `limit` are unread. An empty ring starts again at its
    /// first page, which keeps a connection's few bytes in the cache.
    #[inline]
    pub fn reserve(&mut self, page: &Page, wanted: usize, limit: usize) -> Result<Range<usize>, Corrupt> {
        let unread = self.unread(page)?;
        if unread == 0 {
            self.origin = self.tail;
            self.direction.word(page, Word::Origin).store(self.tail.into(), Relaxed);
        }
        Ok(self.direction.piece(self.origin, self.tail, wanted.min(limit.min(RING_BYTES).saturating_sub(unread))))
    }

    /// Notes the time of a write.
    #[inline]
    pub fn stamp(&self, page: &Page, now: u64) {
        self.direction.word(page, Word::WrittenAt).store(now, Relaxed);
    }

    /// Gives the reader `count` reserved bytes, after the `sent` that the kernel has taken. With false they are not
    /// sent, and the [way](Writer::way) has changed.
    #[inline]
    pub fn publish(&mut self, page: &Page, count: usize, sent: u64) -> Result<bool, Corrupt> {
        let (tail, state) = (self.tail.wrapping_add(count as u32), |tail: u32| u64::from(tail) << 32 | STARTED);
        if !self.is_started {
            self.direction.word(page, Word::Start).store(sent, Relaxed);
        }
        let expected = if self.is_started { state(self.tail) } else { READY };
        match self.direction.word(page, Word::State).compare_exchange(expected, state(tail), SeqCst, SeqCst) {
            Ok(_) => (self.tail, self.is_started) = (tail, true),
            Err(found) if found & SEALED != 0 || found == 0 && !self.is_started => return Ok(false),
            Err(_) => return Err(Corrupt),
        }
        Ok(true)
    }

    /// Whether at most `bytes` are unread. If not, the reader says when that is so.
    #[inline]
    pub fn has_drained_to(&self, page: &Page, bytes: usize) -> Result<bool, Corrupt> {
        if self.unread(page)? > bytes {
            self.direction.word(page, Word::WantsRoom).store(bytes as u64 + 1, SeqCst);
        }
        Ok(self.unread(page)? <= bytes)
    }

    /// Whether the ring is empty, so that its memory can be freed. If not, the reader says when it is.
    pub fn is_empty(&self, page: &Page) -> Result<bool, Corrupt> {
        if self.unread(page)? != 0 {
            self.direction.word(page, Word::WantsEmpty).store(1, SeqCst);
        }
        Ok(self.unread(page)? == 0)
    }

    /// Asks the reader to [recall](Reader::recall) what it has not read.
    pub fn ask_for_recall(&self, page: &Page) {
        self.direction.word(page, Word::WantsRecall).store(1, SeqCst);
    }

    /// Seals the ring and goes back to the kernel. For a recall, `resend` gives the kernel parts of the file, and says
    /// how many bytes it took. If it cannot tell, the recall stays unanswered, and the reader takes no further byte.
    pub fn settle(&mut self, page: &Page, mut resend: impl FnMut(Range<usize>) -> Option<usize>) {
        if core::mem::replace(&mut self.is_settled, true) {
            return;
        }
        let state = self.direction.word(page, Word::State);
        if state.fetch_or(SEALED | SETTLED, SeqCst) & RECALLED != 0 {
            let unread = self.unread(page).unwrap_or(0);
            let (head, mut moved) = (self.tail.wrapping_sub(unread as u32), 0);
            while moved < unread {
                match resend(self.direction.piece(self.origin, head.wrapping_add(moved as u32), unread - moved)) {
                    None => return,
                    Some(0) => break,
                    Some(count) => moved += count,
                }
            }
            self.moved = Some((head, moved));
            self.direction.word(page, Word::MovedBytes).store(moved as u64, Relaxed);
            state.fetch_or(MOVED, SeqCst);
        }
    }

    /// How the reader has left.
    pub fn farewell(&self, page: &Page) -> Farewell {
        match self.direction.word(page, Word::Farewell).load(SeqCst) {
            0 => Farewell::None,
            1 => Farewell::Orderly,
            _ => Farewell::Reset,
        }
    }
}

/// What a reader finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Look {
    /// How many bytes the kernel has yet to give before the ring's.
    pub before: u64,
    /// How many bytes the ring has.
    pub unread: usize,
    /// Whether the ring has had bytes.
    pub is_started: bool,
    /// Whether it takes no more.
    pub is_sealed: bool,
    /// Whether a recall is unanswered. Nothing may be read meanwhile.
    pub is_recalled: bool,
}

impl Look {
    /// Whether all that is left to read is the kernel's, for now.
    #[inline]
    pub fn is_kernels(&self) -> bool {
        !self.is_started || self.is_sealed && self.unread == 0 && !self.is_recalled
    }
}

/// Whom a read has to tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Freed {
    /// The writer waits for this much room.
    pub has_room: bool,
    /// Its monitor waits for the ring to be empty.
    pub is_empty: bool,
}

/// The reading end.
pub struct Reader {
    direction: Direction,
    head: u32,
    /// The tail at the last look, and the length of the first run once that is published. A writer that could take either
    /// back could make a read wait after `poll` has promised bytes.
    tail: u32,
    start: Option<u64>,
    /// How many bytes a recall has added to the first run.
    moved: u64,
    is_recalled: bool,
}

impl Reader {
    /// The end that `side` has.
    pub fn new(side: Side) -> Self {
        Self { direction: Direction(side.other()), head: 0, tail: 0, start: None, moved: 0, is_recalled: false }
    }

    /// The ring's part of the file.
    pub fn memory(&self) -> Range<usize> {
        self.direction.memory()
    }

    /// Tells the writer the size of the receive buffer.
    pub fn set_window(&self, page: &Page, bytes: usize) {
        self.direction.word(page, Word::Window).store(bytes.max(1) as u64, Relaxed);
    }

    /// Lets the writer start the ring. No read of the kernel's may be under way. Returns whether the writer
    /// [waits](Writer::awaits_reader) for that.
    #[inline]
    pub fn allow_start(&self, page: &Page) -> bool {
        self.direction.word(page, Word::State).compare_exchange(0, READY, SeqCst, SeqCst).is_ok()
            && self.direction.word(page, Word::WantsRoom).swap(0, SeqCst) != 0
    }

    /// Keeps the writer from starting the ring. If a look after this finds it not started, the kernel can be read freely.
    #[inline]
    pub fn forbid_start(&self, page: &Page) {
        let _ = self.direction.word(page, Word::State).compare_exchange(READY, 0, SeqCst, SeqCst);
    }

    /// What there is for a reader that has had `received` bytes from the kernel.
    #[inline]
    pub fn look(&mut self, page: &Page, received: u64) -> Result<Look, Corrupt> {
        let state = self.direction.word(page, Word::State).load(SeqCst);
        let tail = (state >> 32) as u32;
        let mut unread = distance(self.tail, tail).and(distance(self.head, tail))?;
        self.tail = tail;
        if self.is_recalled && state & MOVED != 0 {
            let moved = self.direction.word(page, Word::MovedBytes).load(Relaxed);
            unread = (unread as u64).checked_sub(moved).ok_or(Corrupt)? as usize;
            (self.head, self.moved, self.is_recalled) = (self.head.wrapping_add(moved as u32), moved, false);
            self.direction.word(page, Word::Head).store(self.head.into(), SeqCst);
        }
        let (is_started, is_sealed) = (state & STARTED != 0, state & SEALED != 0);
        let mut look = Look { before: 0, unread, is_started, is_sealed, is_recalled: self.is_recalled };
        if !look.is_kernels() {
            let start = self.start.get_or_insert_with(|| self.direction.word(page, Word::Start).load(Relaxed));
            look.before = start.saturating_add(self.moved).checked_sub(received).ok_or(Corrupt)?;
        }
        if !is_started && unread != 0 { Err(Corrupt) } else { Ok(look) }
    }

    /// Where `length` unread bytes lie that follow the first `skipped`, as far as they are in one piece.
    #[inline]
    pub fn piece(&self, page: &Page, skipped: usize, length: usize) -> Range<usize> {
        let origin = self.direction.word(page, Word::Origin).load(Relaxed) as u32;
        self.direction.piece(origin, self.head.wrapping_add(skipped as u32), length)
    }

    /// When the writer says that it last wrote.
    pub fn written_at(&self, page: &Page) -> u64 {
        self.direction.word(page, Word::WrittenAt).load(Relaxed)
    }

    /// Frees `count` bytes that have been copied out.
    #[inline]
    pub fn consume(&mut self, page: &Page, count: usize) -> Freed {
        self.head = self.head.wrapping_add(count as u32);
        self.direction.word(page, Word::Head).store(self.head.into(), SeqCst);
        let has_reached = |word| {
            let (word, state) = (self.direction.word(page, word), self.direction.word(page, Word::State));
            let (mark, unread) = (word.load(SeqCst), || ((state.load(SeqCst) >> 32) as u32).wrapping_sub(self.head));
            mark != 0 && u64::from(unread()) < mark && word.swap(0, SeqCst) != 0
        };
        Freed { has_room: has_reached(Word::WantsRoom), is_empty: has_reached(Word::WantsEmpty) }
    }

    /// Seals the ring. What it has can still be read.
    pub fn seal(&self, page: &Page) {
        self.direction.word(page, Word::State).fetch_or(SEALED, SeqCst);
    }

    /// Seals the ring, and asks the writer to send what it has through the kernel. False if it is too late for that.
    pub fn recall(&mut self, page: &Page) -> bool {
        self.is_recalled |= self.direction.word(page, Word::State).fetch_or(SEALED | RECALLED, SeqCst) & SETTLED == 0;
        self.is_recalled
    }

    /// Whether the writer has asked for a recall.
    pub fn is_asked_to_recall(&self, page: &Page) -> bool {
        self.direction.word(page, Word::WantsRecall).swap(0, SeqCst) != 0
    }

    /// Takes a recall back. False if the writer has begun to answer it.
    pub fn withdraw(&mut self, page: &Page) -> bool {
        self.is_recalled &= self.direction.word(page, Word::State).fetch_and(!RECALLED, SeqCst) & SETTLED != 0;
        !self.is_recalled
    }

    /// Says how the reader leaves, before the kernel can tell the writer of that.
    pub fn bid(&self, page: &Page, farewell: Farewell) {
        self.direction.word(page, Word::Farewell).store(farewell as u64, SeqCst);
    }
}
