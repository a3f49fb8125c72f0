//! Finds running pods, and asks them how they are.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use sinter_control::pod::{Command, Event};
use sinter_control::report::Status;

use super::{new_socket, own_folders, peer, private_owner};
use crate::text::{nearest, printable, say};
use crate::{Connection, Error, Result};

/// How long a pod may take to answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// A younger socket that refuses connections may be just about to listen.
const STALE_AGE: Duration = Duration::from_secs(2);

/// A running pod.
#[derive(Debug)]
pub struct Found {
    /// The pid of its supervisor, or 0 if that is in another pid namespace.
    pub pid: i32,
    /// The user who started it.
    pub owner: u32,
    /// Its name.
    pub name: String,
    /// A connection to its monitor.
    pub connection: Connection,
}

/// Which lists a [`Status`] should have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    /// That of the processes.
    pub processes: bool,
    /// That of the connections.
    pub connections: bool,
}

impl Found {
    /// How the pod is now. `None` if it has ended.
    pub fn status(&self, wanted: Wanted) -> Result<Option<Status>> {
        self.ask(wanted)?;
        self.answer(PATIENCE)
    }

    fn ask(&self, Wanted { processes, connections }: Wanted) -> Result<()> {
        self.connection.send(&Command::Status { processes, connections }, &[])
    }

    fn answer(&self, patience: Duration) -> Result<Option<Status>> {
        self.connection.set_patience(Some(patience))?;
        match self.connection.receive()? {
            Some(Event::Status(status)) => Ok(Some(*status)),
            Some(_) => Err(Error::new("the pod answered another question")),
            None => Ok(None),
        }
    }
}

/// The pods of this user, or for root of all users, by name. One that does not answer is left out with a warning.
pub fn all() -> Vec<Found> {
    crate::program::raise_descriptor_limit();
    let mut pods: Vec<_> = folders().iter().flat_map(|folder| connect_all(folder)).collect();
    pods.retain(|pod| pod.ask(Wanted::default()).is_ok());
    let deadline = Instant::now() + PATIENCE;
    pods.retain_mut(|pod| {
        let answer = pod.answer(deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(10)));
        let answer = answer.inspect_err(|error| say(format_args!("pid {}: {error}", pod.pid)));
        answer.ok().flatten().map(|status| pod.name = status.name).is_some()
    });
    pods.sort_by(|left, right| (&left.name, left.pid).cmp(&(&right.name, right.pid)));
    pods
}

/// The pod with this name or pid, or with `None` the only one.
pub fn find(wanted: Option<&str>) -> Result<Found> {
    let is_wanted = |pod: &Found| wanted.is_none_or(|wanted| pod.name == wanted || pod.pid.to_string() == wanted);
    let (mut matching, others): (Vec<_>, Vec<_>) = all().into_iter().partition(is_wanted);
    let message = match (matching.len(), wanted) {
        (1, _) => return Ok(matching.remove(0)),
        (0, None) => "no pod is running".to_owned(),
        (0, Some(wanted)) => match nearest(wanted, others.iter().map(|pod| pod.name.as_str())) {
            Some(near) => format!("no pod is named `{wanted}`; did you mean `{near}`?"),
            None => format!("no pod is named `{wanted}`; `sinter ps` lists them"),
        },
        (count, _) => {
            let names: Vec<_> = matching.iter().take(10).map(|pod| format!("{} (pid {})", pod.name, pod.pid)).collect();
            format!("{count} pods could be meant; give the name or the pid of one: {}", names.join(", "))
        }
    };
    Err(Error::new(printable(message)))
}

fn folders() -> Vec<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let mut folders = own_folders(user);
    if std::env::var_os("SINTER_RUNTIME_DIR").is_none() {
        let inside = |parent| fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
        // A command from cron or sudo has no XDG_RUNTIME_DIR, though the pod had.
        folders.extend(inside("/run/user").map(|session| session.join("sinter")));
        if user == 0 {
            folders.extend(inside("/tmp").filter(|path| path.to_string_lossy().starts_with("/tmp/sinter-")));
        }
    }
    folders.sort();
    folders.dedup();
    folders
}

fn connect_all(folder: &Path) -> Vec<Found> {
    let user = rustix::process::geteuid().as_raw();
    let Some(owner) = private_owner(folder).filter(|owner| user == 0 || *owner == user) else { return Vec::new() };
    let is_control_socket = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let stem = name.to_str().and_then(|name| name.strip_suffix(".sock"));
        stem.is_some_and(|stem| stem.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-'))
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
    };
    let sockets = fs::read_dir(folder).into_iter().flatten().flatten().filter(is_control_socket);
    sockets.filter_map(|entry| connect(&entry.path(), owner, owner == user)).collect()
}

fn connect(path: &Path, owner: u32, may_clean: bool) -> Option<Found> {
    let socket = new_socket().ok()?;
    let connected = rustix::net::connect(&socket, &SocketAddrUnix::new(path).ok()?);
    let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
    if connected == Err(Errno::CONNREFUSED) && may_clean && age().is_some_and(|age| age > STALE_AGE) {
        // If it stays, it does no harm.
        let _ = fs::remove_file(path);
    }
    connected.and_then(|()| rustix::fs::fcntl_setfl(&socket, OFlags::empty())).ok()?;
    let pid = peer(&socket).filter(|peer| peer.uid == owner)?.pid;
    Some(Found { pid, owner, name: String::new(), connection: Connection::new(socket) })
}
