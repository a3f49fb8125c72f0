//! What a pipe holds.
//!
//! The bytes lie together, but room is counted as Linux counts it, in pages that a write may leave part empty. That
//! decides when a write waits, makes writes of up to a page atomic, and gives packets their bounds.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::abi::{PAGE_SIZE, Result, Sink, Source};
use crate::file::ByteQueue;

const DEFAULT_PAGES: usize = 16;

#[derive(Clone, Copy)]
struct Page {
    unread: u16,
    filled: u16,
    is_packet: bool,
}

pub(super) struct Buffer {
    bytes: ByteQueue,
    pages: VecDeque<Page>,
    /// How many of `pages` are packets.
    packets: usize,
    pub(super) most_pages: usize,
}

impl Buffer {
    pub(super) fn new() -> Self {
        Self { bytes: ByteQueue::new(), pages: VecDeque::new(), packets: 0, most_pages: DEFAULT_PAGES }
    }

    #[inline]
    pub(super) fn bytes(&self) -> &ByteQueue {
        &self.bytes
    }

    #[inline]
    pub(super) fn used_pages(&self) -> usize {
        self.pages.len()
    }

    #[inline]
    pub(super) fn free_pages(&self) -> usize {
        self.most_pages - self.pages.len()
    }

    /// Takes what fits now. As in `pipe_write`, only the bytes beyond whole pages may join the last page.
    #[inline(always)]
    pub(super) fn write(&mut self, source: &mut Source, is_packet: bool) -> Result<usize> {
        let odd = source.remaining() % PAGE_SIZE;
        let joins = |last: &Page| !last.is_packet && usize::from(last.filled) + odd <= PAGE_SIZE;
        let joining = if self.pages.back().is_some_and(joins) { odd } else { 0 };
        let count = self.bytes.push(source, joining + self.free_pages() * PAGE_SIZE)?;
        let joined = joining.min(count);
        if let Some(last) = self.pages.back_mut() {
            last.unread += joined as u16;
            last.filled += joined as u16;
        }
        let mut left = count - joined;
        while left != 0 {
            let filled = left.min(PAGE_SIZE) as u16;
            self.pages.push_back(Page { unread: filled, filled, is_packet });
            self.packets += usize::from(is_packet);
            left -= usize::from(filled);
        }
        Ok(count)
    }

    /// Reads up to the end of the first packet. What does not fit of a packet is lost.
    #[inline(always)]
    pub(super) fn read(&mut self, sink: &mut Sink) -> Result<usize> {
        if self.packets == 0 {
            return self.bytes.pop(sink, usize::MAX).inspect(|&count| self.release(count));
        }
        let plain = self.pages.iter().take_while(|page| !page.is_packet);
        let (before, index) = plain.fold((0, 0), |(bytes, pages), page| (bytes + usize::from(page.unread), pages + 1));
        let end = before + self.pages.get(index).map_or(0, |packet| usize::from(packet.unread));
        let count = self.bytes.peek(0, sink, end)?;
        self.discard(if count > before { end } else { count });
        Ok(count)
    }

    /// What it holds, page by page, and whether each is a packet.
    pub(super) fn contents(&self) -> Result<Vec<(Vec<u8>, bool)>> {
        let mut offset = 0;
        let copy = |page: &Page| {
            let mut bytes = alloc::vec![0; page.unread.into()];
            offset += self.bytes.peek(offset, &mut Sink::Monitor(&mut bytes), usize::MAX)?;
            Ok((bytes, page.is_packet))
        };
        self.pages.iter().map(copy).collect()
    }

    pub(super) fn discard(&mut self, limit: usize) {
        let count = self.bytes.discard(limit);
        self.release(count);
    }

    #[inline(always)]
    fn release(&mut self, mut count: usize) {
        while let Some(first) = self.pages.front_mut() {
            if count < usize::from(first.unread) {
                first.unread -= count as u16;
                return;
            }
            count -= usize::from(first.unread);
            self.packets -= usize::from(first.is_packet);
            self.pages.pop_front();
        }
    }
}
