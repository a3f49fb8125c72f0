//! Single calls, and starting programs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{fork, rate, reap};

pub fn null(time: Duration) -> Result<f64> {
    let parent = parent_id();
    rate(time, 1000, || {
        ensure!(parent_id() == parent, "the parent changed");
        Ok(())
    })
}

pub fn file(time: Duration) -> Result<f64> {
    let path = std::env::temp_dir().join(format!("sinter-bench-{}", process::id()));
    let file = File::create_new(&path)?;
    fs::remove_file(path)?;
    rate(time, 1000, || Ok(file.write_all_at(b"x", 0)?))
}

pub fn spawn(time: Duration) -> Result<f64> {
    rate(time, 1, || reap(fork(|| Err(Command::new("/bin/true").exec().into()))?))
}

pub fn start(time: Duration, words: &[String]) -> Result<f64> {
    let (program, arguments) = words.split_first().context("no command")?;
    rate(time, 1, || {
        let status = Command::new(program).args(arguments).status().with_context(|| format!("cannot run {program}"))?;
        ensure!(status.success(), "{program} ended with {status}");
        Ok(())
    })
}
