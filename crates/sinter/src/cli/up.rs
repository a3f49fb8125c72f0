//! `sinter up`.

use std::path::PathBuf;

use clap::{Args, ValueHint};

use super::options::PodOptions;
use super::stats::StatsFile;
use crate::podfile::PodFile;
use crate::text::{printable, say};
use crate::{Error, Result, registry, up};

const EXAMPLES: &str = r#"Examples:
  sinter up                     run ./pod.toml
  sinter up -d                  the same in the background, until `sinter down`
  sinter up Procfile            run a Procfile, with the .env beside it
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
    /// Return once every program is ready, and leave the pod running until `sinter down`
    #[arg(short, long)]
    detach: bool,
    /// A pod file, a Procfile, or a folder that holds pod.toml or a Procfile
    #[arg(default_value = ".", value_hint = ValueHint::FilePath)]
    file: PathBuf,
}

impl Up {
    pub fn execute(self) -> Result<u8> {
        up::fill_standard_streams();
        let path = PodFile::find(&self.file);
        let file = PodFile::read(&path)?;
        let settings = self.options.clone().or(file.options);
        let options = settings.resolve(&file.default_name)?;
        let name = options.name.clone();
        if self.detach {
            refuse_twin(&name)?;
            if let Some(status) = up::detach()? {
                return Ok(status);
            }
        }
        let mut stats = settings.stats.clone();
        if let Some(path) = stats.take_if(|_| self.plain) {
            say(format_args!("--plain has no counters, so {} is not written", path.display()));
        }
        let stats = stats.map(StatsFile::open).transpose()?;
        let plan = up::Plan { path, overrides: self.options, settings, plain: self.plain, is_detached: self.detach };
        let (status, counters) = up::run(file.programs, options, plan)?;
        stats.zip(counters).map_or(Ok(()), |(file, counters)| file.write(&name, &counters))?;
        Ok(status)
    }
}

/// A pod that is out of sight is easily started twice.
fn refuse_twin(name: &str) -> Result<()> {
    let user = rustix::process::geteuid().as_raw();
    let pods = registry::all();
    let Some(twin) = pods.iter().find(|pod| pod.name == name && pod.owner == user) else {
        registry::mention_foreign(&pods);
        return Ok(());
    };
    let fix = "`sinter reload` applies changes to it, and --name starts another";
    Err(Error::new(format!("a pod named {} is running already, with pid {}; {fix}", printable(name), twin.pid)))
}
