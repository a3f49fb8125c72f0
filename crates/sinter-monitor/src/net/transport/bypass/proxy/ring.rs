//! The positions in one direction's ring of bytes. A position counts all that the ring has ever held.
//!
//! Each side keeps its own position to itself and only publishes it. The peer's is read once for each decision, and one
//! that makes no sense is `EPROTO`.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use sinter_channel::{Page, Side};
use sinter_machine::PAGE_SIZE;

use crate::abi::Result;
use crate::abi::errno::EPROTO;

/// Small enough to stay in the cache, and to bound the batch that one side works on while the other waits for the CPU.
pub const RING_BYTES: usize = 512 << 10;
/// A page of counters, and a ring for each side to write to.
pub const FILE_BYTES: usize = PAGE_SIZE + 2 * RING_BYTES;

/// The words of a ring, each in a cache line of its own. The mailboxes have the first half of the page.
const TAIL: usize = 0;
const HEAD: usize = 16;
const WANTS_ROOM: usize = 32;

#[inline]
fn word(page: &Page, writer: Side, which: usize) -> &AtomicU64 {
    &page[256 + 64 * writer as usize + which]
}

/// The offsets and lengths in the file of at most [`RING_BYTES`] from `position`. The second is often empty.
#[inline]
pub fn runs(writer: Side, position: u64, length: usize) -> [(usize, usize); 2] {
    let (start, offset) = (PAGE_SIZE + writer as usize * RING_BYTES, position as usize % RING_BYTES);
    let first = length.min(RING_BYTES - offset);
    [(start + offset, first), (start, length - first)]
}

/// How many bytes lie between two positions, if a ring can hold them.
#[inline]
fn distance(from: u64, to: u64) -> Result<usize> {
    to.checked_sub(from).filter(|&bytes| bytes <= RING_BYTES as u64).map(|bytes| bytes as usize).ok_or(EPROTO)
}

pub struct Writer {
    side: Side,
    pub tail: u64,
    /// As it was last read.
    head: u64,
}

impl Writer {
    pub fn new(side: Side) -> Self {
        Self { side, tail: 0, head: 0 }
    }

    /// Whether so many bytes fit. If not, the reader is asked to say when it has made room.
    #[inline]
    pub fn has_room(&mut self, page: &Page, bytes: usize) -> Result<bool> {
        Ok(self.fits(bytes) || self.look(page, bytes)? || {
            word(page, self.side, WANTS_ROOM).store(1, SeqCst);
            self.look(page, bytes)?
        })
    }

    #[inline]
    fn fits(&self, bytes: usize) -> bool {
        (self.tail - self.head) as usize + bytes <= RING_BYTES
    }

    fn look(&mut self, page: &Page, bytes: usize) -> Result<bool> {
        let head = word(page, self.side, HEAD).load(SeqCst);
        self.head = distance(head, self.tail).map(|_| head)?;
        Ok(self.fits(bytes))
    }

    /// Publishes bytes for which there was room.
    #[inline]
    pub fn advance(&mut self, page: &Page, bytes: usize) {
        self.tail += bytes as u64;
        word(page, self.side, TAIL).store(self.tail, Release);
    }
}

pub struct Reader {
    writer: Side,
    pub head: u64,
    /// How many bytes are known to wait.
    waiting: usize,
    released: u64,
}

impl Reader {
    pub fn new(writer: Side) -> Self {
        Self { writer, head: 0, waiting: 0, released: 0 }
    }

    /// How many bytes wait, at least. It is 0 only if none do.
    #[inline]
    pub fn waiting(&mut self, page: &Page) -> Result<usize> {
        if self.waiting == 0 {
            self.waiting = distance(self.head, word(page, self.writer, TAIL).load(Acquire))?;
        }
        Ok(self.waiting)
    }

    /// Passes over bytes, which must be among those that are known to wait.
    #[inline]
    pub fn advance(&mut self, bytes: usize) -> Result<()> {
        self.waiting = self.waiting.checked_sub(bytes).ok_or(EPROTO)?;
        self.head += bytes as u64;
        Ok(())
    }

    /// Gives the writer the room that was passed over, if it is worth that or no more waits. Returns whether to tell it.
    #[inline]
    pub fn release(&mut self, page: &Page) -> bool {
        let bytes = (self.head - self.released) as usize;
        if bytes == 0 || self.waiting != 0 && bytes < RING_BYTES / 4 {
            return false;
        }
        self.released = self.head;
        word(page, self.writer, HEAD).store(self.head, SeqCst);
        let wants_room = word(page, self.writer, WANTS_ROOM);
        wants_room.load(SeqCst) != 0 && wants_room.swap(0, Relaxed) != 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SIDE: Side = Side::Answerer;

    fn page() -> Page {
        [const { AtomicU64::new(0) }; 512]
    }

    #[test]
    fn a_full_ring_tells_its_writer_of_room_once() {
        let (page, mut writer, mut reader) = (page(), Writer::new(SIDE), Reader::new(SIDE));
        assert_eq!(writer.has_room(&page, RING_BYTES), Ok(true));
        writer.advance(&page, RING_BYTES);
        assert_eq!(writer.has_room(&page, 1), Ok(false));
        assert_eq!(reader.waiting(&page), Ok(RING_BYTES));
        for is_told in [true, false] {
            reader.advance(RING_BYTES / 2).unwrap();
            assert_eq!(reader.release(&page), is_told);
        }
        assert_eq!((reader.waiting(&page), writer.has_room(&page, RING_BYTES)), (Ok(0), Ok(true)));
    }

    proptest! {
        #[test]
        fn no_word_of_the_peer_leads_outside_the_ring(
            steps in prop::collection::vec((prop_oneof![0..4 * RING_BYTES as u64, any::<u64>()], 0..=RING_BYTES), 1..50),
        ) {
            let (page, mut writer, mut reader) = (page(), Writer::new(SIDE), Reader::new(SIDE));
            let is_inside = |(start, length): (usize, usize)| start >= FILE_BYTES - RING_BYTES && start + length <= FILE_BYTES;
            for (lie, bytes) in steps {
                [HEAD, TAIL].into_iter().for_each(|which| word(&page, SIDE, which).store(lie, Relaxed));
                if reader.waiting(&page).is_ok_and(|waiting| waiting >= bytes) {
                    prop_assert!(runs(SIDE, reader.head, bytes).into_iter().all(is_inside));
                    prop_assert!(reader.advance(bytes).is_ok());
                } else {
                    prop_assert!(bytes == 0 || reader.advance(bytes).is_err());
                }
                if writer.has_room(&page, bytes) == Ok(true) {
                    prop_assert!(runs(SIDE, writer.tail, bytes).into_iter().all(is_inside));
                    writer.advance(&page, bytes);
                    prop_assert!(writer.tail - writer.head <= RING_BYTES as u64);
                }
            }
        }
    }
}
