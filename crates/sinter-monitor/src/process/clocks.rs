//! Which clock an id means to a task.

use alloc::sync::Arc;

use linux_raw_sys::general::{CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID};

use super::{Process, Task};
use crate::abi::Result;
use crate::abi::errno::EINVAL;
use crate::sched;
use crate::time::{Clock, CpuClock};

/// In a negative id, the complement of a pid stands above these three bits.
const PER_THREAD: i32 = 4;
const KIND: i32 = 3;
/// The kind that makes the rest a descriptor of a clock device.
const DEVICE: i32 = 3;

impl CpuClock for Process {
    fn cpu_ns(&self) -> u64 {
        self.usage().cpu_ns
    }

    fn most_workers(&self) -> usize {
        sched::settings().workers
    }
}

/// The part of a process's CPU time that it has spent outside the host's kernel.
pub(super) struct UserTime(pub(super) Arc<Process>);

impl CpuClock for UserTime {
    fn cpu_ns(&self) -> u64 {
        self.0.usage().user_ns()
    }

    fn most_workers(&self) -> usize {
        self.0.most_workers()
    }
}

impl Task {
    /// The clock with this id. Whether the host has one of its own is found out when it is used.
    #[inline]
    pub fn clock(&self, id: i32) -> Result<Clock> {
        match u32::try_from(id) {
            Ok(CLOCK_PROCESS_CPUTIME_ID) => Ok(Clock::Cpu(self.process.clone())),
            Ok(CLOCK_THREAD_CPUTIME_ID) => Ok(Clock::Cpu(self.caller.thread.clone())),
            Ok(id) => Ok(Clock::Host(id)),
            Err(_) => self.cpu_clock(id).ok_or_else(|| EINVAL.because("no such clock in the pod")),
        }
    }

    fn cpu_clock(&self, id: i32) -> Option<Clock> {
        let (pid_namespace, owner) = (&self.process.pid_namespace, !(id >> 3));
        if id & KIND == DEVICE {
            return None;
        }
        Some(Clock::Cpu(match (id & PER_THREAD != 0, owner) {
            (true, 0) => self.caller.thread.clone(),
            (true, tid) => {
                pid_namespace.member(tid).ok().filter(|member| member.process.pid == self.caller.pid)?.thread.clone()
            }
            (false, pid) if pid == 0 || pid == self.caller.tid => self.process.clone(),
            (false, pid) => pid_namespace.process(pid).ok().filter(|process| process.pid == pid)?,
        }))
    }
}
