//! The datagrams that the link has brought for a UDP socket.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::Lock;
use sinter_nic::Protocol;
use sinter_tcp::{Datagram, Options};

use super::port::Port;
use super::{Bypass, errno, wildcard};
use crate::abi::{Errno, Events, Result};
use crate::wait::WaitQueue;

/// What a datagram counts against the receive buffer beside its bytes.
const OVERHEAD_BYTES: usize = 256;
/// Linux's default for `SO_RCVBUF`.
pub const USUAL_CAPACITY: usize = 212_992;
pub const MOST_CAPACITY: usize = 128 << 20;

pub struct Mail {
    datagrams: VecDeque<Datagram>,
    bytes: usize,
    pub capacity: usize,
    pub error: Option<Errno>,
    /// The socket's own address and its peer's, if it is connected.
    pub ends: Option<[SocketAddr; 2]>,
}

impl Mail {
    pub fn front(&self) -> Option<&Datagram> {
        self.datagrams.front()
    }

    pub fn push(&mut self, datagram: Datagram) {
        self.bytes += datagram.payload.len() + OVERHEAD_BYTES;
        self.datagrams.push_back(datagram);
    }

    pub fn pop(&mut self) -> Option<Datagram> {
        self.datagrams.pop_front().inspect(|datagram| self.bytes -= datagram.payload.len() + OVERHEAD_BYTES)
    }

    fn is_connected_to(&self, remote: SocketAddr) -> Option<bool> {
        self.ends.map(|[_, peer]| (peer.ip(), peer.port()) == (remote.ip(), remote.port()))
    }
}

pub struct Inbox {
    pub mail: Lock<Mail>,
    pub(super) waiters: Arc<WaitQueue>,
}

impl Inbox {
    pub fn new(waiters: Arc<WaitQueue>) -> Arc<Self> {
        let mail = Mail { datagrams: VecDeque::new(), bytes: 0, capacity: USUAL_CAPACITY, error: None, ends: None };
        Arc::new(Self { mail: Lock::new(mail), waiters })
    }
}

/// The sockets that are bound to one address.
pub struct Bound {
    inboxes: Vec<Arc<Inbox>>,
    /// Absent once the kernel has the datagrams.
    port: Option<Arc<Port>>,
}

/// An inbox's place at its addresses, for all domains that hold its socket. Dropping it gives them up.
pub struct Binding {
    pub(super) inbox: Arc<Inbox>,
    /// The kernel's name for the socket, and the socket's address.
    socket: (u64, SocketAddr),
    addresses: Vec<SocketAddr>,
}

impl Bypass {
    /// That of a socket which is bound to `address`, if some domain has made one.
    pub(super) fn find_binding(&self, cookie: u64, address: SocketAddr) -> Option<Arc<Binding>> {
        let binding = self.bindings.lock().get(&cookie)?.upgrade();
        binding.filter(|binding| binding.socket.1 == address)
    }

    /// Has the link's datagrams for `address` go to `inbox`. `cookie` is the kernel's name for the socket.
    pub(in crate::net) fn bind(
        &self,
        address: SocketAddr,
        is_ipv6_only: bool,
        cookie: u64,
        inbox: &Arc<Inbox>,
    ) -> Result<Arc<Binding>> {
        let mut binding = Binding { inbox: inbox.clone(), socket: (cookie, address), addresses: Vec::new() };
        for address in self.addresses_for(address, is_ipv6_only) {
            let mut bound = self.bound.lock();
            if !bound.contains_key(&address) {
                let port =
                    (!self.is_withdrawn()).then(|| Port::take(self, Protocol::Udp, address, None)).transpose()?;
                self.queues.iter().try_for_each(|it| it.look(|state| state.stack.bind_udp(address))).map_err(errno)?;
                bound.insert(address, Bound { inboxes: Vec::new(), port });
            }
            bound.get_mut(&address).into_iter().for_each(|bound| bound.inboxes.push(inbox.clone()));
            binding.addresses.push(address);
        }
        Ok(Arc::new(binding)).inspect(|binding| _ = self.bindings.lock().insert(cookie, Arc::downgrade(binding)))
    }

    /// Queues a datagram. `ENOBUFS` means that the link is full for now.
    pub(in crate::net) fn send_datagram(
        &self,
        from: SocketAddr,
        to: SocketAddr,
        payload: &[u8],
        options: &Options,
    ) -> Result<()> {
        let queue = &self.queues[usize::from(from.port() ^ to.port()) % self.queues.len()];
        queue.with(|state| state.stack.send_datagram(from, to, payload, options)).map_err(errno)
    }

    /// Leaves all datagrams to the kernel.
    pub(super) fn release_udp_ports(&self) {
        self.bound.lock().values_mut().for_each(|bound| bound.port = None);
    }

    /// The socket that is connected to `remote`, or else one that is not connected. A sender always gets the same.
    fn find_inbox(&self, local: SocketAddr, remote: SocketAddr) -> Option<Arc<Inbox>> {
        let bound = self.bound.lock();
        let addresses = [local, (wildcard(local.is_ipv4()), local.port()).into()];
        addresses.iter().filter_map(|address| bound.get(address)).find_map(|Bound { inboxes, .. }| {
            let rotated = inboxes.iter().cycle().skip(usize::from(remote.port()) % inboxes.len()).take(inboxes.len());
            let with = |wanted| rotated.clone().find(|inbox| inbox.mail.lock().is_connected_to(remote) == wanted);
            with(Some(true)).or_else(|| with(None)).cloned()
        })
    }

    pub(super) fn deliver(&self, datagram: Datagram) {
        let Some(inbox) = self.find_inbox(datagram.local, datagram.remote) else { return };
        let mut mail = inbox.mail.lock();
        if mail.bytes < mail.capacity {
            mail.push(datagram);
            drop(mail);
            inbox.waiters.wake(Events::READABLE);
        } else {
            self.datagram_overflows.fetch_add(1, Relaxed);
        }
    }

    /// As on Linux, only a connected socket hears of an error, and only of a refusal.
    pub(super) fn report_refusal(&self, local: SocketAddr, remote: SocketAddr) {
        let Some(inbox) = self.find_inbox(local, remote) else { return };
        let mut mail = inbox.mail.lock();
        if mail.ends.is_some() {
            mail.error = Some(crate::abi::errno::ECONNREFUSED);
            drop(mail);
            inbox.waiters.wake(Events::ERR);
        }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.release();
        let Some(mut bindings) = super::get().map(|bypass| bypass.bindings.lock()) else { return };
        if bindings.get(&self.socket.0).is_some_and(|binding| binding.strong_count() == 0) {
            bindings.remove(&self.socket.0);
        }
    }
}

impl Binding {
    /// Leaves the socket's later datagrams to the kernel.
    pub fn release(&self) {
        let Some(bypass) = super::get() else { return };
        let mut table = bypass.bound.lock();
        for address in &self.addresses {
            let Some(bound) = table.get_mut(address) else { continue };
            bound.inboxes.retain(|other| !Arc::ptr_eq(other, &self.inbox));
            if bound.inboxes.is_empty() {
                table.remove(address);
                bypass.queues.iter().for_each(|queue| queue.look(|state| state.stack.unbind_udp(*address)));
            }
        }
    }
}
