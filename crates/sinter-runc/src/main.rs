//! An OCI runtime with runc's command line, which runs the containers of a pod as guests of one Sinter pod.
//!
//! `libcontainer` makes a container's namespaces, mounts and cgroup, and runs its hooks. The process that it leaves
//! there does not execute the workload: it becomes the workload's [stand-in](standin). The pod belongs to a
//! [keeper](pod), which outlasts any one container.

mod bundle;
mod cgroup;
mod commands;
mod foreground;
mod log;
mod network;
mod pod;
mod process;
mod standin;
mod state;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let cli = commands::Cli::parse();
    cli.command.execute(&cli.global).map_or_else(
        |error| {
            cli.log.report(&error);
            ExitCode::FAILURE
        },
        ExitCode::from,
    )
}
