//! Who is woken and what becomes of the word, held to futex(2) and set_robust_list(2).
//!
//! A unit test has no window, so its own variables can stand for a guest's memory. It has no scheduler either, so a
//! waiter only joins the table, and has been woken once it is no longer there.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use linux_raw_sys::general::{
    FUTEX_OP_ADD, FUTEX_OP_ANDN, FUTEX_OP_CMP_EQ, FUTEX_OP_CMP_GE, FUTEX_OP_CMP_GT, FUTEX_OP_CMP_LE, FUTEX_OP_CMP_LT,
    FUTEX_OP_CMP_NE, FUTEX_OP_OPARG_SHIFT, FUTEX_OP_OR, FUTEX_OP_SET, FUTEX_OP_XOR, FUTEX_OWNER_DIED, FUTEX_WAITERS,
};

use super::table::{self, Purpose};
use super::*;
use crate::abi::errno::{EAGAIN, EDEADLK, ENOSYS, EPERM, ERESTARTSYS, ESRCH};
use crate::sched::Thread;
use crate::wait::Until;

fn word_at(address: Address) -> Word {
    Word { key: Key::private(0, address, true), address, is_on_host: false }
}

/// It is never freed, so no other test comes to use its key.
fn word(value: u32) -> Word {
    word_at(Address(Box::leak(Box::new(AtomicU32::new(value))).as_ptr().expose_provenance()))
}

fn waiter(word: Word, purpose: Purpose) -> Me {
    let me = Waiter::new(Thread::new());
    me.join(table::lock(word.key), word.key, purpose);
    me
}

fn waiters<const N: usize>(word: Word) -> [Me; N] {
    core::array::from_fn(|_| waiter(word, Purpose::Wake(ANY)))
}

/// Which of them have been woken. The others stop waiting.
fn woken<const N: usize>(waiters: [Me; N]) -> [bool; N] {
    waiters.map(|me| me.leave().is_none())
}

/// The `FUTEX_OP` macro.
fn encode(operation: u32, operand: i32, comparison: u32, bound: i32) -> u32 {
    operation << 28 | comparison << 24 | (operand as u32 & 0xfff) << 12 | bound as u32 & 0xfff
}

#[test]
fn a_wait_ends_at_once_for_another_value_or_a_signal_and_leaves_no_waiter() {
    let (word, me) = (word(1), Waiter::new(Thread::new()));
    me.thread.interrupt();
    assert_eq!(wait(&me, word, 0, ANY, Expiry::Plain(Until::Signal)), Err(EAGAIN));
    assert_eq!(wait(&me, word, 1, ANY, Expiry::Plain(Until::Signal)), Err(ERESTARTSYS));
    assert_eq!(wake(word, 1, ANY), Ok(0));
    assert_eq!(Word::check_address(word.address.plus(1)), Err(EINVAL));
}

#[test]
fn a_wake_takes_at_most_its_count_of_those_whose_bits_match() {
    let word = word(0);
    let all = [0b01, 0b10, 0b11, 0b10].map(|bits| waiter(word, Purpose::Wake(bits)));
    assert_eq!(wake(word, 2, 0b10), Ok(2));
    assert_eq!(woken(all), [false, true, true, false]);
}

#[test]
fn a_private_futex_belongs_to_one_map_and_a_shared_one_to_its_object() {
    let (own, object) = (word(0), Object::Anonymous(u64::MAX));
    let shared = |offset| Word { key: Key::shared(object, offset), ..word(0) };
    let all = [own, shared(0), shared(4)].map(|word| waiter(word, Purpose::Wake(ANY)));
    assert_eq!(wake(Word { key: Key::private(1, own.address, true), ..own }, i32::MAX, ANY), Ok(0));
    assert_eq!(wake(shared(4), i32::MAX, ANY), Ok(1));
    assert_eq!(woken(all), [false, false, true]);
}

#[test]
fn a_requeue_wakes_some_and_moves_some_if_the_word_is_as_expected() {
    let (from, to) = (word(5), word(0));
    let all = waiters::<4>(from);
    assert_eq!(requeue(from, Some(6), to, [1, 2]), Err(EAGAIN));
    assert_eq!(requeue(from, Some(5), to, [1, -1]), Err(EINVAL));
    assert_eq!(requeue(from, Some(5), to, [1, 2]), Ok(3));
    assert_eq!(wake(to, i32::MAX, ANY), Ok(2));
    assert_eq!(woken(all), [true, true, true, false]);
}

#[test]
fn wake_op_changes_the_second_word_by_a_signed_or_shifted_operand() {
    let change = |operation, operand| {
        let second = word(0b1100);
        wake_and_change(word(0), second, [1, 1], encode(operation, operand, FUTEX_OP_CMP_EQ, 0)).and(second.load())
    };
    let plain = [FUTEX_OP_SET, FUTEX_OP_ADD, FUTEX_OP_OR, FUTEX_OP_ANDN, FUTEX_OP_XOR];
    assert_eq!(plain.map(|operation| change(operation, 0b1010)), [0b1010, 0b1_0110, 0b1110, 0b0100, 0b0110].map(Ok));
    assert_eq!(change(FUTEX_OP_ADD, -1), Ok(0b1011));
    assert_eq!(change(FUTEX_OP_SET | FUTEX_OP_OPARG_SHIFT, 31), Ok(1 << 31));
    assert_eq!(change(7, 0), Err(ENOSYS));
}

#[test]
fn wake_op_wakes_the_second_words_waiters_if_its_old_value_passes() {
    let wakes = |comparison| {
        let (first, second) = (word(0), word(-1i32 as u32));
        let all = [first, second].map(|word| waiter(word, Purpose::Wake(ANY)));
        let count = wake_and_change(first, second, [1, 1], encode(FUTEX_OP_SET, 9, comparison, 1));
        let [has_first, has_second] = woken(all);
        assert_eq!((has_first, count), (true, Ok(1 + usize::from(has_second))));
        has_second
    };
    assert_eq!([FUTEX_OP_CMP_NE, FUTEX_OP_CMP_LT, FUTEX_OP_CMP_LE].map(wakes), [true; 3]);
    assert_eq!([FUTEX_OP_CMP_EQ, FUTEX_OP_CMP_GT, FUTEX_OP_CMP_GE].map(wakes), [false; 3]);
}

#[test]
fn a_priority_inheritance_lock_holds_its_owners_id() {
    let (word, me) = (word(0), Waiter::new(Thread::new()));
    let try_lock = |tid, owner| lock(&me, tid, word, None, |_| owner);
    assert_eq!((try_lock(10, Owner::Task), word.load()), (Ok(()), Ok(10)));
    assert_eq!(try_lock(10, Owner::Task), Err(EDEADLK));
    assert_eq!(try_lock(11, Owner::Task), Err(EAGAIN));
    assert_eq!(try_lock(11, Owner::Gone), Err(ESRCH));
    assert_eq!(unlock(11, word), Err(EPERM));
    assert_eq!((unlock(10, word), word.load()), (Ok(()), Ok(0)));
}

#[test]
fn an_unlock_hands_the_lock_to_the_first_waiter() {
    let word = word(10 | FUTEX_WAITERS);
    let all = [11, 12].map(|tid| waiter(word, Purpose::Own { tid, owner: 10 }));
    assert_eq!((unlock(10, word), word.load()), (Ok(()), Ok(11 | FUTEX_WAITERS)));
    assert_eq!(woken(all), [true, false]);
}

#[test]
fn a_requeue_to_a_free_lock_gives_it_to_one_waiter_and_queues_the_next() {
    let (condition, mutex) = (word(0), word(0));
    let all = [11, 12, 13].map(|tid| waiter(condition, Purpose::Requeue { tid, lock: mutex.key }));
    assert_eq!(requeue_to_lock(condition, 0, mutex, [2, 1]), Err(EINVAL));
    assert_eq!(requeue_to_lock(condition, 0, word(0), [1, 1]), Err(EINVAL));
    assert_eq!((requeue_to_lock(condition, 0, mutex, [1, 1]), mutex.load()), (Ok(2), Ok(11 | FUTEX_WAITERS)));
    assert_eq!((unlock(11, mutex), mutex.load()), (Ok(()), Ok(12 | FUTEX_WAITERS)));
    assert_eq!(woken(all), [true, true, false]);
}

#[test]
fn a_dead_tasks_robust_locks_are_marked_and_one_waiter_of_each_is_woken() {
    // The head's three words, and then three locks: a link and a futex each. The last is the pending one.
    let memory = Box::leak(Box::new([const { AtomicUsize::new(0) }; 9]));
    let at = |index: usize| memory.as_ptr().expose_provenance() + 8 * index;
    let contended = (10 | FUTEX_WAITERS) as usize;
    let values = [at(3), 8, at(7), at(5), contended, at(0), 11, 0, 10];
    memory.iter().zip(values).for_each(|(cell, value)| cell.store(value, Relaxed));
    let locks = [4, 6, 8].map(|index| word_at(Address(at(index))));
    let all = waiters::<2>(locks[0]);
    assert_eq!(release_robust_list(Address(at(0)), 10, |address| Ok(word_at(address))), Ok(()));
    assert_eq!(locks.map(Word::load), [FUTEX_WAITERS | FUTEX_OWNER_DIED, 11, FUTEX_OWNER_DIED].map(Ok));
    assert_eq!(woken(all), [true, false]);

    memory[5].store(at(3), Relaxed);
    assert_eq!(release_robust_list(Address(at(0)), 10, |address| Ok(word_at(address))), Ok(()), "a loop ends");
}
