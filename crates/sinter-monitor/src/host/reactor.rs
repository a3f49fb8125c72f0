//! Host events, by one edge-triggered epoll instance for each crew.
//!
//! A descriptor is registered with the crew of each worker that asks about it, so an event wakes the space that waits
//! for it and no other.
//!
//! Lock order: a watch's registrations, `POLLERS`, `WATCHES`.

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use linux_raw_sys::general::{EPOLLET, EPOLLIN};
use sinter_machine::sys::event::{Doorbell, Epoll, Event};
use sinter_machine::sys::process::yield_cpu;
use sinter_machine::{HostFd, Lock, Once};
use slab::Slab;

use super::tripwire::Tripwire;
use crate::abi::{Events, Result};
use crate::sched::{self, Crew, Reactor};

const DOORBELL: u64 = u64::MAX;
const EVENTS_AT_ONCE: usize = 128;
/// How long a look waits for a worker that the host has preempted with events in hand.
const DELIVERY_NS: u64 = 100_000_000;

/// Who hears of a descriptor's events.
pub trait Listener: Send + Sync {
    /// `events` have come. This runs on any stack, with no lock held, and must not wait. It may be told of events that
    /// no longer hold.
    fn notify(&self, events: Events);

    /// Like [`Listener::notify`], for events that held at some time during `harvest`.
    fn notify_from(&self, events: Events, _harvest: Harvest) {
        self.notify(events);
    }
}

/// One look at the host's events. They are ordered by their start, over the whole pod.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Harvest(u64);

static HARVESTS: AtomicU64 = AtomicU64::new(0);

impl Harvest {
    /// The last that has begun.
    #[inline]
    pub fn latest() -> Self {
        Self(HARVESTS.load(SeqCst))
    }
}

struct Poller {
    epoll: Epoll,
    doorbell: Doorbell,
    /// How many workers may hold events that they have not yet delivered.
    deliveries: AtomicU32,
    /// For the crew's lookout, once it has one.
    tripwire: Once<Tripwire>,
}

/// By crew id. Like crews, pollers are reused and never freed.
static POLLERS: Lock<Vec<Option<&'static Poller>>> = Lock::new(Vec::new());
/// By the lower half of the token.
static WATCHES: Lock<Slab<Weak<Watch>>> = Lock::new(Slab::new());

fn existing_poller(crew: &Crew) -> Option<&'static Poller> {
    POLLERS.lock().get(crew.id()).copied().flatten()
}

fn poller(crew: &Crew) -> Result<&'static Poller> {
    if let Some(poller) = existing_poller(crew) {
        return Ok(poller);
    }
    let fresh = Poller {
        epoll: Epoll::new()?,
        doorbell: Doorbell::new()?,
        deliveries: AtomicU32::new(0),
        tripwire: Once::new(),
    };
    fresh.epoll.add(fresh.doorbell.descriptor(), Event { bits: EPOLLIN | EPOLLET, token: DOORBELL })?;
    let mut pollers = POLLERS.lock();
    let length = pollers.len().max(crew.id() + 1);
    pollers.resize(length, None);
    Ok(pollers[crew.id()].get_or_insert_with(|| Box::leak(Box::new(fresh))))
}

fn deliver(token: u64, events: Events, harvest: Harvest) {
    let watch = WATCHES.lock().get(token as u32 as usize).and_then(Weak::upgrade);
    if let Some(listener) = watch.filter(|watch| watch.token == token).and_then(|watch| watch.listener.upgrade()) {
        listener.notify_from(events, harvest);
    }
}

/// The reactor that the scheduler uses.
pub struct EpollReactor;

impl Reactor for EpollReactor {
    fn wait(&self, crew: &'static Crew, timeout_ns: Option<u64>, awake: &mut dyn FnMut()) {
        let Some(poller) = existing_poller(crew) else { return awake() };
        let (is_look, mut timeout_ns) = (timeout_ns == Some(0), timeout_ns);
        if !is_look && crew.has_several_workers() {
            // Events that a sleeper takes as it wakes would be nowhere that another worker could find them.
            poller.epoll.await_events(timeout_ns.replace(0));
        }
        let mut room = [Event::default(); EVENTS_AT_ONCE];
        poller.deliveries.fetch_add(1, SeqCst);
        let harvest = Harvest(HARVESTS.fetch_add(1, SeqCst) + 1);
        let events = poller.epoll.wait(&mut room, timeout_ns);
        awake();
        for &Event { bits, token } in events {
            if token != DOORBELL {
                deliver(token, Events::from_bits_truncate(bits), harvest);
            } else if is_look {
                // A worker that only looked may have taken the ring that was meant for one that sleeps.
                crew.repeat_ring();
            }
        }
        if poller.deliveries.fetch_sub(1, SeqCst) == 1 && events.len() < EVENTS_AT_ONCE {
            sched::note_look();
        }
    }

    fn await_deliveries(&self, crew: &Crew) {
        let Some(poller) = existing_poller(crew).filter(|poller| poller.deliveries.load(SeqCst) != 0) else { return };
        let deadline = sched::now() + DELIVERY_NS;
        while poller.deliveries.load(SeqCst) != 0 && sched::now() < deadline {
            yield_cpu();
        }
    }

    fn expect_events(&self, crew: &Crew) -> Result<()> {
        let Poller { epoll, doorbell, tripwire, .. } = poller(crew)?;
        let make = || Tripwire::new(epoll, doorbell).map(|fresh| tripwire.get_or_init(|| fresh));
        tripwire.get().map_or_else(make, Ok)?.set(epoll)
    }

    fn await_expected(&self, crew: &Crew) {
        existing_poller(crew).and_then(|poller| poller.tripwire.get()).inspect(|tripwire| tripwire.wait());
    }

    fn end_await(&self, crew: &Crew) {
        if let Some(Poller { doorbell, tripwire, .. }) = existing_poller(crew) {
            tripwire.get().inspect(|tripwire| tripwire.trip(doorbell));
        }
    }

    fn ring(&self, crew: &Crew) {
        existing_poller(crew).inspect(|poller| poller.doorbell.ring());
    }
}

/// A host descriptor, and the crews that watch it.
pub struct Watch {
    descriptor: Arc<HostFd>,
    listener: Weak<dyn Listener>,
    /// A serial number above its place in `WATCHES`, so that it gets no event of that place's last holder.
    token: u64,
    /// Whether its registrations will end with the descriptor.
    is_closing: AtomicBool,
    registrations: Lock<Vec<(&'static Crew, Events)>>,
    /// The last registration: one more than the crew's id, above the events. Written under `registrations`.
    latest: AtomicU64,
}

impl Watch {
    /// A watch that is not yet armed.
    pub fn new(descriptor: Arc<HostFd>, listener: Weak<dyn Listener>) -> Arc<Self> {
        Arc::new_cyclic(|this| {
            static SERIAL: AtomicU32 = AtomicU32::new(0);
            let token = u64::from(SERIAL.fetch_add(1, Relaxed)) << 32 | WATCHES.lock().insert(this.clone()) as u64;
            Self {
                descriptor,
                listener,
                token,
                is_closing: AtomicBool::new(false),
                registrations: Lock::default(),
                latest: AtomicU64::new(0),
            }
        })
    }

    /// Makes the caller's crew watch for `wanted` from now on. What already holds is told once too. `EPERM` if the
    /// host cannot watch such a file.
    #[inline]
    pub fn arm(&self, wanted: Events) -> Result<()> {
        let Some(crew) = Crew::current() else { return Ok(()) };
        let latest = self.latest.load(Relaxed);
        if latest >> 32 == crew.id() as u64 + 1 && Events::from_bits_retain(latest as u32).contains(wanted) {
            return Ok(());
        }
        self.arm_in(crew, wanted)
    }

    /// Like [`Watch::arm`], for a crew that watches something already.
    pub fn arm_in(&self, crew: &'static Crew, wanted: Events) -> Result<()> {
        let mut registrations = self.registrations.lock();
        let present = registrations.iter_mut().find(|(other, _)| other.id() == crew.id());
        let events = present.as_ref().map_or(Events::ALWAYS, |(_, events)| *events) | wanted;
        let event = Event { bits: events.bits() | EPOLLET, token: self.token };
        match present {
            Some((_, present)) if *present == events => {}
            Some((_, present)) => poller(crew)?.epoll.modify(&self.descriptor, event).map(|()| *present = events)?,
            None => {
                poller(crew)?.epoll.add(&self.descriptor, event)?;
                registrations.push((crew, events));
                crew.add_watch();
            }
        }
        self.latest.store((crew.id() as u64 + 1) << 32 | u64::from(events.bits()), Relaxed);
        Ok(())
    }

    /// Undoes every [`Watch::arm`].
    pub fn disarm(&self) {
        let mut registrations = self.registrations.lock();
        self.latest.store(0, Relaxed);
        registrations.drain(..).for_each(|(crew, _)| self.unregister(crew));
    }

    /// Says that the file has no other descriptor, and that this one will be closed with the watch. The kernel then
    /// drops the registrations by itself.
    pub fn expect_close(&self) {
        self.is_closing.store(true, Relaxed);
    }

    fn unregister(&self, crew: &Crew) {
        // This fails only if the descriptor is not registered, which is the aim.
        existing_poller(crew).inspect(|poller| _ = poller.epoll.remove(&self.descriptor));
        crew.remove_watch();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        for (crew, _) in core::mem::take(self.registrations.get_mut()) {
            if self.is_closing.load(Relaxed) { crew.remove_watch() } else { self.unregister(crew) }
        }
        WATCHES.lock().remove(self.token as u32 as usize);
    }
}

/// Moves the watches of a space that has ended to the caller's, for others may be waiting on them.
pub fn adopt_watches(ended: &Crew) {
    existing_poller(ended).inspect(|poller| poller.deliveries.store(0, SeqCst));
    if !ended.has_watches() {
        return;
    }
    let watches: Vec<Weak<Watch>> = WATCHES.lock().iter().map(|(_, watch)| watch.clone()).collect();
    for watch in watches.iter().filter_map(Weak::upgrade) {
        let mut registrations = watch.registrations.lock();
        let Some(index) = registrations.iter().position(|(crew, _)| crew.id() == ended.id()) else { continue };
        let (_, events) = registrations.swap_remove(index);
        watch.latest.store(0, Relaxed);
        watch.unregister(ended);
        drop(registrations);
        if watch.arm(events).is_err()
            && let Some(listener) = watch.listener.upgrade()
        {
            // Its waiters look for themselves, and meet the error when they arm it again.
            listener.notify(events);
        }
    }
}
