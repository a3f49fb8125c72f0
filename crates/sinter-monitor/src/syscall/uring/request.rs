//! An entry of the submission queue, and what is copied for it: the guest may reuse that once `io_uring_enter` returns.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::general::{CLOCK_BOOTTIME, CLOCK_MONOTONIC, CLOCK_REALTIME};
use linux_raw_sys::io_uring::*;
use sinter_machine::clock;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::errno::{EINVAL, EOPNOTSUPP};
use crate::abi::{Address, Result, Span, Timespec, read_spans};
use crate::aio::{Priority, Waker};
use crate::file::OpenFile;
use crate::identity::Caller;
use crate::net::Name;
use crate::sched::{self, Timer};
use crate::syscall::sockets::messages;
use crate::syscall::sockets::read_name;

/// The flags of an entry.
pub(super) const FIXED_FILE: u8 = 1;
pub(super) const DRAIN: u8 = 1 << 1;
pub(super) const LINK: u8 = 1 << 2;
pub(super) const HARD_LINK: u8 = 1 << 3;
pub(super) const SELECT_BUFFER: u8 = 1 << 5;
pub(super) const SKIP_SUCCESS: u8 = 1 << 6;

macro_rules! operations {
    ($($name:ident = $number:literal,)*) => {
        /// What a ring can do. `IORING_REGISTER_PROBE` reports these and no others.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(super) enum Operation { $($name),* }

        impl Operation {
            pub(super) fn new(number: u8) -> Option<Self> {
                match number { $($number => Some(Self::$name),)* _ => None }
            }
        }
    };
}

operations! {
    Nop = 0, ReadVectors = 1, WriteVectors = 2, Sync = 3, ReadFixed = 4, WriteFixed = 5, Poll = 6, RemovePoll = 7,
    SyncRange = 8, SendMessage = 9, ReceiveMessage = 10, Timeout = 11, RemoveTimeout = 12, Accept = 13, Cancel = 14,
    LinkTimeout = 15, Connect = 16, Allocate = 17, Open = 18, Close = 19, UpdateFiles = 20, Statx = 21, Read = 22,
    Write = 23, AdviseFile = 24, AdviseMemory = 25, Send = 26, Receive = 27, ProvideBuffers = 31, RemoveBuffers = 32,
    Shutdown = 34, Rename = 35, Unlink = 36, MakeDirectory = 37, Symlink = 38, Link = 39, Message = 40, Socket = 45,
    Truncate = 55, Bind = 56, Listen = 57,
}

/// One more than the highest of those numbers.
pub(super) const OPERATIONS: u8 = 58;

/// `struct io_uring_sqe`. What most fields mean depends on the operation: see io_uring_enter(2).
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) operation: u8,
    pub(super) flags: u8,
    /// `ioprio`, which sockets use for more flags.
    pub(super) modes: u16,
    pub(super) fd: i32,
    pub(super) offset: u64,
    pub(super) address: Address,
    pub(super) length: u32,
    pub(super) options: u32,
    pub(super) data: u64,
    /// The index of a registered buffer, or the id of a group of provided ones.
    pub(super) buffer: u16,
    personality: u16,
    /// One more than the index that a new file is to be registered under, or 0 for a descriptor.
    pub(super) slot: u32,
    reserved: [u64; 2],
}

/// What an entry points at.
pub(super) enum Copied {
    Nothing,
    Spans(Vec<Span>),
    Message(Box<messages::Message>),
    Name(Box<Name>),
    /// A duration, or a time of the monotonic clock if it is absolute.
    Time(u64),
    /// The calls read a path where it is, so these are only compared with it.
    Paths(Vec<(Address, CString)>),
}

/// A request between its submission and its last completion.
pub(super) struct Request {
    pub(super) entry: Entry,
    pub(super) operation: Operation,
    pub(super) copied: Copied,
    /// Found at its first try.
    pub(super) file: Option<OpenFile>,
    /// How many bytes earlier tries have moved.
    pub(super) done: usize,
    /// The requests that are linked to it, in order.
    pub(super) links: VecDeque<Request>,
    /// When its own time is up, and when that of a timeout that is linked to it is.
    pub(super) deadlines: [Option<u64>; 2],
    /// For a timeout, how many completions the ring must have had for it to end early.
    pub(super) target: Option<u64>,
    pub(super) wait: Option<Wait>,
}

/// Keeps a request's waker on a file's wait queue and on a timer.
pub(super) struct Wait {
    pub(super) waker: Arc<Waker>,
    pub(super) observed: Option<OpenFile>,
    pub(super) timer: Option<Timer>,
    pub(super) is_on_disk: bool,
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.observed.iter().filter_map(|open| open.file.wait_queue()).for_each(|queue| queue.forget(&*self.waker));
    }
}

/// Reads a timeout with these `IORING_TIMEOUT_*` flags.
fn read_time(address: Address, flags: u32) -> Result<Copied> {
    let time: Timespec = address.read()?;
    let time = if time.seconds < 0 || time.nanoseconds < 0 { Err(EINVAL) } else { Ok(time.to_ns_unchecked()) }?;
    let clock = match flags & IORING_TIMEOUT_CLOCK_MASK {
        0 => CLOCK_MONOTONIC,
        IORING_TIMEOUT_BOOTTIME => CLOCK_BOOTTIME,
        IORING_TIMEOUT_REALTIME => CLOCK_REALTIME,
        _ => return Err(EINVAL),
    };
    let on_own_clock = || clock::read(clock as i32).map(|now| sched::now().saturating_add(time.saturating_sub(now)));
    if flags & IORING_TIMEOUT_ABS == 0 { Ok(time) } else { on_own_clock() }.map(Copied::Time)
}

impl Request {
    pub(super) fn new(caller: &Caller, entry: Entry) -> Result<Self> {
        use Operation::*;
        let operation = Operation::new(entry.operation).ok_or(EINVAL)?;
        let (Entry { address, length, options, .. }, second) = (entry, Address(entry.offset as usize));
        let modes = match operation {
            Accept => IORING_ACCEPT_MULTISHOT | IORING_ACCEPT_DONTWAIT | IORING_ACCEPT_POLL_FIRST,
            Receive | ReceiveMessage => IORING_RECVSEND_POLL_FIRST | IORING_RECV_MULTISHOT,
            Read | Write | ReadVectors | WriteVectors | ReadFixed | WriteFixed => {
                Priority(entry.modes).check(caller)?.0.into()
            }
            Send | SendMessage => IORING_RECVSEND_POLL_FIRST,
            _ => 0,
        };
        let selects = entry.flags & SELECT_BUFFER != 0;
        if entry.flags >> 7 != 0 || entry.personality != 0 || u32::from(entry.modes) & !modes != 0 {
            return Err(EINVAL);
        }
        if selects && !matches!(operation, Read | ReadVectors | Receive | ReceiveMessage) {
            return Err(EOPNOTSUPP);
        }
        let paths =
            |all: &[Address]| all.iter().map(|&it| Ok((it, it.read_path()?))).collect::<Result<_>>().map(Copied::Paths);
        let time_flags = IORING_TIMEOUT_ABS | IORING_TIMEOUT_CLOCK_MASK | IORING_TIMEOUT_ETIME_SUCCESS;
        let copied = match operation {
            ReadVectors | WriteVectors => {
                read_spans(address, length as usize, |spans| Ok(Copied::Spans(spans.into())))?
            }
            SendMessage | ReceiveMessage => {
                Copied::Message(messages::Message::read(address, operation == SendMessage)?.into())
            }
            Connect | Bind => Copied::Name(read_name(address, entry.offset as i32)?.into()),
            Send if second.0 != 0 => Copied::Name(read_name(second, (entry.slot as u16).into())?.into()),
            Timeout | LinkTimeout if length != 1 || options & !time_flags != 0 => return Err(EINVAL),
            Timeout | LinkTimeout => read_time(address, options)?,
            RemoveTimeout if options & !(IORING_TIMEOUT_UPDATE | IORING_TIMEOUT_ABS) != 0 => return Err(EINVAL),
            RemoveTimeout if options & IORING_TIMEOUT_UPDATE != 0 => read_time(second, options)?,
            Open | Statx | Unlink | MakeDirectory => paths(&[address])?,
            Rename | Symlink | Link => paths(&[address, second])?,
            _ => Copied::Nothing,
        };
        let (links, deadlines) = Default::default();
        Ok(Self { entry, operation, copied, file: None, done: 0, links, deadlines, target: None, wait: None })
    }

    /// When the time that it has copied is up, if that starts now.
    pub(super) fn deadline(&self) -> Option<u64> {
        let Copied::Time(time) = self.copied else { return None };
        Some(if self.entry.options & IORING_TIMEOUT_ABS == 0 { sched::now().saturating_add(time) } else { time })
    }

    /// Whether it goes on after a completion.
    pub(super) fn is_multishot(&self) -> bool {
        match self.operation {
            Operation::Poll => self.entry.length & IORING_POLL_ADD_MULTI != 0,
            Operation::Accept => u32::from(self.entry.modes) & IORING_ACCEPT_MULTISHOT != 0,
            Operation::Receive | Operation::ReceiveMessage => u32::from(self.entry.modes) & IORING_RECV_MULTISHOT != 0,
            _ => false,
        }
    }
}
