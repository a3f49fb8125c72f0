//! What a command did.

use std::fmt;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// It exited with this status.
    Exit(i32),
    /// This signal killed it.
    Signal(i32),
    /// Its time ran out.
    TimedOut,
}

/// A command's end, its output, and what the kernel's TCP did meanwhile.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// How it ended.
    pub end: End,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// TCP segments that the kernel received in the command's network namespace. The two of each refused connection
    /// are left out, because waiting for a server to listen cannot avoid them. So are the four of a connection that is
    /// reset right after its handshake, as one is with which Sinter asks the firewall. Each of its ends counts a reset.
    pub tcp_segments: u64,
}

impl Outcome {
    /// `report` is a wait status followed by `/proc/net/snmp`, or empty after a timeout.
    pub(crate) fn new(report: &[u8], stdout: &[u8], stderr: &[u8]) -> Self {
        let (end, snmp) = match report.split_first_chunk() {
            Some((status, snmp)) => (decode(i32::from_ne_bytes(*status)), String::from_utf8_lossy(snmp)),
            None => (End::TimedOut, "".into()),
        };
        let counter = |name| tcp_counter(&snmp, name).unwrap_or(0);
        Self {
            end,
            stdout: String::from_utf8_lossy(stdout).into_owned(),
            stderr: String::from_utf8_lossy(stderr).into_owned(),
            tcp_segments: counter("InSegs").saturating_sub(2 * (counter("AttemptFails") + counter("EstabResets"))),
        }
    }

    /// Whether it exited with status 0.
    pub fn success(&self) -> bool {
        self.end == End::Exit(0)
    }
}

fn decode(status: i32) -> End {
    if libc::WIFSIGNALED(status) { End::Signal(libc::WTERMSIG(status)) } else { End::Exit(libc::WEXITSTATUS(status)) }
}

fn tcp_counter(snmp: &str, name: &str) -> Option<u64> {
    let mut rows = snmp.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let column = rows.next()?.position(|heading| heading == name)?;
    rows.next()?.nth(column)?.parse().ok()
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exit(status) => write!(f, "exit status {status}"),
            Self::Signal(signal) => write!(f, "killed by signal {signal}"),
            Self::TimedOut => write!(f, "timed out"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LAST_LINES: usize = 40;
        write!(f, "{}", self.end)?;
        for (stream, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            for line in text.lines().skip(text.lines().count().saturating_sub(LAST_LINES)) {
                write!(f, "\n  {stream}| {line}")?;
            }
        }
        Ok(())
    }
}
