//! A pod that this process launched and looks after.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitOptions, WaitStatus, wait, waitpgid, waitpid};
use rustix::thread::{CapabilitySets, capabilities};
use sinter_control::options::Options;
use sinter_control::pod::{Command, Event, KILLED_IN_MONITOR, NOT_REPLACED, ONLY_SPACE_KILLED};
use sinter_control::report::{Counters, Status};

use crate::registry::Listener;
use crate::standin::wait_readable;
use crate::sys::{children, packet, raw, signals};
use crate::text::{ending, printable, say};
use crate::{Connection, Context, Error, Result, Signals, hardening, image};

/// A running pod. Its spaces are this process's children, and end when this value is dropped.
#[derive(Debug)]
pub struct Pod {
    // Dropped in this order: the hang-up ends the spaces, and then they are waited for.
    listener: Option<Listener>,
    connection: Connection,
    family: Family,
}

impl Pod {
    /// Starts a monitor. It boots while the caller goes on, and a failure of that shows later.
    pub fn launch(options: Options) -> Result<Self> {
        hardening::check(&options)?;
        let has_strangers = children::exist();
        // Stand-ins whose parent has ended come back to this process.
        rustix::process::set_child_subreaper(Some(Pid::INIT)).context("cannot become a subreaper")?;
        let (ours, theirs) = packet::pair().context("cannot make the pod socket")?;
        let connection = Connection::new(ours);
        connection.send(&Command::Boot(options), &[])?;
        let home = image::execute(theirs)?;
        let family = Family {
            home: Child { pid: home, status: None },
            standby: None,
            domains: BTreeSet::new(),
            ending: BTreeSet::new(),
            has_strangers,
        };
        Ok(Self { listener: None, connection, family })
    }

    /// Opens the control socket, by which other commands find the pod.
    pub fn publish(&mut self) {
        self.serve_on(Listener::for_monitor());
    }

    /// As [`Self::publish`], on one that is open.
    pub(crate) fn serve_on(&mut self, listener: Option<Listener>) {
        self.listener = listener;
    }

    /// Gives the pod this process's pid, if another has opened its control socket.
    pub(crate) fn take_over_socket(&self) {
        // A socket that listens can always do so again.
        let _ = self.listener.as_ref().map(Listener::listen);
    }

    /// As [`Self::publish`], on a socket that listens already, in a folder that admits only the pod's owner.
    pub fn publish_on(&mut self, socket: OwnedFd) {
        self.listener = Some(Listener::adopt(socket));
    }

    /// The pod socket.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Another connection to the monitor, for a child of this process.
    pub fn connect(&self) -> Result<Connection> {
        let (ours, theirs) = packet::pair().context("cannot make a socket to the pod")?;
        self.attach(theirs.as_fd()).map(|()| Connection::new(ours))
    }

    /// Has the monitor serve this socket too.
    pub(crate) fn attach(&self, socket: BorrowedFd<'_>) -> Result<()> {
        self.connection.send(&Command::Attach, &[socket])
    }

    /// Whether the pod has any process but this one.
    pub(crate) fn has_other_than(&self, pid: i32) -> Result<bool> {
        let question = Command::Status { processes: true, connections: false };
        let status: Status = self.connect()?.ask(&question, &[])?.ok_or_else(Error::pod_ended)?;
        Ok(status.processes.iter().map(|process| process.pid).chain(status.pids).any(|other| other != pid))
    }

    /// What to watch for [`Self::attend`].
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.connection.as_fd()].into_iter().chain(self.listener.as_ref().map(AsFd::as_fd))
    }

    /// Prints a notice or admits a client, given which of [`Self::descriptors`] can be read. An error means that the
    /// pod has ended, and says why. The final counters mean that a shutdown is complete.
    pub fn attend(&mut self, ready: &[bool]) -> Result<Option<Box<Counters>>> {
        if ready.get(1) == Some(&true)
            && let Some(client) = self.listener.as_ref().and_then(Listener::accept)
        {
            self.attach(client.as_fd())?;
        }
        if ready.first() == Some(&true) {
            match self.connection.receive()? {
                Some(Event::Notice(notice)) => say(printable(notice)),
                Some(Event::Domain { host_pid, .. }) => self.family.note_domain(host_pid),
                Some(Event::Native(native)) => self.family.has_strangers |= native.pid != std::process::id() as i32,
                Some(Event::Standby(pid)) => self.family.adopt_standby(pid),
                Some(Event::Finished(counters)) => return Ok(Some(counters)),
                Some(_) => return Err(Error::new("the monitor answered a question that was not asked")),
                None => return Err(self.family.obituary()),
            }
        }
        Ok(None)
    }

    /// Tells the pod of a child that the caller has reaped, since it may have been a space.
    pub fn child_ended(&mut self, pid: i32, status: i32) {
        self.family.child_ended(pid, status);
    }

    /// Whether this host process is one of the pod's spaces.
    pub(crate) fn has_space(&self, pid: i32) -> bool {
        let group = rustix::process::getpgid(Pid::from_raw(pid)).map(Pid::as_raw_pid);
        group.is_ok_and(|group| group == self.family.home.pid || self.family.domains.contains(&group))
    }

    /// After an error: whether the pod has ended because its only space was killed, and all its programs with that.
    pub fn was_killed(&self) -> bool {
        self.family.was_killed()
    }

    /// After an error: which host process was killed, if that is why the pod has ended.
    pub(crate) fn fatal_kill(&mut self) -> Option<String> {
        let exits = [KILLED_IN_MONITOR, ONLY_SPACE_KILLED, NOT_REPLACED].map(|code| i32::from(code) << 8);
        let status = self.family.anchor().status.filter(|status| *status == libc::SIGKILL || exits.contains(status));
        status.map(|status| self.family.cause(Some(status)))
    }

    /// Ends the pod, and leaves this process's other children to the caller.
    pub(crate) fn abandon(mut self) {
        self.family.has_strangers = true;
    }

    /// Why the pod is ending, after a sign that it is.
    pub fn cause_of_end(&mut self) -> Error {
        // If the monitor has only lost track of one program, this ends the rest.
        let _ = rustix::net::shutdown(&self.connection, rustix::net::Shutdown::Write);
        loop {
            if let Err(cause) = self.attend(&[true]) {
                return cause;
            }
        }
    }

    /// Ends the programs that are left, or waits for them, as the options say. Returns the final counters.
    pub fn finish(self, signals: &Signals) -> Result<Box<Counters>> {
        self.finish_without(signals, None)
    }

    /// The same, but signals from the process `sender` are not passed on.
    pub(crate) fn finish_without(mut self, signals: &Signals, sender: Option<i32>) -> Result<Box<Counters>> {
        // As a stand-in this process may have taken on a lesser user, who could not clean up.
        let _ = capabilities(None)
            .and_then(|sets| raw::set_capabilities(CapabilitySets { effective: sets.permitted, ..sets }));
        self.connection.send(&Command::Shutdown, &[])?;
        loop {
            let watched: Vec<_> = [signals.as_fd()].into_iter().chain(self.descriptors()).collect();
            let ready = wait_readable(&watched, None)?;
            if let Some(counters) = self.attend(&ready[1..])? {
                return Ok(counters);
            }
            match ready[0].then(|| signals.take()).flatten() {
                Some(info) if info.signal == libc::SIGCHLD => self.reap(),
                Some(info) if Some(info.pid) != sender => {
                    self.connection.send(&Command::SignalOrphans(info.signal), &[])?
                }
                _ => {}
            }
        }
    }

    /// Collects the children that have ended.
    pub fn reap(&mut self) {
        while let Ok(Some((pid, status))) = children::next(WaitOptions::NOHANG) {
            self.child_ended(pid, status);
        }
    }
}

/// A child of this process, and its wait status once it has been reaped.
#[derive(Debug)]
struct Child {
    pid: i32,
    status: Option<i32>,
}

impl Child {
    fn wait(&mut self) -> Option<i32> {
        if self.status.is_none() {
            let waited = waitpid(Pid::from_raw(self.pid), WaitOptions::empty());
            self.status = waited.ok().flatten().map(|(_, status)| status.as_raw());
        }
        self.status
    }
}

/// How long the end of a pod waits for its host processes. Any local user can keep one in the kernel, by handing it a file
/// that does not answer.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// This process's children: spaces, the standby and stand-ins.
#[derive(Debug)]
struct Family {
    /// The first host process of the home space. Its pid names the group that holds all spaces and the standby.
    home: Child,
    standby: Option<Child>,
    /// The first host process of each other domain, whose pid names the group that holds the rest.
    domains: BTreeSet<i32>,
    /// The groups of those whose first process has been reaped, and whose others have not.
    ending: BTreeSet<i32>,
    /// There were children before the pod, as after `other & exec sinter run`, or a process has left for plain Linux.
    /// They may never end.
    has_strangers: bool,
}

impl Family {
    /// The process without which the pod cannot go on.
    fn anchor(&mut self) -> &mut Child {
        self.standby.as_mut().unwrap_or(&mut self.home)
    }

    /// They share one descriptor table, so the pod socket stays open until the last has gone.
    fn kill_spaces(&self) {
        let _ = signals::kill(-self.home.pid, libc::SIGKILL);
    }

    /// The pid is another domain's word, so it counts only if it is a child's.
    fn note_domain(&mut self, pid: i32) {
        if children::is_child(pid) {
            self.domains.insert(pid);
        }
    }

    fn adopt_standby(&mut self, pid: i32) {
        self.standby = Some(Child { pid, status: None });
        match waitpid(Pid::from_raw(pid), WaitOptions::NOHANG) {
            Ok(None) => {}
            // It has ended already, and may even have been reaped.
            ended => self.child_ended(pid, ended.ok().flatten().map_or(libc::SIGKILL, |(_, status)| status.as_raw())),
        }
    }

    fn child_ended(&mut self, pid: i32, status: i32) {
        self.ending.extend(self.domains.take(&pid));
        self.ending.retain(|&group| children::exist_in_group(group));
        if pid == self.home.pid {
            self.home.status.get_or_insert(status);
        } else if let Some(standby) = self.standby.as_mut().filter(|standby| standby.pid == pid) {
            standby.status = Some(status);
            self.kill_spaces();
        }
    }

    /// Collects the children that have ended, kills those that are stopped, and says whether any of the pod's is left.
    fn reap_last(&mut self) -> bool {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
        let is_left = |next: &dyn Fn() -> rustix::io::Result<Option<(Pid, WaitStatus)>>| loop {
            match next() {
                Ok(Some((pid, status))) if status.stopped() => _ = signals::kill(pid.as_raw_pid(), libc::SIGKILL),
                Ok(Some(_)) => {}
                outcome => return outcome.is_ok(),
            }
        };
        if !self.has_strangers {
            return is_left(&|| wait(options));
        }
        // A program that replaces this process must not find any of them among its children.
        let anchor = Some(self.anchor()).filter(|it| it.status.is_none()).and_then(|it| Pid::from_raw(it.pid));
        let mut groups =
            self.domains.iter().chain(&self.ending).chain([&self.home.pid]).filter_map(|&pid| Pid::from_raw(pid));
        anchor.is_some_and(|pid| is_left(&|| waitpid(Some(pid), options)))
            || groups.any(|group| is_left(&|| waitpgid(group, options)))
    }

    fn was_killed(&self) -> bool {
        match &self.standby {
            Some(standby) => standby.status == Some(i32::from(ONLY_SPACE_KILLED) << 8),
            None => self.home.status == Some(libc::SIGKILL),
        }
    }

    /// For a monitor that hung up without a word.
    fn obituary(&mut self) -> Error {
        let status = self.anchor().wait();
        if let Some(failure) = status.and_then(image::failure_to_start) {
            return failure;
        }
        let is_filtered =
            status.is_some_and(|status| libc::WIFSIGNALED(status) && libc::WTERMSIG(status) == libc::SIGSYS);
        let hint =
            if is_filtered { ", so a seccomp filter such as systemd's `SystemCallFilter=` forbids a call" } else { "" };
        Error::new(format!("the pod has ended: {}{hint}", self.cause(status)))
    }

    /// What the anchor's wait status means.
    fn cause(&mut self, status: Option<i32>) -> String {
        let (how, pid) = (status.map_or_else(|| "has gone".to_owned(), ending), self.anchor().pid);
        let code = status.filter(|&status| libc::WIFEXITED(status)).map(|status| libc::WEXITSTATUS(status) as u8);
        match code {
            _ if self.standby.is_none() => format!("its home space (pid {pid}) {how}"),
            Some(KILLED_IN_MONITOR) => "one of its spaces was killed inside the monitor".into(),
            Some(ONLY_SPACE_KILLED) => "its home space was killed inside the monitor".into(),
            Some(NOT_REPLACED) => "one of its spaces was killed, and no process could be made to replace it".into(),
            _ => format!("its standby (pid {pid}) {how}"),
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        // A monitor that is stopped or stuck would not see the hang-up.
        if self.anchor().status.is_none() {
            let _ = signals::kill(self.anchor().pid, libc::SIGKILL);
            self.kill_spaces();
        }
        // A domain that is stopped, or in hostile hands, would not see the hang-up either.
        self.domains.iter().for_each(|&pid| _ = signals::kill(-pid, libc::SIGKILL));
        signals::mask(libc::SIG_BLOCK, signals::bit(libc::SIGCHLD));
        let deadline = Instant::now() + LAST_WAIT;
        while self.reap_last() {
            if !signals::wait_for(libc::SIGCHLD, deadline.saturating_duration_since(Instant::now())) {
                return say("a process of the pod is stuck in the kernel, and will end when that lets it go");
            }
        }
    }
}
