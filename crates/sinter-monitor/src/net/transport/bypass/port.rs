//! The local ports whose packets are steered to the pod.
//!
//! A TCP port is *narrowed* when the kernel is to have its new connections, or one of the old. From then on only the
//! connections that the stacks still have are steered, each by itself.

use alloc::collections::BTreeSet;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::SocketAddr;

use hashbrown::HashMap;
use sinter_machine::HostFd;
use sinter_nic::{Flow, Protocol};
use sinter_tcp::{Info, State};

use super::{Bypass, link_errno};
use crate::abi::Result;
use crate::identity;

/// How many [`Port`]s there are for each protocol and address, since the link does not count.
pub type Ports = HashMap<(Protocol, SocketAddr), usize>;

/// The narrowed ports, and the connections that are steered on them.
#[derive(Default)]
pub struct Narrowed {
    ports: BTreeSet<SocketAddr>,
    flows: BTreeSet<Flow>,
}

/// Keeps a port's packets coming. Connections hold their listener's, so they outlive it.
pub struct Port {
    protocol: Protocol,
    pub address: SocketAddr,
    /// A bound socket that keeps the kernel from giving the port to another program.
    pub reservation: Option<HostFd>,
}

impl Port {
    pub fn take(
        bypass: &Bypass,
        protocol: Protocol,
        address: SocketAddr,
        reservation: Option<HostFd>,
    ) -> Result<Arc<Self>> {
        let mut narrowed = bypass.narrowed.lock();
        let was_narrowed = protocol == Protocol::Tcp && narrowed.ports.remove(&address);
        if was_narrowed {
            bypass.set_silent(address, false);
        }
        let mut ports = bypass.ports.lock();
        if was_narrowed || !ports.contains_key(&(protocol, address)) {
            identity::assume_pod()?;
            bypass.link.lock().steer(protocol, address).map_err(link_errno)?;
        }
        *ports.entry((protocol, address)).or_default() += 1;
        Ok(Arc::new(Self { protocol, address, reservation }))
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let Some(bypass) = super::get() else { return };
        let (mut ports, key) = (bypass.ports.lock(), (self.protocol, self.address));
        let Some(users) = ports.get_mut(&key) else { return };
        *users -= 1;
        if *users == 0 {
            ports.remove(&key);
            // A failure has been told to the user, and there is no caller to tell.
            let _ =
                identity::assume_pod().and(bypass.link.lock().unsteer(self.protocol, self.address).map_err(link_errno));
            bypass.control.ask_for_sweep();
        }
    }
}

impl Narrowed {
    /// Stops steering one connection.
    pub fn release(&mut self, bypass: &Bypass, flow: Flow) -> Result<()> {
        bypass.link.lock().unsteer_flow(flow).map_err(link_errno)?;
        self.flows.remove(&flow);
        Ok(())
    }

    /// Steers the connections that the stacks have on these ports, and no others.
    fn follow_stacks(&mut self, bypass: &Bypass) -> Result<()> {
        let is_wanted = |info: &Info| {
            let wildcard = SocketAddr::new(super::wildcard(info.local.is_ipv4()), info.local.port());
            info.state != State::TimeWait && [info.local, wildcard].iter().any(|port| self.ports.contains(port))
        };
        let mut wanted = BTreeSet::new();
        for queue in &bypass.queues {
            queue.look(|state| {
                let infos = state.stack.connections().map(|(_, info)| info).filter(is_wanted);
                wanted.extend(infos.map(|info| Flow { port: info.local.port(), peer: info.remote }));
            });
        }
        Vec::from_iter(self.flows.difference(&wanted).copied())
            .into_iter()
            .try_for_each(|it| self.release(bypass, it))?;
        for flow in wanted {
            if !self.flows.contains(&flow) {
                bypass.link.lock().steer_flow(flow).map_err(link_errno)?;
                self.flows.insert(flow);
            }
        }
        Ok(())
    }
}

impl Bypass {
    fn set_silent(&self, address: SocketAddr, is_silent: bool) {
        self.queues.iter().for_each(|queue| queue.look(|state| state.stack.set_silent(address, is_silent)));
    }

    /// Narrows TCP ports. The user is told of a failure, after which the kernel resets the connections that are left out.
    pub(super) fn narrow<'a>(&self, ports: impl IntoIterator<Item = &'a Port>) -> Result<()> {
        let mut narrowed = self.narrowed.lock();
        let new = Vec::from_iter(ports.into_iter().map(|port| port.address).filter(|it| narrowed.ports.insert(*it)));
        if new.is_empty() {
            return Ok(());
        }
        // No connection begins from here on. A client whose SYN is in a ring sends it again, to the kernel.
        new.iter().for_each(|&address| self.set_silent(address, true));
        let followed = identity::assume_pod().and_then(|()| narrowed.follow_stacks(self));
        self.control.ask_for_sweep();
        new.into_iter().try_for_each(|address| self.link.lock().narrow(address).map_err(link_errno)).and(followed)
    }

    /// Lets go of the narrowed ports' connections that have ended, and of the ports that nobody has. Returns whether any
    /// connection is left.
    pub(super) fn sweep(&self) -> bool {
        let is_idle = |narrowed: &Narrowed| narrowed.ports.is_empty() && narrowed.flows.is_empty();
        if is_idle(&self.narrowed.lock()) {
            return false;
        }
        let is_unused = |address: &SocketAddr| !self.ports.lock().contains_key(&(Protocol::Tcp, *address));
        let unused = Vec::from_iter(self.narrowed.lock().ports.iter().copied().filter(is_unused));
        // A segment that is still in a ring may be for a connection that the kernel has now, and must draw no reset.
        self.queues.iter().for_each(|queue| queue.poll(self));
        let mut narrowed = self.narrowed.lock();
        for address in unused.into_iter().filter(is_unused) {
            narrowed.ports.remove(&address);
            self.set_silent(address, false);
        }
        // The user has been told of a failure.
        let _ = narrowed.follow_stacks(self);
        !narrowed.flows.is_empty()
    }
}
