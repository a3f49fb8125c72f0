//! `sinter down`.

use std::os::fd::AsFd;

use clap::Args;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::Target;
use super::options::GRACE;
use crate::text::{printable, say};
use crate::{Context, Error, Result, registry, wait_readable};

/// Stop a pod in order, and wait until it has ended
#[derive(Args, Debug)]
#[command(after_help = "\
Examples:
  sinter down
  sinter down shop

The program of a `sinter run` gets SIGTERM, and SIGKILL after 10 s.")]
pub struct Down {
    #[command(flatten)]
    target: Target,
}

impl Down {
    /// This takes only a signal, and so works on a pod of any version.
    pub fn execute(self) -> Result<u8> {
        const STEP: &str = "cannot stop the pod";
        let pod = registry::find(self.target.pod.as_deref(), |_| true)?;
        let pid = Pid::from_raw(pod.pid)
            .ok_or_else(|| Error::new("the pod is in another pid namespace: enter that first"))?;
        let supervisor = match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::SRCH) => return Ok(0),
            opened => opened.context(STEP)?,
        };
        let send = |signal| match pidfd_send_signal(&supervisor, signal) {
            Err(Errno::SRCH) => Ok(()),
            sent => sent.context(STEP),
        };
        send(Signal::TERM)?;
        // `sinter up` has grace times of its own.
        let grace = (pod.supervisor.is_none() && !(pod.is_foreign && is_up(pod.pid))).then_some(GRACE);
        if !wait_readable(&[supervisor.as_fd()], grace)?[0] {
            let name = if pod.name.is_empty() { "the pod".into() } else { printable(&pod.name) };
            say(format_args!("{name} did not stop in {GRACE:?}; killing it"));
            send(Signal::KILL)?;
            wait_readable(&[supervisor.as_fd()], None)?;
        }
        Ok(0)
    }
}

/// Whether a pod that cannot be asked may be one of `sinter up`.
fn is_up(pid: i32) -> bool {
    let command = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    command.split(|byte| *byte == 0).nth(1) != Some(b"run")
}
