//! A frontend's UDP socket. Datagrams are sent ahead to a sole holder, and otherwise wait until one of the holders asks.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::Ordering::Relaxed;

use sinter_tcp::{Datagram, Options};

use super::claim::Claim;
use super::{Outlet, check};
use crate::abi::errno::EPROTO;
use crate::abi::{Events, Result};
use crate::net::bypass::inbox::{Binding, Inbox, MOST_CAPACITY};
use crate::net::bypass::proxy::message::{Change, Handle, Notice, Operation, Reply};
use crate::net::bypass::proxy::wire::Payload;
use crate::net::bypass::{Bypass, scoped, wildcard};
use crate::wait::WaitQueue;

/// How many datagrams are sent ahead.
const WINDOW: u32 = 64;

pub struct Datagrams {
    binding: Arc<Binding>,
    pub claim: Claim,
    /// How many the frontend has, and has not read.
    unread: u32,
    /// What it was last told.
    is_ready: bool,
}

impl Datagrams {
    pub fn new(bypass: &Bypass, claim: Claim) -> Result<Box<Self>> {
        let bind = || bypass.bind(claim.address, claim.is_ipv6_only, claim.cookie, &Inbox::new(Arc::default()));
        let binding = bypass.find_binding(claim.cookie, claim.address).map_or_else(bind, Ok)?;
        Ok(Box::new(Self { binding, claim, unread: 0, is_ready: false }))
    }

    pub fn queue(&self) -> Arc<WaitQueue> {
        self.binding.inbox.waiters.clone()
    }

    /// Returns whether there may be more to send ahead.
    pub fn report(&mut self, out: &mut Outlet, handle: Handle, events: Events) -> Result<bool> {
        let is_sole = Arc::strong_count(&self.binding) == 1;
        let has_sent = is_sole && self.unread < WINDOW && self.forward(out, handle)?;
        let mut mail = self.binding.inbox.mail.lock();
        let (is_ready, is_refused) = (!is_sole && mail.front().is_some(), mail.error.take().is_some());
        drop(mail);
        if core::mem::replace(&mut self.is_ready, is_ready) != is_ready || is_ready && events.contains(Events::IN) {
            out.tell(handle, Change::Ready(is_ready))?;
        }
        is_refused.then(|| out.tell(handle, Change::Refused)).transpose().map(|_| has_sent)
    }

    /// Sends the next datagram, if there is one.
    fn forward(&mut self, out: &mut Outlet, handle: Handle) -> Result<bool> {
        let Some(Datagram { local, remote, payload }) = self.binding.inbox.mail.lock().pop() else { return Ok(false) };
        self.unread = self.unread.saturating_add(1);
        out.bypass.queues.iter().for_each(|queue| queue.alarm.note_user());
        let notice = Notice::On(handle, Change::Datagram { local, remote });
        out.send(payload.len(), |room| room.put(&payload).map(|()| notice)).map(|()| true)
    }

    /// Returns whether there may be something to report.
    pub fn operate(
        &mut self,
        out: &mut Outlet,
        handle: Handle,
        operation: Operation,
        mut bytes: Payload,
    ) -> Result<bool> {
        match operation {
            Operation::Consume(count) => {
                let was_full = self.unread >= WINDOW;
                self.unread = self.unread.checked_sub(count).ok_or(EPROTO)?;
                return Ok(was_full);
            }
            Operation::Fetch => {
                self.forward(out, handle)?;
                self.binding.inbox.waiters.wake(Events::PRI);
                self.report(out, handle, Events::empty())?;
                out.reply(Ok(Reply::Nothing))?;
            }
            Operation::SetInbox { capacity, ends } => {
                let mut mail = self.binding.inbox.mail.lock();
                (mail.capacity, mail.ends) = ((capacity as usize).min(MOST_CAPACITY), ends);
            }
            Operation::SendTo { from, to, options } => {
                let mut payload = vec![0; bytes.length];
                check(&options).and_then(|()| out.wire.take(&mut bytes, &mut payload))?;
                if !self.send(out.bypass, from, to, &payload, &options) {
                    out.bypass.unsent_datagrams.fetch_add(1, Relaxed);
                }
            }
            Operation::GiveWay => self.binding.release(),
            _ => return Err(EPROTO),
        }
        Ok(false)
    }

    /// As `IP_PKTINFO` does on Linux, it lets the sender name any of the link's addresses in the socket's
    /// families. The port is always the claim's.
    fn send(&self, bypass: &Bypass, from: IpAddr, to: SocketAddr, payload: &[u8], options: &Options) -> bool {
        let own = self.claim.address.ip();
        (own.is_ipv4() == from.is_ipv4() || own == wildcard(false) && !self.claim.is_ipv6_only)
            && bypass.source_for(Some(from), scoped(to)) == Ok(Some(from))
            && bypass.send_datagram((from, self.claim.address.port()).into(), to, payload, options).is_ok()
    }
}
