//! Waiters that an object keeps under its own lock.
//!
//! A wait and its wake-up take half the atomic instructions that they would on a [`WaitQueue`](super::WaitQueue).

use alloc::sync::Arc;

use sinter_machine::{Guard, Lock};

use super::list::List;
use super::{Until, block};
use crate::abi::Result;
use crate::sched::Thread;

/// The threads that wait for one condition.
#[derive(Default)]
pub struct Sleepers {
    /// In the order in which they came.
    waiting: List<u64, Arc<Thread>>,
    issued: u64,
    /// The last that was woken. It will likely wait again, and then needs no reference counted.
    woken: Option<Arc<Thread>>,
}

impl Sleepers {
    /// Wakes the thread that came last, and says whether there was one.
    #[inline]
    pub fn wake_one(&mut self) -> bool {
        self.waiting.pop_last().map(|thread| self.wake(thread)).is_some()
    }

    /// Wakes the thread that came first, and says whether there was one.
    #[inline]
    pub fn wake_first(&mut self) -> bool {
        !self.is_empty() && self.waiting.pop_first().map(|thread| self.wake(thread)).is_some()
    }

    /// Wakes them all, in the order in which they came.
    #[inline]
    pub fn wake_all(&mut self) {
        while self.wake_first() {}
    }

    /// Whether nobody waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    #[inline(always)]
    fn wake(&mut self, thread: Arc<Thread>) {
        thread.wake();
        self.woken = Some(thread);
    }

    #[inline]
    fn add(&mut self, thread: &Arc<Thread>) -> u64 {
        let thread = self.woken.take_if(|woken| Arc::ptr_eq(woken, thread)).unwrap_or_else(|| thread.clone());
        self.issued += 1;
        self.waiting.insert(self.issued, thread);
        self.issued
    }

    /// Releases `guard`, [blocks](block) among the sleepers that `choose` picks, and takes `lock` again.
    #[inline(always)]
    pub fn sleep<'a, T>(
        lock: &'a Lock<T>,
        mut guard: Guard<'a, T>,
        choose: impl Fn(&mut T) -> &mut Self,
        thread: &Arc<Thread>,
        until: Until,
    ) -> (Guard<'a, T>, Result<()>) {
        let ticket = choose(&mut guard).add(thread);
        drop(guard);
        let outcome = block(thread, until);
        let mut guard = lock.lock();
        choose(&mut guard).waiting.remove(ticket);
        (guard, outcome)
    }
}
