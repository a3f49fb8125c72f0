//! Waiting for host descriptors: epoll, eventfd and poll.

use linux_raw_sys::general::{
    EFD_CLOEXEC, EFD_NONBLOCK, EFD_SEMAPHORE, EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, POLLERR,
    POLLIN, RWF_NOWAIT, pollfd,
};

use super::timespec;
use crate::errno::{EEXIST, EOWNERDEAD};
use crate::raw::{call, call_once};
use crate::{HostFd, Result, window};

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
        match self.control(EPOLL_CTL_ADD, target, event) {
            // The call is made again if the space is killed in it.
            Err(EEXIST) => self.modify(target, event),
            outcome => outcome,
        }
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
        let _ = unsafe { call_once!(__NR_ppoll, &raw mut entry, 1, timeout) };
    }

    /// Puts the whole worker to sleep until there are events, and returns them. It may return early with none.
    ///
    /// `room` should hold only zeroes. If the space is killed in the call, that shows which events were taken.
    pub fn wait<'a>(&self, room: &'a mut [Event], timeout_ns: Option<u64>) -> &'a [Event] {
        let (epoll, events, capacity) = (self.0.number(), room.as_mut_ptr(), room.len());
        // SAFETY: the kernel writes at most `capacity` events, and only reads the timeout.
        let count = unsafe {
            match timeout_ns {
                None => call_once!(__NR_epoll_wait, epoll, events, capacity, -1isize),
                Some(0) => call_once!(__NR_epoll_wait, epoll, events, capacity, 0),
                Some(timeout) => call_once!(__NR_epoll_pwait2, epoll, events, capacity, timespec(timeout).as_ptr()),
            }
        };
        match count {
            Err(EOWNERDEAD) => &room[..room.iter().take_while(|event| event.bits != 0).count()],
            count => &room[..count.unwrap_or(0)],
        }
    }
}

impl From<Epoll> for HostFd {
    fn from(epoll: Epoll) -> Self {
        epoll.0
    }
}

/// Writes up to `room` of the events that an epoll instance has now to the running guest's `array`, and counts them. Those
/// that cannot be written stay pending.
pub fn take_events(epoll: &HostFd, array: usize, room: usize) -> Result<usize> {
    window::check(array, room.saturating_mul(size_of::<Event>()))?;
    // SAFETY: the kernel writes at most `room` events, which lie outside the monitor's memory.
    unsafe { call!(__NR_epoll_wait, epoll.number(), array, room, 0) }
}

/// Makes a signalfd with this mask. `flags` may hold `O_NONBLOCK`.
pub fn open_signal_file(mask: u64, flags: u32) -> Result<HostFd> {
    // SAFETY: the kernel reads eight bytes, and returns a new descriptor.
    unsafe { call!(__NR_signalfd4, -1isize, &raw const mask, 8, flags) }.map(HostFd::new)
}

/// Changes a signalfd's mask.
pub fn set_signal_mask(file: &HostFd, mask: u64) -> Result<()> {
    // SAFETY: the kernel reads eight bytes.
    unsafe { call!(__NR_signalfd4, file.number(), &raw const mask, 8, 0) }.map(drop)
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

/// A doorbell for another process to hold too: an eventfd whose count never runs out. Each [ring](ring_shared) is one event
/// for an edge-triggered watch of `EPOLLOUT`, and nothing has to be drained.
pub fn shared_doorbell() -> Result<HostFd> {
    let (doorbell, count) = (counter(EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE)?, 1u64 << 63);
    // SAFETY: the kernel reads eight bytes.
    unsafe { call!(__NR_write, doorbell.number(), &raw const count, 8) }.map(|_| doorbell)
}

/// Rings by taking one from the count. Whatever another holder does to an eventfd, such a read cannot sleep, as a write
/// can once `O_NONBLOCK` is cleared.
pub fn ring_shared(doorbell: &HostFd) {
    let mut count = 0u64;
    let room = [&raw mut count as usize, 8];
    // SAFETY: the kernel reads one `iovec`, and writes at most the eight bytes that it names.
    let _ = unsafe { call!(__NR_preadv2, doorbell.number(), room.as_ptr(), 1, -1isize, 0, RWF_NOWAIT) };
}

/// As [`poll_now`] for many descriptors, with one call. Each one's bits are replaced with those that hold.
pub fn poll_all_now(descriptors: &mut [(&HostFd, u32)]) {
    let entry =
        |&(descriptor, wanted): &(&HostFd, u32)| pollfd { fd: descriptor.number(), events: wanted as i16, revents: 0 };
    let mut entries: alloc::vec::Vec<pollfd> = descriptors.iter().map(entry).collect();
    // SAFETY: the kernel reads and writes as many entries as it is told of, and the vector holds that many.
    let polled = unsafe { call!(__NR_poll, entries.as_mut_ptr(), entries.len(), 0) };
    for ((_, bits), entry) in descriptors.iter_mut().zip(entries) {
        *bits = polled.map_or(POLLERR, |_| u32::from(entry.revents as u16));
    }
}

/// Which of the `POLL*` bits in `wanted` hold for a descriptor now, with errors and hang-ups.
pub fn poll_now(descriptor: &HostFd, wanted: u32) -> u32 {
    let mut entry = pollfd { fd: descriptor.number(), events: wanted as i16, revents: 0 };
    // SAFETY: the kernel uses one entry.
    unsafe { call!(__NR_poll, &raw mut entry, 1, 0) }.map_or(POLLERR, |_| u32::from(entry.revents as u16))
}

/// `eventfd2`, with a count of 0.
pub fn counter(flags: u32) -> Result<HostFd> {
    // SAFETY: the call takes no pointers, and returns a new descriptor.
    unsafe { call!(__NR_eventfd2, 0, flags) }.map(HostFd::new)
}
