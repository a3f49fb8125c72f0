//! The control sockets by which running pods are found.
//!
//! A pod listens in a folder that only its owner can enter: `$SINTER_RUNTIME_DIR` if that is set, or else the first that
//! can be made of `/run/sinter` (for root), `$RUNTIME_DIRECTORY/sinter` (for a service of systemd's),
//! `$XDG_RUNTIME_DIR/sinter` and `/tmp/sinter-UID`.

pub mod containers;
mod find;
mod found;
pub(crate) mod protocol;

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub(crate) use self::find::mention_foreign;
pub use self::find::{all, find};
pub use self::found::{Found, Wanted};
pub(crate) use self::found::{Snapshot, Supervisor};
use crate::text::say;
use crate::{Context, Error, Result};

/// Who answers on a control socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The pod's first monitor, on `PID.sock`.
    Monitor,
    /// The supervisor of `sinter up`, on `PID.up`.
    Supervisor,
}

impl Kind {
    fn extension(self) -> &'static str {
        if self == Self::Monitor { "sock" } else { "up" }
    }
}

/// A pod's control socket. Its file goes when it is dropped.
#[derive(Debug)]
pub(crate) struct Listener {
    socket: OwnedFd,
    path: PathBuf,
    /// `None` in a container, whose users are not the node's.
    owner: Option<u32>,
}

impl Listener {
    pub fn open(kind: Kind) -> Result<Self> {
        let owner = rustix::process::geteuid().as_raw();
        let mut outcome = Err(Error::new("there is no folder for a control socket"));
        for folder in own_folders(owner) {
            let step = format_args!("cannot make a control socket in {}", folder.display());
            outcome = Self::open_in(&folder, kind, owner).context(step);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// A pod can do without this one, so a failure is only a warning.
    pub fn for_monitor() -> Option<Self> {
        let warn = |error: &Error| say(format_args!("{error}; `sinter ps` and the like will not find this pod"));
        Self::open(Kind::Monitor).inspect_err(warn).ok()
    }

    /// Closes this process's copy, and leaves the file to the process that has another.
    pub fn disown(mut self) {
        self.path.clear();
    }

    /// Clients take whoever has called this last for the pod's supervisor.
    pub fn listen(&self) -> rustix::io::Result<()> {
        rustix::net::listen(&self.socket, 64)
    }

    /// One whose file is somebody else's to remove.
    pub fn adopt(socket: OwnedFd) -> Self {
        Self { socket, path: PathBuf::new(), owner: None }
    }

    fn open_in(folder: &Path, kind: Kind, owner: u32) -> io::Result<Self> {
        make_private(folder, owner)?;
        let socket = new_socket(kind)?;
        let pid = std::process::id();
        // The name may be taken by a pod that was killed, or by one in another pid namespace.
        for attempt in 0u32.. {
            let stem = if attempt == 0 { pid.to_string() } else { format!("{pid}-{attempt}") };
            let path = folder.join(stem).with_extension(kind.extension());
            match rustix::net::bind(&socket, &SocketAddrUnix::new(&path)?) {
                Err(Errno::ADDRINUSE) => continue,
                other => other?,
            }
            let listener = Self { socket, path, owner: Some(owner) };
            listener.listen()?;
            return Ok(listener);
        }
        Err(Errno::ADDRINUSE.into())
    }

    /// The next client, if it is the pod's owner or root.
    pub fn accept(&self) -> Option<OwnedFd> {
        let client = rustix::net::accept_with(&self.socket, SocketFlags::CLOEXEC).ok()?;
        let user = peer(&client)?.uid;
        self.owner.is_none_or(|owner| [0, owner].contains(&user)).then_some(client)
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

fn new_socket(kind: Kind) -> rustix::io::Result<OwnedFd> {
    rustix::net::socket_with(
        AddressFamily::UNIX,
        if kind == Kind::Monitor { SocketType::SEQPACKET } else { SocketType::STREAM },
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

/// What the parent user namespace calls `user`. Every user of rootless Podman is root in its own, and they share one `/tmp`.
fn outside_namespace(user: u32) -> Option<u32> {
    fs::read_to_string("/proc/self/uid_map").ok()?.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|word| word.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        outside.checked_add(user.checked_sub(inside).filter(|offset| *offset < count)?)
    })
}

fn own_folders(user: u32) -> Vec<PathBuf> {
    if let Some(folder) = std::env::var_os("SINTER_RUNTIME_DIR") {
        return vec![folder.into()];
    }
    let session =
        std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|path| private_owner(path) == Some(user));
    // Its own /tmp may be one that nobody else sees. Only a folder right below /run is looked for.
    let service = std::env::var_os("RUNTIME_DIRECTORY")
        .and_then(|folders| std::env::split_paths(&folders).find(|folder| folder.parent() == Some("/run".as_ref())));
    let parents = [(user == 0).then(|| "/run".into()), service, session];
    parents
        .into_iter()
        .flatten()
        .map(|parent| parent.join("sinter"))
        .chain([format!("/tmp/sinter-{}", outside_namespace(user).unwrap_or(user)).into()])
        .collect()
}

fn make_private(folder: &Path, owner: u32) -> io::Result<()> {
    if !folder.exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    if private_owner(folder) != Some(owner) {
        return Err(io::Error::other("it is not a folder of this user's with mode 700"));
    }
    Ok(())
}

/// The owner of `folder`, if it is a real folder that nobody else can enter.
fn private_owner(folder: &Path) -> Option<u32> {
    let status = fs::symlink_metadata(folder).ok()?;
    (status.is_dir() && status.mode() & 0o077 == 0).then(|| status.uid())
}
