//! The scheduler's driver. [`sinter_sched`] makes every decision, and its first page has the states and the invariant.
//! This module tells it of events and the time, switches fibers, and makes the host calls that it asks for.
//!
//! Lock order: a timer's place, a scheduler's timers; then the core's locks. None is held while another module's code runs.

mod affinity;
mod blocking;
pub mod device;
pub mod mailbox;
mod quota;
mod scheduler;
mod switch;
mod thread;
mod tick;
mod timer;
mod usage;
mod watchdog;
mod worker;

pub use affinity::{CpuMask, affinity, set_affinity};
pub use blocking::{host_call, slow_host_call};
pub use quota::Quota;
pub use scheduler::{Scheduler, configure, settings};
pub use sinter_machine::clock::now;
pub use sinter_sched::Settings;
pub use switch::{migrate, park, yield_now};
pub use thread::{Launch, Thread, with_current};
pub use tick::{begin_event_wait, checkpoint, poll_host, polls, tick};
pub use timer::{Expire, Timer, soon};
pub use usage::Usage;
pub use watchdog::start_watchdog;
pub use worker::work;

/// A suspended thread.
type Fiber = sinter_machine::fiber::Fiber<Thread>;
type Space = sinter_sched::Space<Monitor>;
type Worker = sinter_sched::Worker<Monitor>;

/// Names the monitor's types to the core.
#[derive(Default)]
struct Monitor;

impl sinter_sched::Platform for Monitor {
    type Thread = Fiber;
    type Space = Scheduler;
    type Worker = worker::Local;

    #[inline(always)]
    fn entity(thread: &Fiber) -> &sinter_sched::Entity<Self> {
        &thread.payload().entity
    }
}
