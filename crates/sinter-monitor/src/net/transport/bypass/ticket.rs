//! How a connection goes along with a process that moves: its holder gets a ticket, and the new domain shows that.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use sinter_machine::sys::process::random;

use super::Bypass;
use super::stream::Connection;
use crate::abi::Result;
use crate::abi::errno::EPERM;
use crate::observe::Role;

/// The right to a share in one connection. It cannot be guessed.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ticket {
    secret: [u8; 16],
    pub(super) is_server: bool,
}

/// Each ticket's connection, and how often it can still be redeemed.
pub type Tickets = HashMap<Ticket, (Weak<Connection>, u32)>;

impl Bypass {
    /// Lets one more domain have the connection for as long as the caller holds it. `earlier` is the caller's last ticket.
    pub(super) fn offer(&self, connection: &Arc<Connection>, earlier: Option<Ticket>) -> Result<Ticket> {
        let mut fresh = Ticket { secret: [0; 16], is_server: connection.role == Role::Server };
        random(&mut fresh.secret, 0)?;
        let (ticket, mut tickets) = (earlier.unwrap_or(fresh), self.tickets.lock());
        if tickets.len() == tickets.capacity() {
            tickets.retain(|_, (connection, _)| connection.strong_count() != 0);
        }
        let (_, uses) = tickets.entry(ticket).or_insert_with(|| (Arc::downgrade(connection), 0));
        *uses = uses.saturating_add(1);
        Ok(ticket)
    }

    /// Whether a domain has yet to redeem it.
    pub(super) fn is_offered(&self, ticket: Ticket) -> bool {
        self.tickets.lock().contains_key(&ticket)
    }

    pub(super) fn revoke(&self, ticket: Ticket) {
        self.tickets.lock().remove(&ticket);
    }

    /// Adds a holder to the ticket's connection.
    pub(super) fn redeem(&self, ticket: Ticket) -> Result<Arc<Connection>> {
        let connection =
            self.tickets.lock().get(&ticket).and_then(|(connection, _)| connection.upgrade()).ok_or(EPERM)?;
        let hold =
            || connection.holders.try_update(SeqCst, SeqCst, |count| (count != 0).then(|| count.checked_add(1))?);
        // The ticket goes only now, so that its maker does not find itself alone in between.
        let is_held = connection.queue().look(|_| !connection.is_streamed.load(Relaxed) && hold().is_ok());
        let mut tickets = self.tickets.lock();
        if tickets.get_mut(&ticket).is_some_and(|(_, uses)| core::mem::replace(uses, *uses - 1) == 1) {
            tickets.remove(&ticket);
        }
        drop(tickets);
        is_held.then_some(connection).ok_or(EPERM)
    }
}
