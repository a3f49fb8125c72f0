//! `sinter ps`.

use clap::Args;
use serde_json::json;
use sinter_control::pod::Departure;
use sinter_control::report::{Process, Status};

use super::table::{Cell, Table, cell};
use super::{json, print, units};
use crate::Result;
use crate::registry::containers::Container;
use crate::registry::protocol::{Exit, ProgramStatus, State};
use crate::registry::{self, Snapshot, Wanted};
use crate::style::{BAD, DOUBTFUL, GOOD};
use crate::text::say;

/// How much of a command line the table shows.
const COMMAND_COLUMNS: usize = 60;

/// List pods and their programs: state, restarts, pid, space, why not fused, CPU and memory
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
        let mut plain = registry::containers::plain();
        plain.retain(|it| self.pod.as_ref().is_none_or(|wanted| it.name == *wanted || it.pid.to_string() == *wanted));
        let found = match self.pod.as_deref() {
            None => registry::all(),
            Some(_) if !plain.is_empty() => Vec::new(),
            wanted => vec![registry::find(wanted, |_| true)?],
        };
        let mut pods = Vec::new();
        for pod in found {
            if pod.is_foreign {
                say(pod.foreign_notice());
            }
            let can_tell = pod.monitor.is_some() || pod.is_plain || (pod.is_foreign && pod.supervisor.is_some());
            if can_tell {
                pods.extend(pod.snapshot(Wanted { processes: true, connections: false })?.map(|it| (pod.pid, it)));
            } else if self.pod.is_some() && !pod.is_foreign {
                pod.monitor()?;
            }
        }
        if self.json {
            let pods: Vec<_> = pods.iter().map(|(pid, pod)| describe(*pid, pod)).collect();
            print(json(json!({ "pods": pods, "plain": plain })))?;
        } else {
            print(table(&pods, &plain).render())?;
        }
        Ok(0)
    }
}

fn describe(pid: i32, Snapshot { status, has_monitor, plain, programs }: &Snapshot) -> serde_json::Value {
    let Status { name, uptime_ns, processes, .. } = status;
    let settings = has_monitor.then_some(status);
    json!({
        "name": name, "pid": pid, "uptime_ns": uptime_ns, "plain": plain, "programs": programs, "processes": processes,
        "workers": settings.map(|it| it.workers), "idle": settings.map(|it| it.idle),
        "isolation": settings.map(|it| it.isolation), "local": settings.map(|it| it.local),
    })
}

/// A row for each process. A program shares the row of its only process, and otherwise has one with its totals.
fn table(pods: &[(i32, Snapshot)], plain: &[Container]) -> Table {
    let life_titles = if pods.iter().any(|(_, pod)| !pod.programs.is_empty()) { &LIFE_TITLES[..] } else { &[] };
    let titles = ["POD", "PROGRAM", ">PID", ">SPACE", "FUSED", ">CPU", ">MEMORY"];
    let mut table = Table::new(&[&titles, life_titles, &["COMMAND"]].concat());
    for (_, Snapshot { status, programs, .. }) in pods {
        let mut push = |own: [Cell; 6], program: Option<&ProgramStatus>, command: String| {
            let life = program.map_or_else(|| [""; 3].map(cell), life).into_iter().take(life_titles.len());
            let command = cell(super::table::cut(&command, &mut { COMMAND_COLUMNS }));
            table.push([cell(&status.name)].into_iter().chain(own).chain(life).chain([command]));
        };
        let mut others: Vec<_> = status.processes.iter().collect();
        for program in programs {
            let own: Vec<_> = others.extract_if(.., |it| it.program.as_ref() == Some(&program.name)).collect();
            if let [only] = own[..] {
                push(process_cells(only), Some(program), only.command.join(" "));
                continue;
            }
            let count = program.usage.processes;
            push(
                program_cells(program),
                Some(program),
                if count > 1 { format!("({count} processes)") } else { "".into() },
            );
            own.iter().for_each(|process| push(process_cells(process), None, process.command.join(" ")));
        }
        others.iter().for_each(|process| push(process_cells(process), None, process.command.join(" ")));
    }
    for Container { name, pid, reason } in plain {
        let why = Cell::styled(DOUBTFUL, format_args!("no: on plain Linux, since {}", reason.as_deref().unwrap_or("")));
        let rest = (0..3 + life_titles.len()).map(|_| cell("-"));
        table.push([cell(name), cell("-"), cell(pid), cell("-"), why].into_iter().chain(rest));
    }
    table
}

fn process_cells(process: &Process) -> [Cell; 6] {
    let (cpu, memory) = (units::time(process.cpu_ns), units::bytes(process.memory_bytes));
    [cell(program(process)), cell(process.pid), cell(process.space), fused(process), cell(cpu), cell(memory)]
}

fn program_cells(ProgramStatus { name, pid, native, usage, .. }: &ProgramStatus) -> [Cell; 6] {
    let pid = pid.map_or("-".into(), |pid| pid.to_string());
    let why = Departure::Named.explanation();
    let fused = if *native { Cell::styled(DOUBTFUL, format_args!("no: on plain Linux: {why}")) } else { cell("-") };
    [cell(name), cell(pid), cell("-"), fused, cell(units::time(usage.cpu_ns)), cell(units::bytes(usage.memory_bytes))]
}

/// The titles of [`life`].
pub const LIFE_TITLES: [&str; 3] = ["STATE", ">RESTARTS", "LAST EXIT"];

/// A program's state, restarts and last exit.
pub fn life(ProgramStatus { state, restarts, last_exit, .. }: &ProgramStatus) -> [Cell; 3] {
    let style = match state {
        State::Running | State::Exited => GOOD,
        State::Failed => BAD,
        _ => DOUBTFUL,
    };
    let last_exit = match last_exit {
        Some(Exit { out_of_memory: true, .. }) => "out of memory".into(),
        Some(Exit { signal, status, .. }) => signal.clone().unwrap_or_else(|| format!("status {status}")),
        None => "-".into(),
    };
    [Cell::styled(style, units::word(state)), cell(restarts), cell(last_exit)]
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
