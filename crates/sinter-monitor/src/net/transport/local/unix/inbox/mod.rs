//! What a Unix socket has been sent.

mod urgent;

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::mem;

use linux_raw_sys::net::{MSG_PEEK, MSG_TRUNC};
use sinter_machine::{HostFd, heap};

use super::flight::Rights;
use crate::abi::errno::{EAGAIN, EFAULT};
use crate::abi::{Errno, Result, Sink, Source};
use crate::file::{ByteQueue, OpenFile};
use crate::net::transport::call::Sleeper;
use crate::net::transport::credentials::Sender;
use crate::net::transport::stream::Successor;
use crate::net::transport::timestamp;
use crate::net::transport::urgent::Urgent;
use crate::wait::WaitQueue;

/// What a record counts against a buffer beside its bytes, as about a socket buffer's overhead does on Linux.
const RECORD_COST: usize = 768;

/// What travels with some bytes.
#[derive(Default)]
pub struct Label {
    pub rights: Rights,
    pub sender: Option<Sender>,
    /// The name of the socket that sent a datagram.
    pub from: Option<Arc<[u8]>>,
    /// The host socket that has that name.
    pub from_host: Option<Weak<HostFd>>,
    /// When a datagram came, if the receiver asks for that.
    pub time_ns: Option<u64>,
}

/// A datagram, or a stretch of a stream that has a label.
struct Record {
    /// Its place among all the bytes that the inbox has ever had.
    start: u64,
    length: usize,
    label: Label,
    was_peeked: bool,
}

/// What a read got beside its bytes. It must be dropped with no lock held.
#[derive(Default)]
pub struct Delivery {
    pub label: Label,
    /// The files that a peek saw.
    pub copies: Vec<OpenFile>,
    /// The files that came with urgent bytes, and that no later byte was there to deliver.
    lost: Vec<Rights>,
    pub is_truncated: bool,
    /// The queues of the senders that now have room.
    pub unblocked: Vec<Arc<WaitQueue>>,
}

impl Delivery {
    /// Whether the read has dropped files, and so made room, though it found no bytes.
    #[inline]
    pub fn has_lost(&self) -> bool {
        !self.lost.is_empty()
    }

    fn take_from(&mut self, label: &mut Label, is_peek: bool) {
        (self.label.sender, self.label.time_ns) = (label.sender, label.time_ns);
        self.label.from = label.from.clone();
        if is_peek {
            self.copies = label.rights.copy();
        } else {
            self.label.rights = mem::take(&mut label.rights);
        }
    }
}

/// The senders that wait for room.
#[derive(Default)]
struct Blocked {
    queues: Vec<Arc<WaitQueue>>,
    /// They are woken when the inbox costs no more than this.
    resume_at: usize,
}

#[derive(Default)]
pub struct Inbox {
    pub bytes: ByteQueue,
    pub reader: Sleeper,
    pub urgent: Urgent,
    pub error: Option<Errno>,
    /// Nothing more may be sent to it.
    pub is_shut: bool,
    /// Its socket is gone.
    pub is_dead: bool,
    /// `SO_PASSCRED`, or that it has not been accepted and may yet get that.
    pub wants_sender: bool,
    /// `SO_TIMESTAMP` or `SO_TIMESTAMPNS`, as the type of the control message.
    pub wants_time: Option<u32>,
    /// What carries on for its socket, once that has been handed over to the kernel.
    pub successor: Option<Successor>,
    records: VecDeque<Record>,
    /// How many bytes have left.
    consumed: u64,
    /// The places from which urgent bytes have been read, in order.
    gaps: VecDeque<u64>,
    blocked: Blocked,
}

impl Inbox {
    /// What it counts against its sender's buffer.
    #[inline]
    pub fn cost(&self) -> usize {
        self.bytes.len() + self.records.len() * RECORD_COST
    }

    pub fn datagrams(&self) -> usize {
        self.records.len()
    }

    pub fn next_datagram_bytes(&self) -> usize {
        self.records.front().map_or(0, |record| record.length)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.cost() == 0
    }

    /// Has a sender's queue woken when the inbox costs no more than `resume_at`.
    pub fn block(&mut self, queue: &Arc<WaitQueue>, resume_at: usize) {
        let queues = &mut self.blocked.queues;
        // The queue of a socket that has been closed is held by nobody else.
        queues.retain(|other| !Arc::ptr_eq(other, queue) && Arc::strong_count(other) > 1);
        self.blocked.resume_at = if queues.is_empty() { resume_at } else { resume_at.max(self.blocked.resume_at) };
        queues.push(queue.clone());
    }

    /// The queues of all senders that wait.
    pub fn unblock(&mut self) -> Vec<Arc<WaitQueue>> {
        mem::take(&mut self.blocked.queues)
    }

    #[inline]
    fn made_room(&mut self, delivery: &mut Delivery) {
        if !self.blocked.queues.is_empty() && self.cost() <= self.blocked.resume_at {
            delivery.unblocked = self.unblock();
        }
    }

    pub fn rights(&mut self) -> impl Iterator<Item = &mut Rights> {
        self.records.iter_mut().map(|record| &mut record.label.rights)
    }

    /// A copy of what it holds, as the messages that would fill it again.
    pub fn messages(&self, is_stream: bool) -> Result<Vec<(Vec<u8>, Vec<OpenFile>)>> {
        let (mut messages, mut offset) = (Vec::new(), 0);
        let mut copy_to = |end: usize, files: Vec<OpenFile>| {
            let mut bytes = alloc::vec![0; end.saturating_sub(offset)];
            offset += self.bytes.peek(offset, &mut Sink::Monitor(&mut bytes), usize::MAX)?;
            messages.extend((!is_stream || !bytes.is_empty()).then_some((bytes, files)));
            Result::Ok(())
        };
        for record in self.records.iter().filter(|record| !is_stream || !record.label.rights.is_empty()) {
            let place = |at: u64| at.saturating_sub(self.consumed) as usize;
            if is_stream {
                copy_to(place(record.start), Vec::new())?;
            }
            copy_to(place(record.start + record.length as u64), record.label.rights.copy())?;
        }
        if is_stream {
            copy_to(self.bytes.len(), Vec::new())?;
        }
        Ok(messages)
    }

    /// Takes out the oldest datagram.
    pub fn pop_datagram(&mut self) -> Result<Option<(Vec<u8>, Label)>> {
        let Some(length) = self.records.front().map(|record| record.length) else { return Ok(None) };
        let mut bytes = alloc::vec![0; length];
        self.bytes.peek(0, &mut Sink::Monitor(&mut bytes), length)?;
        self.consumed += self.bytes.discard(length) as u64;
        Ok(self.records.pop_front().map(|record| (bytes, record.label)))
    }

    /// Empties it, and returns the files that it held.
    pub fn clear(&mut self) -> Vec<Rights> {
        self.consumed += self.bytes.discard(usize::MAX) as u64;
        self.urgent.forget();
        self.gaps.clear();
        mem::take(&mut self.records).into_iter().map(|record| record.label.rights).collect()
    }

    /// A record takes memory even if its bytes take none.
    #[inline]
    fn reserve_record(&mut self) -> Result<()> {
        heap::check_room(0)?;
        self.records.try_reserve(1).map_err(|_| crate::abi::errno::ENOBUFS)
    }

    /// Appends up to `limit` bytes of a stream. They take the files of `label`.
    #[inline]
    pub fn put_bytes(&mut self, source: &mut Source, limit: usize, label: &mut Label) -> Result<usize> {
        let start = self.consumed + self.bytes.len() as u64;
        let is_labelled = label.sender.is_some() || !label.rights.is_empty();
        if is_labelled {
            self.reserve_record()?;
        }
        let length = self.bytes.push(source, limit)?;
        if is_labelled {
            match self.records.back_mut() {
                Some(last)
                    if label.rights.is_empty()
                        && last.label.rights.is_empty()
                        && last.label.sender == label.sender
                        && last.start + last.length as u64 == start =>
                {
                    last.length += length;
                }
                _ => self.records.push_back(Record { start, length, label: mem::take(label), was_peeked: false }),
            }
        }
        Ok(length)
    }

    /// Appends all of `source` as one datagram, or nothing.
    pub fn put_datagram(&mut self, source: &mut Source, label: &mut Label) -> Result<usize> {
        let (before, length) = (self.bytes.len(), source.remaining());
        self.reserve_record()?;
        if self.bytes.push(source, length)? < length {
            self.bytes.truncate(before);
            return heap::check_room(0).and(Err(EFAULT));
        }
        label.time_ns = self.wants_time.and_then(|_| timestamp::now_ns());
        let start = self.consumed + before as u64;
        self.records.push_back(Record { start, length, label: mem::take(label), was_peeked: false });
        Ok(length)
    }

    /// Reads from a stream. `EAGAIN` if there are no bytes.
    #[inline]
    pub fn take_bytes(&mut self, sink: &mut Sink, flags: u32, offset: usize, delivery: &mut Delivery) -> Result<usize> {
        let is_peek = flags & MSG_PEEK != 0;
        let has_marks = self.has_marks();
        let (skip, most) = if has_marks { self.pass_marks(offset, is_peek)? } else { (0, usize::MAX) };
        let first = offset + skip;
        if self.bytes.len() <= first {
            if !is_peek && self.bytes.is_empty() && !self.records.is_empty() {
                delivery.lost.extend(self.records.drain(..).map(|record| record.label.rights));
                self.made_room(delivery);
            }
            return Err(EAGAIN);
        }
        let most = if self.records.is_empty() { most } else { most.min(self.stretch(first)) };
        let count = if is_peek { self.bytes.peek(first, sink, most)? } else { self.bytes.pop(sink, most)? };
        if !self.records.is_empty() {
            self.deliver(first, count, is_peek, delivery);
        }
        if !is_peek {
            self.consumed += count as u64;
            if has_marks {
                self.urgent.advance(count);
                self.leave_marks(sink.remaining() != 0);
            }
            self.made_room(delivery);
        }
        Ok(count)
    }

    /// How far one read may go from `first`: to the end of a record with files, and not from one sender to another if
    /// the reader is told who they are.
    fn stretch(&self, first: usize) -> usize {
        let from = self.consumed + first as u64;
        let (mut end, mut sender) = (from, None);
        for record in self.records.iter().skip_while(|record| record.start + record.length as u64 <= from) {
            let gap = (record.start > end).then_some((None, record.start, false));
            let own = (record.label.sender, record.start + record.length as u64, !record.label.rights.is_empty());
            for (who, until, has_files) in gap.into_iter().chain([own]) {
                if self.wants_sender && *sender.get_or_insert(who) != who {
                    return (end - from) as usize;
                }
                end = until;
                if has_files {
                    return (end - from) as usize;
                }
            }
        }
        if sender.flatten().is_some() { (end - from) as usize } else { usize::MAX }
    }

    /// Gives the labels of the bytes that were read, and forgets the records that are used up.
    fn deliver(&mut self, first: usize, count: usize, is_peek: bool, delivery: &mut Delivery) {
        let from = self.consumed + first as u64;
        let end = from + count as u64;
        // A read of no bytes takes the files too, as on Linux.
        for record in self.records.iter_mut().take_while(|record| record.start < end.max(from + 1)) {
            let is_passed = record.start + record.length as u64 <= from;
            if !(is_passed && is_peek) && delivery.label.rights.is_empty() && delivery.copies.is_empty() {
                delivery.take_from(&mut record.label, is_peek);
            }
        }
        let is_used_up =
            |record: &mut Record| record.start + record.length as u64 <= end && record.label.rights.is_empty();
        while !is_peek && self.records.pop_front_if(is_used_up).is_some() {}
    }

    /// Reads a datagram. `EAGAIN` if there is none. A peek from an offset sees an empty one only once.
    pub fn take_datagram(
        &mut self,
        sink: &mut Sink,
        flags: u32,
        offset: Option<usize>,
        delivery: &mut Delivery,
    ) -> Result<usize> {
        let (has_offset, offset) = (offset.is_some(), offset.unwrap_or(0));
        let (is_peek, from) = (flags & MSG_PEEK != 0, self.consumed + offset as u64);
        let is_next = |record: &&mut Record| {
            !has_offset || record.start + record.length as u64 > from || record.start == from && !record.was_peeked
        };
        let record = self.records.iter_mut().find(is_next).ok_or(EAGAIN)?;
        record.was_peeked = true;
        let length = (record.start + record.length as u64 - from) as usize;
        let wanted = length.min(sink.remaining());
        let copied = self.bytes.peek(offset, sink, wanted);
        delivery.take_from(&mut record.label, is_peek);
        if self.wants_time.is_some() {
            // One that came before the option was set has the time of its first read.
            record.label.time_ns = record.label.time_ns.or_else(timestamp::now_ns);
            delivery.label.time_ns = record.label.time_ns;
        }
        delivery.is_truncated = wanted < length;
        if !is_peek {
            self.records.pop_front();
            self.consumed += self.bytes.discard(length) as u64;
            self.made_room(delivery);
        }
        if copied? < wanted {
            return Err(EFAULT);
        }
        Ok(if flags & MSG_TRUNC == 0 { wanted } else { length })
    }
}
