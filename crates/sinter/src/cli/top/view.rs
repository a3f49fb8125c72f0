//! One view of `sinter top`.

use std::cmp::Reverse;
use std::collections::HashMap;

use sinter_control::report::{Process, Status, Thread, Totals};

use crate::cli::stats::{self, each_transport, transport_cell};
use crate::cli::table::{Cell, Table, cell, cut};
use crate::cli::{links, ps, units};
use crate::registry::Snapshot;
use crate::registry::protocol::ProgramStatus;
use crate::style::{BOLD, Palette};

/// Nanoseconds on a core, nanoseconds of waiting for one, and syscalls, each in a second.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Load([u64; 3]);

impl Load {
    const TITLES: [&str; 3] = [">CPU", ">WAIT", ">SYSCALLS/S"];

    fn cells(self) -> [Cell; 3] {
        let [cpu_ns, wait_ns, syscalls] = self.0;
        [units::share(cpu_ns, 1_000_000_000), units::share(wait_ns, 1_000_000_000), units::count(syscalls)].map(cell)
    }
}

/// What happened between two moments.
pub struct View<'a> {
    earlier: &'a Status,
    now: &'a Status,
    programs: [&'a [ProgramStatus]; 2],
    shows_threads: bool,
}

impl<'a> View<'a> {
    pub fn new(earlier: &'a Snapshot, now: &'a Snapshot, shows_threads: bool) -> Self {
        Self { earlier: &earlier.status, now: &now.status, programs: [&earlier.programs, &now.programs], shows_threads }
    }

    /// The rates of CPU time, waiting time and syscalls.
    fn load(&self, now: [u64; 3], earlier: Option<[u64; 3]>) -> Load {
        Load([0, 1, 2].map(|index| self.rate(now[index], earlier.unwrap_or_default()[index])))
    }

    /// How much a total grew in a second.
    fn rate(&self, now: u64, earlier: u64) -> u64 {
        let elapsed_ns = self.now.uptime_ns.saturating_sub(self.earlier.uptime_ns).max(1);
        (u128::from(now.saturating_sub(earlier)) * 1_000_000_000 / u128::from(elapsed_ns)) as u64
    }

    pub fn lines(&self, columns: usize, rows: usize) -> Vec<String> {
        let palette = Palette::of(&std::io::stdout());
        let (now, earlier) = (self.now.counters.syscalls, self.earlier.counters.syscalls);
        let (patched, trapped) = (self.rate(now.patched, earlier.patched), self.rate(now.trapped, earlier.trapped));
        let syscalls = format!("syscalls/s: {} patched, {} trapped", units::count(patched), units::count(trapped));
        let mut lines = vec![
            palette.paint(BOLD, cut(&stats::heading(self.now), &mut { columns })),
            cut(&syscalls, &mut { columns }),
        ];
        let guests = if self.shows_threads { self.threads() } else { self.processes() };
        let tables =
            [Some(self.transports()), self.programs(), Some(guests), self.links(), stats::reasons(&self.now.counters)];
        let tables: Vec<_> = tables.iter().flatten().map(|table| table.lines(palette, columns)).collect();
        // The longest tables give way, so that all stay in sight.
        let height = |limit: usize| lines.len() + tables.iter().map(|table| 1 + table.len().min(limit)).sum::<usize>();
        let longest = tables.iter().map(Vec::len).max().unwrap_or(0);
        let limit = (4..=longest).take_while(|limit| height(*limit) <= rows).last().unwrap_or(4);
        lines.extend(
            tables.into_iter().flat_map(|table| [String::new()].into_iter().chain(table.into_iter().take(limit))),
        );
        lines
    }

    fn transports(&self) -> Table {
        let mut table = Table::new(&["TRANSPORT", ">OPEN", ">NEW/S", ">SENT/S", ">RECEIVED/S", ">SENT", ">RECEIVED"]);
        let earlier = each_transport(&self.earlier.counters.transports);
        for ((transport, now), (_, earlier)) in each_transport(&self.now.counters.transports).into_iter().zip(earlier) {
            let Totals { connections, open, bytes_sent, bytes_received } = now;
            let rates = [self.rate(bytes_sent, earlier.bytes_sent), self.rate(bytes_received, earlier.bytes_received)];
            let counts = [open, self.rate(connections, earlier.connections)].map(units::count);
            let bytes = rates.into_iter().chain([bytes_sent, bytes_received]).map(units::bytes);
            table.push([transport_cell(transport)].into_iter().chain(counts.into_iter().chain(bytes).map(cell)));
        }
        table
    }

    fn programs(&self) -> Option<Table> {
        let ([earlier, now], titles) = (self.programs, [">PROCESSES", ">MEMORY"]);
        let totals = |it: &ProgramStatus| [it.usage.cpu_ns, it.usage.wait_ns, it.usage.syscalls];
        let mut table = Table::new(&[&["PROGRAM"][..], &ps::LIFE_TITLES, &Load::TITLES, &titles].concat());
        for program in now {
            let load = self.load(totals(program), earlier.iter().find(|it| it.name == program.name).map(totals));
            let size = [cell(program.usage.processes), cell(units::bytes(program.usage.memory_bytes))];
            table.push([cell(&program.name)].into_iter().chain(ps::life(program)).chain(load.cells()).chain(size));
        }
        (!now.is_empty()).then_some(table)
    }

    fn processes(&self) -> Table {
        let totals = |it: &Process| [it.cpu_ns, it.wait_ns, it.syscalls.patched.saturating_add(it.syscalls.trapped)];
        let earlier: HashMap<_, _> = self.earlier.processes.iter().map(|it| (it.pid, totals(it))).collect();
        let load = |process: &Process| self.load(totals(process), earlier.get(&process.pid).copied());
        let mut processes: Vec<_> = self.now.processes.iter().collect();
        processes.sort_by_cached_key(|process| (Reverse(load(process)), process.pid));
        let titles = [">MEMORY", ">THREADS", ">SPACE", "FUSED"];
        let mut table = Table::new(&[&["PROGRAM", ">PID"][..], &Load::TITLES, &titles].concat());
        for process in processes {
            let memory = units::bytes(process.memory_bytes);
            let rest = [cell(memory), cell(process.threads), cell(process.space), ps::fused(process)];
            let names = [cell(ps::program(process)), cell(process.pid)];
            table.push(names.into_iter().chain(load(process).cells()).chain(rest));
        }
        table
    }

    fn threads(&self) -> Table {
        let totals = |it: &Thread| [it.usage.cpu_ns, it.usage.wait_ns, it.usage.syscalls];
        let earlier: HashMap<_, _> = self.earlier.threads.iter().map(|it| ((it.pid, it.tid), totals(it))).collect();
        let programs: HashMap<_, _> = self.now.processes.iter().map(|it| (it.pid, ps::program(it))).collect();
        let load = |thread: &Thread| self.load(totals(thread), earlier.get(&(thread.pid, thread.tid)).copied());
        let mut threads: Vec<_> = self.now.threads.iter().collect();
        threads.sort_by_cached_key(|thread| (Reverse(load(thread)), thread.pid, thread.tid));
        let mut table = Table::new(&[&["PROGRAM", ">PID", ">TID", "THREAD"][..], &Load::TITLES].concat());
        for thread in threads {
            let program = programs.get(&thread.pid).copied().unwrap_or_default();
            let names = [cell(program), cell(thread.pid), cell(thread.tid), cell(&thread.name)];
            table.push(names.into_iter().chain(load(thread).cells()));
        }
        table
    }

    fn links(&self) -> Option<Table> {
        let rate = |link: &links::Link| self.rate(link.bytes, 0);
        let mut links = links::since(&self.earlier.connections, self.now);
        links.sort_by_key(|link| Reverse(rate(link)));
        (!links.is_empty()).then(|| links::table(&links, ">BYTES/S", |link| units::bytes(rate(link))))
    }
}
