//! The IPC, UTS and cgroup namespaces of a container. A worker enters them along with the task's credentials.

use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use sinter_machine::sys::namespace;
use sinter_machine::{HostFd, Once, worker};

use crate::abi::Result;

/// The token of the namespaces that the pod was started in.
const POD: u64 = 0;
/// The token of a worker whose move failed half-way.
const UNKNOWN: u64 = u64::MAX;

/// The way back. It is there before any worker leaves.
static OF_POD: Once<[HostFd; 3]> = Once::new();

/// Some namespaces. The default is the pod's.
#[derive(Clone, Default)]
pub struct Namespaces {
    /// No others ever have it.
    pub(super) token: u64,
    descriptors: Option<Arc<[HostFd; 3]>>,
}

impl Namespaces {
    /// Namespaces that are not all the pod's own.
    pub fn new(descriptors: [HostFd; 3], of_pod: [HostFd; 3]) -> Self {
        static LAST: AtomicU64 = AtomicU64::new(POD);
        OF_POD.get_or_init(|| of_pod);
        Self { token: LAST.fetch_add(1, Relaxed) + 1, descriptors: Some(Arc::new(descriptors)) }
    }

    /// Moves the calling worker there. It must have the pod's capabilities in force.
    pub(super) fn enter(&self) -> Result<()> {
        let current = &worker::current().namespace_token;
        if current.load(Relaxed) == self.token {
            return Ok(());
        }
        let outcome = self.descriptors.as_deref().or(OF_POD.get()).map_or(Ok(()), namespace::enter);
        current.store(if outcome.is_ok() { self.token } else { UNKNOWN }, Relaxed);
        outcome
    }
}

impl PartialEq for Namespaces {
    fn eq(&self, other: &Self) -> bool {
        self.token == other.token
    }
}

impl Eq for Namespaces {}

impl fmt::Debug for Namespaces {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Namespaces({})", self.token)
    }
}
