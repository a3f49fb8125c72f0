//! Keeps a process and its stand-in alike, for those who use its pid from outside the pod.
//!
//! `prlimit`, `renice`, `chrt`, `taskset`, `choom` and SIGSTOP act on the stand-in, and Linux tells nobody of them. So the
//! monitor remembers what the stand-in had, and *pulls* whatever has changed since into the process. It does that when a
//! guest asks for such a setting, and once in each [epoch](epoch) in which the process runs. It *pushes* the process's own
//! changes to the stand-in as they are made.
//!
//! Lock order: a process's mirror, its family's adjustment, any process's `oom`; a process's mirror, the turn to
//! change the workers' nice value. All are held across waits.

mod epoch;
mod host;
mod nice;
mod stop;

use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use linux_raw_sys::general::{RLIMIT_AS, RLIMIT_CPU, RLIMIT_DATA, RLIMIT_FSIZE, RLIMIT_NOFILE};
use sinter_control::spawn::LIMITS;
use sinter_control::standin::{Request, Setting};

pub use self::epoch::Epoch;
pub(super) use self::host::limit as host_limit;
use super::{Named, Policy, Process};
use crate::abi::errno::ESRCH;
use crate::abi::{Pid, Result};
use crate::identity::Limit;
use crate::sched::{self, CpuMask};
use crate::space;
use crate::wait::Mutex;

/// Nobody outside has found a process that is younger than this, so the first calls of a new program pull nothing.
const UNNOTICED_NS: u64 = 2_000_000;

/// The least that a stand-in is given of each limit on which its own work depends.
const FLOORS: [(u32, u64); 4] =
    [(RLIMIT_NOFILE, 16), (RLIMIT_AS, 256 << 20), (RLIMIT_DATA, 256 << 20), (RLIMIT_FSIZE, 4 << 10)];

/// One setting, when the two sides were last compared. They differ where the stand-in could not follow.
#[derive(Clone, Copy)]
struct Pair<T> {
    standin: T,
    guest: T,
}

impl<T: Copy + PartialEq> Pair<T> {
    fn alike(value: T) -> Self {
        Self { standin: value, guest: value }
    }

    /// If the stand-in has changed, has `adopt` change the guest, given the stand-in's old value.
    fn pull(&mut self, standin: T, adopt: impl FnOnce(T) -> T) {
        if standin != self.standin {
            *self = Self { standin, guest: adopt(self.standin) };
        }
    }

    /// If the guest has changed, has `show` change the stand-in.
    fn push(&mut self, guest: T, show: impl FnOnce() -> Result<T>) {
        if guest != self.guest {
            *self = Self { guest, standin: show().unwrap_or(self.standin) };
        }
    }
}

#[derive(Clone)]
struct Settings {
    limits: [Pair<Limit>; LIMITS],
    policy: Pair<Policy>,
    cpus: Pair<CpuMask>,
}

/// Stand-ins that descend from one root share their memory, and so Linux gives them one `oom_score_adj`. They show the
/// root's, and a write to any of them changes all their guests.
struct Family {
    adjustment: Mutex<Pair<i32>>,
    pulled_in: AtomicU64,
}

pub(super) struct Mirror {
    /// Absent if the host does not show the stand-in. A push holds this while it waits for the stand-in, so the pulls that
    /// `/proc` makes do not wait for it.
    settings: Mutex<Option<Settings>>,
    family: Arc<Family>,
    /// The stand-in's pid as the monitor's own namespace has it, or 0 until that is known.
    host_pid: AtomicI32,
    /// Whether a thread is on its way to look for a stop.
    is_look_due: AtomicBool,
    /// The epoch of its last pull, or else of its birth.
    pulled_in: AtomicU64,
}

impl Mirror {
    /// That of a new process, whose stand-in is a copy of its parent's.
    pub(super) fn inherited(parent: Option<&Process>, host_pid: Option<Pid>) -> Self {
        let new_family = || {
            let adjustment = Mutex::new(Pair::alike(space::pod_oom_adjustment()));
            Arc::new(Family { adjustment, pulled_in: AtomicU64::new(0) })
        };
        Self {
            settings: Mutex::new(parent.and_then(|parent| parent.mirror.settings.lock().clone())),
            family: parent.map_or_else(new_family, |parent| parent.mirror.family.clone()),
            is_look_due: AtomicBool::new(false),
            host_pid: AtomicI32::new(host_pid.unwrap_or(0)),
            pulled_in: AtomicU64::new(epoch::current()),
        }
    }
}

impl Process {
    /// Starts to mirror a program that comes from outside. It has brought its limits, and takes the rest from its
    /// stand-in. Its first thread calls this.
    pub fn start_mirror(&self) {
        let (Ok(pid), Some(leader)) = (self.host_pid(), self.leader()) else { return };
        let (Ok(limits), Ok((cpus, _))) = (host::limits(pid), sched::affinity(&leader.thread)) else { return };
        let (policy, cpus) = (Pair::alike(leader.policy()), Pair::alike(cpus));
        *self.mirror.settings.lock() = Some(Settings { limits: limits.map(Pair::alike), policy, cpus });
        if let Ok(adjustment) = space::host_oom_adjustment(pid) {
            *self.mirror.family.adjustment.lock() = Pair::alike(adjustment);
            self.start_oom_at(adjustment);
        }
        self.pull_scheduling_of(pid);
        self.push_scheduling();
    }

    /// Shows a change of policy that one of its tasks has had from inside the pod.
    pub(super) fn push_scheduling(&self) {
        nice::follow_tasks(false);
        self.push();
    }

    /// Goes on mirroring a process that has come from another domain, where it was like its stand-in.
    pub(super) fn continue_mirror(&self) {
        nice::follow_tasks(false);
        let Some(leader) = self.leader() else { return };
        let (Ok(shown), Ok((cpus, _))) = (host::limits(self.pid), sched::affinity(&leader.thread)) else { return };
        let limit =
            |index: usize| Pair { standin: shown[index], guest: self.limits.get(index as u32).unwrap_or(shown[index]) };
        let policy = Pair { standin: host::policy(self.pid).unwrap_or(leader.policy()), guest: leader.policy() };
        *self.mirror.settings.lock() =
            Some(Settings { limits: core::array::from_fn(limit), policy, cpus: Pair::alike(cpus) });
        if let Ok(adjustment) = space::host_oom_adjustment(self.pid) {
            *self.mirror.family.adjustment.lock() = Pair::alike(adjustment);
        }
    }

    fn host_pid(&self) -> Result<Pid> {
        if self.mirror.host_pid.load(Relaxed) == 0 {
            self.mirror.host_pid.store(host::identify(&self.standin)?, Relaxed);
        }
        Ok(self.mirror.host_pid.load(Relaxed))
    }

    /// The stand-in's host pid, if anybody outside may have changed that.
    fn exposed_pid(&self) -> Option<Pid> {
        (self.is_root || sched::now() > self.started_at + UNNOTICED_NS).then(|| self.host_pid().ok())?
    }

    /// Changes one of its limits. Nobody's right to is checked.
    pub fn set_limit(&self, resource: u32, limit: Limit) {
        self.limits.set(resource, limit);
        if resource == RLIMIT_CPU {
            self.watch_cpu_limit();
        }
    }

    /// Takes each half of a limit that has changed. The other half may be a floor, and not the guest's.
    fn adopt_limit(&self, resource: u32, pair: &mut Pair<Limit>, new: Limit) {
        pair.pull(new, |old| {
            let own = self.limits.get(resource).unwrap_or(new);
            let hard = if new.hard == old.hard { own.hard } else { new.hard };
            let limit = Limit { soft: hard.min(if new.soft == old.soft { own.soft } else { new.soft }), hard };
            self.set_limit(resource, limit);
            limit
        });
    }

    /// Takes a change of one limit from outside.
    pub fn pull_limit(&self, resource: u32) {
        let Some(pid) = self.exposed_pid() else { return };
        let mut settings = self.mirror.settings.lock();
        if let Some(pair) = settings.as_mut().and_then(|settings| settings.limits.get_mut(resource as usize))
            && let Ok(limit) = host::limit(pid, resource)
        {
            self.adopt_limit(resource, pair, limit);
        }
    }

    /// Takes a change of the first thread's policy or CPUs from outside.
    pub fn pull_scheduling(&self) {
        self.exposed_pid().into_iter().for_each(|pid| self.pull_scheduling_of(pid));
    }

    fn pull_scheduling_of(&self, pid: Pid) {
        let Some(mut settings) = self.mirror.settings.try_lock() else { return };
        let (Some(settings), Some(leader)) = (&mut *settings, self.leader()) else { return };
        if let Some(policy) = host::policy(pid) {
            settings.policy.pull(policy, |_| {
                // What a program starts with, before it has memory, is not an operator's change.
                Named::Living(leader.clone()).set_policy(policy);
                nice::follow_tasks(leader.resources().memory.is_admitted());
                policy
            });
        }
        if let Ok(cpus) = sinter_machine::sys::process::affinity_of(pid) {
            settings.cpus.pull(cpus, |_| {
                // A mask with none of the pod's CPUs leaves the thread where it is.
                let _ = sched::set_affinity(&leader.thread, cpus);
                sched::affinity(&leader.thread).map_or(cpus, |(own, _)| own)
            });
        }
    }

    /// Takes a change of `oom_score_adj` from outside.
    pub fn pull_oom_adjustment(&self) {
        let Ok(pid) = self.host_pid() else { return };
        let mut pair = self.mirror.family.adjustment.lock();
        let Ok(adjustment) = space::host_oom_adjustment(pid) else { return };
        pair.pull(adjustment, |_| {
            let kin = self.pid_namespace.processes().into_iter();
            // The host has allowed the stand-in this value. A space that it does not allow it keeps its own.
            kin.filter(|other| Arc::ptr_eq(&other.mirror.family, &self.mirror.family))
                .for_each(|other| _ = other.set_oom_adjustment_of_family(adjustment));
            adjustment
        });
    }

    /// Takes every change from outside but that of `oom_score_adj`.
    pub fn pull(&self) {
        let Some(pid) = self.exposed_pid() else { return };
        if let Some(Some(settings)) = self.mirror.settings.try_lock().as_deref_mut()
            && let Ok(limits) = host::limits(pid)
        {
            let each = (0..).zip(&mut settings.limits).zip(limits);
            each.for_each(|((resource, pair), limit)| self.adopt_limit(resource, pair, limit));
        }
        self.pull_scheduling_of(pid);
        self.pull_state(pid);
    }

    /// Shows the process's own changes on its stand-in. That of a stopped process is left to sleep, and follows later.
    pub fn push(&self) {
        let Some(thread) = sched::with_current(|own| own.cloned()).filter(|_| !self.signals.is_stopped()) else {
            return;
        };
        let Some(settings) = &mut *self.mirror.settings.lock() else { return };
        let show = |setting: Setting| {
            // A stand-in that is stopped is woken for a request only if the monitor knows.
            self.pull_state(self.host_pid()?);
            self.standin.call(&thread, Request::Show(setting), &[])
        };
        for (resource, pair) in (0..).zip(&mut settings.limits) {
            let Some(limit) = self.limits.get(resource) else { break };
            pair.push(limit, || {
                let floor = FLOORS.iter().find(|(own, _)| *own == resource).map_or(0, |(_, floor)| *floor);
                let (soft, hard) = (limit.soft.max(floor), limit.hard.max(floor));
                show(Setting::Limit { resource, soft, hard }).map(|_| Limit { soft, hard })
            });
        }
        let Some(leader) = self.leader() else { return };
        let policy @ Policy { kind, priority, nice, resets_on_fork } = leader.policy();
        settings.policy.push(policy, || {
            // Either may be refused alone.
            let _ = [Setting::Nice(nice), Setting::Policy { kind, priority, resets_on_fork }].map(&show);
            host::policy(self.host_pid()?).ok_or(ESRCH)
        });
        if let Ok((cpus, used)) = sched::affinity(&leader.thread) {
            settings.cpus.push(cpus, || show(Setting::Cpus(&cpus[..used])).map(|_| cpus));
        }
    }

    /// Shows its `oom_score_adj` on its family's stand-ins, if it is their root.
    pub fn push_oom_adjustment(&self) {
        if self.is_root {
            let (mut pair, adjustment) = (self.mirror.family.adjustment.lock(), self.oom_adjustment());
            pair.push(adjustment, || space::set_host_oom_adjustment(self.host_pid()?, adjustment).map(|()| adjustment));
        }
    }
}
