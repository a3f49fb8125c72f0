//! The link as sockets have it, whichever domain they are in.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};

use super::Bypass;
use super::proxy::frontend::{self, Frontend};
use crate::abi::Result;
use crate::net::Base;
use crate::net::transport::status::Listed;
use crate::net::transport::stream::Stream;

/// A domain's way to the pod's link.
#[derive(Clone, Copy)]
pub enum Access {
    /// The first domain has the link.
    Direct(&'static Bypass),
    /// The others ask that one.
    Proxied(&'static Frontend),
}

/// This domain's, if the pod has a link.
#[inline]
pub fn access() -> Option<Access> {
    super::get().map(Access::Direct).or_else(|| frontend::get().map(Access::Proxied))
}

/// Whether the pod has a link that the kernel shares.
pub fn has_kernel() -> bool {
    access().is_some_and(Access::has_kernel)
}

/// Whether `address` is the pod's on a link that the kernel does not know of.
pub fn is_private_address(address: IpAddr) -> bool {
    access().is_some_and(|link| match link {
        _ if link.has_kernel() => false,
        Access::Direct(bypass) => bypass.has_address(address),
        Access::Proxied(frontend) => frontend.has_address(address),
    })
}

impl Access {
    pub(in crate::net) fn has_kernel(self) -> bool {
        match self {
            Self::Direct(bypass) => bypass.has_kernel,
            Self::Proxied(frontend) => frontend.has_kernel,
        }
    }

    /// The interface's index, or 0 without a kernel.
    pub(in crate::net) fn index(self) -> u32 {
        match self {
            Self::Direct(bypass) => bypass.index,
            Self::Proxied(frontend) => frontend.index,
        }
    }

    /// Whether a process that moves to a new domain can use the link there.
    pub(in crate::net) fn reaches_new_domains(self) -> bool {
        !matches!(self, Self::Direct(bypass) if bypass.obstacle_to_sharing().is_some())
    }

    /// The address to send from, if a socket that is bound to `bound` reaches `to` through the link. It may wait.
    pub(in crate::net) fn source_for(self, bound: Option<IpAddr>, to: SocketAddr) -> Result<Option<IpAddr>> {
        match self {
            Self::Direct(bypass) => bypass.source_for(bound, to),
            Self::Proxied(frontend) => frontend.source_for(bound, to),
        }
    }

    /// Starts a connection, if the way to `to` is through the link. `bound` is the socket's name, if it has one.
    pub(in crate::net) fn connect(
        self,
        base: &Base,
        bound: Option<SocketAddr>,
        to: SocketAddr,
    ) -> Result<Option<Arc<dyn Stream>>> {
        match self {
            Self::Direct(bypass) => bypass.connect(base, bound, to),
            Self::Proxied(frontend) => frontend.connect(base, bound, to),
        }
    }

    /// The connections, for `/proc/net/tcp`.
    pub(in crate::net) fn list(self) -> Vec<Listed> {
        match self {
            Self::Direct(bypass) => bypass.list().collect(),
            Self::Proxied(frontend) => frontend.list(),
        }
    }
}
