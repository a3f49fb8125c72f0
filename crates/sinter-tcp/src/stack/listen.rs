//! Listeners: their backlog, and SYN cookies for when it is full of handshakes.

use super::table::Holder;
use super::{ConnectionId, Event, Stack, bindings, plain};
use crate::secret::COOKIE_PERIOD;
use crate::wire::{Envelope, Flags, Header, Segment};
use crate::{Error, Micros, Options, Readiness};
use alloc::{collections::VecDeque, vec::Vec};
use core::{mem, net::SocketAddr};

/// Names a listener from [`Stack::listen`] until [`Stack::stop_listening`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(u32);

impl ListenerId {
    /// A small number that no other listener of the stack has, for the owner's own table.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub struct Listener {
    address: SocketAddr,
    options: Options,
    backlog: usize,
    queue: VecDeque<u32>,
    pub handshakes: usize,
    /// Whether an event for this listener is queued.
    pub announced: bool,
    /// Until when a cookie may come back. At other times none is tried, so none can be guessed.
    cookies_until: Micros,
}

impl Listener {
    /// As on Linux, the queue holds one more than the backlog.
    pub fn is_full(&self) -> bool {
        self.queue.len() > self.backlog
    }
}

impl Stack {
    /// Listens on `address`. An unspecified IP address stands for all of its own family.
    pub fn listen(&mut self, address: SocketAddr, backlog: usize, options: Options) -> Result<ListenerId, Error> {
        let (address, id) = (plain(address), ListenerId(self.listeners.vacant_key() as u32));
        self.listening.try_insert(address, id).map_err(|_| Error::AddressInUse)?;
        let queue = VecDeque::new();
        self.listeners.insert(Listener {
            address,
            options,
            backlog,
            queue,
            handshakes: 0,
            announced: false,
            cookies_until: 0,
        });
        Ok(id)
    }

    /// Changes the backlog, and the options of connections to come.
    pub fn configure_listener(&mut self, id: ListenerId, backlog: usize, options: Options) -> Result<(), Error> {
        let listener = self.listeners.get_mut(id.index()).ok_or(Error::Closed)?;
        (listener.backlog, listener.options) = (backlog, options);
        Ok(())
    }

    /// Takes the oldest connection that has finished its handshake.
    pub fn accept(&mut self, id: ListenerId) -> Result<ConnectionId, Error> {
        let listener = self.listeners.get_mut(id.index()).ok_or(Error::Closed)?;
        let index = listener.queue.pop_front().ok_or(Error::WouldBlock)?;
        let entry = &mut self.entries[index as usize];
        (entry.holder, entry.connection.news) = (Holder::User, Readiness::empty());
        Ok(self.id_of(index))
    }

    /// How many connections wait to be accepted.
    pub fn acceptable(&self, id: ListenerId) -> usize {
        self.listeners.get(id.index()).map_or(0, |listener| listener.queue.len())
    }

    /// How many of its handshakes are under way.
    pub fn handshakes(&self, id: ListenerId) -> usize {
        self.listeners.get(id.index()).map_or(0, |listener| listener.handshakes)
    }

    /// Whether segments for `address` that belong to no connection are ignored, because another TCP has the rest of the
    /// port. They then begin no connection and draw no reset.
    pub fn set_silent(&mut self, address: SocketAddr, is_silent: bool) {
        if is_silent {
            self.silent.insert(plain(address), ());
        } else {
            self.silent.remove(&plain(address));
        }
    }

    /// Gives up the id, and resets the connections that were not accepted.
    pub fn stop_listening(&mut self, id: ListenerId) -> Result<(), Error> {
        let queue = mem::take(&mut self.listeners.get_mut(id.index()).ok_or(Error::Closed)?.queue);
        let opening = self.entries.iter().filter(|(_, entry)| entry.holder == Holder::Handshake(id));
        for index in opening.map(|(index, _)| index as u32).chain(queue).collect::<Vec<_>>() {
            self.orphan(index, |connection, shared| connection.abort(None, shared));
        }
        self.listening.remove(&self.listeners.remove(id.index()).address);
        self.events.retain(|event| *event != Event::Listener(id));
        Ok(())
    }

    /// Moves a connection that has finished its handshake to the listener's queue.
    pub(super) fn enqueue(&mut self, id: ListenerId, index: u32) {
        self.entries[index as usize].holder = Holder::Queue;
        let listener = &mut self.listeners[id.index()];
        listener.handshakes -= 1;
        listener.queue.push_back(index);
        if !mem::replace(&mut listener.announced, true) {
            self.events.push_back(Event::Listener(id));
        }
    }

    /// Takes a segment for which there is no connection. `reply` leads back to where it came from.
    pub(super) fn receive_unmatched(&mut self, segment: &Segment, reply: Envelope, sequence: Option<u32>) {
        let is_bound = |address: &SocketAddr| self.silent.contains_key(address) || self.listening.contains_key(address);
        let address = bindings(segment.flow.local_end()).into_iter().find(is_bound);
        if address.is_some_and(|address| self.silent.contains_key(&address)) {
            return;
        }
        let id = address.and_then(|address| self.listening.get(&address)).copied();
        let flags = segment.header.flags - Flags::PSH;
        match id.map(|id| (id, &self.listeners[id.index()])) {
            Some((id, listener)) if flags == Flags::SYN || self.shared.now < listener.cookies_until => {
                if listener.is_full() {
                    self.shared.counters.listen_overflows += 1;
                } else if flags == Flags::SYN {
                    self.receive_syn(id, segment, reply, sequence);
                } else if flags - Flags::FIN == Flags::ACK {
                    self.receive_cookie(id, segment, reply);
                }
            }
            Some(_) if !flags.contains(Flags::ACK) => {}
            _ => segment.refusal().iter().for_each(|reset| self.shared.send_reset(reset, &reply, &segment.flow)),
        }
    }

    fn receive_syn(&mut self, id: ListenerId, segment: &Segment, reply: Envelope, sequence: Option<u32>) {
        let (flow, syn, now) = (segment.flow, &segment.header, self.shared.now);
        let listener = &mut self.listeners[id.index()];
        let (options, stateless) = (listener.options, listener.handshakes > listener.backlog);
        let sequence = if stateless {
            listener.cookies_until = now + 2 * COOKIE_PERIOD;
            self.secret.cookie(&flow, syn.sequence, &syn.syn, now)
        } else {
            listener.handshakes += 1;
            sequence.unwrap_or_else(|| self.secret.initial_sequence(&flow, now))
        };
        let mut connection = self.new_connection(flow, reply, options, sequence);
        connection.take_syn(syn, now);
        if stateless {
            let sent = connection.syn_header(now).send_bare(&connection.envelope(), &flow, &mut self.shared.outbox);
            self.shared.counters.cookies_sent += u64::from(sent.is_ok());
        } else {
            // A cookie has no room for this.
            connection.accept_ecn(syn);
            let index = self.insert(connection, Holder::Handshake(id), Some(self.outdated_version())).index;
            self.settle(index);
        }
    }

    /// A segment without a good cookie gets no reset: it may have overtaken the one that has it.
    fn receive_cookie(&mut self, id: ListenerId, segment: &Segment, reply: Envelope) {
        let (flow, header, now) = (segment.flow, &segment.header, self.shared.now);
        let (sequence, cookie) = (header.sequence.wrapping_sub(1), header.ack.wrapping_sub(1));
        let Some(syn) = self.secret.open_cookie(&flow, sequence, cookie, now) else { return };
        let mut connection = self.new_connection(flow, reply, self.listeners[id.index()].options, cookie);
        connection.take_syn(&Header { sequence, syn, ..*header }, now);
        self.listeners[id.index()].handshakes += 1;
        let index = self.insert(connection, Holder::Handshake(id), Some(self.outdated_version())).index;
        self.with_index(index, |connection, shared| connection.receive(segment, shared));
    }
}
