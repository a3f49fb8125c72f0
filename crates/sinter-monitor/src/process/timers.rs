//! A process's timers that send signals: interval timers, POSIX timers and the limit on CPU time.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{ITIMER_REAL, RLIMIT_CPU, RLIMIT_SIGPENDING, SI_TIMER};

use super::{Member, Process};
use crate::abi::errno::{EAGAIN, EINVAL};
use crate::abi::{NS_PER_SECOND, Result};
use crate::identity::{Limit, UNLIMITED};
use crate::signal::{SigInfo, Signal};
use crate::time::{Bell, Clock, IntervalTimer, Setting};

const MAX_POSIX_TIMERS: u64 = 1 << 16;
/// A timer's signals come no closer than this, so that a guest with a tiny interval still gets to run.
const PAUSE_NS: u64 = 20_000;
/// The same while the last one is still pending.
const PENDING_PAUSE_NS: u64 = 1_000_000;

/// The timers of one process.
#[derive(Default)]
pub(super) struct Timers {
    /// By `ITIMER_*`.
    alarms: [Option<Arc<IntervalTimer<Alarm>>>; 3],
    posix: BTreeMap<i32, Arc<IntervalTimer<Notification>>>,
    next_id: i32,
    cpu_limit: Option<Arc<IntervalTimer<CpuLimit>>>,
}

/// The bell of an interval timer.
pub struct Alarm {
    process: Weak<Process>,
    signal: Signal,
}

impl Bell for Alarm {
    fn ring(&self, _count: u64) -> Option<u64> {
        let process = self.process.upgrade()?;
        if process.signals.pending().contains(self.signal) {
            return Some(PENDING_PAUSE_NS);
        }
        process.notify(SigInfo::kernel(self.signal));
        Some(PAUSE_NS)
    }
}

/// The bell of a POSIX timer.
pub struct Notification {
    process: Weak<Process>,
    id: i32,
    event: Event,
    /// The overruns of the last signal that was sent, and of the one before.
    overruns: [AtomicI32; 2],
}

/// How a POSIX timer tells of its expiry.
pub struct Event {
    /// With this signal, if at all.
    pub signal: Option<Signal>,
    /// To this thread, or to any.
    pub thread: Option<Weak<Member>>,
    /// With this value, or with its id.
    pub value: Option<u64>,
}

impl Notification {
    fn is_own(&self, info: &SigInfo) -> bool {
        info.code == SI_TIMER && info.fields[0] as i32 == self.id
    }

    /// Calls `change` on the timer's signal if it is pending, and says whether it is.
    fn amend(&self, process: &Process, thread: Option<&Member>, change: impl FnOnce(&mut SigInfo)) -> bool {
        process.signals.amend(thread.map(|member| &*member.signals), |info| self.is_own(info), change)
    }

    /// The first field of a signal's details: the id and the overruns.
    fn id_and(&self, overruns: i32) -> u64 {
        self.id as u64 | (overruns as u64) << 32
    }

    /// `timer_getoverrun`: those of the last signal that was taken.
    pub fn overruns(&self) -> i32 {
        let thread = self.event.thread.as_ref().and_then(Weak::upgrade);
        let is_pending = self.process.upgrade().is_some_and(|process| self.amend(&process, thread.as_deref(), |_| {}));
        self.overruns[usize::from(is_pending)].load(Relaxed)
    }

    /// Forgets the overruns, and withdraws a signal that is still pending, as Linux does when a timer is set or deleted.
    pub fn reset(&self) {
        self.overruns.iter().for_each(|count| count.store(0, Relaxed));
        if let Some(process) = self.process.upgrade() {
            let thread = self.event.thread.as_ref().and_then(Weak::upgrade);
            process.signals.withdraw(thread.as_ref().map(|member| &*member.signals), |info| self.is_own(info));
        }
    }
}

impl Bell for Notification {
    fn ring(&self, count: u64) -> Option<u64> {
        let (process, signal) = (self.process.upgrade()?, self.event.signal?);
        let thread = self.event.thread.as_ref().map(|thread| thread.upgrade().ok_or(())).transpose().ok()?;
        let (count, before) = (i32::try_from(count).unwrap_or(i32::MAX), self.overruns[0].load(Relaxed));
        let add = |info: &mut SigInfo| {
            self.overruns[0].store(before.saturating_add(count), Relaxed);
            info.fields[0] = self.id_and(before.saturating_add(count));
        };
        if self.amend(&process, thread.as_deref(), add) {
            return Some(PENDING_PAUSE_NS);
        }
        self.overruns[1].store(before, Relaxed);
        self.overruns[0].store(count - 1, Relaxed);
        let fields = [self.id_and(count - 1), self.event.value.unwrap_or(self.id as u64), 0, 0];
        // The timer has had its place in the queue since it was made, so the limit on pending signals does not apply.
        let _ = process.send_within(thread.as_deref(), SigInfo::new(signal, SI_TIMER, fields), UNLIMITED);
        Some(PAUSE_NS)
    }
}

struct CpuLimit(Weak<Process>);

impl Bell for CpuLimit {
    fn ring(&self, _count: u64) -> Option<u64> {
        let process = self.0.upgrade()?;
        let (limit, seconds) = (process.limits.get(RLIMIT_CPU)?, process.usage().cpu_ns / NS_PER_SECOND);
        if seconds >= limit.hard {
            process.notify(SigInfo::kernel(Signal::SIGKILL));
        } else {
            process.limits.set(RLIMIT_CPU, Limit { soft: seconds + 1, ..limit });
            process.notify(SigInfo::kernel(Signal::SIGXCPU));
        }
        Some(0)
    }
}

impl Process {
    fn cpu_clock(&self) -> Result<Clock> {
        Ok(Clock::Cpu(self.this.upgrade().ok_or(EINVAL)?))
    }

    /// One of its three interval timers.
    pub fn alarm(&self, which: u32) -> Result<Arc<IntervalTimer<Alarm>>> {
        let signal = *[Signal::SIGALRM, Signal::SIGVTALRM, Signal::SIGPROF].get(which as usize).ok_or(EINVAL)?;
        let clock = if which == ITIMER_REAL { Clock::MONOTONIC } else { self.cpu_clock()? };
        let make = || IntervalTimer::new(clock, Alarm { process: self.this.clone(), signal });
        Ok(self.timers.lock().as_mut().ok_or(EINVAL)?.alarms[which as usize].get_or_insert_with(make).clone())
    }

    /// Makes a POSIX timer, and returns its id.
    pub fn create_timer(&self, clock: Clock, event: Event) -> Result<i32> {
        let mut timers = self.timers.lock();
        let timers = timers.as_mut().ok_or(EINVAL)?;
        if timers.posix.len() as u64 >= self.limits.soft(RLIMIT_SIGPENDING).min(MAX_POSIX_TIMERS) {
            return Err(EAGAIN.because("the process has too many timers"));
        }
        let id = (timers.next_id..=i32::MAX).chain(0..).find(|id| !timers.posix.contains_key(id)).ok_or(EAGAIN)?;
        timers.next_id = id.checked_add(1).unwrap_or(0);
        let bell = Notification { process: self.this.clone(), id, event, overruns: Default::default() };
        timers.posix.insert(id, IntervalTimer::new(clock, bell));
        Ok(id)
    }

    /// The POSIX timer with this id.
    pub fn timer(&self, id: i32) -> Result<Arc<IntervalTimer<Notification>>> {
        self.timers.lock().as_ref().and_then(|timers| timers.posix.get(&id).cloned()).ok_or(EINVAL)
    }

    /// Deletes a POSIX timer.
    pub fn delete_timer(&self, id: i32) -> Result<()> {
        let timer = self.timers.lock().as_mut().and_then(|timers| timers.posix.remove(&id)).ok_or(EINVAL)?;
        timer.set(Setting::default(), false, Notification::reset).map(drop)
    }

    /// Deletes its POSIX timers, as exec does.
    pub(super) fn delete_timers(&self) {
        let deleted = self.timers.lock().as_mut().map(|timers| core::mem::take(&mut timers.posix));
        deleted.iter().flat_map(BTreeMap::values).for_each(|timer| timer.bell.reset());
    }

    /// Ends all its timers for good.
    pub(super) fn end_timers(&self) {
        let _ended = self.timers.lock().take();
    }

    /// Enforces `RLIMIT_CPU` as it is now.
    pub fn watch_cpu_limit(&self) {
        let seconds = self.limits.soft(RLIMIT_CPU);
        let clock = (seconds != UNLIMITED).then(|| self.cpu_clock().ok()).flatten();
        let timer = clock.map(|clock| IntervalTimer::new(clock, CpuLimit(self.this.clone())));
        let _old = self.timers.lock().as_mut().map(|timers| core::mem::replace(&mut timers.cpu_limit, timer.clone()));
        let setting = Setting { interval: NS_PER_SECOND, value: seconds.saturating_mul(NS_PER_SECOND).max(1) };
        // Only a timer on the time of day can fail to be set.
        let _ = timer.map(|timer| timer.set(setting, true, |_| {}));
    }
}
