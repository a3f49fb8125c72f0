//! Who is making a call: all that the layers below `process` know of a task.

mod credentials;
mod exec;
mod host;
mod limits;
mod namespaces;
mod reach;
mod rules;
#[cfg(test)]
mod tests;

use alloc::sync::Arc;

pub use credentials::{Credentials, Ids};
pub use exec::{FileCapabilities, Grant};
pub use host::{assume_pod, assume_pod_for, real_ids_of_pod};
pub use limits::{Limit, Limits, UNLIMITED, lift_host_limits};
pub use namespaces::Namespaces;
pub use reach::Reach;
pub use rules::{NO_ROOT, Side};

use crate::abi::Pid;
use crate::sched::Thread;
use crate::signal::ThreadSignals;

/// The running task, as far as lower layers need it. Its memory is reached through [`Address`](crate::abi::Address).
pub struct Caller {
    /// Its thread.
    pub thread: Arc<Thread>,
    /// Its signals.
    pub signals: Arc<ThreadSignals>,
    /// Its ids and capabilities. A change replaces the whole value.
    pub credentials: Arc<Credentials>,
    /// Its process's resource limits.
    pub limits: Arc<Limits>,
    /// Its process's id.
    pub pid: Pid,
    /// Its own id.
    pub tid: Pid,
}

impl Caller {
    /// The same caller, for a thread of the monitor's that works on its behalf.
    pub fn on(&self, thread: Arc<Thread>) -> Self {
        let Self { signals, credentials, limits, pid, tid, .. } = self;
        Self {
            thread,
            signals: signals.clone(),
            credentials: credentials.clone(),
            limits: limits.clone(),
            pid: *pid,
            tid: *tid,
        }
    }
}
