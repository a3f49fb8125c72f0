//! Typed host calls, one module for each family.
//!
//! Monitor memory goes in as references. A guest's memory goes in as an address, which is checked against the window
//! here and against the guest's key by the kernel.

pub(crate) mod barrier;
pub mod batch;
pub(crate) mod capacity;
pub mod errno;
pub mod event;
pub mod event_flag;
pub(crate) mod fd;
pub mod file;
pub mod futex;
pub mod guest_futex;
pub mod identity;
pub mod io;
pub mod ioctl;
pub mod ipc;
pub mod limits;
pub(crate) mod mapped_elf;
pub mod memory;
pub mod namespace;
pub mod packet;
pub mod pagemap;
pub mod path;
pub mod process;
pub mod seccomp;
pub mod segment;
pub mod socket;
pub mod time;
pub mod vdso;
pub mod window;
pub mod xattr;

/// A `timespec`.
#[inline]
pub(crate) fn timespec(nanoseconds: u64) -> [u64; 2] {
    [nanoseconds / 1_000_000_000, nanoseconds % 1_000_000_000]
}
