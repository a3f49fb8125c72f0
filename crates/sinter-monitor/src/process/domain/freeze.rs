//! Stopping a process's threads between two syscalls, and what describes a thread there.
//!
//! A call that waits is ended as for a stop signal, and is made again when the thread goes on.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use serde::{Deserialize, Serialize};
use sinter_machine::Lock;
use sinter_machine::context::Registers;
use sinter_machine::vector::Image;

use crate::abi::errno::{EAGAIN, EINTR};
use crate::abi::{Address, Errno, Pid, Result};
use crate::identity::Credentials;
use crate::memory::Memory;
use crate::process::{Member, Policy, Process, Service, Task};
use crate::sched::{self, CpuMask, Thread};
use crate::signal::frame::{AltStack, Return};
use crate::signal::{SigSet, ThreadSignals};
use crate::wait::{self, Until};

/// How often the mover looks whether threads have ended meanwhile.
const LOOK_NS: u64 = 1_000_000;
/// How long it waits for a thread that is in a call which no signal ends.
const PATIENCE_NS: u64 = 10_000_000_000;

/// A thread between two syscalls.
#[derive(Serialize, Deserialize)]
pub struct Frozen {
    /// Its id.
    pub tid: Pid,
    /// Who it is.
    pub credentials: Credentials,
    /// Its signal mask.
    pub blocked: SigSet,
    /// Its CPU time.
    pub cpu_ns: u64,
    /// The restart errno of the call that it was in.
    interrupted: Option<i32>,
    /// Its general registers, as [`Registers::to_words`] has them.
    pub registers: [u64; 18],
    /// Its FS base.
    pub fs_base: usize,
    /// The GS base that it has just set, or 0.
    pub gs_base: usize,
    /// Its other registers, as XSAVE has them.
    pub vectors: Vec<u8>,
    /// Its name, padded with NULs.
    pub name: [u8; 16],
    alt_stack: AltStack,
    saved_mask: Option<SigSet>,
    resumed_deadline: Option<u64>,
    /// The word that is cleared when it ends.
    pub clear_tid: Address,
    /// The address of its list of robust futexes, or 0.
    pub robust_list: usize,
    /// Its timer slack.
    pub timer_slack_ns: usize,
    /// Its scheduling policy.
    pub policy: Policy,
    /// The mask of the CPUs that it may run on.
    pub cpus: Vec<u8>,
    service: Service,
}

/// One attempt to stop all the threads of a process.
pub(in crate::process) struct Freeze {
    mover: Arc<Thread>,
    frozen: Lock<Vec<(Arc<Member>, Frozen)>>,
    is_over: AtomicBool,
}

/// Keeps a process's other threads stopped.
pub(super) struct Hold(Arc<Process>, Arc<Freeze>);

impl Drop for Hold {
    fn drop(&mut self) {
        let Self(process, freeze) = self;
        process.signals.thaw();
        process.freeze.lock().take();
        freeze.is_over.store(true, SeqCst);
        process.members().iter().for_each(|member| member.thread.wake());
    }
}

impl Hold {
    /// Asks the process's threads to stop, but for `mover` if that is one. `None` if another is asking already.
    pub(super) fn begin(process: &Arc<Process>, mover: &Arc<Thread>) -> Option<Self> {
        Self::begin_after(process, mover, || {})
    }

    /// The same, but `first` is called before any thread can see the request. It must not wait.
    pub(super) fn begin_after(process: &Arc<Process>, mover: &Arc<Thread>, first: impl FnOnce()) -> Option<Self> {
        let (mover, mut slot) = (mover.clone(), process.freeze.lock());
        if slot.is_some() {
            return None;
        }
        let freeze = slot.insert(Arc::new(Freeze { mover, frozen: Lock::default(), is_over: false.into() })).clone();
        first();
        drop(slot);
        process.signals.freeze(&freeze.mover);
        Some(Self(process.clone(), freeze))
    }
}

impl Freeze {
    /// Waits until the threads have stopped, and returns them. `own` is the running thread's signals, if it is one of them.
    fn others(
        &self,
        process: &Process,
        thread: &Thread,
        own: Option<&ThreadSignals>,
    ) -> Result<Vec<(Arc<Member>, Frozen)>> {
        let deadline = sched::now() + PATIENCE_NS;
        // In this order, for a thread may make another just before it stops.
        let is_complete = || {
            let frozen = self.frozen.lock().len();
            frozen + usize::from(own.is_some()) >= process.members.lock().len()
        };
        while !is_complete() {
            if sched::now() > deadline || thread.is_killed() {
                return Err(EAGAIN.because("a thread of the process is stuck in a call that no signal ends"));
            }
            // Another thread may be waiting for this one, to move their memory to another space.
            own.inspect(|own| _ = own.run_work());
            sched::park(thread, Some(sched::now() + LOOK_NS));
        }
        Ok(core::mem::take(&mut *self.frozen.lock()))
    }
}

impl Process {
    /// Stops its threads, and gives them to `look`, oldest first. The running thread must not be one of them.
    pub fn while_frozen<T>(
        self: &Arc<Self>,
        thread: &Arc<Thread>,
        look: impl FnOnce(&[Frozen]) -> Result<T>,
    ) -> Result<T> {
        let hold = Hold::begin(self, thread).ok_or_else(|| EAGAIN.because("the process is being moved or dumped"))?;
        let mut all = hold.1.others(self, thread, None)?;
        all.sort_unstable_by_key(|(member, _)| member.signals.serial);
        look(&Vec::from_iter(all.into_iter().map(|(_, frozen)| frozen)))
    }
}

impl Task {
    /// Returns the threads of its process, which somebody holds, oldest first. The task is among them, with `interrupted`
    /// as for [`Task::freeze`].
    pub fn collect_threads(&mut self, interrupted: Option<Errno>) -> Result<Vec<(Arc<Member>, Frozen)>> {
        let freeze = self.process.freeze.lock().clone().ok_or(EINTR)?;
        let mut all = freeze.others(&self.process, &self.caller.thread, Some(&self.caller.signals))?;
        all.push((self.member.clone(), self.describe_thread(interrupted)));
        all.sort_unstable_by_key(|(member, _)| member.signals.serial);
        Ok(all)
    }

    /// Stays still until another thread has moved the process, or has given up. `interrupted` is the restart errno of the
    /// call that the task has left for this.
    pub fn freeze(&mut self, interrupted: Option<Errno>) {
        let Some(freeze) = self.process.freeze.lock().clone() else { return };
        let frozen = self.describe_thread(interrupted);
        freeze.frozen.lock().push((self.member.clone(), frozen));
        freeze.mover.wake();
        let _ = wait::block_until(&self.caller.thread, Until::Done, || freeze.is_over.load(SeqCst).then_some(()));
    }

    /// Calls `stop` in the middle of a call, which has `outcome` if the process moves meanwhile.
    pub(super) fn with_outcome<T>(&mut self, outcome: Result<u64>, stop: fn(&mut Self, Option<Errno>) -> T) -> T {
        let number = self.context.rax;
        self.context.rax = outcome.unwrap_or(number);
        let stopped = stop(self, outcome.err());
        self.context.rax = number;
        stopped
    }

    /// What the thread is now.
    pub fn describe_thread(&mut self, interrupted: Option<Errno>) -> Frozen {
        let vectors = self.context.take_vectors();
        // The image has just come from the CPU, which therefore takes it.
        let _ = self.context.set_vectors(&vectors);
        self.caller.thread.collect_usage();
        Frozen {
            tid: self.caller.tid,
            credentials: (*self.caller.credentials).clone(),
            blocked: self.caller.signals.blocked(),
            cpu_ns: self.caller.thread.cpu_ns(),
            interrupted: interrupted.map(Errno::number),
            registers: self.context.to_words(),
            fs_base: self.context.fs_base(),
            gs_base: self.context.gs_base(),
            vectors: vectors.0.into(),
            name: self.member.name(),
            alt_stack: self.frames.alt_stack,
            saved_mask: self.saved_mask,
            resumed_deadline: self.resumed_deadline,
            clear_tid: self.clear_tid,
            robust_list: self.member.robust_list.load(Relaxed),
            timer_slack_ns: self.member.timer_slack_ns.load(Relaxed),
            policy: self.member.policy(),
            cpus: sched::affinity(&self.caller.thread).map(|(cpus, _)| cpus.into()).unwrap_or_default(),
            service: self.service,
        }
    }
}

impl Frozen {
    /// What the thread goes on with on plain Linux, where its code has no patches.
    pub fn on_linux(&self, memory: &Memory) -> Return {
        const SYSCALL_BYTES: u64 = 2;
        let mut registers = Registers::from_words(self.registers);
        if self.interrupted.is_some_and(|errno| errno != EINTR.number()) {
            registers.rip = registers.rip.wrapping_sub(SYSCALL_BYTES);
        }
        memory.leave_stub(&mut registers);
        Return::new(registers, self.image(), self.alt_stack, self.saved_mask.unwrap_or(self.blocked))
    }

    fn image(&self) -> Image {
        let mut image = Image::initial();
        image.0.iter_mut().zip(&self.vectors).for_each(|(to, from)| *to = *from);
        image
    }

    /// Gives a new member what other tasks can see of the thread.
    pub(super) fn show_on(&self, member: &Member) {
        *member.name.lock() = self.name;
        member.robust_list.store(self.robust_list, Relaxed);
        member.timer_slack_ns.store(self.timer_slack_ns, Relaxed);
        member.thread.continue_from(self.cpu_ns);
        member.set_policy(self.policy);
        // This monitor was forked on a worker of the same pod, so it has some of those CPUs.
        let _ = CpuMask::try_from(&self.cpus[..]).map(|cpus| sched::set_affinity(&member.thread, cpus));
    }

    /// Gives its task the rest. Returns the restart errno of the call that the thread was in.
    pub(super) fn resume_in(self, task: &mut Task) -> Result<Option<Errno>> {
        *task.context = Registers::from_words(self.registers);
        task.context.set_fs_base(self.fs_base)?;
        task.context.note_gs_base(self.gs_base);
        task.context.set_vectors(&self.image())?;
        (task.frames.alt_stack, task.saved_mask) = (self.alt_stack, self.saved_mask);
        (task.resumed_deadline, task.clear_tid, task.service) = (self.resumed_deadline, self.clear_tid, self.service);
        Ok(self.interrupted.map(Errno::from_number))
    }
}
