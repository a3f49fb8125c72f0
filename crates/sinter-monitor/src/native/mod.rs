//! Leaving for plain Linux in the middle of a program, for a call that no monitor can answer. `docs/native.md` tells the whole.
//!
//! The monitor writes the process down as a small program, the *restorer*, and the stand-in executes that. It rebuilds the
//! process with ordinary syscalls, and returns to the call, which the kernel then makes.
//!
//! | File | Holds |
//! | --- | --- |
//! | this one | Which processes leave, and in which order |
//! | `restorer` | That program's file |
//! | `memory`, `descriptors`, `state`, `threads` | Its steps |
//! | `thread_ids` | Where the process keeps its threads' ids, which change |
//!
//! Only the kernel can tell a process on Linux about its children, so they leave too, before it. So does the rest of a
//! pod that would end with it. All who leave together wait at one barrier, so that none finds another half built.

mod descriptors;
mod memory;
mod restorer;
mod state;
mod thread_ids;
mod threads;

use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;

use linux_raw_sys::net::{AF_UNIX, SOCK_STREAM};
pub use sinter_control::native::Role;
use sinter_control::native::rendezvous;
use sinter_control::standin::Request;
use sinter_machine::sys::io;
use sinter_machine::sys::socket::{self, Name};
use sinter_machine::{HostFd, Lock, Once};
use zerocopy::IntoBytes;

use self::restorer::Restorer;
use self::thread_ids::ThreadIds;
use crate::abi::errno::{EAGAIN, EINTR, EPERM, ERESTARTNOINTR};
use crate::abi::{Errno, Result};
use crate::host::notice;
use crate::identity;
use crate::process::domain::Children;
use crate::process::{Process, Task};
use crate::sched::{self, Thread, host_call};

/// How long a process has to get to the end of a syscall, once it is asked to leave.
const PATIENCE_NS: u64 = 10_000_000_000;
/// How often whoever waits for that looks whether it has ended.
const LOOK_NS: u64 = 1_000_000;

/// What the processes that leave together share.
struct Party {
    /// The reading and the writing end of a pipe. Each restorer closes its copy of the second, and waits for the hang-up.
    barrier: [HostFd; 2],
    /// A connection to the tracer that waits for them, which each restorer closes at the same moment.
    tracer: Option<HostFd>,
}

impl Party {
    fn new(tracer: Option<HostFd>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { barrier: io::pipe()?, tracer }))
    }
}

/// One thread's request that another process leave.
struct Order {
    process: Arc<Process>,
    role: Role,
    asker: Arc<Thread>,
    party: Arc<Party>,
    /// An errno's reason stays with the thread that gave it, so it is passed on here.
    outcome: Arc<Once<core::result::Result<(), (Errno, &'static str)>>>,
}

/// Those that have not been taken up yet.
static ORDERS: Lock<Vec<Order>> = Lock::new(Vec::new());

fn take_order(process: &Arc<Process>) -> Option<Order> {
    let mut orders = ORDERS.lock();
    orders.iter().position(|order| Arc::ptr_eq(&order.process, process)).map(|index| orders.swap_remove(index))
}

/// Why a process has not left, given the errno of that.
pub fn reason(errno: Errno) -> &'static str {
    errno.take_reason().filter(|why| !why.is_empty()).unwrap_or("the host has no room for the move")
}

/// Moves the task's process to plain Linux. `interrupted` is as for [`Task::freeze`], so a call is made again there. Here
/// the task is killed. After a failure it goes on as it was.
pub fn leave(task: &mut Task, interrupted: Option<Errno>, role: Role) -> Result<()> {
    task.check_may_resume()?;
    task.end_vfork()?;
    leave_with(task, interrupted, role, &Party::new(None)?)
}

/// The same for a call by which the process asks to be traced by `parent`, which leaves too.
pub fn leave_with_parent(task: &mut Task, parent: &Arc<Process>) -> Result<()> {
    task.check_may_resume().and_then(|()| parent.check_may_resume())?;
    task.end_vfork()?;
    let (thread, party) = (task.caller.thread.clone(), Party::new(None)?);
    // The parent takes its children along.
    ask(&thread, parent, Role::Tracer, &party, &mut || {
        if task.process.signals.is_frozen() {
            stop(task, Some(ERESTARTNOINTR));
        }
        task.caller.signals.run_work();
    })?;
    // It may have ended instead.
    if task.process.is_away() { Ok(()) } else { leave_with(task, Some(ERESTARTNOINTR), Role::Plain, &party) }
}

/// Has a process leave for a tracer on Linux, whose signal had this value. The running thread is no task.
pub fn leave_for_tracer(thread: &Arc<Thread>, process: &Arc<Process>, value: u64) {
    let name = Name::new(&[(AF_UNIX as u16).as_bytes(), &[0], &rendezvous(value)]);
    let connect = || {
        let tracer = identity::assume_pod().and_then(|()| socket::open(AF_UNIX, SOCK_STREAM, 0))?;
        socket::connect(&tracer, &name).map(|()| tracer)
    };
    // If nobody listens, the tracer has given up.
    let Ok(party) = host_call(connect).and_then(|tracer| Party::new(Some(tracer))) else { return };
    if let Err(errno) = process.check_may_resume().and_then(|()| ask(thread, process, Role::Plain, &party, &mut || {}))
    {
        let (name, pid, why) = (process.name(), process.pid, reason(errno));
        notice(format!("{name} (pid {pid}) is wanted by a tracer, which needs plain Linux, but {why}"));
    }
}

/// What a task does while its process is held: it leaves if another has asked for that, and otherwise [freezes](Task::freeze).
pub fn stop(task: &mut Task, interrupted: Option<Errno>) {
    let Some(Order { role, asker, party, outcome, .. }) = take_order(&task.process) else {
        return task.freeze(interrupted);
    };
    let left = task.end_vfork().and_then(|()| depart(task, interrupted, role, &party));
    drop(party);
    outcome.get_or_init(|| left.map_err(|errno| (errno, errno.take_reason().unwrap_or_default())));
    asker.wake();
}

fn leave_with(task: &mut Task, interrupted: Option<Errno>, role: Role, party: &Arc<Party>) -> Result<()> {
    while !task.caller.thread.is_killed() {
        match task.process.hold(&task.caller.thread, &|| {}) {
            Some(_hold) => return depart(task, interrupted, role, party),
            // Another is moving the process, or it is being dumped.
            None => stop(task, interrupted),
        }
    }
    Ok(())
}

/// Has another process leave, and waits for that. `meanwhile` does what others may be waiting for the running thread to do.
fn ask(
    asker: &Arc<Thread>,
    process: &Arc<Process>,
    role: Role,
    party: &Arc<Party>,
    meanwhile: &mut dyn FnMut(),
) -> Result<()> {
    let (outcome, deadline) = (Arc::new(Once::new()), sched::now() + PATIENCE_NS);
    let order = || Order {
        process: process.clone(),
        role,
        asker: asker.clone(),
        party: party.clone(),
        outcome: outcome.clone(),
    };
    let mut hold = None;
    loop {
        hold = hold.or_else(|| process.hold(asker, &|| ORDERS.lock().push(order())));
        meanwhile();
        if let Some(outcome) = outcome.get() {
            return outcome.map_err(|(errno, reason)| errno.because(reason));
        }
        let has_gone = process.has_ended() || process.is_away();
        let is_over = has_gone || asker.is_killed() || sched::now() > deadline;
        if is_over && (hold.is_none() || take_order(process).is_some()) {
            let stuck = || EAGAIN.because("a process that must leave too is stuck in a call that no signal ends");
            return if has_gone { Ok(()) } else { Err(stuck()) };
        }
        sched::park(asker, Some(sched::now() + LOOK_NS));
    }
}

/// The move itself, of a process that is held.
fn depart(task: &mut Task, interrupted: Option<Errno>, role: Role, party: &Arc<Party>) -> Result<()> {
    let (members, threads): (Vec<_>, Vec<_>) = task.collect_threads(interrupted)?.into_iter().unzip();
    let (task, pid) = (&*task, task.caller.pid);
    task.check_threads_may_resume(&members)?;
    let frames: Vec<_> = threads.iter().map(|thread| (thread.tid, thread.on_linux(&task.memory))).collect();
    let (mut restorer, mut ids) = (Restorer::new(task, &frames)?, ThreadIds::new(pid, &threads));
    for (thread, (_, frame)) in threads.iter().zip(&frames) {
        ids.search_thread(&restorer, &task.memory, thread, frame);
    }
    let own = descriptors::describe(task, &mut restorer)?;
    memory::describe(task, &mut restorer, &mut ids)?;
    let ends = [restorer.lend(&party.barrier[0])?, restorer.lend(&party.barrier[1])?];
    party.tracer.iter().try_for_each(|tracer| restorer.lend(tracer).map(drop))?;
    state::describe(task, &mut restorer);
    let with_new_ids = restorer.aside(|restorer| {
        ids.renumber(restorer);
        descriptors::rebuild(own, restorer);
        state::timers(task, restorer)
    })?;

    let Children { running, .. } = task.process.children_to_take()?;
    for other in running.iter().chain(&task.dependants()?) {
        // The other may be waiting for this one, to move their memory to another space.
        ask(&task.caller.thread, other, Role::Plain, party, &mut || _ = task.caller.signals.run_work())?;
    }
    let Children { running, ended, reaped } = task.process.children_to_take()?;
    if !running.is_empty() || !task.dependants()?.is_empty() || task.caller.thread.is_killed() {
        return Err(EINTR.because("the process has been killed, or another that must leave too has just appeared"));
    }
    let launch = restorer.launch()?;
    for (child, status) in &ended {
        child.standin.call(&task.caller.thread, Request::EndAs(*status), &[&party.barrier[0]]).map_err(|_| EPERM)?;
    }
    let ended = ended.iter().map(|(child, _)| child.pid).collect();
    task.resume_on_linux(launch, members, role, |signals| {
        state::actions(&mut restorer, signals);
        threads::start_others(&mut restorer, pid, &threads, signals)?;
        restorer.append(with_new_ids);
        state::meet(&mut restorer, ends, reaped, ended);
        threads::become_first(&mut restorer, pid, &threads, signals);
        state::signal(&mut restorer, pid, signals);
        restorer.finish()
    })
}
