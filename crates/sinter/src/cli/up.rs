//! `sinter up`.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use super::options::PodOptions;
use super::stats::StatsFile;
use crate::podfile::PodFile;
use crate::text::say;
use crate::{Result, up};

const EXAMPLES: &str = r#"Examples:
  sinter up                     run ./pod.toml
  sinter up --plain web.toml    run the same programs without Sinter

A pod file:
  [programs.redis]
  command = "redis-server --port 6379"
  ready = { tcp = 6379 }

  [programs.app]
  command = "node app.js"
  after = ["redis"]
  restart = "on-failure"

Options given here replace the file's. Ctrl-C stops the programs in reverse order, and a second one
kills them."#;

/// Run the programs of a pod file
#[derive(Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Up {
    #[command(flatten)]
    options: PodOptions,
    /// Run the programs on plain Linux, for comparing and for going back
    #[arg(long, conflicts_with = "stats")]
    plain: bool,
    /// The pod file, or a folder that holds pod.toml
    #[arg(default_value = "pod.toml", value_hint = ValueHint::FilePath)]
    file: PathBuf,
}

impl Up {
    pub fn execute(self) -> Result<u8> {
        up::fill_standard_streams();
        let file = PodFile::read(&if self.file.is_dir() { self.file.join("pod.toml") } else { self.file })?;
        let mut settings = self.options.or(file.options);
        let options = settings.resolve(&file.default_name)?;
        if let Some(path) = settings.stats.take_if(|_| self.plain) {
            say(format_args!("--plain has no counters, so {} is not written", path.display()));
        }
        let stats = settings.stats.map(StatsFile::open).transpose()?;
        let name = options.name.clone();
        let (status, counters) = up::run(&file.programs, options, self.plain)?;
        stats.zip(counters).map_or(Ok(()), |(file, counters)| file.write(&name, &counters))?;
        Ok(status)
    }
}
