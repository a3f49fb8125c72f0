//! Reads and writes on a connection: on the copy and within the promised room while it is streamed, and otherwise as calls.
//!
//! An attempt may wait for the backend, so none is made from inside a wait on the socket's queue.

use alloc::sync::Arc;

use linux_raw_sys::general::RWF_NOWAIT;
use linux_raw_sys::net::{MSG_MORE, MSG_OOB, MSG_PEEK, MSG_TRUNC};
use sinter_machine::{HostFd, Lock};

use super::connection::{Connection, State};
use super::{Pending, running_thread};
use crate::abi::errno::{EAGAIN, EINVAL, EOPNOTSUPP, EPIPE, EPROTO, ERESTARTNOINTR};
use crate::abi::{Events, Result, Sink, Source};
use crate::net::bypass::proxy::message::{Mode, Operation, Reply, Request};
use crate::net::bypass::proxy::wire::{MOST_PAYLOAD_BYTES, Room};
use crate::net::{Call, Incoming};

/// The backend hears of fewer bytes read only with the next write, so a request and its reply take one message each way. It
/// is a quarter of the smallest receive buffer, which cannot close a window.
const UNREPORTED_BYTES: u32 = 512;

/// What has come of offering bytes to the wire.
enum Offer {
    Taken(usize),
    Called(Arc<Pending>),
    NoRoom,
}

impl State {
    #[inline]
    pub(super) fn note_received(&mut self, count: usize) {
        self.received += count as u64;
        if let Some(arrivals) = &mut self.arrivals {
            arrivals.note(self.received, self.unread.len().max(count));
        }
    }

    /// Adds the timestamp of a read that has left `after` bytes behind it.
    #[inline]
    fn stamp(&self, after: usize, extra: Option<&mut Incoming>) {
        if let Some((arrivals, extra)) = self.arrivals.as_ref().zip(extra) {
            extra.control.extend(arrivals.message(self.received - after as u64));
        }
    }
}

impl Connection {
    /// Waits, if the call may, until `is_due` says that another attempt is.
    #[inline]
    fn await_change(&self, call: &mut Call, wanted: Events, is_due: impl Fn(&State) -> bool) -> Result<()> {
        self.frontend.wire.watch()?;
        call.wait(&self.waiters, wanted, || {
            let state = self.state.lock();
            if self.has_left() || state.report.mode != Mode::Recalled && is_due(&state) { Ok(()) } else { Err(EAGAIN) }
        })
    }

    #[inline]
    pub(super) fn write(&self, call: &mut Call, source: &mut Source) -> Result<usize> {
        let (total, more) = (source.remaining(), call.has(MSG_MORE));
        let mut write_some = |call: &Call| {
            let fill = |room: &mut Room, length| room.copy(source).map(|()| length);
            self.write_some(call, source.remaining(), more, true, fill).inspect(|&count| source.skip(count))
        };
        let mut done = loop {
            match write_some(call) {
                Err(EAGAIN) => self.await_room(call)?,
                outcome => break outcome?,
            }
        };
        // An edge-triggered waiter takes a short write for a full buffer. An error is left for the next call.
        while done < total
            && !self.state.lock().report.summary.is_write_shut
            && let Ok(count @ 1..) = write_some(call)
        {
            done += count;
        }
        Ok(done)
    }

    /// `None` if the bytes have to go the ordinary way.
    pub(super) fn write_file(
        &self,
        call: &mut Call,
        file: &HostFd,
        offset: u64,
        length: usize,
    ) -> Option<Result<usize>> {
        loop {
            // The read is made under the wire's lock, so it must not sleep.
            let fill = |room: &mut Room, _| room.read(file, offset, RWF_NOWAIT).map_err(|_| EOPNOTSUPP);
            match self.write_some(call, length, false, false, fill) {
                Err(EOPNOTSUPP | ERESTARTNOINTR) => return None,
                Err(EAGAIN) => match self.await_room(call) {
                    Ok(()) => {}
                    Err(errno) => return Some(Err(errno)),
                },
                outcome => return Some(outcome),
            }
        }
    }

    fn await_room(&self, call: &mut Call) -> Result<()> {
        self.await_change(call, Events::OUT, |state| state.has_room() || state.report.summary.is_write_shut)
    }

    /// Sends one message of up to `length` bytes. `fill` is told how many fit, and says how many it has put in.
    #[inline]
    fn write_some(
        &self,
        call: &Call,
        length: usize,
        more: bool,
        may_call: bool,
        mut fill: impl FnMut(&mut Room, usize) -> Result<usize>,
    ) -> Result<usize> {
        loop {
            let offer = self.with(|state| self.offer(state, length, more, may_call, &mut fill));
            if !matches!(offer, Err(EAGAIN)) {
                self.frontend.wire.post();
            }
            match offer? {
                Offer::Taken(count) => return Ok(count),
                Offer::NoRoom => self.frontend.await_room(&call.caller.thread)?,
                Offer::Called(pending) => {
                    let Reply::Count(count) = pending.wait(self.frontend)?.reply else { return Err(EPROTO) };
                    return Ok(count as usize);
                }
            }
        }
    }

    #[inline]
    fn offer(
        &self,
        state: &mut State,
        length: usize,
        more: bool,
        may_call: bool,
        fill: impl FnOnce(&mut Room, usize) -> Result<usize>,
    ) -> Result<Offer> {
        let (room, pending) = match state.report.mode {
            _ if self.has_left() => return Err(ERESTARTNOINTR),
            Mode::Recalled => return Err(EAGAIN),
            _ if state.report.summary.is_write_shut => return Err(state.take_error(self.frontend).unwrap_or(EPIPE)),
            Mode::Streamed { .. } if length == 0 && !state.report.summary.state.is_opening() => {
                return Ok(Offer::Taken(0));
            }
            Mode::Streamed { limit } if state.written >= limit => return Err(EAGAIN),
            Mode::Streamed { limit } => ((limit - state.written) as usize, None),
            Mode::Called { .. } if !may_call => return Err(EOPNOTSUPP),
            Mode::Called { .. } => (
                usize::MAX,
                Some(Arc::new(Pending { thread: running_thread(), socket: None, answer: Lock::default() })),
            ),
        };
        let (handle, part) = (state.handle.ok_or_else(|| self.gone())?, length.min(room).min(MOST_PAYLOAD_BYTES));
        let (mut count, consumed) = (0, state.consumed);
        let is_sent = self.frontend.put_bytes(part, pending.as_ref(), |bytes| {
            count = fill(bytes, part)?;
            // As in the stack, a write that falls short holds nothing back.
            let more = count == part && if part == length { more } else { part < room };
            Ok(Request::On(
                handle,
                if pending.is_some() { Operation::Send { more } } else { Operation::Write { more, consumed } },
            ))
        })?;
        if is_sent && pending.is_none() {
            (state.written, state.consumed) = (state.written + count as u64, 0);
        }
        Ok(if is_sent { pending.map_or(Offer::Taken(count), Offer::Called) } else { Offer::NoRoom })
    }

    #[inline]
    pub(super) fn read(&self, call: &mut Call, sink: &mut Sink, mut extra: Option<&mut Incoming>) -> Result<usize> {
        if call.has(MSG_OOB) {
            return Err(EINVAL.because("there is no urgent data"));
        }
        let (skip, discards) = (call.has(MSG_PEEK).then(|| call.peek_offset.unwrap_or(0)), call.has(MSG_TRUNC));
        let is_due = |state: &State| state.unread_bytes() > skip.unwrap_or(0) || state.report.summary.is_read_shut;
        loop {
            let read = |state: &mut State| {
                let outcome = self.read_copy(state, skip, discards, sink, extra.as_deref_mut());
                (outcome, (state.consumed >= UNREPORTED_BYTES).then(|| state.report_reads(self.frontend)))
            };
            let (outcome, reported) = self.with(read);
            reported.inspect(|()| self.frontend.wire.post());
            let outcome = outcome.unwrap_or_else(|| self.read_by_call(skip, discards, sink, extra.as_deref_mut()));
            match outcome {
                Err(EAGAIN) => self.await_change(call, Events::IN, is_due)?,
                Ok(count) if skip.is_none() => return Ok(count).inspect(|_| self.flow(call.caller).received(count)),
                outcome => return outcome,
            }
        }
    }

    /// `None` if it takes a call.
    #[inline]
    fn read_copy(
        &self,
        state: &mut State,
        skip: Option<usize>,
        discards: bool,
        sink: &mut Sink,
        extra: Option<&mut Incoming>,
    ) -> Option<Result<usize>> {
        let start = skip.unwrap_or(0);
        let left = match state.report.mode {
            _ if self.has_left() => return Some(Err(ERESTARTNOINTR)),
            Mode::Called { .. } => return None,
            Mode::Recalled => return Some(Err(EAGAIN)),
            Mode::Streamed { .. } if state.unread.len() <= start => return Some(self.find_end(state)),
            Mode::Streamed { .. } => state.unread.len() - start,
        };
        let copied = match discards {
            true => Ok(left.min(sink.remaining())).inspect(|&count| sink.skip(count)),
            false => state.unread.peek(start, sink, left),
        };
        Some(copied.inspect(|&count| {
            state.stamp(left - count, extra);
            if skip.is_none() {
                state.consumed += state.unread.discard(count) as u32;
            }
        }))
    }

    /// What a read gives that finds no byte.
    fn find_end(&self, state: &mut State) -> Result<usize> {
        let summary = state.report.summary;
        match (!summary.has_peer_finished).then(|| state.take_error(self.frontend)).flatten() {
            Some(errno) => Err(errno),
            None if summary.is_read_shut => Ok(0),
            None => Err(EAGAIN),
        }
    }

    #[cold]
    fn read_by_call(
        &self,
        skip: Option<usize>,
        discards: bool,
        sink: &mut Sink,
        extra: Option<&mut Incoming>,
    ) -> Result<usize> {
        let length = sink.remaining().min(MOST_PAYLOAD_BYTES) as u32;
        let bytes = self.call(Operation::Receive { length, skip: skip.map(|skip| skip as u32) }, None)?.payload;
        self.with(|state| match state.report.mode {
            _ if !bytes.is_empty() => {
                state.note_received(bytes.len());
                state.stamp(state.unread.len(), extra);
                if discards { Ok(bytes.len()).inspect(|&count| sink.skip(count)) } else { sink.put(&bytes) }
            }
            Mode::Called { unread, .. } if unread as usize <= skip.unwrap_or(0) => self.find_end(state),
            Mode::Called { .. } if length == 0 => Ok(0),
            _ => Err(EAGAIN),
        })
    }
}
