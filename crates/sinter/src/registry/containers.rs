//! The containers that `sinter-runc` lists for the node's commands, since a container cannot reach the registry itself.
//!
//! Each has `container-PID-START.json`, and a control socket of the same stem if a monitor is inside it.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};

use super::find::{connect, folders};
use super::{Found, Kind, make_private, new_socket, own_folders, private_owner};
use crate::{Connection, Context, Error, Result};

const PREFIX: &str = "container-";

/// A running container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Container {
    /// What to call it.
    pub name: String,
    /// Its first process.
    pub pid: i32,
    /// Why it runs on plain Linux, if it does.
    pub reason: Option<String>,
}

/// The place of a container in the registry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing(PathBuf);

/// The stem of the files for the process that has `pid` now, unless that has ended.
fn stem(pid: i32) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let (state, started) = (fields.first()?, fields.get(19)?);
    (*state != "Z").then(|| format!("{PREFIX}{pid}-{started}"))
}

/// A socket for a container to inherit, and for [`Listing::listen`].
pub fn control_socket() -> Result<OwnedFd> {
    new_socket(Kind::Monitor).context("cannot make a control socket")
}

impl Listing {
    /// A place for the container whose first process is `pid`.
    pub fn new(pid: i32) -> Result<Self> {
        let owner = rustix::process::geteuid().as_raw();
        let stem = stem(pid).ok_or_else(|| Error::new(format!("process {pid} has gone")))?;
        let folder = own_folders(owner).into_iter().find(|folder| make_private(folder, owner).is_ok());
        let folder = folder.ok_or_else(|| Error::new("there is no folder for a control socket"))?;
        Ok(Self(folder.join(stem)))
    }

    fn socket(&self) -> PathBuf {
        self.0.with_extension("sock")
    }

    /// Makes `socket` the container's control socket.
    pub fn listen(&self, socket: &OwnedFd) -> Result<()> {
        let bound = SocketAddrUnix::new(self.socket()).and_then(|address| rustix::net::bind(socket, &address));
        bound.and_then(|()| rustix::net::listen(socket, 64)).context(self.socket().display())
    }

    /// A connection to the monitor in the container.
    pub fn connect(&self) -> Option<Connection> {
        connect(&self.socket(), Kind::Monitor, rustix::process::geteuid().as_raw(), false)?.monitor
    }

    /// Has commands find the container.
    pub fn show(&self, container: &Container) -> Result<()> {
        let path = self.0.with_extension("json");
        fs::write(&path, serde_json::to_vec(container).context(path.display())?).context(path.display())
    }

    /// Keeps commands from waiting for a container that cannot answer.
    pub fn hide(&self) {
        // A file that stays is passed over once its process has ended.
        let _ = fs::remove_file(self.0.with_extension("json"));
    }

    /// Removes its files.
    pub fn remove(&self) {
        self.hide();
        let _ = fs::remove_file(self.socket());
    }
}

fn read(path: &Path) -> Option<(Listing, Container)> {
    let name = path.file_name()?.to_str()?.strip_suffix(".json").filter(|name| name.starts_with(PREFIX))?;
    let container: Container = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    (stem(container.pid)? == name).then(|| (Listing(path.with_extension("")), container))
}

/// The containers of this user, or for root of all users, each with its owner.
fn listed() -> impl Iterator<Item = (u32, Listing, Container)> {
    let user = rustix::process::geteuid().as_raw();
    let owned = folders().into_iter().filter_map(|folder| Some((private_owner(&folder)?, folder)));
    owned.filter(move |(owner, _)| user == 0 || *owner == user).flat_map(|(owner, folder)| {
        let found = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| read(&entry.path()));
        found.map(move |(listing, container)| (owner, listing, container))
    })
}

/// Those that have a monitor.
pub(super) fn connect_all() -> impl Iterator<Item = Found> {
    listed().filter(|(.., container)| container.reason.is_none()).filter_map(|(owner, listing, container)| {
        Some(Found {
            pid: container.pid,
            is_contained: true,
            ..connect(&listing.socket(), Kind::Monitor, owner, false)?
        })
    })
}

/// Those that run on plain Linux, by name.
pub(crate) fn plain() -> Vec<Container> {
    let mut plain: Vec<_> = listed().map(|(.., container)| container).filter(|it| it.reason.is_some()).collect();
    plain.sort_by(|left, right| left.name.cmp(&right.name));
    plain
}
