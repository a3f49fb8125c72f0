//! One io_uring instance, whose queues are two pages of the monitor's heap (`IORING_SETUP_NO_MMAP`, Linux 6.5).
//!
//! So they lie in the window and under the monitor's key, no mapping is added to any space, and any worker of any space
//! may use the ring in its turn.

use alloc::boxed::Box;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use linux_raw_sys::general::MADV_REMOVE;
use linux_raw_sys::io_uring::{
    IORING_ENTER_GETEVENTS, IORING_SETUP_COOP_TASKRUN, IORING_SETUP_NO_MMAP, IORING_SETUP_NO_SQARRAY,
    IORING_SETUP_R_DISABLED, IORING_SETUP_SUBMIT_ALL, io_uring_cqe, io_uring_params, io_uring_sqe,
};

use super::request::Request;
use super::restrictions::restrict_and_enable;
use crate::errno::EAGAIN;
use crate::raw::{call, call_once};
use crate::{HostFd, PAGE_SIZE, Result};

/// The most requests for one kernel entry.
pub const ENTRIES: usize = PAGE_SIZE / size_of::<io_uring_sqe>();

/// The submission entries, then both queues' counters and the completions.
#[repr(C, align(4096))]
struct Memory([[u8; PAGE_SIZE]; 2]);

/// Memory that the kernel may write to for a while after its ring is closed.
struct Pages(NonNull<Memory>);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the memory must not be reused while the kernel can write to it. The first call takes the pages that the
        // kernel has pinned out of the heap, where fresh ones take their place. They came from a box, and are this value's.
        unsafe {
            if call!(__NR_madvise, self.0.as_ptr(), size_of::<Memory>(), MADV_REMOVE).is_ok() {
                drop(Box::from_raw(self.0.as_ptr()));
            }
        }
    }
}

/// A ring with nothing in flight that points at memory.
pub struct Ring {
    descriptor: HostFd,
    pages: Pages,
    parameters: io_uring_params,
}

// SAFETY: nothing else may use the pages, which are the ring's alone. A ring that is bound to a thread refuses others.
unsafe impl Send for Ring {}

impl Ring {
    /// A ring for batches. Fails where io_uring is denied, or older than Linux 6.6.
    pub fn new() -> Result<Self> {
        let ring = Self::with(IORING_SETUP_SUBMIT_ALL | IORING_SETUP_COOP_TASKRUN)?;
        ring.enter(0, 0).map(|_| ring)
    }

    pub(crate) fn with(flags: u32) -> Result<Self> {
        let pages = Pages(NonNull::from(Box::leak(Box::new(Memory([[0; PAGE_SIZE]; 2])))));
        // SAFETY: zeroes must be valid for every field, and all are integers.
        let mut parameters: io_uring_params = unsafe { core::mem::zeroed() };
        parameters.flags = flags | IORING_SETUP_NO_MMAP | IORING_SETUP_NO_SQARRAY | IORING_SETUP_R_DISABLED;
        parameters.sq_off.user_addr = pages.0.as_ptr() as u64;
        parameters.cq_off.user_addr = (pages.0.as_ptr() as usize + PAGE_SIZE) as u64;
        // SAFETY: the kernel uses the parameters now, and the pages until `Pages` takes them away. With twice `ENTRIES`
        // completions, each half fits its page. The descriptor is new.
        let descriptor = HostFd::new(unsafe { call!(__NR_io_uring_setup, ENTRIES, &raw mut parameters) }?);
        restrict_and_enable(&descriptor)?;
        Ok(Self { descriptor, pages, parameters })
    }

    pub(crate) fn enter(&self, submit: u32, await_count: u32) -> Result<usize> {
        // SAFETY: what the entries point at must be alive, which whoever queued them has promised.
        unsafe {
            call_once!(__NR_io_uring_enter, self.descriptor.number(), submit, await_count, IORING_ENTER_GETEVENTS)
        }
    }

    #[inline]
    fn shared(&self, offset: u32) -> *mut u8 {
        self.pages.0.as_ptr().cast::<u8>().wrapping_add(PAGE_SIZE + offset as usize)
    }

    #[inline]
    fn counter(&self, offset: u32) -> &AtomicU32 {
        // SAFETY: the kernel gave the offset of an aligned word in the second page, which it too uses atomically.
        unsafe { AtomicU32::from_ptr(self.shared(offset).cast()) }
    }

    /// The submission queue's flags.
    #[inline]
    pub(crate) fn flags(&self) -> &AtomicU32 {
        self.counter(self.parameters.sq_off.flags)
    }

    /// Offers up to [`ENTRIES`] entries to the kernel, waits for `await_count` completions, and returns how many it took.
    ///
    /// # Safety
    /// What the entries point at must stay valid until they have completed.
    unsafe fn offer(&mut self, entries: impl Iterator<Item = io_uring_sqe>, await_count: u32) -> u32 {
        let (head, tail) = (self.counter(self.parameters.sq_off.head), self.counter(self.parameters.sq_off.tail));
        let (first, mut count) = (tail.load(Relaxed), 0);
        for entry in entries.take(ENTRIES) {
            // SAFETY: the slot is in the first page, and the kernel reads slots only inside `enter`.
            unsafe {
                self.pages.0.cast::<io_uring_sqe>().add(first.wrapping_add(count) as usize % ENTRIES).write(entry)
            };
            count += 1;
        }
        tail.store(first.wrapping_add(count), Release);
        // The counters say what happened, whatever the call returns. What the kernel did not take is withdrawn.
        let _ = self.enter(count, await_count.min(count));
        let taken = head.load(Acquire).wrapping_sub(first);
        tail.store(first.wrapping_add(taken), Release);
        taken
    }

    /// Starts one request, and does not wait for it.
    ///
    /// # Safety
    /// The entry must point at no memory.
    pub(crate) unsafe fn submit(&mut self, entry: io_uring_sqe) -> Result<()> {
        // SAFETY: the caller's promise.
        if unsafe { self.offer([entry].into_iter(), 0) } == 1 { Ok(()) } else { Err(EAGAIN) }
    }

    /// Runs the first of `requests`, and puts their results in `codes`. Returns how many the kernel took, which is none
    /// if it is short of memory, and how often it was entered.
    pub(super) fn run(&mut self, requests: &mut [Request], codes: &mut [i32; ENTRIES]) -> (usize, usize) {
        let entries = requests.iter_mut().enumerate().map(|(tag, request)| request.entry(tag));
        // SAFETY: what the entries point at stays borrowed until the loop below has seen every completion.
        let taken = unsafe { self.offer(entries, u32::MAX) };
        let (mut left, mut entries) = (taken, 1);
        loop {
            self.take_completions(|completion| {
                codes[completion.user_data as usize % ENTRIES] = completion.res;
                left -= 1;
            });
            if left == 0 {
                return (taken as usize, entries);
            }
            let _ = self.enter(0, left);
            entries += 1;
        }
    }

    #[inline]
    pub(crate) fn has_completions(&self) -> bool {
        self.counter(self.parameters.cq_off.head).load(Relaxed)
            != self.counter(self.parameters.cq_off.tail).load(Acquire)
    }

    pub(crate) fn take_completions(&mut self, mut visit: impl FnMut(&io_uring_cqe)) {
        let offsets = &self.parameters.cq_off;
        let (first, end) = (self.counter(offsets.head).load(Relaxed), self.counter(offsets.tail).load(Acquire));
        for index in 0..end.wrapping_sub(first) {
            let slot = first.wrapping_add(index) & (self.parameters.cq_entries - 1);
            // SAFETY: the slot is in the second page, and the kernel leaves it alone until the head has passed it.
            visit(unsafe { &*self.shared(offsets.cqes).cast::<io_uring_cqe>().add(slot as usize) });
        }
        self.counter(offsets.head).store(end, Release);
    }
}
