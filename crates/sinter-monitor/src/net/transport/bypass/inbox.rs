//! The datagrams that the link has brought for a UDP socket.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::Lock;
use sinter_nic::Protocol;
use sinter_tcp::Datagram;

use super::port::Port;
use super::{Bypass, errno, wildcard};
use crate::abi::{Errno, Events, Result};
use crate::wait::WaitQueue;

/// What a datagram counts against the receive buffer beside its bytes.
const OVERHEAD_BYTES: usize = 256;
/// Linux's default for `SO_RCVBUF`.
pub const USUAL_CAPACITY: usize = 212_992;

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

    pub fn pop(&mut self) {
        self.bytes -= self.datagrams.pop_front().map_or(0, |datagram| datagram.payload.len() + OVERHEAD_BYTES);
    }

    fn is_connected_to(&self, remote: SocketAddr) -> Option<bool> {
        self.ends.map(|[_, peer]| (peer.ip(), peer.port()) == (remote.ip(), remote.port()))
    }
}

pub struct Inbox {
    pub mail: Lock<Mail>,
    waiters: Arc<WaitQueue>,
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

/// An inbox's place at its addresses. Dropping it gives them up.
pub struct Binding {
    inbox: Arc<Inbox>,
    addresses: Vec<SocketAddr>,
}

impl Bypass {
    /// Has the link's datagrams for `address` go to `inbox`.
    pub(in crate::net) fn bind(&self, address: SocketAddr, is_ipv6_only: bool, inbox: &Arc<Inbox>) -> Result<Binding> {
        let mut binding = Binding { inbox: inbox.clone(), addresses: Vec::new() };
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
        Ok(binding)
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
            mail.bytes += datagram.payload.len() + OVERHEAD_BYTES;
            mail.datagrams.push_back(datagram);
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
