//! The run queues of one address space, and its life from first worker to last.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use sinter_machine::{Lock, Once, StaticRef};

use super::blocking::Spares;
use super::event::{Actions, NEVER, Platform};
use super::fair::FairQueue;
use super::hint::Hint;
use super::pod::Pod;
use super::priority::Entity;
use super::runqueue::{RunQueue, State, Tenure};

/// The scheduler's state for one space. It is reused and never freed, so a late wake-up is harmless.
#[derive(Default)]
pub struct Space<P: Platform> {
    /// The driver's part.
    pub driver: P::Space,
    pod: StaticRef<Pod<P>>,
    pub(super) older: StaticRef<Self>,
    /// Each is made when it first gets a worker.
    queues: Box<[Once<RunQueue<P>>]>,
    /// How many of those are in use. It grows under `spares`.
    pub(super) used: AtomicUsize,
    pub(super) fair: FairQueue<P>,
    pub(super) spares: Lock<Spares<P>>,
    /// Whether a spare worker is idle or starting. Written under `spares`.
    pub(super) has_spare: Hint,
    /// How many workers have lost their run queue, and still run a thread.
    pub(super) displaced: AtomicUsize,
    pub(super) searchers: AtomicUsize,
    threads: AtomicUsize,
    is_public: Hint,
    is_closed: AtomicBool,
    /// Its first timer.
    deadline: Hint<NEVER>,
    /// How many host descriptors it watches.
    watches: AtomicUsize,
    /// Whether a worker sleeps on its host events.
    pub(super) has_poller: AtomicBool,
    /// Whether the watchdog will hear of its next host event.
    pub(super) is_watched: AtomicBool,
    pub(super) has_mailboxes: Hint,
}

impl<P: Platform> Space<P> {
    /// A space that is not yet [open](Space::open).
    pub fn new(pod: &'static Pod<P>, driver: P::Space) -> &'static Self {
        let queues = (0..pod.settings.workers.max(1)).map(|_| Once::new()).collect();
        let space = Box::leak(Box::new(Self { driver, queues, ..Self::default() }));
        space.pod.set(Some(pod));
        pod.add_space(space);
        space
    }

    /// Its pod.
    #[inline(always)]
    pub fn pod(&self) -> &'static Pod<P> {
        self.pod.get().expect("a space is made with its pod")
    }

    /// Lets it take threads. They run once its first worker has [joined](super::Worker::join).
    pub fn open(&'static self, out: impl Actions<P>) {
        self.is_public.clear();
        self.is_closed.store(false, SeqCst);
        self.expect_first_worker();
        self.queue(0).change(Tenure::VACANT, Tenure::new(0, State::Blocked), out);
        self.used.store(1, SeqCst);
    }

    /// Makes its workers leave as soon as it has no threads.
    pub fn close(&'static self, out: impl Actions<P>) {
        self.is_closed.store(true, SeqCst);
        if self.is_finished() {
            self.queues().for_each(|queue| _ = queue.wake_worker(out));
        }
    }

    /// Whether it was closed, and has no threads left.
    pub fn is_finished(&self) -> bool {
        self.is_closed.load(SeqCst) && self.threads.load(SeqCst) == 0
    }

    /// Says that its host process has ended, perhaps before each worker had left. It may be opened again.
    pub fn retire(&'static self, out: impl Actions<P>) {
        for queue in self.queues() {
            while !queue.change(queue.tenure(), Tenure::VACANT, out) {}
            queue.worker.set(None);
            queue.sleeps_until.set(NEVER);
            queue.flush_pending(out);
        }
        self.has_poller.store(false, SeqCst);
        [&self.used, &self.displaced].into_iter().for_each(|count| count.store(0, SeqCst));
    }

    /// Makes a thread one of its own. The thread is new, or is the caller and leaves its worker next.
    pub fn admit(&'static self, entity: &Entity<P>) {
        self.threads.fetch_add(1, SeqCst);
        if let Some(old) = entity.space() {
            old.dismiss();
        }
        entity.space.set(Some(self));
        entity.last_queue.clear();
    }

    /// Says that one of its threads, the caller, has ended.
    pub fn dismiss(&self) {
        self.threads.fetch_sub(1, SeqCst);
    }

    /// Says that threads may come from other spaces, and stay.
    pub fn make_public(&self) {
        self.is_public.set(true);
    }

    /// Whether it has a single thread, and takes no other but for a short visit.
    pub(super) fn has_one_thread(&self) -> bool {
        !self.is_public.is_set() && self.threads.load(Relaxed) <= 1
    }

    /// When its first timer is due.
    #[inline(always)]
    pub fn deadline(&self) -> u64 {
        self.deadline.get()
    }

    /// Says when its first timer is due. Only its own workers make that sooner.
    pub fn set_deadline(&self, deadline: u64) {
        self.deadline.set(deadline);
    }

    /// Its first timer, unless a sleeping worker wakes by then.
    pub(super) fn unwatched_deadline(&'static self) -> u64 {
        let deadline = self.deadline();
        if self.queues().any(|queue| queue.sleeps_until.get() <= deadline) { NEVER } else { deadline }
    }

    /// Changes the count of host descriptors that it watches, and returns that. Only its own workers raise it from 0.
    pub fn count_watches(&self, change: isize) -> usize {
        self.watches.fetch_add(change as usize, SeqCst).wrapping_add_signed(change)
    }

    /// How many host descriptors it watches.
    pub fn watches(&self) -> usize {
        self.watches.load(Relaxed)
    }

    /// Whether a worker sleeps on its host events.
    pub fn has_poller(&self) -> bool {
        self.has_poller.load(SeqCst)
    }

    /// Whether host events go unseen unless a running worker polls for them.
    pub fn needs_polling(&self) -> bool {
        self.watches() != 0 && !self.has_poller()
    }

    pub(super) fn queue(&'static self, index: usize) -> &'static RunQueue<P> {
        self.queues[index].get_or_init(|| RunQueue::new(self, index))
    }

    pub(super) fn queues(&'static self) -> impl Iterator<Item = &'static RunQueue<P>> + Clone {
        self.queues[..self.used.load(Acquire)].iter().filter_map(Once::get)
    }
}
