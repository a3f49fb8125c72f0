//! Opening a link, and all about it that is not frames: state, addresses, routes, neighbours and steering.

use crate::area::Area;
use crate::error::Error;
use crate::memif::{self, MemifOptions};
use crate::queue::{Either, Queue};
use crate::types::{Cidr, Event, Mac, Properties, Protocol, Route};
use crate::xdp;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use rustix::fd::BorrowedFd;

/// An open link, ready to be taken apart.
pub struct Nic {
    /// Its control side. Dropping it detaches from the interface, or hangs up on the memif peer.
    pub link: Link,
    /// Its queues: at least one. Each must be received from.
    pub queues: Vec<Queue>,
}

impl Nic {
    /// Opens every queue of a network interface with AF_XDP. No frame arrives before [`Link::steer`].
    pub fn interface(name: &str, area: Area) -> Result<Self, Error> {
        let (control, queues) = xdp::Control::open(name, area)?;
        Ok(Self { link: Link(Either::Xdp(control)), queues })
    }

    /// Opens a memif link. A server returns at once, and is down until a client comes. A client waits a few seconds
    /// for its server, and reconnects by itself later on.
    pub fn memif(options: MemifOptions, area: Area) -> Result<Self, Error> {
        let (control, queue) = memif::Control::open(options, area)?;
        Ok(Self { link: Link(Either::Memif(control)), queues: alloc::vec![queue] })
    }
}

/// The control side of a link.
pub struct Link(Either<xdp::Control, memif::Control>);

impl Link {
    /// The link's properties, as of the last [`Self::service`].
    pub fn properties(&self) -> Properties {
        match &self.0 {
            Either::Xdp(xdp) => xdp.properties(),
            Either::Memif(memif) => memif.properties(),
        }
    }

    /// The link's own addresses, as of the last [`Self::service`].
    pub fn addresses(&self) -> &[Cidr] {
        match &self.0 {
            Either::Xdp(xdp) => xdp.kernel.addresses(),
            Either::Memif(memif) => &memif.options.addresses,
        }
    }

    /// The descriptor that is readable while [`Self::service`] has work. It stays the same for the life of the link.
    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Either::Xdp(xdp) => xdp.kernel.wake_fd(),
            Either::Memif(memif) => memif.wake_fd(),
        }
    }

    /// Takes in the kernel's notifications, or moves the memif handshake on, and returns what changed.
    /// It makes system calls, so a worker that polls should call it only now and then.
    pub fn service(&mut self) -> Result<Vec<Event>, Error> {
        match &mut self.0 {
            Either::Xdp(xdp) => xdp.service(),
            Either::Memif(memif) => Ok(memif.service()),
        }
    }

    /// The way to `destination`, or `None` if it is the host itself or is not reached by unicast through this link.
    /// Only the first question about a destination makes system calls.
    pub fn route(&mut self, destination: IpAddr) -> Result<Option<Route>, Error> {
        match &mut self.0 {
            Either::Xdp(xdp) => xdp.kernel.route(destination),
            Either::Memif(memif) => Ok(memif.options.route(destination)),
        }
    }

    /// The Ethernet address that the kernel has for a next hop. If it has none it is made to find out, and an
    /// [`Event::Neighbour`] follows. Answers are cached; asking again keeps the kernel checking that they hold.
    /// A link without a kernel knows no neighbours.
    pub fn neighbour(&mut self, next_hop: IpAddr) -> Result<Option<Mac>, Error> {
        match &mut self.0 {
            Either::Xdp(xdp) => xdp.kernel.neighbour(next_hop),
            Either::Memif(_) => Ok(None),
        }
    }

    /// Takes the packets for a local port, and the ICMP errors about it, away from the kernel. `0.0.0.0` and `::`
    /// each stand for the link's addresses of that one family. Calls are not counted. Keep the port bound on the
    /// host meanwhile, so that no other program is given it. A link without a kernel gets every frame anyway.
    pub fn steer(&mut self, protocol: Protocol, local: SocketAddr) -> Result<(), Error> {
        match &self.0 {
            Either::Xdp(xdp) => xdp.steering.add_port(protocol, local),
            Either::Memif(_) => Ok(()),
        }
    }

    /// Undoes [`Self::steer`] with the same arguments.
    pub fn unsteer(&mut self, protocol: Protocol, local: SocketAddr) -> Result<(), Error> {
        match &self.0 {
            Either::Xdp(xdp) => xdp.steering.remove_port(protocol, local),
            Either::Memif(_) => Ok(()),
        }
    }
}
