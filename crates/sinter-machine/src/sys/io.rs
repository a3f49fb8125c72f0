//! Moving bytes through host descriptors. Each call may sleep, and ends with `ERESTARTSYS` if it is interrupted then.

use linux_raw_sys::general::{O_CLOEXEC, SPLICE_F_NONBLOCK};

use crate::guest::Span;
use crate::raw::{call, call_interruptibly, interruptibly, number, pad};
use crate::{HostFd, Result, window};

/// A way in which bytes move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// From a file.
    Read = 1,
    /// To a file.
    Write = 2,
}

/// Where and how a transfer is made.
#[derive(Clone, Copy, Debug, Default)]
pub struct At {
    /// The place in the file, or `None` for the file's own position.
    pub offset: Option<u64>,
    /// The `RWF_*` flags.
    pub flags: u32,
}

#[inline]
fn check(spans: &[Span]) -> Result<()> {
    spans.iter().try_for_each(|span| window::check(span.address, span.length))
}

/// # Safety
/// Nothing that Rust uses may be in `spans`, unless the caller holds it exclusively.
#[inline(always)]
pub(crate) unsafe fn read_spans(file: &HostFd, spans: &[Span], At { offset, flags }: At) -> Result<usize> {
    let fd = file.number();
    // SAFETY: the kernel reads the array, whose layout is `iovec`'s, and writes only where the caller allows.
    unsafe {
        match (spans, offset, flags) {
            ([one], None, 0) => call_interruptibly!(__NR_read, fd, one.address, one.length),
            ([one], Some(offset), 0) => call_interruptibly!(__NR_pread64, fd, one.address, one.length, offset),
            _ => call_interruptibly!(__NR_preadv2, fd, spans.as_ptr(), spans.len(), offset.unwrap_or(!0), 0, flags),
        }
    }
}

#[inline(always)]
fn write_spans(file: &HostFd, spans: &[Span], At { offset, flags }: At) -> Result<usize> {
    let fd = file.number();
    // SAFETY: the kernel only reads the array and what it points at.
    unsafe {
        match (spans, offset, flags) {
            ([one], None, 0) => call_interruptibly!(__NR_write, fd, one.address, one.length),
            ([one], Some(offset), 0) => call_interruptibly!(__NR_pwrite64, fd, one.address, one.length, offset),
            _ => call_interruptibly!(__NR_pwritev2, fd, spans.as_ptr(), spans.len(), offset.unwrap_or(!0), 0, flags),
        }
    }
}

/// Reads into the running guest's memory.
#[inline(always)]
pub fn read_to_guest(file: &HostFd, spans: &[Span], at: At) -> Result<usize> {
    check(spans)?;
    // SAFETY: every span is outside the window.
    unsafe { read_spans(file, spans, at) }
}

/// Reads into the monitor's memory.
pub fn read(file: &HostFd, room: &mut [u8], at: At) -> Result<usize> {
    // SAFETY: the span is an exclusive slice.
    unsafe { read_spans(file, &[Span { address: room.as_mut_ptr() as usize, length: room.len() }], at) }
}

/// Writes from the running guest's memory.
#[inline(always)]
pub fn write_from_guest(file: &HostFd, spans: &[Span], at: At) -> Result<usize> {
    check(spans)?;
    write_spans(file, spans, at)
}

/// A plain read into the running guest's memory, or write from it, at `offset` or else at the file's position. One
/// `syscall` instruction serves all four calls, so that it can stand in line.
#[inline(always)]
pub fn transfer(file: &HostFd, way: Way, Span { address, length }: Span, offset: Option<u64>) -> Result<usize> {
    window::check(address, length)?;
    let number = match (way, offset) {
        (Way::Read, None) => number!(__NR_read),
        (Way::Write, None) => number!(__NR_write),
        (Way::Read, Some(_)) => number!(__NR_pread64),
        (Way::Write, Some(_)) => number!(__NR_pwrite64),
    };
    // SAFETY: the kernel uses only the span, which is outside the window.
    unsafe { interruptibly(number, pad([file.number() as usize, address, length, offset.unwrap_or(0) as usize])) }
}

/// Writes from the monitor's memory.
pub fn write(file: &HostFd, bytes: &[u8], at: At) -> Result<usize> {
    write_spans(file, &[Span { address: bytes.as_ptr() as usize, length: bytes.len() }], at)
}

/// `lseek`.
pub fn seek(file: &HostFd, offset: i64, whence: u32) -> Result<u64> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_lseek, file.number(), offset, whence) }.map(|position| position as u64)
}

/// Lists a directory into the running guest's memory, as `linux_dirent64` if `wide` and as `linux_dirent` if not.
/// A tick can shorten the list, but never to nothing.
pub fn list_to_guest(directory: &HostFd, room: Span, wide: bool) -> Result<usize> {
    check(&[room])?;
    // SAFETY: the kernel writes only to the span, which is outside the window.
    unsafe {
        if wide {
            call_interruptibly!(__NR_getdents64, directory.number(), room.address, room.length)
        } else {
            call_interruptibly!(__NR_getdents, directory.number(), room.address, room.length)
        }
    }
}

/// One end of a copy that the kernel makes: a file, and a place in it that the copy moves on.
pub type End<'a> = (&'a HostFd, Option<&'a mut u64>);

fn place(offset: Option<&mut u64>) -> *mut u64 {
    offset.map_or(core::ptr::null_mut(), core::ptr::from_mut)
}

/// `sendfile`.
pub fn send_file((from, offset): End, to: &HostFd, count: usize) -> Result<usize> {
    // SAFETY: the kernel uses only the offset, which is null or exclusive.
    unsafe { call_interruptibly!(__NR_sendfile, to.number(), from.number(), place(offset), count) }
}

/// `copy_file_range`.
pub fn copy_range(from: End, to: End, count: usize) -> Result<usize> {
    let (source, target) = (from.0.number(), to.0.number());
    // SAFETY: the kernel uses only the offsets, which are null or exclusive.
    unsafe { call_interruptibly!(__NR_copy_file_range, source, place(from.1), target, place(to.1), count, 0) }
}

/// `tee`, without waiting.
pub fn tee(from: &HostFd, to: &HostFd, count: usize) -> Result<usize> {
    // SAFETY: the call takes no pointers.
    unsafe { call!(__NR_tee, from.number(), to.number(), count, SPLICE_F_NONBLOCK) }
}

/// The reading and the writing end of a new pipe.
pub fn pipe() -> Result<[HostFd; 2]> {
    let mut ends = [0i32; 2];
    // SAFETY: the kernel writes two numbers, each a new descriptor.
    unsafe { call!(__NR_pipe2, ends.as_mut_ptr(), O_CLOEXEC) }.map(|_| ends.map(|end| HostFd::new(end as usize)))
}

/// `IOPRIO_WHO_PROCESS`, which means one thread.
pub const ONE_THREAD: u32 = 1;

/// `ioprio_get`.
pub fn priority(which: u32, who: i32) -> Result<u16> {
    // SAFETY: the call takes no pointer.
    unsafe { call!(__NR_ioprio_get, which, who) }.map(|priority| priority as u16)
}

/// Gives the calling thread an I/O priority, and returns the one that it had.
pub fn swap_priority(new: u16) -> Result<u16> {
    let old = priority(ONE_THREAD, 0)?;
    // SAFETY: the call takes no pointer.
    unsafe { call!(__NR_ioprio_set, ONE_THREAD, 0, new) }.map(|_| old)
}
