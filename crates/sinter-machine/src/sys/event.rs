//! Waiting for host descriptors: epoll, eventfd and poll.

use linux_raw_sys::general::{
    EFD_CLOEXEC, EFD_NONBLOCK, EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, POLLERR, POLLIN, pollfd,
};

use super::timespec;
use crate::raw::{call, call_once};
use crate::{HostFd, Result};

/// Linux's `epoll_event`.
#[derive(Clone, Copy, Default)]
#[repr(C, packed)]
pub struct Event {
    /// The `EPOLL*` bits.
    pub bits: u32,
    /// What was registered with the descriptor.
    pub token: u64,
}

/// A host epoll instance.
pub struct Epoll(HostFd);

impl Epoll {
    /// An empty instance.
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no pointers.
        unsafe { call!(__NR_epoll_create1, EPOLL_CLOEXEC) }.map(|number| Self(HostFd::new(number)))
    }

    /// The descriptor, for another instance to watch.
    pub fn descriptor(&self) -> &HostFd {
        &self.0
    }

    fn control(&self, operation: u32, target: &HostFd, event: Event) -> Result<()> {
        // SAFETY: the kernel only reads the event.
        unsafe { call!(__NR_epoll_ctl, self.0.number(), operation, target.number(), &raw const event) }.map(drop)
    }

    /// Starts to watch a descriptor.
    pub fn add(&self, target: &HostFd, event: Event) -> Result<()> {
        self.control(EPOLL_CTL_ADD, target, event)
    }

    /// Changes what a descriptor is watched for.
    pub fn modify(&self, target: &HostFd, event: Event) -> Result<()> {
        self.control(EPOLL_CTL_MOD, target, event)
    }

    /// Stops watching a descriptor.
    pub fn remove(&self, target: &HostFd) -> Result<()> {
        self.control(EPOLL_CTL_DEL, target, Event::default())
    }

    /// Puts the whole worker to sleep until there are events, and leaves them where they are. It may return early.
    pub fn await_events(&self, timeout_ns: Option<u64>) {
        let mut entry = pollfd { fd: self.0.number(), events: POLLIN as i16, revents: 0 };
        let mut timeout = timeout_ns.map(timespec);
        let timeout = timeout.as_mut().map_or(core::ptr::null_mut(), |timeout| timeout.as_mut_ptr());
        // SAFETY: the kernel uses one entry, and the timeout if there is one.
        let _ = crate::worker::asleep(|| unsafe { call_once!(__NR_ppoll, &raw mut entry, 1, timeout) });
    }

    /// Puts the whole worker to sleep until there are events, and returns them. It may return early with none.
    pub fn wait<'a>(&self, room: &'a mut [Event], timeout_ns: Option<u64>) -> &'a [Event] {
        let (epoll, events, capacity) = (self.0.number(), room.as_mut_ptr(), room.len());
        // SAFETY: the kernel writes at most `capacity` events, and only reads the timeout.
        let count = crate::worker::asleep(|| unsafe {
            match timeout_ns {
                None => call_once!(__NR_epoll_wait, epoll, events, capacity, -1isize),
                Some(0) => call_once!(__NR_epoll_wait, epoll, events, capacity, 0),
                Some(timeout) => call_once!(__NR_epoll_pwait2, epoll, events, capacity, timespec(timeout).as_ptr()),
            }
        });
        &room[..count.unwrap_or(0)]
    }
}

/// An eventfd that is only ever written. Each ring is one event for an edge-triggered watch.
pub struct Doorbell(HostFd);

impl Doorbell {
    /// A doorbell that has not rung.
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no pointers.
        unsafe { call!(__NR_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK) }.map(|number| Self(HostFd::new(number)))
    }

    /// The descriptor to watch.
    pub fn descriptor(&self) -> &HostFd {
        &self.0
    }

    /// Rings. The counter has room for 2^64 rings, so this cannot fail.
    pub fn ring(&self) {
        let one = 1u64;
        // SAFETY: the kernel reads eight bytes.
        let _ = unsafe { call!(__NR_write, self.0.number(), &raw const one, 8) };
    }
}

/// Which of the `POLL*` bits in `wanted` hold for a descriptor now, with errors and hang-ups.
pub fn poll_now(descriptor: &HostFd, wanted: u32) -> u32 {
    let mut entry = pollfd { fd: descriptor.number(), events: wanted as i16, revents: 0 };
    // SAFETY: the kernel uses one entry.
    unsafe { call!(__NR_poll, &raw mut entry, 1, 0) }.map_or(POLLERR, |_| u32::from(entry.revents as u16))
}
