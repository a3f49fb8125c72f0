//! `update`.

use std::path::PathBuf;

use clap::Args;
use libcontainer::container::ContainerStatus::{Created, Paused, Running};
use libcontainer::oci_spec::runtime::LinuxResources;
use serde_json::json;
use sinter::{Context, Result};

use super::{Global, Target};
use crate::bundle::{self, support};
use crate::pod::pool;

/// `update`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None, allow_negative_numbers = true)]
pub struct Update {
    /// Take the limits from this JSON file, or with `-` from standard input
    #[arg(long, short, value_name = "FILE", conflicts_with = "Limits")]
    resources: Option<PathBuf>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    target: Target,
}

#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
struct Limits {
    /// The most memory
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<i64>,
    /// The memory that is reclaimed last
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_reservation: Option<i64>,
    /// The most memory and swap together
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_swap: Option<i64>,
    /// The period of the CPU quota
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_period: Option<u64>,
    /// The most CPU time in a period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_quota: Option<i64>,
    /// The weight for CPU time
    #[arg(long, value_name = "N")]
    cpu_share: Option<u64>,
    /// The allowed CPUs
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// The allowed memory nodes
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// The weight for block I/O
    #[arg(long, value_name = "N")]
    blkio_weight: Option<u16>,
    /// The most processes
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,
}

fn size(text: &str) -> Result<i64, &'static str> {
    let text = text.to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit.trim_end_matches(['i', 'b']));
    let bytes = number.parse::<i64>().ok().zip(power).and_then(|(number, power)| number.checked_mul(1 << (10 * power)));
    bytes.filter(|bytes| *bytes >= -1).ok_or("expected a size such as 512m, or -1 for no limit")
}

impl Limits {
    fn resources(&self) -> serde_json::Result<LinuxResources> {
        serde_json::from_value(json!({
            "memory": { "limit": self.memory, "reservation": self.memory_reservation, "swap": self.memory_swap },
            "cpu": {
                "period": self.cpu_period, "quota": self.cpu_quota, "shares": self.cpu_share,
                "cpus": self.cpuset_cpus, "mems": self.cpuset_mems,
            },
            "blockIO": self.blkio_weight.map(|weight| json!({ "weight": weight })),
            "pids": self.pids_limit.map(|limit| json!({ "limit": limit })),
        }))
    }
}

impl Update {
    /// Changes the container's cgroup, and that of its pod if its limits are pooled there.
    pub fn execute(&self, global: &Global) -> Result<()> {
        let mut container = self.target.load(global)?;
        container.require("update", &[Created, Running, Paused])?;
        let mut resources: LinuxResources = match &self.resources {
            Some(path) if path.as_os_str() == "-" => {
                serde_json::from_reader(std::io::stdin()).context("standard input")?
            }
            Some(path) => bundle::read(path)?,
            None => self.limits.resources().context("bad limits")?,
        };
        support::check_resources(&resources)?;
        // Engines send the rules of `create` along, and runc too leaves devices as they are.
        resources.set_devices(None);
        crate::cgroup::limit_rdma(container.record.init, &resources)?;
        let Some(pooled) = &container.record.pooled else { return container.record.cgroup.limit(&resources) };
        container.record.pooled = Some(pool::updated(pooled, &resources).context("bad limits")?);
        container.pod.resize(&container.record, || {
            container.record.cgroup.limit(&resources)?;
            container.record.save(&global.root, &self.target.id)
        })
    }
}
