//! What `stat` and `/proc` say of files that have no inode of their own, such as an eventfd.

use alloc::vec::Vec;

use crate::abi::{PAGE_SIZE, Stat};

/// Linux has one inode for them all, on a file system without a device.
pub fn stat() -> Stat {
    Stat { device: 0x10, inode: 1, links: 1, mode: 0o600, block_size: PAGE_SIZE as i64, ..Stat::default() }
}

/// The text of the link to a file of this kind.
pub fn link_text(kind: &str) -> Vec<u8> {
    ["anon_inode:[", kind, "]"].concat().into_bytes()
}
