//! `sinter-dpdk`: owns a DPDK port and serves it to pods over memif.

#[cfg(dpdk)]
mod port;
#[cfg(dpdk)]
mod switch;

use clap::{Parser, ValueEnum};
use std::process::ExitCode;
#[cfg(dpdk)]
use switch::serve;

/// Owns a DPDK port and serves it to pods over memif
#[derive(Parser)]
#[command(version)]
struct Options {
    /// A socket for one pod, which connects with `--nic memif:PATH`; may repeat
    #[arg(long, value_name = "PATH", required = true)]
    pod: Vec<String>,

    /// What to do when no frame is waiting
    #[arg(long, default_value = "poll")]
    idle: Idle,

    /// Options for DPDK, which must leave it exactly one port
    #[arg(last = true, value_name = "EAL OPTION")]
    eal: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Idle {
    /// Look again at once, which takes a whole core
    Poll,
    /// Sleep for 100 microseconds
    Nap,
}

#[cfg(not(dpdk))]
fn serve(_: &Options) -> Result<(), &'static str> {
    Err("this build has no DPDK; install libdpdk-dev and pkg-config, \
         then run `cargo clean --release -p sinter-dpdk` and build again")
}

fn main() -> ExitCode {
    match serve(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("sinter-dpdk: {error}");
            ExitCode::FAILURE
        }
    }
}
