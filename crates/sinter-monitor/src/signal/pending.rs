//! Signals that have been sent and not yet taken.

use alloc::collections::VecDeque;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{SI_TIMER, SI_USER};
use sinter_machine::Lock;

use super::{SigInfo, SigSet};
use crate::abi::Result;
use crate::abi::errno::EAGAIN;

/// No queue is longer, whatever `RLIMIT_SIGPENDING` says.
const MAX_QUEUED: u64 = 1 << 16;

/// The signals of a process, or of one thread.
#[derive(Default)]
pub(super) struct Pending {
    queue: Lock<VecDeque<SigInfo>>,
    /// Which signals the queue has. Written under its lock.
    set: AtomicU64,
}

impl Pending {
    #[inline]
    pub(super) fn set(&self) -> SigSet {
        SigSet(self.set.load(SeqCst))
    }

    /// Adds a signal. As in Linux, a full queue refuses only real-time signals that `kill` did not send.
    pub(super) fn push(&self, info: SigInfo, limit: u64) -> Result<()> {
        let (signal, mut queue) = (info.signal(), self.queue.lock());
        let full = queue.len() as u64 >= limit.min(MAX_QUEUED);
        if full && signal.is_real_time() && info.code != SI_USER as i32 {
            return Err(EAGAIN.because("the process has reached RLIMIT_SIGPENDING"));
        }
        if !self.set().contains(signal) || ((signal.is_real_time() || info.code == SI_TIMER) && !full) {
            queue.push_back(info);
            self.set.fetch_or(SigSet::from(signal).0, SeqCst);
        }
        Ok(())
    }

    /// Takes the first of the lowest signal in `wanted`, a fault before any other.
    pub(super) fn pop(&self, wanted: SigSet) -> Option<SigInfo> {
        let mut queue = self.queue.lock();
        let ready = self.set() & wanted;
        let signal = (ready & SigSet::SYNCHRONOUS).first().or(ready.first())?;
        let index = queue.iter().position(|info| info.signal() == signal)?;
        let info = queue.remove(index)?;
        if !queue.range(index..).any(|info| info.signal() == signal) {
            self.set.fetch_and(!SigSet::from(signal).0, SeqCst);
        }
        Some(info)
    }

    pub(super) fn discard(&self, unwanted: SigSet) {
        if !(self.set() & unwanted).is_empty() {
            let mut queue = self.queue.lock();
            queue.retain(|info| !unwanted.contains(info.signal()));
            self.set.fetch_and(!unwanted.0, SeqCst);
        }
    }

    /// Drops the signals that `matches`.
    pub(super) fn withdraw(&self, matches: impl Fn(&SigInfo) -> bool) {
        let mut queue = self.queue.lock();
        queue.retain(|info| !matches(info));
        self.set.store(queue.iter().fold(SigSet::EMPTY, |set, info| set | info.signal().into()).0, SeqCst);
    }

    /// Calls `change` on the first signal that `matches`, and says whether there was one.
    pub(super) fn amend(&self, matches: impl Fn(&SigInfo) -> bool, change: impl FnOnce(&mut SigInfo)) -> bool {
        self.queue.lock().iter_mut().find(|info| matches(info)).map(change).is_some()
    }
}
