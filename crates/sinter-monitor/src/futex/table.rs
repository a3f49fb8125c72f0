//! The hash table of waiters.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use sinter_machine::{Guard, Lock};

use super::{Expiry, Key, Me};
use crate::abi::{Pid, Result};
use crate::sched::Thread;

const INDEX_BITS: u32 = 8;
pub(super) const BUCKETS: usize = 1 << INDEX_BITS;
/// Stands for the bucket of a waiter that is in none.
const NOWHERE: usize = usize::MAX;

/// A task's part in its waits.
pub struct Waiter {
    pub(super) thread: Arc<Thread>,
    /// Where its entry is. Written under that bucket's lock.
    bucket: AtomicUsize,
    /// What its last waker had to say.
    news: AtomicUsize,
    /// Its entry's ticket. Used under that bucket's lock.
    ticket: AtomicUsize,
    /// Whether its thread is woken when the time of day is set.
    pub follows_clock: AtomicBool,
}

/// What an entry waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A wake-up with any of these bits.
    Wake(u32),
    /// To become the owner of a lock.
    Own { tid: Pid, owner: Pid },
    /// To be moved to the lock with this key.
    Requeue { tid: Pid, lock: Key },
}

pub(super) struct Entry {
    pub(super) key: Key,
    pub(super) purpose: Purpose,
    waiter: Me,
}

/// Entries in the order in which they came.
pub(super) struct Line {
    entries: VecDeque<Entry>,
    /// The last entry's ticket. Tickets ascend, so a waiter finds its entry by bisection.
    issued: usize,
    /// Whether any entry may be waiting to own a lock. An exit looks only at such lines.
    pub(super) may_have_owners: bool,
    /// The last two that were woken. They are likely to wait here again, and then need no new reference counted.
    regulars: [Option<Me>; 2],
}

impl Line {
    /// Keeps the reference of a waiter that has been woken.
    #[inline]
    pub(super) fn remember(&mut self, waiter: Me) {
        if let Some(earlier) = self.regulars[0].replace(waiter) {
            self.regulars[1] = Some(earlier);
        }
    }

    #[inline]
    fn push(&mut self, entry: Entry) {
        self.issued += 1;
        self.may_have_owners |= matches!(entry.purpose, Purpose::Own { .. });
        entry.waiter.ticket.store(self.issued, Relaxed);
        self.entries.push_back(entry);
    }

    #[inline]
    fn reference_to(&mut self, waiter: &Me) -> Me {
        let kept = self.regulars.iter_mut().find_map(|regular| regular.take_if(|it| Arc::ptr_eq(it, waiter)));
        kept.unwrap_or_else(|| waiter.clone())
    }
}

impl Deref for Line {
    type Target = VecDeque<Entry>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl DerefMut for Line {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entries
    }
}

#[repr(align(64))]
struct Bucket(Lock<Line>);

static TABLE: [Bucket; BUCKETS] = [const {
    Bucket(Lock::new(Line { entries: VecDeque::new(), issued: 0, may_have_owners: false, regulars: [None, None] }))
}; BUCKETS];

#[inline]
fn index(key: Key) -> usize {
    let mixed = key.offset ^ key.object[1].rotate_left(40) ^ key.object[0].rotate_left(20);
    (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - INDEX_BITS)) as usize
}

#[inline]
pub(super) fn lock_bucket(index: usize) -> Guard<'static, Line> {
    TABLE[index].0.lock()
}

#[inline]
pub(super) fn lock(key: Key) -> Guard<'static, Line> {
    lock_bucket(index(key))
}

/// The locked buckets of two keys, which may be the same one.
pub(super) struct Pair {
    pub(super) first: Guard<'static, Line>,
    other: Option<Guard<'static, Line>>,
}

impl Pair {
    pub(super) fn lock(first: Key, second: Key) -> Self {
        match index(first).cmp(&index(second)) {
            core::cmp::Ordering::Equal => Self { first: lock(first), other: None },
            core::cmp::Ordering::Less => Self { first: lock(first), other: Some(lock(second)) },
            core::cmp::Ordering::Greater => Self { other: Some(lock(second)), first: lock(first) },
        }
    }

    pub(super) fn second(&mut self) -> &mut Line {
        self.other.as_mut().unwrap_or(&mut self.first)
    }

    /// Adds an entry that has left the first bucket to the second, under `key`.
    pub(super) fn requeue(&mut self, entry: Entry, key: Key, purpose: Purpose) {
        entry.waiter.bucket.store(index(key), Relaxed);
        self.second().push(Entry { key, purpose, ..entry });
    }
}

/// Takes up to `most` of the entries that `picks` out of a line, oldest first, and returns how many.
#[inline(always)]
pub(super) fn take(line: &mut Line, most: usize, picks: impl Fn(&Entry) -> bool, mut each: impl FnMut(Entry)) -> usize {
    let (mut position, mut taken) = (0, 0);
    while taken < most
        && let Some(entry) = line.get(position)
    {
        if !picks(entry) {
            position += 1;
        } else if let Some(entry) = if position == 0 { line.pop_front() } else { line.remove(position) } {
            each(entry);
            taken += 1;
        }
    }
    taken
}

impl Entry {
    /// Ends the wait of an entry that has left its line. The line must still be locked.
    #[inline]
    pub(super) fn wake(self, news: usize) -> Me {
        self.waiter.news.store(news, Relaxed);
        self.waiter.bucket.store(NOWHERE, Release);
        self.waiter.thread.wake();
        self.waiter
    }
}

impl Waiter {
    /// For the task that runs on `thread`.
    pub fn new(thread: Arc<Thread>) -> Me {
        Arc::new(Self {
            thread,
            bucket: AtomicUsize::new(NOWHERE),
            news: AtomicUsize::new(0),
            ticket: AtomicUsize::new(0),
            follows_clock: AtomicBool::new(false),
        })
    }

    /// Joins the locked line of `key`, and unlocks it.
    #[inline]
    pub(super) fn join(self: &Me, mut line: Guard<Line>, key: Key, purpose: Purpose) {
        self.bucket.store(index(key), Relaxed);
        let waiter = line.reference_to(self);
        line.push(Entry { key, purpose, waiter });
    }

    /// Waits to be woken, and returns the waker's news. If the wait ends otherwise, it leaves the line.
    #[inline]
    pub(super) fn sleep(&self, until: Expiry) -> Result<usize> {
        while self.bucket.load(Acquire) != NOWHERE {
            if let Err(error) = until.block(&self.thread)
                && self.leave().is_some()
            {
                return Err(error);
            }
        }
        Ok(self.news.load(Relaxed))
    }

    /// Whether it has joined a line, and has not been woken.
    pub(super) fn is_in_line(&self) -> bool {
        self.bucket.load(Acquire) != NOWHERE
    }

    /// Takes its entry out of the table, unless a waker has.
    pub(super) fn leave(&self) -> Option<Entry> {
        loop {
            let index = Some(self.bucket.load(Acquire)).filter(|&index| index != NOWHERE)?;
            let mut line = lock_bucket(index);
            let ticket_of = |waiter: &Self| waiter.ticket.load(Relaxed);
            if self.bucket.load(Relaxed) == index
                && let Ok(position) = line.binary_search_by_key(&ticket_of(self), |entry| ticket_of(&entry.waiter))
            {
                self.bucket.store(NOWHERE, Relaxed);
                return line.remove(position);
            }
        }
    }
}
