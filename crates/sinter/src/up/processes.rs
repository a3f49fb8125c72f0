//! Processes, as `/proc` has them. In a pod, those of a program are its stand-ins.

use std::collections::HashMap;

use rustix::io::Errno;

use crate::sys::signals::kill;

/// The units of `/proc/PID/stat` on x86-64.
const CLOCK_TICK_NS: u64 = 10_000_000;
const PAGE_BYTES: u64 = 4096;

/// A living process.
pub struct Process {
    pub pid: i32,
    parent: i32,
    /// With that of the children that it has waited for.
    pub cpu_ns: u64,
    pub memory_bytes: u64,
}

/// The children of each process, at one moment.
pub struct Tree(HashMap<i32, Vec<Process>>);

impl Tree {
    pub fn read() -> Self {
        let mut children = HashMap::<i32, Vec<Process>>::new();
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        for process in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter_map(read) {
            children.entry(process.parent).or_default().push(process);
        }
        Self(children)
    }

    /// Takes the children of these processes out.
    pub fn children(&mut self, parents: &[i32]) -> Vec<Process> {
        parents.iter().filter_map(|parent| self.0.remove(parent)).flatten().collect()
    }

    /// Takes their descendants out.
    pub fn below(&mut self, roots: &[i32]) -> Vec<Process> {
        let (mut found, mut next) = (self.children(roots), 0);
        while let Some(process) = found.get(next) {
            found.extend(self.children(&[process.pid]));
            next += 1;
        }
        found
    }

    pub fn pids_below(&mut self, roots: &[i32]) -> Vec<i32> {
        self.below(roots).iter().map(|process| process.pid).collect()
    }
}

/// Returns whether there were some, and all were beyond this process's rights.
pub fn signal_all(pids: &[i32], signal: i32) -> bool {
    let refused = pids.iter().filter(|pid| kill(**pid, signal) == Err(Errno::PERM)).count();
    refused > 0 && refused == pids.len()
}

/// Fields have their numbers in proc_pid_stat(5).
fn read(pid: i32) -> Option<Process> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    // The first thread is a zombie while the others still run, or are closing the process's files.
    if fields.first() == Some(&"Z") && field(20)? <= 1 {
        return None;
    }
    Some(Process {
        pid,
        parent: field(4)? as i32,
        cpu_ns: (14..=17).filter_map(field).sum::<u64>() * CLOCK_TICK_NS,
        memory_bytes: field(24)? * PAGE_BYTES,
    })
}
