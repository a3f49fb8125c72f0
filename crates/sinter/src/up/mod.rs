//! Runs the programs of a pod file: in order, with restarts, until they have ended or are told to.

mod launch;
mod leftovers;
mod output;
mod probe;
mod service;

use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitOptions};
use sinter_control::options::Options;
use sinter_control::pod::Command;
use sinter_control::report::Counters;
use unicode_width::UnicodeWidthStr;

pub use self::launch::fill_standard_streams;
use self::leftovers::Leftovers;
use self::output::Output;
use self::service::Service;
use crate::podfile::Entry;
use crate::style::{AnsiColor, Palette};
use crate::sys::{children, signals};
use crate::text::{printable, say};
use crate::{Context, Error, Pod, Result, Signals, wait_readable};

/// Runs `programs` in a pod, or on `plain` Linux. Returns the exit status and a pod's final counters.
pub fn run(programs: &[Entry], options: Options, plain: bool) -> Result<(u8, Option<Box<Counters>>)> {
    let services = services(programs)?;
    let signals = Signals::capture()?;
    let (grace, wait_all) = (options.grace, options.wait_all);
    let (pod, leftovers) = if plain {
        rustix::process::set_child_subreaper(Some(Pid::INIT)).context("cannot become a subreaper")?;
        (None, Some(Leftovers::new()))
    } else {
        let mut pod = Pod::launch(options)?;
        pod.publish();
        (Some(pod), None)
    };
    let mut supervisor =
        Supervisor { services, signals, pod, grace, wait_all, goal: Goal::Run, status: None, counters: None };
    supervisor.run_programs()?;
    match leftovers {
        Some(leftovers) => supervisor.sweep(leftovers)?,
        None => supervisor.shut_pod_down()?,
    }
    (0..programs.len()).for_each(|index| supervisor.pump(index, true));
    Ok((supervisor.status.unwrap_or(0), supervisor.counters))
}

fn services<'a>(programs: &'a [Entry]) -> Result<Vec<Service<'a>>> {
    use AnsiColor::{Blue, Cyan, Green, Magenta, Yellow};
    let palette = Palette::of(&io::stdout());
    let widths = programs.iter().filter(|entry| entry.log.is_none()).map(|entry| printable(&entry.name).width());
    let widest = widths.max().unwrap_or(0);
    let colours = [Cyan, Green, Magenta, Yellow, Blue].into_iter().cycle();
    let service = |(entry, colour): (&'a Entry, AnsiColor)| {
        let name = printable(&entry.name);
        let padding = " ".repeat(widest.saturating_sub(name.width()));
        let prefix = palette.paint(colour.on_default(), format_args!("{name}{padding} |")) + " ";
        Ok(Service::new(entry, Output::open(entry, prefix)?))
    };
    programs.iter().zip(colours).map(service).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Goal {
    Run,
    Stop,
    /// Stop without grace, after a second Ctrl-C.
    Kill,
}

struct Supervisor<'a> {
    services: Vec<Service<'a>>,
    signals: Signals,
    pod: Option<Pod>,
    grace: Duration,
    wait_all: bool,
    goal: Goal,
    /// That of the first program that failed for good, or of an essential one.
    status: Option<u8>,
    counters: Option<Box<Counters>>,
}

impl Supervisor<'_> {
    fn run_programs(&mut self) -> Result<()> {
        let mut announce = io::stderr().is_terminal();
        while self.goal == Goal::Run {
            for index in 0..self.services.len() {
                let may_start = self.services[index].entry.after.iter().all(|need| self.services[*need].is_ready());
                if self.goal == Goal::Run {
                    let advanced = self.services[index].advance(may_start, self.pod.as_ref());
                    self.stop_on_error(advanced);
                }
            }
            let all_ready = self.services.iter().all(Service::is_ready);
            if all_ready && self.services.iter().all(Service::is_over) {
                return Ok(());
            }
            if all_ready && std::mem::take(&mut announce) {
                say("every program is ready; Ctrl-C stops them");
            }
            if self.goal == Goal::Run {
                self.wait(self.services.iter().filter_map(Service::next_start_or_probe).min())?;
            }
        }
        self.stop_programs()
    }

    /// Stops one program at a time, the last to start first.
    fn stop_programs(&mut self) -> Result<()> {
        for index in (0..self.services.len()).rev() {
            loop {
                let deadline = self.services[index].stop(self.grace, self.goal == Goal::Kill);
                if self.services[index].is_over() {
                    break;
                }
                self.wait(deadline)?;
            }
        }
        Ok(())
    }

    fn shut_pod_down(&mut self) -> Result<()> {
        let mut told = None;
        while let (Some(pod), None) = (&self.pod, &self.counters) {
            if told.replace(self.goal) != Some(self.goal) {
                pod.connection()
                    .send(if self.goal == Goal::Run { &Command::Shutdown } else { &Command::Terminate }, &[])?;
            }
            if self.goal == Goal::Kill {
                pod.connection().send(&Command::SignalOrphans(libc::SIGKILL), &[])?;
            }
            self.wait(None)?;
        }
        Ok(())
    }

    fn sweep(&mut self, mut leftovers: Leftovers) -> Result<()> {
        while leftovers.sweep(match self.goal {
            Goal::Run if self.wait_all => None,
            Goal::Run | Goal::Stop => Some(self.grace),
            Goal::Kill => Some(Duration::ZERO),
        }) {
            self.wait(leftovers.deadline())?;
        }
        Ok(())
    }

    /// Waits for something to happen, at most until `deadline`, and deals with it.
    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        let own = |service: &Service| [service.output.reader().is_some(), service.verdict.is_some()];
        let present: Vec<_> = self.services.iter().map(own).collect();
        let mut watched = vec![self.signals.as_fd()];
        for service in &self.services {
            watched.extend(service.output.reader().into_iter().chain(service.verdict.as_ref().map(AsFd::as_fd)));
        }
        watched.extend(self.pod.iter().flat_map(Pod::descriptors));
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let mut ready = wait_readable(&watched, timeout)?.into_iter();
        let has_signal = ready.next() == Some(true);
        let events: Vec<_> = present.iter().map(|own| own.map(|there| there && ready.next() == Some(true))).collect();
        // The pod comes first: if it has died, that is the one cause of all that follows.
        if let Some(pod) = &mut self.pod {
            self.counters = pod.attend(ready.as_slice())?;
        }
        for (index, [has_output, has_verdict]) in events.into_iter().enumerate() {
            if has_output {
                self.pump(index, false);
            }
            if has_verdict {
                let verdict = self.services[index].read_verdict();
                self.stop_on_error(verdict);
            }
        }
        if has_signal {
            self.take_signal();
        }
        Ok(())
    }

    fn take_signal(&mut self) {
        match self.signals.take().map(|info| info.signal) {
            Some(libc::SIGCHLD) => {
                while let Ok(Some((pid, status))) = children::next(WaitOptions::NOHANG) {
                    self.child_ended(pid, status);
                }
            }
            Some(libc::SIGINT) if self.goal == Goal::Stop => self.goal = Goal::Kill,
            // As under `nohup`.
            Some(libc::SIGHUP) if signals::is_ignored(libc::SIGHUP) => {}
            Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT) => self.goal = self.goal.max(Goal::Stop),
            _ => {}
        }
    }

    fn child_ended(&mut self, pid: i32, status: i32) {
        self.pod.iter_mut().for_each(|pod| pod.child_ended(pid, status));
        self.services.iter_mut().for_each(|service| service.prober_ended(pid, status));
        let Some(index) = self.services.iter().position(|service| service.pid() == Some(pid)) else { return };
        self.pump(index, true);
        let service = &mut self.services[index];
        match service.ended(status, self.goal != Goal::Run) {
            Ok(Some(status)) if service.entry.essential => (self.status, self.goal) = (Some(status), Goal::Stop),
            Ok(Some(status @ 1..)) => self.status = self.status.or(Some(status)),
            other => self.stop_on_error(other.map(drop)),
        }
    }

    fn pump(&mut self, index: usize, to_the_end: bool) {
        match self.services[index].output.pump(to_the_end) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.goal = self.goal.max(Goal::Stop),
            other => self.stop_on_error(other.context("cannot write the programs' output")),
        }
    }

    fn stop_on_error(&mut self, outcome: Result<(), Error>) {
        if let (Err(error), Goal::Run) = (outcome, self.goal) {
            say(&error);
            (self.status, self.goal) = (Some(error.status), Goal::Stop);
        }
    }
}
