//! The scheduler. It knows only threads with an interrupt flag and a [`Standing`].
//!
//! A [`Crew`] is the workers of one space. It has a fixed number of lanes, each with a run queue, and a worker runs
//! threads only while it holds a lane. A worker that sleeps in a host call loses its lane to a spare one.
//!
//! Lock order: a timer's place, a crew's timers; a lane's queue; a lane's bells; the overseer's wards, a crew's jobs.
//! None is held while another module's code runs.

mod affinity;
mod aim;
mod balance;
mod crew;
mod crowd;
pub mod device;
mod errand;
mod idle;
mod lane;
mod lookout;
mod overseer;
mod pace;
mod queue;
mod ready;
mod revive;
mod sharing;
mod spare;
mod standing;
mod switch;
mod thread;
mod tick;
mod timer;
mod vigil;

pub use affinity::{CpuMask, affinity, set_affinity};
pub use crew::{Crew, Reactor, Settings, configure, settings};
pub use errand::{
    Errands, errands, existing_errands, has_just_looked, note_empty, note_look, note_reading, owe_errands, run_errands,
};
pub use revive::{rescue, work_again};
pub use sinter_machine::clock::now;
pub use spare::{host_call, lengthy_host_call, slow_host_call, work};
pub use standing::{Share, Standing};
pub use switch::{migrate, park, yield_now};
pub use thread::{Launch, Thread, with_current};
pub use tick::{attend, checkpoint, poll_host, poll_host_when_due};
pub use timer::{Expire, Timer, soon};

/// A suspended thread.
type Fiber = sinter_machine::fiber::Fiber<Thread>;
