//! Work that one thread leaves for another, like Linux's `task_work`.
//!
//! It interrupts the thread as a signal does, but the guest must not notice. So the thread does the work in the middle
//! of its call, which then goes on.

use sinter_machine::Once;

use crate::sched::Thread;

static RUN: Once<fn(&Thread) -> bool> = Once::new();

/// Says how a thread does the work that was left for it. `run` returns whether there was any.
pub fn set_work_runner(run: fn(&Thread) -> bool) {
    RUN.get_or_init(|| run);
}

/// Does the work that was left for the running thread, and says whether there was any. It may wait.
#[cold]
pub fn run_work(thread: &Thread) -> bool {
    RUN.get().is_some_and(|run| run(thread))
}

/// Whether a long call must end early for a signal. It may wait.
#[inline]
pub fn is_signalled(thread: &Thread) -> bool {
    thread.is_interrupted() && (!run_work(thread) || thread.is_interrupted())
}
