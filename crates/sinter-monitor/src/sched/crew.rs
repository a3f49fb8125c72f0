//! The workers of one space.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use sinter_machine::worker::MAX_LANES;
use sinter_machine::{Lock, Once};

use super::lane::{self, Lane};
use super::sharing;
use super::spare::Spares;
use super::timer::Timers;
use crate::abi::Result;

/// What holds for the whole pod.
pub struct Settings {
    /// How many workers of one space run threads at once.
    pub lanes: usize,
    /// How many CPUs the pod may keep busy.
    pub cpus: usize,
    /// Whether an idle worker polls, for as long as it has a CPU to itself.
    pub polls: bool,
    /// The source of host events.
    pub reactor: &'static dyn Reactor,
}

/// Where a crew learns of host events.
pub trait Reactor: Sync {
    /// Sleeps until there are events or the doorbell rings, calls `awake`, and then delivers the events.
    fn wait(&self, crew: &'static Crew, timeout_ns: Option<u64>, awake: &mut dyn FnMut());
    /// Lets the crew's other workers deliver the events that they have taken.
    fn await_deliveries(&self, crew: &Crew);
    /// Has the next events, or those that are there, end one [`Reactor::await_expected`].
    fn expect_events(&self, crew: &Crew) -> Result<()>;
    /// Sleeps until then, and takes none of them. It may return early.
    fn await_expected(&self, crew: &Crew);
    /// Ends one such sleep now.
    fn end_await(&self, crew: &Crew);
    /// Rings the doorbell.
    fn ring(&self, crew: &Crew);
}

static SETTINGS: Once<Settings> = Once::new();
/// Crews are reused and never freed, so a late wake-up for one that has ended is harmless.
static FREE: Lock<Vec<&'static Crew>> = Lock::new(Vec::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);
static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Sets the scheduler up. Call it before anything else in this module.
pub fn configure(settings: Settings) {
    SETTINGS.get_or_init(|| Settings { lanes: settings.lanes.clamp(1, MAX_LANES), ..settings });
}

/// What [`configure`] was given.
#[inline]
pub fn settings() -> &'static Settings {
    SETTINGS.get().expect("the scheduler is configured at boot")
}

/// The workers of one space.
pub struct Crew {
    id: usize,
    lanes: Once<Box<[Lane]>>,
    pub(super) threads: AtomicUsize,
    pub(super) timers: Timers,
    pub(super) spares: Spares,
    watches: AtomicUsize,
    /// Whether a worker sleeps in the reactor.
    pub(super) has_poller: AtomicBool,
    /// How many workers are awake and looking for a thread.
    pub(super) searchers: AtomicU32,
    pub(super) takes_newcomers: AtomicBool,
    closing: AtomicBool,
}

impl Crew {
    /// A crew whose first lane waits for its worker, who calls [`work`](super::work).
    pub fn new() -> &'static Self {
        IN_USE.fetch_add(1, SeqCst);
        let reused = FREE.lock().pop();
        let crew = reused.unwrap_or_else(|| {
            Box::leak(Box::new(Self {
                id: COUNT.fetch_add(1, Relaxed),
                lanes: Once::new(),
                threads: AtomicUsize::new(0),
                timers: Timers::new(),
                spares: Spares::default(),
                watches: AtomicUsize::new(0),
                has_poller: AtomicBool::new(false),
                searchers: AtomicU32::new(0),
                takes_newcomers: AtomicBool::new(false),
                closing: AtomicBool::new(false),
            }))
        });
        let lanes = crew.lanes.get_or_init(|| (0..settings().lanes).map(|index| Lane::new(crew, index)).collect());
        lanes[0].claim_vacant();
        crew
    }

    /// The calling worker's crew.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        lane::current().map(|lane| lane.crew)
    }

    /// Whether the pod has more than one.
    #[inline]
    pub(super) fn has_others() -> bool {
        IN_USE.load(Relaxed) > 1
    }

    /// A small number that no other crew has.
    #[inline]
    pub fn id(&self) -> usize {
        self.id
    }

    #[inline]
    pub(super) fn lanes(&'static self) -> &'static [Lane] {
        self.lanes.get().map_or(&[], |lanes| lanes)
    }

    /// Whether more than one lane has a worker. Only those workers can make it so.
    #[inline]
    pub fn has_several_workers(&'static self) -> bool {
        self.lanes().iter().filter(|lane| lane.state.load(SeqCst) != lane::VACANT).nth(1).is_some()
    }

    /// Whether it has a single thread, and takes no other but for a short visit.
    #[inline]
    pub(super) fn has_one_thread(&self) -> bool {
        !self.takes_newcomers.load(Relaxed) && self.threads.load(Relaxed) <= 1
    }

    /// Says that threads may come from other spaces. One of the crew's own threads calls this.
    pub fn take_newcomers(&self) {
        self.takes_newcomers.store(true, SeqCst);
    }

    /// Counts a host descriptor that the crew's reactor now watches. The first comes from one of its own workers.
    pub fn add_watch(&self) {
        self.watches.fetch_add(1, SeqCst);
        if let Some(lane) =
            lane::current().filter(|lane| !self.has_poller.load(SeqCst) && core::ptr::eq(lane.crew, self))
        {
            super::tick::ensure_unless_ward(lane);
        }
    }

    /// Counts one that it no longer watches.
    pub fn remove_watch(&self) {
        self.watches.fetch_sub(1, SeqCst);
    }

    /// Rings the reactor's doorbell again if a worker still sleeps there.
    pub fn repeat_ring(&self) {
        if self.has_poller.load(SeqCst) {
            settings().reactor.ring(self);
        }
    }

    /// Whether its reactor watches any descriptor.
    #[inline]
    pub fn has_watches(&self) -> bool {
        self.watches.load(Relaxed) != 0
    }

    /// Whether host events would go unseen unless a running worker looks for them.
    #[inline]
    pub(super) fn needs_polling(&self) -> bool {
        self.has_watches() && !self.has_poller.load(Relaxed)
    }

    /// Makes the workers end as soon as the crew has no threads.
    pub fn close(&'static self) {
        self.closing.store(true, SeqCst);
        if self.is_finished() {
            self.lanes()[0].rouse();
        }
    }

    /// Whether the crew was closed, and has no threads left.
    pub fn is_finished(&self) -> bool {
        self.closing.load(SeqCst) && self.threads.load(SeqCst) == 0
    }

    /// Frees a crew that has no host threads. Its timers move to the caller's crew.
    pub fn retire(&'static self) {
        self.timers.hand_over();
        self.lanes().iter().for_each(Lane::vacate);
        self.lanes().iter().for_each(|lane| sharing::set_rank(lane, sharing::NO_RANK));
        self.spares.reset();
        super::overseer::vacate(self);
        self.searchers.store(0, Relaxed);
        for flag in [&self.has_poller, &self.takes_newcomers, &self.closing] {
            flag.store(false, Relaxed);
        }
        FREE.lock().push(self);
        IN_USE.fetch_sub(1, SeqCst);
    }
}
