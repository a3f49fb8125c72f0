//! Work that no guest is there to do. Its threads exist only while there is some.

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use sinter_machine::Lock;

use crate::net::namespace;
use crate::sched::{self, Thread};

type Chore = Box<dyn FnOnce() + Send>;

/// Threads in the home space, and the work that waits for them.
pub(super) struct Pool {
    most_threads: usize,
    state: Lock<State>,
}

struct State {
    waiting: VecDeque<Chore>,
    threads: usize,
}

impl Pool {
    pub const fn new(most_threads: usize) -> Self {
        Self { most_threads, state: Lock::new(State { waiting: VecDeque::new(), threads: 0 }) }
    }

    /// If no thread can be had, the chore waits for the next one.
    pub fn add(&'static self, chore: Chore) {
        let mut state = self.state.lock();
        state.waiting.push_back(chore);
        if state.threads == self.most_threads {
            return;
        }
        state.threads += 1;
        drop(state);
        let thread = Thread::new();
        match (namespace::home(), thread.prepare()) {
            (Some(home), Ok(launch)) => launch.start(home, move || self.work(&thread)),
            _ => self.state.lock().threads -= 1,
        }
    }

    /// Whether more chores wait than its threads could soon do.
    pub fn is_full(&self) -> bool {
        self.state.lock().waiting.len() > 8 * self.most_threads
    }

    fn work(&self, thread: &Thread) {
        loop {
            let mut state = self.state.lock();
            let Some(chore) = state.waiting.pop_front() else { return state.threads -= 1 };
            drop(state);
            chore();
            sched::checkpoint(thread);
        }
    }
}

/// Has `chore` done soon, after those before it. Whatever another process could hold up belongs in the
/// [quarantine](super::quarantine).
pub(super) fn add(chore: impl FnOnce() + Send + 'static) {
    static CHORES: Pool = Pool::new(1);
    CHORES.add(Box::new(chore));
}
