//! alarm(2), setitimer(2), timer_create(2) and timerfd_create(2).

use alloc::sync::Arc;

use linux_raw_sys::general::{
    CLOCK_BOOTTIME, CLOCK_BOOTTIME_ALARM, CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_REALTIME_ALARM, ITIMER_REAL,
    SIGEV_NONE, SIGEV_SIGNAL, SIGEV_THREAD, SIGEV_THREAD_ID, TFD_TIMER_ABSTIME, TFD_TIMER_CANCEL_ON_SET, TIMER_ABSTIME,
};
use zerocopy::{FromBytes, IntoBytes};

use super::clock::timer_clock;
use super::pipe::install_anonymous;
use crate::abi::errno::EINVAL;
use crate::abi::{Address, Fd, NS_PER_SECOND, Pid, Result, Timespec, Timeval};
use crate::process::{Event, Notification, Task};
use crate::signal::Signal;
use crate::time::{Setting, TimerFd, get_timer_file, set_timer_file};

/// `struct sigevent`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct SigEvent {
    value: u64,
    signal: i32,
    how: u32,
    tid: Pid,
    unused: [u32; 11],
}

fn read_setting(address: Address) -> Result<Setting> {
    let [interval, value] = address.read::<[Timespec; 2]>()?;
    Ok(Setting { interval: interval.to_ns()?, value: value.to_ns()? })
}

/// A timer that is set never reads as zero.
fn as_timevals(Setting { interval, value }: Setting) -> [Timeval; 2] {
    [interval, if value == 0 { 0 } else { value.max(1000) }].map(Timeval::from_ns)
}

pub(super) fn alarm(task: &mut Task, seconds: u32) -> Result<u64> {
    let setting = Setting { interval: 0, value: u64::from(seconds) * NS_PER_SECOND };
    let left = task.process.alarm(ITIMER_REAL)?.set(setting, false, |_| {})?.value;
    Ok(((left + NS_PER_SECOND / 2) / NS_PER_SECOND).max((left != 0).into()))
}

pub(super) fn getitimer(task: &mut Task, which: u32, setting: Address) -> Result<()> {
    setting.write(&as_timevals(task.process.alarm(which)?.get()))
}

pub(super) fn setitimer(task: &mut Task, which: u32, new: Address, old: Address) -> Result<()> {
    let [interval, value] = new.read_optional::<[Timeval; 2]>()?.unwrap_or_default();
    let mut new = Setting { interval: interval.to_ns()?, value: value.to_ns()? };
    if new.value == 0 && which == ITIMER_REAL {
        new.interval = 0;
    }
    old.write_optional(&as_timevals(task.process.alarm(which)?.set(new, false, |_| {})?))
}

fn read_event(task: &Task, event: Address) -> Result<Event> {
    let Some(SigEvent { value, signal, how, tid, .. }) = event.read_optional()? else {
        return Ok(Event { signal: Some(Signal::SIGALRM), thread: None, value: None });
    };
    let thread = match how {
        SIGEV_NONE => return Ok(Event { signal: None, thread: None, value: None }),
        SIGEV_SIGNAL | SIGEV_THREAD => None,
        SIGEV_THREAD_ID => {
            let own =
                task.process.pid_namespace.member(tid).ok().filter(|member| member.process.pid == task.caller.pid);
            Some(Arc::downgrade(&own.ok_or(EINVAL)?))
        }
        _ => return Err(EINVAL),
    };
    Ok(Event { signal: Some(Signal::new(signal)?), thread, value: Some(value) })
}

pub(super) fn timer_create(task: &mut Task, clock: i32, event: Address, id: Address) -> Result<()> {
    let created = task.process.create_timer(timer_clock(task, clock)?, read_event(task, event)?)?;
    id.write(&created).or_else(|fault| task.process.delete_timer(created).and(Err(fault)))
}

pub(super) fn timer_settime(task: &mut Task, id: i32, flags: u32, new: Address, old: Address) -> Result<()> {
    let new = Some(read_setting(new.non_null().ok_or(EINVAL)?)?).filter(|new| new.value != 0).unwrap_or_default();
    old.write_optional(
        &task.process.timer(id)?.set(new, flags & TIMER_ABSTIME != 0, Notification::reset)?.to_timespecs(),
    )
}

pub(super) fn timer_gettime(task: &mut Task, id: i32, setting: Address) -> Result<()> {
    setting.write(&task.process.timer(id)?.get().to_timespecs())
}

pub(super) fn timer_getoverrun(task: &mut Task, id: i32) -> Result<i32> {
    Ok(task.process.timer(id)?.notifier.overruns())
}

pub(super) fn timer_delete(task: &mut Task, id: i32) -> Result<()> {
    task.process.delete_timer(id)
}

pub(super) fn timerfd_create(task: &mut Task, clock: i32, flags: u32) -> Result<Fd> {
    match clock as u32 {
        CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_REALTIME_ALARM | CLOCK_BOOTTIME_ALARM => {
            install_anonymous(task, TimerFd::new(timer_clock(task, clock)?, clock), flags)
        }
        _ => Err(EINVAL),
    }
}

pub(super) fn timerfd_settime(task: &mut Task, fd: Fd, flags: u32, new: Address, old: Address) -> Result<()> {
    let new = read_setting(new)?;
    if flags & !(TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET) != 0 {
        return Err(EINVAL.because("unknown flags"));
    }
    old.write_optional(&set_timer_file(&*task.files.get(fd)?, new, flags)?.to_timespecs())
}

pub(super) fn timerfd_gettime(task: &mut Task, fd: Fd, setting: Address) -> Result<()> {
    setting.write(&get_timer_file(&*task.files.get(fd)?)?.to_timespecs())
}
