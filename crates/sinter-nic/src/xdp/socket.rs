//! Setting up the AF_XDP socket of one queue.

use super::buffers::Buffers;
use super::ring::{Layout, Ring};
use crate::area::{Area, Backing, Window};
use crate::error::{Error, Step};
use crate::sys;
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::Errno;
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags as BindFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use zerocopy::FromBytes;

/// Lets a frame span buffers.
pub const USE_SG: BindFlags = BindFlags::from_bits_retain(1 << 4);

const SOL_XDP: u32 = 283;
const MMAP_OFFSETS: u32 = 1;
const RX_RING: u32 = 2;
const TX_RING: u32 = 3;
const UMEM_REG: u32 = 4;
const FILL_RING: u32 = 5;
const COMPLETION_RING: u32 = 6;
const STATISTICS: u32 = 7;

/// A part of a frame in a buffer: `xdp_desc`.
#[derive(FromBytes)]
#[repr(C)]
pub struct Descriptor {
    pub offset: usize,
    pub length: u32,
    /// 1 if the frame goes on in the next descriptor.
    pub continues: u32,
}

/// A socket and its packet buffers.
pub struct Socket {
    pub fd: OwnedFd,
    pub memory: Window,
    pub buffers: Buffers,
}

/// A socket's rings.
pub struct Rings {
    pub receive: Ring<Descriptor>,
    pub fill: Ring<usize>,
    pub transmit: Ring<Descriptor>,
    pub completion: Ring<usize>,
}

fn open_unbound() -> Result<OwnedFd, Error> {
    let fd = net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None);
    fd.privileged_step("open an AF_XDP socket")
}

/// Whether the kernel knows [`USE_SG`], as it does from Linux 6.6. `xsk_bind` checks the flags before the interface.
pub fn kernel_has_chains() -> Result<bool, Error> {
    Ok(net::bind(open_unbound()?, &SocketAddrXdp::new(USE_SG, 0, 0)) != Err(Errno::INVAL))
}

impl Socket {
    pub fn open(area: &mut Area, buffers: Buffers) -> Result<Self, Error> {
        let (fd, bytes) = (open_unbound()?, buffers.total_bytes());
        let memory = area.take(bytes).and_then(|window| window.filled(Backing::Shared)).step("map packet buffers")?;
        let registration = [memory.at::<u8>(0).addr(), bytes, buffers.bytes, 0];
        // SAFETY: the kernel pins the pages, and writes only to buffers that it is given through the fill ring.
        match unsafe { sys::set_option(fd.as_fd(), SOL_XDP, UMEM_REG, &registration) } {
            Err(Errno::NOBUFS) => return Err(Error::LockedMemory { kibibytes: Area::BYTES / 1024 }),
            other => other.step("register the packet buffers")?,
        }
        Ok(Self { fd, memory, buffers })
    }

    /// Makes the rings, and gives the kernel every buffer for receiving.
    pub fn rings(&self, area: &mut Area) -> Result<Rings, Errno> {
        let fd = self.fd.as_fd();
        let inward = self.buffers.receive.next_power_of_two() as u32;
        let outward = self.buffers.transmit.next_power_of_two() as u32;
        for (ring, entries) in [(RX_RING, inward), (FILL_RING, inward), (TX_RING, outward), (COMPLETION_RING, outward)]
        {
            sys::set_number(fd, SOL_XDP, ring, entries)?;
        }
        let [receive, transmit, fill, completion]: [Layout; 4] = sys::option(fd, SOL_XDP, MMAP_OFFSETS)?;
        let mut rings = Rings {
            receive: Ring::map(area, fd, 0, receive, inward)?,
            transmit: Ring::map(area, fd, 0x8000_0000, transmit, outward)?,
            fill: Ring::map(area, fd, 0x1_0000_0000, fill, inward)?,
            completion: Ring::map(area, fd, 0x1_8000_0000, completion, outward)?,
        };
        (0..self.buffers.receive).for_each(|buffer| rings.fill.push(buffer * self.buffers.bytes));
        rings.fill.submit();
        Ok(rings)
    }

    /// Binds to a queue. The kernel frees a dead process's queue a little late, so a busy one is waited for.
    pub fn bind(&self, index: u32, queue: u32, flags: BindFlags) -> Result<(), Errno> {
        let address = SocketAddrXdp::new(flags | BindFlags::XDP_USE_NEED_WAKEUP, index, queue);
        for _ in 0..300 {
            match net::bind(&self.fd, &address) {
                Err(Errno::BUSY) => sys::pause(sys::milliseconds(10)),
                other => return other,
            }
        }
        Err(Errno::BUSY)
    }

    /// How many frames the kernel could not deliver.
    pub fn dropped(&self) -> u64 {
        let statistics = sys::option::<[u64; 6]>(self.fd.as_fd(), SOL_XDP, STATISTICS);
        statistics.map_or(0, |[no_buffer, _, _, ring_full, ..]| no_buffer + ring_full)
    }
}
