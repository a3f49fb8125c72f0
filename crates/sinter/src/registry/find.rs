//! Finds running pods.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use super::found::{Found, PATIENCE, Supervisor, Wanted, answer, ask};
use super::protocol::Request;
use super::{Kind, new_socket, own_folders, peer, private_owner};
use crate::text::{nearest, printable, say};
use crate::{Connection, Error, Result};

/// A younger socket that refuses connections may be just about to listen.
const STALE_AGE: Duration = Duration::from_secs(2);

/// The pods of this user, or for root of all users, by name. One that does not answer is left out with a warning.
pub fn all() -> Vec<Found> {
    crate::program::raise_descriptor_limit();
    let mut sockets: Vec<_> = folders().iter().flat_map(|folder| connect_all(folder)).collect();
    sockets.extend(super::containers::connect_all());
    sockets.retain(|socket| ask_name(socket).is_ok());
    let deadline = Instant::now() + PATIENCE;
    let mut silent = Vec::new();
    sockets.retain_mut(|socket| {
        let patience = deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(10));
        let heard = hear_name(socket, patience);
        heard.map_err(|error| silent.push(format!("pid {}: {error}", socket.pid))).unwrap_or(false)
    });
    silent.sort();
    silent.dedup();
    silent.iter().for_each(say);
    // A supervisor comes before its monitor.
    sockets.sort_by_key(|socket| (socket.pid, socket.is_foreign, socket.name.clone(), socket.supervisor.is_none()));
    sockets.dedup_by(|monitor, pod| {
        let is_its_own = (pod.pid, pod.owner) == (monitor.pid, monitor.owner)
            && (monitor.is_foreign || monitor.name == pod.name)
            && (pod.monitor.is_none() && pod.supervisor.is_some() && monitor.supervisor.is_none());
        if is_its_own {
            (pod.monitor, pod.is_foreign) = (monitor.monitor.take(), monitor.is_foreign);
        }
        is_its_own
    });
    sockets.sort_by(|left, right| (&left.name, left.pid).cmp(&(&right.name, right.pid)));
    sockets
}

fn ask_name(socket: &Found) -> Result<()> {
    match &socket.supervisor {
        Some(supervisor) => supervisor.send(&Request::Describe { with_programs: false }),
        None => ask(socket.monitor()?, Wanted::default()),
    }
}

/// False if the pod has ended.
fn hear_name(socket: &mut Found, patience: Duration) -> Result<bool> {
    let name = match &socket.supervisor {
        Some(supervisor) => supervisor.description(Some(patience))?.map(|description| {
            socket.is_plain = description.plain;
            description.name
        }),
        None => answer(socket.monitor()?, Some(patience))?.map(|status| status.name),
    };
    match name {
        Some(name) => socket.name = name,
        // A monitor hangs up on a command of another version.
        None if socket.monitor.is_some() && runs_another_file(socket.pid) => {
            (socket.monitor, socket.is_foreign) = (None, true);
        }
        None => return Ok(false),
    }
    Ok(true)
}

fn runs_another_file(pid: i32) -> bool {
    let identity = |process: &str| fs::metadata(format!("/proc/{process}/exe")).map(|file| (file.dev(), file.ino()));
    match identity(&pid.to_string()) {
        Ok(theirs) => identity("self").is_ok_and(|own| own != theirs),
        Err(error) => error.kind() == std::io::ErrorKind::PermissionDenied,
    }
}

/// The pod with this name or pid, or with `None` the only one. Of several, those that do not `suit` are passed over.
pub fn find(wanted: Option<&str>, suit: impl Fn(&Found) -> bool) -> Result<Found> {
    let is_wanted = |pod: &Found| wanted.is_none_or(|wanted| pod.name == wanted || pod.pid.to_string() == wanted);
    let (mut matching, others): (Vec<_>, Vec<_>) = all().into_iter().partition(is_wanted);
    if matching.iter().any(&suit) {
        matching.retain(suit);
    }
    if matching.is_empty() {
        mention_foreign(&others);
    }
    let message = match (matching.len(), wanted) {
        (1, _) => return Ok(matching.remove(0)),
        (0, None) => "no pod is running".to_owned(),
        (0, Some(pid)) if pid.parse::<u32>().is_ok() => format!(
            "no pod has the pid {pid}; `sinter ps` lists them, except those that an older Sinter runs with --plain, which `kill` stops"
        ),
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

/// Tells of the pods that a search may have missed, because their monitors cannot be asked.
pub(crate) fn mention_foreign(pods: &[Found]) {
    pods.iter().filter(|pod| pod.is_foreign).for_each(|pod| say(pod.foreign_notice()));
}

pub(super) fn folders() -> Vec<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let mut folders = own_folders(user);
    if std::env::var_os("SINTER_RUNTIME_DIR").is_none() {
        let inside = |parent| fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
        // A command from cron or sudo has no XDG_RUNTIME_DIR, though the pod had.
        folders.extend(inside("/run/user").map(|session| session.join("sinter")));
        // Those of systemd's services.
        folders.extend(inside("/run").map(|service| service.join("sinter")));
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
    let kind_of = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        let (stem, extension) = name.to_str()?.split_once('.')?;
        let is_control_socket = stem.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
            && entry.file_type().is_ok_and(|kind| kind.is_socket());
        [Kind::Monitor, Kind::Supervisor].into_iter().find(|kind| is_control_socket && kind.extension() == extension)
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| connect(&entry.path(), kind_of(&entry)?, owner, owner == user)).collect()
}

pub(super) fn connect(path: &Path, kind: Kind, owner: u32, may_clean: bool) -> Option<Found> {
    let socket = new_socket(kind).ok()?;
    let connected = rustix::net::connect(&socket, &SocketAddrUnix::new(path).ok()?);
    let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
    if connected == Err(Errno::CONNREFUSED) && may_clean && age().is_some_and(|age| age > STALE_AGE) {
        // If it stays, it does no harm.
        let _ = fs::remove_file(path);
    }
    connected.and_then(|()| rustix::fs::fcntl_setfl(&socket, OFlags::empty())).ok()?;
    let pid = peer(&socket).filter(|peer| peer.uid == owner)?.pid;
    Some(match kind {
        Kind::Monitor => Found { pid, owner, monitor: Some(Connection::new(socket)), ..Found::default() },
        Kind::Supervisor => Found { pid, owner, supervisor: Some(Supervisor::new(socket.into())), ..Found::default() },
    })
}
