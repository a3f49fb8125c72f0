//! Who holds a [lock](crate::Lock), and in debug builds who held it before. Unit tests run without a worker.

use core::panic::Location;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI32, AtomicU64};

use crate::{StaticRef, worker};

static HANDOVERS: AtomicU64 = AtomicU64::new(0);
static LAST_HANDOVER: StaticRef<Location<'static>> = StaticRef::empty();

/// Names the calling worker, and is never 0. It is the low half of its block's address, which takes one load.
#[inline(always)]
pub(crate) fn id() -> u32 {
    if cfg!(freestanding) { core::ptr::from_ref(worker::current()) as u32 | 1 } else { 1 }
}

/// In a debug build, the host pid of the space that took a lock last. In any other it is empty.
#[derive(Default)]
pub(crate) struct History([AtomicI32; cfg!(all(debug_assertions, freestanding)) as usize]);

impl History {
    pub(crate) const fn new() -> Self {
        Self([const { AtomicI32::new(0) }; _])
    }

    /// The caller has just taken the lock.
    #[inline(always)]
    #[cfg_attr(debug_assertions, track_caller)]
    pub(crate) fn record(&self) {
        let Some(last) = self.0.first() else { return };
        let (before, now) = (last.load(Relaxed), worker::current().pid());
        last.store(now, Relaxed);
        if before != now && before != 0 {
            HANDOVERS.fetch_add(1, Relaxed);
            LAST_HANDOVER.set(Some(Location::caller()));
        }
    }
}

/// How often a space has taken a lock that another space had last, and where in the source it last did. Only debug
/// builds count.
pub fn lock_handovers() -> (u64, Option<&'static Location<'static>>) {
    (HANDOVERS.load(Relaxed), LAST_HANDOVER.get())
}
