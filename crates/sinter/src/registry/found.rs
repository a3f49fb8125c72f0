//! A running pod, and asking it how it is.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::SendFlags;
use sinter_control::pod::Command;
use sinter_control::report::Status;

use super::protocol::{self, Description, ProgramStatus, Reply, Request};
use crate::text::printable;
use crate::{Connection, Context, Error, Result};

/// How long a pod may take to answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// A running pod.
#[derive(Debug, Default)]
pub struct Found {
    /// The pid of its supervisor, or 0 if that is in another pid namespace.
    pub pid: i32,
    /// The user who started it.
    pub owner: u32,
    /// Its name. It is empty if the pod could not be asked.
    pub name: String,
    /// Whether it is inside a container, and so must be given nothing of the node's.
    pub is_contained: bool,
    /// Absent under `--plain`, and if the monitor is of another version.
    pub(crate) monitor: Option<Connection>,
    /// Present under `sinter up`.
    pub(crate) supervisor: Option<Supervisor>,
    pub(crate) is_plain: bool,
    /// Whether its monitor is of another version.
    pub(crate) is_foreign: bool,
}

/// Which lists a [`Status`] should have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    /// Those of the processes and their threads.
    pub processes: bool,
    /// That of the connections.
    pub connections: bool,
}

/// A pod at one moment, as its monitor and its supervisor have it.
pub(crate) struct Snapshot {
    /// Without a monitor, it has only the name and the uptime.
    pub status: Status,
    pub has_monitor: bool,
    pub plain: bool,
    pub programs: Vec<ProgramStatus>,
}

impl Found {
    /// The connection to its monitor.
    pub fn monitor(&self) -> Result<&Connection> {
        let reason =
            if self.is_plain { "runs on plain Linux, so it has no monitor" } else { "has no monitor that answers" };
        self.monitor.as_ref().ok_or_else(|| self.lacks(reason))
    }

    pub(crate) fn supervisor(&self) -> Result<&Supervisor> {
        self.supervisor.as_ref().ok_or_else(|| self.lacks("was not started by `sinter up`, so it has no programs"))
    }

    fn lacks(&self, usual_reason: &str) -> Error {
        let usual = || Error::new(format!("pod {} {usual_reason}", printable(&self.name)));
        if self.is_foreign { Error::new(self.foreign_notice()) } else { usual() }
    }

    pub(crate) fn foreign_notice(&self) -> String {
        let pid = self.pid;
        format!(
            "the pod with pid {pid} has the monitor of another version of Sinter, which this one cannot ask; `sinter down {pid}` stops it"
        )
    }

    /// How the pod is now. `None` if it has ended.
    pub(crate) fn snapshot(&self, wanted: Wanted) -> Result<Option<Snapshot>> {
        self.snapshot_within(Some(PATIENCE), wanted)
    }

    /// The same, with this much time for each answer.
    pub(crate) fn snapshot_within(&self, patience: Option<Duration>, wanted: Wanted) -> Result<Option<Snapshot>> {
        let mut snapshot = Snapshot {
            status: Status::default(),
            has_monitor: self.monitor.is_some(),
            plain: false,
            programs: Vec::new(),
        };
        if let Some(supervisor) = &self.supervisor {
            let Some(Description { name, plain, uptime_ns, programs }) = supervisor.describe(patience)? else {
                return Ok(None);
            };
            snapshot =
                Snapshot { status: Status { name, uptime_ns, ..Status::default() }, plain, programs, ..snapshot };
        }
        if let Some(monitor) = &self.monitor {
            ask(monitor, wanted)?;
            let Some(status) = answer(monitor, patience)? else { return Ok(None) };
            snapshot.programs.iter_mut().filter(|it| !it.native).for_each(|program| add_usage(program, &status));
            snapshot.status = status;
        }
        Ok(Some(snapshot))
    }
}

fn add_usage(ProgramStatus { name, usage, .. }: &mut ProgramStatus, status: &Status) {
    let totals = status.counters.programs.get(name).copied().unwrap_or_default();
    (usage.cpu_ns, usage.wait_ns, usage.syscalls) = (totals.cpu_ns, totals.wait_ns, totals.syscalls);
    for process in status.processes.iter().filter(|process| process.program.as_ref() == Some(name)) {
        usage.processes += 1;
        usage.memory_bytes = usage.memory_bytes.saturating_add(process.memory_bytes);
    }
}

pub(super) fn ask(monitor: &Connection, Wanted { processes, connections }: Wanted) -> Result<()> {
    monitor.send(&Command::Status { processes, connections }, &[])
}

/// `None` if the monitor has hung up.
pub(super) fn answer(monitor: &Connection, patience: Option<Duration>) -> Result<Option<Status>> {
    monitor.set_patience(patience)?;
    monitor.answer()
}

/// A connection to the supervisor of `sinter up`.
#[derive(Debug)]
pub(crate) struct Supervisor(RefCell<BufReader<UnixStream>>);

impl Supervisor {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket).into())
    }

    /// A supervisor that has gone is no error here: [`Self::receive`] finds that out.
    pub fn send(&self, request: &Request) -> Result<()> {
        match rustix::net::send(self.0.borrow().get_ref(), &protocol::encode(request), SendFlags::NOSIGNAL) {
            Err(rustix::io::Errno::PIPE | rustix::io::Errno::CONNRESET) => Ok(()),
            other => other.map(drop).context("cannot write to the pod"),
        }
    }

    /// Waits for the next reply. `None` means that the pod has ended, and [`Reply::Failed`] becomes an error.
    pub fn receive(&self, patience: Option<Duration>) -> Result<Option<Reply>> {
        const STEP: &str = "cannot read from the pod";
        self.0.borrow().get_ref().set_read_timeout(patience).context(STEP)?;
        let mut line = Vec::new();
        match self.0.borrow_mut().read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(Error::no_answer()),
            Err(error) if error.kind() != ErrorKind::ConnectionReset => return Err(error).context(STEP),
            _ if !line.ends_with(b"\n") => return Ok(None),
            _ => {}
        }
        match serde_json::from_slice(&line).context(STEP)? {
            Reply::Failed { status, message } => Err(Error { status, message }),
            reply => Ok(Some(reply)),
        }
    }

    /// Asks for the pod's programs. `None` if it has ended.
    pub fn describe(&self, patience: Option<Duration>) -> Result<Option<Description>> {
        self.send(&Request::Describe { with_programs: true })?;
        self.description(patience)
    }

    pub(super) fn description(&self, patience: Option<Duration>) -> Result<Option<Description>> {
        match self.receive(patience)? {
            Some(Reply::Description(description)) => Ok(Some(description)),
            Some(_) => Err(Error::new("the pod answered another question")),
            None => Ok(None),
        }
    }
}
