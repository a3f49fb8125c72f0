//! `start`, `kill`, `pause`, `resume` and `delete`.

use std::path::Path;

use clap::Args;
use libcontainer::container::ContainerStatus::{self, Created, Paused, Running, Stopped};
use libcontainer::container::{self};
use sinter::text::signal_number;
use sinter::{Context, Error, Result};
use sinter_control::container::Order;

use super::{Global, Target};
use crate::log::explained;
use crate::pod::Pod;
use crate::state::{Container, Record};

/// `start`.
pub fn start(container: &mut Container) -> Result<()> {
    container.require("start", &[Created])?;
    explained("cannot start the container", || container.base.start())
}

fn change(mut container: Container, order: Order, to: ContainerStatus) -> Result<()> {
    container.order(order)?;
    container.base.set_status(to).save().context("cannot save the container's state")
}

/// `pause`. The monitor holds the tasks: the freezer would stop a whole space.
pub fn pause(container: Container) -> Result<()> {
    container.require("pause", &[Running])?;
    change(container, Order::Pause, Paused)
}

/// `resume`.
pub fn resume(container: Container) -> Result<()> {
    container.require("resume", &[Paused])?;
    change(container, Order::Resume, Running)
}

fn signal(text: &str) -> Result<i32, &'static str> {
    let name = text.to_ascii_uppercase();
    let real_time = || match name.trim_start_matches("SIG").split_at_checked(5)? {
        ("RTMIN", offset) => libc::SIGRTMIN().checked_add(if offset.is_empty() { 0 } else { offset.parse().ok()? }),
        ("RTMAX", offset) => libc::SIGRTMAX().checked_add(if offset.is_empty() { 0 } else { offset.parse().ok()? }),
        _ => None,
    };
    let number = text.parse().ok().or_else(|| signal_number(text)).or_else(real_time);
    number.filter(|number| (0..=libc::SIGRTMAX()).contains(number)).ok_or("expected a signal's name or number")
}

/// `kill`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Kill {
    /// Send it to every process of the container
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    target: Target,
    /// The signal's name or number
    #[arg(default_value = "TERM", value_parser = signal)]
    signal: i32,
}

impl Kill {
    /// Signals stand-ins, which pass it on.
    pub fn execute(&self, global: &Global) -> Result<()> {
        let container = self.target.load(global)?;
        // Engines know these words.
        let not_running = || Error::new("container not running");
        match (container.base.status(), self.all) {
            (Stopped, false) => Err(not_running()),
            (Running | Paused, all) if self.signal == libc::SIGSTOP => container.order(Order::Stop { all }),
            (_, false) => sinter::kill(container.record.init.pid, self.signal).map_err(|_| not_running()),
            (_, true) => {
                // A process that has ended since it was listed needs no signal.
                container.pids()?.into_iter().for_each(|pid| _ = sinter::kill(pid, self.signal));
                Ok(())
            }
        }
    }
}

/// `delete`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Delete {
    /// Kill it if it is running, and do not mind if it does not exist
    #[arg(long, short)]
    force: bool,
    #[command(flatten)]
    target: Target,
}

impl Delete {
    /// Returns when nothing of the container is left.
    pub fn execute(&self, global: &Global) -> Result<()> {
        if !self.force {
            self.target.load(global)?.require("delete", &[Created, Stopped])?;
        }
        destroy(&global.root, &self.target.id)
    }
}

/// Removes whatever there is of a container, however far its `create` got.
pub fn destroy(root: &Path, id: &str) -> Result<()> {
    let (folder, record) = (root.join(id), Record::load(root, id)?);
    if let Some(record) = &record {
        record.init.kill()?;
        let pod = Pod::new(root, &record.pod);
        pod.leave(id)?;
        pod.await_spaces_in(&record.cgroup)?;
    }
    if let Ok(mut base) = container::Container::load(folder.clone()) {
        if record.is_some() {
            // The pid may be another process's by now.
            base.state.pid = None;
        }
        explained("cannot delete the container", || base.delete(true))?;
    }
    if folder.exists() { std::fs::remove_dir_all(&folder).context(folder.display()) } else { Ok(()) }
}
