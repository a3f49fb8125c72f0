//! Netlink: requests, replies and notifications.

use alloc::vec::Vec;
use core::net::IpAddr;
use linux_raw_sys::netlink::{NLM_F_ACK, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The kernel fits the parts of a dump to the reader's buffer, if that is at least this long.
const BUFFER_BYTES: usize = 8192;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// A message from the kernel.
pub struct Message<'a> {
    pub kind: u32,
    sequence: u32,
    body: &'a [u8],
}

impl<'a> Message<'a> {
    /// The fixed part and the attributes behind it.
    pub fn parse<T: FromBytes>(&self) -> Option<(T, Attributes<'a>)> {
        T::read_from_prefix(self.body).ok().map(|(fixed, rest)| (fixed, Attributes(rest)))
    }
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    core::iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let body = bytes.get(size_of::<Header>()..header.length as usize)?;
        bytes = bytes.get((header.length as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(Message { kind: header.kind.into(), sequence: header.sequence, body })
    })
}

/// A list of attributes.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn bytes(self, wanted: u16) -> Option<&'a [u8]> {
        const KIND_MASK: u16 = 0x3fff;
        let mut rest = self.0;
        loop {
            let ([length, kind], _) = <[u16; 2]>::read_from_prefix(rest).ok()?;
            let value = rest.get(4..length.into())?;
            if kind & KIND_MASK == wanted {
                return Some(value);
            }
            rest = rest.get(usize::from(length).next_multiple_of(4)..)?;
        }
    }

    pub fn value<T: FromBytes>(self, wanted: u16) -> Option<T> {
        T::read_from_bytes(self.bytes(wanted)?).ok()
    }

    pub fn address(self, wanted: u16) -> Option<IpAddr> {
        address(self.bytes(wanted)?)
    }
}

/// An IP address of the family that its length tells.
pub fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// A request that is being written.
pub struct Request {
    kind: u32,
    flags: u32,
    body: Vec<u8>,
}

impl Request {
    pub fn new(kind: u32, flags: u32, fixed: &(impl IntoBytes + Immutable)) -> Self {
        Self { kind, flags, body: fixed.as_bytes().to_vec() }
    }

    pub fn with(mut self, kind: u16, value: &[u8]) -> Self {
        self.body.extend([4 + value.len() as u16, kind].as_bytes());
        self.body.extend(value);
        self.body.resize(self.body.len().next_multiple_of(4), 0);
        self
    }

    pub fn with_address(self, kind: u16, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.with(kind, &address.octets()),
            IpAddr::V6(address) => self.with(kind, &address.octets()),
        }
    }
}

/// A socket that never blocks: the kernel answers a request within the call that sends it.
pub struct Socket {
    fd: OwnedFd,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Socket {
    /// Opens a socket that hears the notifications of `groups`, a bit mask. No `protocol` means routing.
    pub fn open(protocol: Option<Protocol>, groups: u32) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        net::bind(&fd, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self { fd, sequence: 0, buffer: alloc::vec![0; BUFFER_BYTES] })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// The messages of the next datagram. `ENOBUFS` means that some were lost.
    pub fn read(&mut self) -> Result<impl Iterator<Item = Message<'_>>> {
        let (_, length) = net::recv(&self.fd, &mut self.buffer[..], RecvFlags::TRUNC)?;
        self.buffer.get(..length).map(messages).ok_or(Errno::NOBUFS)
    }

    /// Sends a request, and returns what `pick` makes of the replies.
    pub fn ask<T>(&mut self, request: Request, mut pick: impl FnMut(&Message) -> Option<T>) -> Result<Vec<T>> {
        self.sequence = self.sequence.wrapping_add(1);
        let header = Header {
            length: (size_of::<Header>() + request.body.len()) as u32,
            kind: request.kind as u16,
            flags: (request.flags | NLM_F_REQUEST | NLM_F_ACK) as u16,
            sequence: self.sequence,
            port: 0,
        };
        net::send(&self.fd, &[header.as_bytes(), &request.body].concat(), SendFlags::empty())?;
        let mut picked = Vec::new();
        loop {
            for message in self.read()?.filter(|message| message.sequence == header.sequence) {
                if matches!(message.kind, NLMSG_DONE | NLMSG_ERROR) {
                    return match message.parse::<i32>() {
                        Some((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
                        _ => Ok(picked),
                    };
                }
                picked.extend(pick(&message));
            }
        }
    }
}
