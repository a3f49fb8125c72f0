//! The checks of locks, parking and wait queues.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread::spawn;

use crate::abi::Events;
use crate::fiber::{Fiber, Payload};
use crate::parking::Parking;
use crate::sched::with_current;
use crate::wait::{Mutex, Sleepers, Until, WaitQueue};
use crate::{Lock, sync};

/// Runs `check` in every order with at most two preemptions, or `LOOM_MAX_PREEMPTIONS`.
pub fn model(check: fn()) {
    // The files under test have statics, so one check runs at a time.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 10_000;
    builder.check(move || {
        sync::atomic::reset();
        check();
    });
}

/// Runs `work` on two threads at once.
fn twice<T: 'static>(shared: T, work: fn(&T)) -> Arc<T> {
    let shared = Arc::new(shared);
    let (copy, other) = (shared.clone(), work);
    let thread = spawn(move || other(&copy));
    work(&shared);
    thread.join().unwrap();
    shared
}

/// Loom fails a check in which two threads get here with nothing to order them.
fn increment(count: &UnsafeCell<u32>) -> u32 {
    // SAFETY: loom checks that the access is exclusive before it calls the closure.
    count.with_mut(|count| unsafe { count.replace(*count + 1) })
}

#[test]
fn a_lock_excludes() {
    model(|| {
        let lock = twice(Lock::new(UnsafeCell::new(0)), |lock| _ = increment(&lock.lock()));
        assert_eq!(increment(&lock.try_lock().unwrap()), 2);
    });
}

#[test]
fn a_lock_wakes_each_of_its_waiters() {
    model(|| {
        let lock = Arc::new(Lock::new(UnsafeCell::new(0)));
        let guard = lock.lock();
        let waiters = [lock.clone(), lock.clone()].map(|lock| spawn(move || _ = increment(&lock.lock())));
        // The waiters can spin in vain and fall asleep before the release.
        loom::thread::yield_now();
        drop(guard);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_mutex_excludes_and_wakes_its_waiter() {
    model(|| {
        let mutex = twice(Mutex::new(UnsafeCell::new(0)), |mutex| _ = increment(&mutex.lock()));
        assert_eq!(increment(&mutex.try_lock().unwrap()), 2);
    });
}

#[derive(Default)]
struct Parker(Parking<Self>);

impl Payload for Parker {}

#[test]
fn exactly_one_thread_gets_a_fiber_that_is_woken_as_it_parks() {
    model(|| {
        let parker = Arc::new(Parker::default());
        let wakers = [parker.clone(), parker.clone()].map(|parker| spawn(move || parker.0.unpark().is_some()));
        let kept = Parking::park(Fiber(parker.clone()), |parker| &parker.0).is_some();
        let woken = wakers.into_iter().map(|waker| usize::from(waker.join().unwrap())).sum::<usize>();
        assert_eq!(usize::from(kept) + woken, 1);
        assert!(!parker.0.is_occupied());
    });
}

#[derive(Default)]
struct Mailbox {
    letters: Lock<u32>,
    queue: WaitQueue,
}

impl Mailbox {
    fn post(&self) {
        *self.letters.lock() += 1;
        self.queue.wake(Events::IN);
    }

    fn take(&self) -> Option<()> {
        let mut letters = self.letters.lock();
        letters.checked_sub(1).map(|left| *letters = left)
    }
}

#[test]
fn a_waiter_sees_what_is_posted_as_it_goes_to_sleep() {
    model(|| {
        let mailbox = Arc::new(Mailbox::default());
        let copy = mailbox.clone();
        let poster = spawn(move || copy.post());
        with_current(|thread| mailbox.queue.wait(thread.unwrap(), Events::IN, Until::Done, || mailbox.take())).unwrap();
        poster.join().unwrap();
    });
}

#[test]
fn an_interrupt_ends_a_wait_and_leaves_the_queue_empty() {
    model(|| {
        let (mailbox, thread) = (Mailbox::default(), with_current(|thread| thread.unwrap().clone()));
        let copy = thread.clone();
        let interrupter = spawn(move || copy.interrupt());
        assert_eq!(mailbox.queue.wait(&thread, Events::IN, Until::Signal, || mailbox.take()), Err("ERESTARTSYS"));
        assert_eq!(mailbox.queue.interest(), Events::empty());
        interrupter.join().unwrap();
    });
}

#[test]
fn a_sleeper_under_its_objects_lock_is_woken() {
    model(|| {
        let flag = Arc::new(Lock::new((false, Sleepers::default())));
        let copy = flag.clone();
        let setter = spawn(move || {
            let mut guard = copy.lock();
            guard.0 = true;
            guard.1.wake_all();
        });
        let (thread, mut guard) = (with_current(|thread| thread.unwrap().clone()), flag.lock());
        while !guard.0 {
            guard = Sleepers::sleep(&flag, guard, |(_, sleepers)| sleepers, &thread, Until::Done).0;
        }
        assert!(guard.1.is_empty());
        drop(guard);
        setter.join().unwrap();
    });
}
