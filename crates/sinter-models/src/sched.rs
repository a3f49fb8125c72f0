//! The monitor's lanes, with stand-ins for the rest of its scheduler, and the checks of their doorbells.

#[path = "../../sinter-monitor/src/sched/lane.rs"]
#[expect(dead_code, reason = "the checks use only the doorbell")]
mod lane;

use std::cell::OnceCell;
use std::sync::Arc;

use loom::sync::Notify;

use self::lane::{Lane, RUNNING, SEARCHING, SLEEPING};
use crate::checks::model;
pub(crate) use crate::clock::now;
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sys::futex;
use crate::worker::Worker;

type Fiber = ();

mod crew {
    use crate::sync::atomic::AtomicU32;

    #[derive(Default)]
    pub struct Crew {
        pub searchers: AtomicU32,
    }

    pub struct Settings {
        pub cpus: usize,
        pub reactor: Reactor,
    }

    pub struct Reactor;

    impl Reactor {
        pub fn ring(&self, _: &Crew) {
            unreachable!("no lane sleeps in the reactor")
        }
    }

    pub fn settings() -> Settings {
        Settings { cpus: 2, reactor: Reactor }
    }
}

mod errand {
    #[derive(Default)]
    pub struct Desk {}

    impl Desk {
        pub fn run_errands(&self) {}
    }
}

mod pace {
    #[derive(Default)]
    pub struct Pace {}
}

mod queue {
    #[derive(Default)]
    pub struct Queue(pub usize);

    impl Queue {
        pub fn len(&self) -> usize {
            self.0
        }

        pub fn pop(&mut self, starts_slice: bool, _now: u64) -> Option<((), bool)> {
            self.0 = self.0.checked_sub(1)?;
            Some(((), starts_slice))
        }
    }
}

mod thread {
    pub const NEVER: u64 = u64::MAX;
}

/// A thread that is one of loom's.
#[derive(Default)]
pub struct Thread {
    parking: Notify,
    interrupted: AtomicBool,
}

impl Thread {
    pub(crate) fn wake(&self) {
        self.parking.notify();
    }

    pub(crate) fn interrupt(&self) {
        self.interrupted.store(true, SeqCst);
        self.wake();
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupted.load(SeqCst)
    }

    pub(crate) fn is_killed(&self) -> bool {
        false
    }
}

pub(crate) fn park(thread: &Thread, _: Option<u64>) {
    thread.parking.wait();
}

pub(crate) fn with_current<R>(visit: impl FnOnce(Option<&Arc<Thread>>) -> R) -> R {
    loom::thread_local!(static CURRENT: OnceCell<Arc<Thread>> = OnceCell::new());
    visit(Some(&CURRENT.with(|current| current.get_or_init(Arc::default).clone())))
}

/// A lane whose worker is looking for threads.
fn searching_lane() -> &'static Lane {
    let lane = Box::leak(Box::new(Lane::new(Box::leak(Box::default()), 0)));
    assert!(lane.claim_vacant());
    lane
}

/// Sleeps until the lane has a thread, as an idle worker does.
fn await_thread(lane: &'static Lane) {
    while lane.pop(0).is_none() {
        if lane.fall_asleep(SLEEPING) {
            futex::wait(&lane.state, SLEEPING, None);
        }
        lane.awaken(SLEEPING);
    }
    assert_eq!(lane.state.load(SeqCst), SEARCHING);
}

#[test]
fn a_ring_reaches_a_lane_that_is_falling_asleep() {
    model(|| {
        let lane = searching_lane();
        let sleeper = loom::thread::spawn(|| await_thread(lane));
        lane.with_queue(|queue| queue.0 += 1);
        lane.ring();
        sleeper.join().unwrap();
        assert_eq!(lane.crew.searchers.load(SeqCst), 1);
    });
}

#[test]
fn deferred_rings_are_rung_before_a_sleep() {
    model(|| {
        let (one, other) = (searching_lane(), searching_lane());
        let send = |from: &'static Lane, to: &'static Lane| {
            to.with_queue(|queue| queue.0 += 1);
            from.defer_ring(to);
        };
        let answerer = loom::thread::spawn(move || {
            await_thread(other);
            send(other, one);
            other.fall_asleep(SLEEPING);
        });
        send(one, other);
        await_thread(one);
        answerer.join().unwrap();
    });
}

#[test]
fn a_lane_that_starts_a_thread_sees_the_next_or_is_kicked() {
    model(|| {
        let (lane, worker): (_, &Worker) = (searching_lane(), Box::leak(Box::default()));
        lane.worker.set(Some(worker));
        let runner = loom::thread::spawn(|| {
            lane.state.swap(RUNNING, SeqCst);
            lane.len() != 0
        });
        lane.with_queue(|queue| queue.0 += 1);
        lane.ring();
        assert!(runner.join().unwrap() || worker.was_kicked.load(SeqCst));
    });
}
