//! What the core needs of its driver, and what it asks of it.

use super::priority::Entity;
use super::space::Space;
use super::worker::Worker;

/// Stands for no deadline. All times are nanoseconds of one monotonic clock, and none is 0.
pub const NEVER: u64 = u64::MAX;

/// The driver's types.
pub trait Platform: Default + 'static {
    /// The right to run a thread.
    type Thread: Send;
    /// What the driver keeps with each space.
    type Space: Default + Sync;
    /// What the driver keeps with each worker.
    type Worker: Default + Sync;

    /// The core's part of a thread.
    fn entity(thread: &Self::Thread) -> &Entity<Self>;
}

/// Something that the driver must do before it tells the core of the worker's next event.
pub enum Action<P: Platform> {
    /// Wake a worker that sleeps on its [futex](Worker::futex).
    Wake(&'static Worker<P>),
    /// Wake the worker that sleeps on the space's host events.
    Ring(&'static Space<P>),
    /// Ring the doorbells of other monitors that the space's workers have [put off](Worker::defer_ring).
    RingPeers(&'static Space<P>),
    /// Make a worker, which may be the caller, [tick](Worker::tick) before it runs more guest code. Leave its host call
    /// alone, if it is in one.
    Preempt(&'static Worker<P>),
    /// The same, and interrupt its host call. It then starts the spare worker that its space lacks.
    Interrupt(&'static Worker<P>),
    /// Make the calling worker tick at this time, which may be [`NEVER`], in the place of an earlier request.
    SetAlarm(u64),
    /// Have the watchdog [told](Space::on_host_event) once, when the space has host events.
    Watch(&'static Space<P>),
    /// Wake the watchdog.
    WakeWatchdog,
}

/// Where the core puts its actions.
pub trait Actions<P: Platform>: Fn(Action<P>) + Copy {}

impl<P: Platform, F: Fn(Action<P>) + Copy> Actions<P> for F {}
