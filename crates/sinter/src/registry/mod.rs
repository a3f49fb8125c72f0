//! The control sockets by which running pods are found.
//!
//! Each pod listens on `PID.sock` in a folder that only its owner can enter: `$SINTER_RUNTIME_DIR` if that is set,
//! or else the first that can be made of `/run/sinter` (for root), `$XDG_RUNTIME_DIR/sinter` and `/tmp/sinter-UID`.

mod find;

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub use self::find::{Found, Wanted, all, find};
use crate::{Context, Error, Result};

/// A pod's control socket. Its file goes when it is dropped.
#[derive(Debug)]
pub(crate) struct Listener {
    socket: OwnedFd,
    path: PathBuf,
    owner: u32,
}

impl Listener {
    pub fn open() -> Result<Self> {
        let owner = rustix::process::geteuid().as_raw();
        let mut outcome = Err(Error::new("there is no folder for a control socket"));
        for folder in own_folders(owner) {
            let step = format_args!("cannot make a control socket in {}", folder.display());
            outcome = Self::open_in(&folder, owner).context(step);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn open_in(folder: &Path, owner: u32) -> io::Result<Self> {
        if !folder.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        if private_owner(folder) != Some(owner) {
            return Err(io::Error::other("it is not a folder of this user's with mode 700"));
        }
        let socket = new_socket()?;
        let pid = std::process::id();
        // The name may be taken by a pod that was killed, or by one in another pid namespace.
        for attempt in 0u32.. {
            let path = folder.join(if attempt == 0 { format!("{pid}.sock") } else { format!("{pid}-{attempt}.sock") });
            match rustix::net::bind(&socket, &SocketAddrUnix::new(&path)?) {
                Err(Errno::ADDRINUSE) => continue,
                other => other?,
            }
            let listener = Self { socket, path, owner };
            rustix::net::listen(&listener.socket, 64)?;
            return Ok(listener);
        }
        Err(Errno::ADDRINUSE.into())
    }

    /// The next client, if it is the pod's owner or root.
    pub fn accept(&self) -> Option<OwnedFd> {
        let client = rustix::net::accept_with(&self.socket, SocketFlags::CLOEXEC).ok()?;
        [0, self.owner].contains(&peer(&client)?.uid).then_some(client)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A file that stays is stale, and the next command that meets it removes it.
        let _ = fs::remove_file(&self.path);
    }
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
}

/// Who is at the other end. The pid is 0 if it is in another pid namespace, which `rustix` does not expect.
fn peer(socket: &OwnedFd) -> Option<libc::ucred> {
    use std::os::fd::AsRawFd;
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the pointer and the length are those of `peer`, which is what `SO_PEERCRED` writes.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
    };
    (status == 0).then_some(peer)
}

fn own_folders(user: u32) -> Vec<PathBuf> {
    if let Some(folder) = std::env::var_os("SINTER_RUNTIME_DIR") {
        return vec![folder.into()];
    }
    let session =
        std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|path| private_owner(path) == Some(user));
    let folders = [(user == 0).then(|| "/run/sinter".into()), session.map(|path| path.join("sinter"))];
    folders.into_iter().flatten().chain([format!("/tmp/sinter-{user}").into()]).collect()
}

/// The owner of `folder`, if it is a real folder that nobody else can enter.
fn private_owner(folder: &Path) -> Option<u32> {
    let status = fs::symlink_metadata(folder).ok()?;
    (status.is_dir() && status.mode() & 0o077 == 0).then(|| status.uid())
}
