//! A move, as the new monitor makes it. No guest code runs until the monitor and the stand-in have given up their rights.

use alloc::boxed::Box;
use alloc::ffi::CString;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_control::standin::{MOST_GROUPS, Request};
use sinter_machine::HostFd;
use sinter_machine::context::Snapshot;
use sinter_machine::sys::{identity as host, path};
use zerocopy::IntoBytes;

use super::freeze::Frozen;
use super::parcel::{Body, Child, Confinement, Rest, Settings, Verdict};
use super::{DOMAIN, Domain, IS_SOLITARY, IS_SPLIT, Others, Relation, transfer};
use crate::abi::errno::{EINVAL, EMFILE};
use crate::abi::{Address, Errno, Result};
use crate::file::{Descriptors, OpenFile, Ownership, Packed};
use crate::fs::locks::HeldLocks;
use crate::fs::{self, Directories};
use crate::host::StandIn;
use crate::host::link::Link;
use crate::identity::{Credentials, Limits, Reach};
use crate::loader::Image;
use crate::process::clone::Seed;
use crate::process::{Lineage, Origin, PidNamespace, Process, Task, Usage};
use crate::sched::{Launch, Quota, Thread};
use crate::signal::{ProcessSignals, SigSet, Signal};
use crate::space::{self, Residence};
use crate::wait::Until;

/// A process that is on its way to this monitor.
pub struct Arrival {
    handover: Arc<Link>,
    credentials: Credentials,
    seals_standin: bool,
}

/// What has been built from a [`Body`].
struct Built {
    residence: Arc<Residence>,
    files: Arc<Descriptors>,
    directories: Arc<Directories>,
    image: Box<Image>,
    quota: Option<Quota>,
    threads: Vec<(Frozen, Arc<Thread>, Launch)>,
    /// A table releases its locks when it is dropped, so it gets these only once the move cannot be called off.
    locks: Vec<(HeldLocks, HostFd)>,
    unfinished: transfer::Unfinished,
}

/// What the layers above do for a task.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Runs it.
    pub main: fn(&mut Task),
    /// The same, after finishing a call that has ended with this restart errno.
    pub resume: fn(&mut Task, Option<Errno>),
    /// Looks up a path under `/proc`.
    pub find: fn(&Task, CString) -> Result<OpenFile>,
    /// Makes a file that was packed, given its host descriptor and its flags.
    pub unpack: fn(Packed, HostFd, u32) -> Result<OpenFile>,
    /// Has a file's signals sent as they were.
    pub restore_owner: fn(&Task, &OpenFile, Ownership),
}

impl Arrival {
    /// Gives this monitor, which must still have one host thread, the root directory and the rights of the process that
    /// will come over `socket`.
    pub fn confine(socket: HostFd, others: Box<dyn Others>) -> Result<Self> {
        let handover = Link::new(socket);
        let (confinement, descriptors): (Confinement, _) = handover.receive_at_boot()?;
        let Confinement { credentials, changes_root, is_sealed, seals_standin, is_dumpable, is_private, may_be_traced } =
            confinement;
        let mut descriptors = descriptors.into_iter();
        let ([_, permitted, inheritable], root) = (host::capabilities(0)?, descriptors.next().ok_or(EMFILE)?);
        host::set_capabilities([permitted, permitted, inheritable])?;
        if changes_root { path::set_root(&root) } else { path::enter(&root) }?;
        descriptors.next().into_iter().for_each(fs::import_proc);
        credentials.confine_host()?;
        host::set_dumpable(is_dumpable)?;

        let reach = Reach::of_host()?;
        DOMAIN.get_or_init(|| Domain {
            reach,
            is_private: is_private.into(),
            may_be_traced,
            is_sealed,
            is_first: false,
            others,
        });
        IS_SPLIT.store(true, SeqCst);
        Ok(Self { handover, credentials, seals_standin })
    }

    /// Takes the process up and starts its threads. `number` is this domain's in the pod. After a failure the monitor must
    /// end, and the process either goes on where it was or counts as killed.
    pub fn complete(self, thread: &Arc<Thread>, number: u32, hooks: Hooks) -> Result<()> {
        let built = self.take_body(thread)?;
        self.take_rest(built, thread, number, hooks)
    }

    fn take_body(&self, thread: &Arc<Thread>) -> Result<Built> {
        let (body, descriptors) = self.handover.receive(thread, Until::Done)?;
        let built = build(body, descriptors);
        let verdict: Verdict = built.as_ref().map(drop).map_err(|errno| errno.number());
        self.handover.send(&verdict);
        built
    }

    fn take_rest(&self, built: Built, thread: &Arc<Thread>, number: u32, hooks: Hooks) -> Result<()> {
        let (rest, descriptors): (Rest, _) = self.handover.receive(thread, Until::Done)?;
        if descriptors.len() != 1 + usize::from(rest.has_parent) + rest.children.len() {
            return Err(EMFILE);
        }
        let mut descriptors = descriptors.into_iter();
        let standin = StandIn::new(descriptors.next().ok_or(EMFILE)?);
        self.confine_standin(&standin, thread)?;
        PidNamespace::of_pod().tree.lock().use_thread_ids_of(number);
        start(built, rest, standin, descriptors, hooks)
    }

    fn confine_standin(&self, standin: &StandIn, thread: &Arc<Thread>) -> Result<()> {
        let Credentials { user, group, groups, capabilities, .. } = &self.credentials;
        let request = Request::Confine {
            uids: user.all(),
            gids: group.all(),
            // A stand-in needs groups only to pose as the guest on a socket, which it does for no more than these.
            groups: if groups.len() <= MOST_GROUPS { groups.as_bytes() } else { &[] },
            effective: capabilities.effective,
            permitted: capabilities.permitted,
            bounding: capabilities.bounding.unwrap_or(u64::MAX),
            secure_bits: self.credentials.secure_bits,
        };
        let mut requests = [request].into_iter().chain(self.seals_standin.then_some(Request::Seal));
        requests.try_for_each(|request| standin.call(thread, request, &[]).map(drop))
    }
}

fn build(body: Body, descriptors: Vec<HostFd>) -> Result<Built> {
    let Body { memory, threads, files, locks, umask, mut image, has_program_file, cpu_percent, is_quota_shared } = body;
    let residence = Arc::new(Residence::import(*memory)?);
    let mut descriptors = descriptors.into_iter();
    let mut next = || descriptors.next().ok_or(EMFILE);
    let directories = Arc::new(Directories::new(next()?, next()?, umask));
    image.file = has_program_file.then(|| fs::adopt(next()?)).transpose()?;
    let quota = cpu_percent.map(Quota::new);
    quota.iter().filter(|_| is_quota_shared).try_for_each(|quota| quota.join(next()?))?;
    let locks = locks.into_iter().map(|held| Ok((held, next()?))).collect::<Result<Vec<_>>>()?;
    let (files, unfinished) = transfer::restore(files, descriptors.collect())?;
    let files = Arc::new(files);
    let prepare = |frozen| {
        let thread = Thread::new();
        thread.prepare().map(|launch| (frozen, thread, launch))
    };
    let threads = threads.into_iter().map(prepare).collect::<Result<_>>()?;
    Ok(Built { residence, files, directories, image, quota, threads, locks, unfinished })
}

fn start(
    Built { residence, files, directories, image, quota, threads, locks, unfinished }: Built,
    Rest { ids, is_root, has_parent, reaper, children, signals, timers, mut settings, adjustments }: Rest,
    standin: Arc<StandIn>,
    mut relations: impl Iterator<Item = HostFd>,
    hooks @ Hooks { main, resume, .. }: Hooks,
) -> Result<()> {
    fs::locks::import(&files, ids.pid, locks);
    let Settings { class, fuse, .. } = *settings;
    let lineage = Arc::new(Lineage { label: settings.label.take(), class, quota, fuse, container: None });
    let (pid_namespace, limits) = (PidNamespace::of_pod(), Limits::new(settings.limits));
    let origin = Origin { ids, pid_namespace, standin, lineage, signals: ProcessSignals::new(SigSet::EMPTY), limits };
    let process = Process::with_start(origin, None, (is_root, settings.started_at));
    // The threads' clocks go on from where they were, and are added to this.
    let in_threads: u64 = threads.iter().map(|(frozen, ..)| frozen.cpu_ns).sum();
    settings.usage[0] = Usage { cpu_ns: settings.usage[0].cpu_ns.saturating_sub(in_threads), ..settings.usage[0] };
    process.take_settings(&settings, *image);
    process.reaper_elsewhere.store(reaper, Relaxed);

    let enrol = |(frozen, thread, launch): (Frozen, _, Launch)| {
        let seed = Seed {
            snapshot: Snapshot::new(0, 0),
            credentials: Arc::new(if super::has_way_out() {
                frozen.credentials.adopted()
            } else {
                frozen.credentials.adopted().without_way_out()
            }),
            files: files.clone(),
            directories: directories.clone(),
            residence: residence.clone(),
            frames: Default::default(),
            clear_tid: Address(0),
            vfork: None,
            main,
        };
        let member = seed.enrol_as(Some(frozen.tid), &process, thread, frozen.blocked, None)?;
        frozen.show_on(&member);
        Ok((frozen, seed, member, launch))
    };
    let tasks = threads.into_iter().map(enrol).collect::<Result<Vec<_>>>()?;
    // The last task to end must hold the last reference to each.
    drop((residence, files, directories));
    process.signals.import(&Vec::from_iter(tasks.iter().map(|(_, _, member, _)| member.signals.clone())), signals);
    process.plant(None);
    IS_SOLITARY.store(true, SeqCst);
    process.import_timers(*timers);
    process.import_adjustments(adjustments);
    if has_parent {
        Relation::join(&process, relations.next().ok_or(EINVAL)?)?;
    }
    children.into_iter().zip(relations).try_for_each(|(child, socket)| process.adopt_away(child, socket))?;

    let run = move |frozen: Frozen, mut task: Task| {
        match frozen.resume_in(&mut task) {
            Ok(interrupted) => resume(&mut task, interrupted),
            Err(_) => task.process.signals.end(Signal::SIGKILL.number()),
        }
        task.finish();
    };
    // The first task does what only a task can, and then starts the others.
    let mut tasks = tasks.into_iter();
    let (frozen, seed, member, launch) = tasks.next().ok_or(EINVAL)?;
    launch.start(space::home().scheduler(), move || {
        let task = seed.sprout(member);
        task.process.continue_mirror();
        task.renew_tenancy();
        if let Err(errno) = unfinished.finish(&task, hooks) {
            crate::host::notice(alloc::format!("pid {} has lost a descriptor on its move: {errno:?}", task.caller.pid));
            task.process.signals.end(Signal::SIGKILL.number());
        }
        for (frozen, seed, member, launch) in tasks {
            launch.start(space::home().scheduler(), move || run(frozen, seed.sprout(member)));
        }
        run(frozen, task);
    });
    Ok(())
}

impl Process {
    fn take_settings(&self, settings: &Settings, image: Image) {
        *self.image.lock() = Arc::new(image);
        *self.name.lock() = settings.name;
        *self.usage.lock() = settings.usage;
        *self.core_filter.lock() = settings.core_filter;
        self.scatters.store(settings.scatters, Relaxed);
        self.dumpable.store(settings.dumpable, Relaxed);
        self.wants_privacy.store(settings.wants_privacy, Relaxed);
        self.is_subreaper.store(settings.is_subreaper, Relaxed);
        self.has_called_exec.store(settings.has_called_exec, Relaxed);
        self.parent_death_signal.store(settings.parent_death_signal, Relaxed);
        self.import_oom(settings.oom);
        settings.aio.iter().for_each(|&(id, size)| self.aio.add(id, size));
    }

    /// Takes as its child a process of another domain, to which `socket` leads.
    pub(super) fn adopt_away(&self, child: Child, socket: HostFd) -> Result<()> {
        let Child { ids, user, exit_signal, change, usage, has_called_exec } = child;
        let (pid_namespace, lineage, limits) =
            (self.pid_namespace.clone(), self.lineage.clone(), self.limits.duplicate());
        let (standin, signals) = (StandIn::absent()?, ProcessSignals::new(SigSet::EMPTY));
        signals.mark_moved();
        let proxy =
            Self::with_start(Origin { ids, pid_namespace, standin, lineage, signals, limits }, None, (false, 0));
        proxy.away_as.get_or_init(|| user);
        proxy.has_called_exec.store(has_called_exec, Relaxed);
        *proxy.usage.lock() = usage;
        let mut tree = self.pid_namespace.tree.lock();
        if tree.nodes.contains_key(&ids.pid) {
            return Err(EINVAL);
        }
        tree.insert(proxy.clone(), exit_signal);
        tree.set_change(ids.pid, change);
        drop(tree);
        Relation::join(&proxy, socket)
    }
}
