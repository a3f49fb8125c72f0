//! The life of one program: starting, becoming ready, ending, restarting and being stopped.

use std::time::{Duration, Instant};

use super::health::{Finding, Health};
use super::launch::Launch;
use super::memory::Limit;
use super::output::{Console, Output};
use super::probe;
use super::processes::{self, Tree};
use super::reaper::Reaper;
use super::stop::Stop;
use crate::child::Verdict;
use crate::podfile::{Entry, Probe, Restart};
use crate::registry::protocol::{Exit, ProgramStatus, State};
use crate::sys::signals::kill;
use crate::text::{ending, printable, say, shell_status};
use crate::{Error, Pod, Result};

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// A run of this length starts the back-off afresh.
const STABLE_RUN: Duration = Duration::from_secs(10);

/// A program that keeps making orphans must not keep the supervisor from its other work.
const ENDINGS_AT_ONCE: usize = 1024;

/// One program of the pod file.
pub struct Service {
    pub entry: Entry,
    pub output: Output,
    pub limit: Option<Limit>,
    /// There while the program is being loaded.
    pub verdict: Option<Verdict>,
    /// Whether it has been asked to start and has yet to be ready. That spans restarts.
    pub is_starting: bool,
    /// When it failed for good and with which exit status, unless it has been started again since.
    pub failure: Option<(Instant, u8)>,
    /// Why some of it has outlasted its last stop.
    pub stop_failure: Option<Error>,
    /// One for each run that still has a process, the latest last.
    pub reapers: Vec<Reaper>,
    name: String,
    grace: Duration,
    life: Life,
    health: Health,
    back_off: Duration,
    launched_at: Option<Instant>,
    starts: u64,
    last_exit: Option<Exit>,
    is_out_of_memory: bool,
    /// Whether it has [stood down](Self::stand_down) since it was last launched.
    is_unwanted: bool,
}

enum Life {
    /// It waits for those that it is `after`.
    Unstarted,
    Running,
    Resting {
        until: Instant,
    },
    Stopping(Stop, Sequel),
    /// It was told to stop, and keeps the pod up.
    Stopped {
        has_failed: bool,
    },
    /// Its own process has ended with status 0, and has left others.
    Daemon,
    /// It has ended by itself.
    Over,
}

/// Why a program is stopped, which decides what comes next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sequel {
    Stay,
    /// It could not be started.
    Fail,
    /// It has failed its `live` check.
    Restart,
}

impl Service {
    /// Prepares all that can fail before a start. `grace` is the pod's.
    pub fn new(entry: Entry, grace: Duration, console: &Console) -> Result<Self> {
        let name = printable(&entry.name);
        let limit = entry.memory_bytes.map(Limit::new).transpose();
        Ok(Self {
            limit: limit.map_err(|error| Error::new(format!("{name}: {error}")))?,
            output: Output::open(&entry, console)?,
            entry,
            verdict: None,
            is_starting: true,
            failure: None,
            stop_failure: None,
            reapers: Vec::new(),
            name,
            grace,
            life: Life::Unstarted,
            health: Health::default(),
            back_off: FIRST_BACK_OFF,
            launched_at: None,
            starts: 0,
            last_exit: None,
            is_out_of_memory: false,
            is_unwanted: false,
        })
    }

    /// Takes the place of a service that has stopped.
    pub fn succeed(&mut self, earlier: &Self) {
        (self.starts, self.last_exit) = (earlier.starts, earlier.last_exit.clone());
    }

    /// Takes on an entry that [runs like](Entry::runs_like) its own.
    pub fn update(&mut self, entry: Entry) {
        let has_same_checks = (&self.entry.ready, &self.entry.live) == (&entry.ready, &entry.live);
        self.entry = entry;
        if !has_same_checks {
            self.become_ready(false);
        }
    }

    pub fn state(&self) -> State {
        match self.life {
            Life::Unstarted => State::Waiting,
            Life::Running | Life::Daemon if self.verdict.is_some() || self.health.is_awaiting() => State::Starting,
            Life::Running | Life::Daemon => State::Running,
            Life::Resting { .. } => State::Restarting,
            Life::Stopping(..) => State::Stopping,
            Life::Stopped { has_failed: false } => State::Stopped,
            Life::Over if self.last_exit.as_ref().is_none_or(|exit| exit.status == 0) => State::Exited,
            Life::Over | Life::Stopped { has_failed: true } => State::Failed,
        }
    }

    pub fn status(&self) -> ProgramStatus {
        ProgramStatus {
            name: self.entry.name.clone(),
            state: self.state(),
            pid: self.pid(),
            native: self.entry.native,
            restarts: self.starts.saturating_sub(1),
            last_exit: self.last_exit.clone(),
            usage: Default::default(),
        }
    }

    fn runs(&self) -> bool {
        matches!(self.life, Life::Running | Life::Daemon)
    }

    /// Whether its own process has ended for good.
    pub fn is_over(&self) -> bool {
        matches!(self.life, Life::Daemon | Life::Over) && !self.is_starting
    }

    /// The program's own process, while it has one.
    fn pid(&self) -> Option<i32> {
        self.reapers.last()?.leader
    }

    pub fn reaper_pids(&self) -> Vec<i32> {
        self.reapers.iter().map(|reaper| reaper.pid).collect()
    }

    /// When [`Self::advance`] next has something to do, unless a child ends first.
    pub fn deadline(&self) -> Option<Instant> {
        let own = match &self.life {
            Life::Resting { until } => Some(*until),
            Life::Stopping(stop, _) => Some(stop.deadline()),
            _ => None,
        };
        [own, self.health.deadline(), self.limit.as_ref().and_then(Limit::deadline)].into_iter().flatten().min()
    }

    /// Takes the steps that are due. An error means that the program cannot be started.
    pub fn advance(&mut self, may_start: bool, pod: Option<&Pod>) -> Result<()> {
        self.advance_stop(false);
        if self.limit.as_ref().and_then(Limit::deadline).is_some() {
            self.enforce_limit(pod);
        }
        match self.life {
            Life::Unstarted if may_start => {
                if let Some(ready) = self.entry.ready.as_ref().filter(|ready| probe::connects(&ready.probe)) {
                    say(format_args!(
                        "{} has not started, but there is {} already",
                        self.name,
                        probe::describe_listener(&ready.probe)
                    ));
                }
                self.output.mark();
                self.launch(pod)?;
            }
            Life::Resting { until } if until <= Instant::now() => self.launch(pod)?,
            _ => {}
        }
        // One that is over may have had another program start its server.
        let is_loaded = (self.runs() || matches!(self.life, Life::Over)) && self.verdict.is_none();
        match self.health.advance(&self.entry, is_loaded) {
            Some(Finding::Ready) => self.become_ready(true),
            Some(Finding::Late(what)) if self.is_starting => return Err(self.not_ready(1, what)),
            Some(Finding::Late(what)) => {
                say(format_args!("{} {what}", self.name));
                self.become_ready(false);
            }
            Some(Finding::Dead(what)) => {
                say(format_args!("{} {what}; restarting it", self.name));
                self.stop(Sequel::Restart);
            }
            None => {}
        }
        Ok(())
    }

    /// Has the program started, unless it runs.
    pub fn start(&mut self) {
        if !self.runs() && !matches!(self.life, Life::Stopping(..)) {
            (self.life, self.health, self.back_off) = (Life::Unstarted, Health::default(), FIRST_BACK_OFF);
        }
        (self.is_starting, self.failure) = (self.state() != State::Running, None);
    }

    fn launch(&mut self, pod: Option<&Pod>) -> Result<()> {
        let (entry, output) = (&self.entry, Some(self.output.writer()));
        let pod = pod.filter(|_| !entry.native).map(Pod::connect).transpose()?;
        let cgroup = self.limit.as_ref().map(Limit::door);
        let (reaper, verdict) = Launch { entry, command: &entry.command, output, pod, cgroup }.start_with_reaper()?;
        self.reapers.push(reaper);
        self.stop_failure = None;
        (self.life, self.verdict, self.launched_at) = (Life::Running, Some(verdict), Some(Instant::now()));
        (self.starts, self.is_out_of_memory, self.is_unwanted) = (self.starts + 1, false, false);
        if let Some(ready) = entry.ready.as_ref().filter(|ready| self.is_starting || ready.probe != Probe::Exit)
            && !self.health.is_awaiting()
        {
            self.health = Health::awaiting(ready);
        }
        Ok(())
    }

    fn become_ready(&mut self, has_passed: bool) {
        self.is_starting = false;
        self.health = if self.runs() { Health::watching(&self.entry, has_passed) } else { Health::default() };
    }

    /// Hears whether the program was loaded. An error means that it cannot be started.
    pub fn read_verdict(&mut self) -> Result<()> {
        match self.verdict.take().map(|mut verdict| verdict.read()) {
            Some(Ok(())) if !self.health.is_awaiting() && !self.is_unwanted => self.become_ready(false),
            Some(Err(error)) if !self.is_starting => say(format_args!("{}: {error}", self.name)),
            Some(Err(error)) => return Err(Error { message: format!("{}: {error}", self.name), ..error }),
            Some(Ok(())) | None => {}
        }
        Ok(())
    }

    /// Kills all of the program if the OOM killer has taken any of it.
    pub fn enforce_limit(&mut self, pod: Option<&Pod>) {
        let Some(limit) = self.limit.as_mut().and_then(|limit| limit.was_exceeded().then_some(limit)) else { return };
        // A space ends with its guests, and killing it in the monitor's own code would end the pod.
        let mut members = limit.members();
        members.retain(|pid| pod.is_none_or(|pod| !pod.has_space(*pid)));
        processes::signal_all(&members, libc::SIGKILL);
        if !std::mem::replace(&mut self.is_out_of_memory, true) {
            say(format_args!("{} has gone over its memory limit", self.name));
        }
    }

    /// Takes note of a child of the supervisor that has ended.
    pub fn child_ended(&mut self, pid: i32, status: i32) {
        self.health.child_ended(pid, status);
        self.reapers.iter_mut().for_each(|reaper| reaper.child_ended(pid));
    }

    /// Hears which of its processes have ended. Returns the exit status if the program has ended by itself and for good, and
    /// before the pod `is_ending`. An error means that the program cannot be started.
    pub fn hear_reapers(&mut self, pod: Option<&Pod>, is_ending: bool) -> Result<Option<u8>> {
        let (leader, mut outcome) = (self.pid(), Ok(None));
        let endings = self.reapers.iter_mut().flat_map(|reaper| std::iter::from_fn(|| reaper.next_ending()));
        let endings: Vec<_> = endings.take(ENDINGS_AT_ONCE).collect();
        self.reapers.retain(|reaper| !reaper.has_ended);
        let reapers = self.reaper_pids();
        for (pid, status) in endings {
            if let Life::Stopping(stop, _) = &mut self.life {
                stop.process_ended(pid, &reapers);
            }
            if leader == Some(pid) {
                outcome = self.leader_ended(pid, status, pod, is_ending);
            }
        }
        if matches!(self.life, Life::Daemon) && reapers.is_empty() {
            self.life = Life::Over;
            // Only what has passed a check was a daemon, which `live` is to bring back.
            if self.health.is_unproven() {
                self.health = Health::default();
            }
        }
        outcome
    }

    fn leader_ended(&mut self, pid: i32, status: i32, pod: Option<&Pod>, is_ending: bool) -> Result<Option<u8>> {
        self.output.pump(true);
        self.enforce_limit(pod);
        self.last_exit = Some(Exit::new(status, self.is_out_of_memory));
        if matches!(self.life, Life::Stopping(..)) {
            return Ok(None);
        }
        let awaits_exit = self.entry.ready.as_ref().is_some_and(|ready| ready.probe == Probe::Exit);
        self.life = if status == 0 && !awaits_exit { Life::Daemon } else { Life::Over };
        if is_ending {
            return Ok(None);
        }
        self.read_verdict()?;
        if !self.is_starting || (status == 0 && awaits_exit) {
            self.become_ready(false);
        }
        if self.entry.restart == Restart::Always || (self.entry.restart == Restart::OnFailure && status != 0) {
            // Workers that outlive their master would hold on to its ports.
            let _ = kill(-pid, libc::SIGKILL);
            let pause = self.rest();
            if !self.health.is_awaiting() {
                self.health = Health::default();
            }
            say(format_args!("{} {}; restarting it in {pause:?}", self.name, ending(status)));
            return Ok(None);
        }
        // With status 0 it may have left a daemon behind, which can still become ready.
        if status != 0 && self.is_starting {
            return Err(self.not_ready(shell_status(status), format!("{} before it was ready", ending(status))));
        }
        if status != 0 {
            self.failure = Some((Instant::now(), shell_status(status)));
            say(format_args!("{} {}", self.name, ending(status)));
        }
        Ok(Some(shell_status(status)))
    }

    /// Has the program restarted after the pause that this returns.
    fn rest(&mut self) -> Duration {
        let was_stable = self.launched_at.is_some_and(|since| since.elapsed() >= STABLE_RUN);
        let pause = if was_stable { FIRST_BACK_OFF } else { self.back_off };
        self.life = Life::Resting { until: Instant::now() + pause };
        self.back_off = (pause * 2).min(LONGEST_BACK_OFF);
        pause
    }

    /// Ends the program's checks, and calls off a start or a restart.
    pub fn stand_down(&mut self) {
        (self.health, self.is_starting, self.is_unwanted) = (Health::default(), false, true);
        match &mut self.life {
            Life::Unstarted | Life::Resting { .. } => self.life = Life::Stopped { has_failed: false },
            Life::Stopping(_, sequel) => *sequel = Sequel::Stay,
            _ => {}
        }
    }

    /// Begins to stop the program, and all that it has started.
    pub fn stop(&mut self, sequel: Sequel) {
        self.stand_down();
        self.verdict = None;
        if let Life::Stopping(_, planned) = &mut self.life {
            *planned = sequel;
            return;
        }
        let reapers = self.reaper_pids();
        if reapers.is_empty() {
            return self.follow_stop(sequel);
        }
        let orphans = || Tree::read().children(&reapers).iter().map(|process| process.pid).collect();
        let (heads, grace) =
            (self.pid().map_or_else(orphans, |pid| vec![pid]), self.entry.stop_grace.unwrap_or(self.grace));
        self.life = Life::Stopping(Stop::begin(heads, self.entry.stop_signal, grace, &reapers), sequel);
    }

    /// Begins to end what the program has left behind, as a monitor does when its pod ends.
    pub fn sweep(&mut self) {
        self.stand_down();
        self.life = Life::Stopping(Stop::begin(Vec::new(), 0, self.grace, &self.reaper_pids()), Sequel::Stay);
    }

    /// Takes the next step of a stop. `at_once` skips the grace time.
    pub fn advance_stop(&mut self, at_once: bool) {
        let reapers = self.reaper_pids();
        if let Life::Stopping(stop, sequel) = &mut self.life
            && let Some(outcome) = stop.advance(&self.name, &reapers, at_once)
        {
            let sequel = *sequel;
            self.stop_failure = outcome.inspect_err(|error| say(error)).err();
            self.reapers.clear();
            self.follow_stop(sequel);
        }
    }

    fn follow_stop(&mut self, sequel: Sequel) {
        match sequel {
            Sequel::Restart => drop(self.rest()),
            sequel => self.life = Life::Stopped { has_failed: sequel == Sequel::Fail },
        }
        self.output.pump(true);
    }

    /// A failure to become ready, with the output that may explain it.
    fn not_ready(&mut self, status: u8, what: String) -> Error {
        let lines = self.output.last_lines();
        let output = if lines.is_empty() { "it printed nothing" } else { "its last output:" };
        let lines: String = lines.iter().map(|line| format!("\n    {line}")).collect();
        Error { status, message: format!("{} {what}; {output}{lines}", self.name) }
    }
}
