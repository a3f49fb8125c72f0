//! Sparing a busy worker its interrupts, each of which can take tens of microseconds in a virtual machine.
//!
//! A lane that keeps looking for events by itself also notices when a tick is due. The real tick is then only a
//! backstop for when a thread stops making calls, and can be slow.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use sinter_machine::worker::{self, SLOW_TICK_NS, TICK_NS};

/// A lane that has looked within this time keeps looking.
const LATELY_NS: u64 = 2 * TICK_NS;
/// For how many ticks in a row it must do so.
const STEADY_TICKS: u32 = 4;
/// How long after the kernel's own tick a slow one is due.
const BEHIND_KERNEL_NS: u64 = 1_000;

/// The time until just after the next multiple of the slow period. The kernel ticks then, so one interrupt serves both.
pub(super) fn until_kernel_tick(now: u64) -> u64 {
    SLOW_TICK_NS - now % SLOW_TICK_NS + BEHIND_KERNEL_NS
}

/// One lane's record. Only its worker uses it.
#[derive(Default)]
pub(super) struct Pace {
    looked_at: AtomicU64,
    ticked_at: AtomicU64,
    steady_ticks: AtomicU32,
}

impl Pace {
    /// The lane has been idle, which does all that a tick would.
    #[inline]
    pub(super) fn note_idle(&self, now: u64) {
        self.looked_at.store(now, Relaxed);
        self.ticked_at.store(now, Relaxed);
    }

    /// The lane looks for events, and not because of a tick.
    #[inline]
    pub(super) fn note_look(&self, now: u64) {
        self.looked_at.store(now, Relaxed);
        let worker = worker::current();
        if worker.is_tick_slack() && now > self.ticked_at.load(Relaxed) + TICK_NS {
            worker.kick();
        }
    }

    /// Sets the pace at a tick, and says whether the lane keeps looking. An aimed tick is left alone.
    pub(super) fn note_tick(&self, now: u64) -> bool {
        let (worker, keeps_looking) = (worker::current(), now < self.looked_at.load(Relaxed) + LATELY_NS);
        let steady_ticks = if keeps_looking { STEADY_TICKS.min(self.steady_ticks.load(Relaxed) + 1) } else { 0 };
        self.steady_ticks.store(steady_ticks, Relaxed);
        self.ticked_at.store(now, Relaxed);
        match (worker.is_tick_slack(), steady_ticks) {
            _ if worker.tick_aim() != 0 => {}
            (false, STEADY_TICKS) => worker.slacken_tick(until_kernel_tick(now)),
            (true, 0) => worker.program_tick(TICK_NS, TICK_NS),
            _ => {}
        }
        keeps_looking
    }
}
