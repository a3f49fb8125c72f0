//! Who is waiting for something to happen to an object.
//!
//! Observers run under the queue's lock, so it comes before any lock that they take. Wake with the object's own lock
//! released, after changing the object under that lock or with a `SeqCst` store.

use alloc::sync::Arc;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use sinter_machine::Lock;

use super::list::List;
use super::{Until, block};
use crate::abi::{Events, Result};
use crate::sched::Thread;

/// Something that stays on a queue, as an epoll entry does.
pub trait Observer: Send + Sync {
    /// `events`, one of which it asked for, have happened. Returns whether it woke a thread. It must not wait.
    fn notify(&self, events: Events) -> bool;
}

/// A place in a queue. Exclusive entries stand behind all others, in the order in which they came.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

const EXCLUSIVE: u64 = 1 << 63;
/// What a longer list asks for is not worked out again when an entry leaves it.
const SHORT_LIST: usize = 8;

struct Entry<T: ?Sized> {
    who: Arc<T>,
    interest: Events,
}

#[derive(Default)]
struct Lists {
    sleepers: List<Ticket, Entry<Thread>>,
    /// The ticket of an observer that is not exclusive is its address.
    observers: List<Ticket, Entry<dyn Observer>>,
    /// Those of the others, by address.
    exclusive_tickets: List<usize, Ticket>,
    issued: u64,
}

/// The threads and observers that wait on one object.
#[derive(Default)]
pub struct WaitQueue {
    lists: Lock<Lists>,
    /// All that the sleepers ask for, and perhaps more. Zero if there are none. Written under `lists`.
    sleepers_want: AtomicU32,
    /// Likewise for the observers.
    observers_want: AtomicU32,
    /// What the object has [posted](WaitQueue::post), or 0.
    posted: AtomicU32,
}

impl Ticket {
    /// Of the exclusive entries, a plain wake-up goes to one only.
    fn is_exclusive(self) -> bool {
        self.0 >= EXCLUSIVE
    }
}

impl Lists {
    #[inline]
    fn issue(&mut self, exclusive: bool) -> Ticket {
        self.issued += 1;
        Ticket(if exclusive { self.issued | EXCLUSIVE } else { self.issued })
    }

    fn take_observer(&mut self, address: usize) -> Option<Entry<dyn Observer>> {
        self.observers.remove(self.exclusive_tickets.remove(address).unwrap_or(Ticket(address as u64)))
    }
}

/// All that a list asks for. It is no more than `bound`, which stands for it if the list is long.
#[inline]
fn union<T: ?Sized>(list: &List<Ticket, Entry<T>>, bound: u32) -> u32 {
    let mut entries = list.iter().map(|(_, entry)| entry.interest.bits());
    let bits = entries.by_ref().take(SHORT_LIST).fold(0, |bits, more| bits | more);
    if entries.next().is_some() { bound } else { bits }
}

impl WaitQueue {
    /// An empty queue.
    pub const fn new() -> Self {
        let lists = Lock::new(Lists {
            sleepers: List::new(),
            observers: List::new(),
            exclusive_tickets: List::new(),
            issued: 0,
        });
        Self { lists, sleepers_want: AtomicU32::new(0), observers_want: AtomicU32::new(0), posted: AtomicU32::new(0) }
    }

    /// Suspends the running thread until `attempt` gives a value. It is tried again after each wake-up for `interest`,
    /// an error or a hang-up. Try it once before calling this, which is slower.
    #[inline]
    pub fn wait<T>(
        &self,
        thread: &Arc<Thread>,
        interest: Events,
        until: Until,
        attempt: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        self.wait_as(thread, interest, false, until, attempt)
    }

    /// Like [`WaitQueue::wait`], but one wake-up goes to one such thread only. Whoever gets a value and leaves more
    /// behind must wake the queue again.
    #[inline]
    pub fn wait_exclusively<T>(
        &self,
        thread: &Arc<Thread>,
        interest: Events,
        until: Until,
        attempt: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        self.wait_as(thread, interest, true, until, attempt)
    }

    #[inline]
    fn wait_as<T>(
        &self,
        thread: &Arc<Thread>,
        interest: Events,
        exclusive: bool,
        until: Until,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        loop {
            let ticket = self.enlist(thread, interest, exclusive);
            if let Some(value) = attempt() {
                self.delist(ticket);
                return Ok(value);
            }
            let outcome = block(thread, until);
            self.delist(ticket);
            if let Some(value) = attempt() {
                return Ok(value);
            }
            outcome?;
        }
    }

    /// Has `thread` woken once, by the next wake-up for `interest`. For waiting on several queues.
    #[inline]
    pub fn enlist(&self, thread: &Arc<Thread>, interest: Events, exclusive: bool) -> Ticket {
        let interest = interest | Events::ALWAYS;
        let mut lists = self.lists.lock();
        let ticket = lists.issue(exclusive);
        lists.sleepers.insert(ticket, Entry { who: thread.clone(), interest });
        self.sleepers_want.store(self.sleepers_want.load(Relaxed) | interest.bits(), SeqCst);
        ticket
    }

    /// Undoes [`WaitQueue::enlist`], if no wake-up has.
    #[inline]
    pub fn delist(&self, ticket: Ticket) {
        if self.sleepers_want.load(Relaxed) != 0 {
            let mut lists = self.lists.lock();
            lists.sleepers.remove(ticket);
            self.sleepers_want.store(union(&lists.sleepers, self.sleepers_want.load(Relaxed)), Relaxed);
        }
    }

    /// Adds an observer, or changes what it asks for.
    pub fn observe(&self, observer: Arc<dyn Observer>, interest: Events, exclusive: bool) {
        let (address, interest) = (Arc::as_ptr(&observer).addr(), interest | Events::ALWAYS);
        let mut lists = self.lists.lock();
        lists.take_observer(address);
        let ticket = if exclusive { lists.issue(true) } else { Ticket(address as u64) };
        if exclusive {
            lists.exclusive_tickets.insert(address, ticket);
        }
        lists.observers.insert(ticket, Entry { who: observer, interest });
        self.observers_want.store(union(&lists.observers, self.observers_want.load(Relaxed) | interest.bits()), SeqCst);
    }

    /// Removes an observer. It is not being notified when this returns.
    pub fn forget(&self, observer: &dyn Observer) {
        let mut lists = self.lists.lock();
        let removed = lists.take_observer(core::ptr::from_ref(observer).addr());
        self.observers_want.store(union(&lists.observers, self.observers_want.load(Relaxed)), Relaxed);
        drop(lists);
        drop(removed);
    }

    /// All that anyone on the queue asks for, and perhaps more if they are many.
    #[inline]
    pub fn interest(&self) -> Events {
        Events::from_bits_retain(self.sleepers_want.load(SeqCst) | self.observers_want.load(SeqCst))
    }

    /// Lets observers know the object's whole readiness without asking it. An object that ever posts must do so under
    /// its own lock at every change, before it wakes anyone. `readiness` may give nothing, to have them ask.
    #[inline]
    pub fn post(&self, readiness: impl FnOnce() -> Events) {
        let events = if self.observers_want.load(Relaxed) == 0 { 0 } else { readiness().bits() };
        if self.posted.load(Relaxed) != events {
            self.posted.store(events, Release);
        }
    }

    /// What the object has posted. An observer must ask the object itself once after it has changed what it observes,
    /// for a change at that moment may be neither seen here nor told.
    #[inline]
    pub fn posted(&self) -> Option<Events> {
        Some(Events::from_bits_retain(self.posted.load(Acquire))).filter(|events| !events.is_empty())
    }

    /// Tells those who ask for any of `events`. An error or a hang-up reaches every exclusive one too.
    #[inline]
    pub fn wake(&self, events: Events) {
        if self.interest().intersects(events) {
            self.wake_interested(events);
        }
    }

    /// Tells everyone.
    #[inline]
    pub fn wake_all(&self) {
        self.wake(Events::all());
    }

    fn wake_interested(&self, events: Events) {
        let (for_all, mut taken) = (events.intersects(Events::ALWAYS), false);
        let mut lists = self.lists.lock();
        if !lists.sleepers.is_empty() {
            let (mut next, mut left_want) = (Ticket(0), 0);
            while let Some((ticket, sleeper)) = lists.sleepers.seek(next) {
                if taken {
                    left_want = self.sleepers_want.load(Relaxed);
                    break;
                }
                next = Ticket(ticket.0 + 1);
                if sleeper.interest.intersects(events) {
                    taken = ticket.is_exclusive() && !for_all;
                    sleeper.who.wake();
                    lists.sleepers.remove(ticket);
                } else {
                    left_want |= sleeper.interest.bits();
                }
            }
            self.sleepers_want.store(left_want, Relaxed);
        }
        for (ticket, observer) in lists.observers.iter() {
            if taken && ticket.is_exclusive() {
                break;
            }
            if observer.interest.intersects(events) {
                taken |= observer.who.notify(events) && ticket.is_exclusive() && !for_all;
            }
        }
    }
}
