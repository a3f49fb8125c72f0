//! Spaces: the host address spaces of the pod, and which guest lives in which.
//!
//! Lock order: `SPACES`, then a space's users.

mod export;
mod growth;
mod loss;
mod mappings;
mod residence;
mod resident;
mod tenants;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;

pub use export::Exported;
pub use loss::{ensure_standby, has_standby, on_loss};
pub use mappings::Mapping;
pub use residence::{Apart, Residence};
use sinter_machine::standby::HostProcess;
use sinter_machine::{Lock, Once, spawn};
pub use tenants::{Tenancy, host_oom_adjustment, pod_oom_adjustment, set_host_oom_adjustment};

use crate::abi::{Pid, Result};
use crate::memory::{Layout, Memory};
use crate::sched::{self, Scheduler};

static HOME: Once<Arc<Space>> = Once::new();
/// Every space whose host process has not been seen to end, oldest first.
static SPACES: Lock<Vec<Arc<Space>>> = Lock::new(Vec::new());

struct Users {
    /// Guests, and threads that are between two. The space closes when the last one leaves.
    count: usize,
    /// Whether exec may put any program here.
    is_public: bool,
}

/// One host address space.
pub struct Space {
    process: Arc<HostProcess>,
    /// How many of its kills have been dealt with.
    kills_seen: AtomicU32,
    scheduler: &'static Scheduler,
    layout: Arc<Layout>,
    users: Lock<Users>,
    tenants: tenants::Tenants,
}

/// Makes the calling host process the home space, and returns its scheduler.
pub fn open_home() -> &'static Scheduler {
    let scheduler = Scheduler::new();
    scheduler.take_newcomers();
    let process = HostProcess::first();
    HOME.get_or_init(|| Space::open(process.clone(), scheduler, Arc::new(Layout::of(process)), true));
    scheduler
}

/// The first space, where programs are fused. It lasts as long as the pod.
pub fn home() -> &'static Arc<Space> {
    HOME.get().expect("the home space is opened at boot")
}

/// Every space, the home space first.
pub fn all() -> Vec<Arc<Space>> {
    SPACES.lock().clone()
}

impl Space {
    /// Lists a new space, which has one user.
    fn open(
        process: Arc<HostProcess>,
        scheduler: &'static Scheduler,
        layout: Arc<Layout>,
        is_public: bool,
    ) -> Arc<Self> {
        let (users, tenants) = (Lock::new(Users { count: 1, is_public }), Default::default());
        let space = Arc::new(Self { process, kills_seen: AtomicU32::new(0), scheduler, layout, users, tenants });
        SPACES.lock().push(space.clone());
        space
    }

    /// The host's pid for it, which changes when it is killed and replaced.
    pub fn pid(&self) -> Pid {
        self.process.pid()
    }

    /// Its workers.
    pub fn scheduler(&self) -> &'static Scheduler {
        self.scheduler
    }

    /// Whether it is the home space.
    pub fn is_home(&self) -> bool {
        core::ptr::eq(self, &**home())
    }

    /// Whether it has one guest, and exec puts no stranger beside that.
    fn is_private(&self) -> bool {
        let users = self.users.lock();
        users.count == 1 && !users.is_public
    }

    /// Makes it so if it has one guest, and says whether it did. The home space always counts one user more.
    fn make_private(&self) -> bool {
        let mut users = self.users.lock();
        (users.count == 1).then(|| users.is_public = false).is_some()
    }

    /// Keeps the space open, unless it has closed.
    fn enter(self: &Arc<Self>) -> Option<Stay> {
        let mut users = self.users.lock();
        (users.count != 0).then(|| users.count += 1).map(|()| Stay(self.clone()))
    }

    /// Forks the caller's space, which this must be, with no guest but `kept`.
    fn fork(&self, kept: Option<&Memory>) -> Result<(Stay, Option<Arc<Memory>>)> {
        ensure_standby()?;
        let (scheduler, mut watched) = (Scheduler::new(), Ok(()));
        let fork = || {
            let (process, outcome) = spawn::space(Box::new(move || sched::work(scheduler)))?;
            watched = outcome;
            Ok(process)
        };
        let (process, layout, memory) = self.layout.fork(kept, fork).inspect_err(|_| scheduler.retire())?;
        let stay = Stay(Self::open(process, scheduler, layout, false));
        watched.map(|()| (stay, memory))
    }
}

/// Keeps a space open.
struct Stay(Arc<Space>);

impl Stay {
    /// Closes the space now if nothing else keeps it open, and says whether it did.
    fn close_if_last(&self) -> bool {
        let mut users = self.0.users.lock();
        (users.count == 1).then(|| users.count = 0).is_some()
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        let mut users = self.0.users.lock();
        users.count = users.count.saturating_sub(1);
        if users.count == 0 {
            drop(users);
            self.0.scheduler.close();
        }
    }
}
