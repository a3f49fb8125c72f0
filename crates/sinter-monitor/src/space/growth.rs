//! When a guest is too large to share a space, and moving its memory to a new one.
//!
//! The OOM killer ends a whole space, and a large fork stalls all of it. Pages are touched without a syscall, so a guest
//! is judged by what it maps.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{MADV_KEEPONFORK, MADV_WIPEONFORK, MLOCK_ONFAULT};
use serde::{Deserialize, Serialize};
use sinter_machine::sys::memory as host;
use sinter_machine::window::USER_END;

use super::{Apart, Residence, Space};
use crate::abi::Result;
use crate::abi::errno::EBUSY;
use crate::fs;
use crate::memory::Memory;
use crate::sched::{self, Thread};

/// No guest below this size is large, which spares most pods a look at their cgroup.
const SMALL_BYTES: usize = 8 << 20;
/// Any guest above this size is. Forking it takes tens of milliseconds.
const LARGE_BYTES: usize = 2 << 30;
/// The OOM killer picks the largest host process. A guest that outgrows all of its neighbours together has half of the
/// pod's memory by then, or less if sockets, files in memory and other spaces have taken some.
const LARGE_DIVISOR: u64 = 3;

/// What is known of a guest's size, so that most calls need not add its mappings up.
#[derive(Default)]
pub(super) struct Size {
    /// It only grows between two sums.
    at_most: AtomicUsize,
    /// The size up to which the guest stays, after a move that failed.
    tolerated: AtomicUsize,
}

impl Residence {
    /// Whether the guest must move before it maps `added` more bytes. If it is alone in its space, it keeps that instead.
    pub fn is_outgrown_by(&self, added: usize) -> bool {
        // A mapping of that size is about to fail.
        if added >= USER_END {
            return false;
        }
        let Size { at_most, tolerated } = &self.size;
        let estimate = at_most.fetch_add(added, Relaxed).saturating_add(added);
        if estimate <= SMALL_BYTES.max(tolerated.load(Relaxed)) || self.memory.has_moved() || self.space().is_private()
        {
            return false;
        }
        let large = ((fs::memory_limit_bytes() / LARGE_DIVISOR) as usize).clamp(SMALL_BYTES, LARGE_BYTES);
        if estimate <= large {
            return false;
        }
        let size = self.memory.committed_bytes() + added;
        at_most.store(size, Relaxed);
        size > large.max(tolerated.load(Relaxed)) && !self.space().make_private()
    }

    /// Whether the guest has neighbours, and could leave them. If it is alone in its space, it keeps that for itself.
    pub fn can_leave_neighbours(&self) -> bool {
        !self.memory.has_moved() && !self.space().make_private()
    }

    /// Lets the guest stay until it has grown by another quarter.
    pub fn tolerate(&self) {
        self.size.tolerated.store(self.size.at_most.load(Relaxed) / 4 * 5, Relaxed);
    }

    /// Moves the memory and the running thread to a new space. The guest's other threads must have stopped, and have to
    /// follow. After a failure all is as it was.
    pub fn move_out(&self, thread: &Thread, why: Apart) -> Result<()> {
        let _pinned = self.pin.lock();
        let (old, memory) = (self.space(), &*self.memory);
        let flagged = Some(Flagged::find(&old, memory)?).filter(|flagged| !flagged.is_tied).ok_or(EBUSY)?;
        flagged.keep_on_fork(memory);
        let (stay, copy) = old.fork(Some(memory)).inspect_err(|_| flagged.wipe_on_fork(memory))?;
        copy.inspect(|copy| memory.continue_in(copy));
        let scheduler = stay.0.scheduler;
        let _left = core::mem::replace(&mut *self.place.lock(), (stay, Some(why)));
        sched::migrate(thread, scheduler);
        scheduler.take_newcomers();
        flagged.wipe_on_fork(memory);
        flagged.lock_again(memory);
        Ok(())
    }
}

/// The mappings that the host's fork would not copy as they are.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Flagged {
    wiped: Vec<Range<usize>>,
    /// With `mlock2`'s flags.
    locked: Vec<(Range<usize>, u32)>,
    /// Whether a copy is second best: a device may hold on to pages, and private huge pages lose their reservation.
    is_tied: bool,
}

impl Flagged {
    /// Fails if the guest has a mapping that a fork leaves out. proc_pid_smaps(5) lists the flags.
    pub(super) fn find(space: &Space, memory: &Memory) -> Result<Self> {
        let (mut found, mut is_lost) = (Self::default(), false);
        if memory.is_copied_whole() {
            return Ok(found);
        }
        space.each_mapping(true, |mapping| {
            let flags = mapping.details.iter().find_map(|line| line.strip_prefix("VmFlags:"));
            let Some(flags) = flags.filter(|_| memory.region_at(mapping.range.start).is_some()) else { return };
            let has = |flag| flags.split(' ').any(|it| it == flag);
            let is_device = has("io") || has("pf");
            is_lost |= is_device && has("dc");
            found.is_tied |= is_device || has("ht") && !has("sh");
            found.wiped.extend((has("wf") && !has("dp")).then(|| mapping.range.clone()));
            found.locked.extend(has("lo").then(|| (mapping.range, if has("lf") { MLOCK_ONFAULT } else { 0 })));
        })?;
        if is_lost {
            Err(EBUSY.because("the process has mapped a device that no other process can have"))
        } else {
            Ok(found)
        }
    }

    pub(super) fn keep_on_fork(&self, memory: &Memory) {
        self.advise_wiped(memory, MADV_KEEPONFORK);
    }

    pub(super) fn wipe_on_fork(&self, memory: &Memory) {
        self.advise_wiped(memory, MADV_WIPEONFORK);
    }

    fn advise_wiped(&self, memory: &Memory, advice: u32) {
        // The advice is for whole mappings that have taken it before, so nothing has to be split or allocated.
        self.wiped.iter().for_each(|range| _ = memory.each_run(range.clone(), |run| host::advise(run, advice)));
    }

    pub(super) fn lock_again(&self, memory: &Memory) {
        self.locked.iter().for_each(|(range, flags)| {
            _ = memory.each_run(range.clone(), |run| memory.lock_what_can_be_filled(run, *flags))
        });
    }
}
