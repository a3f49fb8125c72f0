//! A fused pod as the runtime's commands reach it.
//!
//! Its folder holds the keeper's socket, log and record. A lock on the folder orders launching and removal.

mod keeper;
pub mod pool;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use libcontainer::oci_spec::runtime::LinuxResources;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use sinter::{Connection, Context, Error, Result, packet};
use sinter_control::container::Order;
use sinter_control::pod::Command;
use sinter_control::report::Status;

use crate::bundle::annotations::Placement;
use crate::cgroup::Cgroup;
use crate::mode::Mode;
use crate::process::Process;
use crate::state::{self, Record};

/// How long a pod may take to answer, or to end.
const PATIENCE: Duration = Duration::from_secs(20);
const LOG: &str = "log";
const RECORD: &str = "pod.json";

#[derive(Serialize, Deserialize)]
struct PodRecord {
    keeper: Process,
    /// The cgroup that was made for its spaces. The pod of a lone container uses that container's.
    cgroup: Option<Cgroup>,
    options: BTreeMap<String, String>,
}

/// A pod, running or not.
pub struct Pod {
    root: PathBuf,
    id: String,
    folder: PathBuf,
}

/// Calls `bind` or `connect` on a new socket, for the keeper's in `folder`, whose path may be too long for an address.
fn socket_in(folder: &Path, call: fn(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>) -> std::io::Result<OwnedFd> {
    let folder = File::open(folder)?;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    call(&socket, &SocketAddrUnix::new(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()))?)?;
    Ok(socket)
}

impl Pod {
    /// The pod with this id.
    pub fn new(root: &Path, id: &str) -> Self {
        Self { root: root.into(), id: id.into(), folder: root.join(format!("@{id}")) }
    }

    fn record(&self) -> Result<Option<PodRecord>> {
        state::read(&self.folder.join(RECORD))
    }

    /// Its keeper, if it was ever launched.
    pub fn keeper(&self) -> Result<Option<Process>> {
        Ok(self.record()?.map(|record| record.keeper))
    }

    /// Makes the folder if need be, and locks it.
    fn lock(&self) -> Result<File> {
        let attempt = || {
            fs::create_dir_all(&self.folder)?;
            let folder = File::open(&self.folder)?;
            folder.lock()?;
            // The last holder may have removed it.
            Ok::<_, std::io::Error>((folder.metadata()?.nlink() != 0).then_some(folder))
        };
        loop {
            if let Some(folder) = attempt().context(self.folder.display())? {
                return Ok(folder);
            }
        }
    }

    /// Why the pod does not answer, in the keeper's last words if it has ended.
    fn failure(&self) -> Error {
        if self.keeper().ok().flatten().is_some_and(|keeper| !keeper.ends_within(Duration::from_secs(2))) {
            return Error::new(format!("the pod {} does not answer", self.id));
        }
        let log = fs::read_to_string(self.folder.join(LOG)).unwrap_or_default();
        Error::new(log.lines().last().map_or("the pod has ended", |line| line.trim_start_matches("sinter: ")))
    }

    /// Has the keeper attach `socket` to the monitor, and keep the pod for as long as `member` lives.
    pub fn attach(&self, socket: BorrowedFd<'_>, member: Option<Process>) -> Result<()> {
        let member = member.and_then(Process::open);
        let descriptors: Vec<_> = [socket].into_iter().chain(member.as_ref().map(AsFd::as_fd)).collect();
        let keeper = socket_in(&self.folder, |socket, address| rustix::net::connect(socket, address));
        let keeper = keeper.map_err(|_| self.failure())?;
        packet::send(keeper.as_fd(), &[0], &descriptors).map_err(|_| self.failure())
    }

    /// A connection to the monitor. `member` is as for [`Self::attach`].
    pub fn connect(&self, member: Option<Process>) -> Result<Connection> {
        let (ours, theirs) = packet::pair().context("cannot make a socket to the pod")?;
        self.attach(theirs.as_fd(), member)?;
        let connection = Connection::new(ours);
        connection.set_patience(Some(PATIENCE)).map(|()| connection)
    }

    /// Has the monitor carry out an order about a container.
    pub fn order(&self, connection: &Connection, id: &str, order: Order, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        connection.ask(&Command::Container(id.into(), order), descriptors)?.ok_or_else(|| self.failure())
    }

    /// Makes a container a member, and launches the pod in its namespaces if that is not running.
    pub fn join(&self, container: &Record, placement: &Placement) -> Result<Connection> {
        let _lock = self.lock()?;
        if self.has_member(|it| it.mode == Mode::Earlier) {
            return Err(Error::new("an earlier sinter-runc launched the pod: restart all its containers together"));
        }
        let record = match self.record()? {
            Some(running) if running.keeper.is_alive() && self.has_member(|it| it.init != container.init) => running,
            old => {
                old.map_or(Ok(()), |old| self.end(&old))?;
                self.launch(container, placement)?
            }
        };
        let differs = |(name, value): &(&String, &String)| record.options.get(*name) != Some(value);
        if let Some((name, _)) = placement.options.iter().find(differs) {
            return Err(Error::new(format!("the pod is running with another sinter.{name}: set it on the sandbox")));
        }
        let network = |process: Process| process.namespace("net")?.metadata().context("a network namespace");
        let connection = self.connect(Some(container.init))?;
        // The answer also shows that the keeper has entered its namespaces, and that the monitor has booted.
        let question = Command::Status { processes: false, connections: false };
        connection.ask::<Status>(&question, &[])?.ok_or_else(|| self.failure())?;
        if network(record.keeper)?.ino() != network(container.init)?.ino() {
            return Err(Error::new("the containers of a pod must share a network namespace"));
        }
        if record.options.contains_key("nic") {
            crate::network::refuse_nat(container.init)?;
        }
        self.pool(container, || Ok(())).map(|()| connection)
    }

    /// Its fused containers that are alive.
    fn members(&self) -> impl Iterator<Item = Record> {
        let records = state::ids(&self.root).into_iter().filter_map(|id| Record::load(&self.root, &id).ok()?);
        records.filter(|record| record.pod == self.id && record.is_fused() && record.init.is_alive())
    }

    fn has_member(&self, wanted: impl Fn(&Record) -> bool) -> bool {
        self.members().any(|record| wanted(&record))
    }

    /// Why a new container with these limits cannot share the pod's cgroup, if it would.
    pub fn against_pooling(&self, limits: &LinuxResources, placement: &Placement) -> Option<String> {
        let differs = |member: Record| match member.pooled {
            Some(other) => !pool::can_add(limits, &other) || pool::common(limits) != pool::common(&other),
            // It has launched the pod in its own cgroup, as Podman's infra container does, so there is no pool.
            None => member.fuse && pool::has_any(limits),
        };
        let is_apart = !placement.has_own_space && self.members().any(differs);
        is_apart.then(|| "its limits cannot be added to those of the containers that are".into())
    }

    /// Gives the pod's cgroup the sum of its members' limits, after `changed` has come, gone or got new ones. `accept`
    /// is called once they are known to add up. The caller holds the lock.
    fn pool(&self, changed: &Record, accept: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(own) = &changed.pooled else { return accept() };
        let Some(cgroup) = self.record()?.and_then(|it| it.cgroup) else {
            let refusal = Error::new("the pod runs in the cgroup of its first container, so limit that one");
            return if pool::has_any(own) { Err(refusal) } else { accept() };
        };
        let mut all: Vec<_> = self.members().filter(|it| it.init != changed.init).filter_map(|it| it.pooled).collect();
        if changed.init.is_alive() {
            if !all.iter().all(|other| pool::can_add(own, other)) {
                return Err(Error::new(
                    "fused containers must all have a limit on memory, swap or CPU time, or none may",
                ));
            }
            cgroup.limit(&pool::common(own))?;
            all.push(own.clone());
        }
        accept()?;
        if all.is_empty() { Ok(()) } else { cgroup.limit(&pool::sum(&all).context("cannot add up the limits")?) }
    }

    /// Follows a change of a member's limits, which `accept` makes for the member itself.
    pub fn resize(&self, member: &Record, accept: impl FnOnce() -> Result<()>) -> Result<()> {
        let _lock = self.lock()?;
        self.pool(member, accept)
    }

    fn launch(&self, first: &Record, placement: &Placement) -> Result<PodRecord> {
        let _ = fs::remove_file(self.folder.join("socket"));
        let listen =
            |socket: &OwnedFd, address: &_| rustix::net::bind(socket, address).and(rustix::net::listen(socket, 64));
        let listener = socket_in(&self.folder, listen).context("cannot make the pod's socket")?;
        let log = File::create(self.folder.join(LOG)).context("cannot make the pod's log")?;
        let cgroup = placement.is_member.then(|| first.cgroup.beside(&self.id));
        let keeper = keeper::start(listener, log, first, cgroup.as_ref().unwrap_or(&first.cgroup), placement)?;
        let record = PodRecord { keeper, cgroup, options: placement.options.clone() };
        state::write(&self.folder.join(RECORD), &record).inspect_err(|_| drop(self.end(&record))).map(|()| record)
    }

    /// Waits for a keeper that has no member left, and removes its cgroup.
    fn end(&self, record: &PodRecord) -> Result<()> {
        if !record.keeper.ends_within(PATIENCE) {
            record.keeper.kill()?;
        }
        record.cgroup.as_ref().map_or(Ok(()), Cgroup::remove)
    }

    /// Waits for the spaces of a closed container to end. Removing their cgroup would kill them in mid-step.
    pub fn await_spaces_in(&self, cgroup: &Cgroup) -> Result<()> {
        let (keeper, deadline) = (self.keeper()?, Instant::now() + PATIENCE);
        let is_space = |pid: &i32| keeper.is_some_and(|keeper| *pid != keeper.pid && keeper.is_or_made(*pid));
        // The engine may have removed the cgroup already.
        let spaces = cgroup.pids().unwrap_or_default().into_iter().filter(is_space).flat_map(Process::find);
        spaces.for_each(|space| _ = space.ends_within(deadline.saturating_duration_since(Instant::now())));
        Ok(())
    }

    /// Takes a container whose first process has ended out of the pod. The last one takes the pod along.
    pub fn leave(&self, id: &str, member: &Record) -> Result<()> {
        // The monitor of an earlier release takes no order. It ends a container's programs when their stand-ins end.
        if member.mode == Mode::Fused && self.has_member(|it| it.mode == Mode::Fused) {
            let closed = self.connect(None).and_then(|connection| self.order(&connection, id, Order::Close, &[]));
            // The others may have ended meanwhile, and the pod with them.
            if self.has_member(|_| true) {
                closed?;
            }
        }
        let _lock = self.lock()?;
        if self.has_member(|_| true) {
            // Cgroup v1 refuses a limit below what is in use. The next change tries again.
            let _ = self.pool(member, || Ok(()));
            return Ok(());
        }
        self.record()?.map_or(Ok(()), |record| self.end(&record))?;
        fs::remove_dir_all(&self.folder).context(format_args!("cannot remove {}", self.folder.display()))
    }
}
