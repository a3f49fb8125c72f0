//! A timer that is read: timerfd_create(2).

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use linux_raw_sys::general::{O_NONBLOCK, TFD_TIMER_ABSTIME, TFD_TIMER_CANCEL_ON_SET};
use sinter_machine::sys::time::{self, TFD_IOC_SET_TICKS, TimerSetting};
use sinter_machine::{HostFd, Lock, Once};

use super::{Clock, IntervalTimer, OnExpiry, Setting};
use crate::abi::errno::{EAGAIN, ECANCELED, EINVAL, ENOTTY, ERESTARTNOINTR};
use crate::abi::{Address, Events, Result, Sink, Stat, Timespec};
use crate::file::{Description, File, Io, OpenFile, anonymous, successor};
use crate::fs::HostFile;
use crate::identity::Caller;
use crate::wait::{Until, WaitQueue};

#[derive(Default)]
struct Counter {
    clock_id: i32,
    unread: AtomicU64,
    /// The flags of the last `timerfd_settime`.
    flags: AtomicU32,
    is_cancelled: AtomicBool,
    queue: Arc<WaitQueue>,
}

impl OnExpiry for Counter {
    fn notify(&self, count: u64) -> Option<u64> {
        if self.unread.fetch_add(count, SeqCst) == 0 {
            self.queue.wake(Events::READABLE);
        }
        None
    }

    fn clock_was_set(&self) {
        if self.flags.load(SeqCst) & TFD_TIMER_CANCEL_ON_SET != 0 {
            self.is_cancelled.store(true, SeqCst);
            self.notify(1);
        }
    }
}

/// A timerfd.
pub struct TimerFd {
    timer: Arc<IntervalTimer<Counter>>,
    /// Held while the timer is set, read or handed over.
    turn: Lock<()>,
    successor: Once<OpenFile>,
}

fn from_host(setting: TimerSetting) -> Result<Setting> {
    let [interval, value] = setting.map(|[seconds, nanoseconds]| Timespec { seconds, nanoseconds }.to_ns());
    Ok(Setting { interval: interval?, value: value? })
}

/// Calls `own` for a timer of the monitor's, and `hosts` for any file that may be one of the kernel's.
fn with_timer<T>(
    open: &Description,
    own: impl FnOnce(&TimerFd) -> Result<T>,
    hosts: impl FnOnce(&HostFd) -> Result<T>,
) -> Result<T> {
    let turn = open.downcast::<TimerFd>().map(|timer| (timer, timer.turn.lock()));
    match open.file.host_fd() {
        Some(host) => hosts(host),
        None => own(turn.as_ref().ok_or(EINVAL)?.0),
    }
}

/// `timerfd_gettime`.
pub fn get_timer_file(open: &Description) -> Result<Setting> {
    with_timer(open, |own| Ok(own.timer.get()), |host| from_host(time::timer_setting(host)?))
}

/// `timerfd_settime`. Returns the old setting.
pub fn set_timer_file(open: &Description, new: Setting, flags: u32) -> Result<Setting> {
    let reset = |counter: &Counter| {
        counter.unread.store(0, SeqCst);
        counter.is_cancelled.store(false, SeqCst);
        counter.flags.store(flags, SeqCst);
    };
    with_timer(
        open,
        |own| own.timer.set(new, flags & TFD_TIMER_ABSTIME != 0, reset),
        |host| from_host(time::set_timer(host, flags, new.to_timespecs())?),
    )
}

impl TimerFd {
    /// A timer that is not set.
    pub fn new(clock: Clock, clock_id: i32) -> Self {
        let timer = IntervalTimer::new(clock, Counter { clock_id, ..Counter::default() });
        Self { timer, turn: Lock::default(), successor: Once::new() }
    }

    /// The expirations since the last read, if there are any.
    fn take(&self) -> Option<Result<u64>> {
        let _turn = self.turn.lock();
        if self.successor.get().is_some() {
            return Some(Err(ERESTARTNOINTR));
        }
        self.timer.catch_up();
        Some(self.timer.notifier.unread.swap(0, SeqCst)).filter(|&count| count != 0).map(Ok)
    }

    /// Sets a timer of the kernel's as this one is, and stops this one.
    fn pass_to(&self, host: &HostFd) -> Result<()> {
        let (counter, state) = (&self.timer.notifier, self.timer.export());
        let passed = time::set_timer(host, counter.flags.load(SeqCst), self.timer.to_repeat(&state).to_timespecs());
        let unread = counter.unread.load(SeqCst);
        let passed = passed.and_then(|_| if unread == 0 { Ok(()) } else { time::set_ticks(host, unread) });
        passed.inspect_err(|_| self.timer.import(state))
    }
}

impl File for TimerFd {
    fn read(&self, io: Io, sink: &mut Sink) -> Result<usize> {
        if let Some(successor) = self.successor.get() {
            return successor.file.read(io, sink);
        }
        if sink.remaining() < 8 {
            return Err(EINVAL.because("a timerfd is read eight bytes at a time"));
        }
        let count = match self.take() {
            Some(count) => count,
            None if io.nonblocking => return Err(EAGAIN),
            None => self.timer.notifier.queue.wait(&io.caller.thread, Events::IN, Until::Signal, || self.take())?,
        }?;
        self.timer.resume();
        if self.timer.notifier.is_cancelled.swap(false, SeqCst) {
            Err(ECANCELED)
        } else {
            sink.put(&count.to_ne_bytes())
        }
    }

    fn seek(&self, _offset: i64, _whence: u32) -> Result<u64> {
        Ok(0)
    }

    fn readiness(&self, wanted: Events) -> Events {
        if let Some(successor) = self.successor.get() {
            return successor.file.readiness(wanted);
        }
        self.timer.catch_up();
        if self.timer.notifier.unread.load(SeqCst) == 0 { Events::empty() } else { Events::IN }
    }

    fn wait_queue(&self) -> Option<&WaitQueue> {
        Some(&self.timer.notifier.queue)
    }

    fn stat(&self) -> Result<Stat> {
        Ok(anonymous::stat())
    }

    fn details(&self) -> String {
        self.timer.catch_up();
        let (Counter { clock_id, unread, flags, .. }, setting) = (&self.timer.notifier, self.timer.get());
        let (ticks, flags) = (unread.load(SeqCst), flags.load(SeqCst));
        let [value, interval] = [setting.value, setting.interval].map(|ns| {
            let Timespec { seconds, nanoseconds } = Timespec::from_ns(ns);
            format!("({seconds}, {nanoseconds})")
        });
        format!(
            "clockid: {clock_id}\nticks: {ticks}\nsettime flags: 0{flags:o}\nit_value: {value}\nit_interval: {interval}\n"
        )
    }

    fn link_text(&self) -> Vec<u8> {
        anonymous::link_text("timerfd")
    }

    fn ioctl(&self, _caller: &Caller, request: u32, argument: Address) -> Result<usize> {
        if request != TFD_IOC_SET_TICKS {
            return Err(ENOTTY);
        }
        let count = Some(argument.read()?).filter(|&count| count != 0).ok_or(EINVAL)?;
        if let Some(host) = self.host_fd() {
            return time::set_ticks(host, count).map(|()| 0);
        }
        self.timer.notifier.unread.store(count, SeqCst);
        self.timer.notifier.queue.wake(Events::READABLE);
        Ok(0)
    }

    fn set_status_flags(&self, caller: &Caller, flags: u32) -> Result<()> {
        self.successor.get().map_or(Ok(()), |successor| successor.file.set_status_flags(caller, flags))
    }

    fn host_fd(&self) -> Option<&HostFd> {
        self.successor.get()?.file.host_fd()
    }

    fn become_kernels(&self, flags: u32) -> Result<()> {
        let turn = self.turn.lock();
        if self.successor.get().is_none() {
            let host = time::open_timer(self.timer.notifier.clock_id as u32, flags & O_NONBLOCK)?;
            self.pass_to(&host)?;
            let successor = self.successor.get_or_init(|| Description::open(HostFile::new(host), flags));
            drop(turn);
            successor::follow(successor, &self.timer.notifier.queue);
        }
        Ok(())
    }
}
