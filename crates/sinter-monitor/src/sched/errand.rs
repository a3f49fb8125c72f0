//! What a lane owes the host, and how well it knows the host's state.
//!
//! Errands are host calls that were put off so as to be made together. They are run before the lane idles, whenever it
//! looks for host events, and at its next tick at the latest.

use alloc::boxed::Box;
use core::any::Any;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use sinter_machine::{Once, clock, spawn};

use super::{Crew, lane, tick};

/// For how long a look at the host's events stands in for asking the host. To a guest it is a network's delay.
const LOOK_LASTS_NS: u64 = 50_000;

/// A lane's list of errands.
pub trait Errands: Any + Send + Sync {
    /// Runs them all. This happens on any stack, with no lock held, and must not wait.
    fn run(&self);
}

/// A lane's side of this module.
#[derive(Default)]
pub(super) struct Desk {
    errands: Once<Box<dyn Errands>>,
    is_owing: AtomicBool,
    /// When the lane last took all of the host's events, or 0 if its threads may have learnt more since.
    looked_at: AtomicU64,
    /// The one source that they have read since, or 0.
    only_source: AtomicUsize,
}

impl Desk {
    /// Whether the lane has ever had a list of errands, and so serves peers outside the pod.
    #[inline]
    pub(super) fn has_errands(&self) -> bool {
        self.errands.get().is_some()
    }

    #[inline]
    pub(super) fn is_owing(&self) -> bool {
        self.is_owing.load(Relaxed)
    }

    /// Returns whether there were any to run.
    #[inline]
    pub(super) fn run_errands(&self) -> bool {
        let is_owing = self.is_owing.load(Relaxed);
        if is_owing {
            self.is_owing.store(false, Relaxed);
            self.errands.get().inspect(|errands| errands.run());
        }
        is_owing
    }

    #[inline]
    pub(super) fn forget_look(&self) {
        self.looked_at.store(0, Relaxed);
    }
}

/// The errands of the caller's lane, made now if it has none.
#[inline]
pub fn errands<T: Errands>(make: impl FnOnce() -> T) -> Option<&'static T> {
    let errands: &dyn Any = &**lane::current()?.desk.errands.get_or_init(|| Box::new(make()));
    errands.downcast_ref()
}

/// The errands of the caller's lane, if it has ever had any.
#[inline]
pub fn existing_errands<T: Errands>() -> Option<&'static T> {
    let errands: &dyn Any = &**lane::current()?.desk.errands.get()?;
    errands.downcast_ref()
}

/// Says that the caller's lane has errands to run.
#[inline]
pub fn owe_errands() {
    if let Some(lane) = lane::current() {
        lane.desk.is_owing.store(true, Relaxed);
        tick::ensure();
        end_if_orphaned(lane.crew);
    }
}

/// Ends the space if the pod's launcher has been killed, once no lane has errands left.
#[inline]
pub(super) fn end_if_orphaned(crew: &'static Crew) {
    if spawn::is_orphaned() {
        crew.lanes().iter().filter_map(|lane| lane.desk.errands.get()).for_each(|errands| errands.run());
        spawn::exit_space(1);
    }
}

/// Runs the errands of the caller's lane, before something that the outside must see after them.
#[inline]
pub fn run_errands() {
    lane::current().inspect(|lane| _ = lane.desk.run_errands());
}

/// Notes that the caller's lane has just taken all of the host's events.
#[inline]
pub fn note_look() {
    if let Some(lane) = lane::current() {
        lane.desk.looked_at.store(clock::rough(), Relaxed);
        lane.desk.only_source.store(0, Relaxed);
    }
}

/// Notes that the host has just said that `source`, an address, has nothing to read. That is a look at it alone.
#[inline]
pub fn note_empty(source: usize) {
    if let Some(lane) = lane::current() {
        lane.desk.looked_at.store(clock::rough(), Relaxed);
        lane.desk.only_source.store(source, Relaxed);
    }
}

/// Notes that the running thread reads from the host at `source`, an address. What it reads may tell it of events
/// elsewhere that the lane has not seen.
#[inline]
pub fn note_reading(source: usize) {
    let Some(lane) = lane::current() else { return };
    match lane.desk.only_source.load(Relaxed) {
        0 => lane.desk.only_source.store(source, Relaxed),
        other if other != source => lane.desk.forget_look(),
        _ => {}
    }
}

/// Whether the running thread cannot know of an event at `source` that the lane has not seen.
#[inline]
pub fn has_just_looked(source: usize) -> bool {
    lane::current().is_some_and(|lane| {
        [0, source].contains(&lane.desk.only_source.load(Relaxed))
            && clock::rough() < lane.desk.looked_at.load(Relaxed) + LOOK_LASTS_NS
    })
}
