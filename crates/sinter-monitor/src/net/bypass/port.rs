//! The local ports whose packets are steered to the pod.

use alloc::sync::Arc;
use core::net::SocketAddr;

use hashbrown::HashMap;
use sinter_machine::HostFd;
use sinter_nic::Protocol;

use super::{Bypass, link_errno};
use crate::abi::Result;
use crate::identity;

/// How many [`Port`]s there are for each protocol and address, since the link does not count.
pub type Ports = HashMap<(u8, SocketAddr), usize>;

/// Keeps a port's packets coming. Connections hold their listener's, so they outlive it.
pub struct Port {
    protocol: Protocol,
    address: SocketAddr,
    /// A bound socket that keeps the kernel from giving the port to another program.
    _reservation: Option<HostFd>,
}

impl Port {
    pub fn take(
        bypass: &Bypass,
        protocol: Protocol,
        address: SocketAddr,
        reservation: Option<HostFd>,
    ) -> Result<Arc<Self>> {
        let (mut ports, key) = (bypass.ports.lock(), (protocol as u8, address));
        if !ports.contains_key(&key) {
            identity::assume_pod()?;
            bypass.link.lock().steer(protocol, address).map_err(link_errno)?;
        }
        *ports.entry(key).or_default() += 1;
        Ok(Arc::new(Self { protocol, address, _reservation: reservation }))
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let Some(bypass) = super::get() else { return };
        let (mut ports, key) = (bypass.ports.lock(), (self.protocol as u8, self.address));
        let Some(users) = ports.get_mut(&key) else { return };
        *users -= 1;
        if *users == 0 {
            ports.remove(&key);
            // A failure has been told to the user, and there is no caller to tell.
            let _ =
                identity::assume_pod().and(bypass.link.lock().unsteer(self.protocol, self.address).map_err(link_errno));
        }
    }
}
