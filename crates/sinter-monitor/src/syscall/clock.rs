//! Reading and setting clocks, sleeping, and what a process has used.

use linux_raw_sys::general::{
    CAP_WAKE_ALARM, CLOCK_BOOTTIME, CLOCK_BOOTTIME_ALARM, CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_REALTIME_ALARM,
    CLOCK_TAI, CLOCK_THREAD_CPUTIME_ID, RUSAGE_CHILDREN, RUSAGE_SELF, RUSAGE_THREAD, TIMER_ABSTIME,
};
use sinter_machine::sys::time as host;

use crate::abi::errno::{EINVAL, EOPNOTSUPP, EPERM, ERESTARTNOHAND};
use crate::abi::{Address, NS_PER_SECOND, Result, Timespec, Timeval};
use crate::process::{CLOCK_TICK_NS, Task, Usage};
use crate::time::{self, Clock};
use crate::{fs, sched};

/// The clock with this id, if sleeps and timers can use it.
pub(super) fn timer_clock(task: &Task, id: i32) -> Result<Clock> {
    let clock = task.clock(id)?;
    match clock {
        Clock::Cpu(_) | Clock::Host(CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_TAI) => Ok(clock),
        Clock::Host(CLOCK_REALTIME_ALARM | CLOCK_BOOTTIME_ALARM) if !task.caller.credentials.has(CAP_WAKE_ALARM) => {
            Err(EPERM)
        }
        Clock::Host(CLOCK_REALTIME_ALARM | CLOCK_BOOTTIME_ALARM) => {
            Err(EOPNOTSUPP.because("a pod cannot wake the machine"))
        }
        Clock::Host(_) => clock.read().and(Err(EOPNOTSUPP)),
    }
}

pub(super) fn clock_gettime(task: &mut Task, id: i32, time: Address) -> Result<()> {
    time.write(&Timespec::from_ns(task.clock(id)?.read()?))
}

pub(super) fn clock_getres(task: &mut Task, id: i32, resolution: Address) -> Result<()> {
    resolution.write_optional(&Timespec::from_ns(match task.clock(id)? {
        Clock::Host(id) => host::resolution_ns(id)?,
        Clock::Cpu(_) => 1,
    }))
}

pub(super) fn gettimeofday(_: &mut Task, time: Address, zone: Address) -> Result<()> {
    time.write_optional(&Timeval::from_ns(Clock::REALTIME.read()?))?;
    zone.non_null().map_or(Ok(()), |zone| zone.write(&host::zone()?))
}

pub(super) fn time(_: &mut Task, time: Address) -> Result<u64> {
    let seconds = Clock::REALTIME.read()? / NS_PER_SECOND;
    time.write_optional(&seconds).map(|()| seconds)
}

pub(super) fn clock_settime(task: &mut Task, id: i32, time: Address) -> Result<()> {
    match task.clock(id)? {
        Clock::Host(host_id) => {
            time.read().and_then(|time| fs::as_caller(&task.caller, None, || host::set(host_id, time)))
        }
        Clock::Cpu(_) => Err(if id < 0 { EPERM } else { EINVAL }),
    }
}

pub(super) fn settimeofday(task: &mut Task, time: Address, zone: Address) -> Result<()> {
    let (time, zone) = (time.read_optional()?, zone.read_optional()?);
    fs::as_caller(&task.caller, None, || host::set_day(time, zone))
}

pub(super) fn adjtimex(task: &mut Task, settings: Address) -> Result<usize> {
    clock_adjtime(task, CLOCK_REALTIME as i32, settings)
}

pub(super) fn clock_adjtime(task: &mut Task, id: i32, settings: Address) -> Result<usize> {
    let mut timex = settings.read()?;
    let Clock::Host(id) = task.clock(id)? else { return Err(EOPNOTSUPP) };
    let state = fs::as_caller(&task.caller, None, || host::adjust(id, &mut timex))?;
    settings.write(&timex).map(|()| state)
}

pub(super) fn nanosleep(task: &mut Task, duration: Address, left: Address) -> Result<()> {
    clock_nanosleep(task, CLOCK_MONOTONIC as i32, 0, duration, left)
}

pub(super) fn clock_nanosleep(task: &mut Task, id: i32, flags: u32, time: Address, left: Address) -> Result<()> {
    let (clock, time) = (timer_clock(task, id)?, time.read::<Timespec>()?.to_ns()?);
    if id == CLOCK_THREAD_CPUTIME_ID as i32 {
        return Err(EOPNOTSUPP);
    }
    if flags & TIMER_ABSTIME != 0 {
        if clock.can_be_set() {
            time::wake_at_steps(&task.caller.thread)?;
        }
        return clock.sleep_until(&task.caller.thread, time).map_err(|_| ERESTARTNOHAND);
    }
    let clock = clock.for_durations();
    let end = *task.resumed_deadline.get_or_insert(clock.read()?.saturating_add(time));
    if time == 0 {
        // Programs sleep for no time to let others run.
        sched::yield_now(&task.caller.thread);
    }
    clock.sleep_until(&task.caller.thread, end).or_else(|_| {
        left.write_optional(&Timespec::from_ns(end.saturating_sub(clock.read()?)))?;
        Err(ERESTARTNOHAND)
    })
}

pub(super) fn times(task: &mut Task, times: Address) -> Result<u64> {
    task.caller.thread.collect_usage();
    times.write_optional(&[task.process.usage(), task.process.children_usage()].map(|usage| usage.clock_ticks()))?;
    Ok(sched::now() / CLOCK_TICK_NS)
}

pub(super) fn getrusage(task: &mut Task, who: i32, usage: Address) -> Result<()> {
    task.caller.thread.collect_usage();
    let used = match who {
        RUSAGE_CHILDREN => task.process.children_usage(),
        _ if who as u32 == RUSAGE_SELF => Usage { peak_kib: task.peak_kib(), ..task.process.usage() },
        _ if who as u32 == RUSAGE_THREAD => Usage { peak_kib: task.peak_kib(), ..Usage::of(&task.member) },
        _ => return Err(EINVAL),
    };
    usage.write(&used.to_rusage())
}
