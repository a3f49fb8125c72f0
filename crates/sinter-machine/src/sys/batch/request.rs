//! The host calls that a batch can hold, each as a ring entry and as an ordinary syscall.

use linux_raw_sys::general::RWF_NOWAIT;
use linux_raw_sys::io_uring::io_uring_op::{IORING_OP_CLOSE, IORING_OP_OPENAT2, IORING_OP_READ};
use linux_raw_sys::io_uring::io_uring_sqe;

use crate::raw::decode;
use crate::sys::io::{self, At};
use crate::sys::path::{self, How, Name};
use crate::{HostFd, Result};

/// One host call. Those that move bytes give `EAGAIN` where they would wait.
pub enum Request<'a> {
    /// `openat2`.
    Open(Name<'a>, &'a How),
    /// `read`, at the file's position. It may stop short at a page that is not cached.
    Read(&'a HostFd, &'a mut [u8]),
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

impl Request<'_> {
    /// The ring entry for it. Its completion will carry `tag`.
    #[inline]
    pub(super) fn entry(&mut self, tag: usize) -> io_uring_sqe {
        let (operation, file, address, length, offset, flags) = match self {
            Self::Open((directory, name), how) => {
                let how = core::ptr::from_ref(*how) as u64;
                (IORING_OP_OPENAT2, *directory, name.as_ptr() as u64, size_of::<How>(), how, 0)
            }
            Self::Read(file, room) => {
                (IORING_OP_READ, *file, room.as_mut_ptr() as u64, room.len(), u64::MAX, RWF_NOWAIT)
            }
            Self::Close(file) => (IORING_OP_CLOSE, &*file, 0, 0, 0, 0),
        };
        // SAFETY: the struct has only integers, for which zero is a value.
        let mut entry: io_uring_sqe = unsafe { core::mem::zeroed() };
        (entry.opcode, entry.fd, entry.user_data) = (operation as u8, file.number(), tag as u64);
        entry.len = length.min(i32::MAX as usize) as u32;
        entry.__bindgen_anon_1.off = offset;
        entry.__bindgen_anon_2.addr = address;
        entry.__bindgen_anon_3.rw_flags = flags as i32;
        entry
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
            Self::Close(_) => Ok(0),
        };
        count.map(Done::Count)
    }
}
