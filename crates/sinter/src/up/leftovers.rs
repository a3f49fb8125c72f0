//! With `--plain`: the processes that programs leave behind. In a pod the monitor sees to these.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::sys::signals::kill;
use crate::text::say;

/// Ends the descendants of this process, which is their subreaper.
pub struct Leftovers {
    /// Children from before the pod started.
    strangers: Vec<i32>,
    kill_at: Option<Instant>,
}

impl Leftovers {
    /// Must come before the first program starts.
    pub fn new() -> Self {
        Self { strangers: family_tree().remove(&own_pid()).unwrap_or_default(), kill_at: None }
    }

    /// Takes the next step: SIGTERM first, and SIGKILL after `grace`. With no `grace` it only waits. Returns whether
    /// any process is left.
    pub fn sweep(&mut self, grace: Option<Duration>) -> bool {
        let left = self.list();
        let now = Instant::now();
        match (self.kill_at, grace) {
            (None, Some(grace)) if !left.is_empty() => {
                say(sinter_control::pod::leftovers_notice(left.len(), grace));
                signal_all(&left, libc::SIGTERM);
                self.kill_at = Some(now + grace);
            }
            (Some(due), _) if due <= now || grace == Some(Duration::ZERO) => {
                signal_all(&left, libc::SIGKILL);
            }
            _ => {}
        }
        !left.is_empty()
    }

    /// When the next sweep is due, unless a child ends first.
    pub fn deadline(&self) -> Option<Instant> {
        self.kill_at.map(|due| due.max(Instant::now() + Duration::from_millis(10)))
    }

    fn list(&self) -> Vec<i32> {
        let mut tree = family_tree();
        let mut found = tree.remove(&own_pid()).unwrap_or_default();
        found.retain(|pid| !self.strangers.contains(pid));
        let mut next = 0;
        while let Some(pid) = found.get(next) {
            found.extend(tree.remove(pid).unwrap_or_default());
            next += 1;
        }
        found
    }
}

fn signal_all(pids: &[i32], signal: i32) {
    for pid in pids {
        // It may have ended since it was listed.
        let _ = kill(*pid, signal);
    }
}

fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// The living children of each process.
fn family_tree() -> HashMap<i32, Vec<i32>> {
    let parent_of = |pid: i32| {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let after_name = stat.rsplit(|byte| *byte == b')').next()?;
        let mut fields = str::from_utf8(after_name).ok()?.split_whitespace();
        fields.next().filter(|state| *state != "Z")?;
        fields.next()?.parse().ok()
    };
    let mut tree = HashMap::<i32, Vec<i32>>::new();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Some(parent) = parent_of(pid)
        {
            tree.entry(parent).or_default().push(pid);
        }
    }
    tree
}
