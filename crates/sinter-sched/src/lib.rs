//! The scheduler's core. It takes events and the time, and gives [`Action`]s. It makes no host call and reads no clock,
//! so the same code runs in the monitor, in the simulator under `tests/`, and under loom.
//!
//! Each [`Space`] has up to one run queue for each CPU, and a [`Worker`] runs threads only while it holds one. A woken
//! thread waits on a run queue. A preempted one, or one with a class or a quota, waits in the space's fair queue, which
//! all its workers share.
//!
//! # States of a run queue
//!
//! | State | Its worker | Who ends the state |
//! | --- | --- | --- |
//! | Searching | Is awake, and will look for threads before it does anything else | The worker |
//! | Running | Runs a thread, and looks again at the next switch or tick | The worker, or the watchdog |
//! | Sleeping, polling | Sleeps on its futex, or on the space's host events | Anyone, who then wakes the worker |
//! | Blocked | Is stuck in a host call or a page fault | The worker, or anyone who gives the queue to a spare worker |
//! | Vacant | There is none | Whoever gives it a spare worker |
//!
//! # Why no wake-up is lost
//!
//! **A waker queues the thread and then reads the state. A worker publishes that it sleeps and then reads the queues.**
//! Both take the queue's lock, so at least one sees what the other did. A waker may put off reading the state, but only
//! until it idles, blocks or has a tick. The watchdog stands behind a worker that gets to none of those.
//!
//! Lock order: a space's spare workers, then any one of a run queue, the fair queue or the pending wake-ups. No action is
//! given with a lock held.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod account;
mod blocking;
mod event;
mod fair;
mod hint;
mod idle;
mod pod;
mod priority;
mod quota;
mod runqueue;
mod space;
mod switch;
mod tick;
pub mod tuning;
mod wake;
mod watchdog;
mod worker;

pub use blocking::Spare;
pub use event::{Action, Actions, NEVER, Platform};
pub use idle::{Search, Sleep};
pub use pod::{Pod, Settings};
pub use priority::Entity;
pub use quota::{CommonClock, Quota};
pub use space::Space;
pub use tick::Verdict;
pub use worker::Worker;
