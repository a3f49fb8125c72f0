//! The pod file, which `docs/pod-file.md` describes.
//!
//! Reading one checks all that can be checked before anything starts, and a mistake shows its line and its mend.

mod command;
mod order;
mod program;
mod source;
#[cfg(test)]
mod tests;
mod value;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sinter_control::spawn::Class;
use toml::de::DeTable;

use self::source::{Mistake, Source};
use self::value::{Table, Value};
use crate::cli::options::{self, PodOptions};
use crate::user::User;
use crate::{Context, Result};

/// The newest version of the format.
const VERSION: i64 = 1;
const KEYS: &[&str] = &[
    "version",
    "name",
    "workers",
    "idle",
    "isolation",
    "local",
    "nic",
    "address",
    "gateway",
    "wait-all",
    "grace",
    "stats",
    "programs",
];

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
    /// Indexes of earlier programs.
    pub after: Vec<usize>,
    pub ready: Option<Ready>,
    pub env: Vec<(String, String)>,
    pub cwd: PathBuf,
    pub user: Option<User>,
    pub restart: Restart,
    pub essential: bool,
    pub class: Class,
    pub cpu_percent: Option<std::num::NonZeroU32>,
    pub fuse: bool,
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

/// How to tell that a program is ready, and how long to wait for that.
#[derive(Debug, PartialEq, Eq)]
pub struct Ready {
    pub probe: Probe,
    pub timeout: Duration,
}

/// A sign that a program is ready.
#[derive(Debug, PartialEq, Eq)]
pub enum Probe {
    /// One of these addresses accepts a connection.
    Tcp(Vec<SocketAddr>),
    /// This Unix socket does.
    Unix(PathBuf),
    /// This command succeeds.
    Command(Vec<String>),
    /// The program itself has ended with status 0.
    Exit,
}

impl PodFile {
    /// Reads and checks the file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let path = std::path::absolute(path).context("cannot find the working directory")?;
        Self::parse(&source.text, &path).map_err(|mistake| source.explain(&mistake))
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

fn pod_options(top: &Table, folder: &Path) -> Result<PodOptions, Mistake> {
    let gateway = |text: &str| text.parse().map_err(|_| "expected an address, such as 192.0.2.254".to_owned());
    Ok(PodOptions {
        name: top.get("name", |value| value.parsed(options::name))?,
        workers: top.get("workers", |value| value.checked(options::workers(&value.integer()?.to_string())))?,
        idle: top.get("idle", |value| value.choice(options::IDLE))?,
        isolation: top.get("isolation", |value| value.choice(options::ISOLATION))?,
        local: top.get("local", |value| value.choice(options::LOCAL))?,
        nic: top.get("nic", |value| value.parsed(|text| options::link(text, folder)))?,
        address: top.get("address", |value| value.parsed(options::address))?,
        gateway: top.get("gateway", |value| value.parsed(gateway))?,
        wait_all: top.get("wait-all", Value::boolean)?.unwrap_or(false),
        grace: top.get("grace", Value::duration)?,
        stats: top.get("stats", |value| value.output_path(folder))?,
    })
}
