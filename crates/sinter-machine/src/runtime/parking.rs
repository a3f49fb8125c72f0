//! The hand-over of a suspended fiber to whoever wakes it.

use core::marker::PhantomData;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};

use crate::fiber::{Fiber, Payload};

const RUNNING: usize = 0;
const NOTIFIED: usize = 1;

/// Where a fiber waits. A wake-up that comes before the fiber has arrived is kept for it.
pub struct Parking<T: Payload>(AtomicUsize, PhantomData<fn(T) -> T>);

impl<T: Payload> Default for Parking<T> {
    fn default() -> Self {
        Self(AtomicUsize::new(RUNNING), PhantomData)
    }
}

impl<T: Payload> Parking<T> {
    /// Leaves a fiber in the parking of its own payload. If a wake-up was kept, this uses it and returns the fiber.
    #[inline]
    pub fn park(fiber: Fiber<T>, parking: impl FnOnce(&T) -> &Self) -> Option<Fiber<T>> {
        let word = core::ptr::from_ref(&parking(fiber.payload()).0);
        let address = fiber.into_address();
        // SAFETY: the fiber keeps its payload alive until the exchange gives it away, after which the word is not
        // used. If the exchange fails the handle is still this call's.
        unsafe {
            (*word).compare_exchange(RUNNING, address, AcqRel, Acquire).err()?;
            let _ = (*word).compare_exchange(NOTIFIED, RUNNING, AcqRel, Relaxed);
            Fiber::from_address(address)
        }
    }

    /// Takes the fiber that is parked here, or else keeps the wake-up for it.
    #[inline]
    pub fn unpark(&self) -> Option<Fiber<T>> {
        let next = |state| Some(if state > NOTIFIED { RUNNING } else { NOTIFIED });
        let previous = self.0.fetch_update(SeqCst, Relaxed, next).ok().filter(|&state| state > NOTIFIED)?;
        // SAFETY: `park` gave up the handle, and the exchange took it out for this call alone.
        unsafe { Fiber::from_address(previous) }
    }

    /// Whether a fiber is parked here.
    pub fn is_occupied(&self) -> bool {
        self.0.load(Relaxed) > NOTIFIED
    }
}
