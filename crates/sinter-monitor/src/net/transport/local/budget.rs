//! How much memory local TCP connections may fill.
//!
//! Linux shrinks its socket buffers when the cgroup runs short, so that writers wait and nobody is killed. Here the
//! budget is a share of the memory that programs leave free, and connections hold less once all queues exceed it.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use sinter_machine::heap;

use crate::fs;

/// What a connection may always hold.
pub const LEAST_BYTES: usize = 4 << 10;
/// What it may hold while the queues are a little over the budget.
pub const SCANT_BYTES: usize = 64 << 10;
/// The bounds of the budget. While the queues hold less than the lower one, the cgroup is never asked.
const BOUNDS: [usize; 2] = [1 << 20, 1 << 30];
const FRESH_NS: u64 = 100_000_000;

static BUDGET: AtomicUsize = AtomicUsize::new(BOUNDS[1]);
static STALE_AT: AtomicU64 = AtomicU64::new(0);

/// The most that one direction of a connection may hold now.
#[inline]
pub fn most_queued() -> usize {
    allowance(heap::small_bytes(), BUDGET.load(Relaxed).min(heap::total_bytes() / 3))
}

#[inline]
fn allowance(held: usize, budget: usize) -> usize {
    match held.saturating_sub(budget) {
        0 => usize::MAX,
        excess if excess < budget / 2 => SCANT_BYTES,
        _ => LEAST_BYTES,
    }
}

/// The queues' own bytes count as free, so that the budget does not move as they fill.
fn budget_for(held: usize, free: usize) -> usize {
    (held.saturating_add(free) / 3).clamp(BOUNDS[0], BOUNDS[1])
}

/// Follows the cgroup, after a queue has reached [`LEAST_BYTES`]. The caller must hold no lock.
#[inline]
pub fn review(now: u64) {
    if now >= STALE_AT.load(Relaxed) && heap::small_bytes() > BOUNDS[0] {
        core::hint::cold_path();
        STALE_AT.store(now + FRESH_NS, Relaxed);
        BUDGET.store(budget_for(heap::small_bytes(), fs::memory_room_bytes() as usize), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_of_full_connections_fit_a_small_cgroup() {
        let (free, mut held) = (150 << 20, 0);
        for _ in 0..10_000 {
            held += allowance(held, budget_for(held, free - held)).min(2688 << 10);
        }
        assert!((free / 3..free * 4 / 5).contains(&held), "{held}");
    }
}
