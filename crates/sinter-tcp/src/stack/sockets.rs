//! The calls on connections.

use super::table::Holder;
use super::{ConnectionId, Stack};
use crate::connection::Connection;
use crate::wire::{Envelope, Flow};
use crate::{Error, Info, Micros, Options, Readiness, Snapshot, State, Summary};
use core::net::SocketAddr;

impl Stack {
    /// Starts a connection. It becomes writable when the handshake has succeeded or failed.
    ///
    /// The caller picks the port, since it may share the interface's ports with a kernel.
    pub fn connect(
        &mut self,
        now: Micros,
        local: SocketAddr,
        remote: SocketAddr,
        options: Options,
    ) -> Result<ConnectionId, Error> {
        self.set_time(now);
        let (flow, now) = (Flow::new(local, remote), self.shared.now);
        let envelope = self.envelope_for(&flow)?;
        let sequence = match self.find(&flow) {
            None => self.secret.initial_sequence(&flow, now),
            Some(old) if self.entries[old as usize].connection.state == State::TimeWait => self.succeed(old),
            Some(_) => return Err(Error::AddressInUse),
        };
        let id = self.insert(self.new_connection(flow, envelope, options, sequence), Holder::User, None);
        self.settle(id.index);
        Ok(id)
    }

    pub(super) fn new_connection(&self, flow: Flow, envelope: Envelope, options: Options, sequence: u32) -> Connection {
        let numbers = (sequence, self.secret.timestamp_offset(&flow));
        Connection::new(flow, envelope, options, self.config.interface.mtu, numbers, self.shared.now)
    }

    /// Ends a TIME-WAIT early, and returns the first sequence number for the connection that takes its place.
    pub(super) fn succeed(&mut self, index: u32) -> u32 {
        self.with_index(index, |old, shared| {
            old.terminate(None, shared);
            old.successor_sequence()
        })
    }

    /// Writes up to `length` bytes, and returns how many. `more` holds a partial segment back, like `MSG_MORE`,
    /// unless the write falls short.
    ///
    /// `fill` is given the room, in one or two runs, and returns how much it filled; less than all ends the write.
    /// Its error is returned only if nothing was written.
    pub fn write<E: From<Error>>(
        &mut self,
        id: ConnectionId,
        length: usize,
        more: bool,
        fill: impl FnMut(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        self.with(id, |connection, shared| connection.write(length, more, shared, fill))?
    }

    /// How many more bytes [`write_promised`](Self::write_promised) is to be given. After 0, an event tells of room.
    pub fn promise_room(&mut self, id: ConnectionId) -> Result<usize, Error> {
        self.entry(id)?;
        Ok(self.entries[id.index()].connection.promise_room(&self.shared))
    }

    /// Like [`write`](Self::write), for bytes that there was room for once. It takes them all, though the buffer or the
    /// budget has shrunk since, and leaves an error to be taken.
    pub fn write_promised<E: From<Error>>(
        &mut self,
        id: ConnectionId,
        length: usize,
        more: bool,
        fill: impl FnMut(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        self.with(id, |connection, shared| connection.write_promised(length, more, shared, fill))?
    }

    /// What a user who is elsewhere has to know of the connection, and how many bytes are unread.
    pub fn summary(&self, id: ConnectionId) -> Result<(Summary, usize), Error> {
        let connection = &self.entry(id)?.connection;
        Ok((connection.summary(), connection.unread()))
    }

    /// Reads up to `length` bytes, and returns how many: zero at the end of the stream.
    ///
    /// `drain` is given the data, in one or two runs, and returns how much it took; the rest stays.
    pub fn read<E: From<Error>>(
        &mut self,
        id: ConnectionId,
        length: usize,
        drain: impl FnMut(&[u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        self.entry(id)?;
        let connection = &mut self.entries[id.index()].connection;
        let count = connection.peek(0, length, drain)?;
        connection.consume(count, &mut self.shared);
        self.settle(id.index);
        Ok(count)
    }

    /// Like [`read`](Self::read), but passes over the first `skip` bytes and leaves all to be read again.
    pub fn peek<E: From<Error>>(
        &mut self,
        id: ConnectionId,
        skip: usize,
        length: usize,
        drain: impl FnMut(&[u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        self.with(id, |connection, _| connection.peek(skip, length, drain))?
    }

    /// Like [`info`](Self::info), when the user asks. It then knows of what is unread, as after a peek.
    pub fn look(&mut self, id: ConnectionId) -> Result<Info, Error> {
        self.with(id, |connection, _| {
            connection.look();
            connection.info()
        })
    }

    /// What the connection is ready for.
    pub fn readiness(&self, id: ConnectionId) -> Result<Readiness, Error> {
        Ok(self.entry(id)?.connection.readiness())
    }

    /// The connection's state and figures.
    pub fn info(&self, id: ConnectionId) -> Result<Info, Error> {
        Ok(self.entry(id)?.connection.info())
    }

    /// Takes the error that ended the connection, like `SO_ERROR`.
    pub fn take_error(&mut self, id: ConnectionId) -> Result<Option<Error>, Error> {
        self.with(id, |connection, _| connection.take_error())
    }

    /// Changes the options. Lifting the cork or turning Nagle off sends what they held.
    pub fn set_options(&mut self, id: ConnectionId, options: Options) -> Result<(), Error> {
        self.with(id, |connection, _| connection.set_options(options))
    }

    /// `TCP_QUICKACK`. As on Linux, the traffic may change the mode again.
    pub fn set_quick_ack(&mut self, id: ConnectionId, quick: bool) -> Result<(), Error> {
        self.with(id, |connection, _| connection.set_quick_ack(quick))
    }

    /// Makes reads return the end of the stream instead of blocking.
    pub fn shut_down_read(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.with(id, |connection, _| connection.shut_down_read())
    }

    /// Sends a FIN after the data that has been written.
    pub fn shut_down_write(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.with(id, Connection::shut_down_write)
    }

    /// Gives up the id. What has been written is still delivered, unless data was left unread.
    /// [`Event::Finished`](crate::Event::Finished) follows.
    pub fn close(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.entry(id)?;
        self.entries[id.index()].awaited = true;
        self.orphan(id.index, Connection::close);
        Ok(())
    }

    /// Gives up the id and resets the connection, like a close with an `SO_LINGER` of zero.
    pub fn abort(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.entry(id)?;
        self.orphan(id.index, |connection, shared| connection.abort(None, shared));
        Ok(())
    }

    /// Resets the connection, and leaves the user its id and an error.
    pub fn reset(&mut self, id: ConnectionId) {
        let _ = self.with(id, |connection, shared| connection.abort(Some(Error::Reset), shared));
    }

    /// What another TCP needs to carry on for the connection.
    pub fn snapshot(&self, now: Micros, id: ConnectionId) -> Result<Snapshot<'_>, Error> {
        Ok(self.entry(id)?.connection.snapshot(now.max(self.shared.now)))
    }

    /// Gives up the id and ends the connection without a word to the peer, once another TCP carries on for it.
    pub fn forget(&mut self, id: ConnectionId) {
        if self.entry(id).is_ok() {
            self.orphan(id.index, |connection, shared| connection.terminate(None, shared));
        }
    }

    /// Every connection that is not closed, with its id if the user holds it.
    pub fn connections(&self) -> impl Iterator<Item = (Option<ConnectionId>, Info)> {
        let open = self.entries.iter().filter(|(_, entry)| entry.connection.state != State::Closed);
        open.map(|(index, entry)| {
            ((entry.holder == Holder::User).then(|| self.id_of(index as u32)), entry.connection.info())
        })
    }

    /// How many closing connections await an acknowledgement, and for how many bytes. It looks at every connection.
    pub fn undelivered(&self) -> (usize, usize) {
        let closing = |info: &Info| matches!(info.state, State::FinWait1 | State::Closing | State::LastAck);
        let infos = self.entries.iter().map(|(_, entry)| entry.connection.info()).filter(closing);
        infos.fold((0, 0), |(count, bytes), info| (count + 1, bytes + info.unacknowledged))
    }
}
