//! Moving a process to a monitor of its own, when this one cannot keep it within its rights. `docs/domains.md` tells the whole.
//!
//! | File | Holds |
//! | --- | --- |
//! | this one | When a process moves |
//! | `freeze` | Stopping its threads between two syscalls, and what describes each |
//! | `departure`, `arrival` | The move, as the old monitor and the new one make it |
//! | `parcel` | What goes from the one to the other |
//! | `transfer` | Its descriptors |
//! | `events` | Epoll instances, signalfds and pidfds as the kernel's |
//! | `aim` | Signals for a thread in another domain |
//! | `native` | Leaving for plain Linux at an exec |
//! | `resume` | Leaving for it in the middle of a program |
//! | `relation` | A parent and its child in different domains |
//! | `orphans` | An orphan and its subreaper in different domains |
//!
//! Lock order: a pid namespace's tree, then a relation's unsent message.

mod aim;
mod arrival;
mod departure;
mod events;
mod freeze;
mod native;
mod orphans;
mod parcel;
mod relation;
mod resume;
mod transfer;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use linux_raw_sys::general::CAP_SYS_PTRACE;
use sinter_control::pod::{Answer, Native, Question, Separation};
use sinter_machine::sys::identity as host;
use sinter_machine::{HostFd, Once, strict};

pub use self::aim::find_thread;
pub use self::arrival::{Arrival, Hooks};
pub use self::events::{export_event_file, import_event_file};
pub(super) use self::freeze::Freeze;
pub use self::freeze::Frozen;
pub use self::native::{has_way_out, name_native};
pub(super) use self::relation::Relation;
pub use self::resume::{Children, Resumption, on_tracer};
pub use self::transfer::open_in_proc;
use super::{PidNamespace, Process, Task};
use crate::abi::errno::{EPERM, ERESTARTNOINTR};
use crate::abi::{Events, Pid, Result};
use crate::identity::{Credentials, Reach};
use crate::sched::Thread;
use crate::space;

/// The rest of the pod, as a monitor reaches it.
pub trait Others: Send + Sync {
    /// Makes a new monitor part of the pod, given the other end of its pod socket, its host pid, why it was made, and the
    /// users that its processes can be.
    fn register(&self, socket: HostFd, host_pid: Pid, why: Separation, users: Option<Vec<u32>>) -> Result<()>;

    /// Tells the pod of a process that leaves for plain Linux.
    fn note_native(&self, native: Native);

    /// What the other domains say. One that does not answer in time is left out.
    fn ask(&self, thread: &Arc<Thread>, question: Question) -> Answer;
}

/// This monitor as a domain.
struct Domain {
    reach: Reach,
    /// Whether its guests are hidden from other processes of their user.
    is_private: AtomicBool,
    /// Whether the pod's first monitor could trace any process on Linux.
    may_be_traced: bool,
    is_first: bool,
    /// Whether its stand-ins can execute no program.
    is_sealed: bool,
    others: Box<dyn Others>,
}

/// Absent if no process can move.
static DOMAIN: Once<Domain> = Once::new();
static IS_SPLIT: AtomicBool = AtomicBool::new(false);
/// Whether this monitor was made for one process, and has known no other program.
static IS_SOLITARY: AtomicBool = AtomicBool::new(false);
/// How many processes still need this monitor, zombies among them.
static RESIDENTS: AtomicUsize = AtomicUsize::new(0);

/// Lets the pod's first monitor move processes. Call it before any worker has taken on a guest's rights. If it
/// `is_sealed`, as in a container, no program can leave for plain Linux.
pub fn enable(others: Box<dyn Others>, is_sealed: bool) -> Result<()> {
    let reach = Reach::of_host()?;
    let may_be_traced = may_trace(&reach);
    DOMAIN.get_or_init(|| Domain {
        reach,
        is_private: AtomicBool::new(false),
        may_be_traced,
        is_sealed,
        is_first: true,
        others,
    });
    Ok(())
}

/// Whether this monitor has all the rights of `credentials`.
pub fn can_give(credentials: &Credentials) -> bool {
    DOMAIN.get().is_some_and(|Domain { reach, .. }| {
        reach.covers(&reach.of_task(credentials)) && credentials.capabilities.permitted & !reach.capabilities() == 0
    })
}

/// Whether the pod has ever had several domains, so that its processes may look like outsiders.
pub fn is_split() -> bool {
    IS_SPLIT.load(SeqCst)
}

/// Whether processes can move to other domains.
pub fn is_enabled() -> bool {
    DOMAIN.get().is_some()
}

/// Whether this monitor is not the pod's first.
pub(super) fn is_later() -> bool {
    DOMAIN.get().is_some_and(|domain| !domain.is_first)
}

/// What the pod's other domains say, if it has any.
pub fn ask(thread: &Arc<Thread>, question: Question) -> Answer {
    DOMAIN.get().filter(|_| is_split()).map(|domain| domain.others.ask(thread, question)).unwrap_or_default()
}

/// Whether no process needs this monitor. [`PidNamespace::departures`] is woken when that comes to be.
pub fn is_deserted() -> bool {
    RESIDENTS.load(SeqCst) == 0
}

/// Whether the pod's first monitor may be shown the calls and the traffic of this one's guests.
pub fn may_be_watched() -> bool {
    DOMAIN.get().is_none_or(|domain| domain.may_be_traced || !domain.is_private.load(SeqCst))
}

pub(super) fn count_resident() {
    if RESIDENTS.fetch_add(1, SeqCst) != 0 {
        IS_SOLITARY.store(false, SeqCst);
    }
}

pub(super) fn discount_resident() {
    RESIDENTS.fetch_sub(1, SeqCst);
    PidNamespace::departures().wake(Events::READABLE);
}

fn may_trace(reach: &Reach) -> bool {
    reach.capabilities() >> CAP_SYS_PTRACE & 1 != 0
}

/// What a process's monitor should be.
struct Need {
    /// Those of the thread that can reach most.
    credentials: Arc<Credentials>,
    is_private: bool,
    why: Separation,
}

impl Process {
    /// Whether it runs in another domain, and is known here only as a child to wait for.
    #[inline]
    pub fn is_away(&self) -> bool {
        self.away_as.get().is_some()
    }

    /// `None` if this monitor is what it should be.
    fn need(&self, domain: &Domain, leaves_strict: bool) -> Result<Option<Need>> {
        // Strict isolation keeps the pod's guests apart, but not outsiders from the monitor's memory.
        let is_exposed =
            !self.dumpable.load(Relaxed) && !may_trace(&domain.reach) && crate::net::bypass::get().is_none();
        if strict::is_enabled() && !leaves_strict && !is_exposed {
            return Ok(None);
        }
        let threads = self.members().into_iter().map(|member| member.credentials());
        let mut threads: Vec<_> = threads.collect();
        threads.dedup_by(|one, other| one == other);
        let reaches: Vec<_> = threads.iter().map(|credentials| domain.reach.of_task(credentials)).collect();
        let widest = reaches.iter().position(|reach| reaches.iter().all(|other| reach.covers(other)));
        let widest = widest.or(reaches.iter().position(|reach| *reach == domain.reach));
        let widest = widest.ok_or_else(|| EPERM.because("the process's threads have given up different rights"))?;
        // A change of user makes a process undumpable too, which hides nothing from neighbours that may trace any.
        let is_private =
            !self.dumpable.load(Relaxed) && (self.wants_privacy.load(Relaxed) || !may_trace(&reaches[widest]));
        let why = match reaches[widest] == domain.reach {
            _ if leaves_strict => Separation::Code,
            false => Separation::Rights,
            true if is_private == domain.is_private.load(SeqCst) => return Ok(None),
            true if is_private => Separation::Undumpable,
            true => Separation::Dumpable,
        };
        Ok(Some(Need { credentials: threads.swap_remove(widest), is_private, why }))
    }
}

impl Task {
    /// Moves the process to a new domain if it no longer belongs in this one. There the present call returns `result`, and
    /// here the task is killed. After a failure the process is as it was, and the caller must take its change back.
    pub fn follow_rights(&mut self, result: u64) -> Result<()> {
        if self.process.is_away() {
            return Ok(());
        }
        self.watch_system_files()?;
        // The child of a `vfork` has all of its parent's memory, on Linux too, until its exec.
        let Some(domain) = DOMAIN.get().filter(|_| self.vfork.is_none()) else { return Ok(()) };
        let Some(need) = self.process.need(domain, false)? else { return Ok(()) };
        if need.why != Separation::Rights && IS_SOLITARY.load(SeqCst) && !space::has_standby() {
            host::set_dumpable(self.process.dumpable.load(Relaxed))?;
            domain.is_private.store(need.is_private, SeqCst);
            return Ok(());
        }
        self.depart(domain, false, Ok(result)).map(drop)
    }

    /// Strict isolation runs root's files in place only while nobody can change them who lacks any of the monitor's rights.
    fn watch_system_files(&self) -> Result<()> {
        let is_threat = || self.process.container().is_some() || self.caller.credentials.is_lesser_root();
        if strict::is_enabled() && is_threat() { self.memory.distrust_files() } else { Ok(()) }
    }

    /// For a syscall that strict isolation would refuse: moves the process to a domain without it, where the call is made
    /// again. `Ok` means that the process has to stay.
    pub fn leave_strict_for_call(&mut self) -> Result<()> {
        if self.leave_strict(Err(ERESTARTNOINTR))? { Err(ERESTARTNOINTR) } else { Ok(()) }
    }

    /// The same for an instruction that it cannot run. False if the process has to stay.
    pub fn leave_strict_for_instruction(&mut self) -> Result<bool> {
        self.leave_strict(Ok(self.context.rax))
    }

    fn leave_strict(&mut self, outcome: Result<u64>) -> Result<bool> {
        let domain = DOMAIN.get().filter(|_| strict::is_enabled() && self.vfork.is_none());
        domain.map_or(Ok(false), |domain| self.depart(domain, true, outcome))
    }

    /// [`Task::follow_rights`] for a program that is about to start. If it cannot move, it is killed.
    pub fn settle_in_domain(&mut self) {
        if let Err(errno) = self.follow_rights(0) {
            let (name, pid, why) = (self.process.name(), self.process.pid, errno.take_reason().unwrap_or_default());
            crate::host::notice(alloc::format!("{name} (pid {pid}) cannot have a domain of its own: {errno:?} {why}"));
            self.process.signals.end(crate::signal::Signal::SIGKILL.number());
        }
    }

    /// Notes an exec. The monitor may still hold bytes of the program before.
    pub(super) fn note_exec_in_domain(&self) {
        self.process.wants_privacy.store(false, Relaxed);
        IS_SOLITARY.store(false, SeqCst);
    }

    /// `PR_SET_DUMPABLE`.
    pub fn set_dumpable(&mut self, is_dumpable: bool) -> Result<()> {
        let process = self.process.clone();
        let old = [process.dumpable.swap(is_dumpable, Relaxed), process.wants_privacy.swap(!is_dumpable, Relaxed)];
        self.follow_rights(0).inspect_err(|_| {
            process.dumpable.store(old[0], Relaxed);
            process.wants_privacy.store(old[1], Relaxed);
        })
    }

    /// Replaces the task's credentials, in a call that returns `result`.
    pub fn change_credentials(&mut self, new: Credentials, result: u64) -> Result<()> {
        let (process, old) = (self.process.clone(), self.caller.credentials.clone());
        let (dumpable, signal) = (process.dumpable.load(Relaxed), process.parent_death_signal.load(Relaxed));
        self.set_credentials(new);
        self.follow_rights(result).inspect_err(|_| {
            self.set_credentials((*old).clone());
            process.dumpable.store(dumpable, Relaxed);
            process.parent_death_signal.store(signal, Relaxed);
        })
    }
}
