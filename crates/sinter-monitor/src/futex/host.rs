//! Futexes in files and System V segments, which processes outside the pod can map too. Their waiters are the kernel's.

use sinter_machine::sys::guest_futex as kernel;

use super::{ANY, Expiry, Me, Word};
use crate::abi::Result;
use crate::abi::errno::{EAGAIN, EINVAL, ENOMEM, ERESTARTSYS};
use crate::sched::slow_host_call;

/// How long a waiter sleeps for which there is no host thread.
const RETRY_NS: u64 = 1_000_000;

/// As [`wait`](super::wait). The caller keeps a host thread for as long as it waits.
pub(super) fn wait(me: &Me, word: Word, expected: u32, bitset: u32, until: Expiry) -> Result<()> {
    if word.load()? != expected {
        return Err(EAGAIN);
    }
    if crate::wait::is_signalled(&me.thread) {
        return Err(ERESTARTSYS);
    }
    match slow_host_call(|| kernel::wait(word.address.0, expected, bitset, until.deadline())) {
        // C libraries abort on this error, but all expect to be woken for nothing.
        Err(ENOMEM) => until.block_for(&me.thread, RETRY_NS),
        outcome => outcome,
    }
}

/// As [`wake`](super::wake).
pub(super) fn wake(word: Word, count: i32, bitset: u32) -> Result<usize> {
    kernel::wake(word.address.0, count, bitset)
}

/// As [`requeue`](super::requeue). The kernel cannot move a waiter to the monitor's table, so it wakes it instead.
pub(super) fn requeue(from: Word, expected: Option<u32>, to: Word, [to_wake, to_move]: [i32; 2]) -> Result<usize> {
    let (to, counts) =
        if to.is_on_host { (to, [to_wake, to_move]) } else { (from, [to_wake.saturating_add(to_move), 0]) };
    kernel::requeue(from.address.0, expected, to.address.0, counts)
}

/// Whether a process outside the pod waits in the kernel to own this priority-inheritance lock. The kernel refuses to wake
/// such a waiter.
pub(super) fn has_lock_waiter(word: Word) -> bool {
    word.is_on_host && wake(word, 1, ANY) == Err(EINVAL)
}
