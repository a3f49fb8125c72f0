//! What threads and processes have used: getrusage(2) and proc_pid_io(5).

use alloc::sync::Arc;
use core::ops::Add;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use zerocopy::{Immutable, IntoBytes};

use super::{Member, Task};
use crate::abi::{Result, Timeval};
use crate::memory::Urgency;
use crate::sched;

/// The length of a `clock_t`.
pub const CLOCK_TICK_NS: u64 = 10_000_000;

/// What threads have used.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// CPU time.
    pub cpu_ns: u64,
    /// The part of it that was spent in the host's kernel.
    pub system_ns: u64,
    /// Time in which they could have run, and had no core.
    pub wait_ns: u64,
    /// Minor page faults, then major ones.
    pub faults: [u64; 2],
    /// Blocks of 512 bytes that were read from storage, then those that were written.
    pub blocks: [u64; 2],
    /// Voluntary switches, then involuntary ones.
    pub switches: [u64; 2],
    /// Syscalls from patched sites, then trapped ones.
    pub syscalls: [u64; 2],
    /// Calls that read from a descriptor, then calls that write to one.
    pub transfers: [u64; 2],
    /// The bytes that those calls moved.
    pub transferred_bytes: [u64; 2],
    /// The largest resident set that any one of their programs has had.
    pub peak_kib: usize,
}

impl Usage {
    /// Nothing.
    pub const ZERO: Self = Self {
        cpu_ns: 0,
        system_ns: 0,
        wait_ns: 0,
        faults: [0; 2],
        blocks: [0; 2],
        switches: [0; 2],
        syscalls: [0; 2],
        transfers: [0; 2],
        transferred_bytes: [0; 2],
        peak_kib: 0,
    };

    /// What one thread has used. It has no peak of its own.
    pub fn of(Member { thread, io, .. }: &Member) -> Self {
        let sched::Usage { cpu_ns, system_ns, faults, blocks } = thread.usage();
        Self {
            cpu_ns,
            system_ns,
            wait_ns: thread.wait_ns(),
            faults,
            blocks,
            switches: thread.switches(),
            syscalls: thread.syscalls(),
            transfers: io.calls.each_ref().map(|count| count.load(Relaxed)),
            transferred_bytes: io.bytes.each_ref().map(|count| count.load(Relaxed)),
            peak_kib: 0,
        }
    }

    /// The rest of its CPU time. The monitor's own code counts here.
    pub fn user_ns(&self) -> u64 {
        self.cpu_ns.saturating_sub(self.system_ns)
    }

    /// Its user time and its system time, as `clock_t`.
    pub fn clock_ticks(&self) -> [u64; 2] {
        [self.user_ns(), self.system_ns].map(|ns| ns / CLOCK_TICK_NS)
    }

    /// As a `struct rusage`.
    pub fn to_rusage(self) -> Rusage {
        let Self { faults: [minor, major], blocks: [read, written], switches: [voluntary, forced], .. } = self;
        let counts = [self.peak_kib as u64, 0, 0, 0, minor, major, 0, read, written, 0, 0, 0, voluntary, forced];
        Rusage { times: [self.user_ns(), self.system_ns].map(Timeval::from_ns), counts }
    }
}

/// `struct rusage`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Rusage {
    times: [Timeval; 2],
    counts: [u64; 14],
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let sum = |one: [u64; 2], other: [u64; 2]| [0, 1].map(|at| one[at].saturating_add(other[at]));
        Self {
            cpu_ns: self.cpu_ns.saturating_add(other.cpu_ns),
            system_ns: self.system_ns.saturating_add(other.system_ns),
            wait_ns: self.wait_ns.saturating_add(other.wait_ns),
            faults: sum(self.faults, other.faults),
            blocks: sum(self.blocks, other.blocks),
            switches: sum(self.switches, other.switches),
            syscalls: sum(self.syscalls, other.syscalls),
            transfers: sum(self.transfers, other.transfers),
            transferred_bytes: sum(self.transferred_bytes, other.transferred_bytes),
            peak_kib: self.peak_kib.max(other.peak_kib),
        }
    }
}

/// A thread's reads and writes. Only the thread itself stores to these, so it needs no atomic instruction.
#[derive(Default)]
pub(super) struct IoCounters {
    calls: [AtomicU64; 2],
    bytes: [AtomicU64; 2],
}

impl Task {
    /// Counts a read or a write that had this result, and passes the result on.
    #[inline(always)]
    pub fn count_transfer(&self, is_write: bool, result: Result<usize>) -> Result<usize> {
        let (calls, bytes) =
            (&self.member.io.calls[usize::from(is_write)], &self.member.io.bytes[usize::from(is_write)]);
        calls.store(calls.load(Relaxed) + 1, Relaxed);
        bytes.store(bytes.load(Relaxed) + result.unwrap_or(0) as u64, Relaxed);
        result
    }

    /// Lets the guest's peak be noted before it gives back up to `bytes` of memory.
    #[inline]
    pub fn before_release(&self, bytes: usize) {
        self.residence.iter().for_each(|residence| residence.before_release(bytes));
    }

    /// The largest resident set that its process has had, in KiB.
    pub fn peak_kib(&self) -> usize {
        self.residence.iter().for_each(|residence| residence.sample_peak(Urgency::IfWorthIt));
        self.record_peak()
    }

    /// Gives its process the peak of the memory that the task is about to leave, at exit or exec.
    pub(super) fn settle_peak(&self) {
        // Threads that end together may each see the other, so the first thread always looks.
        let is_last = |residence: &&Arc<_>| {
            Arc::strong_count(residence) == 1 || (self.caller.tid == self.caller.pid && self.vfork.is_none())
        };
        self.residence.as_ref().filter(is_last).filter(|_| self.memory.is_admitted()).inspect(|it| it.settle_peak());
        self.record_peak();
    }

    fn record_peak(&self) -> usize {
        let peak_kib = self.memory.with_footprint(|footprint| footprint.peak_kib);
        let [own, _] = &mut *self.process.usage.lock();
        own.peak_kib = own.peak_kib.max(peak_kib);
        own.peak_kib
    }
}
