//! A queue's stack, and who is to hear of its events.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::net::SocketAddr;

use hashbrown::HashMap;
use sinter_tcp::{ConnectionId, Datagram, Error, Event, Info, ListenerId, Path, Readiness, Stack};

use super::listener::Group;
use super::port::Port;
use super::stream::Connection;
use crate::abi::Events;
use crate::net::transport::status::Identity;
use crate::net::transport::timestamp::Arrivals;
use crate::wait::WaitQueue;

/// What has to be done about an event, once the queue's locks are released.
pub enum Effect {
    Wake(Arc<WaitQueue>, Events),
    Accept(Weak<Group>),
    Release(Arc<Port>),
    Deliver(Datagram),
    Refusal { local: SocketAddr, remote: SocketAddr },
    Resolve(Path),
}

/// What is kept of the socket that holds a connection.
pub struct Holder {
    /// Never the last reference, which must be dropped with no lock held.
    connection: Arc<Connection>,
    pub identity: Identity,
    /// Kept while it asks for timestamps.
    pub arrivals: Option<Box<Arrivals>>,
}

pub struct State {
    pub stack: Stack,
    /// By the index of the connection.
    holders: Vec<Option<Holder>>,
    pub listeners: HashMap<ListenerId, Weak<Group>>,
    /// The ports of connections that are closed and have not finished.
    pub lingering: HashMap<ConnectionId, Arc<Port>>,
    /// How many connections have had data since the queue was last idle, less the writes since. Each may answer.
    pub answers_expected: usize,
    /// Writes since the last transmission.
    pub unsent_writes: usize,
}

pub fn events(readiness: Readiness) -> Events {
    let mut events = Events::from_bits_retain(readiness.bits().into());
    events.set(Events::RDNORM, readiness.contains(Readiness::READABLE));
    events.set(Events::WRNORM, readiness.contains(Readiness::WRITABLE));
    events
}

impl State {
    pub fn new(stack: Stack) -> Self {
        let (listeners, lingering) = Default::default();
        Self { stack, holders: Vec::new(), listeners, lingering, answers_expected: 0, unsent_writes: 0 }
    }

    /// Says who holds a connection, if anybody still does.
    pub fn set_holder(&mut self, id: ConnectionId, connection: Option<&Arc<Connection>>) {
        if id.index() >= self.holders.len() {
            self.holders.resize_with(id.index() + 1, || None);
        }
        let holder = connection.map(|connection| Holder {
            identity: Identity::default(),
            connection: connection.clone(),
            arrivals: None,
        });
        core::mem::replace(&mut self.holders[id.index()], holder)
            .inspect(|old| old.connection.waiters.post(Events::empty));
    }

    /// Posts a connection's readiness if it can take bytes and nothing has ended. Each guest's call that can change that
    /// must be followed by this, under the same hold of the lock.
    #[inline]
    pub fn post(&self, id: ConnectionId) {
        if let Some(Some(holder)) = self.holders.get(id.index()) {
            let is_plain = |ready: &Readiness| *ready - Readiness::READABLE == Readiness::WRITABLE;
            holder
                .connection
                .waiters
                .post(|| self.stack.readiness(id).ok().filter(is_plain).map_or(Events::empty(), events));
        }
    }

    /// A connection's holder and its figures, until it is given up.
    pub fn holder(&mut self, id: ConnectionId) -> Option<(&mut Holder, Info)> {
        Some((self.holders.get_mut(id.index())?.as_mut()?, self.stack.info(id).ok()?))
    }

    /// A connection, until it is given up.
    pub fn connection(&self, id: ConnectionId) -> Option<Arc<Connection>> {
        Some(self.holders.get(id.index())?.as_ref()?.connection.clone()).filter(|connection| connection.id == id)
    }

    /// The connections that are held.
    pub fn held(&self) -> Vec<Arc<Connection>> {
        self.holders.iter().flatten().map(|holder| holder.connection.clone()).collect()
    }

    /// Its connections that Linux would list.
    pub fn list(&self) -> Vec<(Info, Identity)> {
        let identity = |id: ConnectionId| Some(self.holders.get(id.index())?.as_ref()?.identity);
        self.stack.connections().map(|(id, info)| (info, id.and_then(identity).unwrap_or_default())).collect()
    }

    /// If a connection asks for timestamps: when its bytes came, and how many it has had read.
    #[inline]
    pub fn arrivals(&mut self, id: ConnectionId) -> Option<(&Arrivals, u64)> {
        let arrivals = self.holders.get_mut(id.index())?.as_mut()?.arrivals.as_mut()?;
        let info = self.stack.info(id).ok()?;
        arrivals.note(info.bytes_received, info.unread);
        Some((arrivals, info.bytes_received - info.unread as u64))
    }

    #[inline]
    pub fn next_effect(&mut self) -> Option<Effect> {
        loop {
            let effect = match self.stack.next_event()? {
                Event::Connection(id, news) => {
                    self.answers_expected += usize::from(news.contains(Readiness::READABLE));
                    // Looking at the record brings it up to date.
                    self.arrivals(id);
                    self.post(id);
                    let holder = self.holders.get(id.index()).and_then(Option::as_ref);
                    holder.map(|holder| Effect::Wake(holder.connection.waiters.clone(), events(news)))
                }
                Event::Finished(id) => self.lingering.remove(&id).map(Effect::Release),
                Event::Listener(id) => self.listeners.get(&id).cloned().map(Effect::Accept),
                Event::Datagram(datagram) => Some(Effect::Deliver(datagram)),
                Event::DatagramError { local, remote, error } => {
                    (error == Error::Refused).then_some(Effect::Refusal { local, remote })
                }
                Event::Route(path) => Some(Effect::Resolve(path)),
            };
            if effect.is_some() {
                return effect;
            }
        }
    }
}

impl Effect {
    #[inline]
    pub fn apply(self) {
        let Some(bypass) = super::get() else { return };
        match self {
            Self::Wake(waiters, events) => waiters.wake(events),
            Self::Accept(group) => group.upgrade().iter().for_each(|group| group.wake(Events::READABLE)),
            Self::Release(port) => drop(port),
            Self::Deliver(datagram) => bypass.deliver(datagram),
            Self::Refusal { local, remote } => bypass.report_refusal(local, remote),
            Self::Resolve(path) => bypass.control.resolve(path),
        }
    }
}
