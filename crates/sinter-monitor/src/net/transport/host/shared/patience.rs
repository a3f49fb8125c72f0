//! How much a pod spends on peers that turn out not to help.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::abi::Events;
use crate::identity::Caller;
use crate::sched;
use crate::wait::{Until, WaitQueue};

/// The longest that a write is put off for the sake of a channel.
pub(super) const PATIENCE_NS: u64 = 25_000_000;

/// Keeps the time that something wastes to a hundredth of all time.
#[derive(Default)]
pub(super) struct Allowance {
    /// When a hundred times the waste so far will have passed.
    paid_at: AtomicU64,
}

impl Allowance {
    /// Whether the waste that is not yet paid for is less than `burst_ns`.
    pub fn is_left(&self, burst_ns: u64) -> bool {
        self.paid_at.load(Relaxed) < sched::now() + 100 * burst_ns
    }

    pub fn waste(&self, wasted_ns: u64) {
        self.paid_at.store(self.paid_at.load(Relaxed).max(sched::now()) + 100 * wasted_ns, Relaxed);
    }
}

static WRITES: Allowance = Allowance { paid_at: AtomicU64::new(0) };
static NEWS: WaitQueue = WaitQueue::new();

/// Whether a write may be put off.
pub(super) fn is_left() -> bool {
    WRITES.is_left(8 * PATIENCE_NS)
}

/// Says that a write has been put off since this time, in vain or at a peer's will.
pub(super) fn wasted_since(start: u64) {
    WRITES.waste(sched::now().saturating_sub(start).min(PATIENCE_NS));
}

/// Waits for a moment at most, if there is patience left, and says whether `is_over`.
pub(super) fn wait(caller: &Caller, is_over: impl Fn() -> bool) -> bool {
    let until = Until::Deadline(sched::now() + PATIENCE_NS);
    is_over() || is_left() && NEWS.wait(&caller.thread, Events::IN, until, || is_over().then_some(())).is_ok()
}

/// Has those who [wait] look again.
pub(super) fn notify() {
    NEWS.wake_all();
}
