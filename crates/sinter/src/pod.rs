//! A pod that this process launched and looks after.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::process::{Pid, WaitOptions};
use rustix::thread::{CapabilitySets, capabilities, set_capabilities};
use sinter_control::options::Options;
use sinter_control::pod::{Command, Event};
use sinter_control::report::Counters;

use crate::registry::Listener;
use crate::standin::wait_readable;
use crate::sys::{children, packet, signals};
use crate::text::{ending, printable, say};
use crate::{Connection, Context, Error, Result, Signals, image};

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
        let has_strangers = children::exist();
        // Stand-ins whose parent has ended come back to this process.
        rustix::process::set_child_subreaper(Some(Pid::INIT)).context("cannot become a subreaper")?;
        let (ours, theirs) = packet::pair().context("cannot make the pod socket")?;
        let connection = Connection::new(ours);
        connection.send(&Command::Boot(options), &[])?;
        let home = image::execute(theirs)?;
        Ok(Self { listener: None, connection, family: Family { home, home_status: None, has_strangers } })
    }

    /// Opens the control socket, by which other commands find the pod. The pod can do without, so a failure is only
    /// a warning.
    pub fn publish(&mut self) {
        let warn = |error: &Error| say(format_args!("{error}; `sinter ps` and the like will not find this pod"));
        self.listener = Listener::open().inspect_err(warn).ok();
    }

    /// The pod socket.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Another connection to the monitor, for a child of this process.
    pub fn connect(&self) -> Result<Connection> {
        let (ours, theirs) = packet::pair().context("cannot make a socket to the pod")?;
        self.connection.send(&Command::Attach, &[theirs.as_fd()])?;
        Ok(Connection::new(ours))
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
            self.connection.send(&Command::Attach, &[client.as_fd()])?;
        }
        if ready.first() == Some(&true) {
            match self.connection.receive()? {
                Some(Event::Notice(notice)) => say(printable(notice)),
                Some(Event::Finished(counters)) => return Ok(Some(counters)),
                Some(_) => return Err(Error::new("the monitor answered a question that was not asked")),
                None => return Err(self.family.obituary()),
            }
        }
        Ok(None)
    }

    /// Tells the pod of a child that the caller has reaped, since it may have been a space.
    pub fn child_ended(&mut self, pid: i32, status: i32) {
        if pid == self.family.home {
            self.family.home_status = Some(status);
            self.family.kill_spaces();
        }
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
    pub fn finish(mut self, signals: &Signals) -> Result<Box<Counters>> {
        // As a stand-in this process may have taken on a lesser user, who could not clean up.
        let _ = capabilities(None)
            .and_then(|sets| set_capabilities(None, CapabilitySets { effective: sets.permitted, ..sets }));
        self.connection.send(&Command::Shutdown, &[])?;
        loop {
            let watched: Vec<_> = [signals.as_fd()].into_iter().chain(self.descriptors()).collect();
            let ready = wait_readable(&watched, None)?;
            if let Some(counters) = self.attend(&ready[1..])? {
                return Ok(counters);
            }
            match ready[0].then(|| signals.take()).flatten().map(|info| info.signal) {
                Some(libc::SIGCHLD) => self.reap(),
                None => {}
                Some(signal) => self.connection.send(&Command::SignalOrphans(signal), &[])?,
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

/// This process's children: spaces and stand-ins.
#[derive(Debug)]
struct Family {
    home: i32,
    home_status: Option<i32>,
    /// There were children before the pod, as after `other & exec sinter run`. They may never end.
    has_strangers: bool,
}

impl Family {
    /// The home space leads a group that holds all the others. They share its descriptors, so the pod socket stays
    /// open until the last has gone.
    fn kill_spaces(&self) {
        let _ = signals::kill(-self.home, libc::SIGKILL);
    }

    fn wait_for_home(&mut self) -> Option<i32> {
        if self.home_status.is_none() {
            let waited = rustix::process::waitpid(Pid::from_raw(self.home), WaitOptions::empty());
            self.home_status = waited.ok().flatten().map(|(_, status)| status.as_raw());
        }
        self.home_status
    }

    /// For a monitor that hung up without a word.
    fn obituary(&mut self) -> Error {
        if self.wait_for_home() == Some(i32::from(sinter_control::pod::ABANDONED_LOCK) << 8) {
            return Error::new("the pod has ended: one of its spaces was killed inside the monitor");
        }
        let how = self.wait_for_home().map_or_else(|| "has gone".to_owned(), ending);
        Error::new(format!("the pod has ended: its home space (pid {}) {how}", self.home))
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        // A monitor that is stopped or stuck would not see the hang-up.
        if self.home_status.is_none() {
            let _ = signals::kill(self.home, libc::SIGKILL);
            self.kill_spaces();
        }
        self.wait_for_home();
        while !self.has_strangers
            && let Ok(Some((pid, status))) = children::next(WaitOptions::UNTRACED)
        {
            if !children::has_ended(status) {
                let _ = signals::kill(pid, libc::SIGKILL);
            }
        }
    }
}
