//! Which processes can leave for plain Linux in the middle of their programs, and the last step of that.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::CAP_SYS_CHROOT;
use sinter_control::native::{Role, SignalSets};
use sinter_control::pod::{Departure, Question};
use sinter_control::standin::Request;
use sinter_machine::{HostFd, Once};

use super::freeze::Hold;
use super::native::{Handover, open_domain};
use crate::abi::errno::EPERM;
use crate::abi::{Pid, Result};
use crate::identity::{Credentials, Ids};
use crate::process::{Member, Process, Task, all};
use crate::sched::Thread;
use crate::{fs, signal, space};

/// A program that rebuilds a process, and the descriptors that it starts with.
pub struct Resumption {
    /// Its file.
    pub program: HostFd,
    /// The number of each descriptor.
    pub numbers: Vec<i32>,
    /// The descriptors.
    pub descriptors: Vec<HostFd>,
}

/// The children of a process that is about to leave, but for those that run on plain Linux already.
#[derive(Default)]
pub struct Children {
    /// Those that must leave first.
    pub running: Vec<Arc<Process>>,
    /// Those that it has yet to wait for, with their wait statuses.
    pub ended: Vec<(Arc<Process>, i32)>,
    /// Pids that may still be those of the stand-ins of children that it has waited for.
    pub reaped: Vec<Pid>,
}

fn require(holds: bool, otherwise: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(EPERM.because(otherwise)) }
}

/// Whether an exec can leave a process with these.
fn outlast_exec(Credentials { user, group, capabilities, .. }: &Credentials) -> bool {
    let is_one = |ids: &Ids| [ids.effective, ids.saved, ids.filesystem] == [ids.real; 3];
    let carried = capabilities.bounding.unwrap_or(u64::MAX) | capabilities.inheritable;
    is_one(user) && is_one(group) && capabilities.permitted & !carried == 0
}

/// What has a process leave for a tracer on Linux, given the value of the tracer's signal.
type MakeWay = fn(&Arc<Thread>, &Arc<Process>, u64);

static ON_TRACER: Once<MakeWay> = Once::new();

/// Says what is done, on a thread of its own, when a tracer on Linux asks for a process.
pub fn on_tracer(make_way: MakeWay) {
    ON_TRACER.get_or_init(|| make_way);
}

impl Process {
    /// Its stand-in has heard from a tracer. If no thread can be had for that, the tracer gives up in time.
    pub(in crate::process) fn hear_of_tracer(&self, value: u64) {
        let thread = Thread::new();
        if let (Ok(launch), Some(make_way), Some(process)) = (thread.prepare(), ON_TRACER.get(), self.this.upgrade()) {
            launch.start(space::home().scheduler(), move || make_way(&thread, &process, value));
        }
    }

    /// Calls `first`, and then has the process's threads [freeze](Task::freeze) until the result is dropped. `None` if
    /// another holds them already.
    pub fn hold(self: &Arc<Self>, by: &Arc<Thread>, first: &dyn Fn()) -> Option<impl Sized + use<>> {
        Hold::begin_after(self, by, first)
    }

    /// Finds most of what would keep it or a descendant from leaving, and changes nothing.
    pub fn check_may_resume(self: &Arc<Self>) -> Result<()> {
        let domain = open_domain().filter(|_| self.container().is_none());
        domain.ok_or_else(|| EPERM.because("there is no way out to plain Linux from here"))?;
        require(crate::net::bypass::access().is_none(), "the process would lose the pod's link")?;
        require(self.lineage.quota.is_none(), "the process would lose its `cpu` quota")?;
        let mut family = alloc::vec![self.clone()];
        while let Some(process) = family.pop() {
            family.extend(process.children_to_take()?.running);
        }
        Ok(())
    }

    /// Sorts its children, or says which of them cannot be its own on Linux.
    pub fn children_to_take(&self) -> Result<Children> {
        let mut children = Children::default();
        for child in self.children().into_iter().filter_map(|pid| self.pid_namespace.process_or_proxy(pid).ok()) {
            let has_threads = !child.members().is_empty();
            match (child.is_away(), child.zombie_status()) {
                (true, None) if child.is_native() => {}
                // It is just leaving.
                (true, None) if has_threads => children.running.push(child),
                (true, None) => require(false, "a child of the process is in another domain")?,
                (true, Some(_)) => require(false, "a child of the process has ended outside its domain")?,
                (false, _) if host_parent(child.pid) != Some(self.pid) => {
                    require(false, "the process has adopted a child")?
                }
                (false, Some(status)) => children.ended.push((child, status)),
                (false, None) => children.running.push(child),
            }
        }
        children.reaped = self.pid_namespace.tree.lock().just_reaped().map(|[pid, _]| pid).collect();
        Ok(children)
    }

    /// Whether its parent's first thread has made it. On Linux only that one is its parent afterwards.
    pub fn is_child_of_first_thread(&self) -> bool {
        let parent = self.pid_namespace.member(self.parent());
        parent.is_ok_and(|it| it.signals.serial == self.creator.load(Relaxed) || it.process.members().len() == 1)
    }
}

fn host_parent(pid: Pid) -> Option<Pid> {
    let stat = fs::read_of_process(pid, "stat").ok()?;
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields).ok()?.split(' ').nth(2)?.parse().ok()
}

impl Task {
    /// [`Process::check_may_resume`], and what only the task itself can tell.
    pub fn check_may_resume(&self) -> Result<()> {
        let (process, credentials) = (&self.process, &self.caller.credentials);
        process.check_may_resume()?;
        let is_free = self.directories.view().root.is_the_monitors() || credentials.has(CAP_SYS_CHROOT);
        require(is_free, "the process is held in a chroot")?;
        require(outlast_exec(credentials), "the process's real, effective and saved ids differ")?;
        require(!process.has_adjustments(), "the process has SEM_UNDO adjustments")?;
        let has_ring = || self.files.list().iter().any(|(_, open)| open.file.pack().is_some());
        require(!process.has_used_ring.load(Relaxed) || !has_ring(), "the process uses an io_uring")?;
        require(process.aio.sizes().is_empty(), "the process uses libaio")?;
        self.dependants()?.iter().try_for_each(Process::check_may_resume)
    }

    /// The processes that must leave too, each with its descendants, because the pod ends when this one's stand-in executes a
    /// program. There are none unless that is the supervisor.
    pub fn dependants(&self) -> Result<Vec<Arc<Process>>> {
        let (process, thread) = (&self.process, &self.caller.thread);
        if !process.is_root || process.standin.call(thread, Request::IsSupervisor, &[])?.0 == 0 {
            return Ok(Vec::new());
        }
        let is_alone = super::ask(thread, Question::Processes).pids.is_empty();
        require(is_alone, "its pid has to look after the pod's other domains")?;
        let is_first_of_family = |other: &Arc<Process>| other.pid_namespace.process(other.parent()).is_err();
        let others = all().into_iter().filter(|other| !Arc::ptr_eq(other, process) && !other.has_ended());
        let others: Vec<_> = others.filter(is_first_of_family).collect();
        // The supervisor is a subreaper.
        let has_orphan = others.iter().any(|other| host_parent(other.pid) == Some(process.pid));
        require(!has_orphan, "the pod has an orphan, which would be its child there").map(|()| others)
    }

    /// The same, and what can be told only once its threads, which are `members`, have stopped.
    pub fn check_threads_may_resume(&self, members: &[Arc<Member>]) -> Result<()> {
        self.check_may_resume()?;
        require(self.can_be_parted(members)?, "the process shares its memory with another")?;
        // The stand-in has `no_new_privs` once any thread has asked for that.
        let rights = |member: &Member| member.credentials().without_new_privileges();
        let own = rights(&self.member);
        require(members.iter().all(|member| rights(member) == own), "the process's threads have different rights")
    }

    /// Has the stand-in execute a program that rebuilds the process, and kills the task. `finish` completes that program's
    /// file, given the process's signals. Whatever fails here ends the process.
    pub fn resume_on_linux(
        &self,
        launch: Resumption,
        members: Vec<Arc<Member>>,
        role: Role,
        finish: impl FnOnce(&signal::Exported) -> Result<()>,
    ) -> Result<()> {
        let Resumption { program, numbers, descriptors } = launch;
        let name = [self.process.name().as_bytes(), &[0]].concat();
        let handover = Handover { program: &program, texts: [&name, &name, &[]], numbers, descriptors, members, role };
        let sets = SignalSets { blocked: u64::MAX, ignored: 0, pending: 0 };
        self.hand_to_standin(handover, Departure::Call, |signals| finish(signals).map(|()| sets))
    }
}
