//! Making tasks: threads, children, and the programs that are started from outside.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32};

use linux_raw_sys::general::{
    CLONE_CHILD_CLEARTID, CLONE_CHILD_SETTID, CLONE_CLEAR_SIGHAND, CLONE_FILES, CLONE_FS, CLONE_PARENT,
    CLONE_PARENT_SETTID, CLONE_SETTLS, CLONE_THREAD, CLONE_VFORK, CLONE_VM,
};
use sinter_control::spawn::Ids;
use sinter_control::standin::Request;
use sinter_machine::Lock;
use sinter_machine::context::Snapshot;

use super::exit::INIT;
use super::member::DEFAULT_TIMER_SLACK_NS;
use super::mirror::Mirror;
use super::oom::Oom;
use super::quota::TASKS;
use super::{Lineage, Member, PidNamespace, Policy, Process, Resources, Service, Task};
use crate::abi::errno::{EINVAL, EPERM};
use crate::abi::{Address, Pid, Result};
use crate::file::Descriptors;
use crate::fs::Directories;
use crate::futex::Waiter;
use crate::host::StandIn;
use crate::identity::{Caller, Credentials, Limits};
use crate::sched::{self, Thread};
use crate::signal::frame::Frames;
use crate::signal::{ProcessSignals, SigSet, Signal, ThreadSignals};
use crate::space::{self, Residence};
use crate::wait::{self, Mutex, Until, WaitQueue};

/// The arguments of `clone`, with its flags checked.
#[derive(Clone, Copy, Default)]
pub struct CloneRequest {
    /// The `CLONE_*` flags.
    pub flags: u64,
    /// What the parent gets when the child ends.
    pub exit_signal: Option<Signal>,
    /// The new stack pointer, or 0 for the caller's.
    pub stack: usize,
    /// For `CLONE_PARENT_SETTID`.
    pub parent_tid: Address,
    /// For `CLONE_CHILD_SETTID` and `CLONE_CHILD_CLEARTID`.
    pub child_tid: Address,
    /// For `CLONE_SETTLS`.
    pub tls: usize,
}

impl CloneRequest {
    /// Whether it has a flag.
    pub fn has(&self, flag: impl Into<u64>) -> bool {
        self.flags & flag.into() != 0
    }
}

/// Releases a parent that waits in `vfork` when it is dropped.
pub(super) struct Vfork(Arc<AtomicBool>, Arc<Thread>);

impl Drop for Vfork {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
        self.1.wake();
    }
}

/// All that a process is made from.
pub struct Origin {
    /// Its stand-in's ids.
    pub ids: Ids,
    /// Its pid namespace.
    pub pid_namespace: Arc<PidNamespace>,
    /// Its stand-in.
    pub standin: Arc<StandIn>,
    /// What it shares with its descendants.
    pub lineage: Arc<Lineage>,
    /// Its signal actions.
    pub signals: Arc<ProcessSignals>,
    /// Its limits.
    pub limits: Limits,
}

/// All that a task is made from, in a form that can be sent to its fiber.
pub(super) struct Seed {
    pub(super) snapshot: Snapshot,
    pub(super) credentials: Arc<Credentials>,
    pub(super) files: Arc<Descriptors>,
    pub(super) directories: Arc<Directories>,
    pub(super) residence: Arc<Residence>,
    pub(super) frames: Frames,
    pub(super) clear_tid: Address,
    pub(super) vfork: Option<Vfork>,
    pub(super) main: fn(&mut Task),
}

impl Process {
    fn new(origin: Origin, parent: Option<&Self>) -> Arc<Self> {
        Self::with_start(origin, parent, (parent.is_none(), sched::now()))
    }

    pub(super) fn with_start(origin: Origin, parent: Option<&Self>, (is_root, started_at): (bool, u64)) -> Arc<Self> {
        let Origin { ids, pid_namespace, standin, lineage, signals, limits } = origin;
        if ids.pid == INIT {
            signals.shield();
        }
        let mirror = Mirror::inherited(parent, (!pid_namespace.is_nested).then_some(ids.pid));
        Arc::new_cyclic(|this| Self {
            pid: ids.pid,
            pid_namespace,
            standin,
            is_root,
            lineage,
            signals,
            limits: Arc::new(limits),
            started_at,
            image: Lock::new(parent.map_or_else(Arc::default, |parent| parent.image.lock().clone())),
            scatters: AtomicBool::new(parent.is_none_or(|parent| parent.scatters.load(Relaxed))),
            dumpable: AtomicBool::new(parent.is_none_or(|parent| parent.dumpable.load(Relaxed))),
            wants_privacy: AtomicBool::new(parent.is_some_and(|parent| parent.wants_privacy.load(Relaxed))),
            core_filter: Lock::new(parent.and_then(|parent| *parent.core_filter.lock())),
            is_subreaper: AtomicBool::new(false),
            reaper_elsewhere: AtomicI32::new(0),
            parent_death_signal: AtomicI32::new(0),
            ended: WaitQueue::new(),
            changes: WaitQueue::new(),
            reports: WaitQueue::new(),
            parent: AtomicI32::new(ids.parent),
            group: AtomicI32::new(ids.group),
            session: AtomicI32::new(ids.session),
            has_called_exec: AtomicBool::new(false),
            remains: Lock::default(),
            members: Lock::default(),
            name: Lock::default(),
            usage: Lock::default(),
            timers: Lock::new(Some(Default::default())),
            mirror,
            oom: Mutex::new(Oom::inherited(parent)),
            aims: Lock::default(),
            freeze: Lock::default(),
            crashed: Lock::default(),
            aio: Default::default(),
            has_used_ring: AtomicBool::new(false),
            creator: Default::default(),
            away_as: Default::default(),
            this: this.clone(),
        })
    }

    /// Makes the process, which has its first thread, visible.
    pub(super) fn plant(self: &Arc<Self>, exit_signal: Option<Signal>) {
        super::domain::count_resident();
        let _replaced = self.pid_namespace.tree.lock().insert(self.clone(), exit_signal);
        let listener: Weak<Self> = self.this.clone();
        self.standin.listen(listener);
        self.watch_cpu_limit();
    }
}

impl Seed {
    /// Makes the task a visible member of `process`, under the pid if it is the first. Only a later one can fail.
    fn enrol(
        &self,
        process: &Arc<Process>,
        thread: Arc<Thread>,
        blocked: SigSet,
        by: Option<&Task>,
    ) -> Result<Arc<Member>> {
        self.enrol_as(None, process, thread, blocked, by)
    }

    /// The same under `tid`, if the task has an id already.
    pub(super) fn enrol_as(
        &self,
        tid: Option<Pid>,
        process: &Arc<Process>,
        thread: Arc<Thread>,
        blocked: SigSet,
        by: Option<&Task>,
    ) -> Result<Arc<Member>> {
        let mut tree = process.pid_namespace.tree.lock();
        let mut members = process.members.lock();
        let tid = tid.or(members.is_empty().then_some(process.pid)).map_or_else(|| tree.free_thread_id(), Ok)?;
        let creator = by.filter(|_| tid != process.pid).map(|task| &*task.caller.thread);
        let signals = ThreadSignals::join(process.signals.clone(), thread.clone(), blocked, creator)?;
        let name = by.map(|task| task.member.name()).unwrap_or_default();
        let resources = Lock::new(Resources::new(&self.credentials, &self.files, &self.directories, &self.residence));
        let (process, tid, name) = (process.clone(), AtomicI32::new(tid), Lock::new(name));
        let (robust_list, has_left_locks) = Default::default();
        let policy = by.map_or_else(Policy::initial, |task| task.member.policy().inherited());
        by.inspect(|task| thread.inherit_affinity(&task.caller.thread));
        process.lineage.quota.iter().for_each(|quota| thread.set_quota(quota));
        let member = Arc::new(Member {
            policy: Lock::new(policy),
            process,
            thread,
            signals,
            robust_list,
            timer_slack_ns: by.map_or(DEFAULT_TIMER_SLACK_NS, |task| task.member.timer_slack_ns.load(Relaxed)).into(),
            io: Default::default(),
            has_left_locks,
            has_children: Default::default(),
            tid,
            name,
            resources,
        });
        member.set_policy(policy);
        tree.threads.insert(member.tid(), member.clone());
        members.insert(member.signals.serial, member.clone());
        TASKS.fetch_add(1, Relaxed);
        Ok(member)
    }

    /// Makes the task, on its own fiber.
    pub(super) fn sprout(self, member: Arc<Member>) -> Task {
        let Self { snapshot, credentials, files, directories, residence, frames, clear_tid, vfork, main } = self;
        let (process, memory) = (member.process.clone(), residence.memory().clone());
        memory.key().adopt();
        let (thread, signals, limits) = (member.thread.clone(), member.signals.clone(), process.limits.clone());
        Task {
            context: snapshot.into(),
            waiter: Waiter::new(thread.clone()),
            caller: Caller { thread, signals, credentials, limits, pid: process.pid, tid: member.tid() },
            files,
            file_cache: Default::default(),
            directories,
            memory,
            process,
            member,
            frames,
            fault_site: None,
            traps: Default::default(),
            saved_mask: None,
            resumed_deadline: None,
            clear_tid,
            epoch: Default::default(),
            service: Service::default(),
            inbox: None,
            exit_status: 0,
            residence: Some(residence),
            vfork,
            main,
        }
    }
}

impl Task {
    /// Makes a thread or a child, and returns its id. `made` is told of a child before it runs.
    pub fn clone_task(&mut self, request: CloneRequest, made: impl FnOnce(&Self, &Arc<Process>)) -> Result<Pid> {
        self.check_quota(request.has(CLONE_THREAD))?;
        let mut snapshot = self.context.snapshot();
        snapshot.registers().rax = 0;
        if request.stack != 0 {
            snapshot.registers().rsp = request.stack as u64;
        }
        if request.has(CLONE_SETTLS) {
            snapshot.set_fs_base(request.tls).map_err(|_| EPERM)?;
        }
        let thread = Thread::new();
        let launch = thread.prepare()?;
        let is_thread = request.has(CLONE_THREAD);
        // The host copies the memory while the stand-in makes the child's.
        let mut copy = None;
        let copy_memory = || copy = self.residence.as_ref().filter(|_| !request.has(CLONE_VM)).map(|own| own.fork());
        let process = if is_thread { self.process.clone() } else { self.new_child(request, copy_memory)? };
        let released = Arc::new(AtomicBool::new(!request.has(CLONE_VFORK)));
        let vfork = request.has(CLONE_VFORK).then(|| Vfork(released.clone(), self.caller.thread.clone()));
        let seed = self.seed(request, snapshot, vfork, copy).inspect_err(|_| {
            if !is_thread {
                process.standin.tell(Request::Exit(0));
            }
        })?;
        let member = seed.enrol(&process, thread, self.caller.signals.blocked(), Some(self))?;
        let tid = member.tid();
        if !is_thread {
            *process.name.lock() = member.name();
            process.creator.store(self.member.signals.serial, Relaxed);
            self.member.has_children.store(true, Relaxed);
            process.plant(request.exit_signal);
            made(self, &process);
            // Linux would not have made it. Whoever killed the parent's group has not seen it, and must not miss it.
            if self.caller.thread.is_killed() {
                process.signals.end(Signal::SIGKILL.number());
            }
        }
        if request.has(CLONE_PARENT_SETTID) {
            // Linux too makes the child if the word cannot be written.
            let _ = request.parent_tid.write(&tid);
        }
        let service = self.service;
        launch.start(seed.residence.space().scheduler(), move || {
            let mut task = Task { service, ..seed.sprout(member) };
            if !is_thread {
                task.renew_tenancy();
            }
            if request.has(CLONE_CHILD_SETTID) {
                let _ = request.child_tid.write(&tid);
            }
            if !request.has(CLONE_VM) && task.memory.drop_what_stays_behind().is_err() {
                task.process.signals.end(Signal::SIGKILL.number());
            }
            // The thread that forked it may have fewer rights than the others of its process.
            if !request.has(CLONE_VM) {
                task.settle_in_domain();
            }
            (task.main)(&mut task);
            task.finish();
        });
        // A parent that is killed meanwhile ends before it sees the result.
        let _ = wait::block_until(&self.caller.thread, Until::Killed, || released.load(SeqCst).then_some(()));
        Ok(tid)
    }

    fn new_child(&self, request: CloneRequest, meanwhile: impl FnOnce()) -> Result<Arc<Process>> {
        let own = &self.process;
        if request.has(CLONE_PARENT) && own.pid_namespace.tree.lock().parent_of(own.pid).is_none() {
            return Err(EINVAL.because("CLONE_PARENT needs a parent inside the pod"));
        }
        let (standin, pid) = own.standin.fork(&self.caller.thread, meanwhile)?;
        let parent = if request.has(CLONE_PARENT) { own.parent() } else { own.pid };
        let ids = Ids { pid, parent, group: own.group(), session: own.session() };
        let (pid_namespace, lineage, signals) = (own.pid_namespace.clone(), own.lineage.clone(), own.signals.inherit());
        if request.has(CLONE_CLEAR_SIGHAND) {
            signals.forget_handlers();
        }
        Ok(Process::new(
            Origin { ids, pid_namespace, standin, lineage, signals, limits: own.limits.duplicate() },
            Some(own),
        ))
    }

    fn seed(
        &mut self,
        request: CloneRequest,
        snapshot: Snapshot,
        vfork: Option<Vfork>,
        copy: Option<Result<Residence>>,
    ) -> Result<Seed> {
        let keeps_alt_stack = !request.has(CLONE_VM) || request.has(CLONE_VFORK);
        Ok(Seed {
            snapshot,
            credentials: self.caller.credentials.clone(),
            files: if request.has(CLONE_FILES) { self.files.clone() } else { Arc::new(self.files.duplicate()?) },
            directories: if request.has(CLONE_FS) {
                self.directories.clone()
            } else {
                self.directories.duplicate().into()
            },
            residence: match copy {
                Some(copy) => self.choose_copy(copy?)?,
                None => self.residence.clone().ok_or(EINVAL)?,
            },
            frames: if keeps_alt_stack { self.frames } else { Frames::default() },
            clear_tid: if request.has(CLONE_CHILD_CLEARTID) { request.child_tid } else { Address(0) },
            vfork,
            main: self.main,
        })
    }
}

/// Starts a process whose parent is outside the pod. It has no memory until `first` calls exec; then `main` runs it.
pub fn start_root(
    origin: Origin,
    (credentials, files, directories): (Credentials, Descriptors, Directories),
    blocked: SigSet,
    first: impl FnOnce(&mut Task) + Send + 'static,
    main: fn(&mut Task),
) -> Result<()> {
    let thread = Thread::new();
    let launch = thread.prepare()?;
    let process = Process::new(origin, None);
    let seed = Seed {
        snapshot: Snapshot::new(0, 0),
        credentials: Arc::new(credentials),
        files: Arc::new(files),
        directories: Arc::new(directories),
        residence: Arc::new(Residence::empty()),
        frames: Frames::default(),
        clear_tid: Address(0),
        vfork: None,
        main,
    };
    let member = seed.enrol(&process, thread, blocked, None)?;
    process.plant(None);
    launch.start(space::home().scheduler(), move || {
        let mut task = seed.sprout(member);
        task.process.start_mirror();
        first(&mut task);
        main(&mut task);
        task.finish();
    });
    Ok(())
}
