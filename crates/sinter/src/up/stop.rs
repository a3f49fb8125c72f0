//! Stopping one program: first its own process or the daemons that it has left, then the rest, and after the grace time
//! all by force.

use std::time::{Duration, Instant};

use super::processes::{Tree, signal_all};
use crate::text::say;
use crate::{Error, Result};

/// Processes may fork while they are being killed, so that is repeated this often.
const KILL_PERIOD: Duration = Duration::from_millis(25);
/// A guest's ports and locks are free a few milliseconds after its stand-in has been killed.
const SETTLING: Duration = Duration::from_millis(100);

pub struct Stop {
    /// Those that have had the stop signal, and have yet to end.
    heads: Vec<i32>,
    grace: Duration,
    kill_at: Instant,
    killed_at: Option<Instant>,
}

impl Stop {
    /// Sends `heads` the stop signal. They are children of the program's `reapers`.
    pub fn begin(heads: Vec<i32>, signal: i32, grace: Duration, reapers: &[i32]) -> Self {
        signal_all(&heads, signal);
        let stop = Self { heads, grace, kill_at: Instant::now() + grace, killed_at: None };
        stop.reach_the_rest(reapers);
        stop
    }

    pub fn process_ended(&mut self, pid: i32, reapers: &[i32]) {
        if let Some(place) = self.heads.iter().position(|head| *head == pid) {
            self.heads.swap_remove(place);
            self.reach_the_rest(reapers);
        }
    }

    /// A shell does not pass its signal on, so those that it has left get their own.
    fn reach_the_rest(&self, reapers: &[i32]) {
        if self.heads.is_empty() {
            signal_all(&Tree::read().pids_below(reapers), libc::SIGTERM);
        }
    }

    /// When the next step is due, unless a process ends first.
    pub fn deadline(&self) -> Instant {
        self.killed_at.map_or(self.kill_at, |_| Instant::now() + KILL_PERIOD)
    }

    /// Takes the next step, and returns the outcome once the stop is over. `at_once` skips the grace time.
    pub fn advance(&mut self, name: &str, reapers: &[i32], at_once: bool) -> Option<Result<()>> {
        let now = Instant::now();
        if reapers.is_empty() {
            return (at_once || self.killed_at.is_none_or(|time| time + SETTLING <= now)).then_some(Ok(()));
        }
        if at_once || self.kill_at <= now {
            if self.killed_at.replace(now).is_none() && !at_once {
                say(format_args!("{name} did not stop in {:?}; killing it", self.grace));
            }
            signal_all(&self.heads, libc::SIGKILL);
            let left = Tree::read().pids_below(reapers);
            if signal_all(&left, libc::SIGKILL) {
                let problem = format!("{name} leaves processes of another user, which only root can stop: {left:?}");
                return Some(Err(Error::new(problem)));
            }
        }
        None
    }
}
