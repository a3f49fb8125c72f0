//! What runs the threads of one space.

use alloc::vec::Vec;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::{Lock, Once, StaticRef};
use sinter_sched::{Pod, Settings};

use super::mailbox::Mailboxes;
use super::timer::Timers;
use super::worker::{self, perform};
use super::{Monitor, Space};
use crate::abi::Result;
use crate::reactor::Poller;

pub(super) static POD: Once<Pod<Monitor>> = Once::new();
/// Schedulers are reused and never freed, so a late wake-up for one that has ended is harmless.
static FREE: Lock<Vec<&'static Scheduler>> = Lock::new(Vec::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Sets the scheduler up. Call it before anything else in this module.
pub fn configure(settings: Settings) {
    POD.get_or_init(|| Pod::new(settings));
    sinter_machine::on_interrupted_call(super::blocking::unblock_queue);
    sinter_machine::on_new_thread(worker::forget_thread);
}

#[inline]
pub(super) fn pod() -> &'static Pod<Monitor> {
    POD.get().expect("the scheduler is configured at boot")
}

/// What [`configure`] was given.
pub fn settings() -> &'static Settings {
    &pod().settings
}

/// The run queues, timers and host events of one space.
#[derive(Default)]
pub struct Scheduler {
    id: usize,
    space: StaticRef<Space>,
    pub(super) timers: Timers,
    pub(super) mailboxes: Mailboxes,
    /// Made with its first watch.
    pub(super) poller: Once<Poller>,
}

impl Scheduler {
    /// One that waits for its first worker, who calls [`work`](super::work).
    pub fn new() -> &'static Self {
        let reused = FREE.lock().pop();
        let scheduler = reused.unwrap_or_else(|| {
            let space = Space::new(pod(), Self { id: COUNT.fetch_add(1, Relaxed), ..Self::default() });
            space.driver.space.set(Some(space));
            &space.driver
        });
        scheduler.space().open(perform);
        scheduler
    }

    /// The calling worker's.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        worker::current().map(|worker| &worker.space().driver)
    }

    /// A small number that no other has.
    #[inline]
    pub fn id(&self) -> usize {
        self.id
    }

    #[inline]
    pub(super) fn space(&self) -> &'static Space {
        self.space.get().expect("a scheduler is made with its space")
    }

    /// Counts a host descriptor that it is to watch, and returns where. The first comes from one of its own workers.
    pub fn add_watch(&'static self) -> Result<&'static Poller> {
        let poller =
            self.poller.get().map_or_else(|| Poller::new().map(|fresh| self.poller.get_or_init(|| fresh)), Ok)?;
        if self.space().count_watches(1) == 1 {
            worker::current().inspect(|worker| worker.replan(perform));
        }
        Ok(poller)
    }

    /// Counts one that it no longer watches.
    pub fn remove_watch(&self) {
        self.space().count_watches(-1);
    }

    /// Says that threads may come from other spaces, and stay.
    pub fn take_newcomers(&self) {
        self.space().make_public();
    }

    /// Makes the workers end as soon as it has no threads.
    pub fn close(&self) {
        self.space().close(perform);
    }

    /// Whether it was closed, and has no threads left.
    pub fn is_finished(&self) -> bool {
        self.space().is_finished()
    }

    /// Frees one that has no host threads. Its timers and watches move to the caller's, for others may be waiting on them.
    pub fn retire(&'static self) {
        self.poller.get().inspect(|poller| poller.hand_over());
        self.hand_over_mailboxes();
        self.timers.hand_over();
        self.space().retire(perform);
        FREE.lock().push(self);
    }
}
