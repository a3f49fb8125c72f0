//! The tables of sockets in `/proc/net`: the host's, amended with the sockets that the kernel does not know of.

mod tcp;
mod unix;

use alloc::vec::Vec;

use super::amended::Amended;
use crate::file::OpenFile;

/// What stands for `host`, which is the host's entry `name` in a proc file system.
pub(super) fn amend(host: OpenFile, name: &[u8]) -> OpenFile {
    let amend: fn(Vec<u8>) -> Vec<u8> = match name {
        b"tcp" => |text| tcp::amend(text, false),
        b"tcp6" => |text| tcp::amend(text, true),
        b"unix" => unix::amend,
        _ => return host,
    };
    Amended::over(host, move |_, text| Ok(amend(text)))
}
