//! What the files under test need of the kernel and of the rest of the monitor.

use crate::sync::atomic::{AtomicUsize, Ordering};

/// Errors and readiness.
pub mod abi {
    pub use crate::events::Events;

    /// An error is its name.
    pub type Result<T> = std::result::Result<T, &'static str>;

    /// The errors of a wait.
    pub mod errno {
        pub(crate) const ERESTARTSYS: &str = "ERESTARTSYS";
        pub(crate) const ETIMEDOUT: &str = "ETIMEDOUT";
    }
}

/// Time stands still.
pub mod clock {
    pub(crate) const ROUGHNESS_NS: u64 = 0;

    pub(crate) fn now() -> u64 {
        0
    }

    pub(crate) use now as rough;
}

/// A fiber is a reference to its payload.
pub mod fiber {
    use std::sync::Arc;

    /// What a fiber carries.
    pub trait Payload {}

    /// The right to resume a fiber.
    pub struct Fiber<T>(pub(crate) Arc<T>);

    impl<T> Fiber<T> {
        pub(crate) fn payload(&self) -> &T {
            &self.0
        }

        pub(crate) fn into_address(self) -> usize {
            Arc::into_raw(self.0) as usize
        }

        /// # Safety
        /// `address` must have come from `into_address`, and be used only once.
        pub(crate) unsafe fn from_address(address: usize) -> Option<Self> {
            // SAFETY: the caller's promise.
            Some(Self(unsafe { Arc::from_raw(address as *const T) }))
        }
    }
}

/// All holders of a lock look alike.
pub mod holder {
    #[derive(Default)]
    pub(crate) struct History {}

    impl History {
        pub(crate) const fn new() -> Self {
            Self {}
        }

        pub(crate) fn record(&self) {}
    }

    pub(crate) fn id() -> u32 {
        1
    }
}

/// The kernel.
pub mod sys {
    /// A barrier on other threads turns their compiler fences into real ones, which here they always are.
    pub mod barrier {
        use crate::sync::atomic::{Ordering, fence};

        pub(crate) fn all_spaces() -> Option<()> {
            fence(Ordering::SeqCst);
            Some(())
        }
    }

    /// All words share one queue, so a wake-up may be spurious, as on Linux.
    pub mod futex {
        use loom::sync::{Condvar, Mutex};

        use crate::sync::atomic::{AtomicU32, Ordering};

        loom::lazy_static! {
            static ref QUEUE: (Mutex<()>, Condvar) = Default::default();
        }

        pub(crate) fn wait(word: &AtomicU32, expected: u32, timeout_ns: Option<u64>) {
            if timeout_ns.is_some() {
                return loom::thread::yield_now();
            }
            let guard = QUEUE.0.lock().unwrap();
            if word.load(Ordering::SeqCst) == expected {
                drop(QUEUE.1.wait(guard));
            }
        }

        /// A short timeout has always passed, and a long one never does. So a lock that relies on one deadlocks.
        pub(crate) fn outwaits(word: &AtomicU32, expected: u32, timeout_ns: u64) -> bool {
            let is_short = timeout_ns < 1_000_000_000;
            if !is_short {
                wait(word, expected, None);
            }
            is_short
        }

        pub(crate) fn wake(_: &AtomicU32, _: u32) {
            drop(QUEUE.0.lock());
            QUEUE.1.notify_all();
        }
    }
}

/// Host threads.
pub mod worker {
    pub(crate) fn count_lock<const STEP: i32>() {}
}

/// An optional reference that threads share.
pub struct StaticRef<T>(AtomicUsize, std::marker::PhantomData<fn() -> T>);

impl<T> Default for StaticRef<T> {
    fn default() -> Self {
        Self(AtomicUsize::new(0), std::marker::PhantomData)
    }
}

impl<T> StaticRef<T> {
    pub(crate) fn get(&self) -> Option<&'static T> {
        // SAFETY: the word is 0, or came from a reference that lives for good.
        unsafe { (self.0.load(Ordering::Acquire) as *const T).as_ref() }
    }

    pub(crate) fn set(&self, value: Option<&'static T>) {
        self.0.store(value.map_or(0, |value| std::ptr::from_ref(value) as usize), Ordering::Release);
    }
}
