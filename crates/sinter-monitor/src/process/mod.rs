//! Processes and tasks, from clone to wait.
//!
//! Lock order: a pid namespace's tree, a process's members, the signal locks. No other lock of this module is held with
//! another.

mod busy;
mod clocks;
mod clone;
mod container;
pub mod domain;
mod exec;
mod exit;
mod futexes;
mod group;
mod growth;
mod kill;
mod member;
mod mirror;
mod oom;
mod outsider;
mod pid_namespace;
mod pidfd;
mod policy;
mod prefork;
mod quota;
mod reap;
mod remains;
mod signalfd;
mod task;
mod timers;
mod totals;
mod tree;
mod undo;
mod usage;

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

pub use busy::runner_of;
pub use clone::{CloneRequest, Origin, start_root};
pub use container::{Container, Filter, enclosure, join_cgroup};
pub use member::{Member, Resources};
pub use mirror::Epoch;
pub use pid_namespace::{PidNamespace, all, member_of};
pub use pidfd::{OutsiderFile, PidFile};
pub use policy::Policy;
pub use prefork::Service;
pub use reap::{Change, Waited, Whom};
pub use remains::Named;
pub use signalfd::SignalFd;
use sinter_control::spawn::Class;
use sinter_machine::{Lock, Once};
pub use task::Task;
pub use timers::{Event, Notification, TimerFacts};
pub use totals::program_totals;
pub use tree::MOST_DOMAINS;
pub use undo::{IPC_NOWAIT, SEM_UNDO, forget_adjustments};
pub use usage::{CLOCK_TICK_NS, Usage};

use crate::abi::Pid;
use crate::host::StandIn;
use crate::identity::{Credentials, Limits};
use crate::loader::Image;
use crate::sched::Quota;
use crate::signal::ProcessSignals;
use crate::wait::{Mutex, WaitQueue};

/// What a process keeps from the request that started it, or its ancestor.
pub struct Lineage {
    /// The program's name in the pod file, or its container's id.
    pub label: Option<String>,
    /// Its scheduling class.
    pub class: Class,
    /// The limit on the CPU time that all of them use together.
    pub quota: Option<Quota>,
    /// Whether exec may put it in a space with other programs.
    pub fuse: bool,
    /// Its container.
    pub container: Option<Arc<Container>>,
}

/// A guest process.
pub struct Process {
    /// Its id, which is its stand-in's.
    pub pid: Pid,
    /// The processes that it can see.
    pub pid_namespace: Arc<PidNamespace>,
    /// The host process that lends it a pid, a group and a session.
    pub standin: Arc<StandIn>,
    /// Whether it was started from outside the pod.
    pub is_root: bool,
    /// What it shares with its descendants.
    pub lineage: Arc<Lineage>,
    /// Its signals.
    pub signals: Arc<ProcessSignals>,
    /// Its resource limits.
    pub limits: Arc<Limits>,
    /// Whether it has made or entered an io_uring, and not only inherited one.
    pub has_used_ring: AtomicBool,
    /// Its contexts for libaio.
    pub aio: crate::aio::Contexts,
    /// When it started, on the monotonic clock.
    pub started_at: u64,
    /// What it runs.
    pub image: Lock<Arc<Image>>,
    /// Whether exec places its memory at random.
    pub scatters: AtomicBool,
    /// What `PR_GET_DUMPABLE` gives.
    pub dumpable: AtomicBool,
    /// Whether it has turned that off itself, since its last exec.
    wants_privacy: AtomicBool,
    /// Its `coredump_filter`, if that is not its stand-in's.
    pub core_filter: Lock<Option<u32>>,
    /// Whether its orphaned descendants become its children.
    pub is_subreaper: AtomicBool,
    /// If its parent is in another domain: the nearest subreaper from there up, or 0.
    reaper_elsewhere: AtomicI32,
    /// The signal that it gets when its parent ends, or 0.
    pub parent_death_signal: AtomicI32,
    /// Woken as readable when it ends, and with a hang-up when it is reaped.
    pub ended: WaitQueue,
    /// Woken when a child changes, and when only one thread is left.
    changes: WaitQueue,
    /// Woken when it changes itself, and when it is reaped. For those who wait for this one child.
    reports: WaitQueue,
    /// These three are written under the pid namespace's tree.
    parent: AtomicI32,
    group: AtomicI32,
    session: AtomicI32,
    has_called_exec: AtomicBool,
    /// Set when its first thread ends.
    remains: Lock<Option<remains::Remains>>,
    /// By their signals' serial numbers, so the oldest is first.
    members: Lock<BTreeMap<u64, Arc<Member>>>,
    /// The name of its first thread, which outlasts that thread.
    name: Lock<[u8; 16]>,
    /// What its ended threads have used, and what its reaped children have.
    usage: Lock<[Usage; 2]>,
    /// Gone once it has ended.
    timers: Lock<Option<timers::Timers>>,
    mirror: mirror::Mirror,
    oom: Mutex<oom::Oom>,
    /// Signals that are on their way from other domains, each with the thread that it is for.
    aims: Lock<Vec<(Pid, sinter_control::pod::Aim)>>,
    /// Present while one of its threads moves it to another domain.
    freeze: Lock<Option<Arc<domain::Freeze>>>,
    /// What its other threads were when a crash ended them, until the core has been written.
    pub crashed: Lock<Vec<domain::Frozen>>,
    /// The serial number of the parent's thread whose end counts as the parent's.
    creator: AtomicU64,
    /// Its real user, once it runs in another domain.
    away_as: Once<u32>,
    this: Weak<Process>,
}

impl Process {
    /// Its parent's pid.
    #[inline]
    pub fn parent(&self) -> Pid {
        self.parent.load(Relaxed)
    }

    /// Its process group.
    pub fn group(&self) -> Pid {
        self.group.load(Relaxed)
    }

    /// Its session.
    pub fn session(&self) -> Pid {
        self.session.load(Relaxed)
    }

    /// Its threads, oldest first. A process that has ended has none.
    pub fn members(&self) -> Vec<Arc<Member>> {
        self.members.lock().values().cloned().collect()
    }

    /// Its oldest thread.
    pub fn first_member(&self) -> Option<Arc<Member>> {
        self.members.lock().values().next().cloned()
    }

    /// The credentials of its oldest thread, or of its first if all have ended.
    pub fn credentials(&self) -> Option<Arc<Credentials>> {
        let last = || self.remains.lock().as_ref().map(|remains| remains.credentials.clone());
        self.first_member().map(|first| first.credentials()).or_else(last)
    }

    fn real_user(&self) -> u32 {
        self.away_as.get().copied().or_else(|| Some(self.credentials()?.user.real)).unwrap_or(0)
    }

    /// Its name, as `ps` shows it.
    pub fn name(&self) -> String {
        member::name_text(&self.name.lock())
    }
}
