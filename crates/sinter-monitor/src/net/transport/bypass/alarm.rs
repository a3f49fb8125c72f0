//! Which space a frame wakes, if any.
//!
//! It is the space whose guests last used the queue, so no second wake-up follows. While that space's workers are too busy
//! to sleep it is none, for the kernel would take a lock of their epoll instance for every frame.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use sinter_machine::{HostFd, Lock, clock};

use crate::abi::{Events, Result};
use crate::host::reactor::{Listener, Watch};
use crate::sched::{Scheduler, device};

/// The least time between moves of the watch from one space to another.
const MOVE_NS: u64 = 10_000_000;
/// The watch is taken off when no worker has been about to sleep for this long.
const BUSY_NS: u64 = 5_000_000;
const OFF: u64 = u64::MAX;

/// Where the watch is.
struct Post {
    scheduler: usize,
    moved_at: u64,
}

pub struct Alarm {
    watch: Arc<Watch>,
    post: Lock<Post>,
    last_user: AtomicUsize,
    /// When to think of taking the watch off, or [`OFF`] if it is. Written under `post`.
    review_at: AtomicU64,
}

fn current_scheduler() -> usize {
    Scheduler::current().map_or(0, Scheduler::id)
}

impl Alarm {
    /// One that is off.
    pub fn new(wake_fd: HostFd, listener: Weak<dyn Listener>) -> Self {
        let scheduler = current_scheduler();
        Self {
            watch: Watch::new(Arc::new(wake_fd), listener),
            post: Lock::new(Post { scheduler, moved_at: 0 }),
            last_user: AtomicUsize::new(scheduler),
            review_at: AtomicU64::new(OFF),
        }
    }

    /// Notes that a guest of the caller's space has taken something from the queue.
    #[inline]
    pub fn note_user(&self) {
        if let Some(scheduler) =
            Scheduler::current().map(Scheduler::id).filter(|&scheduler| scheduler != self.last_user.load(Relaxed))
        {
            self.last_user.store(scheduler, Relaxed);
        }
    }

    /// Makes sure that some space will see the next frame, though the caller sleeps.
    pub fn set(&self) -> Result<()> {
        let (scheduler, now, mut post) = (current_scheduler(), clock::rough(), self.post.lock());
        let is_due_here =
            post.scheduler != scheduler && self.last_user.load(Relaxed) == scheduler && now > post.moved_at + MOVE_NS;
        let is_off = self.review_at.load(Relaxed) == OFF;
        if is_due_here || is_off && post.scheduler == scheduler {
            self.watch.disarm();
            self.review_at.store(OFF, Relaxed);
            *post = Post { scheduler, moved_at: now };
            self.watch.arm(Events::IN)?;
        } else if is_off {
            // The space that took it off is polling, and puts it back before it stops.
            return Ok(());
        }
        self.review_at.store(now + BUSY_NS, Relaxed);
        Ok(())
    }

    /// Notes that the caller has found frames.
    #[inline]
    pub fn note_frames(&self, now: u64) {
        if now > self.review_at.load(Relaxed) {
            self.review(now);
        }
    }

    #[cold]
    fn review(&self, now: u64) {
        let post = self.post.lock();
        if now > self.review_at.load(Relaxed) {
            let is_needless = post.scheduler == current_scheduler() && device::is_only_polled();
            self.review_at.store(if is_needless { OFF } else { now + BUSY_NS }, Relaxed);
            if is_needless {
                self.watch.disarm();
            }
        }
    }
}
