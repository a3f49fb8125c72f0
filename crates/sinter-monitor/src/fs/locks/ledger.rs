//! The guests' record locks, and who waits for which. The host decides who gets a lock, but it knows neither the
//! holders' pids nor their deadlocks.
//!
//! `LEDGER` is taken last.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec;
use alloc::vec::Vec;

use linux_raw_sys::general::{F_UNLCK, F_WRLCK, SEEK_SET, flock};
use serde::{Deserialize, Serialize};
use sinter_machine::Lock;

use crate::abi::errno::{EDEADLK, EINVAL, EOVERFLOW};
use crate::abi::{Pid, Result};

/// A file's device and inode numbers.
pub(super) type Inode = (u64, u64);
/// Names the descriptor table that owns locks.
pub(super) type Owner = usize;
/// Names the locks of one owner on one file.
pub(super) type Key = (Inode, Owner);

/// Bytes of a file, and how they are locked.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Range {
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub kind: u32,
    first: i64,
    /// `i64::MAX` stands for the end of the file, wherever that will be.
    last: i64,
}

impl Range {
    /// Unlocks a whole file.
    pub const RELEASE: Self = Self { kind: F_UNLCK, first: 0, last: i64::MAX };

    /// What `lock` asks for, if its start counts from `origin`. As Linux's `flock_to_posix_lock`.
    pub fn new(lock: &flock, origin: i64) -> Result<Self> {
        let start = origin.checked_add(lock.l_start).ok_or(EOVERFLOW)?;
        let (first, last) = match lock.l_len {
            _ if start < 0 => return Err(EINVAL),
            0 => (start, i64::MAX),
            length @ 1.. => (start, start.checked_add(length - 1).ok_or(EOVERFLOW)?),
            length => (start + length, start - 1),
        };
        let kind = lock.l_type as u32;
        if first < 0 || kind > F_UNLCK { Err(EINVAL) } else { Ok(Self { kind, first, last }) }
    }

    pub fn to_flock(self, l_pid: Pid) -> flock {
        let l_len = if self.last == i64::MAX { 0 } else { self.last - self.first + 1 };
        flock { l_type: self.kind as i16, l_whence: SEEK_SET as i16, l_start: self.first, l_len, l_pid }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let kinds = [self.kind, other.kind];
        self.first <= other.last && other.first <= self.last && kinds.contains(&F_WRLCK) && !kinds.contains(&F_UNLCK)
    }
}

/// Puts `new` in the place of what it covers. The ranges stay in order, and neighbours of one kind are joined.
fn apply(ranges: &mut Vec<Range>, mut new: Range) {
    let start = ranges.partition_point(|old| old.last < new.first - 1);
    let end = ranges.partition_point(|old| old.first - 1 <= new.last);
    let (mut before, mut after) = (None, None);
    for &old in &ranges[start..end] {
        if old.kind == new.kind {
            (new.first, new.last) = (new.first.min(old.first), new.last.max(old.last));
        } else {
            before = before.or((old.first < new.first).then(|| Range { last: new.first - 1, ..old }));
            after = after.or((old.last > new.last).then(|| Range { first: new.last + 1, ..old }));
        }
    }
    ranges.splice(start..end, [before, (new.kind != F_UNLCK).then_some(new), after].into_iter().flatten());
}

struct Ledger {
    /// No list is empty.
    held: BTreeMap<Key, (Pid, Vec<Range>)>,
    /// By the owner, and the address of the thread that waits.
    waits: BTreeMap<(Owner, usize), (Inode, Range)>,
}

static LEDGER: Lock<Ledger> = Lock::new(Ledger { held: BTreeMap::new(), waits: BTreeMap::new() });

impl Ledger {
    /// For each owner but `asker` that has one, the first lock that `picks`.
    fn others(&self, (inode, asker): Key, picks: impl Fn(&Range) -> bool) -> impl Iterator<Item = (Owner, flock)> {
        let holders = self.held.range((inode, 0)..=(inode, Owner::MAX)).filter(move |((_, owner), _)| *owner != asker);
        holders.filter_map(move |(&(_, owner), (pid, ranges))| {
            Some((owner, ranges.iter().find(|range| picks(range))?.to_flock(*pid)))
        })
    }

    /// Whether `asker` would come to wait for itself. Every lock in a waiter's way counts, and not only the first as on
    /// Linux, so a cycle closes only when a wait begins.
    fn would_deadlock(&self, (inode, asker): Key, wanted: Range) -> bool {
        let (mut seen, mut left) = (BTreeSet::new(), vec![(inode, asker, wanted)]);
        while let Some((inode, waiter, wanted)) = left.pop() {
            for (owner, _) in self.others((inode, waiter), |range| range.conflicts_with(&wanted)) {
                if owner == asker {
                    return true;
                }
                if seen.insert(owner) {
                    let waits = self.waits.range((owner, 0)..=(owner, usize::MAX));
                    left.extend(waits.map(|(_, &(inode, wanted))| (inode, owner, wanted)));
                }
            }
        }
        false
    }
}

/// Notes what the host has granted or released.
pub(super) fn record(key: Key, pid: Pid, range: Range) {
    let mut ledger = LEDGER.lock();
    let (_, ranges) = ledger.held.entry(key).or_insert((pid, Vec::new()));
    apply(ranges, range);
    if ranges.is_empty() {
        ledger.held.remove(&key);
    }
}

/// An owner's locks on a file.
pub(super) fn held(key: Key) -> Vec<Range> {
    LEDGER.lock().held.get(&key).map_or_else(Vec::new, |(_, ranges)| ranges.clone())
}

/// A lock of another owner's that stands in the way of `wanted`.
pub(super) fn conflict(key: Key, wanted: Range) -> Option<flock> {
    LEDGER.lock().others(key, |range| range.conflicts_with(&wanted)).next().map(|(_, lock)| lock)
}

/// The process of another owner that has exactly this lock.
pub(super) fn holder_of(key: Key, lock: Range) -> Option<Pid> {
    LEDGER.lock().others(key, |range| *range == lock).next().map(|(_, lock)| lock.l_pid)
}

/// Calls `wait` for the thread at the address `thread`, unless waiting for `wanted` would be a deadlock.
pub(super) fn wait_for(
    key @ (inode, owner): Key,
    wanted: Range,
    thread: usize,
    wait: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut ledger = LEDGER.lock();
    if ledger.would_deadlock(key, wanted) {
        return Err(EDEADLK);
    }
    ledger.waits.insert((owner, thread), (inode, wanted));
    drop(ledger);
    let outcome = wait();
    LEDGER.lock().waits.remove(&(owner, thread));
    outcome
}
