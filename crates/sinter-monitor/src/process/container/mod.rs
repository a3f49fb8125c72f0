//! Fused containers: the rules that their processes share, and pausing and ending them together. A monitor that is
//! inside one container needs only [`enclosure`].
//!
//! No other lock is taken under `OPEN`.

pub mod enclosure;
mod seccomp;

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use linux_raw_sys::general::{O_ACCMODE, O_PATH, O_RDONLY, O_WRONLY};
pub use seccomp::Filter;
use sinter_control::container::{DeviceRule, Policy};
use sinter_machine::sys::io::{self, At};
use sinter_machine::{HostFd, Lock, Once};

use super::{PidNamespace, Process};
use crate::abi::errno::{EEXIST, EMFILE, EPERM, ESRCH};
use crate::abi::{Events, Pid, Result};
use crate::file::OpenFile;
use crate::fs::{self, HostFile};
use crate::identity::{self, Namespaces};
use crate::sched::{self, Thread};
use crate::signal::{SigInfo, Signal};
use crate::wait::{self, Until, WaitQueue};

/// How often an order looks whether the tasks have obeyed.
const POLL_NS: u64 = 1_000_000;

static OPEN: Lock<Vec<Arc<Container>>> = Lock::new(Vec::new());

/// One container of the pod.
pub struct Container {
    id: String,
    /// The pid namespace of its pid namespace, which other containers may share.
    pub pid_namespace: Arc<PidNamespace>,
    /// That namespace's inode, and a descriptor that keeps the number from being reused.
    namespace_file: (u64, HostFd),
    /// Its other namespaces.
    pub namespaces: Namespaces,
    /// Its seccomp profile.
    filter: Option<Filter>,
    devices: Vec<DeviceRule>,
    /// The `cgroup.procs` files that its own spaces join.
    cgroups: Vec<HostFd>,
    /// The pid of its first process.
    first: Once<Pid>,
    paused: AtomicBool,
    resumed: WaitQueue,
}

fn inodes(files: &[HostFd; 4]) -> Result<[u64; 4]> {
    let [pid, ipc, uts, cgroup] = files.each_ref().map(|file| fs::stat(file).map(|stat| stat.inode));
    Ok([pid?, ipc?, uts?, cgroup?])
}

/// Moves the calling worker's space into the cgroup of this `cgroup.procs`.
pub fn join_cgroup(members: &HostFd) -> Result<()> {
    let joined = sched::host_call(|| identity::assume_pod().and_then(|()| io::write(members, b"0", At::default())));
    joined.map(drop).map_err(|errno| errno.because("its space cannot join its cgroup"))
}

/// Looks until `is_done`.
fn await_that(thread: &Thread, mut is_done: impl FnMut() -> bool) {
    while !is_done() {
        // Nothing interrupts the thread of a connection, so this only ever times out.
        let _ = wait::block(thread, Until::timeout(Some(POLL_NS)));
    }
}

impl Container {
    /// Makes a container known. `descriptors` came beside the order.
    pub fn open(id: String, policy: Policy, descriptors: Vec<HostFd>) -> Result<()> {
        let mut descriptors = descriptors.into_iter();
        let mut four = || <[HostFd; 4]>::try_from(descriptors.by_ref().take(4).collect::<Vec<_>>()).map_err(|_| EMFILE);
        let (own, of_pod) = (four()?, four()?);
        let ([pids, others @ ..], [pod_pids, pod_others @ ..]) = (inodes(&own)?, inodes(&of_pod)?);
        let ([pid_namespace, own @ ..], [_, of_pod @ ..]) = (own, of_pod);
        let sharer =
            OPEN.lock().iter().find(|other| other.namespace_file.0 == pids).map(|other| other.pid_namespace.clone());
        let container = Arc::new(Self {
            pid_namespace: sharer
                .unwrap_or_else(|| if pids == pod_pids { PidNamespace::of_pod() } else { PidNamespace::nested() }),
            id,
            namespace_file: (pids, pid_namespace),
            namespaces: if others == pod_others { Namespaces::default() } else { Namespaces::new(own, of_pod) },
            filter: policy.seccomp.map(Filter::new),
            devices: policy.devices,
            cgroups: descriptors.collect(),
            first: Once::new(),
            paused: AtomicBool::new(false),
            resumed: WaitQueue::new(),
        });
        let mut open = OPEN.lock();
        let is_new = open.iter().all(|other| other.id != container.id);
        is_new.then(|| open.push(container.clone())).ok_or(EEXIST)
    }

    /// The open container with this id.
    pub fn find(id: &str) -> Result<Arc<Self>> {
        let found = OPEN.lock().iter().find(|container| container.id == id).cloned();
        found.ok_or_else(|| ESRCH.because("the pod has no such container"))
    }

    /// Takes note of a process that the runtime starts in it.
    pub fn admit(&self, pid: Pid) {
        self.first.get_or_init(|| pid);
    }

    fn processes(&self) -> impl Iterator<Item = Arc<Process>> {
        let is_own = |process: &Arc<Process>| process.container().is_some_and(|own| core::ptr::eq(own, self));
        self.pid_namespace.processes().into_iter().filter(is_own)
    }

    /// Keeps its tasks out of guest code, and returns when none of them runs.
    pub fn pause(&self, thread: &Thread) {
        self.paused.store(true, SeqCst);
        await_that(thread, || {
            let members = self.processes().flat_map(|process| process.members());
            let running: Vec<_> = members.filter(|member| !member.thread.is_parked()).collect();
            running.iter().for_each(|member| member.thread.interrupt());
            running.is_empty() || !self.is_paused()
        });
    }

    /// Lets its tasks go on.
    pub fn resume(&self) {
        self.paused.store(false, SeqCst);
        self.resumed.wake_all();
    }

    /// Whether its tasks must [wait](Self::await_resumption) before they return to guest code.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused.load(SeqCst)
    }

    /// Waits until it is resumed, or the thread is killed.
    #[cold]
    pub fn await_resumption(&self, thread: &Arc<Thread>) {
        let _ = self.resumed.wait(thread, Events::IN, Until::Killed, || (!self.is_paused()).then_some(()));
    }

    /// Sends SIGSTOP to its first process, or to all.
    pub fn stop(&self, all: bool) {
        let chosen = self.processes().filter(|process| all || self.first.get() == Some(&process.pid));
        chosen.for_each(|process| process.notify(SigInfo::user(Signal::SIGSTOP, 0, 0)));
    }

    /// Forgets it, kills its processes and waits for them.
    pub fn close(&self, thread: &Thread) {
        OPEN.lock().retain(|other| !core::ptr::eq(&**other, self));
        await_that(thread, || {
            let alive: Vec<_> = self.processes().filter(|process| !process.has_ended()).collect();
            alive.iter().for_each(|process| process.notify(SigInfo::kernel(Signal::SIGKILL)));
            alive.is_empty()
        });
    }

    /// Moves the calling worker's space into the container's cgroups, if it is to have spaces of its own.
    pub(super) fn claim_space(&self) -> Result<()> {
        self.cgroups.iter().try_for_each(join_cgroup)
    }

    /// Applies the device rules to a file that has just been opened with `flags`.
    pub fn check_device(&self, file: &OpenFile, flags: u32) -> Result<()> {
        let host = file.downcast::<HostFile>().filter(|_| flags & O_PATH == 0);
        let Some((block, (major, minor))) = host.map(HostFile::device).transpose()?.flatten() else { return Ok(()) };
        let matches = |rule: &&DeviceRule| {
            rule.block.is_none_or(|it| it == block)
                && rule.major.is_none_or(|it| it == major)
                && rule.minor.is_none_or(|it| it == minor)
        };
        let allows =
            |kind: usize| self.devices.iter().filter(matches).rfind(|it| it.access[kind]).is_some_and(|it| it.allow);
        let allowed = (flags & O_ACCMODE == O_WRONLY || allows(0)) && (flags & O_ACCMODE == O_RDONLY || allows(1));
        allowed.then_some(()).ok_or_else(|| EPERM.because("the container may not use this device"))
    }
}

impl Process {
    /// Its container.
    #[inline]
    pub fn container(&self) -> Option<&Container> {
        self.lineage.container.as_deref()
    }

    /// Its container's seccomp profile.
    pub fn filter(&self) -> Option<&Filter> {
        self.container().map_or(enclosure::filter(), |container| container.filter.as_ref())
    }

    /// Its `SECCOMP_MODE_*`.
    pub fn seccomp_mode(&self) -> usize {
        if self.filter().is_some() { 2 } else { 0 }
    }
}
