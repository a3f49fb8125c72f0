//! A frontend's hold on a connection.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddr};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::net::{IPPROTO_TCP, SHUT_RDWR, SOCK_STREAM};
use sinter_machine::heap;
use sinter_nic::Protocol;
use sinter_tcp::{ConnectionId, Error, Stack, State, Summary};

use super::{Outlet, check};
use crate::abi::errno::{EAGAIN, EPROTO};
use crate::abi::{Events, Result};
use crate::fs;
use crate::net::bypass::proxy::message::{Change, Handle, Mode, Notice, Operation, Reply, Report};
use crate::net::bypass::proxy::wire::{MOST_PAYLOAD_BYTES, Payload};
use crate::net::bypass::stream::{Connection, Failure};
use crate::net::bypass::{self, Bypass, Ticket};
use crate::net::transport::stream::Stream;
use crate::net::{Base, Kind};

/// That of a connection which the stack has forgotten.
const GONE: Summary = Summary {
    state: State::Closed,
    error: Some(Error::Reset),
    has_peer_finished: false,
    is_read_shut: true,
    is_write_shut: true,
    low_water: 1,
};

/// Dropping it lets go of the connection.
pub struct Held {
    connection: Arc<Connection>,
    /// What the frontend was last told.
    told: Report,
    is_streamed: bool,
    /// How many of the unread bytes the frontend has a copy of.
    copied: usize,
    /// The bytes that were streamed to the stack in this epoch, how many may be, and the total at which more room is due.
    written: u64,
    limit: u64,
    renew_at: u64,
    /// What another domain has been given, or is about to be.
    ticket: Option<Ticket>,
    pub resets: bool,
}

impl Held {
    pub fn new(connection: Arc<Connection>) -> Self {
        let told = Report { epoch: 0, summary: GONE, mode: Mode::UNKNOWN };
        Self {
            connection,
            told,
            is_streamed: false,
            copied: 0,
            written: 0,
            limit: 0,
            renew_at: 0,
            ticket: None,
            resets: false,
        }
    }

    /// The connection's ends, and its first report.
    pub fn introduce(&mut self, bypass: &Bypass) -> ([SocketAddr; 2], Report) {
        let (connection, is_offered) = (self.connection.clone(), self.is_offered(bypass));
        self.told = connection.queue().look(|state| self.assess(bypass, &mut state.stack, is_offered, 0)).0;
        (connection.ends().unwrap_or([(Ipv4Addr::UNSPECIFIED, 0).into(); 2]), self.told)
    }

    #[inline]
    fn is_offered(&mut self, bypass: &Bypass) -> bool {
        self.ticket = self.ticket.filter(|&ticket| bypass.is_offered(ticket));
        self.ticket.is_some()
    }

    /// The next report, with how many bytes go beside it, of at most `room`, and whether more are left.
    #[inline]
    fn assess(&mut self, bypass: &Bypass, stack: &mut Stack, is_offered: bool, room: usize) -> (Report, usize, bool) {
        let (connection, epoch) = (&self.connection, self.told.epoch);
        let Ok((mut summary, unread)) = stack.summary(connection.id) else {
            let (summary, mode) = match connection.successor.get() {
                Some(_) => (Summary { state: State::Established, error: None, ..GONE }, Mode::Recalled),
                None => (GONE, self.told.mode),
            };
            return (Report { epoch, summary, mode }, 0, false);
        };
        if bypass.is_withdrawn() && !summary.state.is_opening() {
            return (Report { epoch, summary, mode: Mode::Recalled }, 0, false);
        }
        let free = stack.promise_room(connection.id).unwrap_or(0) as u64;
        if !self.is_streamed {
            if is_offered || connection.holders.load(SeqCst) != 1 {
                let mode = Mode::Called { unread: unread as u32, has_room: free != 0 };
                return (Report { epoch, summary, mode }, 0, false);
            }
            self.is_streamed = true;
            connection.is_streamed.store(true, Relaxed);
        }
        if self.limit - self.written <= free / 2 {
            self.limit = self.written + free;
        }
        self.renew_at = self.limit - free / 2;
        let fresh = unread.saturating_sub(self.copied);
        if fresh > room {
            // The end of the stream comes after its bytes.
            summary.is_write_shut &= summary.error.take().is_none();
            (summary.is_read_shut, summary.has_peer_finished) = (false, false);
        }
        (Report { epoch, summary, mode: Mode::Streamed { limit: self.limit } }, fresh.min(room), fresh > room)
    }

    /// Tells the frontend what has changed. Returns whether there is more to tell.
    #[inline]
    pub fn report(&mut self, out: &mut Outlet, handle: Handle) -> Result<bool> {
        let (queue, id, is_offered) = (self.connection.queue(), self.connection.id, self.is_offered(out.bypass));
        queue.alarm.note_user();
        queue.look(|state| {
            let (report, count, has_more) = self.assess(out.bypass, &mut state.stack, is_offered, MOST_PAYLOAD_BYTES);
            if count != 0 || report != self.told {
                out.send(count, |room| {
                    let copy = |run: &[u8]| room.put(run).map(|()| run.len()).map_err(Failure);
                    (count != 0)
                        .then(|| state.stack.peek(id, self.copied, count, copy))
                        .transpose()
                        .map_err(|it| it.0)?;
                    Ok(Notice::On(handle, Change::Connection(report)))
                })?;
                (self.told, self.copied) = (report, self.copied + count);
            }
            Ok(has_more)
        })
    }

    /// Returns whether there may be something to report.
    #[inline]
    pub fn operate(&mut self, out: &mut Outlet, handle: Handle, operation: Operation, bytes: Payload) -> Result<bool> {
        let (connection, id) = (&self.connection, self.connection.id);
        let mut received = Vec::new();
        let outcome = match operation {
            Operation::Write { more, consumed } => return self.write(out, bytes, more, consumed as usize),
            Operation::Consume(count) => return self.consume(count as usize).map(|()| false),
            Operation::Configure { options, quick_ack } => {
                check(&options).map(|()| connection.set_options(options, quick_ack))?;
                return self.report(out, handle);
            }
            Operation::TakeError => return Ok(connection.take_error().is_some()),
            Operation::Send { more } => self.send(out, bytes, more),
            Operation::Receive { length, skip } => Ok(self.receive(out.bypass, length as usize, skip, &mut received)),
            Operation::Shutdown(how) => connection.shutdown(how.min(SHUT_RDWR)).map(|()| Reply::Nothing),
            Operation::Describe => {
                connection.queue().look(|state| state.stack.info(id)).map(Reply::Info).map_err(bypass::errno)
            }
            Operation::Share => {
                let ticket = out.bypass.offer(connection, self.ticket);
                self.begin_epoch();
                ticket.inspect(|&ticket| self.ticket = Some(ticket)).map(Reply::Ticket)
            }
            Operation::Leave => self.leave(out),
            _ => return Err(EPROTO),
        };
        let has_more = self.report(out, handle)?;
        let reply = Notice::Reply(outcome.map_err(|errno| errno.number()));
        out.send(received.len(), |room| room.put(&received).map(|()| reply)).map(|()| has_more)
    }

    #[inline]
    fn write(&mut self, out: &Outlet, mut bytes: Payload, more: bool, consumed: usize) -> Result<bool> {
        let (connection, length) = (&self.connection, bytes.length);
        self.written = Some(self.written + length as u64).filter(|&written| written <= self.limit).ok_or(EPROTO)?;
        self.copied = self.copied.checked_sub(consumed).ok_or(EPROTO)?;
        connection.queue().answer(length, |state| {
            discard(&mut state.stack, connection.id, consumed);
            let fill = |room: &mut [u8]| out.wire.take(&mut bytes, room).map_err(Failure);
            let write = |()| state.stack.write_promised(connection.id, length, more, fill).map_err(|it| it.0);
            let outcome = heap::check_room(0).and_then(write);
            // A stream must have no gap. One that is shut already has lost nothing that would have been sent.
            if outcome != Ok(length) && state.stack.summary(connection.id).is_ok_and(|it| !it.0.is_write_shut) {
                state.stack.reset(connection.id);
            }
        });
        Ok(self.written >= self.renew_at)
    }

    #[inline]
    fn consume(&mut self, count: usize) -> Result<()> {
        self.copied = self.copied.checked_sub(count).ok_or(EPROTO)?;
        self.connection.queue().batching(|state| {
            let had_output = state.stack.has_output();
            discard(&mut state.stack, self.connection.id, count);
            // The read has opened the window, and the peer may be waiting for that.
            (Ok(()), !had_output)
        })
    }

    fn is_called(&self, bypass: &Bypass) -> bool {
        matches!(self.told.mode, Mode::Called { .. }) && !bypass.is_withdrawn()
    }

    /// A frontend that has yet to hear of another mode gets `EAGAIN`, and the report.
    fn send(&self, out: &Outlet, mut bytes: Payload, more: bool) -> Result<Reply> {
        let (connection, length) = (&self.connection, bytes.length);
        if !self.is_called(out.bypass) {
            return Err(EAGAIN);
        }
        let fill = |room: &mut [u8]| out.wire.take(&mut bytes, room).map_err(Failure);
        let write = |stack: &mut Stack| stack.write(connection.id, length, more, fill);
        let count = connection.queue().answer(length, |state| connection.posting(state, write));
        count
            .map(|count| Reply::Count(count as u32))
            .map_err(|it| if connection.successor.get().is_some() { EAGAIN } else { it.0 })
    }

    /// With no bytes, the report says why.
    fn receive(&self, bypass: &Bypass, length: usize, skip: Option<u32>, bytes: &mut Vec<u8>) -> Reply {
        let (connection, id, length) = (&self.connection, self.connection.id, length.min(MOST_PAYLOAD_BYTES));
        let drain = |run: &[u8]| Ok::<_, Error>(run.len()).inspect(|_| bytes.extend_from_slice(run));
        let read = |stack: &mut Stack| match (skip, stack.summary(id)?.1) {
            (Some(skip), unread) if unread > skip as usize => stack.peek(id, skip as usize, length, drain),
            (None, 1..) => stack.read(id, length, drain),
            _ => Ok(0),
        };
        if self.is_called(bypass) {
            let _ = connection.queue().with(|state| connection.posting(state, read));
            connection.waiters.wake(Events::PRI);
        }
        Reply::Nothing
    }

    /// The frontend has dropped its copy and its room.
    fn begin_epoch(&mut self) {
        if core::mem::take(&mut self.is_streamed) {
            self.connection.queue().look(|_| self.connection.is_streamed.store(false, Relaxed));
        }
        // No report is like this one, so the next is sent.
        let summary = Summary { low_water: 0, ..GONE };
        self.told = Report { epoch: self.told.epoch.wrapping_add(1), summary, mode: Mode::UNKNOWN };
        (self.copied, self.written, self.limit, self.renew_at) = (0, 0, 0, 0);
    }

    fn leave(&mut self, out: &Outlet) -> Result<Reply> {
        self.begin_epoch();
        let shown = out.shown()?;
        let (socket, domain) = shown.as_socket(out.bypass, Protocol::Tcp)?;
        // The firewall goes by a socket's owner, and its holder can connect it anew.
        let owner = fs::stat(socket).map(|stat| [stat.uid, stat.gid])?;
        let kind = Kind { domain, style: SOCK_STREAM, protocol: IPPROTO_TCP as u32 };
        let successor = self.connection.leave_as(kind, Some(owner))?;
        out.wire.send_descriptor(Base::share_successor(&successor)?).map(|()| Reply::Left)
    }
}

/// Drops bytes that the guest has read from its copy.
#[inline]
fn discard(stack: &mut Stack, id: ConnectionId, count: usize) {
    // A reset may have dropped them already, and then a read would take its error.
    if count != 0 && stack.summary(id).is_ok_and(|(_, unread)| unread != 0) {
        let _ = stack.read(id, count, |run| Ok::<_, Error>(run.len()));
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.ticket.zip(bypass::get()).inspect(|&(ticket, bypass)| bypass.revoke(ticket));
        self.connection.close(self.resets);
    }
}
