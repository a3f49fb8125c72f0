//! Leaving for plain Linux in the middle of a program, for a call that no monitor can answer. `docs/native.md` tells the whole.
//!
//! The monitor writes the process down as a small program, the *restorer*, and the stand-in executes that. It rebuilds the
//! process with ordinary syscalls, and returns to the call, which the kernel then makes.
//!
//! | File | Holds |
//! | --- | --- |
//! | this one | Which processes leave, and in which order |
//! | `restorer` | That program's file |
//! | `memory`, `descriptors`, `state` | Its steps |
//!
//! Only the kernel can tell a process on Linux about its children, so they leave too, before it. All who leave together
//! wait at one [`Barrier`], so that none finds another half built.

mod descriptors;
mod memory;
mod restorer;
mod state;

use alloc::sync::Arc;
use alloc::vec::Vec;

use sinter_control::standin::Request;
use sinter_machine::sys::io;
use sinter_machine::{HostFd, Lock, Once};

use self::restorer::Restorer;
use crate::abi::errno::{EAGAIN, EINTR, EPERM, ERESTARTNOINTR};
use crate::abi::{Errno, Result};
use crate::process::domain::Children;
use crate::process::{Process, Task};
use crate::sched::{self, Thread};

/// How long a process has to get to the end of a syscall, once it is asked to leave.
const PATIENCE_NS: u64 = 10_000_000_000;

/// The reading and the writing end of a pipe. Each restorer closes its copy of the second, and waits for the hang-up.
type Barrier = [HostFd; 2];

/// One task's request that another process leave.
struct Order {
    process: Arc<Process>,
    asker: Arc<Thread>,
    barrier: Arc<Barrier>,
    /// An errno's reason stays with the thread that gave it, so it is passed on here.
    outcome: Arc<Once<core::result::Result<(), (Errno, &'static str)>>>,
}

/// Those that have not been taken up yet.
static ORDERS: Lock<Vec<Order>> = Lock::new(Vec::new());

fn take_order(process: &Arc<Process>) -> Option<Order> {
    let mut orders = ORDERS.lock();
    orders.iter().position(|order| Arc::ptr_eq(&order.process, process)).map(|index| orders.swap_remove(index))
}

/// Moves the task's process to plain Linux, where the present call is made again. Here the task is killed. If it names a
/// `companion`, that process leaves too. After a failure the task goes on as it was.
pub fn leave(task: &mut Task, companion: Option<&Arc<Process>>) -> Result<()> {
    // The rest of the pod, which may keep its first program here, may be just the companion.
    if task.process.is_root { task.process.check_may_resume() } else { task.check_may_resume() }?;
    let barrier = Arc::new(io::pipe()?);
    companion.map_or(Ok(()), |other| other.check_may_resume().and_then(|()| ask(task, other, &barrier, true)))?;
    // An ancestor has taken it along.
    if task.process.is_away() { Ok(()) } else { depart(task, Some(ERESTARTNOINTR), &barrier) }
}

/// Leaves, if another task has asked for that, and says whether one has. `interrupted` is as for [`Task::freeze`].
pub fn obey(task: &mut Task, interrupted: Option<Errno>) -> bool {
    let Some(Order { asker, barrier, outcome, .. }) = take_order(&task.process) else { return false };
    let left = depart(task, interrupted, &barrier);
    drop(barrier);
    outcome.get_or_init(|| left.map_err(|errno| (errno, errno.take_reason().unwrap_or_default())));
    asker.wake();
    true
}

/// Has another process leave, and waits for that. A task that is `in_call` may be asked to leave by that one in turn.
fn ask(task: &mut Task, process: &Arc<Process>, barrier: &Arc<Barrier>, in_call: bool) -> Result<()> {
    let (asker, outcome) = (task.caller.thread.clone(), Arc::new(Once::new()));
    let order =
        Order { process: process.clone(), asker: asker.clone(), barrier: barrier.clone(), outcome: outcome.clone() };
    let _hold = process.hold(&asker, || ORDERS.lock().push(order))?;
    let deadline = sched::now() + PATIENCE_NS;
    loop {
        if let Some(outcome) = outcome.get() {
            return outcome.map_err(|(errno, reason)| errno.because(reason));
        }
        if in_call && obey(task, Some(ERESTARTNOINTR)) && task.process.is_away() {
            return Ok(());
        }
        let has_ended = process.has_ended() || (process.is_away() && process.members().is_empty());
        if (has_ended || asker.is_killed() || sched::now() > deadline) && take_order(process).is_some() {
            let stuck = || EAGAIN.because("a process that must leave too is stuck in a call that no signal ends");
            return if has_ended { Ok(()) } else { Err(stuck()) };
        }
        // The other may be waiting for this one, to move their memory to another space.
        task.caller.signals.run_work();
        sched::park(&asker, Some(sched::now() + 1_000_000));
    }
}

fn depart(task: &mut Task, interrupted: Option<Errno>, barrier: &Arc<Barrier>) -> Result<()> {
    task.check_may_resume()?;
    let mut restorer = Restorer::new(task)?;
    let own = descriptors::describe(task, &mut restorer)?;
    memory::describe(task, &mut restorer)?;
    let ends = [restorer.lend(&barrier[0])?, restorer.lend(&barrier[1])?];
    descriptors::rebuild(own, &mut restorer);
    state::describe(task, &mut restorer)?;

    let Children { running, .. } = task.process.children_to_take()?;
    running.iter().try_for_each(|child| ask(task, child, barrier, false))?;
    let Children { running, ended, reaped } = task.process.children_to_take()?;
    if !running.is_empty() || task.caller.thread.is_killed() {
        return Err(EINTR.because("the process has been killed, or has adopted a child"));
    }
    let launch = restorer.launch()?;
    for (child, status) in &ended {
        child.standin.call(&task.caller.thread, Request::EndAs(*status), &[&barrier[0]]).map_err(|_| EPERM)?;
    }
    let (ended, frame) = (ended.iter().map(|(child, _)| child.pid).collect(), state::frame(task, interrupted));
    task.resume_on_linux(launch, |signals| {
        state::meet(&mut restorer, ends, reaped, ended);
        state::signal(&mut restorer, task.caller.pid, signals);
        restorer.finish(frame)
    })
}
