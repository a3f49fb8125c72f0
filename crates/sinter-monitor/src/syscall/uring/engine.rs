//! A request's life: links, waits, timeouts and cancellation.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use linux_raw_sys::io_uring::*;
use sinter_machine::heap;

use super::operations::Step;
use super::queues::{Completion, Cursors, View};
use super::request::{DRAIN, Entry, HARD_LINK, LINK, Operation, Request, SKIP_SUCCESS, Wait};
use super::resources::Resources;
use super::{Ring, inbox_of};
use crate::abi::errno::{EALREADY, ECANCELED, EINVAL, ENOENT, ETIME};
use crate::abi::{Errno, Events, Result};
use crate::aio::{self, Waker};
use crate::file::OpenFile;
use crate::process::Task;
use crate::sched::{self, Expire, Timer};
use crate::space;

/// How often a request is tried in a row, before the others have their turn.
const MOST_TRIES: usize = 32;

/// What a ring's lock guards.
#[derive(Default)]
pub(super) struct State {
    pub(super) cursors: Cursors,
    /// The completions that are not in the queue yet.
    unposted: Vec<Completion>,
    /// How many there have been, but for those of timeouts.
    completions: u64,
    /// How many timeouts have expired or have reached their count.
    pub(super) timeouts: u64,
    /// The requests that wait, by their serial numbers.
    pub(super) waiting: BTreeMap<u64, Request>,
    last_serial: u64,
    /// The serial numbers of the timeouts that count completions.
    counting: Vec<u64>,
    /// The requests that are to be started, and those that a drain holds back.
    startable: VecDeque<Request>,
    held: VecDeque<Request>,
    /// Whether the request that was started last has asked for a drain.
    is_draining: bool,
    pub(super) resources: Resources,
    /// Completions for other rings, which are posted once this one is unlocked.
    pub(super) messages: Vec<(OpenFile, Completion)>,
}

impl State {
    /// That of a ring which was [idle](State::is_idle) in another domain.
    pub(super) fn resumed(cursors: Cursors, resources: Resources) -> Self {
        Self { cursors, resources, ..Self::default() }
    }

    /// Whether every request has ended, and has its completion in the queue.
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.held.is_empty() && self.unposted.is_empty()
    }
}

/// A task at work on a ring, which it has locked.
pub(super) struct Engine<'a> {
    pub(super) task: &'a mut Task,
    pub(super) state: &'a mut State,
    open: &'a OpenFile,
    ring: &'a Ring,
    view: Result<View<'a>>,
}

fn is_linked(entry: &Entry) -> bool {
    entry.flags & (LINK | HARD_LINK) != 0
}

impl Engine<'_> {
    /// Lets `work` use a ring, and then posts what has completed.
    pub(super) fn with<T>(task: &mut Task, open: &OpenFile, work: impl FnOnce(&mut Engine) -> T) -> Result<T> {
        let ring = Ring::of(open)?;
        let mut state = ring.state.lock();
        let view = ring.queues.view(&task.memory, &mut state.cursors);
        let mut engine = Engine { task, state: &mut state, open, ring, view };
        let outcome = work(&mut engine);
        engine.settle();
        engine.post();
        let messages = core::mem::take(&mut state.messages);
        drop(state);
        messages.into_iter().for_each(|(other, message)| Engine::send(task, &other, message));
        Ok(outcome)
    }

    fn send(task: &mut Task, to: &OpenFile, message: Completion) {
        let _ = Engine::with(task, to, |engine| engine.state.unposted.push(message));
    }

    fn post(&mut self) {
        let State { cursors, unposted, resources, .. } = &mut *self.state;
        let Some(view) = self.view.ok().filter(|_| !unposted.is_empty()) else { return };
        unposted.drain(..view.post(cursors, unposted).unwrap_or(0));
        self.ring.completions.wake(Events::READABLE);
        resources.eventfd.iter().filter(|_| view.wants_signal()).for_each(|it| aio::signal(it, &self.task.caller));
    }

    /// How many completions the guest can take.
    pub(super) fn completed(&mut self) -> Result<u32> {
        self.post();
        self.view?.completed(&self.state.cursors)
    }

    /// Takes up to `most` entries and starts them. Returns how many.
    pub(super) fn submit(&mut self, most: u32) -> Result<u32> {
        let view = self.view?;
        let count = view.submitted(&self.state.cursors)?.min(most);
        if count == 0 {
            return Ok(0);
        }
        heap::check_room((count as usize * size_of::<Request>()).max(2 * size_of_val(&self.state.unposted[..])))?;
        let entries = self.ring.queues.entries(&self.task.memory, &mut self.state.cursors)?;
        let (mut chain, mut taken) = (Vec::new(), 0);
        while taken < count
            && let Ok(Some(entry)) = view.take(&mut self.state.cursors, entries)
        {
            let is_stray = Operation::new(entry.operation) == Some(Operation::LinkTimeout) && chain.is_empty();
            let request = if is_stray {
                Err(EINVAL)
            } else {
                heap::check_room(0).and_then(|()| Request::new(&self.task.caller, entry))
            };
            let ends_batch = request.is_err() && !is_linked(&entry) && self.ring.flags & IORING_SETUP_SUBMIT_ALL == 0;
            chain.push((entry.data, request));
            taken += 1;
            if !is_linked(&entry) {
                self.begin(&mut chain);
            }
            if ends_batch || self.task.caller.thread.is_killed() {
                break;
            }
        }
        self.begin(&mut chain);
        view.release(&self.state.cursors).map(|()| taken)
    }

    /// Starts a chain of linked requests. If one is malformed, none is started.
    fn begin(&mut self, chain: &mut Vec<(u64, Result<Request>)>) {
        if chain.iter().any(|(_, request)| request.is_err()) {
            return chain.drain(..).for_each(|(data, request)| self.complete(data, request.and(Err(ECANCELED)), 0));
        }
        let mut requests = chain.drain(..).filter_map(|(_, request)| request.ok());
        let Some(mut first) = requests.next() else { return };
        first.links = requests.collect();
        self.state.held.push_back(first);
        self.settle();
    }

    /// Starts and ends whatever the last completions allow.
    fn settle(&mut self) {
        loop {
            let state = &mut *self.state;
            state.counting.retain(|serial| state.waiting.contains_key(serial));
            let is_reached = |serial: &&u64| state.waiting[*serial].target <= Some(state.completions);
            let drains =
                |request: &Request| request.links.iter().chain([request]).any(|it| it.entry.flags & DRAIN != 0);
            if let Some(request) =
                state.counting.iter().find(is_reached).copied().and_then(|it| state.waiting.remove(&it))
            {
                self.finish(request, Ok(0), 0, true);
            } else if let Some(request) = state.startable.pop_front() {
                self.start(request);
            } else if let Some(request) =
                state.held.pop_front_if(|next| state.waiting.is_empty() || !(state.is_draining || drains(next)))
            {
                state.is_draining = drains(&request);
                self.start(request);
            } else {
                return;
            }
        }
    }

    fn start(&mut self, mut request: Request) {
        // One call can start tens of thousands, and each can take long.
        sched::checkpoint(&self.task.caller.thread);
        if self.task.caller.thread.is_killed() {
            return self.finish(request, Err(ECANCELED), 0, false);
        }
        request.deadlines[1] =
            request.links.front().filter(|it| it.operation == Operation::LinkTimeout).and_then(Request::deadline);
        if request.operation == Operation::Timeout {
            request.deadlines[0] = request.deadline();
            request.target = Some(request.entry.offset as u32)
                .filter(|&it| it != 0)
                .map(|it| self.state.completions + u64::from(it));
        }
        self.drive(request);
    }

    /// Tries a request that waits again.
    pub(super) fn resume(&mut self, serial: u64) {
        self.state.waiting.remove(&serial).into_iter().for_each(|request| self.drive(request));
        self.settle();
    }

    /// What the request waits with.
    fn wait_of<'r>(&mut self, request: &'r mut Request) -> &'r mut Wait {
        let counts = request.target.is_some();
        request.wait.get_or_insert_with(|| {
            self.state.last_serial += 1;
            self.state.counting.extend(counts.then_some(self.state.last_serial));
            let waker = Waker::new(inbox_of(self.task), self.open, self.state.last_serial);
            Wait { waker, observed: None, timer: None, is_on_disk: false }
        })
    }

    /// Tries a request until it has completed or has to wait.
    fn drive(&mut self, mut request: Request) {
        let mut tries = 0;
        if request.operation == Operation::Poll && request.is_multishot() && self.file(&mut request).is_ok() {
            let events = Events::from_bits_truncate(request.entry.options) | Events::RDHUP;
            self.observe(&mut request, events);
        }
        let pause = loop {
            tries += 1;
            match self.attempt(&mut request) {
                Step::Done(result, flags, is_whole) => return self.finish(request, result, flags, is_whole),
                // As on Linux, a request that fills the queue must be submitted again.
                Step::More(result, flags) if self.is_full() => return self.finish(request, Ok(result), flags, true),
                Step::More(result, flags) => {
                    self.complete(request.entry.data, Ok(result), flags | IORING_CQE_F_MORE);
                    if request.operation == Operation::Poll {
                        break None;
                    } else if tries >= MOST_TRIES {
                        break Some(0);
                    }
                }
                Step::Await(events) => {
                    self.observe(&mut request, events);
                    // This has the host report the next change. It may also show one that has just come.
                    let found =
                        request.file.as_ref().map(|open| open.file.readiness(events) & (events | Events::ALWAYS));
                    match found.filter(|found| !found.is_empty()) {
                        None => break None,
                        // An error that the operation does not report would be tried for ever.
                        Some(_) if tries > 2 => break Some(1_000_000),
                        Some(_) => {}
                    }
                }
                Step::Later(pause) => break pause,
                Step::Disk(call) => {
                    let wait = self.wait_of(&mut request);
                    wait.is_on_disk = true;
                    call.start(&self.task.caller, space::home().scheduler(), wait.waker.clone().for_disk());
                    break None;
                }
            }
        };
        self.park(request, pause);
    }

    fn is_full(&mut self) -> bool {
        let size = self.ring.queues.shape.completion_entries as usize;
        let posted = self.view.and_then(|view| view.completed(&self.state.cursors));
        posted.map_or(true, |posted| posted as usize + self.state.unposted.len() >= size)
    }

    fn observe(&mut self, request: &mut Request, events: Events) {
        let file = request.file.clone();
        let wait = self.wait_of(request);
        if wait.observed.is_none() {
            file.iter()
                .filter_map(|open| open.file.wait_queue())
                .for_each(|it| it.observe(wait.waker.clone(), events, false));
            wait.observed = file;
        }
    }

    /// Has a request wait, for at most `pause` nanoseconds.
    fn park(&mut self, mut request: Request, pause: Option<u64>) {
        let (deadlines, is_on_disk) = (request.deadlines, request.wait.as_ref().is_some_and(|wait| wait.is_on_disk));
        if !is_on_disk && deadlines[1].is_some_and(|deadline| deadline <= sched::now()) {
            self.end_linked_timeout(&mut request.links, ETIME);
            return self.finish(request, Err(ECANCELED), 0, false);
        }
        let wait = self.wait_of(&mut request);
        let deadline =
            deadlines.into_iter().flatten().filter(|_| !is_on_disk).chain(pause.map(|it| sched::now() + it)).min();
        if pause == Some(0) {
            wait.waker.wake();
        } else if let Some(deadline) = deadline {
            let owner: Weak<dyn Expire> = Arc::<Waker>::downgrade(&wait.waker);
            wait.timer.get_or_insert_with(|| Timer::new(owner)).set(deadline);
        }
        self.state.waiting.insert(wait.waker.serial, request);
    }

    fn complete(&mut self, data: u64, result: Result<usize>, flags: u32) {
        let result = result.map_or_else(|errno| -errno.number(), |value| value as i32);
        self.state.unposted.push(Completion { data, result, flags });
        self.state.completions += 1;
    }

    /// Ends a request. Those that are linked to it start if it `is_whole`, and are cancelled if not.
    fn finish(&mut self, request: Request, result: Result<usize>, flags: u32, is_whole: bool) {
        let Request { entry, operation, mut links, .. } = request;
        self.state.timeouts += u64::from(operation == Operation::Timeout && result != Err(ECANCELED));
        if !is_whole || entry.flags & SKIP_SUCCESS == 0 {
            self.complete(entry.data, result, flags);
            self.state.completions -= u64::from(operation == Operation::Timeout);
        }
        self.end_linked_timeout(&mut links, ECANCELED);
        if !is_whole && entry.flags & HARD_LINK == 0 {
            let told = links.iter().filter(|_| entry.flags & SKIP_SUCCESS == 0);
            told.for_each(|link| self.complete(link.entry.data, Err(ECANCELED), 0));
        } else if let Some(mut next) = links.pop_front() {
            next.links = links;
            self.state.startable.push_back(next);
        }
    }

    /// Ends the first of some links, if that is a timeout. Neither errno counts as a failure.
    fn end_linked_timeout(&mut self, links: &mut VecDeque<Request>, errno: Errno) {
        let timeout = links.pop_front_if(|next| next.operation == Operation::LinkTimeout);
        timeout
            .filter(|it| it.entry.flags & SKIP_SUCCESS == 0)
            .inspect(|it| self.complete(it.entry.data, Err(errno), 0));
    }

    /// Cancels up to `most` of the requests that `picks`, and returns how many.
    pub(super) fn cancel(&mut self, most: usize, picks: impl Fn(&Request) -> bool) -> Result<usize> {
        let is_on_disk = |request: &Request| request.wait.as_ref().is_some_and(|wait| wait.is_on_disk);
        let found: Vec<_> =
            self.state.waiting.extract_if(.., |_, it| picks(it) && !is_on_disk(it)).take(most).collect();
        match found.len() {
            0 if self.state.waiting.values().any(picks) => Err(EALREADY),
            0 => Err(ENOENT),
            count => {
                found.into_iter().for_each(|(_, request)| self.finish(request, Err(ECANCELED), 0, false));
                Ok(count)
            }
        }
    }

    /// Cancels the task's own requests, and starts none that are linked to them.
    pub(super) fn cancel_own(&mut self) {
        let inbox = inbox_of(self.task);
        let is_own =
            |request: &Request| request.wait.as_ref().is_some_and(|wait| Arc::ptr_eq(&wait.waker.inbox, &inbox));
        self.state.waiting.values_mut().filter(|it| is_own(it)).for_each(|request| request.entry.flags &= !HARD_LINK);
        if self.state.waiting.values().all(is_own) {
            let held = core::mem::take(&mut self.state.held);
            held.into_iter().for_each(|mut request| {
                request.entry.flags &= !HARD_LINK;
                self.finish(request, Err(ECANCELED), 0, false);
            });
        }
        let _ = self.cancel(usize::MAX, is_own);
    }
}
