//! The host kernel, as the rest of the monitor waits for it.

pub mod batch;
pub mod link;
pub mod reactor;
pub mod standin;
mod watched;

pub use link::{fatal, notice};
pub use standin::StandIn;
pub use watched::Watched;
