//! What a task does about signals on its way back to guest code.

use linux_raw_sys::general::{SA_NODEFER, SA_RESTART};
use sinter_control::watch::Step;

use crate::abi::Errno;
use crate::abi::errno::{EINTR, ERESTARTNOINTR, ERESTARTSYS};
use crate::observe;
use crate::process::Task;
use crate::signal::{Action, Next, SigInfo, Signal};
use crate::wait::{self, Until};

const SYSCALL_INSTRUCTION_BYTES: u64 = 2;

/// A syscall that a signal has ended. Its number is still in rax.
pub(super) struct Interrupted {
    /// One of the restart errnos.
    pub(super) errno: Errno,
}

impl Interrupted {
    /// A call that has its result, and only needs its signal mask put back.
    pub(super) const FINISHED: Self = Self { errno: EINTR };

    /// Makes the call start again, or fail, depending on the handler that is about to run.
    fn settle(self, task: &mut Task, handler: Option<&Action>) {
        let restarts = match self.errno {
            EINTR => return,
            ERESTARTNOINTR => true,
            ERESTARTSYS => handler.is_none_or(|action| action.has(SA_RESTART)),
            _ => handler.is_none(),
        };
        if restarts {
            task.context.rip = task.context.rip.wrapping_sub(SYSCALL_INSTRUCTION_BYTES);
        } else {
            task.context.rax = EINTR.0.wrapping_neg();
        }
    }
}

/// Takes the task's pending signals. False if it must end.
#[inline(never)]
pub(super) fn deliver(task: &mut Task, mut call: Option<Interrupted>) -> bool {
    loop {
        // Its first fault may come before the news of its space's death.
        if task.memory.is_lost() {
            task.process.signals.end(Signal::SIGKILL.number());
        }
        match task.caller.signals.next() {
            Next::Exit => {
                super::crash::attend(task);
                crate::syscall::uring::abandon(task);
                return false;
            }
            Next::Work => _ = task.caller.signals.run_work(),
            Next::Requests => crate::syscall::uring::attend(task),
            Next::Stop(signal) => task.process.stop(signal),
            Next::Freeze => crate::native::stop(task, call.as_ref().map(|call| call.errno)),
            Next::Pause => {
                let continued =
                    || (!task.process.signals.is_stopped() || task.process.signals.is_frozen()).then_some(());
                // If it is killed instead, the next round says so.
                let _ = wait::block_until(&task.caller.thread, Until::Killed, continued);
            }
            Next::Handle(info, action) => {
                call.take().into_iter().for_each(|call| call.settle(task, Some(&action)));
                enter_handler(task, &info, &action);
            }
            Next::Resume => {
                call.take().into_iter().for_each(|call| call.settle(task, None));
                match task.saved_mask.take() {
                    Some(mask) => task.caller.signals.set_blocked(mask),
                    None => return true,
                }
            }
        }
    }
}

fn enter_handler(task: &mut Task, info: &SigInfo, action: &Action) {
    let (signals, signal) = (&task.caller.signals, info.signal());
    observe::trace(task.caller.pid, task.caller.tid, Step::Signal(signal.number()));
    task.resumed_deadline = None;
    let mask_after = task.saved_mask.take().unwrap_or(signals.blocked());
    task.memory.leave_stub(&mut task.context);
    let mut push = || task.frames.push(&mut task.context, info, action, mask_after).is_ok();
    // Under strict isolation, a page of the stack that has just been executed is not writable.
    if push() || (task.memory.withdraw_for_syscall(None) && push()) {
        let own = if action.has(SA_NODEFER) { action.mask } else { action.mask | signal.into() };
        signals.set_blocked(signals.blocked() | own);
    } else if signal == Signal::SIGSEGV {
        task.process.signals.end(signal.number());
    } else {
        signals.force(SigInfo::kernel(Signal::SIGSEGV));
    }
}
