//! The life of one program: starting, becoming ready, ending, restarting and being stopped.

use std::time::{Duration, Instant};

use super::launch::{Launch, Verdict};
use super::output::Output;
use super::probe;
use crate::podfile::{Entry, Probe, Restart};
use crate::sys::signals::kill;
use crate::text::{ending, printable, say, shell_status};
use crate::{Error, Pod, Result};

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// A run of this length starts the back-off afresh.
const STABLE_RUN: Duration = Duration::from_secs(10);
const SOCKET_PROBE_PERIOD: Duration = Duration::from_millis(25);
const COMMAND_PROBE_PERIOD: Duration = Duration::from_millis(200);

/// One program of the pod file.
pub struct Service<'a> {
    pub entry: &'a Entry,
    pub output: Output,
    /// There while the program is being loaded.
    pub verdict: Option<Verdict>,
    name: String,
    life: Life,
    readiness: Readiness,
    back_off: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Unstarted,
    Running { pid: i32, since: Instant },
    Resting { until: Instant },
    Stopping { pid: i32, kill_at: Option<Instant> },
    Over,
}

/// A program that has been ready stays so through its restarts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Readiness {
    Unchecked,
    Awaited { deadline: Instant, next_probe: Option<Instant>, prober: Option<i32> },
    Ready,
}

impl<'a> Service<'a> {
    pub fn new(entry: &'a Entry, output: Output) -> Self {
        let (life, readiness) = (Life::Unstarted, Readiness::Unchecked);
        Self { entry, output, verdict: None, name: printable(&entry.name), life, readiness, back_off: FIRST_BACK_OFF }
    }

    pub fn is_ready(&self) -> bool {
        self.readiness == Readiness::Ready
    }

    pub fn is_over(&self) -> bool {
        self.life == Life::Over
    }

    /// The program's process, while it has one.
    pub fn pid(&self) -> Option<i32> {
        if let Life::Running { pid, .. } | Life::Stopping { pid, .. } = self.life { Some(pid) } else { None }
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_start_or_probe(&self) -> Option<Instant> {
        let restart = if let Life::Resting { until } = self.life { Some(until) } else { None };
        let Readiness::Awaited { deadline, next_probe, .. } = self.readiness else { return restart };
        [restart, next_probe, Some(deadline)].into_iter().flatten().min()
    }

    /// Starts the program or probes it, if that is due. An error ends the pod.
    pub fn advance(&mut self, may_start: bool, pod: Option<&Pod>) -> Result<()> {
        match self.life {
            Life::Unstarted if may_start => {
                self.await_readiness();
                self.start(pod)?;
            }
            Life::Resting { until } if until <= Instant::now() => self.start(pod)?,
            _ => {}
        }
        self.check_readiness()
    }

    fn start(&mut self, pod: Option<&Pod>) -> Result<()> {
        let (entry, output, pod) = (self.entry, Some(self.output.writer()), pod.map(Pod::connect).transpose()?);
        let (pid, verdict) = Launch { entry, command: &entry.command, output, pod }.start()?;
        (self.life, self.verdict) = (Life::Running { pid, since: Instant::now() }, Some(verdict));
        Ok(())
    }

    fn await_readiness(&mut self) {
        let Some(ready) = &self.entry.ready else { return };
        if probe::connects(&ready.probe) {
            let awaited = probe::describe(&ready.probe);
            say(format_args!("{} has not started, but there is {awaited} already", self.name));
        }
        let now = Instant::now();
        let next_probe = (ready.probe != Probe::Exit).then_some(now + SOCKET_PROBE_PERIOD);
        self.readiness = Readiness::Awaited { deadline: now + ready.timeout, next_probe, prober: None };
    }

    fn check_readiness(&mut self) -> Result<()> {
        let (Readiness::Awaited { deadline, next_probe, prober }, Some(ready)) =
            (&mut self.readiness, &self.entry.ready)
        else {
            return Ok(());
        };
        let now = Instant::now();
        if next_probe.take_if(|due| *due <= now).is_some() {
            let is_loaded = matches!(self.life, Life::Running { .. }) && self.verdict.is_none();
            match &ready.probe {
                Probe::Command(command) if is_loaded => {
                    *prober = Some(Launch { entry: self.entry, command, output: None, pod: None }.start()?.0);
                }
                probe if is_loaded && probe::connects(probe) => {
                    self.readiness = Readiness::Ready;
                    return Ok(());
                }
                _ => *next_probe = Some(now + SOCKET_PROBE_PERIOD),
            }
        }
        if now < *deadline {
            return Ok(());
        }
        let awaited = probe::describe(&ready.probe);
        Err(self.failure(1, format!("is not ready after {:?} of waiting for {awaited}", ready.timeout)))
    }

    /// Hears whether the program was loaded. Failing that the first time ends the pod.
    pub fn read_verdict(&mut self) -> Result<()> {
        match self.verdict.take().map(Verdict::read) {
            Some(Ok(())) if self.entry.ready.is_none() => self.readiness = Readiness::Ready,
            Some(Err(error)) if self.is_ready() => say(format_args!("{}: {error}", self.name)),
            Some(Err(error)) => return Err(Error { message: format!("{}: {error}", self.name), ..error }),
            Some(Ok(())) | None => {}
        }
        Ok(())
    }

    /// Takes note of a child that has ended, in case it ran this program's readiness command.
    pub fn prober_ended(&mut self, pid: i32, status: i32) {
        if let Readiness::Awaited { next_probe, prober, .. } = &mut self.readiness
            && prober.take_if(|prober| *prober == pid).is_some()
        {
            *next_probe = Some(Instant::now() + COMMAND_PROBE_PERIOD);
            if status == 0 {
                self.readiness = Readiness::Ready;
            }
        }
    }

    /// Takes note that the program has ended. Returns its exit status if it did so by itself and for good.
    pub fn ended(&mut self, status: i32, pod_is_stopping: bool) -> Result<Option<u8>> {
        let Life::Running { pid, since } = std::mem::replace(&mut self.life, Life::Over) else { return Ok(None) };
        if pod_is_stopping {
            return Ok(None);
        }
        self.read_verdict()?;
        let awaits_exit = self.entry.ready.as_ref().is_some_and(|ready| ready.probe == Probe::Exit);
        if status == 0 && awaits_exit {
            self.readiness = Readiness::Ready;
        }
        if self.entry.restart == Restart::Always || (self.entry.restart == Restart::OnFailure && status != 0) {
            // Workers that outlive their master would hold on to its ports.
            let _ = kill(-pid, libc::SIGKILL);
            self.rest(status, since.elapsed());
            return Ok(None);
        }
        // With status 0 it may have left a daemon behind, which can still become ready.
        if status != 0 && !self.is_ready() {
            return Err(self.failure(shell_status(status), format!("{} before it was ready", ending(status))));
        }
        if status != 0 {
            say(format_args!("{} {}", self.name, ending(status)));
        }
        Ok(Some(shell_status(status)))
    }

    fn rest(&mut self, status: i32, ran: Duration) {
        let pause = if ran >= STABLE_RUN { FIRST_BACK_OFF } else { self.back_off };
        say(format_args!("{} {}; restarting it in {pause:?}", self.name, ending(status)));
        self.life = Life::Resting { until: Instant::now() + pause };
        self.back_off = (pause * 2).min(LONGEST_BACK_OFF);
    }

    /// Takes the next step in stopping the program, and says when the one after is due. `at_once` skips the grace.
    pub fn stop(&mut self, pod_grace: Duration, at_once: bool) -> Option<Instant> {
        if let Readiness::Awaited { prober, .. } = &mut self.readiness {
            prober.take().into_iter().for_each(kill_group);
        }
        let (now, grace) = (Instant::now(), self.entry.stop_grace.unwrap_or(pod_grace));
        match self.life {
            Life::Running { pid, .. } | Life::Stopping { pid, .. } if at_once => {
                kill_group(pid);
                self.life = Life::Stopping { pid, kill_at: None };
            }
            Life::Running { pid, .. } => {
                let _ = kill(pid, self.entry.stop_signal);
                self.life = Life::Stopping { pid, kill_at: Some(now + grace) };
            }
            Life::Stopping { pid, kill_at: Some(due) } if due <= now => {
                say(format_args!("{} did not stop in {grace:?}; killing it", self.name));
                kill_group(pid);
                self.life = Life::Stopping { pid, kill_at: None };
            }
            Life::Stopping { .. } => {}
            Life::Unstarted | Life::Resting { .. } | Life::Over => self.life = Life::Over,
        }
        if let Life::Stopping { kill_at, .. } = self.life { kill_at } else { None }
    }

    /// A failure to become ready, with the output that may explain it.
    fn failure(&mut self, status: u8, what: String) -> Error {
        // If standard output is broken, the lines still go into the message.
        let _ = self.output.pump(true);
        let lines = self.output.last_lines();
        let output = if lines.is_empty() { "it printed nothing" } else { "its last output:" };
        let lines: String = lines.iter().map(|line| format!("\n    {line}")).collect();
        Error { status, message: format!("{} {what}; {output}{lines}", self.name) }
    }
}

/// Kills a child, which may not have its own group yet, and that group.
fn kill_group(pid: i32) {
    let _ = (kill(pid, libc::SIGKILL), kill(-pid, libc::SIGKILL));
}
