//! The table of connections, and the bookkeeping that follows each thing a connection does.

use super::{Event, ListenerId, Stack};
use crate::connection::{Connection, Shared};
use crate::wire::Flow;
use crate::{Error, Link, LinkFull, State};
use alloc::boxed::Box;
use core::hash::BuildHasher;
use core::mem;

/// Names a connection from [`Stack::connect`] or [`Stack::accept`] until [`Stack::close`] or [`Stack::abort`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    pub(super) index: u32,
    serial: u32,
}

impl ConnectionId {
    /// A small number that no other open connection of the stack has, for the owner's own table.
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// Who keeps an entry alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// A listener, during the handshake.
    Handshake(ListenerId),
    /// A listener's queue.
    Queue,
    User,
    /// Nobody: it goes when it has finished.
    Orphan,
}

pub struct Entry {
    pub connection: Connection,
    pub holder: Holder,
    /// The version of the neighbour cache at which the next hop was looked up, or none while it is unknown.
    pub resolved_at: Option<u32>,
    serial: u32,
    /// Whether the user has closed the connection and is yet to hear that it has finished.
    pub awaited: bool,
    in_flows: bool,
    in_to_transmit: bool,
    in_with_news: bool,
}

impl Stack {
    pub(super) fn insert(&mut self, connection: Connection, holder: Holder, resolved_at: Option<u32>) -> ConnectionId {
        self.serial = self.serial.wrapping_add(1);
        let serial = self.serial;
        let entry = Entry {
            connection,
            holder,
            resolved_at,
            serial,
            awaited: false,
            in_flows: true,
            in_to_transmit: false,
            in_with_news: false,
        };
        let index = self.entries.insert(Box::new(entry)) as u32;
        let hash = |&index: &u32| self.hasher.hash_one(self.entries[index as usize].connection.flow);
        self.flows.insert_unique(hash(&index), index, hash);
        ConnectionId { index, serial }
    }

    pub(super) fn find(&self, flow: &Flow) -> Option<u32> {
        let is_it = |&index: &u32| self.entries[index as usize].connection.flow == *flow;
        self.flows.find(self.hasher.hash_one(flow), is_it).copied()
    }

    pub(super) fn id_of(&self, index: u32) -> ConnectionId {
        ConnectionId { index, serial: self.entries[index as usize].serial }
    }

    /// Whether the connection is still there, whoever holds it.
    pub(super) fn exists(&self, id: ConnectionId) -> bool {
        self.entries.get(id.index()).is_some_and(|entry| entry.serial == id.serial)
    }

    pub(super) fn entry(&self, id: ConnectionId) -> Result<&Entry, Error> {
        let entry = self.entries.get(id.index()).filter(|entry| entry.serial == id.serial);
        entry.filter(|entry| entry.holder == Holder::User).map(|entry| &**entry).ok_or(Error::Closed)
    }

    /// Lets `act` work on a connection that the user holds.
    pub(super) fn with<T>(
        &mut self,
        id: ConnectionId,
        act: impl FnOnce(&mut Connection, &mut Shared) -> T,
    ) -> Result<T, Error> {
        self.entry(id)?;
        Ok(self.with_index(id.index, act))
    }

    /// Lets `act` work on the connection at `index`, which must exist and may not afterwards.
    pub(super) fn with_index<T>(&mut self, index: u32, act: impl FnOnce(&mut Connection, &mut Shared) -> T) -> T {
        let result = act(&mut self.entries[index as usize].connection, &mut self.shared);
        self.settle(index);
        result
    }

    /// Brings the queues, the timer and the tables into line with the connection's state.
    pub(super) fn settle(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        let (state, holder) = (entry.connection.state, entry.holder);
        if holder == Holder::User && !entry.connection.news.is_empty() && !mem::replace(&mut entry.in_with_news, true) {
            self.with_news.push_back(index);
        }
        if state.is_over() && mem::take(&mut entry.awaited) {
            self.events.push_back(Event::Finished(ConnectionId { index, serial: entry.serial }));
        }
        if state == State::Closed {
            return self.retire(index);
        }
        if entry.connection.wants_to_transmit() && !mem::replace(&mut entry.in_to_transmit, true) {
            self.to_transmit.push_back(index);
        }
        self.timers.fire_by(index, entry.connection.deadline());
        if let Holder::Handshake(listener) = holder
            && !state.is_opening()
        {
            self.enqueue(listener, index);
        }
    }

    /// Frees a closed connection's ports, and its entry too unless somebody has yet to learn of the end.
    fn retire(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        if mem::take(&mut entry.in_flows) {
            if let Ok(found) = self.flows.find_entry(self.hasher.hash_one(entry.connection.flow), |&it| it == index) {
                found.remove();
            }
            self.timers.cancel(index);
        }
        match entry.holder {
            Holder::User | Holder::Queue => return,
            Holder::Handshake(listener) => self.listeners[listener.index()].handshakes -= 1,
            Holder::Orphan => self.orphans -= 1,
        }
        self.entries.remove(index as usize).connection.release(&mut self.shared.pool);
    }

    /// Lets go of a connection, which `finish` tells how to end. One orphan too many is reset.
    pub(super) fn orphan(&mut self, index: u32, finish: impl FnOnce(&mut Connection, &mut Shared)) {
        self.entries[index as usize].holder = Holder::Orphan;
        self.orphans += 1;
        let too_many = self.orphans > self.config.max_orphans;
        if too_many && self.evict_time_wait() {
            return self.with_index(index, finish);
        }
        self.with_index(index, |connection, shared| {
            finish(connection, shared);
            if too_many {
                connection.abort(None, shared);
            }
        });
    }

    /// Ends some orphan's TIME-WAIT early, if a few tries find one. That is better than losing another's data.
    fn evict_time_wait(&mut self) -> bool {
        let waits = |entry: &Entry| entry.holder == Holder::Orphan && entry.connection.state == State::TimeWait;
        let mut tries = (0..32).map(|step| (self.serial as usize * 31 + step) % self.entries.len());
        let found = tries.find(|&index| self.entries.get(index).is_some_and(|it| waits(it) && it.connection.orphaned));
        found
            .map(|index| self.with_index(index as u32, |connection, shared| connection.terminate(None, shared)))
            .is_some()
    }

    pub(super) fn next_news(&mut self) -> Option<Event> {
        while let Some(index) = self.with_news.pop_front() {
            let Some(entry) = self.entries.get_mut(index as usize) else { continue };
            if mem::take(&mut entry.in_with_news) && entry.holder == Holder::User {
                let news = mem::take(&mut entry.connection.news);
                return Some(Event::Connection(ConnectionId { index, serial: entry.serial }, news));
            }
        }
        None
    }

    pub(super) fn on_timer(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        entry.connection.on_timer(&mut self.shared);
        // Half-open connections do not count: a flood of them would become a flood of searches.
        let (is_stalled, flow) = (entry.connection.is_stalled(), entry.connection.flow);
        if is_stalled
            && !matches!(entry.holder, Holder::Handshake(_))
            && let Some(target) = self.target_for(&flow)
        {
            self.neighbours.search(target, self.shared.now);
        }
        self.settle(index);
    }

    pub(super) fn transmit_entry(&mut self, index: u32, link: &mut impl Link) -> Result<(), LinkFull> {
        let Some(entry) = self.entries.get_mut(index as usize) else { return Ok(()) };
        let is_current = entry.resolved_at == Some(self.neighbours.version);
        if !mem::take(&mut entry.in_to_transmit) || entry.connection.state == State::Closed {
            return Ok(());
        }
        if !is_current && !self.resolve(index) {
            return Ok(());
        }
        let entry = &mut self.entries[index as usize];
        let result = entry.connection.transmit(&mut self.shared, link);
        self.timers.fire_by(index, entry.connection.deadline());
        if result.is_err() {
            entry.in_to_transmit = true;
            self.to_transmit.push_back(index);
        }
        result
    }
}
