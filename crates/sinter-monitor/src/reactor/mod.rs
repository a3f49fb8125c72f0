//! A space's host events, by one edge-triggered epoll instance. The scheduler says when to poll and who sleeps on it.
//!
//! Lock order: a poller's turn, under which sources are told; then its sources, or a worker's flag.

mod quiet;

use alloc::sync::Weak;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use linux_raw_sys::general::{EPOLLET, EPOLLIN};
pub use quiet::Quiet;
use sinter_machine::sys::event::{Doorbell, Epoll, Event};
use sinter_machine::{Guard, HostFd, Lock};
use slab::Slab;

use crate::abi::{Events, Result};

const DOORBELL: u64 = u64::MAX;
const EVENTS_AT_ONCE: usize = 128;

/// A host descriptor that pollers watch. Both calls come on any stack, and must not wait.
pub trait Source: Send + Sync {
    /// `events` have come. They may no longer hold.
    fn notify(&self, events: Events);
    /// The space of `ended` has ended, so the caller's should watch it instead.
    fn leave(&self, ended: &Poller);
}

#[derive(Default)]
struct Sources {
    /// By the lower half of the token. The upper is a serial number, so that none gets an event of its place's last holder.
    by_token: Slab<(u64, Weak<dyn Source>)>,
    serial: u32,
}

/// One space's epoll instance, and who hears of its events.
pub struct Poller {
    epoll: Epoll,
    doorbell: Doorbell,
    sources: Lock<Sources>,
    /// Held from taking events until they are delivered, so that whoever polls next finds them in one place or the other.
    turn: Lock<()>,
    /// How many polls have begun, and the number of the last that has delivered all that there was.
    begun: AtomicU64,
    completed: AtomicU64,
}

/// A source's entry in a poller.
#[derive(Clone, Copy)]
pub struct Registration {
    /// The poller.
    pub poller: &'static Poller,
    /// What it watches for.
    pub events: Events,
    token: u64,
}

/// A moment in the order of a poller's polls.
#[derive(Clone, Copy)]
pub struct Polls(&'static Poller, u64);

impl Polls {
    /// Whether a poll has begun and completed since, so that every event from before has been delivered.
    #[inline]
    pub fn is_superseded(self) -> bool {
        self.0.completed.load(Acquire) > self.1
    }
}

impl Registration {
    fn event(&self) -> Event {
        Event { bits: self.events.bits() | EPOLLET, token: self.token }
    }

    /// Changes what it watches for.
    pub fn change(&mut self, descriptor: &HostFd, events: Events) -> Result<()> {
        let changed = Self { events, ..*self };
        self.poller.epoll.modify(descriptor, changed.event()).map(|()| *self = changed)
    }

    /// Ends it. Without the descriptor, the kernel drops its entry by itself when the file is closed.
    pub fn remove(self, descriptor: Option<&HostFd>) {
        // This fails only if the descriptor is not registered, which is the aim.
        let _ = descriptor.map(|descriptor| self.poller.epoll.remove(descriptor));
        self.poller.sources.lock().by_token.remove(self.token as u32 as usize);
    }
}

impl Poller {
    /// One with no source.
    pub fn new() -> Result<Self> {
        let (epoll, doorbell, (sources, turn, begun, completed)) =
            (Epoll::new()?, Doorbell::new()?, Default::default());
        epoll.add(doorbell.descriptor(), Event { bits: EPOLLIN | EPOLLET, token: DOORBELL })?;
        Ok(Self { epoll, doorbell, sources, turn, begun, completed })
    }

    /// Tells `source` of a descriptor's `events` from now on, and once of those that hold already.
    pub fn register(
        &'static self,
        descriptor: &HostFd,
        events: Events,
        source: Weak<dyn Source>,
    ) -> Result<Registration> {
        let mut sources = self.sources.lock();
        sources.serial = sources.serial.wrapping_add(1);
        let token = u64::from(sources.serial) << 32 | sources.by_token.vacant_key() as u64;
        sources.by_token.insert((token, source));
        drop(sources);
        let registration = Registration { poller: self, events, token };
        self.epoll
            .add(descriptor, registration.event())
            .inspect_err(|_| registration.remove(None))
            .map(|()| registration)
    }

    /// A descriptor that is readable while it has events.
    pub fn descriptor(&self) -> &HostFd {
        self.epoll.descriptor()
    }

    /// Ends a [sleep](Poller::sleep).
    pub fn ring(&self) {
        self.doorbell.ring();
    }

    /// Moves every source to the caller's space.
    pub fn hand_over(&self) {
        let sources: Vec<_> = self.sources.lock().by_token.iter().map(|(_, (_, source))| source.clone()).collect();
        sources.iter().filter_map(Weak::upgrade).for_each(|source| source.leave(self));
    }

    /// The present moment.
    #[inline]
    pub fn polls(&'static self) -> Polls {
        Polls(self, self.begun.load(SeqCst))
    }

    /// Delivers every event that has come, and says whether it has taken a ring of the doorbell. Unless it `must`, it
    /// leaves the events to another worker that is at it.
    pub fn poll(&self, quiet: &Quiet, must: bool) -> bool {
        let Some(turn) = (if must { Some(self.turn.lock()) } else { self.turn.try_lock() }) else { return false };
        let number = self.begun.fetch_add(1, SeqCst) + 1;
        quiet.lower_flag(self.descriptor());
        let (mut found, mut was_rung) = (0, false);
        loop {
            let mut room = [Event::default(); EVENTS_AT_ONCE];
            let events = self.epoll.wait(&mut room, Some(0));
            was_rung |= self.deliver(quiet, &turn, events);
            found += events.len();
            // Each descriptor is listed at most once, so any more came after this began.
            if events.len() < EVENTS_AT_ONCE || found > self.sources.lock().by_token.len() {
                break;
            }
        }
        self.completed.store(number, Release);
        quiet.note_poll(found);
        was_rung
    }

    /// Sleeps until there are events or the doorbell rings, calls `wake_up`, and then delivers the events. Unless the
    /// caller `is_alone` in its space, it takes them only once it is awake, for another worker could not find them meanwhile.
    pub fn sleep(&self, quiet: &Quiet, timeout_ns: Option<u64>, is_alone: bool, wake_up: impl FnOnce()) -> bool {
        if !is_alone {
            self.epoll.await_events(timeout_ns);
            wake_up();
            return self.poll(quiet, true);
        }
        let (number, mut room) = (self.begun.fetch_add(1, SeqCst) + 1, [Event::default(); EVENTS_AT_ONCE]);
        let events = self.epoll.wait(&mut room, timeout_ns);
        wake_up();
        let was_rung = self.deliver(quiet, &self.turn.lock(), events);
        if (1..EVENTS_AT_ONCE).contains(&events.len()) {
            self.completed.store(number, Release);
            quiet.note_poll(events.len());
        }
        was_rung
    }

    fn deliver(&self, quiet: &Quiet, _turn: &Guard<()>, events: &[Event]) -> bool {
        quiet.delivering(|| {
            for &Event { bits, token } in events {
                let own = |(own, source): &(u64, Weak<dyn Source>)| (*own == token).then(|| source.upgrade())?;
                let source = self.sources.lock().by_token.get(token as u32 as usize).and_then(own);
                source.inspect(|source| source.notify(Events::from_bits_truncate(bits)));
            }
        });
        events.iter().any(|&Event { token, .. }| token == DOORBELL)
    }
}
