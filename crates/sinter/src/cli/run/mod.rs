//! `sinter run`.

mod managed;

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, ValueHint};
use sinter_control::options::Options;
use sinter_control::report::Counters;

use super::exporter::Exporter;
use super::options::PodOptions;
use super::stats::StatsFile;
use crate::registry::Listener;
use crate::sys::signals;
use crate::text::say;
use crate::{Pod, Program, Result, Signals, end_with, up};

const EXAMPLES: &str = "\
Examples:
  sinter run -- sh -c 'redis-server & sleep 1; redis-benchmark -t set -c 1'
  sinter run --wait-all --name web -- nginx
  sinter run --nic eth0 --idle poll -- redis-server

The exit status is the program's. 127 means that it was not found, 126 that it cannot be executed,
and 125 that Sinter itself failed.";

/// Run one program, and all that it starts, as a pod
#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Run {
    #[command(flatten)]
    options: PodOptions,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// All that a pod is launched with.
struct Setup {
    options: Options,
    exporter: Option<Exporter>,
    stats: Option<StatsFile>,
}

/// Where a pod's final counters go.
struct Report {
    name: String,
    stats: Option<StatsFile>,
}

impl Run {
    /// Ends as the program did. Returns only a failure.
    pub fn execute(self) -> Result<u8> {
        let name = self.command.first().and_then(|name| Path::new(name).file_name()).unwrap_or_default();
        let options = self.options.resolve(&name.to_string_lossy())?;
        let program = Program::inherit(self.command)?;
        let stats = self.options.stats.map(StatsFile::open).transpose()?;
        self.options.metrics.inspect(|_| up::fill_standard_streams());
        let exporter = self.options.metrics.map(Exporter::bind).transpose()?;
        let signals = Signals::capture()?;
        let setup = Setup { options, exporter, stats };
        // Either option asks Sinter to see to the processes that are left.
        if managed::is_command_of_unit() && !self.options.wait_all && self.options.grace.is_none() {
            return managed::run(program, setup, &signals);
        }
        let (mut pod, report) = setup.launch(Listener::for_monitor)?;
        let standin = program.start(pod.connection())?;
        let status = match standin.serve(&signals, Some(&mut pod)) {
            Err(cause) if pod.was_killed() => {
                say(cause);
                drop((standin, pod));
                end_with(libc::SIGKILL)
            }
            outcome => outcome?,
        };
        let successor = standin.into_successor();
        // Other signals are the successor's.
        let signals = if successor.is_some() { Signals::reading(signals::bit(libc::SIGCHLD))? } else { signals };
        report.write(&*pod.finish(&signals)?)?;
        match successor {
            Some(program) => program.execute(),
            None => end_with(status),
        }
    }
}

impl Setup {
    /// The monitor boots while `listen` opens the control socket.
    fn launch(self, listen: impl FnOnce() -> Option<Listener>) -> Result<(Pod, Report)> {
        let report = Report { name: self.options.name.clone(), stats: self.stats };
        let mut pod = Pod::launch(self.options)?;
        pod.serve_on(listen());
        self.exporter.map(|exporter| exporter.start(Some(&pod), None)).transpose()?;
        Ok((pod, report))
    }
}

impl Report {
    fn write(self, counters: &Counters) -> Result<()> {
        self.stats.map_or(Ok(()), |file| file.write(&self.name, counters))
    }
}
