//! Opening a link, and all about it that is not frames: state, addresses, routes, neighbours and steering.

use crate::area::Area;
use crate::error::Error;
use crate::kernel::sockets;
use crate::memif::{self, MemifOptions};
use crate::queue::Queue;
use crate::types::{Cidr, Event, Flow, KernelSocket, Mac, Properties, Protocol, Route};
use crate::xdp::{self, InterfaceOptions, Steering};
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
    /// Opens a network interface. No frame arrives before [`Link::steer`].
    pub fn interface(name: &str, options: &InterfaceOptions, area: Area) -> Result<Self, Error> {
        let (control, queues) = xdp::Control::open(name, options, area)?;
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

enum Either<X, M> {
    Xdp(X),
    Memif(M),
}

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
            Either::Xdp(xdp) => xdp.wake_fd(),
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
    /// `source` is the sender's address, if that is settled. Only the first such question makes system calls.
    pub fn route(&mut self, source: Option<IpAddr>, destination: IpAddr) -> Result<Option<Route>, Error> {
        match &mut self.0 {
            Either::Xdp(xdp) => xdp.kernel.route(source, destination),
            Either::Memif(memif) => {
                Ok(memif.options.route(destination).map(|it| Route { source: source.unwrap_or(it.source), ..it }))
            }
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

    /// The TCP sockets that the kernel has on a local port, if it shares the link. It walks all of the kernel's sockets.
    pub fn kernel_sockets(&self, port: u16) -> Result<Vec<KernelSocket>, Error> {
        match &self.0 {
            Either::Xdp(_) => sockets::on_port(port),
            Either::Memif(_) => Ok(Vec::new()),
        }
    }

    /// Takes the packets for a local port, and the ICMP errors about it, away from the kernel. `0.0.0.0` and `::`
    /// each stand for the link's addresses of that one family. Calls are not counted. Keep the port bound on the
    /// host meanwhile, so that no other program is given it. A link without a kernel gets every frame anyway.
    pub fn steer(&mut self, protocol: Protocol, local: SocketAddr) -> Result<(), Error> {
        self.with_steering(|steering| steering.add_port(protocol, local))
    }

    /// Undoes [`Self::steer`] with the same arguments.
    pub fn unsteer(&mut self, protocol: Protocol, local: SocketAddr) -> Result<(), Error> {
        self.with_steering(|steering| steering.remove_port(protocol, local))
    }

    /// Of a TCP port that is steered, takes only the flows of [`Self::steer_flow`], until it is steered again.
    pub fn narrow(&mut self, local: SocketAddr) -> Result<(), Error> {
        self.with_steering(|steering| steering.narrow_port(local))
    }

    /// Keeps a connection's packets coming while its port is narrowed.
    pub fn steer_flow(&mut self, flow: Flow) -> Result<(), Error> {
        self.with_steering(|steering| steering.add_flow(flow))
    }

    /// Undoes [`Self::steer_flow`].
    pub fn unsteer_flow(&mut self, flow: Flow) -> Result<(), Error> {
        self.with_steering(|steering| steering.remove_flow(flow))
    }

    fn with_steering(&self, change: impl FnOnce(&Steering) -> Result<(), Error>) -> Result<(), Error> {
        match &self.0 {
            Either::Xdp(xdp) => change(&xdp.steering),
            Either::Memif(_) => Ok(()),
        }
    }
}
