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
pub struct Sleepers(Vec<Arc<Thread>>);

impl Sleepers {
    /// Wakes the thread that came last, and says whether there was one.
    #[inline]
    pub fn wake_one(&mut self) -> bool {
        self.0.pop().map(|thread| thread.wake()).is_some()
    }

    /// Wakes them all, in the order in which they came.
    #[inline]
    pub fn wake_all(&mut self) {
        if self.0.len() > 1 {
            self.0.reverse();
        }
        while self.wake_one() {}
    }

    /// Whether nobody waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Releases `guard`, [blocks](block) among the sleepers that `choose` picks, and takes `lock` again.
    #[inline]
    pub fn sleep<'a, T>(
        lock: &'a Lock<T>,
        mut guard: Guard<'a, T>,
        choose: impl Fn(&mut T) -> &mut Self,
        thread: &Arc<Thread>,
        until: Until,
    ) -> (Guard<'a, T>, Result<()>) {
        choose(&mut guard).0.push(thread.clone());
        drop(guard);
        let outcome = block(thread, until);
        let mut guard = lock.lock();
        let sleepers = &mut choose(&mut guard).0;
        if let Some(index) = sleepers.iter().position(|sleeper| Arc::ptr_eq(sleeper, thread)) {
            sleepers.remove(index);
        }
        (guard, outcome)
    }
}
