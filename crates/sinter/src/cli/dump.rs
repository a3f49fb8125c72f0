//! `sinter dump`.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use sinter_control::pod::Command;

use crate::registry::{self, Found, Wanted};
use crate::{Context, Error, Result};

/// Write a core file of a running process, which then goes on
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter dump --pid 4711 --output core")]
pub struct Dump {
    /// The process, as `sinter ps` shows it
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
    /// The file to make, which must not exist [default: core.PID]
    #[arg(long, short, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output: Option<PathBuf>,
}

impl Dump {
    pub fn execute(self) -> Result<u8> {
        let pid = self.pid;
        let has_it = |pod: &Found| {
            let snapshot = pod.snapshot(Wanted { processes: true, connections: false }).ok().flatten();
            snapshot.is_some_and(|it| it.status.processes.iter().any(|process| process.pid == pid))
        };
        // A container has pids of its own, and gets no file of the node's.
        let pods = registry::all();
        let Some(pod) = pods.iter().filter(|pod| !pod.is_contained).find(|pod| has_it(pod)) else {
            registry::mention_foreign(&pods);
            return Err(Error::new(format!("process {pid} is no guest of a running pod")));
        };
        let path = self.output.unwrap_or_else(|| format!("core.{pid}").into());
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path).context(path.display())?;
        let written = write(pod, pid, &file).context(format_args!("cannot dump process {pid}"));
        if written.is_err() {
            fs::remove_file(&path).context(path.display())?;
        }
        written.map(|()| 0)
    }
}

fn write(pod: &Found, pid: i32, file: &File) -> Result<()> {
    let monitor = pod.monitor()?;
    monitor.set_patience(None)?;
    monitor.ask(&Command::Dump(0, pid), &[file.as_fd()])?.ok_or_else(Error::pod_ended)
}
