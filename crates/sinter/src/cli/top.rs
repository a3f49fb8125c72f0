//! `sinter top`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use clap::Args;
use sinter_control::report::{Process, Status, Totals};

use super::screen::Screen;
use super::stats::{self, each_transport, transport_cell};
use super::table::{Table, cell, cut};
use super::{JSON_VERSION, Target, links, options, print, ps, units};
use crate::registry::Wanted;
use crate::style::{BOLD, Palette};
use crate::text::say;
use crate::{Result, Signals, wait_readable};

/// The first view comes at most this long after the start.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

/// Watch a pod's programs, syscalls and traffic, live
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter top web
  sinter top --count 1 --interval 5s >five-seconds.txt

`q` ends it. Unless its output is a terminal, it prints one view after another.")]
pub struct Top {
    /// The time between views
    #[arg(short = 'd', long, default_value = "1s", value_name = "TIME", value_parser = options::duration)]
    interval: Duration,
    /// Print this many views, and end
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Print the JSON of `sinter stats`, on one line for each view
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

impl Top {
    pub fn execute(self) -> Result<u8> {
        let (pod, wanted) = (self.target.find()?, Wanted { processes: true, connections: true });
        let signals = Signals::capture()?;
        let screen = if self.json || self.count.is_some() { None } else { Screen::open()? };
        let mut interval = if screen.is_some() { self.interval.min(FIRST_INTERVAL) } else { self.interval };
        let mut before = pod.status(wanted)?;
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            if !pause(std::mem::replace(&mut interval, self.interval), &signals, screen.as_ref())? {
                break;
            }
            let (Some(earlier), Some(now)) = (before, pod.status(wanted)?) else {
                drop(screen);
                say("the pod has ended");
                break;
            };
            self.show(&View { earlier: &earlier, now: &now }, screen.as_ref())?;
            before = Some(now);
        }
        Ok(0)
    }

    fn show(&self, view: &View, screen: Option<&Screen>) -> Result<()> {
        if self.json {
            let mut document = stats::document(view.now);
            document["version"] = JSON_VERSION.into();
            return print(format!("{document}\n"));
        }
        match screen {
            // Writing to the last column would wrap.
            Some(screen) => screen.draw(&view.lines(screen.size().0 - 1, screen.size().1)),
            None => print(view.lines(usize::MAX, usize::MAX).join("\n") + "\n\n"),
        }
    }
}

/// Waits for the next view. False if the user has had enough.
fn pause(interval: Duration, signals: &Signals, screen: Option<&Screen>) -> Result<bool> {
    let (stdin, deadline) = (std::io::stdin(), Instant::now() + interval);
    let keys = screen.filter(|screen| screen.has_keys()).map(|_| stdin.as_fd());
    let watched: Vec<_> = [signals.as_fd()].into_iter().chain(keys).collect();
    loop {
        let ready = wait_readable(&watched, Some(deadline.saturating_duration_since(Instant::now())))?;
        let mut key = [0];
        if ready.get(1) == Some(&true) && (rustix::io::read(&stdin, &mut key) != Ok(1) || matches!(&key, b"q" | b"Q")) {
            return Ok(false);
        }
        match signals.take().map(|info| info.signal) {
            Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT) => return Ok(false),
            Some(libc::SIGWINCH) => return Ok(true),
            _ if Instant::now() >= deadline => return Ok(true),
            _ => {}
        }
    }
}

/// What happened between two moments.
struct View<'a> {
    earlier: &'a Status,
    now: &'a Status,
}

impl View<'_> {
    /// How much a total grew in a second.
    fn rate(&self, now: u64, earlier: u64) -> u64 {
        let elapsed_ns = self.now.uptime_ns.saturating_sub(self.earlier.uptime_ns).max(1);
        (u128::from(now.saturating_sub(earlier)) * 1_000_000_000 / u128::from(elapsed_ns)) as u64
    }

    fn lines(&self, columns: usize, rows: usize) -> Vec<String> {
        let palette = Palette::of(&std::io::stdout());
        let (now, earlier) = (self.now.counters.syscalls, self.earlier.counters.syscalls);
        let (patched, trapped) = (self.rate(now.patched, earlier.patched), self.rate(now.trapped, earlier.trapped));
        let syscalls = format!("syscalls/s: {} patched, {} trapped", units::count(patched), units::count(trapped));
        let mut lines = vec![
            palette.paint(BOLD, cut(&stats::heading(self.now), &mut { columns })),
            cut(&syscalls, &mut { columns }),
        ];
        let tables =
            [Some(self.transports()), Some(self.processes()), self.links(), stats::reasons(&self.now.counters)];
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

    fn processes(&self) -> Table {
        let earlier: HashMap<_, _> = self.earlier.processes.iter().map(|process| (process.pid, process)).collect();
        let rate = |process: &Process, read: fn(&Process) -> u64| {
            self.rate(read(process), earlier.get(&process.pid).map_or(0, |earlier| read(earlier)))
        };
        let mut processes: Vec<_> = self.now.processes.iter().map(|it| (rate(it, |it| it.cpu_ns), it)).collect();
        processes.sort_by_key(|(cpu_ns, process)| (Reverse(*cpu_ns), process.pid));
        let mut table =
            Table::new(&["PROGRAM", ">PID", ">CPU", ">MEMORY", ">THREADS", ">SYSCALLS/S", ">SPACE", "FUSED"]);
        for (cpu_ns, process) in processes {
            table.push([
                cell(ps::program(process)),
                cell(process.pid),
                cell(units::share(cpu_ns, 1_000_000_000)),
                cell(units::bytes(process.memory_bytes)),
                cell(process.threads),
                cell(units::count(rate(process, |it| it.syscalls.patched + it.syscalls.trapped))),
                cell(process.space),
                ps::fused(process),
            ]);
        }
        table
    }

    fn links(&self) -> Option<Table> {
        let earlier: BTreeMap<_, _> =
            links::of(self.earlier).into_iter().map(|link| (link.route, link.bytes)).collect();
        let rate = |link: &links::Link| self.rate(link.bytes, earlier.get(&link.route).copied().unwrap_or(0));
        let mut links = links::of(self.now);
        links.sort_by_key(|link| Reverse(rate(link)));
        (!links.is_empty()).then(|| links::table(&links, ">BYTES/S", |link| units::bytes(rate(link))))
    }
}
