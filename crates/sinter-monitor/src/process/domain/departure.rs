//! A move, as the old monitor makes it. All that can fail comes before [`Process::leave`].

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use sinter_control::pod::Command;
use sinter_control::spawn::Ids;
use sinter_machine::sys::{file, packet};
use sinter_machine::{HostFd, shared};

use super::freeze::{Frozen, Hold};
use super::parcel::{Body, Child, Confinement, Rest, Settings, Verdict};
use super::{Domain, IS_SPLIT, Need, Relation, transfer};
use crate::abi::errno::{EAGAIN, EBUSY, EINTR, EINVAL, EPERM};
use crate::abi::{Errno, Pid, Result};
use crate::file::Description;
use crate::host::link::Link;
use crate::host::notice;
use crate::process::tree::Tree;
use crate::process::{Member, Process, Resources, Task, all};
use crate::sched::Quota;
use crate::signal::{self, ThreadSignals};
use crate::wait::Until;
use crate::{fs, futex};

fn shares<T>(one: &alloc::sync::Weak<T>, other: &Arc<T>) -> bool {
    core::ptr::eq(one.as_ptr(), Arc::as_ptr(other))
}

pub(super) fn host_copy(open: &Description) -> Result<HostFd> {
    let host = open.file.host_fd().ok_or_else(|| EINVAL.because("the working directory is one of the monitor's"))?;
    file::duplicate(host)
}

impl Task {
    /// Moves the process if it needs to. There the present call has `outcome`, whose errno must be one that restarts it.
    /// False if the process stays.
    pub(super) fn depart(&mut self, domain: &Domain, leaves_strict: bool, outcome: Result<u64>) -> Result<bool> {
        let _hold = loop {
            match Hold::begin(&self.process, &self.caller.thread) {
                Some(hold) => break hold,
                None if self.caller.thread.is_killed() => return Ok(true),
                // Another thread is moving the process, or it is being dumped.
                None => self.with_outcome(outcome, Self::freeze),
            }
        };
        let all = self.with_outcome(outcome, Self::collect_threads)?;
        let (members, threads): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let Some(need) = self.process.need(domain, leaves_strict)? else { return Ok(false) };
        if !self.can_be_parted(&members)? {
            return Ok(false);
        }
        let (handover, thread) = (self.start_monitor(domain, &need, threads)?, &self.caller.thread);
        let verdict = handover.receive::<Verdict>(thread, Until::Killed);
        let (verdict, _) =
            verdict.map_err(|_| EAGAIN.because("the monitor for the process's new domain did not start"))?;
        verdict.map_err(|errno| Errno::from_number(errno).because("the process's new domain cannot take it"))?;

        let (rest, descriptors) = self.process.leave(self, &members)?;
        handover.send_with(&rest, descriptors);
        // If this fails, the new monitor has died, and the parent hears that the process was killed.
        let _ = handover.drain(thread, Until::Done);
        Ok(true)
    }

    /// False if another process has the same memory, so that no boundary could hold.
    pub(super) fn can_be_parted(&self, members: &[Arc<Member>]) -> Result<bool> {
        let residence = self.residence.as_ref().ok_or(EINVAL)?;
        let is_alike = |it: Resources| shares(&it.files, &self.files) && shares(&it.directories, &self.directories);
        if self.process.container().is_some() {
            return Err(EPERM.because("a process of a container cannot change domains"));
        }
        if !members.iter().all(|member| is_alike(member.resources())) {
            return Err(EINVAL.because("threads with descriptors or directories of their own cannot change domains"));
        }
        if self.process.aio.are_busy() {
            return Err(EBUSY.because("the process has requests of libaio that have not ended"));
        }
        let counts =
            [Arc::strong_count(residence), Arc::strong_count(&self.files), Arc::strong_count(&self.directories)];
        if counts == [members.len(); 3] {
            return Ok(true);
        }
        let others = all().into_iter().filter(|other| !Arc::ptr_eq(other, &self.process));
        let others: Vec<_> = others.flat_map(|other| other.members()).map(|member| member.resources()).collect();
        if others.iter().any(|it| shares(&it.residence, residence)) {
            return Ok(false);
        }
        if others.iter().any(|it| shares(&it.files, &self.files) || shares(&it.directories, &self.directories)) {
            return Err(EINVAL.because("a process that shares its descriptors or directories cannot change domains"));
        }
        Ok(true)
    }

    /// Forks the new monitor, and sends it all that it can have early. Returns the link to it.
    fn start_monitor(&self, domain: &Domain, need: &Need, threads: Vec<Frozen>) -> Result<Arc<Link>> {
        let (view, image) = (self.directories.view(), self.process.image.lock().clone());
        let ((to_pod, pod_socket), (ours, theirs)) = (packet::pair()?, packet::pair()?);
        self.process.check_timers()?;
        Link::send_first(&to_pod, &Command::Arrive, &theirs)?;
        drop(theirs);
        let (host_pid, memory) = self.residence.as_ref().ok_or(EINVAL)?.export(&pod_socket)?;
        drop(pod_socket);
        IS_SPLIT.store(true, SeqCst);
        futex::wake_exported();
        domain.others.register(to_pod, host_pid, need.why, domain.reach.of_task(&need.credentials).users())?;

        let (handover, changes_root) = (Link::new(ours), !view.root.is_the_monitors());
        // A stand-in stays outside the root, so a program that it executed would too.
        let is_sealed = domain.is_sealed || changes_root;
        let confinement = Confinement {
            credentials: (*need.credentials).clone(),
            is_sealed,
            seals_standin: !domain.is_sealed && is_sealed,
            changes_root,
            is_dumpable: self.process.dumpable.load(Relaxed),
            is_private: need.is_private,
            may_be_traced: domain.may_be_traced,
        };
        let root = || file::duplicate(view.root.descriptor());
        handover.send_with(&confinement, [root()?].into_iter().chain(fs::export_proc(changes_root)).collect());

        let mut descriptors = alloc::vec![root()?, host_copy(&view.cwd)?];
        descriptors.extend(image.file.as_deref().map(host_copy).transpose()?);
        let (quota, quota_file) = (self.process.lineage.quota.as_ref(), self.process.share_quota()?);
        let is_quota_shared = quota_file.is_some();
        descriptors.extend(quota_file);
        let (locks, lock_files): (_, Vec<_>) = fs::locks::export(&self.files)?.into_iter().unzip();
        let (files, host_files) = transfer::describe(self)?;
        descriptors.extend(lock_files.into_iter().chain(host_files));
        let (umask, has_program_file) = (view.umask, image.file.is_some());
        let body = Body {
            memory: Box::new(memory),
            threads,
            files,
            locks,
            umask,
            image: Box::new((*image).clone()),
            has_program_file,
            cpu_percent: quota.map(Quota::percent),
            is_quota_shared,
        };
        handover.send_with(&body, descriptors);
        Ok(handover)
    }
}

/// A process's place among its relatives, and the other ends of the relations that keep it.
struct Kin {
    ids: Ids,
    has_parent: bool,
    reaper: Pid,
    children: Vec<Child>,
    relations: Vec<HostFd>,
    signals: signal::Exported,
}

impl Process {
    fn ids(&self) -> Ids {
        Ids { pid: self.pid, parent: self.parent(), group: self.group(), session: self.session() }
    }

    fn share_quota(&self) -> Result<Option<HostFd>> {
        let Some(quota) = &self.lineage.quota else { return Ok(None) };
        if !shared::is_available() {
            let (name, pid) = (self.name(), self.pid);
            notice(alloc::format!(
                "{name} (pid {pid}) gets a `cpu` quota of its own, since domains can share no memory under `ulimit -v` or \
                 vm.overcommit_memory=2"
            ));
            return Ok(None);
        }
        quota.share().map(Some)
    }

    /// Gives the process up, and returns the rest of it. Its threads here are killed, and end without a trace.
    pub(super) fn leave(self: &Arc<Self>, mover: &Task, members: &[Arc<Member>]) -> Result<(Rest, Vec<HostFd>)> {
        let threads: Vec<_> = members.iter().map(|member| member.signals.clone()).collect();
        let standin = self.standin.release(&mover.caller.thread)?;
        let (timers, settings) = (Box::new(self.export_timers()), Box::new(self.settings(mover)));
        let kin = match self.part_from_kin(&threads) {
            Ok(kin) => kin,
            Err(errno) => {
                self.import_timers(*timers);
                self.standin.take_back();
                return Err(errno);
            }
        };
        fs::locks::disown(&mover.files);
        // Without a descriptor to spare, the socket is closed when the process is reaped.
        let _ = self.standin.let_go();
        let Kin { ids, has_parent, reaper, children, relations, signals } = kin;
        let (is_root, adjustments) = (self.is_root, self.export_adjustments());
        let rest = Rest { ids, is_root, has_parent, reaper, children, signals, timers, settings, adjustments };
        Ok((rest, [standin].into_iter().chain(relations).collect()))
    }

    fn settings(&self, mover: &Task) -> Settings {
        let lineage = &self.lineage;
        Settings {
            label: lineage.label.clone(),
            class: lineage.class,
            fuse: lineage.fuse,
            limits: self.limits.values(),
            started_at: self.started_at,
            name: { *self.name.lock() },
            usage: [crate::process::Usage { peak_kib: mover.peak_kib(), ..self.usage() }, self.children_usage()],
            scatters: self.scatters.load(Relaxed),
            dumpable: self.dumpable.load(Relaxed),
            wants_privacy: self.wants_privacy.load(Relaxed),
            is_subreaper: self.is_subreaper.load(Relaxed),
            has_called_exec: self.has_called_exec.load(Relaxed),
            parent_death_signal: self.parent_death_signal.load(Relaxed),
            core_filter: self.core_filter(),
            oom: self.export_oom(),
            aio: self.aio.sizes(),
        }
    }

    fn core_filter(&self) -> Option<u32> {
        *self.core_filter.lock()
    }

    /// Puts a relation between the process and each relative of this domain, and takes along those that it has.
    fn part_from_kin(self: &Arc<Self>, threads: &[Arc<ThreadSignals>]) -> Result<Kin> {
        let (mut tree, user) = (self.pid_namespace.tree.lock(), self.real_user());
        let own = tree.nodes.get(&self.pid).ok_or(EINTR)?;
        let (parent_is_here, pids) = (tree.parent_of(self.pid).is_some(), Vec::from_iter(own.children.iter().copied()));
        let has_parent = parent_is_here || own.relation.is_some();
        let reaper = if parent_is_here {
            tree.reaper_from(self.parent()).unwrap_or(0)
        } else {
            self.reaper_elsewhere.load(Relaxed)
        };
        let reaper_of_children = if self.is_subreaper.load(Relaxed) { self.pid } else { reaper };
        // Either the node has a relation, which goes along, or it gets one. The second is the end that stays.
        let ends_of = |tree: &Tree, pid| -> Result<(HostFd, Option<Arc<Relation>>)> {
            let node = tree.nodes.get(&pid).ok_or(EINVAL)?;
            if let Some(relation) = &node.relation {
                return Ok((file::duplicate(relation.socket())?, None));
            }
            let (stays, goes) = packet::pair()?;
            let make = if pid == self.pid { Relation::for_proxy } else { Relation::new };
            Ok((goes, Some(make(stays, &node.process)?)))
        };
        let related = has_parent.then_some(self.pid).into_iter().chain(pids.iter().copied());
        let (relations, staying): (_, Vec<_>) =
            related.map(|pid| ends_of(&tree, pid)).collect::<Result<(Vec<_>, _)>>()?;
        let signals = self.signals.export(threads, || _ = self.away_as.get_or_init(|| user)).ok_or(EINTR)?;

        let mut staying = staying.into_iter();
        let to_self = has_parent.then(|| staying.next()).flatten().flatten();
        let children = pids.into_iter().zip(staying).filter_map(|(pid, relation)| {
            let node = tree.nodes.get(&pid)?;
            let (child, exit_signal, change) = (node.process.clone(), node.exit_signal, node.change());
            child.reaper_elsewhere.store(reaper_of_children, Relaxed);
            tree.detach(pid, relation.filter(|_| !child.is_away()));
            let (usage, has_called_exec) =
                ([child.usage(), child.children_usage()], child.has_called_exec.load(Relaxed));
            Some(Child { ids: child.ids(), user: child.real_user(), exit_signal, change, usage, has_called_exec })
        });
        let children = children.collect();
        match to_self {
            Some(relation) => tree.relate(self.pid, relation),
            None => tree.detach(self.pid, None),
        }
        Ok(Kin { ids: self.ids(), has_parent, reaper, children, relations, signals })
    }
}
