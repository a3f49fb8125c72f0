//! One io_uring instance, whose queues are two pages of the monitor's heap (`IORING_SETUP_NO_MMAP`, Linux 6.5).
//!
//! So they lie in the window and under the monitor's key, no mapping is added to any space, and any worker of any space
//! may use the ring in its turn.

use alloc::boxed::Box;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::request::{Entry, Request};
use crate::raw::{call, call_once};
use crate::{HostFd, PAGE_SIZE, Result};

/// The most requests for one kernel entry.
pub const ENTRIES: usize = PAGE_SIZE / size_of::<Entry>();
const SETUP_SUBMIT_ALL: u32 = 1 << 7;
const SETUP_COOP_TASKRUN: u32 = 1 << 8;
const SETUP_NO_MMAP: u32 = 1 << 14;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
const ENTER_GETEVENTS: u32 = 1;

/// `struct io_sqring_offsets` and `struct io_cqring_offsets`.
#[derive(Default)]
#[repr(C)]
struct Offsets {
    head: u32,
    tail: u32,
    unused: [u32; 3],
    /// Only in the completion queue's.
    completions: u32,
    more_unused: [u32; 2],
    memory: u64,
}

/// `struct io_uring_params`.
#[derive(Default)]
#[repr(C)]
struct Parameters {
    submission_entries: u32,
    completion_entries: u32,
    flags: u32,
    unused: [u32; 7],
    submission: Offsets,
    completion: Offsets,
}

/// `struct io_uring_cqe`.
#[repr(C)]
struct Completion {
    tag: u64,
    code: i32,
    flags: u32,
}

/// The submission entries, then both queues' counters and the completions.
#[repr(C, align(4096))]
struct Pages([[u8; PAGE_SIZE]; 2]);

/// A ring with nothing in flight. The kernel may touch its pages after a close, so a dropped ring leaks them.
pub struct Ring {
    descriptor: HostFd,
    pages: NonNull<Pages>,
    parameters: Parameters,
}

// SAFETY: the pages are the ring's alone, and it is not bound to a thread.
unsafe impl Send for Ring {}

impl Ring {
    /// A new ring. Fails where io_uring is denied, or older than Linux 6.6.
    pub fn new() -> Result<Self> {
        let pages = NonNull::from(Box::leak(Box::new(Pages([[0; PAGE_SIZE]; 2]))));
        let flags = SETUP_SUBMIT_ALL | SETUP_COOP_TASKRUN | SETUP_NO_MMAP | SETUP_NO_SQARRAY;
        let mut parameters = Parameters { flags, ..Parameters::default() };
        parameters.submission.memory = pages.as_ptr() as u64;
        parameters.completion.memory = (pages.as_ptr() as usize + PAGE_SIZE) as u64;
        // SAFETY: the kernel uses the parameters now, and the pages for good. With twice `ENTRIES` completions, each
        // half fits its page. The descriptor is new.
        let number = unsafe { call!(__NR_io_uring_setup, ENTRIES, &raw mut parameters) }?;
        let ring = Self { descriptor: HostFd::new(number), pages, parameters };
        ring.enter(0, 0).map(|_| ring)
    }

    fn enter(&self, submit: u32, await_count: u32) -> Result<usize> {
        // SAFETY: `run` answers for what the entries point at.
        unsafe { call_once!(__NR_io_uring_enter, self.descriptor.number(), submit, await_count, ENTER_GETEVENTS) }
    }

    fn shared(&self, offset: u32) -> *mut u8 {
        self.pages.as_ptr().cast::<u8>().wrapping_add(PAGE_SIZE + offset as usize)
    }

    fn counter(&self, offset: u32) -> &AtomicU32 {
        // SAFETY: the kernel gave the offset of an aligned word in the second page, which it too uses atomically.
        unsafe { AtomicU32::from_ptr(self.shared(offset).cast()) }
    }

    /// Runs the first of `requests`, and puts their results in `codes`. Returns how many the kernel took, which is none
    /// if it is short of memory, and how often it was entered.
    pub(super) fn run(&mut self, requests: &mut [Request], codes: &mut [i32; ENTRIES]) -> (usize, usize) {
        let (head, tail) =
            (self.counter(self.parameters.submission.head), self.counter(self.parameters.submission.tail));
        let (first, count) = (tail.load(Relaxed), requests.len().min(ENTRIES) as u32);
        for (index, request) in requests.iter_mut().take(ENTRIES).enumerate() {
            // SAFETY: the slot is in the first page, and the kernel reads slots only inside `enter`. What the entry
            // points at stays borrowed until the loop below has seen its completion.
            unsafe { self.pages.cast::<Entry>().add((first as usize + index) % ENTRIES).write(request.entry(index)) };
        }
        tail.store(first.wrapping_add(count), Release);
        // The counters say what happened, whatever the call returns. What the kernel did not take is withdrawn.
        let _ = self.enter(count, count);
        let taken = head.load(Acquire).wrapping_sub(first);
        tail.store(first.wrapping_add(taken), Release);
        let (mut left, mut entries) = (taken - self.reap(codes), 1);
        while left != 0 {
            let _ = self.enter(0, left);
            left -= self.reap(codes);
            entries += 1;
        }
        (taken as usize, entries)
    }

    /// Takes the completions that have come, and returns how many.
    fn reap(&self, codes: &mut [i32; ENTRIES]) -> u32 {
        let offsets = &self.parameters.completion;
        let (first, end) = (self.counter(offsets.head).load(Relaxed), self.counter(offsets.tail).load(Acquire));
        let (completions, count) = (self.shared(offsets.completions).cast::<Completion>(), end.wrapping_sub(first));
        for index in 0..count {
            let slot = first.wrapping_add(index) & (self.parameters.completion_entries - 1);
            // SAFETY: the slot is in the second page, and the kernel leaves it alone until the head has passed it.
            let completion = unsafe { completions.add(slot as usize).read() };
            codes[completion.tag as usize % ENTRIES] = completion.code;
        }
        self.counter(offsets.head).store(end, Release);
        count
    }
}
