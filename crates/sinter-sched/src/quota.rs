//! A ceiling on the CPU time that some threads use together.

use alloc::sync::Arc;
use core::num::NonZeroU32;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::tuning::{QUOTA_CREDIT_NS, QUOTA_DEBT_NS, QUOTA_RUN_NS, QUOTA_SPAN_NS};

/// A larger quota is no other than this one, since no machine has that many CPUs.
const MOST_PERCENT: u64 = 1_000_000;

/// When the use of a quota is paid off, for all the monitors that run its threads. The others may write anything there.
pub trait CommonClock: Send + Sync {
    /// Changes the time in one step, and returns the new one. `None` while there is no other monitor.
    fn update(&self, change: &dyn Fn(u64) -> u64) -> Option<u64>;
}

/// A share of one CPU. Its threads run for a moment, and then wait until the clock has caught up.
pub struct Quota {
    percent: u64,
    /// When what they have used is paid off.
    free_at: AtomicU64,
    common: Option<Arc<dyn CommonClock>>,
}

impl Quota {
    /// For so many hundredths of one CPU.
    pub fn new(percent: NonZeroU32, common: Option<Arc<dyn CommonClock>>) -> Self {
        Self { percent: MOST_PERCENT.min(percent.get().into()), free_at: AtomicU64::new(0), common }
    }

    pub(super) fn free_at(&self) -> u64 {
        self.free_at.load(Relaxed)
    }

    /// How long the next run should be. Runs keep to a beat that divides [`QUOTA_SPAN_NS`], so that every such span has
    /// the same number of them wherever it starts, and each makes up for what the last was off.
    pub(super) fn next_run_ns(&self) -> u64 {
        let beat_ns = (QUOTA_SPAN_NS / (QUOTA_SPAN_NS * self.percent / 100).div_ceil(QUOTA_RUN_NS)).max(1);
        let free_at = self.free_at();
        ((free_at + beat_ns / 2).next_multiple_of(beat_ns) - free_at) * self.percent / 100
    }

    /// Charges for a run that ended at `now`.
    pub(super) fn charge(&self, used_ns: u64, now: u64) {
        let on_clock = |cpu_ns: u64| cpu_ns * 100 / self.percent;
        let earliest = now.saturating_sub(used_ns + on_clock(QUOTA_CREDIT_NS));
        let charged = |free_at: u64| free_at.max(earliest) + on_clock(used_ns);
        self.free_at.update(Relaxed, Relaxed, charged);
        let latest = now + on_clock(QUOTA_DEBT_NS);
        if let Some(free_at) = self.common.as_ref().and_then(|it| it.update(&|free_at| charged(free_at.min(latest)))) {
            self.free_at.fetch_max(free_at, Relaxed);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    impl CommonClock for AtomicU64 {
        fn update(&self, change: &dyn Fn(u64) -> u64) -> Option<u64> {
            Some(change(self.update(Relaxed, Relaxed, change)))
        }
    }

    #[test]
    fn monitors_share_a_quota_however_short_their_runs_are() {
        for run_ns in [10_000, 200_000] {
            let common = Arc::new(AtomicU64::new(0));
            let quotas = [(); 5].map(|()| Quota::new(30.try_into().unwrap(), Some(common.clone())));
            let mut used_ns = 0;
            for now in (1_000_000_000..2_000_000_000).step_by(run_ns as usize) {
                for quota in quotas.iter().filter(|quota| quota.free_at() <= now) {
                    quota.charge(run_ns, now + run_ns);
                    used_ns += run_ns;
                }
            }
            assert!(used_ns.abs_diff(300_000_000) < 3_000_000, "{used_ns}");
        }
    }

    #[test]
    fn another_monitor_cannot_hold_a_thread_for_ever() {
        let quota = Quota::new(100.try_into().unwrap(), Some(Arc::new(AtomicU64::new(u64::MAX))));
        quota.charge(1, 1000);
        assert_eq!(quota.free_at(), 1001 + QUOTA_DEBT_NS);
    }

    #[test]
    fn a_busy_thread_gets_its_quota_in_every_window() {
        const STEP_NS: u64 = 1_000;
        for percent in [1, 7, 30, 55, 90] {
            let (quota, mut busy) = (Quota::new(percent.try_into().unwrap(), None), Vec::new());
            let now = |busy: &[bool]| 1_000_000_000 + busy.len() as u64 * STEP_NS;
            while busy.len() < 100_000 {
                // It is stopped 9 microseconds early, and woken 15 late.
                let steps = quota.next_run_ns() / STEP_NS - 9;
                busy.extend((0..steps).map(|_| true));
                quota.charge(steps * STEP_NS, now(&busy));
                while now(&busy) < quota.free_at() + 15 * STEP_NS {
                    busy.push(false);
                }
            }
            // The first runs spend its credit.
            let in_ten_ms = |start: usize| busy[start..][..10_000].iter().filter(|&&busy| busy).count() as u32;
            let mut starts = (40_000..90_000).step_by(97);
            assert!(starts.all(|start| in_ten_ms(start).abs_diff(100 * percent) < 20), "{percent}");
        }
    }
}
