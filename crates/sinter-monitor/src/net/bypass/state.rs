//! A queue's stack, and who is to hear of its events.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use hashbrown::HashMap;
use sinter_tcp::{ConnectionId, Datagram, Error, Event, ListenerId, Readiness, Stack};

use super::listener::Group;
use super::port::Port;
use crate::abi::Events;
use crate::wait::WaitQueue;

/// What has to be done about an event, once the queue's locks are released.
pub enum Effect {
    Wake(Arc<WaitQueue>, Events),
    Accept(Weak<Group>),
    Release(Arc<Port>),
    Deliver(Datagram),
    Refusal { local: SocketAddr, remote: SocketAddr },
    Resolve(IpAddr),
}

pub struct State {
    pub stack: Stack,
    /// By the index of the connection.
    waiters: Vec<Option<Arc<WaitQueue>>>,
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
        Self { stack, waiters: Vec::new(), listeners, lingering, answers_expected: 0, unsent_writes: 0 }
    }

    pub fn set_waiters(&mut self, id: ConnectionId, waiters: Option<Arc<WaitQueue>>) {
        if id.index() >= self.waiters.len() {
            self.waiters.resize(id.index() + 1, None);
        }
        self.waiters[id.index()] = waiters;
    }

    #[inline]
    pub fn next_effect(&mut self) -> Option<Effect> {
        loop {
            let effect = match self.stack.next_event()? {
                Event::Connection(id, news) => {
                    self.answers_expected += usize::from(news.contains(Readiness::READABLE));
                    self.waiters.get(id.index()).cloned().flatten().map(|waiters| Effect::Wake(waiters, events(news)))
                }
                Event::Finished(id) => self.lingering.remove(&id).map(Effect::Release),
                Event::Listener(id) => self.listeners.get(&id).cloned().map(Effect::Accept),
                Event::Datagram(datagram) => Some(Effect::Deliver(datagram)),
                Event::DatagramError { local, remote, error } => {
                    (error == Error::Refused).then_some(Effect::Refusal { local, remote })
                }
                Event::Neighbour(address) => Some(Effect::Resolve(address)),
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
            Self::Accept(group) => group.upgrade().iter().for_each(|group| group.wake()),
            Self::Release(port) => drop(port),
            Self::Deliver(datagram) => bypass.deliver(datagram),
            Self::Refusal { local, remote } => bypass.report_refusal(local, remote),
            Self::Resolve(address) => bypass.control.resolve(address),
        }
    }
}
