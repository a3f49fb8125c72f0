//! `state`, `list` and `ps`.

use std::io::Write;
use std::path::Path;

use clap::{Args, ValueEnum};
use libcontainer::container::ContainerStatus;
use serde_json::{Value, json};
use sinter::text::printable;
use sinter::{Context, Result};

use super::{Global, Target};
use crate::mode::Mode;
use crate::state::{self, Container};

/// How a list is printed.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// The newest version of the runtime specification whose bundles are understood.
pub const OCI_VERSION: &str = "1.2.0";

/// Prints a line.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").context("cannot write the output")
}

fn table<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let rows: Vec<_> = [heads.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect::<Vec<_>>();
    rows.iter().try_for_each(|row| print(line(row).join("   ").trim_end()))
}

fn describe(container: &Container) -> Value {
    let Container { base, record, .. } = container;
    json!({
        "ociVersion": OCI_VERSION,
        "id": base.id(),
        "pid": if base.status() == ContainerStatus::Stopped { 0 } else { record.init.pid },
        "status": container.status(),
        "bundle": base.bundle().to_string_lossy(),
        "rootfs": record.rootfs.to_string_lossy(),
        "created": base.created(),
        "annotations": base.state.annotations.clone().unwrap_or_default(),
        "owner": base.creator().unwrap_or_default().to_string_lossy(),
        "pod": record.pod,
        "mode": match record.mode {
            Mode::Domain => "domain",
            Mode::Fused | Mode::Earlier => "fused",
            Mode::Plain(_) => "plain",
        },
        "reason": record.reason(),
    })
}

/// `state`.
pub fn state(container: &Container) -> Result<()> {
    print(format_args!("{:#}", describe(container)))
}

/// `list`. Containers that are being made or deleted are left out.
pub fn list(root: &Path, format: Format, quiet: bool) -> Result<()> {
    let containers: Vec<_> = state::ids(root).iter().filter_map(|id| Container::load(root, id).ok()).collect();
    let cells = |state: Value| {
        let cell = |key: &str| state[key].as_str().map_or_else(|| state[key].to_string(), printable);
        ["id", "pid", "status", "bundle", "created", "owner"].map(cell)
    };
    let states = containers.iter().map(describe);
    match format {
        _ if quiet => containers.iter().try_for_each(|container| print(container.base.id())),
        Format::Json => print(states.collect::<Value>()),
        Format::Table => table(["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"], states.map(cells)),
    }
}

/// `ps`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Ps {
    /// How to print them
    #[arg(long, short, default_value = "table")]
    format: Format,
    #[command(flatten)]
    target: Target,
}

impl Ps {
    /// Lists the host's pids for the container's processes.
    pub fn execute(&self, global: &Global) -> Result<()> {
        let pids = self.target.load(global)?.pids()?;
        let row = |pid: &i32| {
            let name = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
            Some([pid.to_string(), printable(name.trim_ascii_end())])
        };
        match self.format {
            Format::Json => print(json!(pids)),
            Format::Table => table(["PID", "CMD"], pids.iter().filter_map(row)),
        }
    }
}
