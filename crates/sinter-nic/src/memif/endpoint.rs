//! The Unix socket where memif's two sides meet.

use crate::error::Error;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use rustix::fd::OwnedFd;
use rustix::fs::{self, FileType};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// The address for `@NAME` or a path. A path is made absolute if it then still fits, as the directory may change.
pub fn address(path: &str) -> Result<SocketAddrUnix> {
    if let Some(name) = path.strip_prefix('@') {
        return SocketAddrUnix::new_abstract_name(name.as_bytes());
    }
    if !path.starts_with('/')
        && let Ok(directory) = rustix::process::getcwd(Vec::new())
        && let Ok(address) = SocketAddrUnix::new([directory.as_bytes(), b"/", path.as_bytes()].concat())
    {
        return Ok(address);
    }
    SocketAddrUnix::new(path)
}

pub fn dial(address: &SocketAddrUnix) -> Result<OwnedFd> {
    let socket = socket()?;
    net::connect(&socket, address).map(|()| socket)
}

/// A server's socket. Its file goes when it is dropped.
pub struct Listener {
    pub socket: OwnedFd,
    address: SocketAddrUnix,
}

impl Listener {
    /// Listens, in place of a dead server's socket if there is one.
    pub fn open(address: &SocketAddrUnix) -> Result<Self> {
        let socket = socket()?;
        if let Some(path) = address.path_bytes()
            && fs::lstat(path).is_ok_and(|found| FileType::from_raw_mode(found.st_mode) == FileType::Socket)
            && dial(address).is_err_and(|errno| errno == Errno::CONNREFUSED)
        {
            fs::unlink(path)?;
        }
        net::bind(&socket, address)?;
        net::listen(&socket, 4)?;
        Ok(Self { socket, address: address.clone() })
    }

    pub fn accept(&self) -> Option<OwnedFd> {
        net::accept_with(&self.socket, FLAGS).ok()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(path) = self.address.path_bytes() {
            // A file that stays is replaced by the next server.
            _ = fs::unlink(path);
        }
    }
}

/// The cause and the fix for a failure to listen or to dial.
pub fn explain(errno: Errno) -> String {
    String::from(match errno {
        Errno::NAMETOOLONG => "the path is longer than 107 bytes; choose a shorter one",
        Errno::ADDRINUSE => "it is in use by another server or file; stop that server or choose another path",
        Errno::ACCESS | Errno::PERM => "permission denied; run as its owner, or change its mode or its directory's",
        Errno::NOENT => "no such file or directory; a server needs the directory, and a client needs a running server",
        Errno::CONNREFUSED => "no server listens there; start the server first",
        Errno::PROTOTYPE => "it is not a memif socket; name the server's socket",
        _ => return format!("{errno}"),
    })
}

/// An error about the socket at `path`.
pub fn error(path: &str, problem: String) -> Error {
    Error::Memif { path: path.into(), problem }
}
