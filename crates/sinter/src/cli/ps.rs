//! `sinter ps`.

use clap::Args;
use serde_json::json;
use sinter_control::report::{Process, Status};

use super::table::{Cell, Table, cell};
use super::{json, print, units};
use crate::Result;
use crate::registry::{self, Wanted};
use crate::style::{DOUBTFUL, GOOD};

/// How much of a command line the table shows.
const COMMAND_COLUMNS: usize = 60;

/// List pods and their programs: pid, space, why not fused, CPU and memory
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter ps
  sinter ps web --json | jq '.pods[].processes[] | select(.not_fused)'")]
pub struct Ps {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// A pod's name or pid [default: every pod]
    pod: Option<String>,
}

impl Ps {
    pub fn execute(self) -> Result<u8> {
        let found = if self.pod.is_some() { vec![registry::find(self.pod.as_deref())?] } else { registry::all() };
        let mut pods = Vec::new();
        for pod in found {
            pods.extend(pod.status(Wanted { processes: true, connections: false })?.map(|status| (pod.pid, status)));
        }
        if self.json {
            let describe = |(pid, status): &(i32, Status)| {
                let Status { name, uptime_ns, workers, idle, isolation, local, processes, .. } = status;
                json!({
                    "name": name, "pid": pid, "uptime_ns": uptime_ns, "workers": workers, "idle": idle,
                    "isolation": isolation, "local": local, "processes": processes,
                })
            };
            print(json(json!({ "pods": pods.iter().map(describe).collect::<Vec<_>>() })))?;
        } else {
            print(table(&pods).render())?;
        }
        Ok(0)
    }
}

fn table(pods: &[(i32, Status)]) -> Table {
    let mut table = Table::new(&["POD", "PROGRAM", ">PID", ">SPACE", "FUSED", ">CPU", ">MEMORY", "COMMAND"]);
    for (_, status) in pods {
        for process in &status.processes {
            table.push([
                cell(&status.name),
                cell(program(process)),
                cell(process.pid),
                cell(process.space),
                fused(process),
                cell(units::time(process.cpu_ns)),
                cell(units::bytes(process.memory_bytes)),
                cell(super::table::cut(&process.command.join(" "), &mut { COMMAND_COLUMNS })),
            ]);
        }
    }
    table
}

/// What to call a process.
pub fn program(process: &Process) -> &str {
    process.program.as_deref().unwrap_or(&process.name)
}

/// Whether a process is fused, and if not, why.
pub fn fused(process: &Process) -> Cell {
    match &process.not_fused {
        Some(reason) => Cell::styled(DOUBTFUL, format_args!("no: {reason}")),
        None => Cell::styled(GOOD, "yes"),
    }
}
