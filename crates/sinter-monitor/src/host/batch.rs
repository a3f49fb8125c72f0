//! The pod's rings. One is made when a batch finds none free, so a pod that runs no call program has none.
//!
//! `FREE` is taken with any lock held, and only the heap's comes after it.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use sinter_control::report::HostCalls;
use sinter_machine::batch::{self, Ring};
pub use sinter_machine::batch::{Done, ENTRIES, Request};
use sinter_machine::{HostFd, Lock};

use crate::abi::Result;

/// Batches beyond this many at once are made as ordinary syscalls.
const MAX_RINGS: usize = 64;

static FREE: Lock<Vec<&'static mut Ring>> = Lock::new(Vec::new());
static MADE: AtomicUsize = AtomicUsize::new(0);
/// Whether the host has refused a ring. It is not asked again.
static REFUSED: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicU64 = AtomicU64::new(0);
static ENTERED: AtomicU64 = AtomicU64::new(0);

fn take_ring() -> Option<&'static mut Ring> {
    let free = FREE.lock().pop();
    if free.is_some() || REFUSED.load(Relaxed) || MADE.load(Relaxed) >= MAX_RINGS {
        return free;
    }
    let ring = Ring::new().inspect_err(|_| REFUSED.store(true, Relaxed)).ok()?;
    MADE.fetch_add(1, Relaxed);
    Some(Box::leak(Box::new(ring)))
}

/// Whether batches are known to save no kernel entry.
pub fn is_denied() -> bool {
    REFUSED.load(Relaxed) && MADE.load(Relaxed) == 0
}

/// Makes host calls in order, with one kernel entry for each [`ENTRIES`] of them where io_uring is allowed.
pub fn run(requests: Vec<Request>) -> Vec<Result<Done>> {
    let mut ring = if requests.len() > 1 { take_ring() } else { None };
    let outcome = batch::run(ring.as_deref_mut(), requests);
    if let Some(ring) = ring {
        FREE.lock().push(ring);
    }
    count(0, outcome.entries);
    outcome.results
}

/// Closes descriptors with few kernel entries, and counts that.
pub fn close(descriptors: Vec<HostFd>) {
    let calls = descriptors.len();
    let (others, entries) = HostFd::close_runs(descriptors);
    count(calls, entries);
    run(others.into_iter().map(Request::Close).collect());
}

/// Counts guests' calls that can be batched, and kernel entries for such calls other than those of [`run`].
#[inline]
pub fn count(calls: usize, entries: usize) {
    if calls != 0 {
        CALLS.fetch_add(calls as u64, Relaxed);
    }
    if entries != 0 {
        ENTERED.fetch_add(entries as u64, Relaxed);
    }
}

/// The totals, for `sinter stats`.
pub fn totals() -> HostCalls {
    HostCalls {
        calls: CALLS.load(Relaxed),
        kernel_entries: ENTERED.load(Relaxed),
        io_uring: if is_denied() { Some(false) } else { (MADE.load(Relaxed) != 0).then_some(true) },
    }
}
