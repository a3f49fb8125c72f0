//! The monitor's lock: a futex lock that works between spaces.
//!
//! Locks are on the path of every message, so taking one is a single atomic instruction and releasing it takes none.
//! A release stores to `holder` and then loads `is_contended`, with no fence in between. A waiter does the opposite, so
//! each could miss the other's store. The waiter that raised the flag makes up for the missing fence: unless it is woken
//! within [`GRACE_NS`], it has the kernel fence every space, and looks once more. From then on no release can miss the
//! flag, and all waiters sleep until they are woken.
//!
//! A release that sees the flag clears it and wakes one waiter, who raises it again for the others. A holder that is
//! killed goes on in a [new process](crate::standby), or else the pod ends.

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, compiler_fence};

use crate::holder::{self, History};
use crate::sys::{barrier, futex};
use crate::worker;

const FREE: u32 = 0;
/// The model checker would never reach the sleep behind a long spin.
const SPINS: usize = if cfg!(test) { 0 } else { 64 };
/// The fence interrupts every CPU that runs a space, so it is put off until nearly all waits are over. A missed flag
/// costs no more than this, and needs a store that is still on its way when the waiter has entered the kernel.
const GRACE_NS: u64 = 1_000_000;
/// Where the kernel refuses the fence, a missed flag costs this much.
const PATIENCE_NS: u64 = 1_000_000_000;

/// Guards a value for a short time. It must not be held across a wait, which debug builds check.
#[derive(Default)]
pub struct Lock<T> {
    state: State,
    history: History,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct State {
    /// [`FREE`], or the [id](holder::id) of the worker that has the lock.
    holder: AtomicU32,
    /// 1 if the next release must wake a waiter. Waiters sleep on this word.
    is_contended: AtomicU32,
}

// SAFETY: sharing the lock must not give two threads the value at once. Only a guard reaches it, and the exchange on
// `holder` lets one guard exist at a time. The value passes between threads, so it must be `Send`.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Access to a locked value. It cannot leave its thread.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<*mut T>);

impl<T> Lock<T> {
    /// An unlocked lock.
    pub const fn new(value: T) -> Self {
        let state = State { holder: AtomicU32::new(FREE), is_contended: AtomicU32::new(0) };
        Self { state, history: History::new(), value: UnsafeCell::new(value) }
    }

    /// Takes the lock. The whole worker waits if another holds it.
    #[inline]
    #[cfg_attr(debug_assertions, track_caller)]
    pub fn lock(&self) -> Guard<'_, T> {
        worker::count_lock::<1>();
        if !self.state.take() {
            self.state.contend();
        }
        self.history.record();
        Guard(self, PhantomData)
    }

    /// Takes the lock if it is free.
    #[inline]
    #[cfg_attr(debug_assertions, track_caller)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        worker::count_lock::<1>();
        if !self.state.take() {
            worker::count_lock::<-1>();
            return None;
        }
        self.history.record();
        Some(Guard(self, PhantomData))
    }

    /// The value, when the lock is not shared.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

impl State {
    #[inline(always)]
    fn take(&self) -> bool {
        self.holder.compare_exchange(FREE, holder::id(), Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn contend(&self) {
        for _ in core::iter::repeat_n((), SPINS) {
            core::hint::spin_loop();
            if self.holder.load(Relaxed) == FREE && self.take() {
                return;
            }
        }
        let mut owes_fence = false;
        loop {
            owes_fence |= self.is_contended.swap(1, SeqCst) == 0;
            if self.take() {
                return;
            }
            let is_unanswered = futex::outwaits(&self.is_contended, 1, if owes_fence { GRACE_NS } else { PATIENCE_NS });
            if is_unanswered && core::mem::take(&mut owes_fence) {
                let _ = barrier::all_spaces();
            }
        }
    }

    #[inline(always)]
    fn release(&self) {
        self.holder.store(FREE, Release);
        compiler_fence(SeqCst);
        if self.is_contended.load(Relaxed) != 0 {
            self.wake_waiter();
        }
    }

    #[cold]
    fn wake_waiter(&self) {
        if self.is_contended.swap(0, SeqCst) != 0 {
            futex::wake(&self.is_contended, 1);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: nothing may change the value during the borrow. This is the lock's only guard, and it is borrowed.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: no other reference to the value may exist. This is the lock's only guard, and is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.release();
        worker::count_lock::<-1>();
    }
}
