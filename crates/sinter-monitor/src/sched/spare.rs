//! Workers without a lane, and host calls that may sleep.
//!
//! A host call is made directly, by the worker that runs the thread. While a crew makes any, one spare worker is its
//! sentinel: it takes the lane of a worker that it finds in the same call twice.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, compiler_fence};

use sinter_machine::sys::futex;
use sinter_machine::sys::memory::synchronize_threads;
use sinter_machine::{Lock, Result, clock, spawn, worker};

use super::crew::Crew;
use super::lane::{self, Lane};
use super::thread::{self, NEVER};
use super::{idle, overseer, pace, switch};

const SENTINEL_PERIOD_NS: u64 = 2_000_000;
/// After so many periods in which no call has slept, the sentinel looks only when the kernel ticks.
const KEEN_PERIODS: u32 = 8;

/// What a spare worker is asked to do.
#[derive(Clone, Copy)]
pub(super) enum Job {
    Lane(&'static Lane),
    Sentinel,
    Overseer,
}

#[derive(Default)]
struct Board {
    jobs: Vec<Job>,
    /// Spare workers that no posted job is meant for.
    unclaimed: usize,
}

/// A crew's spare workers.
#[derive(Default)]
pub(super) struct Spares {
    board: Lock<Board>,
    /// Changes whenever the board does. Spares sleep on it.
    news: AtomicU32,
    /// 1 while there is a sentinel, who sleeps on it.
    has_sentinel: AtomicU32,
    /// What the crew's lookout is doing.
    pub(super) lookout: AtomicU32,
}

impl Spares {
    pub(super) fn reset(&self) {
        *self.board.lock() = Board::default();
        self.has_sentinel.store(0, SeqCst);
        self.lookout.store(0, SeqCst);
    }

    fn announce(&self, count: u32) {
        self.news.fetch_add(1, SeqCst);
        futex::wake(&self.news, count);
    }
}

/// Makes the calling host thread the first worker of `crew`. Returns when the crew has finished.
pub fn work(crew: &'static Crew) {
    employ(crew, Job::Lane(&crew.lanes()[0]));
}

/// Gives a job to a spare worker, or to a new one. The caller must be in the crew's space.
pub(super) fn hire(crew: &'static Crew, job: Job) -> Result<()> {
    if offer(crew, || Some(job)) { Ok(()) } else { spawn::thread(Box::new(move || employ(crew, job))) }
}

/// If a spare worker is idle, gives it the job that `choose` may have. Says whether it did.
fn offer(crew: &Crew, choose: impl FnOnce() -> Option<Job>) -> bool {
    let mut board = crew.spares.board.lock();
    let Some(job) = (board.unclaimed != 0).then(choose).flatten() else { return false };
    board.unclaimed -= 1;
    board.jobs.push(job);
    drop(board);
    crew.spares.announce(1);
    true
}

/// Makes an idle spare the crew's sentinel, if it has one and no sentinel. The caller may be in any space.
pub(super) fn post_idle_spare(crew: &Crew) {
    offer(crew, || (crew.spares.has_sentinel.swap(1, SeqCst) == 0).then_some(Job::Sentinel));
}

fn employ(crew: &'static Crew, first: Job) {
    let mut job = Some(first);
    while let Some(present) = job {
        match present {
            Job::Lane(lane) => idle::serve(lane),
            Job::Sentinel => keep_watch(crew).into_iter().for_each(idle::serve),
            Job::Overseer => overseer::serve(crew),
        }
        job = await_job(crew);
    }
}

fn await_job(crew: &'static Crew) -> Option<Job> {
    let spares = &crew.spares;
    let others = {
        let mut board = spares.board.lock();
        board.unclaimed += 1;
        board.unclaimed > 1
    };
    loop {
        let news = spares.news.load(SeqCst);
        if let Some(job) = spares.board.lock().jobs.pop() {
            return Some(job);
        }
        if crew.is_finished() {
            if others {
                spares.announce(i32::MAX as u32);
            }
            if spares.has_sentinel.swap(0, SeqCst) != 0 {
                futex::wake(&spares.has_sentinel, 1);
            }
            super::lookout::dismiss(crew);
            overseer::vacate(crew);
            return None;
        }
        futex::wait(&spares.news, news, None);
    }
}

/// Watches until a period passes with no host call, or until it has taken a lane.
fn keep_watch(crew: &'static Crew) -> Option<&'static Lane> {
    let (lanes, on_duty) = (crew.lanes(), &crew.spares.has_sentinel);
    let calls = |lane: &Lane| lane.host_calls.load(SeqCst);
    let mut seen: Vec<u64> = lanes.iter().map(calls).collect();
    let mut periods = 0;
    loop {
        let seen_at = clock::rough();
        let more_ns = if periods < KEEN_PERIODS { 0 } else { pace::until_kernel_tick(seen_at + SENTINEL_PERIOD_NS) };
        futex::wait(on_duty, 1, Some(SENTINEL_PERIOD_NS + more_ns));
        periods = KEEN_PERIODS.min(periods + 1);
        let mut busy = false;
        for (lane, seen) in lanes.iter().zip(&mut seen) {
            if *seen % 2 == 1 && *seen == calls(lane) && take_over(lane, *seen, seen_at) {
                stand_down(crew, |crew| _ = post_sentinel(crew));
                return Some(lane);
            }
            let is_left_to_others = is_left_to_lookout(lane) || overseer::answers_for(lane, seen_at);
            busy |= core::mem::replace(seen, calls(lane)) != *seen && !is_left_to_others;
        }
        if !busy || crew.is_finished() {
            stand_down(crew, |crew| busy = crew.spares.has_sentinel.swap(1, SeqCst) == 0);
            if !busy {
                return None;
            }
        }
    }
}

/// Takes a lane from a worker that has been in the call `number` since `seen_at`, unless it has just returned.
///
/// A worker ends a call with plain stores, so the sentinel pays for the agreement. After the barrier, either the worker
/// is seen to have returned, or it will see the challenge, and the two race for the lane with atomic instructions.
fn take_over(lane: &Lane, number: u64, seen_at: u64) -> bool {
    let Some(worker) = lane.worker.get() else { return false };
    worker.stuck_since.store(seen_at, Relaxed);
    // Where the host has no barrier, the period that a challenge has stood for does as well.
    let is_told = worker.is_challenged.swap(true, SeqCst);
    (synchronize_threads().is_ok() || is_told)
        && worker.is_replaceable.load(SeqCst)
        && lane.host_calls.compare_exchange(number, number + 1, SeqCst, SeqCst).is_ok()
}

/// Gives up the sentinel's post, and calls `if_needed` if a worker is in a host call all the same.
fn stand_down(crew: &'static Crew, if_needed: impl FnOnce(&'static Crew)) {
    crew.spares.has_sentinel.store(0, SeqCst);
    // Workers announce a call with a plain store. This makes those visible that did not see the post given up.
    let _ = synchronize_threads();
    if crew.lanes().iter().any(|lane| lane.host_calls.load(SeqCst) % 2 == 1 && !is_left_to_lookout(lane)) {
        if_needed(crew);
    }
}

/// Whether only a host event, or a thread that returns from the host, could give the lane other work. Its calls then need
/// no sentinel until the lookout, or that thread, [posts one](resume_watch). With other CPUs, a sentinel costs the worker nothing.
#[inline]
fn is_left_to_lookout(lane: &Lane) -> bool {
    lane.is_relieved.load(SeqCst)
        && !lane.has_company
        && lane.len() == 0
        && !lane.desk.is_owing()
        && lane.crew.timers.next() == NEVER
        && !Crew::has_others()
}

/// Whether the overseer can post a sentinel, should the caller stay in its host call.
#[inline]
fn is_left_to_overseer(lane: &Lane) -> bool {
    overseer::has(lane) && lane.crew.spares.board.lock().unclaimed != 0
}

/// Posts a sentinel if the lane is in a host call that was [left to the lookout](is_left_to_lookout) until now. The
/// caller must be in the lane's space.
pub(super) fn resume_watch(lane: &Lane) {
    if lane.has_company {
        return;
    }
    // As in `stand_down`.
    let _ = synchronize_threads();
    if lane.host_calls.load(SeqCst) % 2 == 1 {
        let _ = post_sentinel(lane.crew);
    }
}

#[cold]
fn post_sentinel(crew: &'static Crew) -> Result<()> {
    if crew.spares.has_sentinel.swap(1, SeqCst) != 0 {
        return Ok(());
    }
    hire(crew, Job::Sentinel).inspect_err(|_| crew.spares.has_sentinel.store(0, SeqCst))
}

/// Whether anything would have to wait for a worker of this lane that sleeps.
#[inline]
fn others_could_run(lane: &Lane) -> bool {
    let crew = lane.crew;
    !crew.has_one_thread() || crew.has_watches() || super::device::exists() || crew.timers.next() != NEVER
}

/// Makes a host call that seldom sleeps. `call` must not wake, wait or use a timer, and the caller must hold no lock.
/// The thread may be on another worker afterwards.
#[inline(always)]
pub fn host_call<R>(call: impl FnOnce() -> R) -> R {
    // `call` stands here once, so that it is inlined: each return that follows a syscall is mispredicted.
    let announced = announce_call();
    let result = call();
    if let Some((lane, number)) = announced {
        let worker = worker::current();
        worker.is_replaceable.store(false, Relaxed);
        compiler_fence(SeqCst);
        if worker.is_challenged.load(Relaxed) {
            meet_challenge(lane, number);
        } else {
            lane.host_calls.store(number + 1, Release);
            worker::set_local(Some(lane));
        }
    }
    result
}

/// Ends the call `number` for a worker whose lane the sentinel may have [taken](take_over).
#[cold]
fn meet_challenge(lane: &'static Lane, number: u64) {
    worker::current().is_challenged.store(false, SeqCst);
    match lane.host_calls.compare_exchange(number, number + 1, SeqCst, Relaxed) {
        Ok(_) => worker::set_local(Some(lane)),
        Err(_) => rejoin(true),
    }
}

/// Lets the sentinel take the caller's lane, unless nothing else could need it. Returns the lane and the call's number.
#[inline(always)]
fn announce_call() -> Option<(&'static Lane, u64)> {
    let lane = lane::current()?;
    lane.desk.forget_look();
    if !others_could_run(lane) {
        lane.ring_bells();
        return None;
    }
    let number = lane.host_calls.load(Relaxed) + 1;
    worker::current().is_replaceable.store(true, Relaxed);
    lane.host_calls.store(number, Release);
    compiler_fence(SeqCst);
    if lane.crew.spares.has_sentinel.load(Relaxed) == 0 && !is_left_to_lookout(lane) && !is_left_to_overseer(lane) {
        // Without a host thread to spare, the call is made all the same, and the lane waits for it.
        let _ = post_sentinel(lane.crew);
    }
    // The lane may be taken at any moment now, so a call within this one must not find it.
    worker::set_local::<Lane>(None);
    Some((lane, number))
}

/// Like [`slow_host_call`], for a call that ends by itself, as a flush does. A thread that is alone keeps its lane.
pub fn lengthy_host_call<R>(call: impl FnOnce() -> R) -> R {
    let Some(lane) = lane::current().filter(|lane| overseer::has(lane) && others_could_run(lane)) else {
        return slow_host_call(call);
    };
    lane.desk.run_errands();
    lane.ring_bells();
    host_call(call)
}

/// Like [`host_call`], for a call that usually sleeps: the lane goes to a spare worker at once.
pub fn slow_host_call<R>(call: impl FnOnce() -> R) -> R {
    // Even a thread that is alone gives its lane up, for one from another space may come to read its memory.
    let Some(lane) = lane::current() else { return call() };
    lane.desk.run_errands();
    lane.desk.forget_look();
    worker::current().set_tick(0);
    if hire(lane.crew, Job::Lane(lane)).is_err() {
        super::tick::ensure();
        return host_call(call);
    }
    worker::set_local::<Lane>(None);
    thread::with_current(|thread| thread.inspect(|thread| switch::charge(thread, clock::rough())).is_some());
    let result = call();
    rejoin(false);
    result
}

/// Queues the running thread, whose worker has lost its lane.
#[cold]
fn rejoin(was_taken: bool) {
    thread::with_current(|thread| {
        let Some(thread) = thread else { return };
        if was_taken {
            // The thread pays for its run up to when the sentinel first saw it in this call.
            switch::charge(thread, worker::current().stuck_since.load(Relaxed));
        }
        switch::leave(thread, false);
    });
}
