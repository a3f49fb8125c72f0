//! Waiters that an object keeps under its own lock.
//!
//! A wait and its wake-up take half the atomic instructions that they would on a [`WaitQueue`](super::WaitQueue).

use alloc::sync::Arc;
use alloc::vec::Vec;

use sinter_machine::{Guard, Lock};

use super::{Until, block};
use crate::abi::Result;
use crate::sched::Thread;

/// The threads that wait for one condition.
#[derive(Default)]
pub struct Sleepers {
    /// Those that wait, and then at most one that did. It will likely wait again, and then needs no reference counted.
    threads: Vec<Arc<Thread>>,
    waiting: usize,
}

impl Sleepers {
    /// Wakes the thread that came last, and says whether there was one.
    #[inline]
    pub fn wake_one(&mut self) -> bool {
        let Some(last) = self.waiting.checked_sub(1) else { return false };
        self.threads.truncate(self.waiting);
        self.waiting = last;
        self.threads[last].wake();
        true
    }

    /// Wakes them all, in the order in which they came.
    #[inline]
    pub fn wake_all(&mut self) {
        if self.waiting > 1 {
            self.threads[..self.waiting].reverse();
        }
        while self.wake_one() {}
    }

    /// Whether nobody waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    #[inline]
    fn add(&mut self, thread: &Arc<Thread>) {
        match self.threads.get_mut(self.waiting) {
            Some(last) if Arc::ptr_eq(last, thread) => {}
            Some(last) => *last = thread.clone(),
            None => self.threads.push(thread.clone()),
        }
        self.waiting += 1;
    }

    #[inline]
    fn remove(&mut self, thread: &Arc<Thread>) {
        if let Some(index) = self.threads[..self.waiting].iter().position(|sleeper| Arc::ptr_eq(sleeper, thread)) {
            self.threads.remove(index);
            self.waiting -= 1;
        }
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
        choose(&mut guard).add(thread);
        drop(guard);
        let outcome = block(thread, until);
        let mut guard = lock.lock();
        choose(&mut guard).remove(thread);
        (guard, outcome)
    }
}
