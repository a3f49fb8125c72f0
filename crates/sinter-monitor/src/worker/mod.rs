//! The top of the monitor: starting the first worker and programs, and the loop that runs a task.

mod boot;
mod crash;
mod deliver;
mod run;
mod spawn;

pub use boot::boot;
pub use spawn::{spawn, take_up};
