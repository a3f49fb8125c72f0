//! Out-of-band data: one byte of a stream that can be read ahead of its turn.

use linux_raw_sys::net::{MSG_OOB, MSG_PEEK, MSG_TRUNC};

use crate::abi::errno::EINVAL;
use crate::abi::{Result, Sink};
use crate::file::ByteQueue;
use crate::net::Incoming;

/// The ioctl that asks whether the next byte is the urgent one.
pub const SIOCATMARK: u32 = 0x8905;

/// Where the urgent byte is in a queue. It stays in the queue until a plain read passes it.
#[derive(Default)]
pub struct Urgent {
    /// How many bytes come before it, if there is one.
    mark: Option<usize>,
    is_unread: bool,
    /// `SO_OOBINLINE`.
    pub is_inline: bool,
}

impl Urgent {
    /// Makes the last of `length` queued bytes the urgent one.
    pub fn set(&mut self, length: usize) {
        (self.mark, self.is_unread) = (length.checked_sub(1), true);
    }

    /// Whether there is a byte that `MSG_OOB` has not taken.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.mark.is_some() && self.is_unread
    }

    /// How many bytes come before the urgent one, if there is one.
    #[inline]
    pub fn mark(&self) -> Option<usize> {
        self.mark
    }

    /// Makes the urgent byte an ordinary one.
    pub fn forget(&mut self) {
        self.mark = None;
    }

    pub fn is_at_mark(&self) -> bool {
        self.mark == Some(0)
    }

    /// For a plain read that starts `offset` bytes in: how many bytes it passes over, and the most that it takes.
    #[inline]
    pub fn window(&self, offset: usize) -> (usize, usize) {
        match self.mark {
            Some(mark) if mark == offset => (usize::from(!self.is_inline), usize::MAX),
            Some(mark) if mark > offset => (0, mark - offset),
            _ => (0, usize::MAX),
        }
    }

    /// How many of `length` queued bytes `FIONREAD` counts on a TCP socket.
    pub fn before_mark(&self, length: usize) -> usize {
        self.mark.filter(|_| !self.is_inline).map_or(length, |mark| mark.min(length))
    }

    /// So many bytes have left the queue.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.mark = self.mark.and_then(|mark| mark.checked_sub(count));
    }

    /// A read with `MSG_OOB`.
    pub fn read(
        &mut self,
        queue: &ByteQueue,
        flags: u32,
        sink: &mut Sink,
        extra: Option<&mut Incoming>,
    ) -> Result<usize> {
        let mark = self.mark.filter(|_| self.is_unread && !self.is_inline).ok_or(EINVAL)?;
        self.is_unread = flags & MSG_PEEK != 0;
        let count = queue.peek(mark, sink, 1)?;
        if let Some(extra) = extra {
            extra.flags |= if count == 0 { MSG_OOB | MSG_TRUNC } else { MSG_OOB };
        }
        Ok(count)
    }
}
