//! The monitor's lock, which works between spaces.
//!
//! Taking it is one atomic instruction and releasing it is a plain store. The price is that a release can, rarely,
//! miss a sleeper that is just arriving, so sleepers look again every [`RECHECK_NS`].

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, compiler_fence};

use crate::sys::futex;
use crate::{spawn, worker};

const RECHECK_NS: u64 = 1_000_000;
const SPINS: u32 = 64;
/// After this many sleeps, a waiter looks whether the holder may have been killed.
const PATIENCE: u32 = 100;

/// The exit status of a space that gives up on such a lock. It cannot say more, for that would take locks.
pub const ABANDONED_LOCK: u8 = 124;

/// Guards a value for a short time. It must not be held across a wait, which debug builds check.
#[derive(Default)]
pub struct Lock<T> {
    held: AtomicU32,
    sleepers: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives the value to one thread at a time, which only needs it to be `Send`.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Access to a locked value. It cannot leave its thread.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<*mut T>);

impl<T> Lock<T> {
    /// An unlocked lock.
    pub const fn new(value: T) -> Self {
        Self { held: AtomicU32::new(0), sleepers: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    /// Takes the lock. The whole worker waits if another holds it.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        worker::count_lock::<1>();
        if self.held.swap(1, Acquire) != 0 {
            contend(&self.held, &self.sleepers);
        }
        Guard(self, PhantomData)
    }

    /// Takes the lock if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        worker::count_lock::<1>();
        if self.held.swap(1, Acquire) != 0 {
            worker::count_lock::<-1>();
            return None;
        }
        Some(Guard(self, PhantomData))
    }

    /// The value, when the lock is not shared.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

#[cold]
fn contend(held: &AtomicU32, sleepers: &AtomicU32) {
    for _ in 0..SPINS {
        core::hint::spin_loop();
        if held.load(Relaxed) == 0 && held.swap(1, Acquire) == 0 {
            return;
        }
    }
    sleepers.fetch_add(1, SeqCst);
    let mut sleeps = 0u32;
    while held.swap(1, Acquire) != 0 {
        futex::wait(held, 1, Some(RECHECK_NS));
        sleeps = sleeps.wrapping_add(1);
        if sleeps.is_multiple_of(PATIENCE) && worker::any_died_with_lock() {
            spawn::exit_space(ABANDONED_LOCK);
        }
    }
    sleepers.fetch_sub(1, Relaxed);
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a guard exists only while its thread holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: a guard exists only while its thread holds the lock, and it is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.held.store(0, Release);
        compiler_fence(SeqCst);
        if self.0.sleepers.load(Relaxed) != 0 {
            futex::wake(&self.0.held, 1);
        }
        worker::count_lock::<-1>();
    }
}
