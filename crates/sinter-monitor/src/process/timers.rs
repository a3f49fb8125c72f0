//! A process's timers that send signals: interval timers, POSIX timers and the limit on CPU time.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32};

use linux_raw_sys::general::{ITIMER_REAL, ITIMER_VIRTUAL, RLIMIT_CPU, RLIMIT_SIGPENDING, SI_TIMER};
use serde::{Deserialize, Serialize};
use sinter_machine::heap;

use super::clocks::UserTime;
use super::{Member, Process};
use crate::abi::errno::{EAGAIN, EINVAL};
use crate::abi::{NS_PER_SECOND, Pid, Result};
use crate::identity::{Limit, UNLIMITED};
use crate::signal::{SigInfo, Signal, ThreadSignals, TimerOwner};
use crate::time::{Clock, IntervalTimer, OnExpiry, Setting, TimerState};

const MAX_POSIX_TIMERS: u64 = 1 << 16;
/// A timer's signals come no closer than this, so that a guest with a tiny interval still gets to run.
const PAUSE_NS: u64 = 20_000;
/// The same for an interval timer whose last one is still pending.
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

/// The notifier of an interval timer.
pub struct Alarm {
    process: Weak<Process>,
    signal: Signal,
}

impl OnExpiry for Alarm {
    fn notify(&self, _count: u64) -> Option<u64> {
        let process = self.process.upgrade()?;
        if process.signals.pending().contains(self.signal) {
            return Some(PENDING_PAUSE_NS);
        }
        process.notify(SigInfo::kernel(self.signal));
        Some(PAUSE_NS)
    }
}

/// The notifier of a POSIX timer.
pub struct Notification {
    process: Weak<Process>,
    id: i32,
    event: Event,
    /// The overruns of the last signal that was sent, and of the one before.
    overruns: [AtomicI32; 2],
    /// Whether it has expired again with its signal still pending, and waits for that to be taken.
    is_suspended: AtomicBool,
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
    /// What names its signal among those that are pending.
    fn place<'a>(&self, thread: Option<&'a Member>) -> (Option<&'a ThreadSignals>, i32) {
        (thread.map(|member| &*member.signals), self.id)
    }

    /// Counts `more` overruns in its last signal. The first field of the details has them above the id.
    fn add_overruns(&self, info: &mut SigInfo, more: u64) {
        let overruns = (info.fields[0] >> 32).saturating_add(more).min(i32::MAX as u64);
        self.overruns[0].store(overruns as i32, Relaxed);
        info.fields[0] = self.id as u64 | overruns << 32;
    }

    /// `timer_getoverrun`: those of the last signal that was taken.
    pub fn overruns(&self) -> i32 {
        let thread = self.event.thread.as_ref().and_then(Weak::upgrade);
        let is_pending =
            self.process.upgrade().is_some_and(|process| process.signals.has_timer(self.place(thread.as_deref())));
        self.overruns[usize::from(is_pending)].load(Relaxed)
    }

    /// Forgets the overruns, and withdraws a signal that is still pending, as Linux does when a timer is set or deleted.
    pub fn reset(&self) {
        if let Some(process) = self.process.upgrade() {
            let thread = self.event.thread.as_ref().and_then(Weak::upgrade);
            process.signals.withdraw_timer(self.place(thread.as_deref()));
        }
        self.overruns.iter().for_each(|count| count.store(0, Relaxed));
        self.is_suspended.store(false, Relaxed);
    }
}

impl TimerOwner for Process {
    fn resume_timer(&self, info: &mut SigInfo) {
        if let Some(timer) = info.timer_id().and_then(|id| self.timer(id).ok()) {
            let missed = timer.skip_missed(|notifier| notifier.is_suspended.swap(false, Relaxed), PAUSE_NS);
            timer.notifier.add_overruns(info, missed);
        }
    }
}

impl OnExpiry for Notification {
    fn notify(&self, count: u64) -> Option<u64> {
        let (process, signal) = (self.process.upgrade()?, self.event.signal?);
        let thread = self.event.thread.as_ref().map(|thread| thread.upgrade().ok_or(())).transpose().ok()?;
        let suspend = |info: &mut SigInfo| {
            self.add_overruns(info, count);
            self.is_suspended.store(true, Relaxed);
        };
        if process.signals.suspend_timer(self.place(thread.as_deref()), self.process.clone(), suspend) {
            return None;
        }
        self.overruns[1].store(self.overruns[0].load(Relaxed), Relaxed);
        let mut info = SigInfo::new(signal, SI_TIMER, [0, self.event.value.unwrap_or(self.id as u64), 0, 0]);
        self.add_overruns(&mut info, count - 1);
        // The timer has had its place in the queue since it was made, so the limit on pending signals does not apply.
        let _ = process.send_within(thread.as_deref(), info, UNLIMITED);
        Some(PAUSE_NS)
    }
}

struct CpuLimit(Weak<Process>);

impl OnExpiry for CpuLimit {
    fn notify(&self, _count: u64) -> Option<u64> {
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
        let clock = match which {
            ITIMER_REAL => Clock::MONOTONIC,
            ITIMER_VIRTUAL => Clock::Cpu(Arc::new(UserTime(self.this.upgrade().ok_or(EINVAL)?))),
            _ => self.cpu_clock()?,
        };
        let make = || IntervalTimer::new(clock, Alarm { process: self.this.clone(), signal });
        Ok(self.timers.lock().as_mut().ok_or(EINVAL)?.alarms[which as usize].get_or_insert_with(make).clone())
    }

    /// Makes a POSIX timer, and returns its id.
    pub fn create_timer(&self, clock: Clock, event: Event) -> Result<i32> {
        heap::check_room(0).map_err(|_| EAGAIN)?;
        let mut timers = self.timers.lock();
        let timers = timers.as_mut().ok_or(EINVAL)?;
        if timers.posix.len() as u64 >= self.limits.soft(RLIMIT_SIGPENDING).min(MAX_POSIX_TIMERS) {
            return Err(EAGAIN.because("the process has too many timers"));
        }
        let id = (timers.next_id..=i32::MAX).chain(0..).find(|id| !timers.posix.contains_key(id)).ok_or(EAGAIN)?;
        timers.next_id = id.checked_add(1).unwrap_or(0);
        let (overruns, is_suspended) = Default::default();
        let notifier = Notification { process: self.this.clone(), id, event, overruns, is_suspended };
        timers.posix.insert(id, IntervalTimer::new(clock, notifier));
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
        deleted.iter().flat_map(BTreeMap::values).for_each(|timer| timer.notifier.reset());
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

/// A clock, as another monitor can find it again.
#[derive(Serialize, Deserialize)]
enum ClockName {
    Host(u32),
    Process,
    Thread(Pid),
}

#[derive(Serialize, Deserialize)]
struct ExportedTimer {
    id: i32,
    clock: ClockName,
    signal: Option<Signal>,
    thread: Option<Pid>,
    value: Option<u64>,
    overruns: [i32; 2],
    state: TimerState,
}

/// What it takes to make a POSIX timer again on Linux.
pub struct TimerFacts {
    /// Its id.
    pub id: i32,
    /// Its clock's id, or else the thread whose CPU time it counts.
    pub clock: core::result::Result<u32, Pid>,
    /// The thread that gets its signal, if it is for one.
    pub thread: Option<Pid>,
    /// Its signal, if it has one.
    pub signal: Option<Signal>,
    /// The value that comes with that.
    pub value: u64,
    /// Its interval, and the time that is left.
    pub setting: Setting,
}

/// A process's timers, on their way to another monitor.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ExportedTimers {
    alarms: [Option<TimerState>; 3],
    posix: Vec<ExportedTimer>,
    next_id: i32,
}

impl Process {
    fn name_clock(&self, clock: &Clock) -> Option<ClockName> {
        let clock = match clock {
            Clock::Host(id) => return Some(ClockName::Host(*id)),
            Clock::Cpu(clock) => Arc::as_ptr(clock),
        };
        let thread = || self.members().into_iter().find(|it| core::ptr::addr_eq(Arc::as_ptr(&it.thread), clock));
        if core::ptr::addr_eq(self, clock) {
            Some(ClockName::Process)
        } else {
            Some(ClockName::Thread(thread()?.tid()))
        }
    }

    fn posix_timers(&self) -> Vec<Arc<IntervalTimer<Notification>>> {
        self.timers.lock().iter().flat_map(|timers| timers.posix.values().cloned()).collect()
    }

    /// Checks that another monitor could keep its timers.
    pub(super) fn check_timers(&self) -> Result<()> {
        let are_own = self.posix_timers().iter().all(|timer| self.name_clock(timer.base()).is_some());
        are_own.then_some(()).ok_or_else(|| EINVAL.because("a timer on another task's CPU time cannot change domains"))
    }

    /// Its POSIX timers in the order of their ids.
    pub fn describe_timers(&self) -> Result<Vec<TimerFacts>> {
        let describe = |timer: Arc<IntervalTimer<Notification>>| {
            let Notification { id, event: Event { signal, value, ref thread }, .. } = timer.notifier;
            // A timer whose thread has ended stays silent.
            let member = thread.as_ref().and_then(Weak::upgrade);
            let (signal, thread) = (signal.filter(|_| thread.is_none() || member.is_some()), member.map(|it| it.tid()));
            let clock = match self.name_clock(timer.base()).ok_or(EINVAL)? {
                ClockName::Host(id) => Ok(id),
                ClockName::Process => Ok(linux_raw_sys::general::CLOCK_PROCESS_CPUTIME_ID),
                ClockName::Thread(tid) => Err(tid),
            };
            Ok(TimerFacts { id, clock, thread, signal, value: value.unwrap_or(id as u64), setting: timer.get() })
        };
        self.check_timers().and_then(|()| self.posix_timers().into_iter().map(describe).collect())
    }

    /// Ends its timers, and returns them.
    pub(super) fn export_timers(&self) -> ExportedTimers {
        let Some(Timers { alarms, posix, next_id, .. }) = self.timers.lock().take() else { return Default::default() };
        let export = |timer: Arc<IntervalTimer<Notification>>| {
            let Notification { id, event: Event { signal, thread, value }, overruns, .. } = &timer.notifier;
            // No thread has the id 0, so a timer whose thread has ended stays silent.
            let thread = thread.as_ref().map(|thread| thread.upgrade().map_or(0, |member| member.tid()));
            let (clock, overruns) = (self.name_clock(timer.base())?, overruns.each_ref().map(|it| it.load(Relaxed)));
            Some(ExportedTimer {
                id: *id,
                clock,
                signal: *signal,
                thread,
                value: *value,
                overruns,
                state: timer.export(),
            })
        };
        let alarms = alarms.map(|alarm| alarm.map(|alarm| alarm.export()));
        ExportedTimers { alarms, posix: posix.into_values().filter_map(export).collect(), next_id }
    }

    /// The reverse.
    pub(super) fn import_timers(&self, ExportedTimers { alarms, posix, next_id }: ExportedTimers) {
        *self.timers.lock() = Some(Timers { next_id, ..Timers::default() });
        self.watch_cpu_limit();
        for (state, alarm) in (0..).zip(alarms).filter_map(|(which, state)| Some((state?, self.alarm(which).ok()?))) {
            alarm.import(state);
        }
        for ExportedTimer { id, clock, signal, thread, value, overruns, state } in posix {
            let clock = match clock {
                ClockName::Host(id) => Ok(Clock::Host(id)),
                ClockName::Process => self.cpu_clock(),
                ClockName::Thread(tid) => {
                    self.pid_namespace.member(tid).map(|member| Clock::Cpu(member.thread.clone()))
                }
            };
            let Ok(clock) = clock else { continue };
            let thread =
                thread.map(|tid| self.pid_namespace.member(tid).as_ref().map_or_else(|_| Weak::new(), Arc::downgrade));
            let (event, overruns) = (Event { signal, thread, value }, overruns.map(AtomicI32::new));
            let notifier = Notification { process: self.this.clone(), id, event, overruns, is_suspended: false.into() };
            let timer = IntervalTimer::new(clock, notifier);
            self.timers.lock().as_mut().map(|timers| timers.posix.insert(id, timer.clone()));
            timer.import(state);
        }
    }
}
