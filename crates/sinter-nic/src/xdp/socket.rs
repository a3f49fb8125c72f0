//! Setting up the AF_XDP socket of one queue.

use super::ring::{Layout, Ring};
use crate::area::{Area, Backing, Window};
use crate::error::{Error, Step};
use crate::sys;
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::Errno;
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags as BindFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use zerocopy::FromBytes;

/// The length of a packet buffer.
pub const BUFFER_BYTES: usize = 2048;

/// What a buffer holds of a received frame, behind the kernel's headroom.
pub const RECEIVE_BYTES: usize = BUFFER_BYTES - 256;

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

/// A socket and its packet buffers. Those for receiving come first.
pub struct Socket {
    pub fd: OwnedFd,
    pub buffers: Window,
    pub receive_buffers: usize,
    pub transmit_buffers: usize,
}

/// A socket's rings.
pub struct Rings {
    pub receive: Ring<Descriptor>,
    pub fill: Ring<usize>,
    pub transmit: Ring<Descriptor>,
    pub completion: Ring<usize>,
}

impl Socket {
    /// Opens a socket with `count` buffers.
    pub fn open(area: &mut Area, count: usize) -> Result<Self, Error> {
        let fd = net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None);
        let fd = fd.privileged_step("open an AF_XDP socket")?;
        let bytes = count * BUFFER_BYTES;
        let buffers = area.take(bytes).and_then(|window| window.filled(Backing::Shared)).step("map packet buffers")?;
        let registration = [buffers.at::<u8>(0).addr(), bytes, BUFFER_BYTES, 0];
        // SAFETY: the kernel pins the pages, and writes only to buffers that it is given through the fill ring.
        match unsafe { sys::set_option(fd.as_fd(), SOL_XDP, UMEM_REG, &registration) } {
            Err(Errno::NOBUFS) => return Err(Error::LockedMemory),
            other => other.step("register the packet buffers")?,
        }
        let transmit_buffers = (count / 4).min(256);
        Ok(Self { fd, buffers, receive_buffers: count - transmit_buffers, transmit_buffers })
    }

    /// Makes the rings, and gives the kernel every buffer for receiving.
    pub fn rings(&self, area: &mut Area) -> Result<Rings, Errno> {
        let fd = self.fd.as_fd();
        let inward = self.receive_buffers.next_power_of_two() as u32;
        let outward = self.transmit_buffers.next_power_of_two() as u32;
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
        (0..self.receive_buffers).for_each(|buffer| rings.fill.push(buffer * BUFFER_BYTES));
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
