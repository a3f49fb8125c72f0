//! The memory that the rings which this monitor writes fill, and how it is freed.
//!
//! Linux shrinks its socket buffers when the cgroup runs short, so that writers wait and nobody is killed. A ring that
//! would take the pod past its budget sends its connection back to the kernel, which does that. Pages count until they
//! are freed, so a peer that keeps a channel's file cannot run the pod out of memory.
//!
//! A ring's first page is not counted, and is freed only with the channel.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use linux_raw_sys::general::{F_RDLCK, F_UNLCK, F_WRLCK, FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, flock};
use sinter_channel::Side;
use sinter_machine::sys::file;
use sinter_machine::{HostFd, Lock, PAGE_SIZE};

use super::{patience, quarantine, sweep};
use crate::abi::Result;
use crate::{fs, sched};

/// The bounds of the budget. While the rings hold less than the lower one, the cgroup is never asked.
const BOUNDS: [usize; 2] = [1 << 20, 1 << 30];
const FRESH_NS: u64 = 100_000_000;
/// Each takes a descriptor. While there are so many, the pod makes no more channels.
const MOST_ORPHANS: usize = 256;

static HELD: AtomicUsize = AtomicUsize::new(0);
static BUDGET: AtomicUsize = AtomicUsize::new(BOUNDS[1]);
static STALE_AT: AtomicU64 = AtomicU64::new(0);

/// The rings whose writer has left unread bytes in them.
static ORPHANS: Lock<Vec<Arc<Pages>>> = Lock::new(Vec::new());

/// The stages of freeing an idle ring's pages. The writer can call it off until it has begun.
const IN_USE: u8 = 0;
const PLANNED: u8 = 1;
const BEGUN: u8 = 2;

/// Why a ring cannot have more pages.
pub(super) enum Refusal {
    OverBudget,
    BeingFreed,
}

/// The pages of the ring that one side writes.
pub(super) struct Pages {
    file: Arc<HostFd>,
    side: Side,
    ring: Range<usize>,
    counted_bytes: AtomicUsize,
    stage: AtomicU8,
}

impl Pages {
    pub fn new(file: Arc<HostFd>, side: Side, ring: Range<usize>) -> Arc<Self> {
        Arc::new(Self { file, side, ring, counted_bytes: AtomicUsize::new(0), stage: AtomicU8::new(IN_USE) })
    }

    pub fn file(&self) -> &HostFd {
        &self.file
    }

    /// Lets the writer fill the ring up to this place in the file.
    #[inline]
    pub fn cover(&self, end: usize) -> core::result::Result<(), Refusal> {
        let bytes = end.next_multiple_of(PAGE_SIZE) - self.ring.start - PAGE_SIZE;
        if bytes == 0 {
            return Ok(());
        }
        if self.stage.load(SeqCst) != IN_USE
            && self.stage.compare_exchange(PLANNED, IN_USE, SeqCst, SeqCst) == Err(BEGUN)
        {
            return Err(Refusal::BeingFreed);
        }
        let more = bytes.saturating_sub(self.counted_bytes.load(Relaxed));
        if more != 0 {
            if HELD.load(Relaxed) + more > BUDGET.load(Relaxed) {
                return Err(Refusal::OverBudget);
            }
            self.counted_bytes.store(bytes, Relaxed);
            HELD.fetch_add(more, Relaxed);
        }
        Ok(())
    }

    pub fn is_being_freed(&self) -> bool {
        self.stage.load(SeqCst) == BEGUN
    }

    /// Frees the counted pages of a ring that is empty, unless the writer needs them first.
    pub fn trim(self: &Arc<Self>) {
        let advance = |pages: &Self, from, to| pages.stage.compare_exchange(from, to, SeqCst, SeqCst).is_ok();
        if self.counted_bytes.load(Relaxed) == 0 || !advance(self, IN_USE, PLANNED) {
            return;
        }
        let this = self.clone();
        quarantine::run(move || {
            quarantine::call(|| {
                if advance(&this, PLANNED, BEGUN) {
                    discard(&this.file, this.ring.start + PAGE_SIZE..this.ring.end);
                    HELD.fetch_sub(this.counted_bytes.swap(0, Relaxed), Relaxed);
                    this.stage.store(IN_USE, SeqCst);
                }
            });
            patience::notify();
        });
    }

    /// Lets go of the channel, whose other ring is `inbound`. Some space may keep the file mapped for long, so the pages
    /// that nobody will read are freed here.
    pub fn leave(self: Arc<Self>, inbound: Range<usize>, is_empty: bool) {
        // If this fails, the lock ends with the file's last mapping.
        let _ = file::set_range_lock(&self.file, &presence(self.side, F_UNLCK), false);
        if !is_empty && self.counted_bytes.load(Relaxed) != 0 {
            ORPHANS.lock().push(self.clone());
            sweep::schedule();
        }
        let free = move || {
            discard(&self.file, inbound);
            is_empty.then(|| discard(&self.file, self.ring.clone()));
        };
        quarantine::run(|| quarantine::call(free));
    }

    fn has_reader(&self) -> bool {
        let mut lock = presence(self.side.other(), F_WRLCK);
        file::test_range_lock(&self.file, &mut lock).is_err() || lock.l_type != F_UNLCK as i16
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        HELD.fetch_sub(*self.counted_bytes.get_mut(), Relaxed);
    }
}

/// This only saves memory, so a failure changes nothing.
fn discard(file: &HostFd, range: Range<usize>) {
    let _ = file::allocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, range.start as i64, range.len() as i64);
}

fn presence(side: Side, kind: u32) -> flock {
    flock { l_type: kind as i16, l_whence: 0, l_start: side as i64, l_len: 1, l_pid: 0 }
}

/// Marks an open file of a channel's as that of `side`, with a lock that lasts until that side leaves or dies.
pub(super) fn mark_present(file: &HostFd, side: Side) -> Result<()> {
    file::set_range_lock(file, &presence(side, F_RDLCK), false)
}

/// Whether the pod has room for another channel to leave an orphan.
pub(super) fn admits_channel() -> bool {
    ORPHANS.lock().len() < MOST_ORPHANS || {
        sweep::schedule();
        false
    }
}

/// Frees the orphans whose readers are gone.
pub(super) fn free_orphans() {
    let orphans = core::mem::take(&mut *ORPHANS.lock());
    let (kept, unread): (Vec<_>, Vec<_>) = orphans.into_iter().partition(|pages| pages.has_reader());
    ORPHANS.lock().extend(kept);
    for pages in unread {
        quarantine::run(move || quarantine::call(move || discard(&pages.file, pages.ring.clone())));
    }
}

/// Follows the cgroup. The rings' own bytes count as free, so that the budget does not move as they fill. The caller must
/// hold no lock.
#[inline]
pub(super) fn review() {
    let held = HELD.load(Relaxed);
    if held > BOUNDS[0] && sched::soon() >= STALE_AT.load(Relaxed) {
        STALE_AT.store(sched::soon() + FRESH_NS, Relaxed);
        BUDGET.store((held.saturating_add(fs::memory_room_bytes() as usize) / 4).clamp(BOUNDS[0], BOUNDS[1]), Relaxed);
    }
}
