//! Runs the programs of a pod file: in order, with restarts, until they have ended or are told to.
//!
//! The supervisor is one loop. It takes each step that is due, and then waits in [`Supervisor::wait`] and nowhere else.

mod control;
mod detach;
mod health;
mod history;
mod job;
mod launch;
mod memory;
mod notify;
mod output;
mod printer;
mod probe;
mod processes;
mod reaper;
mod requests;
mod service;
mod services;
mod stop;

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::process::WaitOptions;
use sinter_control::options::Options;
use sinter_control::pod::{Command, leftovers_notice};
use sinter_control::report::Counters;

use self::control::{ClientId, Control};
pub use self::detach::detach;
use self::job::Job;
pub use self::launch::fill_standard_streams;
use self::output::Console;
use self::printer::{Printer, Stream};
use self::processes::Tree;
use self::service::{Sequel, Service};
use self::services::Services;
use crate::cli::exporter::Exporter;
use crate::podfile::Entry;
use crate::registry::protocol::{Request, State};
use crate::registry::{Kind, Listener};
use crate::sys::{children, signals};
use crate::text::{say, set_voice};
use crate::{Context, Error, Pod, PodOptions, Result, Signals, child, peer, wait_readable};

/// How `sinter up` was asked to run a file.
pub struct Plan {
    pub path: PathBuf,
    /// The options on the command line.
    pub overrides: PodOptions,
    /// Those, and the file's.
    pub settings: PodOptions,
    pub plain: bool,
    /// Whether a parent waits to hear that the programs are ready. Such a pod outlasts them.
    pub is_detached: bool,
}

/// Runs `programs` in a pod, or on plain Linux. Returns the exit status and a pod's final counters.
pub fn run(programs: Vec<Entry>, options: Options, plan: Plan) -> Result<(u8, Option<Box<Counters>>)> {
    let signals = Signals::capture()?;
    let console = Console { printer: Printer::start()?, history: Default::default() };
    let voice = console.clone();
    set_voice(Some(Box::new(move |line| {
        voice.history.borrow_mut().push(history::OWN, line.as_bytes());
        voice.printer.print(Stream::Error, line.into());
    })));
    let mut supervisor = Supervisor {
        services: Services::new(options.grace, console.clone()),
        plan,
        started_at: Instant::now(),
        signals,
        console,
        control: Control::default(),
        job: None,
        queued: VecDeque::new(),
        pod: None,
        exporter: None,
        exporter_pid: None,
        options,
        goal: Goal::Run,
        is_signalled: false,
        has_run_out: false,
        status: None,
        counters: None,
    };
    if let Err(error) = supervisor.supervise(programs) {
        say(&error);
        supervisor.status = Some(error.status);
    }
    supervisor.clean_up();
    set_voice(None);
    supervisor.finish_printing()?;
    Ok((supervisor.status.unwrap_or(0), supervisor.counters))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Goal {
    Run,
    Stop,
    /// Stop without grace, after a second Ctrl-C.
    Kill,
}

/// What the supervisor watches of each program.
#[derive(Clone, Copy)]
enum Source {
    Output,
    Verdict,
    Limit,
    Reapers,
}

struct Supervisor {
    services: Services,
    plan: Plan,
    options: Options,
    started_at: Instant,
    signals: Signals,
    console: Console,
    control: Control,
    job: Option<(ClientId, Job)>,
    queued: VecDeque<(ClientId, Request)>,
    pod: Option<Pod>,
    exporter: Option<Exporter>,
    /// The process that serves `--metrics`, until it has been reaped.
    exporter_pid: Option<i32>,
    goal: Goal,
    /// Whether a signal has asked for the stop.
    is_signalled: bool,
    /// Whether the programs have all ended or been stopped, so that only what they have left behind remains.
    has_run_out: bool,
    /// That of an essential program, or of the error that ends the pod.
    status: Option<u8>,
    counters: Option<Box<Counters>>,
}

impl Supervisor {
    fn supervise(&mut self, programs: Vec<Entry>) -> Result<()> {
        self.exporter = self.plan.settings.metrics.map(Exporter::bind).transpose()?;
        let services = programs.into_iter().map(|entry| self.services.prepare(entry)).collect::<Result<_>>()?;
        self.services.set(services);
        // Only its socket leads to a pod that is detached.
        self.control.listener = match Listener::open(Kind::Supervisor) {
            Err(error) if self.plan.is_detached => return Err(error),
            opened => {
                opened.inspect_err(|error| say(format_args!("{error}; `sinter stop` and the like will fail"))).ok()
            }
        };
        self.launch()?;
        self.run_programs()?;
        self.has_run_out = true;
        self.sweep()?;
        self.shut_pod_down()
    }

    fn launch(&mut self) -> Result<()> {
        if !self.plan.plain {
            self.pod.insert(Pod::launch(self.options.clone())?).publish();
        }
        if let Some(exporter) = &self.exporter {
            let (ours, theirs) = UnixStream::pair().context("cannot make a socket for the metrics")?;
            self.control.admit(ours.into());
            self.exporter_pid = Some(exporter.start(self.pod.as_ref(), Some(theirs))?);
        }
        Ok(())
    }

    /// Replaces a monitor that a kill has ended. Its guests have died with it, and `restart` applies to them.
    fn relaunch(&mut self, error: Error) -> Result<()> {
        let goes_on = self.goal == Goal::Run && !self.has_run_out;
        let Some(cause) = self.pod.as_mut().filter(|_| goes_on).and_then(Pod::fatal_kill) else { return Err(error) };
        say(format_args!("the pod gets a new monitor, because {cause}"));
        self.exporter_pid.take().into_iter().for_each(child::end);
        self.pod.take().into_iter().for_each(Pod::abandon);
        self.launch()
    }

    fn run_programs(&mut self) -> Result<()> {
        let mut is_up = false;
        while self.goal == Goal::Run {
            let before: Vec<_> = self.services.iter().map(Service::state).collect();
            for index in 0..self.services.len() {
                if self.goal == Goal::Run {
                    let may_start = self.services.may_start(index);
                    let advanced = self.services[index].advance(may_start, self.pod.as_ref());
                    self.judge(index, advanced);
                }
            }
            if self.goal != Goal::Run {
                break;
            }
            if !is_up && !self.services.iter().any(|service| service.is_starting) {
                is_up = true;
                self.announce();
            }
            if is_up {
                self.advance_jobs();
            }
            let is_done = |it: &Service| it.is_over() && (it.reapers.is_empty() || !self.plan.settings.wait_all);
            if self.job.is_none() && !self.plan.is_detached && self.services.iter().all(is_done) {
                return Ok(());
            }
            // A change may have made another step due.
            let has_changed = !self.services.iter().map(Service::state).eq(before);
            let deadlines = self.services.iter().filter_map(Service::deadline);
            self.wait(deadlines.chain(has_changed.then(Instant::now)).min())?;
        }
        self.stop_programs()
    }

    /// Says that every program is ready.
    fn announce(&self) {
        notify::send("READY=1");
        if self.plan.is_detached {
            self.console.printer.print(Stream::Error, vec![detach::READY]);
        } else if io::stderr().is_terminal() && !self.services.iter().all(Service::is_over) {
            say("every program is ready; Ctrl-C stops them");
        }
    }

    /// Stops one program at a time, the last to start first.
    fn stop_programs(&mut self) -> Result<()> {
        notify::send("STOPPING=1");
        self.refuse_jobs();
        self.services.iter_mut().for_each(Service::stand_down);
        for index in (0..self.services.len()).rev() {
            // What a failure has left is no daemon, and ends with the pod.
            if !self.services[index].reapers.is_empty() && self.services[index].state() != State::Failed {
                self.services[index].stop(Sequel::Stay);
            }
            self.await_stops(index..index + 1)?;
        }
        Ok(())
    }

    fn await_stops(&mut self, indices: Range<usize>) -> Result<()> {
        loop {
            let services = &mut self.services[indices.clone()];
            services.iter_mut().for_each(|service| service.advance_stop(self.goal == Goal::Kill));
            let stopping = services.iter().filter(|service| service.state() == State::Stopping);
            let Some(deadline) = stopping.filter_map(Service::deadline).min() else { return Ok(()) };
            self.wait(Some(deadline))?;
        }
    }

    fn clean_up(&mut self) {
        let first_failure = self.services.iter().filter_map(|service| service.failure).min();
        self.status = self.status.or(first_failure.map(|(_, status)| status));
        self.control.listener = None;
        self.services.iter_mut().for_each(Service::stand_down);
        self.exporter = None;
        self.exporter_pid.take().into_iter().for_each(child::end);
        self.services.iter_mut().for_each(|service| service.reapers.clear());
        self.pod = None;
        self.services.iter_mut().for_each(|service| service.output.pump(true));
        self.refuse_jobs();
        self.control.close(&self.console.history.borrow());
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

    /// Ends the processes that programs on plain Linux have left behind. The monitor sees to its guests.
    fn sweep(&mut self) -> Result<()> {
        self.services.iter_mut().for_each(Service::stand_down);
        let is_plain = |service: &&mut Service| self.plan.plain || service.entry.native;
        let owners: Vec<_> = self.services.iter_mut().filter(is_plain).filter(|it| !it.reapers.is_empty()).collect();
        let reapers: Vec<_> = owners.iter().flat_map(|service| service.reaper_pids()).collect();
        if !reapers.is_empty()
            && let count @ 1.. = Tree::read().below(&reapers).len()
        {
            say(leftovers_notice(count, self.options.grace));
        }
        owners.into_iter().for_each(Service::sweep);
        self.await_stops(0..self.services.len())
    }

    /// Waits until the output has been written, but after a signal only for the grace time.
    fn finish_printing(&mut self) -> Result<()> {
        let mut deadline = None;
        while self.console.printer.unwritten() != 0 {
            let grace = if self.goal == Goal::Kill { Duration::ZERO } else { self.options.grace };
            deadline = deadline.into_iter().chain(self.is_signalled.then(|| Instant::now() + grace)).min();
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if !wait_readable(&[self.signals.as_fd(), self.console.printer.as_fd()], timeout)?.contains(&true) {
                if printer::can_say() {
                    say("the last output is lost, because it was not being read");
                }
                self.status = self.status.filter(|&status| status != 0).or(Some(Error::OWN_FAILURE));
                return Ok(());
            }
            let _ = self.console.printer.check();
            self.take_signal();
        }
        if let (Err(error), None | Some(0)) = (self.console.printer.check(), self.status) {
            return Err(error);
        }
        Ok(())
    }

    /// Waits for something to happen, at most until `deadline`, and deals with it.
    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.control.feed(&self.console.history.borrow());
        let (mut watched, mut sources) = (vec![self.signals.as_fd(), self.console.printer.as_fd()], Vec::new());
        for (index, service) in self.services.iter().enumerate() {
            let own = [
                service.output.reader().map(|reader| (reader, Source::Output)),
                service.verdict.as_ref().map(|verdict| (verdict.as_fd(), Source::Verdict)),
                service.limit.as_ref().map(|limit| (limit.as_fd(), Source::Limit)),
            ];
            let reapers = service.reapers.iter().map(|reaper| (reaper.as_fd(), Source::Reapers));
            for (descriptor, source) in own.into_iter().flatten().chain(reapers) {
                watched.push(descriptor);
                sources.push((index, source));
            }
        }
        let pod_start = watched.len();
        watched.extend(self.pod.iter().flat_map(Pod::descriptors));
        let clients_start = watched.len();
        let interests = watched.into_iter().map(peer::readable).chain(self.control.interests());
        let ready = peer::wait(interests.collect(), deadline)?;
        let (has_signal, has_printed) = (ready[0], ready[1]);
        // The pod comes first: if it has died, that is the one cause of all that follows.
        match self.pod.as_mut().map_or(Ok(None), |pod| pod.attend(&ready[pod_start..clients_start])) {
            Ok(counters) => self.counters = counters,
            // That adds a client, so the events no longer match what was watched.
            Err(error) => return self.relaunch(error),
        }
        // A signal that has also ended a program must not have that restarted.
        if has_signal {
            self.take_signal();
        }
        for ((index, source), _) in sources.into_iter().zip(&ready[2..]).filter(|(_, is_ready)| **is_ready) {
            match source {
                Source::Output => self.services[index].output.pump(false),
                Source::Limit => self.services[index].enforce_limit(self.pod.as_ref()),
                Source::Reapers => self.hear_reapers(index),
                Source::Verdict => {
                    let verdict = self.services[index].read_verdict();
                    self.judge(index, verdict);
                }
            }
        }
        if has_printed {
            self.stop_on_error(self.console.printer.check());
        }
        for (client, request) in self.control.attend(&ready[clients_start..]) {
            self.take_request(client, request);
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
            Some(libc::SIGINT) if self.goal == Goal::Stop => (self.goal, self.is_signalled) = (Goal::Kill, true),
            // As under `nohup`.
            Some(libc::SIGHUP) if signals::is_ignored(libc::SIGHUP) => {}
            Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT) => {
                (self.goal, self.is_signalled) = (self.goal.max(Goal::Stop), true);
            }
            _ => {}
        }
    }

    fn child_ended(&mut self, pid: i32, status: i32) {
        self.pod.iter_mut().for_each(|pod| pod.child_ended(pid, status));
        if self.exporter_pid.take_if(|exporter| *exporter == pid).is_some() && !self.has_run_out {
            say(format_args!("the process that served the metrics {}", crate::text::ending(status)));
        }
        self.services.iter_mut().for_each(|service| service.child_ended(pid, status));
    }

    fn hear_reapers(&mut self, index: usize) {
        let service = &mut self.services[index];
        match service.hear_reapers(self.pod.as_ref(), self.goal != Goal::Run) {
            Ok(Some(status)) if service.entry.essential => (self.status, self.goal) = (Some(status), Goal::Stop),
            other => self.judge(index, other.map(drop)),
        }
    }

    /// A program that cannot be started fails the command that asked for it, or else the whole pod.
    fn judge(&mut self, index: usize, outcome: Result<()>) {
        match (outcome, &mut self.job) {
            (Err(error), Some((_, job))) if self.services[index].is_starting => {
                say(&error);
                job.fail(&mut self.services, index, error);
            }
            (outcome, _) => self.stop_on_error(outcome),
        }
    }

    fn stop_on_error(&mut self, outcome: Result<(), Error>) {
        if let (Err(error), Goal::Run) = (outcome, self.goal) {
            say(&error);
            (self.status, self.goal) = (Some(error.status), Goal::Stop);
        }
    }
}
