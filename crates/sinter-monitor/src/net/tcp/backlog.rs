//! The connections that wait for a listener to accept them.

use alloc::collections::VecDeque;
use alloc::sync::Arc;

use sinter_machine::Once;

use crate::net::base::Inheritance;
use crate::net::bypass;
use crate::net::bypass::proxy::frontend;
use crate::net::transport::host::HostSocket;
use crate::net::transport::local::tcp::{Connection, Tuning};
use crate::net::transport::stream::Arrival;

/// A connection whose handshake is over.
pub(super) struct Queued {
    pub arrival: Arrival,
    /// Its host socket, if the connection is the kernel's.
    pub host: Option<Arc<HostSocket>>,
    /// The listener's options when it came.
    pub inheritance: Arc<Inheritance>,
}

/// What the listener's options mean for the connections to come.
#[derive(Clone)]
pub(super) struct Terms {
    pub inheritance: Arc<Inheritance>,
    pub tuning: Tuning,
    /// `TCP_DEFER_ACCEPT`.
    pub patience_s: i32,
}

pub(super) struct Backlog {
    pub ready: VecDeque<Queued>,
    /// Local clients that found `ready` full. Linux would drop their SYNs, and they would send them again.
    pub waiting: VecDeque<Arc<Connection>>,
    pub limit: usize,
    pub is_closed: bool,
    pub terms: Terms,
    /// Held by each local connection. When the listener closes it gets the host socket, so that the kernel keeps the
    /// port for those connections as it would for its own.
    pub port: Arc<Once<Arc<HostSocket>>>,
    /// The listener's part on the pod's link. It is dropped with no lock held.
    pub remote: Option<Arc<bypass::Listener>>,
    /// The same in a later domain, whose clients wait in the first.
    pub proxied: Option<Arc<frontend::Listener>>,
    /// Whether the link's clients come before the pod's at the next accept.
    is_remote_first: bool,
    /// Why local clients must come through the kernel.
    pub needs_kernel: Option<&'static str>,
}

impl Backlog {
    pub fn new(limit: usize, terms: Terms, remote: Option<Arc<bypass::Listener>>) -> Self {
        let (ready, waiting, port) = (VecDeque::new(), VecDeque::new(), Arc::new(Once::new()));
        Self {
            ready,
            waiting,
            limit,
            is_closed: false,
            terms,
            port,
            remote,
            proxied: None,
            is_remote_first: false,
            needs_kernel: None,
        }
    }

    pub fn has_room(&self) -> bool {
        self.ready.len() < self.limit
    }

    /// Whether it can take over a connection that another transport's queue has let in.
    pub fn has_room_to_take_over(&self) -> bool {
        self.ready.len() < 2 * self.limit
    }

    pub fn has_any(&self) -> bool {
        !self.ready.is_empty() || self.remote.as_ref().is_some_and(|remote| remote.is_ready())
    }

    /// A connection that has come under the present terms.
    pub fn queued(&self, arrival: Arrival, host: Option<Arc<HostSocket>>) -> Queued {
        Queued { arrival, host, inheritance: self.terms.inheritance.clone() }
    }

    /// Takes a client of the link's.
    pub fn take_remote(&self) -> Option<Queued> {
        Some(self.queued(self.remote.as_ref()?.accept()?, None))
    }

    /// Takes a client of the pod's or of the link's, by turns.
    pub fn pop(&mut self) -> Option<Queued> {
        self.is_remote_first = !self.is_remote_first;
        let remote = (self.is_remote_first || self.ready.is_empty()).then(|| self.take_remote());
        remote.flatten().or_else(|| self.ready.pop_front())
    }

    /// Completes a local handshake, unless its client has given up.
    pub fn establish(&self, connection: Arc<Connection>) -> Option<Queued> {
        Some(self.queued(connection.establish(self.terms.tuning, self.port.clone())?, None))
    }

    /// Has a local client wait for room.
    pub fn hold_back(&mut self, connection: Arc<Connection>) {
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.retain(|waiting| waiting.is_waiting());
        }
        connection.limit_handshake();
        self.waiting.push_back(connection);
    }

    /// Completes the handshakes that there is room for, and returns whether there were any.
    pub fn admit(&mut self) -> bool {
        let before = self.ready.len();
        while self.has_room()
            && let Some(connection) = self.waiting.pop_front()
        {
            self.ready.extend(self.establish(connection));
        }
        self.ready.len() > before
    }
}
