//! Hearing of a host descriptor's events.
//!
//! A descriptor is registered with the scheduler of each worker that asks about it, so an event wakes the space that
//! waits for it and no other.
//!
//! Lock order: a watch's registrations, then the scheduler's locks.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use sinter_machine::{HostFd, Lock};

use crate::abi::{Events, Result};
use crate::reactor::{Poller, Registration, Source};
use crate::sched::Scheduler;

/// Who hears of a descriptor's events.
pub trait Listener: Send + Sync {
    /// `events` have come. This runs on any stack, and must not wait. It may be told of events that no longer hold.
    fn notify(&self, events: Events);
}

/// A host descriptor, and the schedulers that watch it.
pub struct Watch {
    this: Weak<Self>,
    descriptor: Arc<HostFd>,
    listener: Weak<dyn Listener>,
    /// Whether its registrations will end with the descriptor.
    is_closing: AtomicBool,
    registrations: Lock<Vec<(&'static Scheduler, Registration)>>,
    /// The last registration: one more than the scheduler's id, above the events. Written under `registrations`.
    latest: AtomicU64,
}

impl Watch {
    /// A watch that is not yet armed.
    pub fn new(descriptor: Arc<HostFd>, listener: Weak<dyn Listener>) -> Arc<Self> {
        let (is_closing, registrations, latest) = Default::default();
        Arc::new_cyclic(|this| Self { this: this.clone(), descriptor, listener, is_closing, registrations, latest })
    }

    /// Makes the caller's scheduler watch for `wanted` from now on. What already holds is told once too. `EPERM` if the
    /// host cannot watch such a file.
    #[inline]
    pub fn arm(&self, wanted: Events) -> Result<()> {
        let Some(scheduler) = Scheduler::current() else { return Ok(()) };
        let latest = self.latest.load(Relaxed);
        if latest >> 32 == scheduler.id() as u64 + 1 && Events::from_bits_retain(latest as u32).contains(wanted) {
            return Ok(());
        }
        self.arm_in(scheduler, wanted)
    }

    /// Like [`Watch::arm`], for a scheduler that watches something already.
    pub fn arm_in(&self, scheduler: &'static Scheduler, wanted: Events) -> Result<()> {
        let mut registrations = self.registrations.lock();
        let present = registrations.iter_mut().find(|(own, _)| own.id() == scheduler.id()).map(|(_, it)| it);
        let events = present.as_ref().map_or(Events::ALWAYS, |present| present.events) | wanted;
        match present {
            Some(present) if present.events == events => {}
            Some(present) => present.change(&self.descriptor, events)?,
            None => {
                let registered = scheduler.add_watch()?.register(&self.descriptor, events, self.this.clone());
                registrations.push((scheduler, registered.inspect_err(|_| scheduler.remove_watch())?));
            }
        }
        self.latest.store((scheduler.id() as u64 + 1) << 32 | u64::from(events.bits()), Relaxed);
        Ok(())
    }

    /// Undoes every [`Watch::arm`].
    pub fn disarm(&self) {
        let mut registrations = self.registrations.lock();
        self.latest.store(0, Relaxed);
        registrations.drain(..).for_each(|registration| self.end(registration));
    }

    fn end(&self, (scheduler, registration): (&Scheduler, Registration)) {
        registration.remove(Some(&*self.descriptor).filter(|_| !self.is_closing.load(Relaxed)));
        scheduler.remove_watch();
    }

    /// Says that the file has no other descriptor, and that this one will be closed with the watch. The kernel then
    /// drops the registrations by itself.
    pub fn expect_close(&self) {
        self.is_closing.store(true, Relaxed);
    }
}

impl Source for Watch {
    fn notify(&self, events: Events) {
        self.listener.upgrade().inspect(|listener| listener.notify(events));
    }

    fn leave(&self, ended: &Poller) {
        let mut registrations = self.registrations.lock();
        let Some(index) = registrations.iter().position(|(_, it)| core::ptr::eq(it.poller, ended)) else { return };
        let (scheduler, registration) = registrations.swap_remove(index);
        self.latest.store(0, Relaxed);
        registration.remove(Some(&self.descriptor));
        scheduler.remove_watch();
        drop(registrations);
        if self.arm(registration.events).is_err() {
            // Its waiters look for themselves, and meet the error when they arm it again.
            Source::notify(self, registration.events);
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        core::mem::take(self.registrations.get_mut()).into_iter().for_each(|registration| self.end(registration));
    }
}
