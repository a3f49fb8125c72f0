//! Opening a file to execute it.

use alloc::vec::Vec;

use sinter_machine::HostFd;

/// A regular file that its opener may execute.
pub struct Executable {
    /// The file, open for reading.
    pub file: HostFd,
    /// Its path from the opener's root.
    pub path: Vec<u8>,
}
