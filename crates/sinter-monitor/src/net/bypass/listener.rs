//! Listening on the link. Connections wait in their stacks, so a full backlog holds handshakes back.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::Lock;
use sinter_nic::Protocol;
use sinter_tcp::ListenerId;

use super::port::Port;
use super::queue::Queue;
use super::stream::Connection;
use super::{Bypass, errno, options};
use crate::abi::{Events, Result};
use crate::net::Options;
use crate::net::tcp::Arrival;
use crate::observe::Role;
use crate::wait::WaitQueue;

/// The sockets that listen on one address. With `SO_REUSEPORT` there are several, and any may take any connection.
pub struct Group {
    address: SocketAddr,
    port: Arc<Port>,
    /// The stacks' listeners.
    ids: Box<[(&'static Queue, ListenerId)]>,
    /// Replaced whole, so that it is walked with no lock held.
    members: Lock<Arc<[Arc<WaitQueue>]>>,
}

impl Group {
    pub fn wake(&self) {
        let members = self.members.lock().clone();
        members.iter().for_each(|waiters| waiters.wake(Events::READABLE));
    }
}

/// One socket's part in the groups of its addresses. Dropping it leaves them.
pub struct Listener {
    groups: Vec<Arc<Group>>,
    waiters: Arc<WaitQueue>,
    /// The backlog and the options that the stacks have.
    settings: Lock<(usize, sinter_tcp::Options)>,
    /// Counts accepts, so that families and queues take turns.
    turn: AtomicUsize,
}

impl Bypass {
    /// Listens for a socket that is bound to `address`, unless no packet of the link is for that.
    pub fn listen(
        &'static self,
        address: SocketAddr,
        is_ipv6_only: bool,
        options: &Options,
        waiters: &Arc<WaitQueue>,
    ) -> Result<Option<Listener>> {
        let addresses = self.addresses_for(address, is_ipv6_only);
        if addresses.is_empty() || !options::allow_bypass(options::needs_kernel(options)) {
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
        Ok(Some(listener))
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

    /// Tells the user why the port goes back to the kernel, as it does when this is dropped.
    pub fn give_way(&self, reason: &'static str) {
        options::allow_bypass(Some(reason));
    }

    /// Whether the link can serve a listener that now has these options. If not, the user is told why.
    pub fn suits(&self, options: &Options) -> bool {
        options::allow_bypass(options::needs_kernel(options))
    }

    /// Changes how many connections may wait on each queue, or the options of those to come.
    pub fn configure(&self, limit: Option<usize>, options: Option<&Options>) {
        let mut settings = self.settings.lock();
        let backlog = limit.map_or(settings.0, |limit| limit.saturating_sub(1));
        let options = options.map_or(settings.1, options::for_listener);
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
        let count = self.sources().count();
        let mut sources = self.sources().cycle().skip(self.turn.fetch_add(1, Relaxed) % count).take(count);
        sources.find_map(|(group, queue, listener)| {
            let (id, peer, waiters) = queue.look(|state| {
                let (id, waiters) = (state.stack.accept(listener).ok()?, Arc::<WaitQueue>::default());
                state.set_waiters(id, Some(waiters.clone()));
                Some((id, state.stack.info(id).ok()?.remote, waiters))
            })?;
            queue.alarm.note_user();
            let stream = Connection::new(queue, id, waiters.clone(), group.port.clone(), Role::Server);
            Some(Arrival { stream, queue: waiters, peer: super::scoped(peer) })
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
            }
        }
        drop(groups);
        bypass.queues.iter().for_each(|queue| queue.with(|_| ()));
    }
}
