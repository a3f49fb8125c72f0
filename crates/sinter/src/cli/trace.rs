//! `sinter trace`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Args, ValueHint};
use sinter_control::pod::{Command, Event};
use sinter_control::watch::{Outcome, Step, Traced};

use super::{Target, follow, syscalls};
use crate::Result;
use crate::error::describe;
use crate::text::{ending, signal_name};

/// Print the syscalls of a pod's programs, as strace does
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter trace web
  sinter trace -p 4242 -e connect,accept4 -T")]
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
        syscalls::check_names(&self.syscalls, &syscalls::ask(&pod.connection)?)?;
        let mut output = follow::open(&self.output)?;
        let mut printer = Printer { options: &self, calls: HashMap::new(), open_line: None };
        follow::follow(&pod, &Command::Trace, "tracing", &mut output, |output, event| {
            let Event::Trace(steps, dropped) = event else { return Ok(true) };
            steps.into_iter().try_for_each(|step| printer.print(output, step))?;
            if dropped > 0 {
                printer.break_line(output)?;
                printer.calls.clear();
                writeln!(output, "--- {dropped} steps were dropped: the output is too slow ---")?;
            }
            Ok(true)
        })?;
        // All that this could fail to write is the end of a line.
        let _ = printer.break_line(&mut output);
        Ok(0)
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
        let Trace { pids, syscalls, durations, .. } = self.options;
        if !pids.is_empty() && !pids.contains(&pid) && !pids.contains(&tid) {
            return Ok(());
        }
        match step {
            Step::Enter { name, .. } if !syscalls.is_empty() && !syscalls.contains(&name) => Ok(()),
            Step::Enter { name, arguments } => {
                self.begin_line(output, time_ns, pid, tid)?;
                write!(output, "{name}({arguments}")?;
                self.calls.insert(tid, (name, time_ns));
                Ok(())
            }
            Step::Signal(_) | Step::Ended(_) if !syscalls.is_empty() => Ok(()),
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
                let took = durations.then(|| format!(" <{}>", seconds(time_ns.saturating_sub(start_ns))));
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
