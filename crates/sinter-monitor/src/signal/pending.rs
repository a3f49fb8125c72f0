//! Signals that have been sent and not yet taken.

use alloc::collections::BTreeMap;
use alloc::sync::Weak;
use alloc::vec::Vec;
use core::ops::RangeInclusive;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{SI_TIMER, SI_USER};
use sinter_machine::{Lock, heap};

use super::{SigInfo, SigSet, Signal};
use crate::abi::Result;
use crate::abi::errno::EAGAIN;

/// No queue is longer, whatever `RLIMIT_SIGPENDING` says.
const MAX_QUEUED: u64 = 1 << 16;

/// Keeps POSIX timers. One that expires while its signal is still pending is suspended until that leaves the queue.
pub trait TimerOwner: Send + Sync {
    /// The signal of a suspended timer has left its queue. This adds the overruns since. No signal lock is held.
    fn resume_timer(&self, info: &mut SigInfo);
}

/// A signal in a queue, or on its way out of one.
#[must_use = "a suspended timer must be resumed"]
pub(super) struct Queued {
    pub(super) info: SigInfo,
    suspended: Option<Weak<dyn TimerOwner>>,
}

/// A signal's index, and the order in which it came.
type Key = (usize, u64);

#[derive(Default)]
struct Queue {
    entries: BTreeMap<Key, Queued>,
    /// Where the signal of each timer is, by the timer's id.
    timers: BTreeMap<i32, Key>,
    arrivals: u64,
}

/// The signals of a process, or of one thread.
#[derive(Default)]
pub(super) struct Pending {
    queue: Lock<Queue>,
    /// Which signals the queue has. Written under its lock.
    set: AtomicU64,
}

fn keys_of(signal: Signal) -> RangeInclusive<Key> {
    (signal.index(), 0)..=(signal.index(), u64::MAX)
}

impl Queued {
    /// The details of a signal that has left its queue. No signal lock may be held.
    pub(super) fn finish(mut self) -> SigInfo {
        self.suspended.and_then(|owner| owner.upgrade()).inspect(|owner| owner.resume_timer(&mut self.info));
        self.info
    }
}

impl Pending {
    #[inline]
    pub(super) fn set(&self) -> SigSet {
        SigSet(self.set.load(SeqCst))
    }

    /// Adds a signal. As in Linux, a full queue refuses only real-time signals that `kill` did not send.
    pub(super) fn push(&self, info: SigInfo, limit: u64) -> Result<()> {
        let (signal, mut queue) = (info.signal(), self.queue.lock());
        // A timer has at most one signal, which is part of what it costs.
        let lacks_memory = || signal.is_real_time() && info.timer_id().is_none() && heap::check_room(0).is_err();
        let full = queue.entries.len() as u64 >= limit.min(MAX_QUEUED) || lacks_memory();
        if full && signal.is_real_time() && info.code != SI_USER as i32 {
            return Err(EAGAIN.because("the process has reached RLIMIT_SIGPENDING, or the monitor its memory"));
        }
        if !self.set().contains(signal) || ((signal.is_real_time() || info.code == SI_TIMER) && !full) {
            queue.arrivals += 1;
            let key = (signal.index(), queue.arrivals);
            queue.entries.insert(key, Queued { info, suspended: None });
            if let Some(id) = info.timer_id() {
                queue.timers.entry(id).or_insert(key);
            }
            self.set.fetch_or(SigSet::from(signal).0, SeqCst);
        }
        Ok(())
    }

    fn remove(&self, queue: &mut Queue, key: Key) -> Option<Queued> {
        let queued = queue.entries.remove(&key)?;
        if let Some(id) = queued.info.timer_id().filter(|id| queue.timers.get(id) == Some(&key)) {
            queue.timers.remove(&id);
        }
        if queue.entries.range(keys_of(queued.info.signal())).next().is_none() {
            self.set.fetch_and(!SigSet::from(queued.info.signal()).0, SeqCst);
        }
        Some(queued)
    }

    /// Takes the first of the lowest signal in `wanted`, a fault before any other.
    pub(super) fn pop(&self, wanted: SigSet) -> Option<Queued> {
        let ready = self.set() & wanted;
        let signal = (ready & SigSet::SYNCHRONOUS).first().or(ready.first())?;
        let mut queue = self.queue.lock();
        let key = *queue.entries.range(keys_of(signal)).next()?.0;
        self.remove(&mut queue, key)
    }

    /// Drops signals. Those of suspended timers go to `unfinished`.
    pub(super) fn discard(&self, unwanted: SigSet, unfinished: &mut Vec<Queued>) {
        unfinished.extend(core::iter::from_fn(|| self.pop(unwanted)).filter(|queued| queued.suspended.is_some()));
    }

    /// Drops the signal of a timer that has been changed.
    pub(super) fn withdraw(&self, timer: i32) {
        let mut queue = self.queue.lock();
        let _withdrawn = queue.timers.get(&timer).copied().and_then(|key| self.remove(&mut queue, key));
    }

    pub(super) fn has_timer(&self, timer: i32) -> bool {
        self.queue.lock().timers.contains_key(&timer)
    }

    /// If the timer's signal is pending, calls `change` on it and has `owner` told when it leaves. Says whether it is.
    pub(super) fn suspend(&self, timer: i32, owner: Weak<dyn TimerOwner>, change: impl FnOnce(&mut SigInfo)) -> bool {
        let Queue { entries, timers, .. } = &mut *self.queue.lock();
        let Some(queued) = timers.get(&timer).and_then(|key| entries.get_mut(key)) else { return false };
        queued.suspended = Some(owner);
        change(&mut queued.info);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(number: i32, code: i32, id: u64) -> SigInfo {
        SigInfo::new(Signal::new(number).unwrap(), code, [id, 0, 0, 0])
    }

    fn filled(signals: &[SigInfo]) -> Pending {
        let pending = Pending::default();
        signals.iter().for_each(|info| pending.push(*info, u64::MAX).unwrap());
        pending
    }

    fn drain(pending: &Pending) -> Vec<u64> {
        core::iter::from_fn(|| pending.pop(!SigSet::EMPTY)).map(|queued| queued.finish().fields[0]).collect()
    }

    #[test]
    fn faults_come_first_and_only_real_time_signals_queue_up() {
        let sent = [(41, 0), (40, 1), (2, 2), (40, 3), (2, 4), (11, 5)];
        let pending = filled(&sent.map(|(number, id)| numbered(number, 0, id)));
        assert_eq!(drain(&pending), [5, 2, 1, 3, 0]);
        assert!(pending.set().is_empty());
    }

    #[test]
    fn a_withdrawn_timer_leaves_the_others() {
        let pending = filled(&[7, 8, 9].map(|id| numbered(14, SI_TIMER, id)));
        pending.withdraw(8);
        assert_eq!([7, 8].map(|id| pending.has_timer(id)), [true, false]);
        assert_eq!(drain(&pending), [7, 9]);
        assert!(!pending.has_timer(7));
    }

    #[test]
    fn a_full_queue_refuses_only_what_sigqueue_sends() {
        let pending = filled(&[numbered(40, -1, 0)]);
        assert_eq!(pending.push(numbered(40, -1, 1), 1), Err(EAGAIN));
        assert_eq!(pending.push(numbered(41, 0, 2), 1), Ok(()));
        assert_eq!(drain(&pending), [0, 2]);
    }
}
