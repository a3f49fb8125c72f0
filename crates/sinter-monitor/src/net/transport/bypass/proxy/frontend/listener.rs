//! A listener's part on the link. Its clients wait in the first domain, and each accept is a call.

use alloc::sync::Arc;
use core::net::SocketAddr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use sinter_machine::{HostFd, Lock};

use super::connection::Connection;
use super::{Frontend, Socket};
use crate::abi::{Events, Result};
use crate::net::Options;
use crate::net::bypass::options;
use crate::net::bypass::proxy::message::{Change, Handle, Operation, Reply, Request, Terms};
use crate::net::transport::stream::Arrival;
use crate::observe::Role;
use crate::wait::WaitQueue;

/// Dropping it gives up this domain's share in the port.
pub struct Listener {
    frontend: &'static Frontend,
    handle: Handle,
    signal: Arc<Signal>,
    terms: Lock<Terms>,
    has_given_way: AtomicBool,
}

struct Signal {
    is_ready: AtomicBool,
    waiters: Arc<WaitQueue>,
}

impl Socket for Signal {
    fn open(&self, _: &Reply) {}

    fn change(self: Arc<Self>, change: Change, _: &[u8]) {
        let is_ready = matches!(change, Change::Ready(true));
        self.is_ready.store(is_ready, SeqCst);
        is_ready.then(|| self.waiters.wake(Events::READABLE));
    }
}

/// A port that the link has taken for a socket that is about to listen.
pub struct Reservation(&'static Frontend);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.enqueue(&mut self.0.outgoing.lock(), Request::Unreserve);
        self.0.wire.post();
    }
}

fn terms(backlog: i32, options: &Options) -> Terms {
    Terms { backlog: backlog as u32, options: options::for_listener(options) }
}

impl Frontend {
    /// Keeps the kernel from letting in clients of the link's, which the link would reset once it has the port.
    pub(in crate::net) fn reserve(
        &'static self,
        (socket, address): (&HostFd, SocketAddr),
        backlog: i32,
        options: &Options,
    ) -> Option<Reservation> {
        let is_wanted = self.has_kernel && self.reaches(address) && options::needs_kernel(options).is_none();
        // What has gone wrong will do so again in `listen`.
        is_wanted.then(|| self.call(Request::Reserve(terms(backlog, options)), Some(socket), None))?.ok()?;
        Some(Reservation(self))
    }

    /// Listens for a socket that does so on the host, unless no packet of the link is for it.
    pub(in crate::net) fn listen(
        &'static self,
        (socket, address): (&HostFd, SocketAddr),
        backlog: i32,
        options: &Options,
        waiters: &Arc<WaitQueue>,
    ) -> Result<Option<Listener>> {
        if !self.reaches(address) || !options::allow_bypass(options::needs_kernel(options)) {
            return Ok(None);
        }
        let (terms, signal) =
            (terms(backlog, options), Arc::new(Signal { is_ready: false.into(), waiters: waiters.clone() }));
        let Some(handle) = self.claim(Request::Listen(terms), socket, signal.clone())? else { return Ok(None) };
        Ok(Some(Listener { frontend: self, handle, signal, terms: Lock::new(terms), has_given_way: false.into() }))
    }
}

impl Listener {
    /// Whether a client has been told of.
    pub fn is_ready(&self) -> bool {
        self.frontend.wire.watch().is_err() || self.signal.is_ready.load(SeqCst)
    }

    /// Takes a client, unless another holder has.
    pub fn accept(&self) -> Result<Option<Arrival>> {
        self.frontend.wire.watch()?;
        let stream = Connection::new(self.frontend, Arc::default(), Role::Server);
        let reply = self.frontend.call(Request::On(self.handle, Operation::Accept), None, Some(stream.clone()))?.reply;
        let Reply::Connected { ends: [_, peer], .. } = reply else { return Ok(None) };
        Ok(Some(Arrival { queue: stream.waiters.clone(), stream, peer: crate::net::bypass::scoped(peer) }))
    }

    /// Changes how many clients may wait, or the options of those to come. It gives way to one that only the kernel has.
    pub fn configure(&self, backlog: Option<i32>, options: Option<&Options>) {
        options.and_then(options::needs_kernel).inspect(|reason| self.give_way(reason));
        let mut terms = self.terms.lock();
        terms.backlog = backlog.map_or(terms.backlog, |backlog| backlog as u32);
        terms.options = options.map_or(terms.options, options::for_listener);
        self.frontend.put(self.handle, Operation::SetTerms(*terms));
        drop(terms);
        self.frontend.post_change();
    }

    /// As [`bypass::Listener::give_way`](crate::net::bypass::Listener::give_way).
    pub fn give_way(&self, reason: &'static str) {
        if self.frontend.has_kernel && !self.has_given_way.swap(true, SeqCst) {
            options::allow_bypass(Some(reason));
            self.frontend.put(self.handle, Operation::GiveWay);
            self.frontend.post_change();
        }
    }

    /// Whether its new clients come over the link, as far as it knows.
    pub fn takes_clients(&self) -> bool {
        !self.has_given_way.load(SeqCst)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.frontend.release(self.handle);
    }
}
