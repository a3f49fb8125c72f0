//! What depends on the CPU.

pub(crate) mod x86_64;
