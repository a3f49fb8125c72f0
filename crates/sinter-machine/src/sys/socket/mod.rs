//! Host sockets that stand behind a guest's. All are made non-blocking.

mod control;
mod message;
mod options;

pub use control::{CONTROL_HEADER_BYTES, Control, append_control, split_control};
use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK};
pub use message::{Bytes, Receipt, Room, receive, send};
pub(crate) use options::NO_FIREWALL;
pub use options::{
    INTERFACE_REQUEST_BYTES, attach_filter, get_int, get_option, interface_list, ioctl, ioctl_bytes, set_int,
    set_nonblocking, set_option,
};

use crate::raw::{call, call_interruptibly};
use crate::{HostFd, Result};

const FLAGS: u32 = O_CLOEXEC | O_NONBLOCK;

/// A socket address of any family, as the kernel writes it.
#[derive(Clone, Copy)]
pub struct Name {
    bytes: [u8; Self::MAX_BYTES],
    length: u32,
}

impl Name {
    /// The size of `sockaddr_storage`.
    pub const MAX_BYTES: usize = 128;
    /// No address at all.
    pub const NONE: Self = Self { bytes: [0; Self::MAX_BYTES], length: 0 };

    /// The parts one after another, as far as they fit.
    pub fn new(parts: &[&[u8]]) -> Self {
        let mut name = Self::NONE;
        for part in parts {
            let room = &mut name.bytes[name.length as usize..];
            let count = part.len().min(room.len());
            room[..count].copy_from_slice(&part[..count]);
            name.length += count as u32;
        }
        name
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..Self::MAX_BYTES.min(self.length as usize)]
    }

    /// Its family, one of `AF_*`, if it is long enough to have one.
    pub fn family(&self) -> Option<u32> {
        self.as_bytes().first_chunk().map(|family| u16::from_ne_bytes(*family).into())
    }

    /// Room for the kernel to write a name in.
    fn room() -> Self {
        Self { length: Self::MAX_BYTES as u32, ..Self::NONE }
    }
}

/// `socket`.
pub fn open(domain: u32, kind: u32, protocol: u32) -> Result<HostFd> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_socket, domain, kind | FLAGS, protocol) }.map(HostFd::new)
}

/// `socketpair`.
pub fn pair(domain: u32, kind: u32, protocol: u32) -> Result<[HostFd; 2]> {
    let mut numbers = [0i32; 2];
    // SAFETY: the kernel writes two descriptors, which are new.
    unsafe { call!(__NR_socketpair, domain, kind | FLAGS, protocol, numbers.as_mut_ptr()) }?;
    Ok(numbers.map(|number| HostFd::new(number as usize)))
}

/// `bind`.
pub fn bind(socket: &HostFd, name: &Name) -> Result<()> {
    // SAFETY: the kernel reads the name's bytes.
    unsafe { call!(__NR_bind, socket.number(), name.bytes.as_ptr(), name.as_bytes().len()) }.map(drop)
}

/// `connect`. It sleeps only on a socket that somebody else has made blocking.
pub fn connect(socket: &HostFd, name: &Name) -> Result<()> {
    // SAFETY: the kernel reads the name's bytes.
    unsafe { call_interruptibly!(__NR_connect, socket.number(), name.bytes.as_ptr(), name.as_bytes().len()) }.map(drop)
}

/// `listen`.
pub fn listen(socket: &HostFd, backlog: i32) -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_listen, socket.number(), backlog) }.map(drop)
}

/// `accept`, with the peer's name. It sleeps only on a socket that somebody else has made blocking.
pub fn accept(socket: &HostFd) -> Result<(HostFd, Name)> {
    let mut name = Name::room();
    // SAFETY: the kernel writes a length, and no more bytes than the length gave it.
    let number = unsafe {
        call_interruptibly!(__NR_accept4, socket.number(), name.bytes.as_mut_ptr(), &raw mut name.length, FLAGS)
    }?;
    Ok((HostFd::new(number), name))
}

/// `shutdown`.
pub fn shutdown(socket: &HostFd, how: u32) -> Result<()> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_shutdown, socket.number(), how) }.map(drop)
}

/// `getsockname`.
pub fn own_name(socket: &HostFd) -> Result<Name> {
    let mut name = Name::room();
    // SAFETY: the kernel writes a length, and no more bytes than the length gave it.
    unsafe { call!(__NR_getsockname, socket.number(), name.bytes.as_mut_ptr(), &raw mut name.length) }.map(|_| name)
}

/// `getpeername`.
pub fn peer_name(socket: &HostFd) -> Result<Name> {
    let mut name = Name::room();
    // SAFETY: the kernel writes a length, and no more bytes than the length gave it.
    unsafe { call!(__NR_getpeername, socket.number(), name.bytes.as_mut_ptr(), &raw mut name.length) }.map(|_| name)
}
