//! A number that orders nothing: it has one writer at a time, or else a stale value does no harm.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

pub(super) struct Hint<const FIRST: u64 = 0>(AtomicU64);

impl<const FIRST: u64> Default for Hint<FIRST> {
    fn default() -> Self {
        Self(AtomicU64::new(FIRST))
    }
}

impl<const FIRST: u64> Hint<FIRST> {
    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(super) fn set(&self, value: impl Into<u64>) {
        self.0.store(value.into(), Relaxed);
    }

    pub(super) fn is_set(&self) -> bool {
        self.get() != FIRST
    }

    pub(super) fn clear(&self) {
        self.set(FIRST);
    }

    pub(super) fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}
