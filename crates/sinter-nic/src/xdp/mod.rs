//! A network interface that the pod shares with the kernel, through AF_XDP.

mod assembler;
mod bpf;
mod offload;
mod program;
mod queue;
mod ring;
mod socket;
mod steering;

pub use queue::{Receiver, Transmitter};

use crate::area::Area;
use crate::error::{Error, Step};
use crate::kernel::Kernel;
use crate::queue::Queue;
use crate::types::{ETHERNET_BYTES, Event, Mode, Properties};
use alloc::vec::Vec;
use bpf::Hook;
use offload::Offload;
use rustix::fd::AsFd;
use rustix::io::Errno;
use rustix::net::xdp::SocketAddrXdpFlags as BindFlags;
use socket::{RECEIVE_BYTES, Socket};
use steering::Steering;

/// The packet buffers of all queues together. With the rings they stay under 4 MiB.
const BUFFERS: usize = 1664;

/// More queues would leave each too few buffers to take a burst.
const MAX_QUEUES: u32 = 32;

/// Lets a frame span buffers.
const USE_SG: BindFlags = BindFlags::from_bits_retain(1 << 4);

/// The control side of an AF_XDP link.
pub struct Control {
    pub kernel: Kernel,
    pub steering: Steering,
    zero_copy: bool,
}

impl Control {
    pub fn open(name: &str, mut area: Area) -> Result<(Self, Vec<Queue>), Error> {
        let kernel = Kernel::open(name)?;
        if !kernel.interface.is_ethernet {
            return Err(Error::NotEthernet(name.into()));
        }
        if !kernel.interface.is_enabled {
            return Err(Error::InterfaceDown(name.into()));
        }
        let count = kernel.receive_queues(name)?;
        if count > MAX_QUEUES {
            return Err(Error::TooManyQueues { name: name.into(), queues: count, most: MAX_QUEUES });
        }
        let mut steering = Steering::attach(name, kernel.interface.index, count)?;
        steering.set_addresses(kernel.addresses())?;
        let mut control = Self { zero_copy: steering.hook == Hook::Driver, kernel, steering };
        let buffers = (BUFFERS / count as usize) & !1;
        let queues = (0..count).map(|queue| control.open_queue(name, &mut area, queue, buffers));
        let queues = queues.collect::<Result<_, _>>()?;
        Ok((control, queues))
    }

    fn open_queue(&mut self, name: &str, area: &mut Area, queue: u32, buffers: usize) -> Result<Queue, Error> {
        let index = self.kernel.interface.index;
        let socket = Socket::open(area, buffers)?;
        let rings = socket.rings(area).step("map the rings of an AF_XDP socket")?;
        let flags = match self.bind(&socket, queue) {
            Err(Errno::BUSY) => return Err(Error::QueueBusy(name.into(), queue)),
            other => other.privileged_step("bind an AF_XDP socket")?,
        };
        self.zero_copy = flags.contains(BindFlags::XDP_ZEROCOPY);
        self.steering.add_socket(queue, socket.fd.as_fd())?;
        let offload = Offload::open(index).privileged_step("open a packet socket")?;
        Ok(queue::assemble(socket, rings, offload, flags.contains(USE_SG)))
    }

    /// Binds in the best way that the driver and the kernel have, and returns it.
    fn bind(&self, socket: &Socket, queue: u32) -> Result<BindFlags, Errno> {
        let interface = &self.kernel.interface;
        let needs_chains = interface.mtu + ETHERNET_BYTES > RECEIVE_BYTES;
        let (zero_copy, copy) = (BindFlags::XDP_ZEROCOPY, BindFlags::XDP_COPY);
        let mut result = Err(Errno::OPNOTSUPP);
        for flags in [zero_copy | USE_SG, zero_copy, copy | USE_SG, copy] {
            if (self.zero_copy || flags.contains(copy)) && (flags.contains(USE_SG) || !needs_chains) {
                result = socket.bind(interface.index, queue, flags).map(|()| flags);
                if matches!(result, Ok(_) | Err(Errno::BUSY)) {
                    break;
                }
            }
        }
        result
    }

    pub fn properties(&self) -> Properties {
        let interface = &self.kernel.interface;
        let mode = match self.steering.hook {
            Hook::Driver if self.zero_copy => Mode::XdpZeroCopy,
            Hook::Driver => Mode::XdpNative,
            Hook::Generic => Mode::XdpGeneric,
        };
        Properties {
            mode,
            index: interface.index,
            mac: interface.mac,
            mtu: interface.mtu,
            up: interface.has_carrier,
            has_kernel: true,
            segmentation: true,
            unfinished_checksums: interface.is_virtual || mode == Mode::XdpGeneric,
        }
    }

    pub fn service(&mut self) -> Result<Vec<Event>, Error> {
        let events = self.kernel.service()?;
        self.steering.set_addresses(self.kernel.addresses())?;
        Ok(events)
    }
}
