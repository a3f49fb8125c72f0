//! `events`, in runc's format.

use std::time::Duration;

use clap::Args;
use libcgroups::stats::{BlkioDeviceStat, MemoryData, Stats};
use libcontainer::container::ContainerStatus::{Created, Paused, Running};
use serde_json::{Map, Value, json};
use sinter::Result;

use super::inspect::print;
use super::{Global, Target};
use crate::cgroup::OomKills;

/// How soon an OOM kill is noticed.
const LOOK: Duration = Duration::from_millis(100);

/// `events`.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub struct Events {
    /// The time between two reports of the figures
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = interval)]
    interval: Duration,
    /// Report the figures once, and end
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    target: Target,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(sinter::parse_duration(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "expected more than 0".into())
}

fn describe(Stats { cpu, pids, hugetlb, blkio, memory }: Stats) -> Value {
    let entry =
        |it: MemoryData| json!({ "limit": it.limit, "usage": it.usage, "max": it.max_usage, "failcnt": it.fail_count });
    let device =
        |it: &BlkioDeviceStat| json!({ "major": it.major, "minor": it.minor, "op": it.op_type, "value": it.value });
    let devices = |list: Vec<BlkioDeviceStat>| list.iter().map(device).collect::<Value>();
    let pages = hugetlb
        .into_iter()
        .map(|(size, it)| (size, json!({ "usage": it.usage, "max": it.max_usage, "failcnt": it.fail_count })));
    let (usage, throttling) = (cpu.usage, cpu.throttling);
    json!({
        "cpu": {
            "usage": {
                "total": usage.usage_total, "user": usage.usage_user, "kernel": usage.usage_kernel,
                "percpu": usage.per_core_usage_total,
            },
            "throttling": {
                "periods": throttling.periods, "throttledPeriods": throttling.throttled_periods,
                "throttledTime": throttling.throttled_time,
            },
        },
        "memory": {
            "cache": memory.cache, "usage": entry(memory.memory), "swap": entry(memory.memswap),
            "kernel": entry(memory.kernel), "kernelTCP": entry(memory.kernel_tcp), "raw": memory.stats,
        },
        "pids": { "current": pids.current, "limit": pids.limit },
        "blkio": { "ioServiceBytesRecursive": devices(blkio.service_bytes), "ioServicedRecursive": devices(blkio.serviced) },
        "hugetlb": pages.collect::<Map<_, _>>(),
    })
}

impl Events {
    /// Prints a line for each event, until the container has stopped.
    pub fn execute(&self, global: &Global) -> Result<()> {
        let (container, id) = (self.target.load(global)?, &self.target.id);
        container.require("watch", &[Created, Running, Paused])?;
        let (init, cgroup) = (container.record.init, &container.record.cgroup);
        let report = || print(json!({ "type": "stats", "id": id, "data": describe(cgroup.stats()?) }));
        if self.stats {
            return report();
        }
        let (mut kills, mut due) = (OomKills::of(init), std::time::Instant::now() + self.interval);
        loop {
            let has_ended = init.ends_within(LOOK.min(self.interval));
            if kills.have_grown() {
                print(json!({ "type": "oom", "id": id }))?;
            }
            if has_ended {
                return Ok(());
            }
            if std::time::Instant::now() >= due {
                due += self.interval;
                // The cgroup may go with the container.
                report().or_else(|error| if init.is_alive() { Err(error) } else { Ok(()) })?;
            }
        }
    }
}
