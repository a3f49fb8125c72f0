//! `sinter trace`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Args, ValueHint};
use sinter_control::pod::{Command, Event};
use sinter_control::watch::{Outcome, Step, Traced};

use super::summary::Summary;
use super::{Target, follow, syscalls};
use crate::error::describe;
use crate::registry::Found;
use crate::style::Palette;
use crate::text::{ending, say, signal_name};
use crate::{Context, Result};

/// Print the syscalls of a pod's programs, as strace does
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter trace web
  sinter trace -p 4242 -e connect,accept4 -T
  timeout 10 sinter trace -c")]
pub struct Trace {
    /// Only this process or thread; may be repeated
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',')]
    pids: Vec<i32>,
    /// Only these syscalls
    #[arg(short = 'e', long, value_name = "NAME,...", value_delimiter = ',', value_parser = syscall_name)]
    syscalls: Vec<String>,
    /// Start each line with the time, in seconds since 1970
    #[arg(short, long)]
    timestamps: bool,
    /// End each line with the time that the call took
    #[arg(short = 'T', long)]
    durations: bool,
    /// Print only each syscall's count, errors and time, at the end
    #[arg(short = 'c', long, conflicts_with_all = ["timestamps", "durations"])]
    summary: bool,
    /// Write to FILE
    #[arg(short, long, default_value = "-", hide_default_value = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output: PathBuf,
    #[command(flatten)]
    target: Target,
}

fn syscall_name(text: &str) -> Result<String, String> {
    Ok(text.strip_prefix("trace=").unwrap_or(text).to_owned())
}

impl Trace {
    pub fn execute(self) -> Result<u8> {
        let pod = self.target.find()?;
        syscalls::check_names(&self.syscalls, &syscalls::ask(pod.monitor()?)?)?;
        let mut output = follow::open(&self.output)?;
        if self.summary { self.summarize(&pod, &mut output) } else { self.list(&pod, &mut output) }.map(|()| 0)
    }

    /// Whether the options ask for this step. The end of a call counts if its start did.
    fn wants(&self, Traced { pid, tid, step, .. }: &Traced) -> bool {
        let is_named = match step {
            Step::Enter { name, .. } => self.syscalls.contains(name),
            Step::Leave { .. } => true,
            Step::Signal(_) | Step::Ended(_) => false,
        };
        (self.pids.is_empty() || self.pids.contains(pid) || self.pids.contains(tid))
            && (self.syscalls.is_empty() || is_named)
    }

    fn summarize(&self, pod: &Found, output: &mut follow::Output) -> Result<()> {
        let (mut summary, mut lost) = (Summary::default(), 0u64);
        follow::follow(pod, &Command::Trace, "tracing", output, |_, event| {
            let Event::Trace(steps, dropped) = event else { return Ok(true) };
            steps.into_iter().filter(|step| self.wants(step)).for_each(|step| summary.add(step));
            if dropped > 0 {
                summary.skip();
                lost = lost.saturating_add(dropped);
            }
            Ok(true)
        })?;
        if lost > 0 {
            say(format_args!("{lost} steps came too fast, and are not counted"));
        }
        let lines = summary.table().lines(Palette { enabled: false }, usize::MAX);
        writeln!(output, "{}", lines.join("\n")).and_then(|()| output.flush()).context("cannot write the output")
    }

    fn list(&self, pod: &Found, output: &mut follow::Output) -> Result<()> {
        let mut printer = Printer { options: self, calls: HashMap::new(), open_line: None };
        follow::follow(pod, &Command::Trace, "tracing", output, |output, event| {
            let Event::Trace(steps, dropped) = event else { return Ok(true) };
            steps.into_iter().filter(|step| self.wants(step)).try_for_each(|step| printer.print(output, step))?;
            if dropped > 0 {
                printer.break_line(output)?;
                printer.calls.clear();
                writeln!(output, "--- {dropped} steps were dropped: the output is too slow ---")?;
            }
            Ok(true)
        })?;
        // All that this could fail to write is the end of a line.
        let _ = printer.break_line(output);
        Ok(())
    }
}

struct Printer<'a> {
    options: &'a Trace,
    /// The name and the start of the call that each thread is in.
    calls: HashMap<i32, (String, u64)>,
    /// The thread whose line has been begun.
    open_line: Option<i32>,
}

impl Printer<'_> {
    fn print(&mut self, output: &mut impl Write, Traced { time_ns, pid, tid, step }: Traced) -> io::Result<()> {
        match step {
            Step::Enter { name, arguments } => {
                self.begin_line(output, time_ns, pid, tid)?;
                write!(output, "{name}({arguments}")?;
                self.calls.insert(tid, (name, time_ns));
                Ok(())
            }
            Step::Signal(signal) => {
                self.whole_line(output, time_ns, pid, tid, format!("--- {} ---", signal_name(signal)))
            }
            Step::Ended(status) => self.whole_line(output, time_ns, pid, tid, format!("+++ {} +++", ending(status))),
            Step::Leave { arguments, outcome } => {
                let Some((name, start_ns)) = self.calls.remove(&tid) else { return Ok(()) };
                if self.open_line != Some(tid) {
                    self.begin_line(output, time_ns, pid, tid)?;
                    write!(output, "<... {name} resumed>")?;
                }
                self.open_line = None;
                let took = self.options.durations.then(|| format!(" <{}>", seconds(time_ns.saturating_sub(start_ns))));
                writeln!(output, "{arguments}) = {}{}", result(outcome), took.unwrap_or_default())
            }
        }
    }

    fn begin_line(&mut self, output: &mut impl Write, time_ns: u64, pid: i32, tid: i32) -> io::Result<()> {
        self.break_line(output)?;
        self.open_line = Some(tid);
        let thread = if tid == pid { String::new() } else { format!(" tid {tid}") };
        let time = self.options.timestamps.then(|| seconds(time_ns) + " ");
        write!(output, "[pid {pid}{thread}] {}", time.unwrap_or_default())
    }

    fn whole_line(
        &mut self,
        output: &mut impl Write,
        time_ns: u64,
        pid: i32,
        tid: i32,
        text: String,
    ) -> io::Result<()> {
        self.begin_line(output, time_ns, pid, tid)?;
        self.open_line = None;
        writeln!(output, "{text}")
    }

    fn break_line(&mut self, output: &mut impl Write) -> io::Result<()> {
        self.open_line.take().map_or(Ok(()), |_| writeln!(output, " <unfinished ...>"))
    }
}

fn result(outcome: Outcome) -> String {
    match outcome {
        Outcome::None => "?".into(),
        Outcome::Number(number) => number.to_string(),
        Outcome::Address(address) => format!("{address:#x}"),
        Outcome::Interrupted => "? (interrupted by a signal)".into(),
        Outcome::Failed { errno, name, reason } => {
            let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
            format!("-1 {name} ({}{reason})", describe(&io::Error::from_raw_os_error(errno)))
        }
    }
}

fn seconds(nanoseconds: u64) -> String {
    format!("{}.{:06}", nanoseconds / 1_000_000_000, nanoseconds / 1000 % 1_000_000)
}
