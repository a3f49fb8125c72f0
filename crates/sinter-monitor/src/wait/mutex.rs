//! A lock that may be held across waits and host calls. Only the thread waits for it, not its worker.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ops::{Deref, DerefMut};

use sinter_machine::Lock;

use super::{Until, WaitQueue};
use crate::abi::{Events, Result};
use crate::sched::{self, Thread};

/// Guards a value for as long as a thread needs. Only threads may take it.
pub struct Mutex<T> {
    /// Empty while the value is lent out.
    slot: Lock<Option<Box<T>>>,
    waiters: WaitQueue,
}

/// Access to the value of a [`Mutex`].
pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    value: Option<Box<T>>,
}

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self { slot: Lock::new(Some(Box::new(value))), waiters: WaitQueue::new() }
    }

    /// Takes the mutex if it is free.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        let value = self.slot.lock().take();
        value.is_some().then(|| MutexGuard { mutex: self, value })
    }

    /// Takes the mutex, unless a signal comes first.
    pub fn lock_interruptibly(&self, thread: &Arc<Thread>) -> Result<MutexGuard<'_, T>> {
        self.waiters.wait_exclusively(thread, Events::IN, Until::Signal, || self.try_lock())
    }

    /// Takes the mutex. No signal ends the wait.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        loop {
            let waited = || {
                sched::with_current(|thread| {
                    self.waiters.wait_exclusively(thread?, Events::IN, Until::Done, || self.try_lock()).ok()
                })
            };
            if let Some(guard) = self.try_lock().or_else(waited) {
                return guard;
            }
        }
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("a guard has the value until it is dropped")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("a guard has the value until it is dropped")
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        *self.mutex.slot.lock() = self.value.take();
        self.mutex.waiters.wake(Events::IN);
    }
}
