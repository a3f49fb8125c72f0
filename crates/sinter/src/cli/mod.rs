//! The command line.

mod capture;
mod check;
mod control;
pub(crate) mod doctor;
mod down;
mod dump;
mod exec;
pub(crate) mod exporter;
mod follow;
mod links;
mod logs;
mod manual;
pub(crate) mod nic;
pub(crate) mod options;
mod prometheus;
mod ps;
mod run;
mod screen;
mod stats;
mod summary;
mod syscalls;
mod table;
mod top;
mod trace;
mod units;
mod up;

use std::io::{ErrorKind, Write};

use clap::{Args, FromArgMatches, Parser, Subcommand};

use crate::registry::{self, Found};
use crate::text::say;
use crate::{Context, Error, Result};

const EXAMPLES: &str = "\
Examples:
  sinter doctor                    see what this machine offers
  sinter run -- sh -c 'a & b'      fuse two programs
  sinter up pod.toml               run the programs of a pod file
  sinter top                       watch a running pod";

/// Runs unmodified Linux programs together, with the kernel off the path between them
#[derive(Debug, Parser)]
#[command(name = "sinter", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    Run(run::Run),
    Up(up::Up),
    Down(down::Down),
    Logs(logs::Logs),
    Start(control::Start),
    Stop(control::Stop),
    Restart(control::Restart),
    Reload(control::Reload),
    Doctor(doctor::Doctor),
    Check(check::Check),
    Ps(ps::Ps),
    Stats(stats::Stats),
    Top(top::Top),
    Exec(exec::Exec),
    Trace(trace::Trace),
    Capture(capture::Capture),
    Dump(dump::Dump),
    Syscalls(syscalls::Syscalls),
    Completions(manual::Completions),
    Manual(manual::Manual),
}

/// Which running pod a command is about.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
struct Target {
    /// The pod's name or pid, which may be left out when only one runs
    pod: Option<String>,
}

impl Target {
    /// For a command that asks the pod's monitor.
    fn find(&self) -> Result<Found> {
        registry::find(self.pod.as_deref(), |pod| pod.monitor.is_some())
    }
}

/// Runs the command in this process's arguments, and returns its exit status.
pub fn main() -> u8 {
    let outcome = match parse() {
        Ok(command) => dispatch(command),
        Err(usage) => explain(&usage),
    };
    outcome.unwrap_or_else(|error| {
        say(&error);
        error.status
    })
}

fn parse() -> Result<Command, clap::Error> {
    let mut words = std::env::args_os().skip(1).peekable();
    // Defining every command takes longer than a small program runs, so `run` is tried by itself first.
    if words.peek().is_some_and(|word| word == "run")
        && let Ok(mut matches) = run::Run::augment_args(clap::Command::new("run")).try_get_matches_from(words)
    {
        return run::Run::from_arg_matches_mut(&mut matches).map(Command::Run);
    }
    Cli::try_parse().map(|cli| cli.command)
}

fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Run(run) => run.execute(),
        Command::Up(up) => up.execute(),
        Command::Down(down) => down.execute(),
        Command::Logs(logs) => logs.execute(),
        Command::Start(start) => start.execute(),
        Command::Stop(stop) => stop.execute(),
        Command::Restart(restart) => restart.execute(),
        Command::Reload(reload) => reload.execute(),
        Command::Doctor(doctor) => doctor.execute(),
        Command::Check(check) => check.execute(),
        Command::Ps(ps) => ps.execute(),
        Command::Stats(stats) => stats.execute(),
        Command::Top(top) => top.execute(),
        Command::Exec(exec) => exec.execute(),
        Command::Trace(trace) => trace.execute(),
        Command::Capture(capture) => capture.execute(),
        Command::Dump(dump) => dump.execute(),
        Command::Syscalls(syscalls) => syscalls.execute(),
        Command::Completions(completions) => completions.execute(),
        Command::Manual(manual) => manual.execute(),
    }
}

/// Writes a command's output. If the reader has gone, this ends the process as SIGPIPE would have.
fn print(output: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(output.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => crate::end_with(libc::SIGPIPE),
        other => other.context("cannot write the output"),
    }
}

/// The version of every JSON output. Adding a field does not change it.
const JSON_VERSION: u32 = 1;

/// An object as a JSON document, with the format's version in it.
fn json(mut object: serde_json::Value) -> String {
    object["version"] = JSON_VERSION.into();
    format!("{object:#}\n")
}

/// Prints the help that was asked for, or words a mistake like any other message.
fn explain(usage: &clap::Error) -> Result<u8> {
    if let Some(mistake) = usage.to_string().strip_prefix("error: ") {
        return Err(Error::new(mistake.trim_end()));
    }
    // Nobody is left to tell if the help cannot be written.
    let _ = usage.print();
    Ok(if usage.use_stderr() { Error::OWN_FAILURE } else { 0 })
}
