//! The command line, which is runc's.

mod create;
mod events;
mod exec;
mod features;
mod inspect;
mod lifecycle;
mod ties;
mod update;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use sinter::{Context, Result};

use self::inspect::Format;
pub use self::inspect::OCI_VERSION;
use crate::log::Log;
use crate::state::{self, Container};

/// An OCI runtime that runs containers under Sinter
#[derive(Debug, Parser)]
#[command(name = "sinter-runc", version)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

/// The options that come before the command.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Global {
    /// The folder for the state of containers
    #[arg(long, value_name = "FOLDER", default_value_os_t = default_root())]
    root: PathBuf,
    /// The node's settings
    #[arg(long, value_name = "FILE", default_value = "/etc/sinter/containers.toml")]
    config: PathBuf,
    #[command(flatten)]
    pub log: Log,
    /// Have systemd make cgroups, from paths of the form SLICE:PREFIX:NAME
    #[arg(long)]
    systemd_cgroup: bool,
    /// Accepted for engines that pass it. Errors are always logged in full
    #[arg(long)]
    debug: bool,
}

/// A runtime without root, as under rootless Podman, cannot write to `/run`.
fn default_root() -> PathBuf {
    let session = std::env::var_os("XDG_RUNTIME_DIR").filter(|_| crate::cgroup::is_rootless());
    PathBuf::from(session.unwrap_or("/run".into())).join("sinter-runc")
}

impl Global {
    /// The state folder, which is made if need be. Only its owner can reach the pods' sockets there.
    fn make_root(&self) -> Result<PathBuf> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.root);
        made.and_then(|()| self.root.canonicalize()).context(format_args!("cannot make {}", self.root.display()))
    }
}

/// The container that a command is about.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Target {
    /// The container's id
    #[arg(value_parser = state::id)]
    id: String,
}

impl Target {
    fn load(&self, global: &Global) -> Result<Container> {
        Container::load(&global.root, &self.id)
    }
}

/// What to do.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a container from a bundle, ready to start
    Create(create::Create),
    /// Start the program of a created container
    Start(Target),
    /// Create and start a container, wait for it and delete it
    Run(create::Run),
    /// Start one more program in a running container
    Exec(exec::Exec),
    /// Send a signal to a container's first process
    Kill(lifecycle::Kill),
    /// Remove a container that has stopped
    Delete(lifecycle::Delete),
    /// Hold all processes of a container
    Pause(Target),
    /// Let a paused container go on
    Resume(Target),
    /// Change a container's resource limits
    Update(update::Update),
    /// Print a container's state as JSON
    State(Target),
    /// List the processes of a container
    Ps(inspect::Ps),
    /// List containers
    List {
        /// How to print them
        #[arg(long, short, default_value = "table")]
        format: Format,
        /// Print only their ids
        #[arg(long, short)]
        quiet: bool,
    },
    /// Print a container's figures and OOM kills, as lines of JSON
    Events(events::Events),
    /// Print what bundles may ask for, as JSON
    Features,
    /// Add Sinter to the settings of this node's engines, or take it out
    Setup(crate::setup::Setup),
}

impl Command {
    /// Carries it out, and returns the exit status.
    pub fn execute(&self, global: &Global) -> Result<u8> {
        let done = match self {
            Self::Run(run) => return run.execute(global),
            Self::Exec(exec) => return exec.execute(global),
            Self::Create(create) => create.execute(global),
            Self::Start(target) => lifecycle::start(&mut target.load(global)?),
            Self::Kill(kill) => kill.execute(global),
            Self::Delete(delete) => delete.execute(global),
            Self::Pause(target) => lifecycle::pause(target.load(global)?),
            Self::Resume(target) => lifecycle::resume(target.load(global)?),
            Self::Update(update) => update.execute(global),
            Self::State(target) => inspect::state(&target.load(global)?),
            Self::Ps(ps) => ps.execute(global),
            Self::List { format, quiet } => inspect::list(&global.root, *format, *quiet),
            Self::Events(events) => events.execute(global),
            Self::Features => features::execute(),
            Self::Setup(setup) => setup.execute(),
        };
        done.map(|()| 0)
    }
}
