//! The pod file, which `docs/pod-file.md` describes.
//!
//! Reading one checks all that can be checked before anything starts, and a mistake shows its line and its fix.

mod check;
mod command;
mod env_file;
mod order;
mod procfile;
mod program;
mod source;
#[cfg(test)]
mod tests;
mod value;

use std::path::{Path, PathBuf};
use std::time::Duration;

use sinter_control::spawn::Class;
use toml::de::DeTable;

pub use self::check::{Live, Probe, Ready, Url};
use self::source::{Mistake, Source};
use self::value::{Table, Value};
use crate::cli::nic;
use crate::cli::options::{self, PodOptions};
use crate::user::User;
use crate::{Context, Error, Result};

/// The newest version of the format.
const VERSION: i64 = 1;
const KEYS: &[&str] = &[
    "version",
    "name",
    "workers",
    "idle",
    "isolation",
    "local",
    "channels",
    "nic",
    "nic-allow",
    "nic-mode",
    "address",
    "gateway",
    "native",
    "wait-all",
    "grace",
    "stats",
    "metrics",
    "programs",
];
const COMPOSE: &str = "\
is a Compose file, and `sinter up` runs programs, not images. To run its containers under Sinter, register
`sinter-runc` with Docker (docs/containers.md), name that runtime in each service, and run `docker compose up`:
    services:
      web:
        runtime: sinter";

/// A pod file that has been checked.
#[derive(Debug, PartialEq, Eq)]
pub struct PodFile {
    /// The pod's name unless an option gives one: the file's, or its folder's for `pod.toml`.
    pub default_name: String,
    pub options: PodOptions,
    /// In start order: each comes later than those that it is `after`.
    pub programs: Vec<Entry>,
}

/// One program. Its paths are absolute.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub command: Vec<String>,
    /// The file that the command names.
    pub file: PathBuf,
    /// The names of earlier programs.
    pub after: Vec<String>,
    pub ready: Option<Ready>,
    pub live: Option<Live>,
    /// In the order of their names.
    pub env: Vec<(String, String)>,
    pub cwd: PathBuf,
    pub user: Option<User>,
    pub restart: Restart,
    pub essential: bool,
    pub class: Class,
    pub cpu_percent: Option<std::num::NonZeroU32>,
    pub memory_bytes: Option<u64>,
    pub fuse: bool,
    /// Whether it runs on plain Linux.
    pub native: bool,
    pub stop_signal: i32,
    /// `None` is the pod's.
    pub stop_grace: Option<Duration>,
    pub log: Option<PathBuf>,
}

/// When a program that has ended is started again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Restart {
    #[default]
    No,
    OnFailure,
    Always,
}

impl Entry {
    /// A program with every key but `command` left out.
    fn new(name: &str, command: Vec<String>, file: PathBuf, cwd: PathBuf) -> Self {
        Self {
            name: name.to_owned(),
            command,
            file,
            after: Vec::new(),
            ready: None,
            live: None,
            env: Vec::new(),
            cwd,
            user: None,
            restart: Restart::No,
            essential: false,
            class: Class::Normal,
            cpu_percent: None,
            memory_bytes: None,
            fuse: true,
            native: false,
            stop_signal: libc::SIGTERM,
            stop_grace: None,
            log: None,
        }
    }

    /// Whether a process that was started for `other` will do for this one. The other keys only tell the supervisor how
    /// to treat it.
    pub fn runs_like(&self, other: &Self) -> bool {
        (&self.command, &self.env, &self.cwd, &self.user, &self.log)
            == (&other.command, &other.env, &other.cwd, &other.user, &other.log)
            && (self.class, self.cpu_percent, self.memory_bytes, self.fuse, self.native)
                == (other.class, other.cpu_percent, other.memory_bytes, other.fuse, other.native)
    }
}

impl PodFile {
    /// The file that `path` means. A folder means its `pod.toml`, or failing that its Procfile or Compose file.
    pub fn find(path: &Path) -> PathBuf {
        if !path.is_dir() {
            return path.to_owned();
        }
        let folder = path.strip_prefix(".").unwrap_or(path);
        let names =
            ["pod.toml", "Procfile", "compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];
        names.map(|name| folder.join(name)).into_iter().find(|file| file.exists()).unwrap_or(folder.join(names[0]))
    }

    /// Reads and checks the pod file or Procfile at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let source = Source::read(path, "pod file")?;
        let absolute = std::path::absolute(path).context("cannot find the working directory")?;
        if procfile::is_procfile(path) {
            return Self::of_procfile(&source, &path.with_file_name(".env"), absolute.parent().unwrap_or(&absolute));
        }
        Self::parse(&source.text, &absolute).map_err(|mistake| {
            if source.text.lines().any(|line| line.starts_with("services:")) {
                Error::new(format!("{} {COMPOSE}", source.name))
            } else {
                source.explain(&mistake)
            }
        })
    }

    /// Reads the file of a pod that runs with `settings`. The file's keys must still come to those, once `complete` has
    /// added the command line's.
    pub fn read_again(path: &Path, complete: impl Fn(PodOptions) -> PodOptions, settings: &PodOptions) -> Result<Self> {
        let file = Self::read(path)?;
        let Some(key) = complete(file.options.clone()).first_difference(settings) else { return Ok(file) };
        let source = Source::read(path, "pod file")?;
        let place =
            |document: toml::Spanned<DeTable>| Table::top(document.get_ref()).get(key, |it| Ok(it.key_span.clone()));
        let span = DeTable::parse(&source.text).ok().and_then(|document| place(document).ok()?).unwrap_or(0..0);
        let fix = "undo that, or use `sinter down` and `sinter up`";
        Err(source.explain(&Mistake::new(span, format!("`{key}` cannot change while the pod runs"), fix)))
    }

    fn of_procfile(source: &Source, variables: &Path, folder: &Path) -> Result<Self> {
        let mut env = Vec::new();
        // A folder of that name is a Python environment.
        if variables.exists() && !variables.is_dir() {
            env_file::read(variables, &mut env)?;
        }
        let programs = procfile::parse(&source.text, folder, &env).map_err(|mistake| source.explain(&mistake))?;
        let name = folder.file_name().unwrap_or("pod".as_ref());
        Ok(Self { default_name: name.to_string_lossy().into(), options: PodOptions::default(), programs })
    }

    fn parse(text: &str, path: &Path) -> Result<Self, Mistake> {
        let folder = path.parent().unwrap_or(path);
        let document = DeTable::parse(text).map_err(|error| Mistake::syntax(text, &error))?;
        let top = Table::top(document.get_ref());
        // A newer file may well have keys that this version does not know.
        top.get("version", version)?;
        top.check_keys(KEYS, program::KEYS)?;
        let options = pod_options(&top, folder)?;
        let listed = top.get("programs", Value::entries)?.unwrap_or_default();
        if listed.is_empty() {
            return Err(Mistake::new(
                0..0,
                "the file names no program",
                "add `[programs.NAME]`, with a `command` below it",
            ));
        }
        let programs = listed.iter().map(|value| program::read(value, folder)).collect::<Result<_, _>>()?;
        let name = path.file_stem().filter(|stem| *stem != "pod").or(folder.file_name()).unwrap_or("pod".as_ref());
        Ok(Self { default_name: name.to_string_lossy().into(), options, programs: order::sort(programs)? })
    }
}

fn version(value: &Value) -> Result<(), Mistake> {
    match value.integer()? {
        VERSION => Ok(()),
        other => Err(value.mistake(
            format!("this Sinter does not know version {other} of the pod file"),
            format!("it reads `version = {VERSION}`; a later version needs a newer Sinter"),
        )),
    }
}

/// As for `--native`, but a path starts at `folder`.
fn native_programs(list: &Value, folder: &Path) -> Result<Vec<PathBuf>, Mistake> {
    let program = |item: &Value| match item.string()? {
        name if !name.is_empty() && !name.contains('/') => Ok(name.into()),
        path if folder.join(path).is_file() => Ok(folder.join(path)),
        _ => Err(item.mistake("there is no such file", "write a program's bare name, or a path from the pod file")),
    };
    list.items("a list such as [\"strace\"]; `native = true` belongs below `[programs.NAME]`")?
        .iter()
        .map(program)
        .collect()
}

fn pod_options(top: &Table, folder: &Path) -> Result<PodOptions, Mistake> {
    let gateway = |text: &str| text.parse().map_err(|_| "expected an address, such as 192.0.2.254".to_owned());
    let networks = |list: &Value| list.items("a list of networks")?.iter().map(|it| it.parsed(nic::network)).collect();
    Ok(PodOptions {
        native: top.get("native", |list| native_programs(list, folder))?.unwrap_or_default(),
        name: top.get("name", |value| value.parsed(options::name))?,
        workers: top.get("workers", |value| value.checked(options::workers(&value.integer()?.to_string())))?,
        idle: top.get("idle", |value| value.choice(options::IDLE))?,
        isolation: top.get("isolation", |value| value.choice(options::ISOLATION))?,
        local: top.get("local", |value| value.choice(options::LOCAL))?,
        channels: top.get("channels", |value| value.choice(options::CHANNELS))?,
        nic: top.get("nic", |value| value.parsed(|text| options::link(text, folder)))?,
        nic_options: nic::NicOptions {
            nic_allow: top.get("nic-allow", networks)?.unwrap_or_default(),
            nic_mode: top.get("nic-mode", |value| value.choice(nic::MODE))?,
        },
        address: top.get("address", |value| value.parsed(options::address))?,
        gateway: top.get("gateway", |value| value.parsed(gateway))?,
        wait_all: top.get("wait-all", Value::boolean)?.unwrap_or(false),
        grace: top.get("grace", Value::duration)?,
        stats: top.get("stats", |value| value.output_path(folder))?,
        metrics: top.get("metrics", |value| value.parsed(options::endpoint))?,
    })
}
