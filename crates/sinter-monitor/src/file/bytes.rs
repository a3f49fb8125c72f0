//! A queue of bytes in chunks, for pipes and sockets.
//!
//! A queue keeps one tiny chunk for itself, so that short messages touch no allocator. All others go back to the heap as
//! soon as they are read.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::mem;

use sinter_machine::heap;

use crate::abi::errno::ENOMEM;
use crate::abi::{PAGE_SIZE, Result, Sink, Source};

const TINY_BYTES: usize = 256;
const SMALL_BYTES: usize = 4 << 10;
const LARGE_BYTES: usize = heap::BUFFER_BYTES;

/// Bytes that were written and not yet read. Its owner bounds its length.
#[derive(Default)]
pub struct ByteQueue {
    /// The oldest bytes, from `start` on. It is empty only if the whole queue is.
    head: Vec<u8>,
    start: usize,
    /// The chunks after `head`. None is empty.
    rest: VecDeque<Vec<u8>>,
    /// The tiny chunk, while `head` is another.
    spare: Vec<u8>,
    length: usize,
}

impl ByteQueue {
    /// An empty queue, which holds no memory.
    pub const fn new() -> Self {
        Self { head: Vec::new(), start: 0, rest: VecDeque::new(), spare: Vec::new(), length: 0 }
    }

    /// How many bytes it holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it holds none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Appends up to `limit` bytes, and returns how many. A fault, or want of memory, is an error only if it came before
    /// any byte.
    #[inline(always)]
    pub fn push(&mut self, source: &mut Source, limit: usize) -> Result<usize> {
        let wanted = limit.min(source.remaining());
        if self.rest.is_empty() && wanted <= self.head.capacity() - self.head.len() {
            self.length += source.append_to(&mut self.head, wanted)?;
            return Ok(wanted);
        }
        self.push_chunks(source, wanted)
    }

    #[inline(never)]
    fn push_chunks(&mut self, source: &mut Source, wanted: usize) -> Result<usize> {
        let mut done = 0;
        while done < wanted {
            // A write of up to a page is not cut short for want of memory, since a pipe takes it whole or not at all.
            let room = if done == 0 || wanted > PAGE_SIZE { heap::check_room(0) } else { Ok(()) };
            match room.and_then(|()| self.push_some(source, wanted - done)) {
                Ok(count) => done += count,
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(done)
    }

    /// Fills the last chunk, or else a new one.
    fn push_some(&mut self, source: &mut Source, wanted: usize) -> Result<usize> {
        let last = self.rest.back_mut().unwrap_or(&mut self.head);
        let room = last.capacity() - last.len();
        if room != 0 && self.length != 0 {
            return source.append_to(last, room.min(wanted)).inspect(|count| self.length += count);
        }
        let size = match self.length + wanted {
            ..=TINY_BYTES if self.length == 0 => TINY_BYTES,
            total if total < LARGE_BYTES / 2 => SMALL_BYTES,
            _ => LARGE_BYTES,
        };
        let mut chunk = Vec::new();
        chunk.try_reserve_exact(size).map_err(|_| ENOMEM)?;
        let count = source.append_to(&mut chunk, wanted.min(size))?;
        if self.length == 0 {
            self.spare = mem::replace(&mut self.head, chunk);
        } else {
            self.rest.push_back(chunk);
        }
        self.length += count;
        Ok(count)
    }

    /// Moves up to `limit` bytes into `sink`, and returns how many. A fault is an error only if it came before any byte.
    #[inline(always)]
    pub fn pop(&mut self, sink: &mut Sink, limit: usize) -> Result<usize> {
        let count = if self.rest.is_empty() {
            sink.put(prefix(&self.head[self.start..], limit))?
        } else {
            self.peek(0, sink, limit)?
        };
        Ok(self.discard(count))
    }

    /// Like [`ByteQueue::pop`], but it starts `offset` bytes in and leaves the queue as it is.
    pub fn peek(&self, offset: usize, sink: &mut Sink, limit: usize) -> Result<usize> {
        let (wanted, mut done) = (limit.min(sink.remaining()), 0);
        for piece in self.pieces(offset) {
            match sink.put(prefix(piece, wanted - done)) {
                Ok(count) => done += count,
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
            }
            if done == wanted {
                break;
            }
        }
        Ok(done)
    }

    /// The bytes from `offset` on, in pieces that are not empty.
    pub fn pieces(&self, mut offset: usize) -> impl Iterator<Item = &[u8]> {
        let chunks = core::iter::once(&self.head[self.start..]).chain(self.rest.iter().map(Vec::as_slice));
        chunks.filter_map(move |chunk| {
            let skipped = offset.min(chunk.len());
            offset -= skipped;
            Some(&chunk[skipped..]).filter(|piece| !piece.is_empty())
        })
    }

    /// Drops up to `limit` of the oldest bytes, and returns how many.
    #[inline(always)]
    pub fn discard(&mut self, limit: usize) -> usize {
        let count = limit.min(self.length);
        self.length -= count;
        self.start += count;
        if self.length == 0 && self.head.capacity() <= TINY_BYTES && self.rest.is_empty() {
            self.head.clear();
            self.start = 0;
        } else if self.start >= self.head.len() {
            self.retire_chunks();
        }
        count
    }

    /// Drops the newest bytes, and keeps the first `length`.
    pub fn truncate(&mut self, length: usize) {
        while self.length > length {
            let last = self.rest.back_mut().unwrap_or(&mut self.head);
            let count = last.len().min(self.length - length);
            last.truncate(last.len() - count);
            self.length -= count;
            self.rest.pop_back_if(|last| last.is_empty());
        }
        if self.length == 0 {
            self.start = 0;
            self.head = Vec::new();
        }
    }

    /// Lets go of the chunks that lie before `start`.
    #[inline(never)]
    fn retire_chunks(&mut self) {
        while !self.head.is_empty() && self.start >= self.head.len() {
            self.start -= self.head.len();
            let mut read = mem::take(&mut self.head);
            if read.capacity() <= TINY_BYTES {
                read.clear();
                self.spare = read;
            }
            self.head = self.rest.pop_front().unwrap_or_else(|| mem::take(&mut self.spare));
        }
        if self.length == 0 && self.rest.capacity() > 16 {
            self.rest = VecDeque::new();
        }
    }
}

#[inline]
fn prefix(bytes: &[u8], limit: usize) -> &[u8] {
    &bytes[..limit.min(bytes.len())]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn held_bytes(queue: &ByteQueue) -> usize {
        [&queue.head, &queue.spare].into_iter().chain(&queue.rest).map(Vec::capacity).sum()
    }

    fn size() -> impl Strategy<Value = usize> {
        prop_oneof![0..4usize, 250..260usize, 4090..4100usize, 0..40_000usize, 65_530..140_000usize]
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(200))]

        #[test]
        fn behaves_as_a_plain_queue(steps in prop::collection::vec((0..6, size(), size()), 1..40)) {
            let pattern: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(600);
            let (mut queue, mut model) = (ByteQueue::new(), Vec::new());
            for (index, (kind, size, other)) in steps.into_iter().enumerate() {
                let mut room = vec![0; size];
                match kind {
                    0 | 1 => {
                        let bytes = &pattern[index..index + size];
                        prop_assert_eq!(queue.push(&mut Source::Monitor(bytes), other), Ok(size.min(other)));
                        model.extend_from_slice(prefix(bytes, other));
                    }
                    2 => {
                        let count = queue.pop(&mut Sink::Monitor(&mut room), other).unwrap();
                        prop_assert!(room[..count] == *prefix(&model, size.min(other)));
                        model.drain(..count);
                    }
                    3 => {
                        let count = queue.peek(other, &mut Sink::Monitor(&mut room), usize::MAX).unwrap();
                        prop_assert!(room[..count] == *prefix(model.get(other..).unwrap_or(&[]), size));
                    }
                    4 => {
                        queue.truncate(size);
                        model.truncate(size);
                    }
                    _ => prop_assert_eq!(queue.discard(size), model.drain(..size.min(model.len())).len()),
                }
                prop_assert_eq!(queue.len(), model.len());
                let slack = if model.is_empty() { 0 } else { 2 * LARGE_BYTES };
                prop_assert!(held_bytes(&queue) <= model.len() + slack + TINY_BYTES);
            }
            prop_assert!(queue.pieces(0).collect::<Vec<_>>().concat() == model);
        }
    }

    #[test]
    fn short_messages_reuse_one_chunk() {
        let (mut queue, mut places) = (ByteQueue::new(), Vec::new());
        for size in [1, 100_000, 200] {
            queue.push(&mut Source::Monitor(&vec![7; size]), size).unwrap();
            places.push(queue.head.as_ptr());
            queue.discard(size);
        }
        assert_eq!(places[0], places[2]);
    }

    #[test]
    fn a_fault_adds_nothing() {
        let mut queue = ByteQueue::new();
        let mut spans = [crate::abi::Span { address: usize::MAX - 9000, length: 5000 }];
        assert_eq!(queue.push(&mut Source::Guest(&mut spans), 5000), Err(crate::abi::errno::EFAULT));
        assert_eq!((queue.len(), held_bytes(&queue)), (0, 0));
    }
}
