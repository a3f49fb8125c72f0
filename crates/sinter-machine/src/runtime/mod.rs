//! What the monitor has in the place of a C library: its memory, host threads, fibers, locks and clocks.

pub mod arena;
pub mod boot;
pub(crate) mod cell;
pub mod clock;
pub mod descriptor_cache;
pub mod fiber;
pub mod heap;
pub(crate) mod holder;
pub(crate) mod lock;
pub(crate) mod parking;
mod reason;
pub mod reboot;
pub(crate) mod recovery;
pub mod shared;
pub mod spawn;
pub(crate) mod stack;
pub mod staging;
pub mod standby;
pub mod timers;
pub mod worker;
