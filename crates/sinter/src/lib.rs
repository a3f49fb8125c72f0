//! The supervisor's side of Sinter: launching a pod, joining one, and standing in for a program.
//!
//! A process that uses [`Pod`] or [`StandIn`] must have no other thread that takes signals or locks. To start a program it
//!
//! 1. captures what the program inherits, with [`Program::inherit`], before it opens or changes anything;
//! 2. blocks all signals, with [`Signals::capture`];
//! 3. gets a [`Connection`], from [`Pod::launch`] or [`registry::find`];
//! 4. calls [`Program::start`], and then [`StandIn::serve`] until the program ends;
//! 5. calls [`Pod::finish`] if it launched the pod, and ends as the program did, with [`end_with`].
//!
//! Rust's `main` ignores SIGPIPE and opens closed standard streams, and a guest would inherit both. So such a
//! process should be `#![no_main]`.

mod child;
pub mod cli;
mod connection;
mod error;
mod hardening;
mod host_calls;
mod image;
mod lookup;
mod peer;
mod pod;
mod podfile;
mod program;
pub mod registry;
mod standin;
mod style;
mod sys;
pub mod text;
mod up;
mod user;

pub use cli::doctor::has_keys;
pub use cli::options::{PodOptions, duration as parse_duration};
pub use connection::{Answer, Connection};
pub use error::{Context, Error, Result};
pub use host_calls::host_calls;
pub use lookup::find as find_program;
pub use pod::Pod;
pub use program::Program;
pub use standin::{StandIn, Step, end_with, wait_readable};
pub use sys::packet;
pub use sys::signals::{Signals, kill};
