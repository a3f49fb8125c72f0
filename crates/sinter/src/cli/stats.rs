//! `sinter stats`, and the file of `--stats`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use sinter_control::report::{Counters, HostCalls, Status, Totals, Transport, Transports};

use super::links::{self, Link};
use super::table::{Cell, Table, cell};
use super::{Target, json, nic, print, prometheus, units};
use crate::registry::{Snapshot, Wanted};
use crate::style::{DOUBTFUL, GOOD};
use crate::text::printable;
use crate::{Context, Error, Result};

/// How many connections the table shows, the busiest first.
const LISTED_CONNECTIONS: usize = 20;

/// Show a pod's syscalls by path, and its connections and bytes by transport
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter stats web
  sinter stats --json | jq '.connections[] | select(.transport == \"host\")'
  sinter stats --prometheus >/var/lib/prometheus/node-exporter/sinter.prom")]
pub struct Stats {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    #[command(flatten)]
    target: Target,
}

impl Stats {
    pub fn execute(self) -> Result<u8> {
        let wanted = Wanted { processes: true, connections: !self.prometheus };
        let pod = self.target.find()?;
        if !(self.prometheus && pod.is_plain) {
            pod.monitor()?;
        }
        let snapshot = pod.snapshot(wanted)?.ok_or_else(|| Error::new("the pod has ended"))?;
        print(match (self.json, self.prometheus) {
            (true, _) => json(document(&snapshot)),
            (_, true) => prometheus::render(&snapshot),
            _ => report(&snapshot.status),
        })?;
        Ok(0)
    }
}

/// A snapshot as JSON.
pub fn document(Snapshot { status, programs, .. }: &Snapshot) -> serde_json::Value {
    let Status { name, uptime_ns, counters, processes, connections, .. } = status;
    json!({
        "pod": name, "uptime_ns": uptime_ns, "counters": counters, "programs": programs, "processes": processes,
        "connections": connections,
    })
}

/// One line about the pod and its settings.
pub fn heading(status: &Status) -> String {
    let [isolation, local] = [units::word(status.isolation), units::word(status.local)];
    let (name, uptime) = (printable(&status.name), units::time(status.uptime_ns));
    format!("{name}: up {uptime}, workers {}, isolation {isolation}, local {local}", status.workers)
}

/// Each transport with its totals.
pub fn each_transport(transports: &Transports) -> [(Transport, Totals); 4] {
    [
        (Transport::Local, transports.local),
        (Transport::Shared, transports.shared),
        (Transport::Bypass, transports.bypass),
        (Transport::Host, transports.host),
    ]
}

/// A transport's name, in the colour that says whether it skips the kernel.
pub fn transport_cell(transport: Transport) -> Cell {
    Cell::styled(if transport == Transport::Host { DOUBTFUL } else { GOOD }, units::word(transport))
}

/// Why connections went through the kernel, the commonest first, if any did.
pub fn reasons(counters: &Counters) -> Option<Table> {
    let mut reasons: Vec<_> = counters.host_reasons.iter().collect();
    reasons.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let mut table = Table::new(&[">CONNECTIONS", "WENT THROUGH THE KERNEL BECAUSE"]);
    reasons.iter().for_each(|(reason, count)| table.push([cell(count), cell(reason)]));
    (!reasons.is_empty()).then_some(table)
}

/// How well call programs' host calls were batched, if there were any.
fn host_calls(HostCalls { calls, kernel_entries, io_uring }: HostCalls) -> Option<Table> {
    let mut table = Table::new(&[">HOST CALLS", ">KERNEL ENTRIES", ">CALLS AN ENTRY", "IO_URING"]);
    let each = format!("{:.1}", calls as f64 / kernel_entries.max(1) as f64);
    let ring = io_uring.map_or("not needed yet", |granted| if granted { "in use" } else { "denied" });
    table.push([cell(calls), cell(kernel_entries), cell(each), cell(ring)]);
    (calls != 0).then_some(table)
}

fn report(status: &Status) -> String {
    let Counters { syscalls, transports, .. } = &status.counters;
    let mut paths = Table::new(&["SYSCALL PATH", ">CALLS", ">SHARE"]);
    for (path, calls) in [("patched", syscalls.patched), ("trapped", syscalls.trapped)] {
        paths.push([cell(path), cell(calls), cell(units::share(calls, syscalls.patched + syscalls.trapped))]);
    }
    let mut totals = Table::new(&["TRANSPORT", ">CONNECTIONS", ">OPEN", ">SENT", ">RECEIVED"]);
    for (transport, Totals { connections, open, bytes_sent, bytes_received }) in each_transport(transports) {
        let [sent, received] = [bytes_sent, bytes_received].map(|bytes| cell(units::bytes(bytes)));
        totals.push([transport_cell(transport), cell(connections), cell(open), sent, received]);
    }
    let mut links = links::of(status);
    links.sort_by_key(|link| std::cmp::Reverse(link.bytes));
    let shown = &links[..links.len().min(LISTED_CONNECTIONS)];
    let open = (!shown.is_empty()).then(|| links::table(shown, ">BYTES", |link: &Link| units::bytes(link.bytes)));
    let drops = status.counters.nic.as_ref().map(nic::drops);
    let link = status.counters.nic.as_ref().map(nic::heading);
    let head = heading(status) + "\n" + &link.unwrap_or_default();
    let tables =
        [Some(paths), Some(totals), drops, host_calls(status.counters.host_calls), reasons(&status.counters), open];
    let mut text = tables.iter().flatten().fold(head, |text, table| text + "\n" + &table.render());
    if links.len() > shown.len() {
        text += &format!("and {} more, which --json lists\n", links.len() - shown.len());
    }
    text
}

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
        let document = json(json!({ "pod": pod, "counters": counters }));
        self.file.write_all(document.as_bytes()).context(format_args!("cannot write {}", self.path.display()))
    }
}
