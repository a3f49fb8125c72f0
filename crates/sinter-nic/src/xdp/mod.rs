//! A network interface that the pod shares with the kernel, through AF_XDP, or through packet sockets if that is taken.

mod assembler;
pub(crate) mod bpf;
mod buffers;
mod offload;
pub(crate) mod packet;
mod program;
mod queue;
mod ring;
mod socket;
mod steering;

pub use offload::Offload;
pub use queue::{Receiver, Transmitter};
pub use steering::Steering;

use crate::area::Area;
use crate::error::{Error, Step};
use crate::kernel::{Kernel, firewall};
use crate::queue::Queue;
use crate::sys;
use crate::types::{Cidr, ETHERNET_BYTES, Event, Mode, Properties};
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use bpf::Hook;
use buffers::Buffers;
use rustix::event::epoll;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use rustix::net::xdp::SocketAddrXdpFlags as BindFlags;
use socket::{Socket, USE_SG};

/// The longest IP packet that is sure to lie in a driver's first buffer, and the longest that a chain is sure to hold.
const SINGLE_BUFFER_MTU: usize = 1500;
const CHAINED_MTU: usize = 16384;

/// How to open an interface.
#[derive(Clone, Debug, Default)]
pub struct InterfaceOptions {
    /// The only peers whose packets are taken. With none, all are, and a namespace with filter rules is refused.
    pub allowed: Vec<Cidr>,
    /// Which modes may be used.
    pub mode: ModeChoice,
}

/// The modes that may be used. The fastest that works is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ModeChoice {
    /// Any.
    #[default]
    Any,
    /// Those with a copy.
    Copy,
    /// Only the one above the driver.
    Generic,
    /// Only the one that leaves XDP to others.
    Shared,
}

/// The control side of a link on an interface.
pub struct Control {
    pub kernel: Kernel,
    pub steering: Steering,
    /// How the AF_XDP sockets are bound.
    flags: BindFlags,
    /// The sockets that take their place at the traffic-control hook.
    packet_sockets: Option<Arc<packet::Sockets>>,
    /// The epoll set that is readable while there is news.
    wake: OwnedFd,
    /// Absent if the user has said who may skip the firewall, and once the link is unfit.
    firewall: Option<firewall::Watch>,
    /// How many queues have a socket. Absent if no queue needs one, and once the link is unfit.
    served_queues: Option<u32>,
}

impl Control {
    pub fn open(name: &str, options: &InterfaceOptions, mut area: Area) -> Result<(Self, Vec<Queue>), Error> {
        let mut kernel = Kernel::open(name)?;
        check_suitable(name, &kernel)?;
        let wake = epoll::create(epoll::CreateFlags::CLOEXEC).step("create an epoll set")?;
        sys::watch(&wake, kernel.wake_fd(), epoll::EventFlags::empty()).step("watch a netlink socket")?;
        let firewall = options.allowed.is_empty().then(|| firewall::Watch::begin(&wake)).transpose()?;
        let (interface, count) = (kernel.interface, kernel.receive_queues()?);
        let has_chains = socket::kernel_has_chains()?;
        let neighbour = kernel.responsive_neighbour()?;

        let (mtu, mark) = (longest_packet(has_chains), kernel.unique_number()?);
        let mut steering = Steering::attach(name, interface.index, count, mtu, mark, options)?;
        steering.set_addresses(kernel.addresses())?;
        let served_queues = (steering.hook != Hook::TrafficControl).then_some(count);
        let flags = BindFlags::empty();
        let mut control = Self { kernel, steering, flags, packet_sockets: None, wake, firewall, served_queues };
        let mut queues = Vec::new();
        if control.steering.hook == Hook::TrafficControl {
            let (sockets, queue) = packet::open(&mut area, interface.index, mark)?;
            control.packet_sockets = Some(sockets);
            queues.push(queue);
        } else {
            let zero_copy =
                options.mode == ModeChoice::Any && control.steering.hook == Hook::Driver && !interface.is_virtual;
            let buffers = Buffers::plan(name, count, zero_copy)?;
            let mut ways = ways_to_bind(zero_copy, has_chains, interface.mtu + ETHERNET_BYTES <= buffers.frame_bytes());
            for queue in 0..count {
                queues.push(control.open_queue(name, &mut area, queue, buffers, &ways)?);
                ways.retain(|&flags| flags == control.flags);
            }
        }

        if let Some(neighbour) = neighbour
            && !control.kernel.still_answers(neighbour)?
        {
            let mode = control.properties().mode;
            return Err(Error::StoppedReceiving { name: name.into(), mode, neighbour: neighbour.address });
        }
        Ok((control, queues))
    }

    /// Opens a queue's socket, and binds it in the first of `ways` that the driver takes.
    fn open_queue(
        &mut self,
        name: &str,
        area: &mut Area,
        queue: u32,
        buffers: Buffers,
        ways: &[BindFlags],
    ) -> Result<Queue, Error> {
        let index = self.kernel.interface.index;
        let socket = Socket::open(area, buffers)?;
        let rings = socket.rings(area).step("map the rings of an AF_XDP socket")?;
        let mut bound = Err(Errno::OPNOTSUPP);
        for &flags in ways {
            bound = socket.bind(index, queue, flags).map(|()| flags);
            match bound {
                Ok(_) => break,
                Err(Errno::BUSY) => return Err(Error::QueueBusy(name.into(), queue)),
                Err(_) => {}
            }
        }
        self.flags = bound.privileged_step("bind an AF_XDP socket")?;
        self.steering.add_socket(queue, socket.fd.as_fd())?;
        let offload = Offload::open(index).privileged_step("open a packet socket")?;
        Ok(queue::assemble(socket, rings, offload, self.flags.contains(USE_SG)))
    }

    pub fn properties(&self) -> Properties {
        let interface = &self.kernel.interface;
        let mode = match self.steering.hook {
            Hook::Driver if self.flags.contains(BindFlags::XDP_ZEROCOPY) => Mode::XdpZeroCopy,
            Hook::Driver => Mode::XdpNative,
            Hook::Generic => Mode::XdpGeneric,
            Hook::TrafficControl => Mode::Packet,
        };
        Properties {
            mode,
            index: interface.index,
            mac: interface.mac,
            mtu: interface.mtu.min(longest_packet(self.flags.contains(USE_SG) || mode == Mode::Packet)),
            up: interface.has_carrier,
            has_kernel: true,
            segmentation: true,
            unfinished_checksums: interface.is_virtual || self.steering.hook != Hook::Driver,
        }
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    pub fn service(&mut self) -> Result<Vec<Event>, Error> {
        let mut events = self.kernel.service()?;
        self.packet_sockets.iter().for_each(|sockets| sockets.clear_errors());
        self.steering.set_addresses(self.kernel.addresses())?;
        if let Some(reason) = self.why_unfit(events.contains(&Event::Changed)) {
            (self.firewall, self.served_queues) = (None, None);
            events.push(Event::Unfit(reason));
        }
        Ok(events)
    }

    fn why_unfit(&mut self, has_changed: bool) -> Option<String> {
        if let Some(Err(error)) = self.firewall.as_mut().map(firewall::Watch::check) {
            return Some(error.to_string());
        }
        let served = self.served_queues.filter(|_| has_changed)?;
        let queues = self.kernel.receive_queues().ok().filter(|&queues| queues != served)?;
        Some(format!("the interface has gone from {served} queues to {queues}; restart the pod to use them"))
    }
}

/// Refuses an interface on which the pod would receive nothing.
fn check_suitable(name: &str, kernel: &Kernel) -> Result<(), Error> {
    let interface = &kernel.interface;
    if !interface.is_ethernet {
        Err(Error::NotEthernet(name.into()))
    } else if let Some(kind) = interface.stacked_kind {
        Err(Error::Stacked(name.into(), kind))
    } else if let Some(kind) = interface.port_of {
        Err(Error::Port(name.into(), kind))
    } else if !interface.is_enabled {
        Err(Error::InterfaceDown(name.into()))
    } else {
        Ok(())
    }
}

fn longest_packet(has_chains: bool) -> usize {
    if has_chains { CHAINED_MTU } else { SINGLE_BUFFER_MTU }
}

/// The flags to try, best first. With zero-copy the host's own frames use the buffers too, so the longest must fit.
fn ways_to_bind(zero_copy: bool, has_chains: bool, fits_one_buffer: bool) -> Vec<BindFlags> {
    let ways = [
        (BindFlags::XDP_ZEROCOPY | USE_SG, zero_copy && has_chains),
        (BindFlags::XDP_ZEROCOPY, zero_copy && fits_one_buffer),
        (BindFlags::XDP_COPY | USE_SG, has_chains),
        (BindFlags::XDP_COPY, !has_chains),
    ];
    ways.into_iter().filter_map(|(flags, is_possible)| is_possible.then_some(flags)).collect()
}
