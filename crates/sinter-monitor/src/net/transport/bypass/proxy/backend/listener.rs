//! A frontend's listener. Its clients wait in the stacks until some domain accepts them, so none is lost with a worker.

use alloc::boxed::Box;
use alloc::sync::Arc;

use super::claim::Claim;
use super::{Outlet, check};
use crate::abi::errno::EPROTO;
use crate::abi::{Events, Result};
use crate::net::bypass::proxy::message::{Change, Handle, Operation, Terms};
use crate::net::bypass::stream::Connection;
use crate::net::bypass::{Bypass, Listener, Occupant};
use crate::net::namespace;
use crate::wait::WaitQueue;

pub struct Listening {
    listener: Listener,
    pub claim: Claim,
    /// What the frontend was last told.
    is_ready: bool,
}

fn open(bypass: &'static Bypass, claim: &Claim, occupant: Occupant, terms: Terms) -> Result<Option<Listener>> {
    let listener = bypass.listen(claim.address, claim.is_ipv6_only, occupant, None, &Arc::default())?;
    Ok(listener.inspect(|listener| set_terms(listener, terms)))
}

fn set_terms(listener: &Listener, Terms { backlog, options }: Terms) {
    let limit = namespace::backlog_limit(backlog.try_into().unwrap_or(i32::MAX));
    listener.set_terms(Some(limit), Some(options));
}

/// For a socket that is only bound. That gives it no right to a client, nor to a port on which anybody listens.
pub fn reserve(bypass: &'static Bypass, claim: &Claim, terms: Terms) -> Result<Option<Listener>> {
    if bypass.is_listened_on(claim.address.port()) { Ok(None) } else { open(bypass, claim, Occupant::Nobody, terms) }
}

impl Listening {
    pub fn new(bypass: &'static Bypass, claim: Claim, terms: Terms) -> Result<Option<Box<Self>>> {
        let listener = open(bypass, &claim, Occupant::Itself, terms)?;
        Ok(listener.map(|listener| Box::new(Self { listener, claim, is_ready: false })))
    }

    pub fn queue(&self) -> Arc<WaitQueue> {
        self.listener.waiters.clone()
    }

    pub fn accept(&self) -> Option<Arc<Connection>> {
        self.listener.take().map(|(connection, _)| connection)
    }

    /// Each new client is told of, for the sake of edge-triggered waits.
    pub fn report(&mut self, out: &mut Outlet, handle: Handle, events: Events) -> Result<()> {
        let is_ready = self.listener.is_ready();
        let is_news =
            core::mem::replace(&mut self.is_ready, is_ready) != is_ready || is_ready && events.contains(Events::IN);
        if is_news { out.tell(handle, Change::Ready(is_ready)) } else { Ok(()) }
    }

    pub fn operate(&self, operation: Operation) -> Result<()> {
        match operation {
            Operation::SetTerms(terms) => check(&terms.options).map(|()| set_terms(&self.listener, terms))?,
            Operation::GiveWay => self.listener.give_up(),
            _ => return Err(EPROTO),
        }
        Ok(())
    }
}
