//! What the monitor tells about a running pod.

use serde::{Deserialize, Serialize};

/// Totals since the pod started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Syscalls that entered by the gate, from a patched site.
    pub syscalls_patched: u64,
    /// Syscalls that entered by a trap.
    pub syscalls_trapped: u64,
    /// Traffic with both ends in the pod.
    pub local: Traffic,
    /// Traffic through kernel sockets.
    pub host: Traffic,
    /// Traffic through Sinter's own TCP.
    pub bypass: Traffic,
}

/// One transport's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Connections made or accepted.
    pub connections: u64,
    /// Bytes that guests sent.
    pub bytes_sent: u64,
    /// Bytes that guests received.
    pub bytes_received: u64,
}
