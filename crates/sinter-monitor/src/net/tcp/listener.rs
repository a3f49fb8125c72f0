//! A listening socket: one queue for the connections of every transport.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::mem::offset_of;
use core::net::{IpAddr, SocketAddr};

use linux_raw_sys::net::{IPV6_V6ONLY, SHUT_RD, SOL_IPV6, SOL_TCP, TCP_DEFER_ACCEPT, TCP_INFO, tcp_info};
use sinter_control::report::Transport;
use sinter_machine::sys::{file, socket};
use sinter_machine::{HostFd, Lock};

use super::backlog::{Backlog, Queued, Terms};
use super::deferred::defer;
use super::{probe, table, verdict};
use crate::abi::errno::{EAGAIN, ECONNABORTED, ECONNREFUSED, EINVAL};
use crate::abi::{Events, NS_PER_SECOND, Result};
use crate::net::Call;
use crate::net::bypass::proxy::frontend;
use crate::net::bypass::{Access, Occupant};
use crate::net::transport::host::HostSocket;
use crate::net::transport::host::stream::HostStream;
use crate::net::transport::local::tcp::{Connection, Tuning};
use crate::net::transport::stream::Arrival;
use crate::net::{Base, Kind, Options, bypass, name, namespace};
use crate::{fs, sched};

const PASSED_OUT: &str = "the listener was passed out of the pod";
const OFF_THE_LINK: &str = "the listener was passed to a process that cannot accept on the link";
/// How long a handover waits for the handshakes that are under way on the link, and how long between looks.
const HANDSHAKE_PATIENCE_NS: u64 = NS_PER_SECOND / 2;
const HANDSHAKE_PAUSE_NS: u64 = NS_PER_SECOND / 1000;

/// What a TCP socket has while it listens.
pub(super) struct Listener {
    address: SocketAddr,
    domain: u32,
    is_ipv6_only: bool,
    host: Arc<HostSocket>,
    backlog: Lock<Backlog>,
}

fn terms_of(base: &Base, options: &Options) -> Terms {
    let patience_s = options.other(SOL_TCP, TCP_DEFER_ACCEPT).unwrap_or(0).max(0);
    Terms { inheritance: Arc::new(base.inheritance()), tuning: Tuning::of(options), patience_s }
}

/// What a host socket that listens was last given for its backlog.
pub(super) fn backlog_of(host: &HostSocket) -> i32 {
    let mut info = [0; offset_of!(tcp_info, tcpi_sacked) + size_of::<i32>()];
    let mut length = info.len() as u32;
    let outcome = socket::get_option(host.descriptor(), SOL_TCP, TCP_INFO, &mut info, &mut length);
    outcome.ok().and(info.last_chunk()).map_or(i32::MAX, |&bytes| i32::from_ne_bytes(bytes))
}

impl Listener {
    /// For a host socket that has its port, and listens or is about to. `is_on_link` says that it has come from a domain in
    /// which it was.
    pub fn new(
        base: &Base,
        host: &Arc<HostSocket>,
        backlog: i32,
        occupant: Occupant,
        is_on_link: bool,
    ) -> Result<Arc<Self>> {
        let domain = base.kind.domain;
        let address = name::to_inet(&socket::own_name(host.descriptor())?, domain).ok_or(EINVAL)?;
        let is_ipv6_only = address.is_ipv6() && socket::get_int(host.descriptor(), SOL_IPV6, IPV6_V6ONLY)? != 0;
        let (limit, options) = (namespace::backlog_limit(backlog), base.options.lock().clone());
        let (mut remote, mut proxied) = (None, None);
        match bypass::access().filter(|link| is_on_link || !link.has_kernel() || !host.is_shared()) {
            Some(Access::Direct(link)) => {
                let needs_kernel = bypass::options::needs_kernel(&options);
                remote = link.listen(address, is_ipv6_only, occupant, needs_kernel, &base.queue)?;
            }
            Some(Access::Proxied(link)) => {
                proxied = link.listen((host.descriptor(), address), backlog, &options, &base.queue)?
            }
            None => {}
        }
        remote.iter().for_each(|remote| remote.configure(Some(limit), Some(&options)));
        let mut backlog = Backlog::new(limit, terms_of(base, &options), remote.map(Arc::new));
        backlog.proxied = proxied.map(Arc::new);
        backlog.needs_kernel = options.needs_kernel(Transport::Local).or(host.is_shared().then_some(PASSED_OUT));
        Ok(Arc::new(Self { address, domain, is_ipv6_only, host: host.clone(), backlog: Lock::new(backlog) }))
    }

    /// Lets the pod's clients find it.
    pub fn open(self: &Arc<Self>) -> Result<()> {
        table::add_listener(self.clone());
        self.agree_with_group();
        verdict::forget_port(self.address.port());
        self.host.introduce()
    }

    /// Listeners that share an address take their clients through the kernel if any of them must, since the kernel
    /// then chooses among them.
    fn agree_with_group(&self) {
        let mut group = table::listeners_on(self.address.port());
        group.retain(|member| member.address == self.address);
        if let Some(reason) = group.iter().find_map(|member| member.needs_kernel()) {
            group.iter().for_each(|member| _ = member.backlog.lock().needs_kernel.get_or_insert(reason));
        }
    }

    /// The address that it is bound to.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// That of its host socket.
    pub fn inode(&self) -> Option<u64> {
        fs::stat(self.host.descriptor()).ok().map(|stat| stat.inode)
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

    fn proxied(&self) -> Option<Arc<frontend::Listener>> {
        frontend::get().and_then(|_| self.backlog.lock().proxied.clone())
    }

    pub fn set_backlog(&self, backlog: i32) {
        self.proxied().inspect(|proxied| proxied.configure(Some(backlog), None));
        let limit = namespace::backlog_limit(backlog);
        let mut backlog = self.backlog.lock();
        backlog.limit = limit;
        backlog.remote.iter().for_each(|remote| remote.configure(Some(limit), None));
        backlog.admit();
        drop(backlog);
        self.host.queue().wake(Events::READABLE);
    }

    /// The socket's options have changed. The connections that have come already keep the old ones.
    pub fn configure(&self, base: &Base, options: &Options) {
        if !self.host.is_shared() {
            probe::unless_running(|| self.withdraw(|_, _, _| None::<()>));
        }
        let (terms, mut backlog) = (terms_of(base, options), self.backlog.lock());
        // Those of a listener that other domains hold must stay where any can accept them.
        while backlog.has_room_to_take_over()
            && !self.host.is_shared()
            && let Some(queued) = backlog.take_remote()
        {
            backlog.ready.push_back(queued);
        }
        backlog.terms = terms;
        backlog.needs_kernel = backlog.needs_kernel.or(options.needs_kernel(Transport::Local));
        let remote = backlog.remote.clone();
        drop(backlog);
        match remote {
            Some(remote) if remote.suits(options) => remote.configure(None, Some(options)),
            Some(_given_back) => self.backlog.lock().remote = None,
            None => _ = self.proxied().inspect(|proxied| proxied.configure(None, Some(options))),
        }
        self.agree_with_group();
    }

    /// Why its clients must come through the kernel.
    pub fn needs_kernel(&self) -> Option<&'static str> {
        self.backlog.lock().needs_kernel
    }

    /// Processes outside the pod may accept from now on, so every client must come through the kernel.
    pub fn share(&self) {
        let remote = self.backlog.lock().remote.clone();
        remote.inspect(|remote| remote.give_way(OFF_THE_LINK));
        self.proxied().inspect(|proxied| proxied.give_way(OFF_THE_LINK));
        self.turn_local_clients_away();
    }

    fn turn_local_clients_away(&self) {
        self.backlog.lock().needs_kernel = Some(PASSED_OUT);
        self.agree_with_group();
    }

    /// Has all its clients come through the kernel, for a holder that cannot accept on the link.
    pub fn hand_over(&self, call: &Call) {
        self.share();
        frontend::settle();
        self.leave_link(call);
        self.reconnect_local_clients(call);
    }

    /// Does that only to the pod's own clients, for a new domain. False, and nothing is done, unless it is on the link.
    pub fn stay_on_link(&self, call: &Call) -> bool {
        let remote = self.backlog.lock().remote.clone();
        let stays = remote.is_some_and(|it| it.takes_clients()) || self.proxied().is_some_and(|it| it.takes_clients());
        if stays {
            self.turn_local_clients_away();
            self.reconnect_local_clients(call);
        }
        stays
    }

    /// Sends the local clients that wait through the kernel, where any holder of the listener can accept them. One for which
    /// that fails is reset.
    fn reconnect_local_clients(&self, call: &Call) {
        let mut backlog = self.backlog.lock();
        let (waiting, ready) = (core::mem::take(&mut backlog.waiting), core::mem::take(&mut backlog.ready));
        let admitted: Vec<_> = waiting.into_iter().filter_map(|connection| backlog.establish(connection)).collect();
        let (local, others) =
            ready.into_iter().chain(admitted).partition(|queued| queued.arrival.stream.transport() == Transport::Local);
        backlog.ready = others;
        drop(backlog);
        for Queued { arrival: Arrival { stream, .. }, .. } in local {
            stream.close(super::handover::reconnect(&*stream, call).is_err());
        }
    }

    /// Takes over the link's last clients, once it has given way. One that is slow to finish its handshake is reset.
    fn leave_link(&self, call: &Call) {
        let Some(remote) = self.backlog.lock().remote.clone().filter(|_| bypass::has_kernel()) else { return };
        let deadline = sched::now() + HANDSHAKE_PATIENCE_NS;
        while remote.is_opening_any() && sched::now() < deadline {
            self.gather_remote();
            sched::park(&call.caller.thread, Some(sched::now() + HANDSHAKE_PAUSE_NS));
        }
        self.gather_remote();
        self.backlog.lock().remote = None;
    }

    fn gather_remote(&self) {
        let mut backlog = self.backlog.lock();
        while let Some(queued) = backlog.take_remote() {
            backlog.ready.push_back(queued);
        }
    }

    /// Gives up the clients that came over the link, as the kernel's sockets, to a process that takes the listener to
    /// another domain. One for which that fails is reset.
    pub fn export_waiting(&self, kind: Kind) -> Vec<HostFd> {
        let goes = |queued: &Queued| queued.arrival.stream.transport() == Transport::Bypass && bypass::has_kernel();
        let mut backlog = self.backlog.lock();
        let (going, staying) = core::mem::take(&mut backlog.ready).into_iter().partition(goes);
        backlog.ready = staying;
        drop(backlog);
        let export = |Queued { arrival: Arrival { stream, .. }, .. }| {
            let host = stream.leave_link(kind).inspect_err(|_| stream.close(true)).ok()?;
            file::duplicate(host.downcast::<HostSocket>().ok()?.descriptor()).ok()
        };
        going.into_iter().filter_map(export).collect()
    }

    /// Queues such a client in the other domain, unless it has gone.
    pub fn adopt(&self, base: &Base, connection: HostFd) {
        let Some(peer) = socket::peer_name(&connection).ok().and_then(|it| name::to_inet(&it, self.domain)) else {
            return;
        };
        // What a connected socket refuses is a listener's own.
        let _ = base.options.lock().clone().apply_to(&connection);
        let queued = self.queued_on_host(HostSocket::new(connection, base.kind, Arc::default()), peer);
        self.backlog.lock().ready.push_back(queued);
    }

    /// A guest is about to connect through the kernel, and may look for the result before the reactor has.
    pub fn expect_host_client(&self) {
        self.host.set_bystander(false);
    }

    /// Takes the SYN of a local connection.
    pub fn receive(self: &Arc<Self>, connection: Arc<Connection>) {
        let mut backlog = self.backlog.lock();
        if backlog.is_closed {
            drop(backlog);
            return connection.refuse(ECONNREFUSED);
        }
        if !backlog.has_room() {
            return backlog.hold_back(connection);
        }
        let (Some(queued), patience_s) = (backlog.establish(connection), backlog.terms.patience_s) else { return };
        if patience_s != 0 {
            drop(backlog);
            return defer(queued, self.clone(), patience_s as u64 * NS_PER_SECOND);
        }
        backlog.ready.push_back(queued);
        drop(backlog);
        self.host.queue().wake(Events::READABLE);
    }

    /// Queues a connection that was let in while there was room, or resets it if the listener has been closed since.
    pub fn requeue(&self, queued: Queued) {
        let mut backlog = self.backlog.lock();
        if backlog.is_closed {
            drop(backlog);
            return queued.arrival.stream.close(true);
        }
        backlog.ready.push_back(queued);
        drop(backlog);
        self.host.queue().wake(Events::READABLE);
    }

    /// Turns the kernel's `TCP_DEFER_ACCEPT` off or on again. A probe sends nothing, and would not get past it.
    pub fn suspend_deferral(&self, is_suspended: bool) {
        let patience_s = self.backlog.lock().terms.patience_s;
        if patience_s != 0 {
            let seconds = if is_suspended { 0 } else { patience_s };
            // Every TCP socket takes every value.
            let _ = socket::set_int(self.host.descriptor(), SOL_TCP, TCP_DEFER_ACCEPT, seconds);
        }
    }

    /// Takes out of the kernel's queue the first connection that `identify` knows, given its socket, its peer and its
    /// own address. Those that came before it stay to be accepted.
    pub fn withdraw<T>(
        &self,
        identify: impl Fn(&HostSocket, SocketAddr, SocketAddr) -> Option<T>,
    ) -> Option<(T, Queued)> {
        self.host.set_bystander(false);
        let has_room = || self.backlog.lock().has_room_to_take_over();
        while has_room()
            && let Ok(queued) = self.take_from_host()
        {
            let found = queued.host.as_ref().and_then(|host| {
                identify(
                    host,
                    queued.arrival.peer,
                    name::to_inet(&socket::own_name(host.descriptor()).ok()?, self.domain)?,
                )
            });
            match found {
                Some(found) => return Some((found, queued)),
                None => self.requeue(queued),
            }
        }
        None
    }

    /// Wakes those who wait for a connection, if there is one.
    pub fn announce(&self) {
        if !self.readiness().is_empty() {
            self.host.queue().wake(Events::READABLE);
        }
    }

    /// One attempt to accept. The host's clients and the others take turns. `None` means that one
    /// [waits in the first domain](Listener::take_proxied).
    pub fn take(&self) -> Result<Option<Queued>> {
        let from_host = || probe::unless_running(|| self.take_from_host()).unwrap_or(Err(EAGAIN)).map(Some);
        if self.host.has_turn()
            && let Ok(taken) = from_host()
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
        if taken.is_none() && !self.proxied().is_some_and(|proxied| proxied.is_ready()) {
            return from_host();
        }
        self.host.set_bystander(true);
        Ok(taken)
    }

    /// Asks the first domain for a client. It waits for the answer.
    pub fn take_proxied(&self) -> Result<Option<Queued>> {
        let arrival = self.proxied().map_or(Ok(None), |proxied| proxied.accept())?;
        Ok(arrival.map(|arrival| self.backlog.lock().queued(arrival, None)))
    }

    fn take_from_host(&self) -> Result<Queued> {
        let (host, peer) = self.host.accept()?;
        let peer = name::to_inet(&peer, self.domain).ok_or(ECONNABORTED)?;
        Ok(self.queued_on_host(host, peer))
    }

    fn queued_on_host(&self, host: Arc<HostSocket>, peer: SocketAddr) -> Queued {
        let (stream, queue) = (Arc::new(HostStream { host: host.clone() }), host.queue().clone());
        self.backlog.lock().queued(Arrival { stream, queue, peer }, Some(host))
    }

    pub fn readiness(&self) -> Events {
        let is_queued = self.backlog.lock().has_any();
        let is_queued = is_queued || self.proxied().is_some_and(|proxied| proxied.is_ready());
        let is_ready = self.host.arm(Events::IN).is_err()
            || is_queued
            || probe::unless_running(|| self.host.is_readable()) == Some(true);
        if is_ready { Events::READABLE } else { Events::empty() }
    }

    /// How many waiting connections the kernel does not know of.
    pub fn queued(&self) -> usize {
        let backlog = self.backlog.lock();
        backlog.ready.len() + backlog.remote.as_ref().map_or(0, |remote| remote.queued())
    }

    /// The host's `tcp_info`, whose count of waiting connections takes in those that the host does not know of.
    pub fn info(&self) -> Option<Vec<u8>> {
        let (mut info, mut length) = (vec![0; 512], 0);
        socket::get_option(self.host.descriptor(), SOL_TCP, TCP_INFO, &mut info, &mut length).ok()?;
        info.truncate(length as usize);
        let own = self.queued();
        let queued = info.get_mut(offset_of!(tcp_info, tcpi_unacked)..)?.first_chunk_mut()?;
        *queued = (u32::from_ne_bytes(*queued) + own as u32).to_ne_bytes();
        Some(info)
    }

    /// Stops listening, and resets the connections that were not accepted.
    pub fn close(&self) {
        table::remove_listener(self);
        verdict::forget_port(self.address.port());
        let mut backlog = self.backlog.lock();
        backlog.is_closed = true;
        let (ready, waiting) = (core::mem::take(&mut backlog.ready), core::mem::take(&mut backlog.waiting));
        let on_link = (backlog.remote.take(), backlog.proxied.take());
        drop((backlog, on_link));
        ready.into_iter().for_each(|queued| queued.arrival.stream.close(true));
        waiting.into_iter().for_each(|connection| connection.refuse(ECONNREFUSED));
        self.host.queue().wake_all();
    }

    /// After its socket's last close: leaves the port bound for as long as local connections use it.
    pub fn leave_port_to_connections(&self) {
        let (port, host) = (self.backlog.lock().port.clone(), self.host.descriptor());
        // The backlog has one reference, and this function another.
        if Arc::strong_count(&port) > 2 && !self.host.is_shared() && socket::shutdown(host, SHUT_RD).is_ok() {
            // That has freed a port that the kernel picked. One that the guest chose is still bound, and this fails.
            let _ = socket::bind(host, &name::from_inet(self.address, self.domain));
            port.get_or_init(|| self.host.clone());
        }
    }
}
