//! The host kernel, as the rest of the monitor waits for it.

pub mod reactor;
mod watched;

pub use watched::Watched;
