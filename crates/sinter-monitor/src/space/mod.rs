//! Spaces: the host address spaces of the pod, and which guest lives in which.
//!
//! Lock order: `SPACES`, then a space's users.

mod loss;
mod mappings;
mod residence;

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;

pub use loss::on_loss;
pub use mappings::Mapping;
pub use residence::{Apart, Residence};
use sinter_machine::spawn::{self, HostProcess};
use sinter_machine::{Lock, Once, worker};

use crate::abi::{Events, Pid, Result};
use crate::host;
use crate::host::reactor::{self, Listener, Watch};
use crate::memory::{Layout, Memory};
use crate::sched::{self, Crew};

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
    /// Changes only when a host process that was killed is replaced.
    pid: AtomicI32,
    crew: &'static Crew,
    layout: Arc<Layout>,
    users: Lock<Users>,
    /// For all but the home space, until it has ended.
    process: Lock<Option<(Arc<Watch>, HostProcess)>>,
}

/// Makes the calling host process the home space, and returns its crew.
pub fn open_home() -> &'static Crew {
    let crew = Crew::new();
    crew.take_newcomers();
    let (pid, users) = (worker::current().pid().into(), Lock::new(Users { count: 1, is_public: true }));
    let home =
        HOME.get_or_init(|| Arc::new(Space { pid, crew, layout: Arc::default(), users, process: Lock::new(None) }));
    SPACES.lock().push(home.clone());
    crew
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
    /// The host's pid for it.
    pub fn pid(&self) -> Pid {
        self.pid.load(Relaxed)
    }

    /// Its workers.
    pub fn crew(&self) -> &'static Crew {
        self.crew
    }

    /// Whether it is the home space.
    pub fn is_home(&self) -> bool {
        core::ptr::eq(self, &**home())
    }

    /// Keeps the space open, unless it has closed.
    fn enter(self: &Arc<Self>) -> Option<Stay> {
        let mut users = self.users.lock();
        (users.count != 0).then(|| users.count += 1).map(|()| Stay(self.clone()))
    }

    /// Forks the caller's space, which this must be, with no guest but `kept`.
    fn fork(&self, kept: Option<&Memory>) -> Result<(Stay, Option<Arc<Memory>>)> {
        let crew = Crew::new();
        let forked = self.layout.fork(kept, || spawn::space(Box::new(move || sched::work(crew))));
        let (process, layout, memory) = forked.inspect_err(|_| crew.retire())?;
        let users = Lock::new(Users { count: 1, is_public: false });
        let space = Arc::new(Self { pid: process.pid().into(), crew, layout, users, process: Lock::new(None) });
        SPACES.lock().push(space.clone());
        let stay = Stay(space);
        stay.0.watch(process)?;
        Ok((stay, memory))
    }

    /// Takes `process` as the space's host process, and has the home space hear of its end.
    fn watch(self: &Arc<Self>, process: HostProcess) -> Result<()> {
        let this: Weak<Self> = Arc::downgrade(self);
        let watch = Watch::new(process.descriptor().clone(), this);
        self.pid.store(process.pid(), Relaxed);
        *self.process.lock() = Some((watch.clone(), process));
        watch.arm_in(home().crew, Events::IN)
    }
}

impl Listener for Space {
    fn notify(&self, _: Events) {
        let Some((_watch, process)) = self.process.lock().take_if(|(_, process)| process.has_ended()) else { return };
        let Some(remains) = process.into_remains() else {
            host::fatal(format!(
                "the pod has ended: one of its spaces (pid {}) was killed inside the monitor",
                self.pid()
            ));
        };
        if !self.crew.is_finished() {
            let this = all().into_iter().find(|space| core::ptr::eq(&**space, self));
            return this.into_iter().zip([remains]).for_each(|(this, remains)| loss::recover(this, remains));
        }
        reactor::adopt_watches(self.crew);
        self.crew.retire();
        drop(remains);
        SPACES.lock().retain(|space| !core::ptr::eq(&**space, self));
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
            self.0.crew.close();
        }
    }
}
