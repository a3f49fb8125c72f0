//! Describes the pod, for `sinter ps`, `stats` and `top`.

use alloc::vec::Vec;

use sinter_control::report::{Counters, Status};

use super::Pod;
use crate::observe;
use crate::sched::{self, Thread};

/// Keeps a status within the size of a message.
const CONNECTIONS: usize = 100_000;

pub(super) fn counters() -> Counters {
    let (transports, host_reasons) = observe::traffic();
    Counters { syscalls: Default::default(), transports, host_reasons }
}

pub(super) fn describe(pod: &Pod, _: &Thread, _: bool, connections: bool) -> Status {
    Status {
        name: pod.options.name.clone(),
        uptime_ns: sched::now() - pod.started_at,
        workers: pod.options.workers,
        idle: pod.options.idle,
        isolation: pod.options.isolation,
        local: pod.options.local,
        counters: counters(),
        processes: Vec::new(),
        connections: if connections { observe::connections(CONNECTIONS) } else { Vec::new() },
    }
}
