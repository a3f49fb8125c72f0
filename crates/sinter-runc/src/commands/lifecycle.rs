//! `start`, `kill`, `pause`, `resume` and `delete`.

use std::path::Path;

use clap::Args;
use libcgroups::common::FreezerState;
use libcontainer::container;
use libcontainer::container::ContainerStatus::{self, Created, Paused, Running, Stopped};
use sinter::registry::containers::Listing;
use sinter::text::signal_number;
use sinter::{Context, Error, Result};
use sinter_control::container::Order;

use super::{Global, Target};
use crate::log::explained;
use crate::mode::Mode;
use crate::pod::Pod;
use crate::state::{self, Container, Record};

/// `start`.
pub fn start(container: &mut Container) -> Result<()> {
    container.require("start", &[Created])?;
    container.record.show()?;
    explained("cannot start the container", || container.base.start())
}

/// The monitor of a fused pod holds the container's tasks itself, since the freezer would stop a whole space.
fn change(mut container: Container, (order, state): (Order, FreezerState), to: ContainerStatus) -> Result<()> {
    if container.record.is_fused() { container.order(order) } else { container.record.cgroup.freeze(state) }?;
    container.base.set_status(to).save().context("cannot save the container's state")
}

/// `pause`.
pub fn pause(container: Container) -> Result<()> {
    container.require("pause", &[Running])?;
    container.record.listing.iter().for_each(Listing::hide);
    change(container, (Order::Pause, FreezerState::Frozen), Paused)
}

/// `resume`.
pub fn resume(container: Container) -> Result<()> {
    container.require("resume", &[Paused])?;
    container.record.show()?;
    change(container, (Order::Resume, FreezerState::Thawed), Running)
}

/// Under cgroup v1, a process that is frozen does not die until it is thawed.
fn let_die(record: &Record) -> Result<()> {
    if record.is_fused() { Ok(()) } else { record.cgroup.freeze(FreezerState::Thawed) }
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
    /// Under Sinter this signals stand-ins, which pass it on.
    pub fn execute(&self, global: &Global) -> Result<()> {
        let container = self.target.load(global)?;
        // Engines know these words.
        let not_running = || Error::new("container not running");
        let is_ordered = self.signal == libc::SIGSTOP && container.record.mode == Mode::Fused;
        let sent = match (container.base.status(), self.all) {
            (Stopped, false) => Err(not_running()),
            (Running | Paused, all) if is_ordered => container.order(Order::Stop { all }),
            (_, false) => sinter::kill(container.record.init.pid, self.signal).map_err(|_| not_running()),
            (_, true) => {
                // A process that has ended since it was listed needs no signal.
                container.pids()?.into_iter().for_each(|pid| _ = sinter::kill(pid, self.signal));
                Ok(())
            }
        };
        sent?;
        if container.base.status() == Paused && self.signal == libc::SIGKILL {
            let_die(&container.record)
        } else {
            Ok(())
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
        record.listing.iter().for_each(Listing::remove);
        record.init.send_kill();
        if container::State::load(&folder).is_ok_and(|state| state.status == Paused) && record.init.is_alive() {
            let_die(record)?;
        }
        record.init.kill()?;
        if record.is_fused() {
            let pod = Pod::new(root, &record.pod);
            pod.leave(id, record)?;
            pod.await_spaces_in(&record.cgroup)?;
        }
    }
    if let Ok(mut base) = state::load_base(&folder) {
        if record.is_some() {
            // The pid may be another process's by now.
            base.state.pid = None;
        }
        explained("cannot delete the container", || base.delete(true))?;
    }
    if folder.exists() { std::fs::remove_dir_all(&folder).context(folder.display()) } else { Ok(()) }
}
