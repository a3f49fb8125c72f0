//! Listening on the link. Connections wait in their stacks, so a full backlog holds handshakes back.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::Lock;
use sinter_nic::{KernelSocket, Protocol};
use sinter_tcp::ListenerId;

use super::port::Port;
use super::queue::Queue;
use super::stream::Connection;
use super::{Bypass, errno, link_errno, options};
use crate::abi::{Events, Result};
use crate::net::Options;
use crate::net::transport::stream::Arrival;
use crate::observe::Role;
use crate::wait::WaitQueue;

/// The sockets that listen on one address. With `SO_REUSEPORT` there are several, and any may take any connection.
pub struct Group {
    address: SocketAddr,
    pub(super) port: Arc<Port>,
    /// The stacks' listeners.
    ids: Box<[(&'static Queue, ListenerId)]>,
    /// Replaced whole, so that it is walked with no lock held.
    members: Lock<Arc<[Arc<WaitQueue>]>>,
}

impl Group {
    pub fn wake(&self, events: Events) {
        let members = self.members.lock().clone();
        members.iter().for_each(|waiters| waiters.wake(events));
    }
}

/// One socket's part in the groups of its addresses. Dropping it leaves them.
pub struct Listener {
    groups: Vec<Arc<Group>>,
    pub(super) waiters: Arc<WaitQueue>,
    /// The backlog and the options that the stacks have.
    settings: Lock<(usize, sinter_tcp::Options)>,
    /// Counts accepts, so that families and queues take turns.
    turn: AtomicUsize,
}

/// What the kernel may have on a new listener's port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occupant {
    /// The listener's socket does not listen yet.
    Nobody,
    /// It does, and nothing else is known.
    Itself,
    /// It does, on a port that the kernel has just picked.
    OnlyItself,
}

impl Bypass {
    /// Listens for a socket that is bound to `address`, unless no packet of the link is for that, or it `needs_kernel`.
    pub fn listen(
        &'static self,
        address: SocketAddr,
        is_ipv6_only: bool,
        occupant: Occupant,
        needs_kernel: Option<&'static str>,
        waiters: &Arc<WaitQueue>,
    ) -> Result<Option<Listener>> {
        let addresses = self.addresses_for(address, is_ipv6_only);
        let is_given_up = self.given_up.lock().contains(&address.port());
        let obstacle = needs_kernel.or(is_given_up.then_some("the kernel has had the port before"));
        if addresses.is_empty() || self.is_withdrawn() || !options::allow_bypass(obstacle) {
            return Ok(None);
        }
        let is_steered = || addresses.iter().all(|address| self.groups.lock().contains_key(address));
        let is_in_use = match occupant {
            Occupant::Nobody => self.count_kernel_sockets(&addresses)? > 0,
            Occupant::Itself => !is_steered() && self.count_kernel_sockets(&addresses)? > 1,
            Occupant::OnlyItself => false,
        };
        if !options::allow_bypass(is_in_use.then_some("the kernel has another listener or connections on the port")) {
            return Ok(None);
        }
        let mut listener = Listener {
            groups: Vec::new(),
            waiters: waiters.clone(),
            settings: Lock::default(),
            turn: AtomicUsize::new(0),
        };
        for address in addresses {
            listener.groups.push(self.join(address, waiters)?);
        }
        if self.is_withdrawn() {
            self.narrow(listener.groups.iter().map(|group| &*group.port))?;
        }
        Ok(Some(listener))
    }

    /// Whether the link has a listener on this port, at any address.
    pub(super) fn is_listened_on(&self, port: u16) -> bool {
        self.groups.lock().keys().any(|address| address.port() == port)
    }

    /// How many sockets of the kernel's the link's packets for one of `addresses` are meant for. They have one port.
    fn count_kernel_sockets(&self, addresses: &[SocketAddr]) -> Result<usize> {
        let Some(port) = addresses.first().map(SocketAddr::port) else { return Ok(0) };
        let overlaps = |other: &SocketAddr| {
            let is_alike = |own: &SocketAddr| own == other || own.ip().is_unspecified() || other.ip().is_unspecified();
            addresses.iter().any(|own| own.is_ipv4() == other.is_ipv4() && is_alike(own))
        };
        let sockets = self.link.lock().kernel_sockets(port).map_err(link_errno)?;
        let is_in_the_way = |socket: &KernelSocket| match *socket {
            KernelSocket::Listener { local, is_ipv6_only } => {
                let theirs = self.addresses_for((local, port).into(), is_ipv6_only);
                theirs.iter().any(|other| overlaps(other) && !self.groups.lock().contains_key(other))
            }
            KernelSocket::Connection { local, peer } => {
                self.has_address(local)
                    && overlaps(&(local, port).into())
                    && !peer.is_loopback()
                    && !self.has_address(peer)
            }
        };
        Ok(sockets.into_iter().filter(is_in_the_way).count())
    }

    /// Leaves a port's new connections to the kernel for good. A listener's other family goes along.
    pub(super) fn give_up(&self, port: &Port) -> Result<()> {
        let number = port.address.port();
        let groups = Vec::from_iter(self.groups.lock().values().filter(|it| it.address.port() == number).cloned());
        if !groups.is_empty() {
            self.given_up.lock().insert(number);
        }
        self.narrow(groups.iter().map(|group| &*group.port).chain([port]))
    }

    fn join(&'static self, address: SocketAddr, waiters: &Arc<WaitQueue>) -> Result<Arc<Group>> {
        let mut groups = self.groups.lock();
        if let Some(group) = groups.get(&address) {
            let mut members = group.members.lock();
            *members = members.iter().chain([waiters]).cloned().collect();
            return Ok(group.clone());
        }
        let ids: Result<Box<[_]>> = (self.queues.iter())
            .map(|queue| {
                queue
                    .look(|state| state.stack.listen(address, 0, Default::default()))
                    .map(|id| (&**queue, id))
                    .map_err(errno)
            })
            .collect();
        let ids = ids?;
        let stop = |_: &_| ids.iter().for_each(|(queue, id)| _ = queue.look(|state| state.stack.stop_listening(*id)));
        let port = Port::take(self, Protocol::Tcp, address, None).inspect_err(stop)?;
        let group = Arc::new(Group { address, port, ids, members: Lock::new([waiters.clone()].into()) });
        group.ids.iter().for_each(|(queue, id)| _ = queue.look(|it| it.listeners.insert(*id, Arc::downgrade(&group))));
        groups.insert(address, group.clone());
        Ok(group)
    }
}

impl Listener {
    fn sources(&self) -> impl Iterator<Item = (&Group, &'static Queue, ListenerId)> + Clone {
        self.groups.iter().flat_map(|group| group.ids.iter().map(move |&(queue, id)| (&**group, queue, id)))
    }

    /// Leaves new clients to the kernel, and tells the user why. Those that have come can still be accepted. A link
    /// without a kernel goes on serving.
    pub fn give_way(&self, reason: &'static str) {
        if super::has_kernel() {
            options::allow_bypass(Some(reason));
            self.give_up();
        }
    }

    /// The same without a word.
    pub(super) fn give_up(&self) {
        if let Some(bypass) = super::get().filter(|bypass| bypass.has_kernel) {
            // The user has been told of a failure.
            self.groups.iter().for_each(|group| _ = bypass.give_up(&group.port));
        }
    }

    /// Whether its new clients come over the link.
    pub fn takes_clients(&self) -> bool {
        let is_kept =
            |bypass: &Bypass| self.groups.iter().all(|it| !bypass.given_up.lock().contains(&it.address.port()));
        super::get().is_some_and(|bypass| !bypass.is_withdrawn() && is_kept(bypass))
    }

    /// Whether it still takes part in a listener that now has these options. The user is told if it gives way.
    pub fn suits(&self, options: &Options) -> bool {
        let obstacle = options::needs_kernel(options).inspect(|reason| self.give_way(reason));
        super::has_kernel() || options::allow_bypass(obstacle)
    }

    /// Whether a handshake is under way.
    pub fn is_opening_any(&self) -> bool {
        self.sources().any(|(_, queue, id)| queue.look(|state| state.stack.handshakes(id)) > 0)
    }

    /// Changes how many connections may wait on each queue, or the options of those to come.
    pub fn configure(&self, limit: Option<usize>, options: Option<&Options>) {
        self.set_terms(limit, options.map(options::for_listener));
    }

    pub(super) fn set_terms(&self, limit: Option<usize>, options: Option<sinter_tcp::Options>) {
        let mut settings = self.settings.lock();
        let backlog = limit.map_or(settings.0, |limit| limit.saturating_sub(1));
        let options = options.unwrap_or(settings.1);
        *settings = (backlog, options);
        self.sources()
            .for_each(|(_, queue, id)| _ = queue.look(|it| it.stack.configure_listener(id, backlog, options)));
    }

    /// Whether a connection waits.
    pub fn is_ready(&self) -> bool {
        self.sources().any(|(_, queue, id)| queue.look(|state| state.stack.acceptable(id)) > 0)
    }

    /// How many connections wait.
    pub fn queued(&self) -> usize {
        self.sources().map(|(_, queue, id)| queue.look(|state| state.stack.acceptable(id))).sum()
    }

    /// Takes a connection.
    pub fn accept(&self) -> Option<Arrival> {
        self.take().map(|(stream, peer)| Arrival { queue: stream.waiters.clone(), stream, peer: super::scoped(peer) })
    }

    /// The same, with its peer's address.
    pub(super) fn take(&self) -> Option<(Arc<Connection>, SocketAddr)> {
        let count = self.sources().count();
        let mut sources = self.sources().cycle().skip(self.turn.fetch_add(1, Relaxed) % count).take(count);
        sources.find_map(|(group, queue, listener)| {
            let (stream, peer) = queue.look(|state| {
                let id = state.stack.accept(listener).ok()?;
                let peer = state.stack.info(id).ok()?.remote;
                Some((Connection::new(state, queue, id, Arc::default(), group.port.clone(), Role::Server), peer))
            })?;
            queue.alarm.note_user();
            // Other domains have been told of the client, and have to hear that it is gone.
            group.wake(Events::PRI);
            Some((stream, peer))
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Some(bypass) = super::get() else { return };
        let mut groups = bypass.groups.lock();
        for group in &self.groups {
            let mut members = group.members.lock();
            *members = members.iter().filter(|other| !Arc::ptr_eq(other, &self.waiters)).cloned().collect();
            if members.is_empty() {
                groups.remove(&group.address);
                for (queue, id) in &group.ids {
                    queue.look(|state| state.listeners.remove(id).map(|_| state.stack.stop_listening(*id)));
                }
                // Its connections go on, and another process may listen on the port meanwhile.
                if bypass.has_kernel && Arc::strong_count(&group.port) > 1 {
                    let _ = bypass.narrow([&*group.port]);
                }
            }
        }
        drop(groups);
        bypass.queues.iter().for_each(|queue| queue.with(|_| ()));
    }
}
