//! The contexts of libaio: io_setup(2).

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;

use sinter_machine::Lock;

use super::Outcome;
use crate::abi::errno::{EAGAIN, EINVAL};
use crate::abi::{Address, Events, Result};
use crate::file::OpenFile;
use crate::identity::Caller;
use crate::sched::{Scheduler, Thread};
use crate::wait::{Until, WaitQueue};

/// What a request is known by, and who is told of its end.
#[derive(Clone)]
pub struct Event {
    /// The guest's own word for it.
    pub data: u64,
    /// Where its `iocb` is.
    pub request: Address,
    /// The eventfd that it signals.
    pub eventfd: Option<OpenFile>,
}

#[derive(Default)]
struct State {
    /// How many requests have been started and have not completed.
    running: usize,
    completed: VecDeque<(Event, Outcome)>,
    /// The threads that wait for a file to be ready, each with its request.
    polls: Vec<(Address, Arc<Thread>)>,
    is_destroyed: bool,
}

/// One context.
pub struct Context {
    /// How many requests it was made for.
    pub size: u32,
    state: Lock<State>,
    changes: WaitQueue,
}

impl Context {
    /// Takes a place for a request, which must be [completed](Context::complete).
    pub fn reserve(&self) -> Result<()> {
        let mut state = self.state.lock();
        // Linux makes room for twice as many as were asked for, and for a page of events at least.
        if state.running + state.completed.len() >= (2 * self.size as usize).max(126) {
            return Err(EAGAIN.because("the context is full"));
        }
        state.running += 1;
        Ok(())
    }

    /// Ends a request.
    pub fn complete(&self, caller: &Caller, mut event: Event, outcome: Outcome) {
        let (eventfd, mut state) = (event.eventfd.take(), self.state.lock());
        state.running -= 1;
        state.completed.push_back((event, outcome));
        drop(state);
        eventfd.inspect(|eventfd| super::signal(eventfd, caller));
        self.changes.wake(Events::IN);
    }

    /// Completes a request once `file` has any of the `wanted` events.
    pub fn poll(
        self: &Arc<Self>,
        caller: &Caller,
        scheduler: &'static Scheduler,
        file: OpenFile,
        wanted: Events,
        event: Event,
    ) {
        let (thread, context) = (Thread::new(), self.clone());
        let ask = move |file: &OpenFile| {
            Some(file.file.readiness(wanted) & (wanted | Events::ALWAYS)).filter(|it| !it.is_empty())
        };
        let launch = match ask(&file).map_or_else(|| thread.prepare().map(Err), |found| Ok(Ok(found))) {
            Ok(Err(launch)) => launch,
            Ok(Ok(found)) => return self.complete(caller, event, Ok(found.bits() as usize).into()),
            Err(errno) => return self.complete(caller, event, Err(errno).into()),
        };
        self.state.lock().polls.push((event.request, thread.clone()));
        let caller = caller.on(thread);
        launch.start(scheduler, move || {
            let is_own = |(_, thread): &(Address, Arc<Thread>)| Arc::ptr_eq(thread, &caller.thread);
            let is_cancelled =
                || Some(context.state.lock()).is_some_and(|it| it.is_destroyed || !it.polls.iter().any(is_own));
            let attempt = || if is_cancelled() { Some(Events::empty()) } else { ask(&file) };
            let found =
                file.file.wait_queue().and_then(|queue| queue.wait(&caller.thread, wanted, Until::Done, attempt).ok());
            context.state.lock().polls.retain(|poll| !is_own(poll));
            context.complete(&caller, event, Ok(found.map_or(0, |found| found.bits() as usize)).into());
        });
    }

    /// Has a poll complete with no event. Nothing else can be cancelled, as on Linux.
    pub fn cancel(&self, request: Address) -> Result<()> {
        let mut state = self.state.lock();
        let index = state.polls.iter().position(|(own, _)| own.0 == request.0).ok_or(EINVAL)?;
        state.polls.swap_remove(index).1.wake();
        Ok(())
    }

    /// The oldest completion, which is waited for if there is an `until`.
    pub fn take(&self, thread: &Arc<Thread>, until: Option<Until>) -> Result<Option<(Event, Outcome)>> {
        let attempt = || {
            let mut state = self.state.lock();
            if state.is_destroyed { Some(Err(EINVAL)) } else { state.completed.pop_front().map(Ok) }
        };
        match (attempt(), until) {
            (None, Some(until)) => self.changes.wait(thread, Events::IN, until, attempt)?.map(Some),
            (found, _) => found.transpose(),
        }
    }

    /// Makes a completion that the guest could not be given the oldest again.
    pub fn put_back(&self, event: Event, outcome: Outcome) {
        self.state.lock().completed.push_front((event, outcome));
        self.changes.wake(Events::IN);
    }

    /// Cancels what can be cancelled, and waits for the rest.
    fn destroy(&self, thread: &Arc<Thread>) {
        let mut state = self.state.lock();
        state.is_destroyed = true;
        state.polls.iter().for_each(|(_, thread)| thread.wake());
        drop(state);
        self.changes.wake(Events::IN);
        let _ = self.changes.wait(thread, Events::IN, Until::Done, || (self.state.lock().running == 0).then_some(()));
    }
}

/// A process's contexts, by their ids.
#[derive(Default)]
pub struct Contexts(Lock<BTreeMap<usize, Arc<Context>>>);

impl Contexts {
    /// Adds one.
    pub fn add(&self, id: usize, size: u32) {
        self.0.lock().insert(id, Arc::new(Context { size, state: Lock::default(), changes: WaitQueue::new() }));
    }

    /// Finds one.
    pub fn get(&self, id: usize) -> Result<Arc<Context>> {
        self.0.lock().get(&id).cloned().ok_or_else(|| EINVAL.because("there is no such context"))
    }

    /// The id and the size of each.
    pub fn sizes(&self) -> Vec<(usize, u32)> {
        self.0.lock().iter().map(|(id, context)| (*id, context.size)).collect()
    }

    /// Whether any has a request that the guest has not seen the end of.
    pub fn are_busy(&self) -> bool {
        self.0.lock().values().map(|context| context.state.lock()).any(|it| it.running + it.completed.len() != 0)
    }

    /// `io_destroy`.
    pub fn destroy(&self, id: usize, thread: &Arc<Thread>) -> Result<()> {
        let context = self.0.lock().remove(&id);
        context.map(|context| context.destroy(thread)).ok_or(EINVAL)
    }

    /// The same for all, so that no write lands after the program has ended.
    pub fn destroy_all(&self, thread: &Arc<Thread>) {
        let all = core::mem::take(&mut *self.0.lock());
        all.values().for_each(|context| context.destroy(thread));
    }
}
