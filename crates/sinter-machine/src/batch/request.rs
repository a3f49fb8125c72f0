//! The host calls that a batch can hold, each as a ring entry and as an ordinary syscall.

use core::ptr::null;

use linux_raw_sys::general::RWF_NOWAIT;
use linux_raw_sys::net::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC};

use crate::raw::{call, decode};
use crate::sys::io::{self, At};
use crate::sys::path::{self, How, Name};
use crate::{HostFd, Result};

const OP_CLOSE: u8 = 19;
const OP_READ: u8 = 22;
const OP_SEND: u8 = 26;
const OP_RECV: u8 = 27;
const OP_OPENAT2: u8 = 28;
const SEND_FLAGS: u32 = MSG_DONTWAIT | MSG_NOSIGNAL;
const PEEK_FLAGS: u32 = MSG_DONTWAIT | MSG_PEEK;
const DISCARD_FLAGS: u32 = MSG_DONTWAIT | MSG_TRUNC;

/// One host call. Those that move bytes give `EAGAIN` where they would wait.
pub enum Request<'a> {
    /// `openat2`.
    Open(Name<'a>, &'a How),
    /// `read`, at the file's position. It may stop short at a page that is not cached.
    Read(&'a HostFd, &'a mut [u8]),
    /// `send`.
    Send(&'a HostFd, &'a [u8]),
    /// `recv`, leaving the bytes in the socket.
    Peek(&'a HostFd, &'a mut [u8]),
    /// Drops this many received bytes of a TCP socket.
    Discard(&'a HostFd, usize),
    /// `close`.
    Close(HostFd),
}

/// What a request that succeeded gives.
pub enum Done {
    /// The descriptor that [`Request::Open`] made.
    Opened(HostFd),
    /// How many bytes moved.
    Count(usize),
}

impl Done {
    /// How many bytes moved.
    #[inline]
    pub fn count(self) -> usize {
        if let Self::Count(count) = self { count } else { 0 }
    }
}

/// `struct io_uring_sqe`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Entry {
    operation: u8,
    unused: [u8; 3],
    descriptor: i32,
    offset: u64,
    address: u64,
    length: u32,
    flags: u32,
    tag: u64,
    rest: [u64; 3],
}

impl Request<'_> {
    /// The ring entry for it. Its completion will carry `tag`.
    #[inline]
    pub(super) fn entry(&mut self, tag: usize) -> Entry {
        let entry = |operation, file: &HostFd, address: *const u8, length: usize, flags| Entry {
            operation,
            descriptor: file.number(),
            address: address as u64,
            length: length.min(i32::MAX as usize) as u32,
            flags,
            tag: tag as u64,
            ..Entry::default()
        };
        match self {
            Self::Open((directory, name), how) => Entry {
                offset: core::ptr::from_ref(*how) as u64,
                ..entry(OP_OPENAT2, directory, name.as_ptr().cast(), size_of::<How>(), 0)
            },
            Self::Read(file, room) => {
                Entry { offset: u64::MAX, ..entry(OP_READ, file, room.as_mut_ptr(), room.len(), RWF_NOWAIT) }
            }
            Self::Send(socket, bytes) => entry(OP_SEND, socket, bytes.as_ptr(), bytes.len(), SEND_FLAGS),
            Self::Peek(socket, room) => entry(OP_RECV, socket, room.as_mut_ptr(), room.len(), PEEK_FLAGS),
            Self::Discard(socket, count) => entry(OP_RECV, socket, null(), *count, DISCARD_FLAGS),
            Self::Close(file) => entry(OP_CLOSE, file, null(), 0, 0),
        }
    }

    /// Takes the result of its completion.
    ///
    /// # Safety
    /// A ring must have run this request with that result, so that a new descriptor is nobody else's.
    #[inline]
    pub(super) unsafe fn settle(self, code: i32) -> Result<Done> {
        let result = decode(code as isize as usize);
        match self {
            Self::Open(..) => return result.map(|number| Done::Opened(HostFd::new(number))),
            // Linux frees the number even if `close` fails.
            Self::Close(file) => core::mem::forget(file),
            _ => {}
        }
        result.map(Done::Count)
    }

    /// Makes it as an ordinary syscall.
    pub(super) fn perform(self) -> Result<Done> {
        let count = match self {
            Self::Open(name, how) => return path::open(name, *how).map(Done::Opened),
            Self::Read(file, room) => io::read(file, room, At { offset: None, flags: RWF_NOWAIT }),
            // SAFETY: the kernel only reads the slice.
            Self::Send(socket, bytes) => unsafe {
                call!(__NR_sendto, socket.number(), bytes.as_ptr(), bytes.len(), SEND_FLAGS)
            },
            // SAFETY: the kernel writes only to the slice, which is exclusive.
            Self::Peek(socket, room) => unsafe {
                call!(__NR_recvfrom, socket.number(), room.as_mut_ptr(), room.len(), PEEK_FLAGS)
            },
            // SAFETY: TCP writes nothing with `MSG_TRUNC`, and another protocol would fault on the null address.
            Self::Discard(socket, count) => unsafe { call!(__NR_recvfrom, socket.number(), 0, count, DISCARD_FLAGS) },
            Self::Close(_) => Ok(0),
        };
        count.map(Done::Count)
    }
}
