//! Which space holds a guest's memory, and how it leaves: by eviction, by a move, or with a host process that is killed.

use alloc::sync::Arc;
use core::ops::Deref;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::MADV_DONTNEED;
use sinter_machine::Once;
use sinter_machine::sys::memory as host;

use super::{Layout, Memory};
use crate::sched::{self, host_call};

/// Freeing this many bytes takes a few milliseconds.
const PIECE_BYTES: usize = 16 << 20;
/// A guest that shares a space and has more than so many pieces has only reserved them.
const MOST_PIECES: usize = 1024;

/// Leads to the layout of the space that a guest is in.
pub(super) struct Location {
    layout: Arc<Layout>,
    /// How often the space had been killed when the guest came, or `u32::MAX` if its memory was lost before that.
    kills: AtomicU32,
    /// Where it has moved to. A guest moves at most once.
    next: Once<Self>,
}

impl Location {
    /// For a guest that a fork has put into a new space, or that has yet to [arrive](Memory::arrive).
    pub(super) fn new(layout: Arc<Layout>, is_lost: bool) -> Self {
        Self { layout, kills: AtomicU32::new(if is_lost { u32::MAX } else { 0 }), next: Once::new() }
    }

    fn present(&self) -> &Self {
        self.next.get().unwrap_or(self)
    }
}

impl Deref for Location {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.present().layout
    }
}

impl Memory {
    /// Ties an empty memory to the host process in which the caller runs, which must be its space's.
    pub fn arrive(&self) {
        self.layout.kills.store(self.layout.kills(), SeqCst);
    }

    /// Whether its pages have gone with a host process that was killed. The guest must then end by SIGKILL.
    pub fn is_lost(&self) -> bool {
        let Location { layout, kills, .. } = self.layout.present();
        layout.kills() != kills.load(SeqCst)
    }

    /// Unmaps everything, and frees the key and the addresses for another guest.
    pub fn evict(&self) {
        self.vacate();
        *self.map.lock() = Default::default();
    }

    /// Evicts the guest from the caller's space, and makes this the record of `copy`, which a fork has just made of it.
    pub fn continue_in(&self, copy: &Self) {
        self.vacate();
        // A kill of the old space may have taken registers that were still in the CPU.
        self.layout.next.get_or_init(|| Location::new(copy.layout.layout.clone(), self.is_lost()));
    }

    /// Whether it has [moved](Memory::continue_in) to another space.
    pub fn has_moved(&self) -> bool {
        self.layout.next.get().is_some()
    }

    fn vacate(&self) {
        // Neighbours cannot map anything during the last step, so the bulk of the pages goes first.
        let committed = self.regions().into_iter().filter(|(_, region)| region.is_committed());
        let pieces = committed.flat_map(|(range, _)| (range.start + PIECE_BYTES..=range.end).step_by(PIECE_BYTES));
        for end in pieces.take(MOST_PIECES) {
            let _ = host_call(|| host::advise(end - PIECE_BYTES..end, MADV_DONTNEED));
            sched::with_current(|thread| thread.into_iter().for_each(|thread| sched::checkpoint(thread)));
        }
        self.layout.remove(self.key);
    }
}
