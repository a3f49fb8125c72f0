//! A pod's counters, for `--stats`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use sinter_control::report::Counters;

use crate::{Context, Result};

/// The file of `--stats`. It is opened before the pod starts, so that a bad path shows at once, and keeps what it
/// held until there is something to replace that.
pub struct StatsFile {
    file: File,
    path: PathBuf,
}

impl StatsFile {
    pub fn open(path: PathBuf) -> Result<Self> {
        let opened = File::options().create(true).append(true).open(&path);
        Ok(Self { file: opened.context(format_args!("cannot write {}", path.display()))?, path })
    }

    pub fn write(mut self, pod: &str, counters: &Counters) -> Result<()> {
        // `/dev/stderr` may lead to a log that holds the program's output. A pipe cannot be emptied, and need not be.
        if !self.path.starts_with("/dev") || self.path.starts_with("/dev/shm") {
            let _ = self.file.set_len(0);
        }
        let json = serde_json::json!({ "version": 1, "pod": pod, "counters": counters });
        writeln!(self.file, "{json:#}").context(format_args!("cannot write {}", self.path.display()))
    }
}
