//! A listening socket: one queue for the connections of every transport.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::net::{IPV6_V6ONLY, SOL_IPV6, SOL_TCP, TCP_DEFER_ACCEPT, TCP_INFO};
use sinter_machine::sys::socket;
use sinter_machine::{HostFd, Lock};

use super::deferred::defer;
use super::host::HostStream;
use super::local::{Connection, Tuning};
use super::redirect::Hold;
use super::{Stream, table};
use crate::abi::errno::{EAGAIN, ECONNABORTED, ECONNREFUSED, EINVAL};
use crate::abi::{Events, NS_PER_SECOND, Result};
use crate::identity::Caller;
use crate::net::host::HostSocket;
use crate::net::{Base, Options, bypass, name, namespace};
use crate::wait::WaitQueue;

/// A connection that is ready to be accepted.
pub struct Arrival {
    /// The server's end.
    pub stream: Arc<dyn Stream>,
    /// Where the stream tells of changes.
    pub queue: Arc<WaitQueue>,
    /// The client's address.
    pub peer: SocketAddr,
}

/// With the host socket, if the connection is the host's.
type Taken = (Arrival, Option<Arc<HostSocket>>);

struct Backlog {
    ready: VecDeque<Taken>,
    /// Local clients that found `ready` full. Linux would drop their SYNs, and they would send them again.
    waiting: VecDeque<Arc<Connection>>,
    limit: usize,
    is_closed: bool,
    /// For the server's end of a local connection, until it is accepted.
    tuning: Tuning,
    /// `TCP_DEFER_ACCEPT`, or 0.
    patience_ns: u64,
    /// Its part on the pod's link. It is dropped with no lock held.
    remote: Option<Arc<bypass::Listener>>,
    /// Whether the link's clients come before the pod's at the next accept.
    is_remote_first: bool,
    needs_kernel: Option<&'static str>,
}

/// What a TCP socket has while it listens.
pub struct Listener {
    address: SocketAddr,
    domain: u32,
    is_ipv6_only: bool,
    host: Arc<HostSocket>,
    backlog: Lock<Backlog>,
    /// Whether a guest has ever connected to it through the kernel.
    has_host_clients: AtomicBool,
}

fn patience_ns(options: &Options) -> u64 {
    options.other(SOL_TCP, TCP_DEFER_ACCEPT).and_then(|seconds| u64::try_from(seconds).ok()).unwrap_or(0)
        * NS_PER_SECOND
}

impl Listener {
    /// For a host socket that is listening already.
    pub(super) fn new(base: &Base, host: &Arc<HostSocket>, backlog: i32) -> Result<Arc<Self>> {
        let domain = base.kind.domain;
        let address = name::to_inet(&socket::own_name(host.descriptor())?, domain).ok_or(EINVAL)?;
        let is_ipv6_only = address.is_ipv6() && socket::get_int(host.descriptor(), SOL_IPV6, IPV6_V6ONLY)? != 0;
        let (limit, options) = (namespace::backlog_limit(backlog), base.options.lock().clone());
        let remote =
            bypass::get().map_or(Ok(None), |link| link.listen(address, is_ipv6_only, &options, &base.queue))?;
        remote.iter().for_each(|remote| remote.configure(Some(limit), Some(&options)));
        let backlog = Lock::new(Backlog {
            remote: remote.map(Arc::new),
            is_remote_first: false,
            ready: VecDeque::new(),
            waiting: VecDeque::new(),
            limit,
            is_closed: false,
            tuning: Tuning::of(&options),
            patience_ns: patience_ns(&options),
            needs_kernel: options.needs_kernel(),
        });
        Ok(Arc::new(Self {
            address,
            domain,
            is_ipv6_only,
            host: host.clone(),
            backlog,
            has_host_clients: AtomicBool::new(false),
        }))
    }

    /// Lets the pod's clients find it.
    pub(super) fn open(self: &Arc<Self>) -> Result<()> {
        table::add_listener(self.clone());
        self.host.introduce()
    }

    /// The address that it is bound to.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How well it fits a destination, if at all: its own address is best, then the wildcard of that family.
    pub fn fit(&self, to: IpAddr) -> Option<u8> {
        let own = self.address.ip();
        match own.is_unspecified() {
            false => (own == to).then_some(2),
            true if own.is_ipv4() == to.is_ipv4() => Some(1),
            true => (to.is_ipv4() && !self.is_ipv6_only).then_some(0),
        }
    }

    pub(super) fn set_backlog(&self, backlog: i32) {
        let limit = namespace::backlog_limit(backlog);
        let mut backlog = self.backlog.lock();
        backlog.limit = limit;
        backlog.remote.iter().for_each(|remote| remote.configure(Some(limit), None));
        backlog.admit();
        drop(backlog);
        self.host.queue().wake(Events::READABLE);
    }

    pub(super) fn configure(&self, options: &Options) {
        let remote = self.backlog.lock().remote.clone();
        if remote.is_some_and(|remote| !remote.suits(options)) {
            let _given_back = self.backlog.lock().remote.take();
        }
        let mut backlog = self.backlog.lock();
        (backlog.tuning, backlog.patience_ns) = (Tuning::of(options), patience_ns(options));
        backlog.remote.iter().for_each(|remote| remote.configure(None, Some(options)));
        backlog.needs_kernel = backlog.needs_kernel.or(options.needs_kernel());
    }

    /// Why its clients must come through the kernel.
    pub(super) fn needs_kernel(&self) -> Option<&'static str> {
        self.backlog.lock().needs_kernel
    }

    pub(super) fn refuse_local(&self, reason: &'static str) {
        let mut backlog = self.backlog.lock();
        backlog.needs_kernel = Some(reason);
        let remote = backlog.remote.take();
        drop(backlog);
        remote.inspect(|remote| remote.give_way(reason));
    }

    /// A guest is about to connect through the kernel, and may look for the result before the reactor has.
    pub(super) fn expect_host_client(&self) {
        self.host.set_bystander(false);
        self.has_host_clients.store(true, SeqCst);
    }

    /// Connects a guest's socket to it, and returns the client's end.
    pub(super) fn connect(
        self: &Arc<Self>,
        client: &Base,
        caller: &Caller,
        ends: [SocketAddr; 2],
        dialed: SocketAddr,
    ) -> Result<Arc<dyn Stream>> {
        let ports = &namespace::settings().ephemeral_ports;
        let connection =
            table::add_connection(ends, ports, |ends| Connection::new(ends, dialed, client.queue.clone()))?;
        let stream = connection.client();
        client.set_on_host(false);
        stream.attach(client, caller);
        let mut backlog = self.backlog.lock();
        if backlog.is_closed {
            drop(backlog);
            connection.refuse(ECONNREFUSED);
            return Ok(stream);
        }
        if backlog.patience_ns != 0 && backlog.has_room() {
            let (tuning, patience_ns) = (backlog.tuning, backlog.patience_ns);
            drop(backlog);
            if let Some(arrival) = connection.establish(tuning) {
                defer(arrival, self.clone(), patience_ns);
            }
            return Ok(stream);
        }
        if backlog.waiting.len() == backlog.waiting.capacity() {
            backlog.waiting.retain(|waiting| waiting.is_waiting());
        }
        backlog.waiting.push_back(connection);
        let is_admitted = backlog.admit();
        drop(backlog);
        if is_admitted {
            self.host.queue().wake(Events::READABLE);
        }
        Ok(stream)
    }

    /// Queues a connection that was let in while there was room, or resets it if the listener has been closed since.
    pub(super) fn requeue(&self, taken: Taken) {
        let mut backlog = self.backlog.lock();
        if backlog.is_closed {
            drop(backlog);
            return taken.0.stream.close(true);
        }
        backlog.ready.push_back(taken);
        drop(backlog);
        self.host.queue().wake(Events::READABLE);
    }

    /// Takes the host's connection from `client` out of the kernel's queue and drops it, if it is there and `is_wanted`
    /// agrees, given its socket and its own address. Those that came before it stay to be accepted.
    pub(super) fn withdraw(&self, client: SocketAddr, mut is_wanted: impl FnMut(&HostFd, SocketAddr) -> bool) -> bool {
        self.host.set_bystander(false);
        let has_room = || self.backlog.lock().has_room();
        while has_room()
            && let Ok((arrival, Some(host))) = self.take_from_host()
        {
            let own = || name::to_inet(&socket::own_name(host.descriptor()).ok()?, self.domain);
            if arrival.peer == client && own().is_some_and(|own| is_wanted(host.descriptor(), own)) {
                return true;
            }
            self.requeue((arrival, Some(host)));
        }
        false
    }

    /// Wakes those who wait for a connection, if there is one.
    pub(super) fn announce(&self) {
        if !self.readiness().is_empty() {
            self.host.queue().wake(Events::READABLE);
        }
    }

    /// One attempt to accept. The host's clients and the others take turns.
    pub(super) fn take(&self) -> Result<Taken> {
        if !Hold::exists()
            && self.host.has_turn()
            && let Ok(taken) = self.take_from_host()
        {
            return Ok(taken);
        }
        let mut backlog = self.backlog.lock();
        if backlog.is_closed {
            return Err(EINVAL.because("the socket is no longer listening"));
        }
        let taken = backlog.pop();
        let is_admitted = backlog.admit();
        drop(backlog);
        if is_admitted {
            self.host.queue().wake(Events::READABLE);
        }
        taken
            .inspect(|_| self.host.set_bystander(true))
            .map_or_else(|| if Hold::exists() { Err(EAGAIN) } else { self.take_from_host() }, Ok)
    }

    fn take_from_host(&self) -> Result<Taken> {
        let (host, peer) = self.host.accept()?;
        let peer = name::to_inet(&peer, self.domain).ok_or(ECONNABORTED)?;
        let leaves_pod = !self.has_host_clients.load(SeqCst);
        let (stream, queue) = (Arc::new(HostStream { host: host.clone(), leaves_pod }), host.queue().clone());
        Ok((Arrival { stream, queue, peer }, Some(host)))
    }

    pub(super) fn readiness(&self) -> Events {
        let is_queued = self.backlog.lock().has_any();
        let is_ready = self.host.arm(Events::IN).is_err() || is_queued || !Hold::exists() && self.host.is_readable();
        if is_ready { Events::READABLE } else { Events::empty() }
    }

    /// The host's `tcp_info`, whose count of waiting connections takes in those that the host does not know of.
    pub(super) fn info(&self) -> Option<Vec<u8>> {
        /// Where `tcpi_unacked` is.
        const QUEUED: usize = 24;
        let (mut info, mut length) = (vec![0; 512], 0);
        socket::get_option(self.host.descriptor(), SOL_TCP, TCP_INFO, &mut info, &mut length).ok()?;
        info.truncate(length as usize);
        let backlog = self.backlog.lock();
        let own = backlog.ready.len() + backlog.remote.as_ref().map_or(0, |remote| remote.queued());
        let queued = info.get_mut(QUEUED..)?.first_chunk_mut()?;
        *queued = (u32::from_ne_bytes(*queued) + own as u32).to_ne_bytes();
        Some(info)
    }

    /// Stops listening, and resets the connections that were not accepted.
    pub(super) fn close(&self) {
        table::remove_listener(self);
        let mut backlog = self.backlog.lock();
        backlog.is_closed = true;
        let (ready, waiting) = (core::mem::take(&mut backlog.ready), core::mem::take(&mut backlog.waiting));
        let remote = backlog.remote.take();
        drop((backlog, remote));
        ready.into_iter().for_each(|(arrival, _)| arrival.stream.close(true));
        waiting.into_iter().for_each(|connection| connection.refuse(ECONNREFUSED));
        self.host.queue().wake_all();
    }
}

impl Backlog {
    fn has_room(&self) -> bool {
        self.ready.len() < self.limit
    }

    fn has_any(&self) -> bool {
        !self.ready.is_empty() || self.remote.as_ref().is_some_and(|remote| remote.is_ready())
    }

    /// Takes a client of the pod's or of the link's, by turns.
    fn pop(&mut self) -> Option<Taken> {
        self.is_remote_first = !self.is_remote_first;
        let remote = self.remote.as_ref().filter(|_| self.is_remote_first || self.ready.is_empty());
        remote.and_then(|remote| remote.accept()).map(|arrival| (arrival, None)).or_else(|| self.ready.pop_front())
    }

    /// Completes the handshakes that there is room for, and returns whether there were any.
    fn admit(&mut self) -> bool {
        let before = self.ready.len();
        while self.has_room()
            && let Some(connection) = self.waiting.pop_front()
        {
            self.ready.extend(connection.establish(self.tuning).map(|arrival| (arrival, None)));
        }
        self.ready.len() > before
    }
}
