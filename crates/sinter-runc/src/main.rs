//! An OCI runtime with runc's command line, which runs containers under Sinter.
//!
//! `libcontainer` makes a container's namespaces, mounts and cgroup, and runs its hooks. What the process that it leaves
//! there does with the [workload] depends on the container's [mode]: it launches a monitor where it is, hands the
//! workload to the monitor of a fused [pod], or executes it.

mod binary;
mod bundle;
mod cgroup;
mod commands;
mod foreground;
mod log;
mod mode;
mod network;
mod pod;
mod process;
mod seccomp;
mod settings;
mod setup;
mod state;
mod workload;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let cli = commands::Cli::parse();
    cli.command.execute(&cli.global).map_or_else(
        |error| {
            cli.global.log.report(&error);
            ExitCode::FAILURE
        },
        ExitCode::from,
    )
}
