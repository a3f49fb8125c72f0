//! The checks of the scheduler's own protocol for sleeping and waking, under a driver that has no timers.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread::spawn;
use sinter_control::spawn::Class;

use crate::checks::model;
use crate::scheduler::tuning::STALL_NS;
use crate::scheduler::{self, Action, Entity, NEVER, Platform, Pod, Search, Settings, Sleep, Spare};
use crate::sys::futex;

const NOW: u64 = 1_000_000_000;

#[derive(Default)]
struct Model;

type Thread = Arc<Entity<Model>>;
type Space = &'static scheduler::Space<Model>;
type Worker = &'static scheduler::Worker<Model>;

impl Platform for Model {
    type Thread = Thread;
    type Space = ();
    type Worker = ();

    fn entity(thread: &Thread) -> &Entity<Self> {
        thread
    }
}

fn perform(action: Action<Model>) {
    if let Action::Wake(worker) = action {
        futex::wake(&worker.futex, 1);
    }
}

fn pod() -> &'static Pod<Model> {
    Box::leak(Box::new(Pod::new(Settings { workers: 1, cpus: 1, spins: false })))
}

/// A space with its first worker, which is searching.
fn open(pod: &'static Pod<Model>) -> (Space, Worker) {
    let space = scheduler::Space::new(pod, ());
    space.open(perform);
    (space, join(space))
}

fn join(space: Space) -> Worker {
    static IDS: AtomicUsize = AtomicUsize::new(0);
    let worker = &*Box::leak(Box::new(scheduler::Worker::new((IDS.fetch_add(1, Relaxed) % 8) as u32 + 1, ())));
    space.ensure_spare(|| Ok::<_, ()>(())).unwrap();
    worker.join(space, NOW, perform);
    worker
}

fn thread(space: Space) -> Thread {
    let thread = Thread::default();
    space.admit(&thread);
    thread
}

fn wake_from_outside(thread: Thread) {
    scheduler::Space::wake_from_outside(thread, NOW, perform);
}

/// What the monitor's workers do between threads. `None` if the worker retires.
fn await_thread(worker: Worker) -> Option<Thread> {
    loop {
        match worker.spare(false, NOW) {
            Spare::Search => match serve(worker) {
                None => {}
                found => return found,
            },
            Spare::Sleep(_) => futex::wait(&worker.futex, 0, None),
            Spare::Retire => return None,
        }
    }
}

fn serve(worker: Worker) -> Option<Thread> {
    loop {
        match worker.search(NOW, perform) {
            Search::Run(thread) => return Some(thread),
            Search::Spin { .. } | Search::Yield => loom::thread::yield_now(),
            Search::Sleep => {
                if let Some(sleep) = worker.fall_asleep(NOW, perform) {
                    assert_eq!(sleep, Sleep::Futex(NEVER));
                    futex::wait(&worker.futex, 0, None);
                    // A long sleep leads to no spin.
                    worker.wake_up(sleep, 2 * NOW, perform);
                }
            }
            Search::Spare => return None,
        }
    }
}

/// A space whose worker runs a thread.
fn running(pod: &'static Pod<Model>) -> (Space, Worker, Thread) {
    let (space, worker) = open(pod);
    wake_from_outside(thread(space));
    (space, worker, await_thread(worker).unwrap())
}

fn wake_as_the_worker_falls_asleep(class: Class) {
    let (space, worker) = open(pod());
    let woken = thread(space);
    woken.set_priority(space.pod(), class, 0);
    let sleeper = spawn(move || await_thread(worker));
    wake_from_outside(woken);
    assert!(sleeper.join().unwrap().is_some());
}

#[test]
fn a_thread_reaches_a_worker_that_is_falling_asleep() {
    model(|| wake_as_the_worker_falls_asleep(Class::Normal));
}

#[test]
fn so_does_one_that_goes_through_the_fair_queue() {
    model(|| wake_as_the_worker_falls_asleep(Class::Batch));
}

#[test]
fn pending_wake_ups_are_sent_before_a_sleep() {
    model(|| {
        let pod = pod();
        let ((here, asker, client), (there, answerer)) = (running(pod), open(pod));
        let server = thread(there);
        let other = spawn({
            let client = client.clone();
            move || {
                let server = await_thread(answerer).unwrap();
                answerer.wake_thread(client, Some(&server), || NOW, perform);
                answerer.start_search(NOW, perform);
                answerer.fall_asleep(NOW, perform);
            }
        });
        asker.wake_thread(server, Some(&client), || NOW, perform);
        asker.start_search(NOW, perform);
        assert!(core::ptr::eq(await_thread(asker).unwrap().space().unwrap(), here));
        other.join().unwrap();
    });
}

#[test]
fn a_thread_that_is_woken_as_its_worker_blocks_gets_the_spare_one() {
    model(|| {
        let (space, blocker, _) = running(pod());
        let (spare, woken) = (join(space), thread(space));
        let waker = spawn(move || wake_from_outside(woken));
        blocker.enter_call(perform);
        blocker.expect_to_block(perform);
        assert!(await_thread(spare).is_some());
        waker.join().unwrap();
        assert!(!blocker.leave_call(|| 1, perform));
    });
}

#[test]
fn a_spare_worker_that_is_starting_sees_what_was_woken_meanwhile() {
    model(|| {
        let (space, blocker, _) = running(pod());
        blocker.enter_call(perform);
        blocker.expect_to_block(perform);
        let woken = thread(space);
        let waker = spawn(move || wake_from_outside(woken));
        assert!(await_thread(join(space)).is_some());
        waker.join().unwrap();
    });
}

#[test]
fn a_hand_over_by_a_worker_that_is_being_replaced_is_not_lost() {
    model(|| {
        let (space, stalled, waker) = running(pod());
        let (spare, woken) = (join(space), thread(space));
        space.pod().watchdog_round(NOW, perform);
        space.pod().watchdog_round(NOW + STALL_NS, perform);
        // Whichever worker gets the thread ends the space, and so the other's wait.
        let finish = move |worker| {
            let has_run = await_thread(worker).is_some();
            if has_run {
                (0..2).for_each(|_| space.dismiss());
                space.close(perform);
                worker.start_search(NOW, perform);
                assert!(await_thread(worker).is_none());
            }
            has_run
        };
        let replacement = spawn(move || {
            space.pod().watchdog_round(NOW + 2 * STALL_NS, perform);
            finish(spare)
        });
        stalled.wake_thread(woken, Some(&waker), || NOW, perform);
        stalled.start_search(NOW, perform);
        assert_ne!(finish(stalled), replacement.join().unwrap());
    });
}

#[test]
fn closing_a_space_ends_every_worker() {
    model(|| {
        let (space, first) = open(pod());
        let workers = [first, join(space)].map(|worker| spawn(move || await_thread(worker)));
        space.close(perform);
        assert!(workers.into_iter().all(|worker| worker.join().unwrap().is_none()));
    });
}

#[test]
fn the_watchdog_does_not_park_while_a_worker_wakes() {
    model(|| {
        let (space, worker) = open(pod());
        worker.fall_asleep(NOW, perform).unwrap();
        let woken = thread(space);
        let waker = spawn(move || {
            let is_rung = std::cell::Cell::new(false);
            let note = |action: Action<Model>| is_rung.set(is_rung.get() || matches!(action, Action::WakeWatchdog));
            scheduler::Space::wake_from_outside(woken, NOW, note);
            is_rung.get()
        });
        let next_round = space.pod().watchdog_round(NOW, perform);
        assert!(waker.join().unwrap() || next_round != NEVER);
    });
}
