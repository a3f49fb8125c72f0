//! Small cells that need no lock to read.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// An atomic `Option<&'static T>`.
pub struct StaticRef<T: Sync + 'static>(AtomicPtr<T>);

impl<T: Sync> StaticRef<T> {
    /// A cell that refers to nothing.
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The reference last stored.
    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or came from a `&'static T`, and `T` may be shared between threads.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Stores a reference.
    #[inline]
    pub fn set(&self, value: Option<&'static T>) {
        self.0.store(value.map_or(ptr::null_mut(), |value| ptr::from_ref(value).cast_mut()), Release);
    }
}

impl<T: Sync> Default for StaticRef<T> {
    fn default() -> Self {
        Self::empty()
    }
}

/// A value that is set at most once, and read without a lock.
pub struct Once<T>(AtomicPtr<T>, PhantomData<*mut T>);

// SAFETY: the cell owns its value, so it may move wherever the value may.
unsafe impl<T: Send> Send for Once<T> {}
// SAFETY: sharing the cell shares the value (needs `Sync`), and lets one thread set what another drops (needs `Send`).
unsafe impl<T: Send + Sync> Sync for Once<T> {}

impl<T> Once<T> {
    /// An empty cell.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// The value, if it has been set.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: the pointer is null or a box that lives, unchanged, until the cell is dropped.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// The value, made now if there is none. Of two racing makers, the loser's value is dropped.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        if let Some(value) = self.get() {
            return value;
        }
        let fresh = Box::into_raw(Box::new(make()));
        match self.0.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire) {
            // SAFETY: the cell now owns the box, until it is dropped.
            Ok(_) => unsafe { &*fresh },
            // SAFETY: `fresh` was never shared, and `winner` is a box that the cell owns.
            Err(winner) => unsafe {
                drop(Box::from_raw(fresh));
                &*winner
            },
        }
    }
}

impl<T> Default for Once<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for Once<T> {
    fn drop(&mut self) {
        let value = *self.0.get_mut();
        if !value.is_null() {
            // SAFETY: the pointer is a box that the cell owns, and no borrow outlives the cell.
            drop(unsafe { Box::from_raw(value) });
        }
    }
}
