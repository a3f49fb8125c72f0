//! A process's resource limits.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{
    RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_MEMLOCK, RLIMIT_MSGQUEUE, RLIMIT_NPROC, RLIMIT_RTTIME,
    RLIMIT_SIGPENDING,
};
use sinter_control::spawn::LIMITS;
use sinter_machine::sys::limits as host;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::Result;

/// `RLIM_INFINITY`.
pub const UNLIMITED: u64 = u64::MAX;

/// Raises the calling space's own limits as far as it may. They were meant for one program, and the monitor holds each
/// guest to its own.
pub fn lift_host_limits() -> Result<()> {
    let memory = [RLIMIT_AS, RLIMIT_DATA, RLIMIT_MEMLOCK, RLIMIT_MSGQUEUE];
    let others = [RLIMIT_CPU, RLIMIT_FSIZE, RLIMIT_NPROC, RLIMIT_RTTIME, RLIMIT_SIGPENDING];
    memory.into_iter().chain(others).try_for_each(|resource| match host::get(0, resource)? {
        [UNLIMITED, _] => Ok(()),
        [_, hard] => host::set(resource, [UNLIMITED; 2]).or_else(|_| host::set(resource, [hard; 2])),
    })
}

/// `struct rlimit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Limit {
    /// The limit in force.
    pub soft: u64,
    /// How far the process may raise it.
    pub hard: u64,
}

/// The limits, indexed by `RLIMIT_*`.
pub struct Limits([[AtomicU64; 2]; LIMITS]);

impl Limits {
    /// From soft and hard values.
    pub fn new(values: [(u64, u64); LIMITS]) -> Self {
        Self(values.map(|(soft, hard)| [AtomicU64::new(soft), AtomicU64::new(hard)]))
    }

    /// The soft and hard values.
    pub fn values(&self) -> [(u64, u64); LIMITS] {
        self.0.each_ref().map(|[soft, hard]| (soft.load(Relaxed), hard.load(Relaxed)))
    }

    /// A copy, for a new process.
    pub fn duplicate(&self) -> Self {
        Self::new(self.values())
    }

    /// A limit, if there is such a resource.
    pub fn get(&self, resource: u32) -> Option<Limit> {
        self.0.get(resource as usize).map(|[soft, hard]| Limit { soft: soft.load(Relaxed), hard: hard.load(Relaxed) })
    }

    /// The limit in force.
    #[inline]
    pub fn soft(&self, resource: u32) -> u64 {
        self.0.get(resource as usize).map_or(UNLIMITED, |[soft, _]| soft.load(Relaxed))
    }

    /// Changes a limit. The caller has checked that it may.
    pub fn set(&self, resource: u32, limit: Limit) {
        if let Some([soft, hard]) = self.0.get(resource as usize) {
            soft.store(limit.soft, Relaxed);
            hard.store(limit.hard, Relaxed);
        }
    }
}
