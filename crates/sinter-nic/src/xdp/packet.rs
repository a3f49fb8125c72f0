//! Frames through packet sockets, for a pod on an interface whose XDP hook is taken.
//!
//! The steering program runs at the traffic-control hook, which has room for many. It gives the pod's packets a mark,
//! and has the kernel's IP ignore them. The sockets' filter takes only packets with that mark.

use super::offload::Offload;
use crate::area::{Area, Backing, Window};
use crate::error::{Error, Step};
use crate::queue::{self, Kind, Queue};
use crate::sys;
use crate::types::MAX_FRAME_BYTES;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::sync::atomic::{AtomicU32, Ordering};
use linux_raw_sys::net::{AF_PACKET, SO_ATTACH_FILTER, SO_RCVBUFFORCE, SOL_PACKET, SOL_SOCKET};
use rustix::event::epoll;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use zerocopy::{Immutable, IntoBytes};

const SLOT_BYTES: usize = 2048;
const SLOTS: usize = 2048;
/// The room for frames that are longer than a slot, which wait in the socket's queue.
const QUEUE_BYTES: u32 = 8 << 20;

// From linux/if_packet.h.
const RX_RING: u32 = 5;
const STATISTICS: u32 = 6;
const COPY_THRESHOLD: u32 = 7;
const VERSION: u32 = 10;
const TPACKET_V2: u32 = 1;
const STATUS_KERNEL: u32 = 0;
const STATUS_USER: u32 = 1;
const STATUS_COPY: u32 = 2;

/// What follows the status in a slot: `tpacket2_hdr`.
#[repr(C)]
struct SlotHeader {
    frame_bytes: u32,
    held_bytes: u32,
    frame_offset: u16,
}

/// An instruction of classic BPF: its code, its two jumps and its constant.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Filter(u16, [u8; 2], u32);

/// The sockets of a link. Only one that is bound to a protocol gets frames after the program has seen them.
pub struct Sockets([OwnedFd; 2]);

impl Sockets {
    /// Takes the error that a socket has after its interface was down, and that would keep it readable.
    pub fn clear_errors(&self) {
        self.0.iter().for_each(|fd| _ = net::sockopt::socket_error(fd));
    }
}

/// Opens the one queue of a link whose packets have `mark`.
pub fn open(area: &mut Area, index: u32, mark: u32) -> Result<(Arc<Sockets>, Queue), Error> {
    let [ipv4, ipv6] = [0x0800, 0x86dd].map(|it| open_socket(index, it, mark).privileged_step("open a packet socket"));
    let sockets = Arc::new(Sockets([ipv4?, ipv6?]));
    let wake = epoll::create(epoll::CreateFlags::CLOEXEC).step("create an epoll set")?;
    let mut rings = Vec::new();
    for fd in &sockets.0 {
        sys::watch(&wake, fd, epoll::EventFlags::empty()).step("watch a packet socket")?;
        let window = area.take(SLOTS * SLOT_BYTES).and_then(|window| window.filled(Backing::File(fd.as_fd(), 0)));
        rings.push(Ring { window: window.step("map the ring of a packet socket")?, next: 0 });
    }
    let long_frame = alloc::vec![0; MAX_FRAME_BYTES];
    let receiver = Receiver { rings, sockets: sockets.clone(), wake, long_frame, turn: 0, dropped: Cell::new(0) };
    let offload = Offload::open(index).privileged_step("open a packet socket")?;
    let transmitter = queue::Transmitter(Kind::Packet(offload));
    Ok((sockets, Queue { receiver: queue::Receiver(Kind::Packet(receiver)), transmitter }))
}

fn open_socket(index: u32, protocol: u16, mark: u32) -> Result<OwnedFd, Errno> {
    const BLOCK_BYTES: usize = 16 * SLOT_BYTES;
    const MARK_FIELD: u32 = (-0x1000_i32 + 20) as u32;
    let socket = net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let fd = socket.as_fd();
    let (load, jump_if_equal, take) = (0x20, 0x15, 0x06);
    let filter = [
        Filter(load, [0, 0], MARK_FIELD),
        Filter(jump_if_equal, [0, 1], mark),
        Filter(take, [0, 0], u32::MAX),
        Filter(take, [0, 0], 0),
    ];
    // SAFETY: the value is a `sock_fprog`, whose instructions the kernel only reads.
    unsafe { sys::set_option(fd, SOL_SOCKET, SO_ATTACH_FILTER, &[filter.len(), sys::address_of(&filter)]) }?;
    sys::set_number(fd, SOL_SOCKET, SO_RCVBUFFORCE, QUEUE_BYTES)?;
    sys::set_number(fd, SOL_PACKET, VERSION, TPACKET_V2)?;
    sys::set_number(fd, SOL_PACKET, COPY_THRESHOLD, 1)?;
    let layout = [BLOCK_BYTES, SLOTS * SLOT_BYTES / BLOCK_BYTES, SLOT_BYTES, SLOTS].map(|it| it as u32);
    // SAFETY: a `tpacket_req` holds no address.
    unsafe { sys::set_option(fd, SOL_PACKET, RX_RING, &layout) }?;
    sys::bind(fd, [AF_PACKET | u32::from(protocol.to_be()) << 16, index, 0, 0, 0].as_bytes())?;
    Ok(socket)
}

struct Ring {
    window: Window,
    /// The offset of the slot that is to be read next.
    next: usize,
}

impl Ring {
    fn status(&self) -> &AtomicU32 {
        // SAFETY: a slot starts with this aligned word, in a mapping that lasts as long as `self`.
        unsafe { AtomicU32::from_ptr(self.window.at(self.next)) }
    }

    /// The next slot's status, what it holds of a frame, and whether that is all.
    fn peek(&self) -> Option<(u32, &[u8], bool)> {
        let status = self.status().load(Ordering::Acquire);
        // SAFETY: the kernel has filled the slot, describes bytes within it, and leaves it alone until `release`.
        (status & STATUS_USER != 0).then(|| unsafe {
            let header = self.window.at::<SlotHeader>(self.next + size_of::<u32>()).read();
            let start = self.window.at::<u8>(self.next + usize::from(header.frame_offset));
            let held = core::slice::from_raw_parts(start, header.held_bytes as usize);
            (status, held, header.held_bytes == header.frame_bytes)
        })
    }

    fn release(&mut self) {
        self.status().store(STATUS_KERNEL, Ordering::Release);
        self.next = (self.next + SLOT_BYTES) % (SLOTS * SLOT_BYTES);
    }
}

pub struct Receiver {
    rings: Vec<Ring>,
    sockets: Arc<Sockets>,
    wake: OwnedFd,
    long_frame: Vec<u8>,
    /// The ring that was read first last time.
    turn: usize,
    dropped: Cell<u64>,
}

impl Receiver {
    pub fn receive(&mut self, limit: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        let mut frames = 0;
        self.turn ^= 1;
        for family in [self.turn, self.turn ^ 1] {
            let (ring, socket) = (&mut self.rings[family], &self.sockets.0[family]);
            while frames < limit
                && let Some((status, held, is_whole)) = ring.peek()
            {
                let frame = match status & STATUS_COPY {
                    0 => is_whole.then_some(held),
                    _ => read_queued(socket, &mut self.long_frame),
                };
                frames += usize::from(frame.is_some());
                *self.dropped.get_mut() += u64::from(frame.is_none());
                frame.into_iter().for_each(&mut deliver);
                ring.release();
            }
        }
        frames
    }

    pub fn is_empty(&self) -> bool {
        self.rings.iter().all(|ring| ring.peek().is_none())
    }

    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    pub fn dropped(&self) -> u64 {
        // The kernel resets its count at each reading.
        let counts = self.sockets.0.iter().flat_map(|fd| sys::option::<[u32; 2]>(fd.as_fd(), SOL_PACKET, STATISTICS));
        self.dropped.set(self.dropped.get() + counts.map(|[_, drops]| u64::from(drops)).sum::<u64>());
        self.dropped.get()
    }
}

/// Takes a frame that was too long for its slot from the socket's queue.
fn read_queued<'a>(socket: &OwnedFd, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    loop {
        match net::recv(socket, &mut *buffer, RecvFlags::DONTWAIT | RecvFlags::TRUNC) {
            // The error comes once, ahead of the frame.
            Err(Errno::NETDOWN) => {}
            result => return buffer.get(..result.ok()?.1),
        }
    }
}
