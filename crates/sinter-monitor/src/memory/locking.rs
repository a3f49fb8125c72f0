//! Locked pages, and `RLIMIT_MEMLOCK`: mlock(2).
//!
//! The host would count a whole space against one limit. So the monitor counts each guest's pages, and locks them with
//! the pod's own rights.

use core::ops::Range;

use linux_raw_sys::general::{CAP_IPC_LOCK, MLOCK_ONFAULT, RLIMIT_MEMLOCK};
use sinter_machine::sys::{limits, memory as host};

use super::map::{Map, overlap};
use super::{Label, Memory};
use crate::abi::errno::{EAGAIN, ENOMEM, EPERM};
use crate::abi::{Errno, Result};
use crate::identity::{self, Caller, UNLIMITED};

const EXCEEDED: &str = "the process has reached RLIMIT_MEMLOCK";

/// How many bytes the caller may have locked.
fn allowance(caller: &Caller) -> u64 {
    if caller.credentials.has(CAP_IPC_LOCK) { UNLIMITED } else { caller.limits.soft(RLIMIT_MEMLOCK) }
}

/// `EPERM` unless the caller may lock anything at all.
pub fn check_may_lock(caller: &Caller) -> Result<()> {
    if allowance(caller) == 0 { Err(EPERM.because("RLIMIT_MEMLOCK is 0")) } else { Ok(()) }
}

impl Map {
    fn locked_in(&self, range: &Range<usize>) -> usize {
        self.locked.overlapping(range).map(|locked| overlap(locked, range).len()).sum()
    }

    pub(super) fn locked_bytes(&self) -> usize {
        self.locked.iter().map(Range::len).sum::<usize>() - self.locked_in(&self.stack.unused())
    }
}

impl Memory {
    /// Makes a call in which the host must apply a limit, because it counts that resource for each user. The space has
    /// the caller's limit meanwhile, and none of its guests can lock memory or fork.
    pub fn with_host_limit<T>(&self, caller: &Caller, resource: u32, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = self.layout.turn.lock();
        let [soft, hard] = limits::get(0, resource)?;
        limits::set(resource, [caller.limits.soft(resource).min(hard), hard])?;
        let outcome = call();
        limits::set(resource, [soft, hard]).and(outcome)
    }

    fn check_allowance(&self, caller: &Caller, errno: Errno, added: impl FnOnce(&Map) -> usize) -> Result<()> {
        let (limit, map) = (allowance(caller), self.map.lock());
        let fits = limit == UNLIMITED
            || match added(&map) {
                0 => true,
                added => map.locked_bytes().saturating_add(added) as u64 <= limit,
            };
        if fits { Ok(()) } else { Err(errno.because(EXCEEDED)) }
    }

    /// Checks that a new mapping of `length` bytes fits the limit, if it asks to be locked or all new ones are.
    pub fn check_new_lock(&self, caller: &Caller, length: usize, asks: bool) -> Result<()> {
        self.check_allowance(caller, EAGAIN, |map| if asks || map.defaults.locks.is_some() { length } else { 0 })
    }

    /// Checks that the mapping at `address` may gain `added` bytes, if it is locked.
    pub fn check_longer_lock(&self, caller: &Caller, address: usize, added: usize) -> Result<()> {
        self.check_allowance(caller, EAGAIN, |map| if map.locked.contains(&address) { added } else { 0 })
    }

    /// Marks a mapped range as locked, and touches none of it. It is a host call.
    fn mark_locked(&self, run: Range<usize>) -> Result<()> {
        identity::assume_pod()?;
        host::lock(run.clone(), MLOCK_ONFAULT)
            .map_err(|errno| errno.because("the guests of one space have reached the pod's own RLIMIT_MEMLOCK"))?;
        self.map.lock().locked.insert(run);
        Ok(())
    }

    /// Locks a mapped range. As in `mmap` and `mlockall`, pages that cannot be brought in are no error. It is a host call.
    pub fn lock_what_can_be_filled(&self, run: Range<usize>, flags: u32) -> Result<()> {
        self.mark_locked(run.clone())?;
        let _ = host::lock(run, flags);
        Ok(())
    }

    /// `mlock2`.
    pub fn lock(&self, caller: &Caller, range: Range<usize>, flags: u32) -> Result<()> {
        check_may_lock(caller)?;
        if self.region_at(range.start).is_some_and(|(_, region)| region.label == Label::Stack) {
            self.note_stack_use(range.start);
        }
        self.check_allowance(caller, ENOMEM, |map| range.len() - map.locked_in(&range))?;
        self.note_uncopied();
        self.each_run(range, |run| self.mark_locked(run.clone()).and_then(|()| host::lock(run, flags)))
    }

    /// `munlock`.
    pub fn unlock(&self, range: Range<usize>) -> Result<()> {
        self.each_run(range, |run| host::unlock(run.clone()).map(|()| self.map.lock().locked.remove(run)))
    }

    /// Locks every mapping, with `mlock2`'s flags.
    pub fn lock_all(&self, caller: &Caller, flags: u32) -> Result<()> {
        self.measure_stack();
        self.check_allowance(caller, ENOMEM, |map| map.size() - map.locked_bytes())?;
        let unused = self.map.lock().stack.unused();
        for (mut range, region) in self.regions() {
            if region.label == Label::Stack && range.start < unused.end {
                let spare = range.start..range.end.min(unused.end);
                range.start = spare.end;
                // The host counts all of it at once, so only a guest with no limit has its stack locked as it grows.
                if allowance(caller) == UNLIMITED {
                    let _ = self.each_run(spare, |run| self.mark_locked(run));
                }
            }
            if !range.is_empty() {
                self.each_run(range, |run| self.lock_what_can_be_filled(run, flags))?;
            }
        }
        Ok(())
    }

    /// `munlockall`.
    pub fn unlock_all(&self) -> Result<()> {
        self.lock_new(None);
        let locked = self.map.lock().locked.clone();
        locked.into_iter().try_for_each(|range| self.unlock(range))
    }
}
