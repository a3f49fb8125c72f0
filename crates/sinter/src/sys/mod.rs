//! The host calls that `std` and `rustix` lack, or offer only with a heap.
//!
//! Child stand-ins share the supervisor's memory and its thread-local storage. So nothing here allocates or sets
//! `errno`: `libc` lends only its constants and structures.

pub mod children;
pub mod packet;
pub mod raw;
pub mod signals;
