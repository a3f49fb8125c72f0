//! `sinter exec`.

use std::ffi::OsString;

use clap::{Args, ValueHint};
use sinter_control::spawn::Class;

use super::Target;
use super::options::{CLASS, choice};
use crate::{Error, Program, Result, Signals, end_with, hardening};

/// Start one more program in a running pod
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter exec -- redis-cli ping
  sinter exec web --class batch -- ./report.sh

The program has this command's streams, terminal, environment, directory and user, and the exit
status is as for `sinter run`. It ends with the pod at the latest.")]
pub struct Exec {
    /// The program's scheduling class
    #[arg(long, default_value = "normal", value_parser = choice(CLASS))]
    class: Class,
    /// Give the program a space of its own
    #[arg(long)]
    no_fuse: bool,
    #[command(flatten)]
    target: Target,
    /// The program and its arguments
    #[arg(required = true, last = true, value_name = "PROGRAM", value_hint = ValueHint::CommandName)]
    command: Vec<OsString>,
}

impl Exec {
    /// Ends as the program did. Returns only a failure.
    pub fn execute(self) -> Result<u8> {
        let mut program = Program::inherit(self.command)?;
        (program.spawn.class, program.spawn.fuse) = (self.class, !self.no_fuse);
        let pod = self.target.find()?;
        if pod.is_contained {
            return Err(Error::new("the pod is inside a container: use the engine's own `exec`"));
        }
        if pod.owner != rustix::process::geteuid().as_raw() {
            return Err(Error::new(format!("the pod belongs to user {}: run this as that user", pod.owner)));
        }
        if pod.pid == 0 {
            return Err(Error::new("the pod is in another pid namespace: enter that first"));
        }
        hardening::survey()?;
        let signals = Signals::capture()?;
        let standin = program.start(pod.monitor()?)?;
        drop(pod);
        end_with(standin.serve(&signals, None)?)
    }
}
