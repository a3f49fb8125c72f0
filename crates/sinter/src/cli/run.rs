//! `sinter run`.

use std::ffi::OsString;
use std::path::Path;

use clap::{Args, ValueHint};

use super::options::PodOptions;
use super::stats::StatsFile;
use crate::{Pod, Program, Result, Signals, end_with};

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

impl Run {
    /// Ends as the program did. Returns only a failure.
    pub fn execute(self) -> Result<u8> {
        let name = self.command.first().and_then(|name| Path::new(name).file_name()).unwrap_or_default();
        let options = self.options.resolve(&name.to_string_lossy())?;
        let program = Program::inherit(self.command)?;
        let stats = self.options.stats.map(StatsFile::open).transpose()?;
        let signals = Signals::capture()?;
        let name = options.name.clone();
        let mut pod = Pod::launch(options)?;
        pod.publish();
        let standin = program.start(pod.connection())?;
        let status = standin.serve(&signals, Some(&mut pod))?;
        drop(standin);
        let counters = pod.finish(&signals)?;
        stats.map_or(Ok(()), |file| file.write(&name, &counters))?;
        end_with(status)
    }
}
