//! Priority-inheritance futexes: locks whose word holds the owner's thread id.
//!
//! A lock goes straight to the waiter that came first. The owner does not take on its waiters' scheduling class.
//!
//! The kernel takes the id in the word for a host thread's, so it cannot keep such a lock for a guest. Guests wait in the
//! monitor's table wherever the word is. They can take a lock over from a process outside the pod, but not hand it to one.

use alloc::vec::Vec;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS};

use super::table::{self, BUCKETS, Entry, Line, Pair, Purpose};
use super::{Expiry, Key, Me, Word, host};
use crate::abi::errno::{EAGAIN, EDEADLK, EINVAL, EOPNOTSUPP, EPERM, ERESTARTNOINTR, ERESTARTSYS, ESRCH};
use crate::abi::{Pid, Result};
use crate::wait::Until;

/// A waker's news that the waiter owns the lock now. Any other is the id of an owner that has died.
const GRANTED: usize = 0;

/// How often a waiter looks whether an owner outside the pod has let go. Its unlock wakes only the kernel's waiters.
const RETRY_NS: u64 = 1_000_000;

/// Whom the id in a lock's word names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// A task that has not begun to exit.
    Task,
    /// A thread outside the pod.
    Outside,
    /// Nobody who could release it.
    Gone,
}

/// How many tasks are in a call that may wait for a lock. While there are none, an exit has nobody to tell.
static CONTENDERS: AtomicUsize = AtomicUsize::new(0);

fn contend<T>(call: impl FnOnce() -> T) -> T {
    CONTENDERS.fetch_add(1, SeqCst);
    let result = call();
    CONTENDERS.fetch_sub(1, SeqCst);
    result
}

fn owner_of(value: u32) -> Pid {
    (value & FUTEX_TID_MASK) as Pid
}

fn wants(entry: &Entry, key: Key) -> bool {
    entry.key == key && matches!(entry.purpose, Purpose::Own { .. })
}

/// Records who the waiters for `key` are waiting for.
fn name_owner(line: &mut Line, key: Key, new_owner: Pid) {
    for entry in line.iter_mut().filter(|entry| entry.key == key) {
        if let Purpose::Own { owner, .. } = &mut entry.purpose {
            *owner = new_owner;
        }
    }
}

/// Takes the lock for `tid` if it is free or `dead` has it. Otherwise marks it as contended, and returns its owner.
fn try_take(line: &mut Line, word: Word, tid: Pid, dead: Pid) -> Result<Option<Pid>> {
    let waiters = if line.iter().any(|entry| wants(entry, word.key)) { FUTEX_WAITERS } else { 0 };
    let old = word.update(|value| match owner_of(value) {
        0 => Some(value & FUTEX_OWNER_DIED | waiters | tid as u32),
        owner if owner == dead => Some(FUTEX_OWNER_DIED | waiters | tid as u32),
        owner => (owner != tid).then_some(value | FUTEX_WAITERS),
    })?;
    match owner_of(old) {
        owner if owner == 0 || owner == dead => name_owner(line, word.key, tid),
        owner if owner == tid => return Err(EDEADLK),
        owner => return Ok(Some(owner)),
    }
    Ok(None)
}

/// Takes a lock for `tid`. Without `until` it does not wait. `identify` says who has an id.
pub fn lock(me: &Me, tid: Pid, word: Word, until: Option<Expiry>, identify: impl Fn(Pid) -> Owner) -> Result<()> {
    contend(|| acquire(me, tid, word, until, 0, identify))
        .map_err(|error| if error == ERESTARTSYS { ERESTARTNOINTR } else { error })
}

fn acquire(
    me: &Me,
    tid: Pid,
    word: Word,
    until: Option<Expiry>,
    mut dead: Pid,
    identify: impl Fn(Pid) -> Owner,
) -> Result<()> {
    loop {
        let mut line = table::lock(word.key);
        let Some(owner) = try_take(&mut line, word, tid, dead)? else { return Ok(()) };
        me.join(line, word.key, Purpose::Own { tid, owner });
        // An owner that exits from here on finds the entry.
        let whose = identify(owner);
        let (owner_lives, is_outside) = (whose == Owner::Task, whose == Owner::Outside && word.is_on_host);
        let until = match until {
            Some(until) if owner_lives => until,
            _ if me.leave().is_none() => Expiry::Plain(Until::Done),
            Some(until) if is_outside => {
                until.block_for(&me.thread, RETRY_NS)?;
                continue;
            }
            _ if owner_lives || is_outside => return Err(EAGAIN),
            _ if owner_of(word.load()?) == owner => return Err(ESRCH.because("the lock's owner does not exist")),
            _ => continue,
        };
        match me.sleep(until)? {
            GRANTED => return Ok(()),
            owner => dead = owner as Pid,
        }
    }
}

/// Releases a lock that `tid` owns.
pub fn unlock(tid: Pid, word: Word) -> Result<()> {
    if owner_of(word.load()?) == tid && host::has_lock_waiter(word) {
        return Err(EOPNOTSUPP.because("a priority-inheritance lock cannot be handed to a process outside the pod"));
    }
    let mut line = table::lock(word.key);
    let heir = line.iter().find_map(|entry| match entry.purpose {
        Purpose::Own { tid, .. } if entry.key == word.key => Some(tid),
        _ => None,
    });
    let new = heir.map_or(0, |heir| heir as u32 | FUTEX_WAITERS);
    if owner_of(word.update(|value| (owner_of(value) == tid).then_some(new))?) != tid {
        return Err(EPERM.because("the caller does not own the lock"));
    }
    if let Some(heir) = heir {
        table::take(&mut line, 1, |entry| wants(entry, word.key), |entry| _ = entry.wake(GRANTED));
        name_owner(&mut line, word.key, heir);
    }
    Ok(())
}

/// A process outside the pod could neither move a guest to a lock, nor be moved by one.
fn refuse_on_host(word: Word) -> Result<()> {
    if word.is_on_host { Err(EOPNOTSUPP.because("no requeueing to a lock from a file or a segment")) } else { Ok(()) }
}

/// `FUTEX_WAIT_REQUEUE_PI`: waits on `word` to be moved to `target`, and then for that lock.
pub fn wait_then_lock(
    me: &Me,
    tid: Pid,
    (word, expected): (Word, u32),
    target: Word,
    until: Expiry,
    identify: impl Fn(Pid) -> Owner,
) -> Result<()> {
    if word.key == target.key {
        return Err(EINVAL.because("the two futexes are the same"));
    }
    refuse_on_host(word)?;
    contend(|| {
        let line = table::lock(word.key);
        if word.load()? != expected {
            return Err(EAGAIN);
        }
        me.join(line, word.key, Purpose::Requeue { tid, lock: target.key });
        match me.sleep(until)? {
            GRANTED => Ok(()),
            dead => acquire(me, tid, target, Some(until), dead as Pid, identify),
        }
    })
    .map_err(|error| if error == ERESTARTSYS { ERESTARTNOINTR } else { error })
}

/// `FUTEX_CMP_REQUEUE_PI`: gives the lock to the first waiter if it is free, and moves others to wait for it.
pub fn requeue_to_lock(from: Word, expected: u32, to: Word, [to_wake, to_move]: [i32; 2]) -> Result<usize> {
    if to_wake != 1 || to_move < 0 || from.key == to.key {
        return Err(EINVAL);
    }
    refuse_on_host(from)?;
    let mut lines = Pair::lock(from.key, to.key);
    if from.load()? != expected {
        return Err(EAGAIN);
    }
    let mut waiters = Vec::new();
    for entry in lines.first.iter().filter(|entry| entry.key == from.key).take(to_move as usize + 1) {
        match entry.purpose {
            Purpose::Requeue { tid, lock } if lock == to.key => waiters.push(tid),
            _ => return Err(EINVAL.because("a waiter does not expect this lock")),
        }
    }
    for &tid in &waiters {
        let owner = try_take(lines.second(), to, tid, 0)?;
        let mut first = None;
        table::take(&mut lines.first, 1, |entry| entry.key == from.key, |entry| first = Some(entry));
        match (first, owner) {
            (Some(entry), Some(owner)) => lines.requeue(entry, to.key, Purpose::Own { tid, owner }),
            (Some(entry), None) => _ = entry.wake(GRANTED),
            (None, _) => {}
        }
    }
    Ok(waiters.len())
}

/// Has those who wait for a lock of `tid`'s try again. Call it when the task no longer counts as living.
pub fn abandon(tid: Pid) {
    if CONTENDERS.load(SeqCst) == 0 {
        return;
    }
    let picks = |entry: &Entry| matches!(entry.purpose, Purpose::Own { owner, .. } if owner == tid);
    for index in 0..BUCKETS {
        let mut line = table::lock_bucket(index);
        if line.may_have_owners {
            table::take(&mut line, usize::MAX, picks, |entry| _ = entry.wake(tid as usize));
            line.may_have_owners = line.iter().any(|entry| matches!(entry.purpose, Purpose::Own { .. }));
        }
    }
}
